//! What a run tells its reporters.

use std::sync::Arc;

use crate::metrics::Rules;
use crate::metrics::results::Metrics;
use crate::net::batch::Batch;
use crate::net::engine::Losses;

/// What a run is, in the words that the console and the HTML report show.
#[derive(Clone, Debug, Default)]
pub struct About {
    /// The GPU, API and precision: `NVIDIA H100 (Vulkan), mixed precision`.
    pub device: String,
    /// `bccd/data.yaml: 3 classes; train: 205 images, 2804 boxes, 0 backgrounds; val: ...`.
    pub dataset: String,
    /// What the scan found wrong with it.
    pub warnings: Vec<String>,
    /// `yolov5n.pt: 1,767,976 parameters, 4.2 GFLOPs`.
    pub model: String,
    /// The arguments that reproduce the run, without the program's name and unquoted.
    pub command: Vec<String>,
    /// Class names by index.
    pub names: Vec<String>,
}

/// One row of `results.csv`. Checkpoints store these, so that the file can always be written anew.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct EpochRow {
    /// Counted from 0.
    pub epoch: usize,
    /// The mean training losses.
    pub train: Losses,
    /// An epoch without validation repeats the last ones, at first zeros.
    pub metrics: Metrics,
    /// The mean validation losses, repeated likewise.
    pub val: Losses,
    /// The learning rates of biases, convolution weights and BatchNorm weights.
    pub lr: [f64; 3],
    /// The time that the run had trained for by the end of this epoch.
    #[serde(default)]
    pub seconds: f64,
    /// Whether `metrics` and `val` are this epoch's own.
    pub validated: bool,
    /// The validation split has changed since, so later rows cannot be compared with this one.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub outdated: bool,
}

/// Where training stands after one batch.
#[derive(Clone, Copy, Debug)]
pub struct Step {
    /// Counted from 0.
    pub epoch: usize,
    /// The length of the run, which a time budget may change.
    pub epochs: usize,
    /// The batches of this epoch that are done, this one included.
    pub done: usize,
    pub batches: usize,
    /// The images of this batch, over all ranks.
    pub images: usize,
    /// The epoch's mean losses so far, once the device has handed any over.
    pub losses: Option<Losses>,
    /// Bytes reserved on the GPU.
    pub memory: Option<u64>,
}

/// An epoch whose last batch is done. Its validation is still to come.
#[derive(Clone, Copy, Debug)]
pub struct Trained {
    /// Counted from 0.
    pub epoch: usize,
    pub epochs: usize,
    pub losses: Losses,
    /// What this process saw of the epoch, over all ranks, and how long that took.
    pub images: usize,
    pub seconds: f64,
    /// The seconds that training has waited for validation since the last such event.
    pub waited: f64,
    pub memory: Option<u64>,
}

/// What validation costs, going by the one that is under way.
#[derive(Clone, Copy, Debug)]
pub struct Validating {
    /// For the whole split.
    pub seconds: f64,
    /// Every so many epochs are validated.
    pub period: usize,
    /// The next epoch trains meanwhile.
    pub overlaps: bool,
}

/// One thing that happened in training.
#[derive(Clone, Debug)]
pub enum Event {
    /// Every training label: class, and normalised centre x, centre y, width and height.
    Labels(Vec<(u32, [f32; 4])>),
    /// A batch to be drawn, with its number in the run.
    Sample(usize, Arc<Batch>),
    Step(Step),
    Trained(Trained),
    Validating(Validating),
}

/// The fittest epoch on the present validation split. Of equals, the latest.
pub fn best_row(rows: &[EpochRow], rules: Rules) -> Option<&EpochRow> {
    rows.iter()
        .filter(|row| row.validated && !row.outdated)
        .max_by(|a, b| rules.fitness(&a.metrics).total_cmp(&rules.fitness(&b.metrics)))
}
