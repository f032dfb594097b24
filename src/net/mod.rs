//! A network as every back end sees it.

pub mod batch;
pub mod engine;
pub mod graph;
pub mod weights;
