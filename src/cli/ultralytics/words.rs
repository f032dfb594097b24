//! The entries of a command line or an `args.yaml`, read as forgivingly as Ultralytics reads them.

use std::ffi::OsString;
use std::fmt;

use serde_yaml::Value;

use crate::error::{Error, Result};
use crate::files::text::parse_yaml;
use crate::train::place_of;

const TASKS: [&str; 5] = ["detect", "segment", "classify", "pose", "obb"];
const MODES: [&str; 6] = ["train", "val", "predict", "export", "track", "benchmark"];
/// The tasks and modes that are also subcommands of ours.
const SHARED: [&str; 4] = ["detect", "train", "val", "export"];

pub struct Entry {
    pub key: String,
    /// As Python would write it.
    pub value: String,
    /// The file and line, unless it was typed.
    place: Option<String>,
}

/// A command line, taken apart.
pub struct Line {
    pub entries: Vec<Entry>,
    /// Flags of our own among them, with their values.
    pub ours: Vec<String>,
}

/// No command line in our own form is in theirs, since none of our training, `val`, `detect` and `export` takes a word
/// before its first flag.
pub fn is_their_form(arguments: &[OsString]) -> bool {
    let words: Vec<_> = arguments.iter().take(2).map(|word| word.to_string_lossy()).collect();
    match words.first().map(|word| &**word) {
        None => false,
        Some(first) if first.starts_with('-') => false,
        Some(first) if SHARED.contains(&first) => words.get(1).is_some_and(|second| !second.starts_with('-')),
        Some(first) => first.contains('=') || TASKS.contains(&first) || MODES.contains(&first),
    }
}

pub fn split(arguments: &[OsString], parser: &clap::Command) -> Result<Line> {
    let is_ours = |flag: &str| {
        let names = parser.get_subcommands().flat_map(clap::Command::get_arguments).filter_map(clap::Arg::get_long);
        names.chain(["help"]).any(|name| name == flag)
    };
    let mut line = Line { entries: Vec::new(), ours: Vec::new() };
    // How many words have passed since a flag of ours, until one of theirs comes.
    let mut since_flag = None;
    for word in rejoined(arguments)? {
        let bare = word.trim_start_matches("--");
        let pair = bare.split_once('=');
        if word.starts_with('-') && pair.is_none_or(|(key, _)| is_ours(key)) {
            since_flag = pair.is_none().then_some(0);
            line.ours.push(word);
        } else if let Some(passed) = since_flag.filter(|&passed| pair.is_none() || (passed == 0 && line.wants_hyp())) {
            since_flag = Some(passed + 1);
            line.ours.push(word);
        } else {
            since_flag = None;
            let (key, value) = match (pair, bare.trim_end_matches(',')) {
                (Some((key, value)), _) => (key, value.trim_end_matches(',').trim_matches(['\'', '"'])),
                (None, task) if TASKS.contains(&task) => ("task", task),
                (None, mode) if MODES.contains(&mode) => ("mode", mode),
                (None, switch) => (switch, "True"),
            };
            line.entries.push(Entry { key: key.trim().into(), value: value.trim().into(), place: None });
        }
    }
    Ok(line)
}

impl Line {
    fn wants_hyp(&self) -> bool {
        self.ours.last().is_some_and(|flag| flag == "--hyp")
    }
}

/// Joins what the shell split at the spaces around `=` and within a list.
fn rejoined(arguments: &[OsString]) -> Result<Vec<String>> {
    let mut words: Vec<String> = Vec::new();
    for argument in arguments {
        let word = argument.to_str().ok_or_else(|| {
            Error::input(format!("{}: this is not Unicode; rename the file or folder", argument.display()))
        })?;
        let goes_on = |last: &&mut String| {
            let is_open = last.split_once('=').is_some_and(|(_, value)| {
                (value.is_empty() && !word.contains('=') && !word.starts_with("--"))
                    || (value.starts_with(['[', '(']) && !value.contains([']', ')']))
            });
            !last.starts_with('-') && (is_open || word.starts_with('='))
        };
        match words.last_mut().filter(goes_on) {
            Some(last) => last.push_str(word),
            None => words.push(word.to_owned()),
        }
    }
    Ok(words)
}

/// Leaves out what would make the new run replace or resume the one that the file came from.
pub fn of_file(text: &str, origin: &str) -> Result<Vec<Entry>> {
    let Value::Mapping(entries) = parse_yaml(text, origin)? else {
        return Err(Error::input(format!("{origin}: holds no settings; give the opt.yaml or args.yaml of a run")));
    };
    let entry = |(key, value): (&Value, &Value)| {
        let key = literal(key);
        Entry { place: Some(place_of(&key, text, origin)), key, value: literal(value) }
    };
    let is_kept = |entry: &Entry| !["exist_ok", "resume", "save_dir", "cfg"].contains(&&*entry.key);
    Ok(entries.iter().map(entry).filter(is_kept).collect())
}

fn literal(value: &Value) -> String {
    match value {
        Value::Null => "None".into(),
        Value::Bool(on) => if *on { "True" } else { "False" }.into(),
        Value::Number(number) => number.to_string(),
        Value::String(text) => text.clone(),
        Value::Sequence(items) => format!("[{}]", items.iter().map(literal).collect::<Vec<_>>().join(",")),
        Value::Tagged(tagged) => literal(&tagged.value),
        Value::Mapping(_) => "{...}".into(),
    }
}

impl Entry {
    pub fn is_from_file(&self) -> bool {
        self.place.is_some()
    }

    /// Whether the value is this word, in any case, or this number.
    pub fn is(&self, literal: &str) -> bool {
        let same_number = self.value.parse::<f64>().is_ok_and(|number| literal.parse() == Ok(number));
        same_number || self.value.eq_ignore_ascii_case(literal)
    }

    pub fn is_none(&self) -> bool {
        self.is("") || self.is("none") || self.is("[]")
    }

    pub fn switch(&self) -> Option<bool> {
        (self.is("true") || self.is("false")).then(|| self.is("true"))
    }

    pub fn is_list(&self) -> bool {
        self.value.starts_with(['[', '(']) || self.value.contains(',')
    }

    /// The items of a list, or the one value.
    pub fn items(&self) -> impl Iterator<Item = &str> {
        let items = self.value.trim_matches(['[', ']', '(', ')']).split(',');
        items.map(|item| item.trim().trim_matches(['\'', '"'])).filter(|item| !item.is_empty())
    }

    pub fn fault(&self, what: &str) -> Error {
        Error::input(format!("{self}: {what}"))
    }

    /// Warns, and gives no flags.
    pub fn ignored(&self, why: &str) -> Vec<String> {
        tracing::warn!("{self} is ignored: {why}");
        Vec::new()
    }

    /// Says nothing of a file's entry, since a file holds the keys of every mode.
    pub fn warn_if_typed(&self, why: &str) {
        if !self.is_from_file() {
            self.ignored(why);
        }
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let place = self.place.as_ref().map(|place| format!("{place}: ")).unwrap_or_default();
        write!(formatter, "{place}{}={}", self.key, self.value)
    }
}
