//! Training and inference on a GPU.
//!
//! A graph is compiled once into a fixed list of kernel launches over a fixed set of buffers. There is no tape and no
//! allocation in a step, so the step is recorded and replayed, and the host only uploads images and labels.

pub mod compile;
mod gate;
mod inference;
pub mod kernel;
mod kernels;
pub mod loss;
mod memory;
mod ops;
mod program;
mod ranks;
mod readback;
mod reduction;
pub mod runtime;
#[cfg(test)]
pub mod tests;
pub mod tiling;
mod trainer;
mod tune;
mod update;

pub use kernels::{Kernels, Path, Selection, paths};
pub use loss::Loss;
pub use runtime::Gpu;
pub use tune::measure::{fastest_selection, speed};
pub use tune::profile::{Cost, Layer, Profiler};
pub use tune::search::Search;

/// The adapter of [`crate::device::test_target`], opened.
#[cfg(test)]
pub fn test_gpu() -> Gpu {
    let target = crate::device::test_target();
    Gpu::open(&target.unwrap_or_else(|| crate::support::lacking("a GPU or a software adapter"))).unwrap()
}
