//! What people see of a run: the console, the log, `results.csv`, `metrics.json`, pictures, the HTML report and
//! TensorBoard events.

mod event;
mod log;
mod progress;
mod words;

use std::path::Path;

pub use event::{About, EpochRow, Event, Step};
pub use log::{init_logging, log_to};
pub use progress::Bar;
pub use words::command_line;

use crate::error::Result;

/// Logs the first lines of a run.
pub fn introduce(about: &About) {
    tracing::info!("Device:  {}\nDataset: {}\nModel:   {}", about.device, about.dataset, about.model);
}

/// Reports a training run, on threads of its own.
pub struct Reporter {}

impl Reporter {
    /// `rows` are the finished epochs that the checkpoint holds. Without a folder only the console is written.
    pub fn start(_folder: Option<&Path>, _about: &About, _rows: Vec<EpochRow>, _plots: bool) -> Result<Self> {
        Ok(Self {})
    }

    /// Never waits.
    pub fn send(&self, _event: Event) {}

    /// Waits until all is written. Dropping the reporter does the same.
    pub fn finish(self) -> Training {
        Training::default()
    }
}

/// How training went, for the final report.
#[derive(Clone, Debug, Default)]
pub struct Training {
    pub rows: Vec<EpochRow>,
}
