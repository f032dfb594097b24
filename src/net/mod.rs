//! A network as every back end sees it: operations, parameters, and what an engine must do with them.
//!
//! Nothing here knows of YOLO. The `families` build graphs; `tensor`, `gpu` and `onnx` run or write them.
#![warn(clippy::wildcard_enum_match_arm, clippy::match_wildcard_for_single_variants)]

pub mod activation;
pub mod batch;
pub mod builder;
pub mod chains;
pub mod engine;
pub mod fold;
pub mod gate;
pub mod graph;
pub mod params;
pub mod summary;
pub mod weights;
