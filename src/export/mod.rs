//! A trained model in other programs' formats: ONNX to run it, safetensors to take its weights back to PyTorch.

mod onnx;
mod protobuf;
mod scopes;
mod state_dict;
#[cfg(test)]
mod tests;

pub use onnx::{DEFAULT_OPSET, OPSETS, Sides, onnx};
pub use state_dict::safetensors;
