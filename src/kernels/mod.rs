//! Kernels.

pub mod cpu;
