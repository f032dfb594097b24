//! How YOLOv7 trains. YOLOv5's warm-up floor, clipping and mAP stand in for its own; docs/training.md says why.

use crate::data::Pipeline;
use crate::families::recipe::{Gene, Preset, Recipe, preset};
use crate::families::{Spec, yolov5};

const P5: Preset = preset!("p5", "hyp.scratch.p5.yaml");
const TINY: Preset = preset!("tiny", "hyp.scratch.tiny.yaml");

pub const RECIPE: Recipe = Recipe {
    title: "YOLOv7",
    genes: &[yolov5::recipe::GENES, &[Gene::chance("paste_in"), Gene::chance("loss_ota").with_gain(0.0)]],
    defaults: P5,
    presets: &[P5, TINY, preset!("custom", "hyp.scratch.custom.yaml")],
    weights: "",
    epochs: 300,
    patience: 0,
    cos_lr: true,
    line_ends_in_last_epoch: true,
    updates_on_multiples: true,
    pipeline: Pipeline::Yolov7,
    ..yolov5::recipe::RECIPE
};

/// The tiny model, the one without an SPPCSPC block, has lighter augmentation.
pub fn recipe(spec: &Spec) -> Recipe {
    let is_tiny = spec.rows().any(|row| row.2 == "SP");
    Recipe { defaults: if is_tiny { TINY } else { P5 }, ..RECIPE }
}
