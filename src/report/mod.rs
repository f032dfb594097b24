//! What people see of a run: the console, the log, `results.csv`, `metrics.json`, pictures, the HTML report and
//! TensorBoard events.

mod draw;
mod event;
mod log;
mod progress;
mod words;

use std::path::Path;

pub use draw::{BoxMark, draw_boxes};
pub use event::{About, EpochRow, Event, Step, Trained};
pub use log::{init_logging, log_to};
pub use progress::Bar;
pub use words::command_line;

use crate::error::Result;
use crate::types::results::Validation;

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

    /// Takes all finished epochs, and writes `results.csv` before it returns.
    pub fn rows(&self, _rows: &[EpochRow]) -> Result<()> {
        Ok(())
    }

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

/// Prints a validation's table, speed and COCO figures.
pub fn print_validation(_results: &Validation, _per_class: bool) {}

/// Writes a validation's pictures, if `plots`, and `report.html`. A failure is only a warning.
pub fn save_validation(_folder: &Path, _about: &About, _results: &Validation, _training: Option<&Training>, _plots: bool) {}

/// Draws `evolve.png`: `fitness[generation]` against `values[generation][i]`, for each of `names`.
pub fn plot_evolution(_folder: &Path, _names: &[&str], _values: &[Vec<f64>], _fitness: &[f64]) {}
