//! YOLOv5u, YOLOv8, YOLO11 and YOLO26, which share one schema, one head without anchors and one loss.

pub mod assign;
mod assign_gpu;
mod blocks;
mod decode;
mod head;
pub mod loss;
mod loss_gpu;
mod onnx;
mod options;
pub mod recipe;

#[cfg(test)]
pub use decode::Points;
use serde_yaml::Value;

use super::family::{Family, built_in};
use super::layers::{Layers, Maker};
use super::pickled::Modules;
use super::recipe::Recipe;
use super::spec::Spec;
use crate::net::builder::Problem;
use crate::net::weights::Weights;

pub struct Ultralytics;

impl Family for Ultralytics {
    fn name(&self) -> &'static str {
        "ultralytics"
    }

    fn recognises(&self, description: &Value) -> bool {
        let last = description.get("head").and_then(Value::as_sequence).and_then(|rows| rows.last());
        let wants_anchors = last.and_then(|row| row.get(3)?.get(1)).is_some_and(|argument| argument == "anchors");
        description.get("scales").is_some() || !(wants_anchors || description.get("anchors").is_some())
    }

    fn built_in(&self) -> Vec<(String, String)> {
        let sizes = |(name, text): (String, String)| {
            let (stem, ending) = name.strip_suffix('u').map_or((&*name, ""), |stem| (stem, "u"));
            options::SIZES.map(|size| (format!("{stem}{size}{ending}"), format!("scale: {size}\n{text}")))
        };
        built_in!("yolov5u", "yolov8", "yolo11", "yolo26").into_iter().flat_map(sizes).collect()
    }

    fn keys(&self) -> &'static [&'static str] {
        &["scales", "scale", "reg_max", "end2end", "channels", "yaml_file"]
    }

    fn read(&self, description: &Value, file: Option<&str>, spec: &mut Spec) -> Result<(), Problem> {
        options::read(description, file, spec)
    }

    fn recipe(&self, _: &Spec) -> Recipe {
        recipe::RECIPE
    }

    fn modules(&self) -> Vec<Maker> {
        // Their own Bottleneck takes other arguments, and no stock model has one as a layer.
        let shared = super::blocks::MODULES.into_iter().filter(|(name, _)| *name != "Bottleneck");
        shared.chain(blocks::MODULES).chain(head::MODULES).collect()
    }

    fn prepare(&self, _: &mut Layers) -> Result<(), Problem> {
        Ok(())
    }

    fn adopt(&self, spec: &mut Spec, modules: &Modules) {
        options::adopt(spec, modules);
    }

    fn keep_shapes(&self, spec: &mut Spec, pretrained: &Weights) {
        let last = pretrained.get(&format!("model.{}.cv3.0.2.weight", spec.rows().count().saturating_sub(1)));
        spec.options
            .extend(last.and_then(|it| it.shape.get(1)).map(|&width| (options::CLASS_WIDTH.into(), width.into())));
    }
}
