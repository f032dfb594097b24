//! How the `ultralytics` package, version 8.4.190, trains YOLOv5u, YOLOv8, YOLO11 and YOLO26.

use crate::data::Pipeline;
use crate::families::recipe::{Gene, Preset, Recipe, Warmup, preset};
use crate::metrics::Rules;

const DEFAULT: Preset = preset!("default", "hyp.ultralytics.yaml");

const GENES: &[Gene] = &[
    Gene::LR0,
    Gene::LRF,
    Gene::MOMENTUM,
    Gene::WEIGHT_DECAY,
    Gene::WARMUP_EPOCHS,
    Gene::WARMUP_MOMENTUM,
    Gene::WARMUP_BIAS_LR,
    Gene::new("nbs", 1.0..=1e6, 1.0..=1e6).with_gain(0.0),
    Gene::weight("box", 1.0..=20.0),
    Gene::weight("cls", 0.1..=4.0),
    Gene::new("cls_pw", 0.0..=1.0, 0.0..=1.0),
    Gene::weight("dfl", 0.4..=12.0),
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
    Gene::chance("bgr"),
    Gene::MOSAIC,
    Gene::MIXUP,
    Gene::chance("cutmix"),
    Gene::COPY_PASTE,
];

pub const RECIPE: Recipe = Recipe {
    title: "YOLOv5u, YOLOv8, YOLO11 and YOLO26",
    genes: &[GENES],
    defaults: DEFAULT,
    presets: &[DEFAULT],
    weights: "",
    epochs: 100,
    patience: 100,
    optimizer: None,
    cos_lr: false,
    close_mosaic: 10,
    keep_classes: true,
    smooths_labels: false,
    warmup: Warmup::WithinRun,
    rate_lags: false,
    line_ends_in_last_epoch: false,
    updates_on_multiples: false,
    carries_gradients: true,
    frozen_statistics: true,
    tie_renews_patience: false,
    pipeline: Pipeline::Ultralytics,
    rules: Rules::Ultralytics,
    final_coco_nms_iou: 0.7,
};
