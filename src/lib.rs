//! Trains YOLOv5 detectors on any GPU.

mod checkpoint;
mod cli;
mod data;
mod device;
mod download;
mod error;
mod eval;
mod export;
mod geometry;
mod gpu;
mod kernels;
mod loss;
mod metrics;
mod model;
mod predict;
mod report;
mod train;
mod types;

#[cfg(test)]
#[path = "../tests/parity/mod.rs"]
mod parity;
#[cfg(test)]
#[path = "../tests/support/mod.rs"]
mod support;

#[doc(hidden)]
pub use cli::main as run_command_line;
pub use error::{Error, ErrorKind, Result};
