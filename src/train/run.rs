//! What stays the same throughout a run. Every phase reads it.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::Deserialize;

use super::backend::Backend;
use super::context::Context;
use super::feed::Feed;
use super::progress::{Cursor, Progress, Record, Snapshot};
use super::schedule::Schedule;
use super::settings::Settings;
use crate::checkpoint;
use crate::error::{Error, Result};
use crate::families::{self, Architecture, LossOptions, Recipe};
use crate::files::run_folder::RunFolder;
use crate::net::engine::Optimizer;
use crate::net::summary::Summary;
use crate::net::weights::Weights;
use crate::report::{self, About, Columns};

/// What a run that takes over a folder replaces of the run that was there.
const REPLACED: [&str; 6] =
    ["weights/best.mpk", "weights/last.mpk", "results.csv", "opt.yaml", "metrics.json", "report.html"];

/// A model without its weights.
pub struct Network {
    pub model: Architecture,
    pub names: Vec<String>,
    /// The file that the description came from.
    pub origin: PathBuf,
}

impl std::ops::Deref for Network {
    type Target = Architecture;

    fn deref(&self) -> &Architecture {
        &self.model
    }
}

impl Network {
    pub fn columns(&self, settings: &Settings, recipe: &Recipe) -> Columns {
        let tower_factor = (settings.optimizer == Optimizer::MuSgd)
            .then(|| self.graph.params.iter().map(|it| f64::from(it.boost)).fold(1.0, f64::max))
            .filter(|&factor| factor > 1.0);
        Columns { rules: recipe.rules, tower_factor, losses: self.head.loss_names() }
    }
}

/// Where a run writes.
pub struct Folder {
    pub path: PathBuf,
    /// Only the first rank has it, and only that rank writes.
    lock: Option<RunFolder>,
}

impl Folder {
    /// The first rank calls `take`. The others learn the path.
    pub fn shared(context: Context, take: impl FnOnce() -> Result<RunFolder>) -> Result<Self> {
        let lock = context.ranks.leads().then(take).transpose()?;
        let path = context.ranks.leaders(lock.as_ref().map(|lock| lock.path().to_owned()).unwrap_or_default())?;
        Ok(Self { path, lock })
    }

    /// The folder that `settings` ask for.
    pub fn create(context: Context, settings: &Settings) -> Result<Self> {
        let folder =
            Self::shared(context, || RunFolder::create(&settings.project(), &settings.name, settings.exist_ok))?;
        let replaced = if settings.evolve.is_some() { &["opt.yaml"][..] } else { &REPLACED };
        folder.lock.iter().for_each(|lock| lock.announce_replacing(replaced));
        Ok(folder)
    }

    /// The folder itself, for the rank that writes there.
    pub fn held(&self) -> Option<&RunFolder> {
        self.lock.as_ref()
    }

    /// Fails if the folder has been renamed or removed.
    pub fn verify(&self) -> Result<()> {
        self.held().map_or(Ok(()), RunFolder::verify)
    }

    /// Where it is now, if it can be found.
    pub fn whereabouts(&self) -> Option<PathBuf> {
        self.held().map_or_else(|| Some(self.path.clone()), RunFolder::whereabouts)
    }

    /// The path, for the rank that writes there.
    pub fn writable(&self) -> Option<&Path> {
        self.lock.as_ref().map(RunFolder::path)
    }

    pub fn checkpoint(&self, stem: &str) -> PathBuf {
        self.path.join(checkpoint_file(stem))
    }
}

fn checkpoint_file(stem: &str) -> PathBuf {
    Path::new("weights").join(format!("{stem}.mpk"))
}

pub struct Run<'a> {
    pub context: Context<'a>,
    pub settings: Settings,
    pub recipe: Recipe,
    pub network: Network,
    pub feed: Arc<Feed>,
    pub backend: Box<dyn Backend>,
    /// A generation of a search has none, and saves nothing.
    pub folder: Option<Folder>,
}

/// A run, with the moment that it starts from.
pub struct Ready<'a> {
    pub run: Run<'a>,
    pub start: Snapshot,
    pub record: Record,
}

impl Run<'_> {
    pub fn schedule(&self, cursor: &Cursor) -> Schedule<'_> {
        Schedule { settings: &self.settings, recipe: &self.recipe, epochs: cursor.epochs, batches: cursor.batches }
    }

    pub fn columns(&self) -> Columns {
        self.network.columns(&self.settings, &self.recipe)
    }

    pub fn about(&self) -> Result<About> {
        let mut devices = self.context.ranks.gather(self.backend.describe())?;
        let ranks = if devices.len() > 1 { format!("{} ranks on ", devices.len()) } else { String::new() };
        devices.dedup();
        let Network { model: Architecture { graph, .. }, names, origin } = &self.network;
        Ok(About {
            device: ranks + &devices.join("; "),
            dataset: self.feed.describe(&self.settings.data, names.len()),
            warnings: self.feed.warnings.clone(),
            model: format!("{}: {}", origin.display(), Summary::of(graph).at(self.settings.imgsz)),
            command: Vec::new(),
            names: names.clone(),
        })
    }

    /// The run's folder, if this process writes to one.
    pub fn writable(&self) -> Option<&Path> {
        self.folder.as_ref()?.writable()
    }

    pub fn verify_folder(&self) -> Result<()> {
        self.folder.as_ref().map_or(Ok(()), Folder::verify)
    }

    pub fn draws(&self) -> bool {
        !self.settings.noplots && self.writable().is_some()
    }

    /// Writes `weights/{stem}.mpk`, with all that it takes to resume.
    pub fn save(&self, stem: &str, snapshot: &Snapshot, record: &Record) -> Result<()> {
        let Some(folder) = self.folder.as_ref().and_then(Folder::held) else { return Ok(()) };
        let (file, state) = (checkpoint_file(stem), &*snapshot.state);
        let path = folder.path().join(&file);
        let progress = Progress { settings: self.settings.clone(), cursor: snapshot.cursor, record: record.clone() };
        let progress = serde_json::to_value(progress).map_err(|cause| Error::writing(&path, cause))?;
        // A counter that is not finite would be stored as nil, and the file would not resume.
        Progress::deserialize(&progress).map_err(|cause| {
            Error::failed(format!("{}: not saved, because it would not resume: {cause}", path.display()))
        })?;
        let Network { model: Architecture { spec, .. }, names, .. } = &self.network;
        folder.replace(
            &file,
            checkpoint::writer(&path, (spec, names, &self.usage(None)), &state.ema, Some((state, &progress)))?,
        )
    }

    fn usage(&self, conf_thres: Option<f32>) -> checkpoint::Usage {
        let Settings { imgsz, single_cls, data, .. } = &self.settings;
        let data = data.to_str().map(PathBuf::from);
        checkpoint::Usage { imgsz: Some(*imgsz), data, single_cls: *single_cls, conf_thres }
    }

    /// Writes `weights/best.mpk` without a training state.
    pub fn save_stripped(&self, folder: &RunFolder, weights: &Weights, conf_thres: Option<f32>) -> Result<()> {
        let (file, Network { model: Architecture { spec, .. }, names, .. }) = (checkpoint_file("best"), &self.network);
        folder.replace(
            &file,
            checkpoint::writer(&folder.path().join(&file), (spec, names, &self.usage(conf_thres)), weights, None)?,
        )
    }

    /// Adds the command that resumes the run, if there is a checkpoint to resume.
    pub fn with_resume_command(&self, error: Error) -> Error {
        let last = self.folder.as_ref().and_then(Folder::whereabouts).map(|place| place.join(checkpoint_file("last")));
        match last.filter(|last| last.is_file()) {
            Some(last) => error_with_resume_command(self.context, &error, &last),
            None => error,
        }
    }

    pub fn loss_options(&self) -> LossOptions {
        let (hyp, image_size) = (self.settings.hyp.by_name(), self.settings.imgsz);
        let class_counts = self.feed.class_counts(self.network.classes());
        let options = LossOptions { hyp, image_size, class_counts, ..LossOptions::default() };
        options.with(&[("label_smoothing", self.settings.label_smoothing)])
    }

    /// `--quad` leaves a quarter as many images in a batch, so each weighs four times as much.
    pub fn quad_gain(&self) -> f32 {
        if self.settings.quad { 4.0 } else { 1.0 }
    }

    /// For a model with these weights, which hold its anchors.
    pub fn engine_settings(&self, weights: &Weights) -> families::Settings {
        let options = LossOptions { factors: [self.quad_gain(); 3], ..self.loss_options() };
        let ranks = self.context.ranks.collective();
        families::Settings {
            loss: self.network.loss(&options, weights),
            optimizer: self.settings.optimizer,
            frozen: self.settings.frozen_layers(self.network.graph.layers()),
            frozen_statistics: self.recipe.frozen_statistics,
            sync_bn: self.settings.sync_bn && ranks.is_some(),
            ranks,
        }
    }
}

pub fn error_with_resume_command(context: Context, error: &Error, path: &Path) -> Error {
    let launcher = match context.ranks.count {
        1 => String::new(),
        count => format!("mpirun -n {count} "),
    };
    let command = report::command_line(&["--resume", &path.to_string_lossy()]);
    Error::new(error.kind(), format!("{error}\nTo go on from what is saved:\n  {launcher}{command}"))
}
