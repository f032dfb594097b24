//! Going on with a run: finding its checkpoint, and laying the flags that were given anew over its settings.

use std::path::{Path, PathBuf};

use serde_yaml::Value;

use super::changes::Changes;
use super::context::{Context, Outcome};
use super::progress::{Progress, Snapshot, Stage};
use super::run::{Folder, Network, Ready};
use super::settings::{self, Settings};
use super::setup::Inputs;
use super::{evolve, phases, provenance};
use crate::checkpoint::{self, Checkpoint};
use crate::error::{Error, Result};
use crate::families::Architecture;
use crate::families::{self, Recipe};
use crate::files::run_folder::RunFolder;
use crate::files::text::{YAML_LIMIT, read_text};
use crate::net::engine::State;
use crate::net::params::check_weights;

const LAST: &str = "last.mpk";
/// How many folders deep `--resume` looks for runs.
const SEARCH_DEPTH: usize = 6;
/// The settings that make a run what it is. All others may be given anew.
const FIXED: [&str; 17] = [
    "weights",
    "cfg",
    "imgsz",
    "optimizer",
    "cos_lr",
    "label_smoothing",
    "freeze",
    "keep_classes",
    "seed",
    "single_cls",
    "rect",
    "multi_scale",
    "image_weights",
    "quad",
    "close_mosaic",
    "fraction",
    "noautoanchor",
];

/// What `--resume` asks for.
pub struct Resume {
    /// A checkpoint, or a folder to look in. Without one, the search starts at `--project` or the working folder.
    pub path: Option<PathBuf>,
    /// The settings that the flags beside it give.
    pub changes: Changes,
}

pub enum Resumed<'a> {
    Ready(Box<Ready<'a>>),
    AlreadyFinished(Outcome),
}

impl Resume {
    pub fn run(&self, context: Context) -> Result<Outcome> {
        let file = self.find()?;
        if file.ends_with(evolve::RESULTS) {
            let folder = folder_of(&file);
            let file = folder.join("opt.yaml");
            let stored = Changes::parse(&read_text(&file, YAML_LIMIT)?, &file.display().to_string())?;
            let allowed = self.allowed_changes(context, &stored.provisional()?)?;
            return evolve::search(context, &stored.then(allowed), Some(folder));
        }
        match self.load(context, &file)? {
            Resumed::Ready(ready) => phases::execute(*ready),
            Resumed::AlreadyFinished(outcome) => Ok(outcome),
        }
    }

    fn given(&self) -> Result<Settings> {
        self.changes.provisional()
    }

    /// A checkpoint, or the results file of a search.
    fn find(&self) -> Result<PathBuf> {
        let given = self.given()?;
        let root = match &self.path {
            Some(path) if path.is_file() => return Ok(path.clone()),
            // YOLOv5's command lines say `last.pt`.
            Some(path) if path.with_extension("mpk").is_file() => return Ok(path.with_extension("mpk")),
            Some(path) => path.clone(),
            None if self.changes.entries.contains_key("name") => given.project().join(&given.name),
            None => given.project.clone().unwrap_or_else(|| ".".into()),
        };
        let skipped = |entry: &walkdir::DirEntry| {
            let name = entry.file_name().to_string_lossy();
            entry.depth() > 0 && (name.starts_with('.') || ["images", "labels", "target"].contains(&&*name))
        };
        let wanted = |name: &std::ffi::OsStr| name == evolve::RESULTS || (name == LAST && given.evolve.is_none());
        let walk = walkdir::WalkDir::new(&root).max_depth(SEARCH_DEPTH).follow_links(true).into_iter();
        let found = walk.filter_entry(|entry| !skipped(entry)).flatten().filter(|entry| wanted(entry.file_name()));
        let newest = found.max_by_key(|entry| entry.metadata().ok().and_then(|data| data.modified().ok()));
        let newest = newest.map(|entry| entry.path().strip_prefix(".").unwrap_or(entry.path()).to_owned());
        newest.ok_or_else(|| {
            let place = std::path::absolute(&root).unwrap_or(root);
            let cure = "give --resume a run's folder or its weights/last.mpk, or start anew without it";
            Error::input(format!("{}: no run to resume there; {cure}", place.display()))
        })
    }

    pub fn load<'a>(&self, context: Context<'a>, file: &Path) -> Result<Resumed<'a>> {
        let (network, recipe, state, stored) = read(file)?;
        let Progress { mut cursor, mut record, .. } = stored.clone();
        let mut settings = self.allowed_changes(context, &stored.settings)?.lay_over(&stored.settings, &recipe)?;
        if settings.evolve.is_some() {
            return Err(Error::input(format!("{}: this is no search; leave out --evolve", file.display())));
        }
        settings.no_amp |= cursor.f32_only;
        let home = home_of(file);
        let own_split = crate::data::moved_split(&settings.data, folder_of(folder_of(file)));
        settings.data = own_split.unwrap_or(settings.data);

        let planned = cursor.epochs;
        if settings.time.is_some() && settings.time != stored.settings.time {
            cursor.epochs = cursor.epochs_that_fit(settings.time, cursor.epoch);
        } else if self.changes.entries.contains_key("epochs") && settings.epochs != stored.settings.epochs {
            (cursor.epochs, settings.time) = (settings.epochs, None);
        }
        if cursor.epochs > planned {
            if record.stage != Stage::Training {
                (record.stage, record.patient_since) = (Stage::Training, cursor.epoch);
            }
        } else if record.stage == Stage::Finished {
            let (done, more) = (cursor.epoch, if settings.time.is_some() { "--time" } else { "--epochs" });
            tracing::warn!(
                "{}: this run has already finished, after {done} epochs, so there is nothing to resume; add a larger \
                 {more} to extend it",
                file.display()
            );
            let folder = home.unwrap_or_else(|| folder_of(file)).to_owned();
            return Ok(Resumed::AlreadyFinished(Outcome { folder, metrics: record.reported }));
        } else if record.stage == Stage::Training && cursor.epochs <= cursor.epoch {
            let done = cursor.epoch;
            return Err(Error::input(format!(
                "{}: {done} epochs are done; give --epochs or --time more",
                file.display()
            )));
        }

        // Taken first, so that a run that is still going is noticed at once.
        let home = home.map(|path| Folder::shared(context, || RunFolder::reuse(path))).transpose()?;
        let (inputs, ()) = Inputs::load(context, &mut settings, || Ok(())).map_err(|error| {
            Error::new(error.kind(), format!("{error}\nA resumed run may be given --data and --device anew."))
        })?;
        if inputs.dataset.names.len() != network.names.len() {
            return Err(Error::input(format!(
                "{} names {} classes, but {} was trained on {}; give --data the run's dataset, or start a new run \
                 with --weights",
                settings.data.display(),
                inputs.dataset.names.len(),
                file.display(),
                network.names.len()
            )));
        }
        let mut names = network.names.iter().zip(&inputs.dataset.names).enumerate();
        if let Some((class, (old, new))) = names.find(|(_, (old, new))| old != new) {
            let data = settings.data.display();
            tracing::warn!("class {class} was `{old}` and is `{new}` in {data}; classes are matched by index");
        }
        let network = Network { names: inputs.dataset.names.clone(), ..network };
        let kept = file.parent().and_then(Path::parent).and_then(super::backend::Kept::load);
        let mut run = inputs.assemble(context, settings, recipe, network, None, kept)?;
        let folder = match home {
            Some(folder) => folder,
            None => Folder::create(context, &self.given()?)?,
        };
        if !context.ranks.leaders(folder.checkpoint("best").is_file())? {
            (record.kept_fitness, record.kept_epoch) = (None, None);
        }
        inputs.keep_split(context, &folder, &mut run.settings)?;
        run.folder = Some(folder);
        provenance::take_over(&run, &inputs.dataset, &stored.settings, &mut record)?;
        let batches = run.feed.batches();
        if batches != cursor.batches {
            tracing::warn!("an epoch now has {batches} batches instead of {}, so results will differ", cursor.batches);
            (cursor.batch, cursor.batches) = (cursor.batch * batches / cursor.batches, batches);
        }
        tracing::info!("Resuming {} after {} epochs and {} batches", file.display(), cursor.epoch, cursor.batch);
        Ok(Resumed::Ready(Box::new(Ready { run, start: Snapshot { state: state.into(), cursor }, record })))
    }

    /// The changes that a run with the `stored` settings can take.
    fn allowed_changes(&self, context: Context, stored: &Settings) -> Result<Changes> {
        let (mut entries, before) = (self.changes.concrete(), stored.entries()?);
        let after = stored.with(&entries)?.entries()?;
        for name in FIXED {
            if entries.remove(name).is_some() && before.get(name).is_none_or(|own| !is_same(own, &after[name])) {
                tracing::warn!("{} is ignored: a resumed run keeps its own", settings::flag(name));
            }
        }
        entries.retain(|name, value| !(name == "batch_size" && *value == -1));
        if context.ranks.count == 1 {
            let devices = stored.with(&entries)?.device;
            entries.insert("device".into(), devices.split(',').next().into_iter().collect::<String>().into());
        }
        Ok(Changes { entries, hyp: self.changes.hyp.clone() })
    }
}

/// A run stores its model's files by their absolute paths, and a missing `.pt` or `.mpk` stands for the other.
fn is_same(stored: &Value, given: &Value) -> bool {
    let place = |value: &Value| Some(std::path::absolute(value.as_str()?).ok()?.with_extension(""));
    stored == given || place(stored).is_some_and(|stored| Some(stored) == place(given))
}

fn read(file: &Path) -> Result<(Network, Recipe, State, Progress)> {
    let fault = |what: &str| Error::input(format!("{}: {what}", file.display()));
    let Checkpoint { spec, names, training, .. } = checkpoint::load(file)?;
    let training = training.ok_or_else(|| {
        fault("it holds a model but no run; resume weights/last.mpk, or start from it with --weights")
    })?;
    let mut progress: Progress = serde_json::from_value(training.progress)
        .map_err(|cause| fault(&format!("its settings cannot be read: {cause}; update yolotrain")))?;
    if !progress.is_sound(names.len()) {
        return Err(fault("its counters contradict each other; start from it with --weights"));
    }
    let recipe = families::recipe(&spec);
    progress.settings.hyp = progress.settings.hyp.checked(&recipe).map_err(|what| fault(&what))?;
    let model = Architecture::build(&spec, file.display())?;
    for weights in [&training.state.model, &training.state.ema] {
        check_weights(&model.graph, weights, file.display())?;
    }
    let origin = progress.settings.model_origin().to_owned();
    Ok((Network { model, names, origin }, recipe, training.state, progress))
}

fn folder_of(file: &Path) -> &Path {
    file.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// The run folder that `file` goes on in. There is none for a loose file, nor for an earlier checkpoint of a run
/// whose later work would be overwritten.
fn home_of(file: &Path) -> Option<&Path> {
    let weights = file.parent().filter(|folder| folder.ends_with("weights"))?;
    (file.ends_with(LAST) || checkpoint::load(&weights.join(LAST)).is_err()).then(|| folder_of(weights))
}
