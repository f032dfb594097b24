//! The flags that `val` and `detect` share, and the model that they name.

use std::path::{Path, PathBuf};

use super::devices::DeviceFlags;
use super::download::NetworkArgs;
use crate::error::{Error, Result};
use crate::predict::{self, Backend, Model};
use crate::{checkpoint, model};

#[derive(clap::Args, Clone, Debug)]
pub struct InferenceFlags {
    /// A .mpk file, a YOLOv5 .pt file, or a release name. Several are an ensemble
    #[arg(long, value_name = "FILE", num_args = 1.., action = clap::ArgAction::Set, default_value = "yolov5s.pt")]
    pub weights: Vec<PathBuf>,
    #[command(flatten)]
    device: DeviceFlags,
    /// Join three scaled and mirrored passes: slower, and often more accurate
    #[arg(long)]
    pub augment: bool,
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
    /// The file and the model's size, in words.
    pub description: String,
}

impl InferenceFlags {
    pub fn threads(&self) -> usize {
        if self.workers == 0 { predict::cores() } else { self.workers.min(4 * predict::cores()) }
    }

    pub fn load(&self) -> Result<Loaded> {
        // A wrong --device is found before any download.
        Backend::check(&self.device.request())?;
        let mut ensemble = self.load_one(&self.weights[0])?;
        for argument in &self.weights[1..] {
            let member = self.load_one(argument)?;
            let (first, other) = (self.weights[0].display(), argument.display());
            if member.names.len() != ensemble.names.len() {
                return Err(Error::input(format!(
                    "{first} has {} classes and {other} has {}; join only models of the same classes",
                    ensemble.names.len(),
                    member.names.len()
                )));
            } else if member.names != ensemble.names {
                tracing::warn!(
                    "{other} has other class names than {first}, whose names are used; they are matched by index"
                );
            }
            ensemble.description += &format!("; {}", member.description);
            ensemble.model = ensemble.model.join(member.model);
        }
        Ok(ensemble)
    }

    fn load_one(&self, argument: &Path) -> Result<Loaded> {
        let path = super::weights::find(argument, &self.network.network())?;
        let checkpoint = checkpoint::load(&path)?;
        let graph = model::graph(&checkpoint.spec, path.display())?;
        model::check_weights(&graph, &checkpoint.weights, path.display())?;
        let backend = Backend::open(&self.device.request(), &checkpoint.spec, self.half, !self.no_matrix)?;
        Ok(Loaded {
            model: backend.load(&graph, &checkpoint.weights)?,
            device: backend.to_string(),
            description: format!("{}: {}", path.display(), model::Summary::of(&graph)),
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
