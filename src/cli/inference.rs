//! The flags that `val` and `detect` share, and the model that they name.

use std::path::PathBuf;

use super::devices::DeviceFlags;
use super::download::NetworkArgs;
use crate::error::Result;
use crate::predict::{self, Backend, Model};
use crate::types::graph::Graph;
use crate::{checkpoint, model};

#[derive(clap::Args, Clone, Debug)]
pub struct InferenceFlags {
    /// A .mpk file, a YOLOv5 .pt file, or a release name
    #[arg(long, value_name = "FILE", default_value = "yolov5s.pt")]
    pub weights: PathBuf,
    /// The long side that images are scaled to; use the size that the model was trained at
    #[arg(long, aliases = ["img", "img-size"], value_name = "PIXELS", default_value_t = 640)]
    pub imgsz: usize,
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
    pub graph: Graph,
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
        let path = super::weights::find(&self.weights, &self.network.network())?;
        let checkpoint = checkpoint::load(&path)?;
        let graph = model::graph(&checkpoint.spec, path.display())?;
        model::check_weights(&graph, &checkpoint.weights, path.display())?;
        let backend = Backend::open(&self.device.request(), &checkpoint.spec, self.half, !self.no_matrix)?;
        Ok(Loaded {
            model: backend.load(&graph, &checkpoint.weights)?,
            device: backend.to_string(),
            description: format!("{}: {}", path.display(), model::Summary::of(&graph)),
            names: checkpoint.names,
            graph,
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
