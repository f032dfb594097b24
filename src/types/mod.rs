//! Plain values and traits that the modules of one layer exchange.

pub mod atomic;
pub mod batch;
pub mod engine;
pub mod folders;
pub mod graph;
pub mod results;
pub mod run_folder;
pub mod spec;
pub mod text;
pub mod weights;
