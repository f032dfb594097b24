//! The engine in Burn tensors with burn-autodiff, on any Burn device, and inference on the CPU.
//!
//! On Flex it runs our CPU `kernels`. Elsewhere it runs only Burn's own operations, as a second opinion on ours.
#![warn(clippy::wildcard_enum_match_arm, clippy::match_wildcard_for_single_variants)]

mod engine;
mod inference;
pub mod kernels;
mod loss;
mod network;
pub mod ops;
mod optimizer;
mod storage;

use burn::tensor::Tensor;
pub use engine::{cpu_engine, plain_engine};
pub use inference::{CpuBackend, cpu_forward};
pub use kernels::norm::Exchange;
pub use loss::{Evaluation, Loss, Mean, Sums};
pub use network::plain_forward;

use crate::error::{Error, Result};

/// A device read.
pub fn read<const D: usize>(tensor: Tensor<D>) -> Result<Vec<f32>> {
    tensor.try_into_vec_as().map_err(|error| Error::failed(format!("cannot read a tensor: {error}")))
}
