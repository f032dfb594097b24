//! Custom operations and their gradients: CubeCL kernels for the GPU, and `cpu` for Burn's CPU backends.
//!
//! The GPU kernels work on NHWC matrices. They stay inside DX12's limits: 32 KiB of shared
//! memory, no atomics and no plane operations. [`check`] compares them with their twins in plain Burn.

pub mod check;
pub mod conv;
pub mod cpu;
mod criteria;
mod gemm;
pub mod loss;
pub mod norm;
mod reduce;
pub mod spatial;
pub mod tile;
pub mod update;
pub mod view;
pub mod weight_gradient;
