//! What kernels share. They work on matrices with a row per pixel, and stay inside DX12's limits: 32 KiB of shared
//! memory, no atomics and no subgroup arithmetic.

pub mod check;
pub mod matmul;
pub mod reduce;
pub mod sweep;
pub mod view;
