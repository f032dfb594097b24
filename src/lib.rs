//! Trains YOLO detectors on any GPU, and runs them.
//!
//! [`train()`] takes the flags of the `yolotrain` program and reports to a callback. A [`Detector`] finds objects with
//! the result. Log lines go to [`tracing`](https://docs.rs/tracing).
//!
//! ```no_run
//! use std::ops::ControlFlow;
//!
//! use yolotrain::{Detector, DetectorOptions, Event};
//!
//! let outcome = yolotrain::train(["--data", "pets/data.yaml", "--epochs", "30"], |event| {
//!     if let Event::EpochEnded { epoch, metrics: Some(metrics), .. } = event {
//!         println!("epoch {epoch}: mAP50 {:.3}", metrics.map50);
//!     }
//!     ControlFlow::Continue(())
//! })?;
//! let weights = outcome.folder.join("weights/best.mpk");
//! let detector = Detector::load(&weights, &DetectorOptions::for_weights(&weights)?)?;
//! println!("{:?}", detector.detect_file("cat.jpg")?);
//! # Ok::<(), yolotrain::Error>(())
//! ```

mod checkpoint;
mod cli;
mod compute;
mod data;
mod device;
mod download;
mod error;
mod eval;
mod export;
mod families;
mod files;
mod geometry;
#[warn(clippy::match_wildcard_for_single_variants)]
mod gpu;
mod metrics;
mod net;
mod onnx;
mod predict;
mod report;
mod tensor;
mod train;

#[cfg(test)]
#[path = "../tests/parity/mod.rs"]
mod parity;
#[cfg(test)]
#[path = "../tests/support/mod.rs"]
mod support;

pub use cli::library::{Event, train};
#[doc(hidden)]
pub use cli::main as run_command_line;
pub use error::{Error, ErrorKind, Result};
pub use metrics::results::Metrics;
pub use predict::{Detection, Detector, DetectorOptions};
pub use train::Outcome;
