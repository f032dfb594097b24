//! Gpu.
