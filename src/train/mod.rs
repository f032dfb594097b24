//! A training run, from its settings to the final report.
//!
//! `setup` loads what a run needs, or `resume` what it left off with. `epochs` is the loop. It hands each finished
//! epoch to the `keeper`, which validates and saves it while the next one trains. `run` holds what they all share.

mod advice;
mod backend;
#[cfg(target_os = "linux")]
mod binding;
pub mod cpu;
mod epochs;
mod evolve;
mod feed;
mod hyp;
mod keeper;
mod memory;
#[cfg(feature = "mpi")]
mod mpi;
mod progress;
mod provenance;
mod ranks;
mod resume;
mod run;
mod schedule;
mod settings;
mod setup;
mod stepper;
mod stop;
#[cfg(test)]
mod tests;
mod validate;

use std::path::{Path, PathBuf};
use std::time::Instant;

pub use hyp::Hyp;
pub use ranks::{MPI_CURE, Ranks, launched, with_ranks};
pub use resume::Resume;
pub use settings::{Settings, ValDevice, to_value};
pub use stop::Stop;
#[cfg(test)]
pub use {progress::Cursor, schedule::Schedule};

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

/// Starts a run, or a search for hyperparameters.
pub fn start(context: Context, settings: Settings) -> Result<Outcome> {
    match settings.evolve {
        Some(_) => evolve::search(context, settings, None),
        None => setup::new_run(context, settings)?.execute(),
    }
}
