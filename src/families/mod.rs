//! The model families. Each is one folder: its modules, head, loss, decoding and defaults.
//!
//! A [`Spec`] is a model's description. [`Architecture::build`] has its family turn that into a graph and a [`Head`].

mod architecture;
mod arguments;
mod blocks;
mod catalog;
mod criteria;
mod criteria_gpu;
mod family;
mod head;
mod layers;
mod pickled;
mod ranking_gpu;
mod recipe;
mod spec;
#[cfg(test)]
mod tests;
pub mod ultralytics;
pub mod yolov5;
pub mod yolov7;

pub use architecture::Architecture;
#[cfg(test)]
pub use catalog::read_spec;
pub use catalog::{describe, load_spec};
pub use family::Family;
pub use head::{Decoder, Head, Loss, LossOptions, Settings};
pub use pickled::{Module, Modules};
pub use recipe::{Gene, Preset, Recipe, Warmup};
pub use spec::{Anchors, Spec};

/// A description belongs to the first that recognises it.
const FAMILIES: [&dyn Family; 3] = [&ultralytics::Ultralytics, &yolov7::Yolov7, &yolov5::Yolov5];

/// The usual recipe of each family. The first is that of the default model.
pub fn recipes() -> [Recipe; FAMILIES.len()] {
    std::array::from_fn(|index| FAMILIES[FAMILIES.len() - 1 - index].recipe(&Spec::default()))
}

/// How the model that `spec` describes is trained. One of an unknown family is refused when it is built.
pub fn recipe(spec: &Spec) -> Recipe {
    spec.family().unwrap_or(&yolov5::Yolov5).recipe(spec)
}
