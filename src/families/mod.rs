//! The model families.

mod recipe;
mod spec;

mod ultralytics {
    pub mod recipe;
}
mod yolov5 {
    pub mod recipe;
}
mod yolov7 {
    pub mod recipe;
}

pub use recipe::{Gene, Preset, Recipe, Warmup};
pub use spec::{Anchors, Inputs, Row, Spec};

/// The usual recipe of each family. The first is that of the default model.
pub fn recipes() -> [Recipe; 3] {
    [yolov5::recipe::RECIPE, yolov7::recipe::RECIPE, ultralytics::recipe::RECIPE]
}

/// How the model that `spec` describes is trained.
pub fn recipe(spec: &Spec) -> Recipe {
    match spec.backbone.iter().any(|row| row.2 == "MP") {
        true => yolov7::recipe::recipe(spec),
        false => yolov5::recipe::RECIPE,
    }
}
