//! Ultralytics' command line, `[TASK] MODE key=value ...`, and its `args.yaml`, translated into our flags.
//!
//! `words` reads the entries, and `keys` says what each becomes. Our own parser then checks the values.

mod keys;
#[cfg(test)]
mod tests;
mod words;

use std::ffi::OsString;
use std::path::Path;

use keys::{Action, KEYS, Mode};
use words::{Entry, Line};

use crate::error::Result;
use crate::families;
use crate::files::text::{YAML_LIMIT, read_text};
use crate::metrics::Rules;
use crate::report::command_line;
use crate::train::Hyp;

const DEFAULT_MODEL: &str = "yolo26n.pt";

/// A program's arguments as they are, unless they are in Ultralytics' form. `parser` tells which flags are ours.
pub fn translate(arguments: Vec<OsString>, parser: &clap::Command) -> Result<Vec<OsString>> {
    let Some((program, given)) = arguments.split_first().filter(|(_, given)| words::is_their_form(given)) else {
        return Ok(arguments);
    };
    let Line { mut entries, ours } = words::split(given, parser)?;
    if let Some(file) = take(&mut entries, "cfg") {
        entries.splice(0..0, words::of_file(&read_text(Path::new(&file.value), YAML_LIMIT)?, &file.value)?);
    }
    let mode = match take(&mut entries, "mode") {
        Some(entry) => Mode::named(&entry.value).map_err(|what| entry.fault(&what))?,
        None if given[0] == "detect" => Mode::Predict,
        None => Mode::Train,
    };
    let flags = [vec![mode.subcommand().to_owned()], flags(mode, entries, &ours)?].concat();
    tracing::info!("In our flags: {}", command_line(&flags));
    Ok(std::iter::once(program.clone()).chain(flags.into_iter().map(OsString::from)).collect())
}

/// The flags of `train` that an `args.yaml` stands for. None if `text` is some other file.
pub fn training_flags(text: &str, origin: &str) -> Result<Option<Vec<String>>> {
    let mut entries = words::of_file(text, origin)?;
    if !entries.iter().any(|entry| ["task", "mode", "model"].contains(&&*entry.key)) {
        return Ok(None);
    }
    take(&mut entries, "mode");
    flags(Mode::Train, entries, &[]).map(Some)
}

/// Removes every entry of `key`, and returns the last unless it is `none`.
fn take(entries: &mut Vec<Entry>, key: &str) -> Option<Entry> {
    entries.extract_if(.., |entry| entry.key == key).last().filter(|entry| !entry.is_none())
}

/// `ours` are flags of our own from the same command line, which win.
fn flags(mode: Mode, mut entries: Vec<Entry>, ours: &[String]) -> Result<Vec<String>> {
    let has = |flag: &str| ours.iter().any(|word| word.split('=').next() == Some(flag));
    let [model, pretrained, resume] = ["model", "pretrained", "resume"].map(|key| take(&mut entries, key));
    let mut flags = match resume.filter(|resume| mode == Mode::Train && resume.switch() != Some(false)) {
        Some(resume) => {
            let path = if resume.switch().is_some() { model } else { Some(resume) };
            ["--resume".to_owned()].into_iter().chain(path.map(|path| path.value)).collect()
        }
        None if has("--resume") => Vec::new(),
        None => {
            let model = model.map(|model| model.value);
            let model = model.or_else(|| (!has("--weights") && !has("--cfg")).then(|| DEFAULT_MODEL.into()));
            let model = model.map(|model| model_flags(mode, model, pretrained)).unwrap_or_default();
            [model, mode.defaults().iter().map(|&word| word.to_owned()).collect()].concat()
        }
    };
    let mut hyp = Vec::new();
    while let Some(key) = entries.first().map(|entry| entry.key.clone()) {
        let last = entries.extract_if(.., |entry| entry.key == key).last();
        let Some(entry) = last else { break };
        if !is_hyperparameter(&key) {
            flags.extend(entry_flags(mode, &entry)?);
        } else if mode != Mode::Train {
            entry.warn_if_typed(&format!("`{}` has no use for it", mode.name()));
        } else if !(entry.is_none() || entry.is_from_file() && is_usual(&entry)) {
            hyp.push(format!("{key}={}", entry.value));
        }
    }
    // A second `--hyp` would replace the first, so the values go after the file of one that is there.
    let after_hyp = ours.iter().position(|word| word == "--hyp").map(|at| (at + 2).min(ours.len()));
    let (before, after) = ours.split_at(after_hyp.unwrap_or(0));
    let flag = (after_hyp.is_none() && !hyp.is_empty()).then(|| "--hyp".to_owned());
    Ok([&flags, before, flag.as_slice(), &hyp, after].concat())
}

fn model_flags(mode: Mode, model: String, pretrained: Option<Entry>) -> Vec<String> {
    let is_description = model.ends_with(".yaml") || model.ends_with(".yml");
    let source = pretrained.filter(|entry| entry.switch() != Some(true));
    if mode != Mode::Train || !(is_description || source.is_some()) {
        return keys::with_value("--weights", &model);
    }
    let weights = source.filter(|entry| entry.switch().is_none()).map(|entry| entry.value).unwrap_or_default();
    [keys::with_value("--cfg", &model), keys::with_value("--weights", &weights)].concat()
}

fn hyperparameters() -> impl Iterator<Item = &'static str> {
    families::recipes().into_iter().flat_map(|recipe| recipe.genes()).map(|gene| gene.name)
}

fn is_hyperparameter(key: &str) -> bool {
    hyperparameters().any(|name| name == key)
}

/// An `args.yaml` lists every hyperparameter, so one at Ultralytics' default was nobody's choice.
fn is_usual(entry: &Entry) -> bool {
    let theirs = families::recipes().into_iter().find(|recipe| recipe.rules == Rules::Ultralytics);
    theirs.and_then(|recipe| Hyp::of(&recipe).get(&entry.key)).is_some_and(|usual| entry.value.parse() == Ok(usual))
}

fn entry_flags(mode: Mode, entry: &Entry) -> Result<Vec<String>> {
    let mut meanings = KEYS.iter().filter(|key| key.name == entry.key).peekable();
    if meanings.peek().is_none() {
        let known = KEYS.iter().map(|key| key.name).chain(keys::SPECIAL).chain(hyperparameters());
        let nearest = known.min_by_key(|known| strsim::damerau_levenshtein(known, &entry.key.to_lowercase()));
        let what = format!("there is no such key; the nearest is `{}`", nearest.unwrap_or_default());
        // A file may come from a version with other keys.
        return match entry.is_from_file() {
            true => Ok(entry.ignored(&what)),
            false => Err(entry.fault(&what)),
        };
    }
    let Some(key) = meanings.find(|key| key.modes.contains(&mode)) else {
        entry.warn_if_typed(&format!("`{}` has no use for it", mode.name()));
        return Ok(Vec::new());
    };
    let switch = || entry.switch().ok_or_else(|| entry.fault("use True or False"));
    Ok(match key.action {
        _ if entry.is_none() => Vec::new(),
        Action::Value(flag) => keys::with_value(flag, &entry.value),
        Action::Tuned(_, usual) if entry.is_from_file() && entry.is(usual) => Vec::new(),
        Action::Tuned(flag, _) => keys::with_value(flag, &entry.value),
        Action::List(flag) => std::iter::once(flag).chain(entry.items()).map(str::to_owned).collect(),
        Action::If(flag) => Vec::from_iter(switch()?.then(|| flag.to_owned())),
        Action::Unless(flag) => Vec::from_iter((!switch()?).then(|| flag.to_owned())),
        Action::Convert(convert) => convert(entry)?,
        Action::Moot => Vec::new(),
        Action::Lacking(usual, _) | Action::Refused(usual, _) if entry.is(usual) => Vec::new(),
        Action::Lacking(_, why) => entry.ignored(why),
        Action::Refused(_, why) => return Err(entry.fault(why)),
    })
}
