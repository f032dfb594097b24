//! A trained model in other programs' formats: ONNX to run it, safetensors to take its weights back to PyTorch.

mod state_dict;
#[cfg(test)]
mod tests;
pub mod ultralytics;

pub use state_dict::{Target, safetensors};

use crate::error::Result;
use crate::families::Architecture;
use crate::net::weights::Weights;
pub use crate::onnx::{DEFAULT_OPSET, Nms, OPSETS, Options, Sides};

/// The bytes of an ONNX file: the folded network, and its head's decoding.
pub fn onnx(model: &Architecture, weights: &Weights, names: &[String], options: Options) -> Result<Vec<u8>> {
    let decode = |writer: &mut _, outputs: &[String]| model.head.onnx(writer, outputs, weights);
    crate::onnx::write((&model.graph, weights), names, options, decode)
}
