//! Comparisons with YOLOv5 v7.0's reference values. They need private items, so the library's tests include them.

mod checkpoint;
mod gpu;
mod metrics;
mod network;
mod reference;
mod schedule;
