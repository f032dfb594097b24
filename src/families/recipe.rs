//! How a family is trained, as plain data: its hyperparameters, its default settings and the habits of its schedule.
//!
//! The fields name behaviours, so the training loop never asks which family it has.

use std::ops::RangeInclusive;

use crate::data::Pipeline;
use crate::metrics::Rules;
use crate::net::engine::Optimizer;

#[derive(Clone, Copy, Debug)]
pub struct Recipe {
    /// The models that it is for, as messages name them.
    pub title: &'static str,
    /// Its hyperparameters, in the order of `hyp.yaml` and `evolve.csv`. They come in parts, so that one recipe can
    /// extend another's.
    pub genes: &'static [&'static [Gene]],
    /// Their default values. One that this file lacks is 0.
    pub defaults: Preset,
    /// What `--hyp` takes by name.
    pub presets: &'static [Preset],

    // The defaults of the flags of these names.
    /// Empty for random weights. It counts only where `--cfg` alone names the model.
    pub weights: &'static str,
    pub epochs: usize,
    pub patience: usize,
    /// `None` chooses it, and its learning rate, by the length of the run.
    pub optimizer: Option<Optimizer>,
    pub cos_lr: bool,
    pub close_mosaic: usize,
    pub keep_classes: bool,

    /// The loss heeds `--label-smoothing`.
    pub smooths_labels: bool,
    pub warmup: Warmup,
    /// After the warm-up, each epoch trains at the rate that the formula gives for the one before.
    pub rate_lags: bool,
    /// The linear schedule reaches `lrf` in the last epoch, rather than just after it.
    pub line_ends_in_last_epoch: bool,
    /// An update falls on each iteration that is a multiple of the batches to accumulate, rather than that many
    /// batches after the last update.
    pub updates_on_multiples: bool,
    /// Gradients that no update has used go on into the next epoch.
    pub carries_gradients: bool,
    /// BatchNorm in a frozen layer uses its running statistics, and leaves them alone.
    pub frozen_statistics: bool,
    /// An epoch that only equals the best fitness starts `--patience` again. It becomes `best.mpk` either way.
    pub tie_renews_patience: bool,

    pub pipeline: Pipeline,
    /// How detections are matched and scored. The columns of `results.csv` are named after them.
    pub rules: Rules,
    /// The NMS threshold of the final validation on COCO.
    pub final_coco_nms_iou: f32,
}

/// How `warmup_epochs` becomes a number of batches, and how accumulation grows over them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Warmup {
    /// Never fewer than this many batches. Accumulation heads for the nominal batch over the real one, unrounded.
    AtLeast(usize),
    /// Over before the last epoch. Accumulation heads for the whole number that it then keeps.
    WithinRun,
}

/// A file of hyperparameters that is compiled in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Preset {
    pub name: &'static str,
    pub yaml: &'static str,
}

/// The [`Preset`] of this name, from this file in `configs/hyps`.
macro_rules! preset {
    ($name:literal, $file:literal) => {
        $crate::families::recipe::Preset {
            name: $name,
            yaml: include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/configs/hyps/", $file)),
        }
    };
}
pub(super) use preset;

/// One hyperparameter: what a file may set it to, and how `--evolve` moves it.
#[derive(Clone, Debug)]
pub struct Gene {
    pub name: &'static str,
    pub allowed: RangeInclusive<f64>,
    /// Mutations stay within these.
    pub limits: RangeInclusive<f64>,
    /// Scales its mutations. At 0 it never changes.
    pub gain: f64,
}

impl Gene {
    pub const fn new(name: &'static str, allowed: RangeInclusive<f64>, limits: RangeInclusive<f64>) -> Self {
        Self { name, allowed, limits, gain: 1.0 }
    }

    /// One that may be any number from 0 up.
    pub const fn weight(name: &'static str, limits: RangeInclusive<f64>) -> Self {
        Self::new(name, 0.0..=f64::MAX, limits)
    }

    /// A probability.
    pub const fn chance(name: &'static str) -> Self {
        Self::new(name, 0.0..=1.0, 0.0..=1.0)
    }

    pub const fn with_gain(self, gain: f64) -> Self {
        Self { gain, ..self }
    }

    // Those that every family has.
    pub const LR0: Self = Self::weight("lr0", 1e-5..=0.1);
    pub const LRF: Self = Self::new("lrf", 0.0..=100.0, 0.01..=1.0);
    pub const MOMENTUM: Self = Self::new("momentum", 0.0..=0.9999, 0.6..=0.98).with_gain(0.3);
    pub const WEIGHT_DECAY: Self = Self::new("weight_decay", 0.0..=1.0, 0.0..=0.001);
    pub const WARMUP_EPOCHS: Self = Self::new("warmup_epochs", 0.0..=1e5, 0.0..=5.0);
    pub const WARMUP_MOMENTUM: Self = Self::new("warmup_momentum", 0.0..=1.0, 0.0..=0.95);
    pub const WARMUP_BIAS_LR: Self = Self::weight("warmup_bias_lr", 0.0..=0.2);
    pub const HSV_H: Self = Self::new("hsv_h", 0.0..=1.0, 0.0..=0.1);
    pub const HSV_S: Self = Self::new("hsv_s", 0.0..=1.0, 0.0..=0.9);
    pub const HSV_V: Self = Self::new("hsv_v", 0.0..=1.0, 0.0..=0.9);
    pub const DEGREES: Self = Self::new("degrees", 0.0..=360.0, 0.0..=45.0);
    pub const TRANSLATE: Self = Self::new("translate", 0.0..=1.0, 0.0..=0.9);
    pub const SCALE: Self = Self::new("scale", 0.0..=1.0, 0.0..=0.9);
    pub const SHEAR: Self = Self::new("shear", 0.0..=89.0, 0.0..=10.0);
    pub const PERSPECTIVE: Self = Self::new("perspective", 0.0..=0.01, 0.0..=0.001).with_gain(0.0);
    pub const FLIPUD: Self = Self::chance("flipud");
    pub const FLIPLR: Self = Self::chance("fliplr").with_gain(0.0);
    pub const MOSAIC: Self = Self::chance("mosaic");
    pub const MIXUP: Self = Self::chance("mixup");
    pub const COPY_PASTE: Self = Self::chance("copy_paste");
}

impl Recipe {
    pub fn genes(&self) -> impl Iterator<Item = &'static Gene> + use<> {
        self.genes.iter().copied().flatten()
    }

    pub fn gene(&self, name: &str) -> Option<&'static Gene> {
        self.genes().find(|gene| gene.name == name)
    }
}
