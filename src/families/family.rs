//! What a model family must tell about itself.

use serde_yaml::Value;

use super::layers::{Layers, Maker};
use super::pickled::Modules;
use super::recipe::Recipe;
use super::spec::Spec;
use crate::net::builder::Problem;
use crate::net::weights::Weights;

pub trait Family: Sync {
    /// What checkpoints call it.
    fn name(&self) -> &'static str;

    fn recognises(&self, description: &Value) -> bool;

    /// The names of its built-in models, each with its YAML.
    fn built_in(&self) -> Vec<(String, String)>;

    /// The keys that it reads, besides those of every description.
    fn keys(&self) -> &'static [&'static str];

    /// Reads those keys. `file` is the name of the description's file, if it has one of its own.
    fn read(&self, description: &Value, file: Option<&str>, spec: &mut Spec) -> Result<(), Problem>;

    /// What its rows may name.
    fn modules(&self) -> Vec<Maker>;

    /// Called before the first row is built.
    fn prepare(&self, layers: &mut Layers) -> Result<(), Problem>;

    fn recipe(&self, spec: &Spec) -> Recipe;

    /// Corrects a `.pt` file's description by the modules that are pickled in it. Activations are seen to elsewhere.
    fn adopt(&self, _spec: &mut Spec, _modules: &Modules) {}

    /// Makes the description keep those shapes of `pretrained` that would change with the number of classes.
    fn keep_shapes(&self, _spec: &mut Spec, _pretrained: &Weights) {}
}

/// The built-in models of these names, from `configs/models`.
macro_rules! built_in {
    ($($name:literal),*) => {
        vec![$(($name.to_owned(), include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/configs/models/", $name, ".yaml")).to_owned())),*]
    };
}
pub(super) use built_in;
