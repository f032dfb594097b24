//! What a run tells its reporters.

use std::sync::Arc;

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
    /// Whether `metrics` and `val` are this epoch's own.
    pub validated: bool,
    /// The validation split has changed since, so later rows cannot be compared with this one.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub outdated: bool,
}

impl EpochRow {
    /// YOLOv5's names for the columns after `epoch`, which are also its TensorBoard tags.
    pub const COLUMNS: [&str; 13] = [
        "train/box_loss",
        "train/obj_loss",
        "train/cls_loss",
        "metrics/precision",
        "metrics/recall",
        "metrics/mAP_0.5",
        "metrics/mAP_0.5:0.95",
        "val/box_loss",
        "val/obj_loss",
        "val/cls_loss",
        "x/lr0",
        "x/lr1",
        "x/lr2",
    ];

    pub fn values(&self) -> [f64; 13] {
        let (train, val, lr) = (self.train.map(f64::from), self.val.map(f64::from), self.lr);
        let Metrics { precision, recall, map50, map50_95 } = self.metrics;
        [train[0], train[1], train[2], precision, recall, map50, map50_95, val[0], val[1], val[2], lr[0], lr[1], lr[2]]
    }

    /// The value in a column, unless it only repeats an earlier validation's.
    pub(super) fn measured(&self, column: usize) -> Option<f64> {
        (self.validated || !(3..10).contains(&column)).then(|| self.values()[column])
    }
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
    pub memory: Option<u64>,
}

/// One thing that happened in training.
#[derive(Clone, Debug)]
pub enum Event {
    /// Every training label: class, and normalised centre x, centre y, width and height.
    Labels(Vec<(u32, [f32; 4])>),
    /// One of the run's first three batches, by index, to be drawn.
    Sample(usize, Arc<Batch>),
    Step(Step),
    Trained(Trained),
}

/// How training went, for the final report.
#[derive(Clone, Debug, Default)]
pub struct Training {
    pub rows: Vec<EpochRow>,
    /// The images that this process trained on and the time that took, validation aside.
    pub images: usize,
    pub seconds: f64,
    /// The most bytes that were reserved on the GPU.
    pub memory: Option<u64>,
    /// The epoch that `best.mpk` holds, where that is known. A fitter one may not have been saved.
    pub kept_epoch: Option<usize>,
    /// Each resume that changed a setting: the epochs done by then, and its arguments.
    pub resumes: Vec<(usize, Vec<String>)>,
}

impl Training {
    /// The row of the model in `best.mpk`.
    pub(super) fn kept_row(&self) -> Option<&EpochRow> {
        self.kept_epoch.map_or_else(|| best_row(&self.rows), |epoch| self.rows.get(epoch))
    }
}

/// The fittest epoch on the present validation split. Of equals, the latest.
pub fn best_row(rows: &[EpochRow]) -> Option<&EpochRow> {
    rows.iter()
        .filter(|row| row.validated && !row.outdated)
        .max_by(|a, b| a.metrics.fitness().total_cmp(&b.metrics.fitness()))
}
