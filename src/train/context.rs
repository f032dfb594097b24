//! What a run gets from the program around it, and what it hands back.

use std::path::{Path, PathBuf};
use std::time::Instant;

use super::ranks::Ranks;
use super::stop::Stop;
use crate::error::Result;
use crate::metrics::results::Metrics;
use crate::report::{EpochRow, Step};

/// What a run asks of the program around it, and tells it.
pub trait Host: Sync {
    /// The file that `--weights` means, downloaded if need be.
    fn weights_file(&self, argument: &Path) -> Result<PathBuf>;

    /// Downloads the dataset that `--data` names, if it is a public one and missing.
    fn fetch_dataset(&self, argument: &Path) -> Result<()>;

    /// Whether that would download anything.
    fn lacks_dataset(&self, _argument: &Path) -> bool {
        false
    }

    fn batch_ended(&self, step: &Step);

    /// Called from another thread, once the epoch is validated and saved.
    fn epoch_ended(&self, row: &EpochRow);
}

/// The surroundings of a run.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub host: &'a dyn Host,
    pub ranks: &'a Ranks,
    pub stop: &'a Stop,
    pub launched: Instant,
}

/// What a finished run leaves.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Outcome {
    /// The run's folder. The best model is its `weights/best.mpk`.
    pub folder: PathBuf,
    /// The best model's figures on the validation images.
    pub metrics: Metrics,
}
