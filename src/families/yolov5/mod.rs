//! YOLOv5 from v2.0 to v7.0, with anchors, and the YOLOv3 graphs that its code builds.

pub mod assign;
mod autoanchor;
mod blocks;
pub mod criterion;
mod decode;
pub mod head;
mod loss;
pub mod loss_gpu;
mod onnx;
pub mod recipe;
#[cfg(test)]
mod tests;

use serde_yaml::Value;

use super::family::{Family, built_in};
use super::layers::{Layers, Maker};
use super::recipe::Recipe;
use super::spec::{Spec, field};
use crate::net::builder::Problem;

pub struct Yolov5;

impl Family for Yolov5 {
    fn name(&self) -> &'static str {
        "yolov5"
    }

    fn recognises(&self, _: &Value) -> bool {
        true
    }

    fn built_in(&self) -> Vec<(String, String)> {
        let mut all = built_in!("yolov5n", "yolov5s", "yolov5m", "yolov5l", "yolov5x", "yolov5n6", "yolov5s6");
        let leaky = format!("activation: nn.LeakyReLU(0.1)\n{}", all[1].1);
        all.extend(built_in!("yolov5m6", "yolov5l6", "yolov5x6", "yolov5s-ghost", "yolov3-tiny", "tiny"));
        all.push(("yolov5s-LeakyReLU".into(), leaky));
        all
    }

    fn keys(&self) -> &'static [&'static str] {
        &["anchors"]
    }

    fn read(&self, description: &Value, _: Option<&str>, spec: &mut Spec) -> Result<(), Problem> {
        spec.read_multiples(description)?;
        let expected = "a count such as 3, or a list per output such as [10, 13, 16, 30]";
        field(description, "anchors", expected).map(|anchors| spec.anchors = Some(anchors))
    }

    fn recipe(&self, _: &Spec) -> Recipe {
        recipe::RECIPE
    }

    fn modules(&self) -> Vec<Maker> {
        [&super::blocks::MODULES[..], &blocks::MODULES].concat()
    }

    fn prepare(&self, layers: &mut Layers) -> Result<(), Problem> {
        layers.unscaled_channels = Some(head::anchors_per_level(layers.spec)? * (5 + layers.spec.nc));
        layers.is_probed = true;
        Ok(())
    }
}
