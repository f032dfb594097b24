//! The weights as a PyTorch state dict in a safetensors file.

use std::borrow::Cow;
use std::collections::HashMap;

use safetensors::{Dtype, View};

use crate::error::{Error, Result};
use crate::families::Spec;
use crate::net::weights::{HostTensor, Weights};

/// The bytes of the file. Its metadata holds the model's description and the class names, both as JSON.
pub fn safetensors(spec: &Spec, weights: &Weights, names: &[String]) -> Result<Vec<u8>> {
    let write = || -> Result<_, Box<dyn std::error::Error>> {
        let metadata =
            [("format", "pt".into()), ("yaml", serde_json::to_string(spec)?), ("names", serde_json::to_string(names)?)];
        let metadata = HashMap::from(metadata.map(|(key, value)| (key.to_owned(), value)));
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
