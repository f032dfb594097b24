//! The settings of YOLOv5's loss for one model. `loss` computes it in Burn tensors, and `loss_gpu` in our kernels.

use crate::families::LossOptions;

/// The gains are scaled for the model and the image size.
#[derive(Clone, Debug)]
pub struct Criterion {
    pub box_gain: f32,
    pub obj_gain: f32,
    pub cls_gain: f32,
    /// The weight of each level's objectness.
    pub balance: Vec<f32>,
    pub obj_pw: f32,
    pub cls_pw: f32,
    pub anchor_t: f32,
    pub fl_gamma: f32,
    pub label_smoothing: f32,
    /// `[level][anchor]`: width and height in cells.
    pub anchors: Vec<Vec<[f32; 2]>>,
    pub classes: usize,
}

impl Criterion {
    /// The gains in `options` are those for 3 levels, 80 classes and 640 pixels.
    pub fn new(options: &LossOptions, cells: &[f32], per_level: usize, classes: usize) -> Self {
        let anchors: Vec<_> = cells.as_chunks().0.chunks(per_level).map(<[_]>::to_vec).collect();
        let (levels, area) = (anchors.len(), (options.image_size as f32 / 640.0).powi(2));
        let [boxes, objects, labels] = options.factors.map(|factor| 3.0 / levels as f32 * factor);
        let balance: &[f32] = if levels == 3 { &[4.0, 1.0, 0.4] } else { &[4.0, 1.0, 0.25, 0.06, 0.02] };
        Self {
            box_gain: options.get("box", 0.05) * boxes,
            obj_gain: options.get("obj", 1.0) * area * objects,
            cls_gain: options.get("cls", 0.5) * classes as f32 / 80.0 * labels,
            balance: (0..levels).map(|level| balance[level.min(balance.len() - 1)]).collect(),
            obj_pw: options.get("obj_pw", 1.0),
            cls_pw: options.get("cls_pw", 1.0),
            anchor_t: options.get("anchor_t", 4.0),
            fl_gamma: options.get("fl_gamma", 0.0),
            label_smoothing: options.get("label_smoothing", 0.0),
            anchors,
            classes,
        }
    }

    /// The target of one class's score on a match.
    pub fn class_target(&self, is_the_label: bool) -> f32 {
        let doubt = self.label_smoothing / 2.0;
        if is_the_label { 1.0 - doubt } else { doubt }
    }
}
