//! What a validation finds.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{Delivery, Rules};
use crate::net::engine::Losses;

/// Each curve has this many points. Point `i` lies at `i / 999`.
pub const CURVE_POINTS: usize = 1000;

/// The four headline figures, for one class or averaged over the classes that have labels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Metrics {
    /// Precision at IoU 0.5 and at the confidence with the best mean F1.
    pub precision: f64,
    /// Recall at the same point.
    pub recall: f64,
    /// Average precision at IoU 0.5.
    pub map50: f64,
    /// Average precision, averaged over IoU 0.5, 0.55 ... 0.95.
    pub map50_95: f64,
}

impl Metrics {
    /// The one figure that picks the best epoch of a YOLOv5 or YOLOv7 model: 0.1 mAP50 + 0.9 mAP50-95. For
    /// Ultralytics' models it is mAP50-95 alone.
    pub fn fitness(&self) -> f64 {
        0.1 * self.map50 + 0.9 * self.map50_95
    }
}

/// One class's curves at IoU 0.5, each of [`CURVE_POINTS`] values.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Curves {
    /// Over confidence.
    pub precision: Vec<f32>,
    /// Over confidence.
    pub recall: Vec<f32>,
    /// Over confidence.
    pub f1: Vec<f32>,
    /// Precision over recall.
    pub precision_by_recall: Vec<f32>,
}

/// The results of a class that has labels.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ClassResult {
    pub class: usize,
    /// Images with a label of this class.
    pub images: usize,
    /// Labels of this class.
    pub instances: usize,
    pub metrics: Metrics,
    pub curves: Curves,
}

/// Counts by predicted and true class. Index `classes` is the background.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Confusion {
    pub classes: usize,
    /// Detections count if they exceed this.
    pub confidence: f32,
    /// By predicted and true class. Pairs that never occur are left out, since with many classes most do not.
    pub counts: BTreeMap<(usize, usize), u32>,
}

/// A box to draw on a [`Picture`], in that picture's pixels.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Mark {
    /// Left, top, right, bottom.
    pub xyxy: [f32; 4],
    pub class: usize,
    /// `None` for a label.
    pub confidence: Option<f32>,
    /// False for a missed label or a false alarm.
    pub matched: bool,
}

/// A validation image, shrunk for display, with what was and what should have been found in it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Picture {
    pub path: PathBuf,
    pub width: usize,
    pub height: usize,
    /// RGB bytes: `[y, x, 3]`.
    pub pixels: Vec<u8>,
    pub labels: Vec<Mark>,
    /// Only those confident enough to show.
    pub detections: Vec<Mark>,
}

/// The images that a report shows.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Gallery {
    /// Up to 16 images from each of the first three batches, with detections over confidence 0.25.
    pub batches: Vec<Vec<Picture>>,
    /// The images with the most labels that `detect` misses at its best threshold, worst first.
    pub misses: Vec<Picture>,
    /// The images with the most false alarms there, worst first.
    pub false_alarms: Vec<Picture>,
}

/// Milliseconds per image. The three phases share out the wall time, so they add up to it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Speed {
    pub load: f64,
    pub inference: f64,
    pub nms: f64,
}

/// COCO's twelve standard figures, in the order of [`COCO_FIGURES`]. One with no labels in its range is -1.
pub type CocoFigures = [f64; 12];

/// The key in `metrics.json` and the printed name of each of COCO's figures.
pub const COCO_FIGURES: [(&str, &str); 12] = [
    ("ap", "Average Precision  (AP) @[ IoU=0.50:0.95 | area=   all | maxDets=100 ]"),
    ("ap50", "Average Precision  (AP) @[ IoU=0.50      | area=   all | maxDets=100 ]"),
    ("ap75", "Average Precision  (AP) @[ IoU=0.75      | area=   all | maxDets=100 ]"),
    ("ap_small", "Average Precision  (AP) @[ IoU=0.50:0.95 | area= small | maxDets=100 ]"),
    ("ap_medium", "Average Precision  (AP) @[ IoU=0.50:0.95 | area=medium | maxDets=100 ]"),
    ("ap_large", "Average Precision  (AP) @[ IoU=0.50:0.95 | area= large | maxDets=100 ]"),
    ("ar1", "Average Recall     (AR) @[ IoU=0.50:0.95 | area=   all | maxDets=  1 ]"),
    ("ar10", "Average Recall     (AR) @[ IoU=0.50:0.95 | area=   all | maxDets= 10 ]"),
    ("ar100", "Average Recall     (AR) @[ IoU=0.50:0.95 | area=   all | maxDets=100 ]"),
    ("ar_small", "Average Recall     (AR) @[ IoU=0.50:0.95 | area= small | maxDets=100 ]"),
    ("ar_medium", "Average Recall     (AR) @[ IoU=0.50:0.95 | area=medium | maxDets=100 ]"),
    ("ar_large", "Average Recall     (AR) @[ IoU=0.50:0.95 | area= large | maxDets=100 ]"),
];

/// All that one validation found.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Validation {
    pub rules: Rules,
    /// The name of every class, by index.
    pub names: Vec<String>,
    pub images: usize,
    pub instances: usize,
    pub metrics: Metrics,
    /// The classes that have labels, in order.
    pub classes: Vec<ClassResult>,
    /// The confidence at which precision and recall are read.
    pub best_confidence: f64,
    /// The smoothed class-mean F1 over confidence, whose first maximum is at `best_confidence`.
    pub mean_f1: Vec<f32>,
    pub confusion: Confusion,
    /// Means over batches. Zeros unless they were asked for.
    pub losses: Losses,
    pub speed: Speed,
    /// What `detect` makes of the same images. Only a final validation has it.
    pub delivery: Option<Delivery>,
    /// Empty unless it was asked for.
    pub gallery: Gallery,
    /// Only with COCO annotations.
    pub coco: Option<CocoFigures>,
    /// What makes the figures less than the whole truth, a sentence each.
    pub cautions: Vec<String>,
}
