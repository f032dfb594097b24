//! A training run, from its settings to the final report.
//!
//! Read from the top down: `setup` loads what a run needs, or `resume` what it left off with. `phases` takes it from
//! there to the report. `epochs` is the loop. It hands each finished epoch to the `keeper`, which validates and saves
//! it while the next one trains. `run` is the data that they all share.

mod advice;
mod backend;
#[cfg(target_os = "linux")]
mod binding;
mod changes;
mod classes;
mod context;
mod digests;
mod epochs;
mod evolve;
mod feed;
mod hyp;
mod keeper;
mod launcher;
mod memory;
#[cfg(feature = "mpi")]
mod mpi;
mod on_burn;
mod origin;
mod phases;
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

pub use changes::{AUTO, Changes};
pub use context::{Context, Host, Outcome};
pub use hyp::{Hyp, place_of};
pub use launcher::{MPI_CURE, launched, with_ranks};
pub use resume::Resume;
pub use settings::{ValDevice, optimizer_name, to_value};
pub use stop::Stop;
#[cfg(test)]
pub use {
    progress::Cursor,
    schedule::{Schedule, choose_optimizer},
    settings::Settings,
};

use crate::error::Result;

/// Starts a run, or a search for hyperparameters.
pub fn start(context: Context, changes: &Changes) -> Result<Outcome> {
    match changes.provisional()?.evolve {
        Some(_) => evolve::search(context, changes, None),
        None => phases::execute(setup::new_run(context, changes)?),
    }
}
