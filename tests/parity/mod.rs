//! Comparisons with reference values: PyTorch's in `tests/fixtures`, and YOLOv5 v7.0's in `../shared`.
//! They need private items, so the library's tests include them.

mod backends;
mod checkpoint;
mod cpu_engine;
mod gpu;
mod gpu_families;
mod gpu_reference;
mod metrics;
mod network;
mod recorded;
mod reference;
mod schedule;
mod ultralytics;
mod yolov7;
