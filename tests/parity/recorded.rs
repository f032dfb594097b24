//! A model file with the values that its own trainer gave for it.

use std::path::Path;

use serde_json::Value;

use super::reference::{assert_near, batch, distance, json, norm, widened};
use crate::checkpoint;
use crate::families::Architecture;
use crate::net::batch::Batch;
use crate::net::engine::State;
use crate::net::weights::Weights;

pub struct Recorded {
    pub name: String,
    pub model: Architecture,
    pub weights: Weights,
    pub batch: Batch,
    pub tensors: Weights,
    pub facts: Value,
}

impl Recorded {
    /// The values are in `STEM.safetensors` and `STEM.json`. What the first lacks of the batch is in `batch_file`.
    pub fn load(weights: &Path, stem: &Path, batch_file: &Path) -> Self {
        let beside = |ending: &str| Path::new(&format!("{}.{ending}", stem.display())).to_owned();
        let read = |file: &Path| widened(&std::fs::read(file).unwrap());
        let (checkpoint, tensors, common) =
            (checkpoint::load(weights).unwrap(), read(&beside("safetensors")), read(batch_file));
        let [images, targets] = ["images", "targets"].map(|key| tensors.get(key).unwrap_or_else(|| &common[key]));
        Self {
            name: stem.file_name().unwrap().display().to_string(),
            model: checkpoint.architecture(weights.display()).unwrap(),
            weights: checkpoint.weights,
            batch: batch(images, targets),
            facts: if beside("json").exists() { json(&beside("json")) } else { Value::Null },
            tensors,
        }
    }

    /// Every gradient's norm, the whole gradients and the running statistics. Those in `zeros` are all rounding.
    pub fn check_gradients(&self, state: &State, norms: &Value, zeros: &Value, tolerance: f64, what: &str) {
        for (name, expected) in norms.as_object().unwrap() {
            let found = state.gradients.get(name).map_or(0.0, |gradient| norm(&gradient.values));
            match zeros.as_array().is_some_and(|zeros| zeros.iter().any(|zero| zero == name)) {
                true => assert!(found < 2e-5, "{what}: {name} has the gradient {found}"),
                false => assert_near(found, expected, tolerance, &format!("{what}: {name}")),
            }
        }
        for (key, expected) in &self.tensors {
            let found = match key.split_once('.') {
                Some(("grad", name)) => &state.gradients[name],
                Some(("after_forward", name)) => &state.model[name],
                _ => continue,
            };
            let error = distance(found, expected);
            assert!(error <= tolerance * norm(&expected.values), "{what}: {key} is off by {error}");
        }
    }
}
