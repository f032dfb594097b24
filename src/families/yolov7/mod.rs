//! YOLOv7-tiny, YOLOv7 and YOLOv7x: YOLOv5's head on other blocks, trained with SimOTA.

mod blocks;
mod head;
pub mod recipe;
pub mod simota;
mod simota_gpu;

use serde_yaml::Value;

use super::family::{Family, built_in};
use super::layers::{Layers, Maker};
use super::recipe::Recipe;
use super::spec::{Spec, uses_module};
use super::yolov5::Yolov5;
use crate::net::builder::Problem;

/// Only the models for 1280 pixels have these.
const LARGE_MODULES: [&str; 4] = ["ReOrg", "DownC", "IAuxDetect", "Shortcut"];

pub struct Yolov7;

impl Family for Yolov7 {
    fn name(&self) -> &'static str {
        "yolov7"
    }

    fn recognises(&self, description: &Value) -> bool {
        uses_module(description, &["MP", "SP", "SPPCSPC", "RepConv", "IDetect"])
            || uses_module(description, &LARGE_MODULES)
    }

    fn built_in(&self) -> Vec<(String, String)> {
        built_in!("yolov7-tiny", "yolov7", "yolov7x")
    }

    fn keys(&self) -> &'static [&'static str] {
        Yolov5.keys()
    }

    fn read(&self, description: &Value, file: Option<&str>, spec: &mut Spec) -> Result<(), Problem> {
        if uses_module(description, &LARGE_MODULES) {
            return Err("YOLOv7-W6, E6, D6 and E6E, the models for 1280 pixels, are not supported; use yolov7-tiny, \
                        yolov7 or yolov7x"
                .into());
        }
        Yolov5.read(description, file, spec)
    }

    fn recipe(&self, spec: &Spec) -> Recipe {
        recipe::recipe(spec)
    }

    fn modules(&self) -> Vec<Maker> {
        [&super::blocks::MODULES[..], &blocks::MODULES, &head::MODULES].concat()
    }

    fn prepare(&self, layers: &mut Layers) -> Result<(), Problem> {
        Yolov5.prepare(layers)
    }
}
