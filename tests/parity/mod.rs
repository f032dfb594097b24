//! Comparisons with reference values: PyTorch's in `tests/fixtures`, and YOLOv5 v7.0's in `../shared`.
//! They need private items, so the library's tests include them.

mod checkpoint;
mod gpu;
mod gpu_reference;
mod metrics;
mod network;
mod reference;
mod schedule;
