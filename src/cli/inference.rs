//! The flags that `val`, `detect` and `label` share, and the model that they name.

use std::path::{Path, PathBuf};

use super::devices::DeviceFlags;
use super::download::NetworkArgs;
use crate::checkpoint::Usage;
use crate::data::Pipeline;
use crate::error::{Error, Result};
use crate::metrics::Rules;
use crate::net::summary::Summary;
use crate::predict::{self, Backend, Deployed, DetectorOptions, Model};
use crate::report::counted;
use crate::{checkpoint, families};

#[derive(clap::Args, Clone, Debug)]
pub struct InferenceFlags {
    /// A .mpk file, a .pt file, or a release name. Several are an ensemble
    #[arg(long, value_name = "FILE", num_args = 1.., action = clap::ArgAction::Set, default_value = "yolov5s.pt")]
    pub weights: Vec<PathBuf>,
    #[command(flatten)]
    device: DeviceFlags,
    /// Join three scaled and mirrored passes: slower, and often more accurate
    #[arg(long)]
    pub augment: bool,
    /// Use YOLO26's one-to-one head, which needs no NMS
    #[arg(long)]
    nms_free: bool,
    /// Compute in f16, on a GPU that has it
    #[arg(long)]
    half: bool,
    /// Do not use the GPU's matrix units
    #[arg(long)]
    no_matrix: bool,
    /// CPU threads; 0 takes all cores
    #[arg(long, value_name = "N", default_value_t = 0)]
    workers: usize,
    #[command(flatten)]
    pub network: NetworkArgs,
}

/// A model ready to run.
pub struct Loaded {
    pub model: Model,
    pub names: Vec<String>,
    /// The device and precision, in words.
    pub device: String,
    pub rules: Rules,
    /// How validation loads its images.
    pub pipeline: Pipeline,
    /// An ensemble has its first member's, but no threshold.
    pub usage: Usage,
    nms_free: bool,
    /// The file and the size of each member.
    members: Vec<(PathBuf, Summary)>,
}

/// The value of `--conf-thres`.
#[derive(Clone, Copy, Debug)]
pub enum Threshold {
    Given(f32),
    /// The one that the model records.
    Best,
}

impl std::str::FromStr for Threshold {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.eq_ignore_ascii_case("best") {
            true => Ok(Self::Best),
            false => fraction(text).map(Self::Given).map_err(|_| "use a number from 0 to 1, such as 0.25, or `best`"),
        }
    }
}

impl Threshold {
    /// For the model in `weights`.
    pub fn of(self, usage: &Usage, weights: &Path) -> Result<f32> {
        match self {
            Self::Given(value) => Ok(value),
            Self::Best => usage.conf_thres.ok_or_else(|| {
                Error::input(format!(
                    "--conf-thres best: there is none for {}, since only a finished run's best.mpk records one, for use \
                     alone and with its usual head; give a number, such as the one that `yolotrain val` advises",
                    weights.display()
                ))
            }),
        }
    }
}

impl Loaded {
    /// The size to use if none is given.
    pub fn imgsz(&self) -> usize {
        self.detector_options().imgsz
    }

    pub fn detector_options(&self) -> DetectorOptions {
        DetectorOptions::suiting(self.rules, &self.usage)
    }

    pub fn threshold(&self, given: Threshold) -> Result<f32> {
        given.of(&self.usage, &self.members[0].0)
    }

    /// The files, and the model's size and cost at `imgsz`, in words.
    pub fn describe(&self, imgsz: usize) -> String {
        let member = |(path, summary): &(PathBuf, Summary)| format!("{}: {}", path.display(), summary.at(imgsz));
        let head = if self.nms_free { "; its one-to-one head" } else { "" };
        self.members.iter().map(member).collect::<Vec<_>>().join("; ") + head
    }

    /// The arguments that load it again.
    pub fn flags(&self) -> Vec<String> {
        let files = self.members.iter().map(|(path, _)| path.to_string_lossy().into_owned());
        std::iter::once("--weights".to_owned()).chain(files).chain(self.nms_free.then(|| "--nms-free".into())).collect()
    }
}

impl InferenceFlags {
    pub fn threads(&self) -> usize {
        if self.workers == 0 { predict::cores() } else { self.workers.min(4 * predict::cores()) }
    }

    pub fn load(&self) -> Result<Loaded> {
        // A wrong --device is found before any download.
        Backend::check(&self.device.request())?;
        if self.nms_free && (self.augment || self.weights.len() > 1) {
            tracing::warn!("the boxes of --augment or of several --weights are joined by NMS, even with --nms-free");
        }
        let mut ensemble = self.load_one(&self.weights[0])?;
        for argument in &self.weights[1..] {
            let member = self.load_one(argument)?;
            let (first, other) = (self.weights[0].display(), argument.display());
            if member.names.len() != ensemble.names.len() {
                return Err(Error::input(format!(
                    "{first} has {} and {other} has {}; join only models of the same classes",
                    counted(ensemble.names.len(), "class"),
                    member.names.len()
                )));
            } else if member.names != ensemble.names {
                tracing::warn!(
                    "{other} has other class names than {first}, whose names are used; they are matched by index"
                );
            }
            ensemble.members.extend(member.members);
            ensemble.usage.conf_thres = None;
            ensemble.model = ensemble.model.join(member.model);
        }
        Ok(ensemble)
    }

    fn load_one(&self, argument: &Path) -> Result<Loaded> {
        let path = super::weights::find(argument, &self.network.network())?;
        let checkpoint = checkpoint::load(&path)?;
        let Deployed { architecture, usage, nms_free } = predict::for_inference(&checkpoint, &path, self.nms_free)?;
        let backend = Backend::open(&self.device.request(), &checkpoint.spec, self.half, !self.no_matrix)?;
        let recipe = families::recipe(&checkpoint.spec);
        Ok(Loaded {
            model: backend.load(&architecture, &checkpoint.weights)?,
            device: backend.to_string(),
            rules: recipe.rules,
            pipeline: recipe.pipeline,
            usage,
            nms_free,
            members: vec![(path, Summary::of(&architecture.graph))],
            names: checkpoint.names,
        })
    }
}

/// Parses a threshold.
pub fn fraction(text: &str) -> Result<f32, &'static str> {
    text.parse().ok().filter(|value| (0.0..=1.0).contains(value)).ok_or("use a number from 0 to 1, such as 0.25")
}

/// Parses a count that cannot be zero.
pub fn positive(text: &str) -> Result<usize, &'static str> {
    text.parse().ok().filter(|&value| value > 0).ok_or("use a whole number from 1 up")
}

/// Parses a count that may be zero.
pub fn whole<T: std::str::FromStr>(text: &str) -> Result<T, &'static str> {
    text.parse().map_err(|_| "use a whole number from 0 up")
}
