//! YOLOv5's loss: which cells answer for which label, and the box, objectness and class terms.
//!
//! `tensors` computes it on Burn tensors, for gradients. `numbers` computes it image by image, for validation.

mod assign;
mod numbers;
mod tensors;
#[cfg(test)]
mod tests;

pub use numbers::Sums;

use crate::net::engine::LossSettings;
use crate::net::graph::Graph;
use crate::net::weights::Weights;

/// Keeps the divisions in CIoU finite.
const EPSILON: f32 = 1e-7;
/// The weight of positives in the focal loss.
const FOCAL_ALPHA: f32 = 0.25;

/// The loss's hyperparameters as a hyp file gives them, before any scaling. The default is `hyp.scratch-low`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Gains {
    pub box_gain: f32,
    pub obj_gain: f32,
    pub cls_gain: f32,
    pub obj_pw: f32,
    pub cls_pw: f32,
    pub anchor_t: f32,
    pub fl_gamma: f32,
    pub label_smoothing: f32,
}

impl Default for Gains {
    fn default() -> Self {
        Self {
            box_gain: 0.05,
            obj_gain: 1.0,
            cls_gain: 0.5,
            obj_pw: 1.0,
            cls_pw: 1.0,
            anchor_t: 4.0,
            fl_gamma: 0.0,
            label_smoothing: 0.0,
        }
    }
}

/// Scales the gains, which were tuned for 3 levels, 80 classes and 640 pixels.
pub fn settings(gains: &Gains, graph: &Graph, image_size: usize) -> LossSettings {
    let levels = graph.heads.len();
    let per_level = 3.0 / levels as f32;
    let balance: &[f32] = if levels == 3 { &[4.0, 1.0, 0.4] } else { &[4.0, 1.0, 0.25, 0.06, 0.02] };
    LossSettings {
        box_gain: gains.box_gain * per_level,
        obj_gain: gains.obj_gain * (image_size as f32 / 640.0).powi(2) * per_level,
        cls_gain: gains.cls_gain * graph.classes as f32 / 80.0 * per_level,
        balance: (0..levels).map(|level| balance[level.min(balance.len() - 1)]).collect(),
        obj_pw: gains.obj_pw,
        cls_pw: gains.cls_pw,
        anchor_t: gains.anchor_t,
        fl_gamma: gains.fl_gamma,
        label_smoothing: gains.label_smoothing,
    }
}

/// The loss of one model: its settings with that model's anchors and classes.
#[derive(Clone, Debug)]
pub struct Criterion {
    settings: LossSettings,
    /// `[level][anchor]`: width and height in cells.
    anchors: Vec<Vec<[f32; 2]>>,
    classes: usize,
}

impl Criterion {
    pub fn new(settings: &LossSettings, graph: &Graph, weights: &Weights) -> Self {
        let (sizes, _) = weights[&graph.anchors_name].values.as_chunks();
        let anchors = sizes.chunks(graph.anchors).map(<[_]>::to_vec).collect();
        Self { settings: settings.clone(), anchors, classes: graph.classes }
    }

    /// The target of one class's score on a match.
    fn class_target(&self, is_the_label: bool) -> f32 {
        let doubt = self.settings.label_smoothing / 2.0;
        if is_the_label { 1.0 - doubt } else { doubt }
    }
}
