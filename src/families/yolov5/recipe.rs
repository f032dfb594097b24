//! How YOLOv5 v7.0 trains.

use crate::data::Pipeline;
use crate::families::recipe::{Gene, Preset, Recipe, Warmup, preset};
use crate::metrics::Rules;
use crate::net::engine::Optimizer;

const LOW: Preset = preset!("low", "hyp.scratch-low.yaml");

pub const GENES: &[Gene] = &[
    Gene::LR0,
    Gene::LRF,
    Gene::MOMENTUM,
    Gene::WEIGHT_DECAY,
    Gene::WARMUP_EPOCHS,
    Gene::WARMUP_MOMENTUM,
    Gene::WARMUP_BIAS_LR,
    Gene::weight("box", 0.02..=0.2),
    Gene::weight("cls", 0.2..=4.0),
    Gene::weight("cls_pw", 0.5..=2.0),
    Gene::weight("obj", 0.2..=4.0),
    Gene::weight("obj_pw", 0.5..=2.0),
    Gene::new("iou_t", 0.0..=1.0, 0.1..=0.7).with_gain(0.0),
    Gene::new("anchor_t", 1.01..=1000.0, 2.0..=8.0),
    Gene::new("anchors", 0.0..=16.0, 2.0..=10.0).with_gain(2.0),
    Gene::new("fl_gamma", 0.0..=10.0, 0.0..=2.0).with_gain(0.0),
    Gene::HSV_H,
    Gene::HSV_S,
    Gene::HSV_V,
    Gene::DEGREES,
    Gene::TRANSLATE,
    Gene::SCALE,
    Gene::SHEAR,
    Gene::PERSPECTIVE,
    Gene::FLIPUD,
    Gene::FLIPLR,
    Gene::MOSAIC,
    Gene::MIXUP,
    Gene::COPY_PASTE,
];

pub const RECIPE: Recipe = Recipe {
    title: "YOLOv5",
    genes: &[GENES],
    defaults: LOW,
    presets: &[
        LOW,
        preset!("med", "hyp.scratch-med.yaml"),
        preset!("high", "hyp.scratch-high.yaml"),
        preset!("demo", "hyp.demo.yaml"),
    ],
    weights: "yolov5s.mpk",
    epochs: 100,
    patience: 100,
    optimizer: Some(Optimizer::Sgd),
    cos_lr: false,
    close_mosaic: 0,
    keep_classes: false,
    smooths_labels: true,
    warmup: Warmup::AtLeast(100),
    rate_lags: true,
    line_ends_in_last_epoch: false,
    updates_on_multiples: false,
    carries_gradients: false,
    frozen_statistics: false,
    tie_renews_patience: true,
    pipeline: Pipeline::Yolov5,
    rules: Rules::Yolov5,
    final_coco_nms_iou: 0.65,
};
