//! The weights as a PyTorch state dict in a safetensors file.

use std::borrow::Cow;
use std::collections::HashMap;

use safetensors::{Dtype, View};

use super::ultralytics;
use crate::error::{Error, Result};
use crate::families::Architecture;
use crate::net::weights::{HostTensor, Weights};

/// Whose schema the description is in.
#[derive(Clone, Copy)]
pub enum Target {
    /// Which YOLOv7 shares.
    Yolov5,
    /// With the size that the model was trained at.
    Ultralytics { imgsz: usize },
}

/// The bytes of the file. Its metadata holds the model's description and the class names, as JSON.
pub fn safetensors(model: &Architecture, weights: &Weights, names: &[String], target: Target) -> Result<Vec<u8>> {
    let write = || -> Result<_, Box<dyn std::error::Error>> {
        let own = match target {
            Target::Yolov5 => vec![("yaml", serde_json::to_string(&model.spec)?)],
            Target::Ultralytics { imgsz } => vec![
                ("yaml", ultralytics::description(model).to_string()),
                ("activations", serde_json::to_string(&ultralytics::activations(model))?),
                ("train_args", serde_json::json!({"task": "detect", "imgsz": imgsz}).to_string()),
            ],
        };
        let metadata = own.into_iter().chain([("format", "pt".into()), ("names", serde_json::to_string(names)?)]);
        let metadata: HashMap<_, _> = metadata.map(|(key, value)| (key.to_owned(), value)).collect();
        let entries = weights
            .iter()
            .map(|(name, tensor)| (name, Entry { tensor, counter: name.ends_with("num_batches_tracked") }));
        Ok(safetensors::serialize(entries, Some(metadata))?)
    };
    write().map_err(|error| {
        Error::failed(format!("the model cannot be written as safetensors: {error}; export it as ONNX"))
    })
}

struct Entry<'a> {
    tensor: &'a HostTensor,
    /// PyTorch keeps BatchNorm's counters as integers.
    counter: bool,
}

impl View for Entry<'_> {
    fn dtype(&self) -> Dtype {
        if self.counter { Dtype::I64 } else { Dtype::F32 }
    }

    fn shape(&self) -> &[usize] {
        &self.tensor.shape
    }

    fn data(&self) -> Cow<'_, [u8]> {
        let values = self.tensor.values.iter();
        if self.counter {
            values.flat_map(|&value| (value as i64).to_le_bytes()).collect()
        } else {
            values.flat_map(|value| value.to_le_bytes()).collect()
        }
    }

    fn data_len(&self) -> usize {
        self.tensor.values.len() * self.dtype().bitsize() / 8
    }
}
