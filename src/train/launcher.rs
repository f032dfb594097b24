//! Finds out whether a launcher such as `mpirun` or `srun` started this process, and joins its job.

use super::ranks::Ranks;
use crate::error::{Error, Result};

/// How to get a build that trains on several ranks.
pub const MPI_CURE: &str = "install Open MPI and libclang (Debian: libopenmpi-dev, libclang-dev) and build with \
                            `cargo build --release --features mpi`";

/// The variables in which each kind of launcher gives a process its rank, and the number of ranks.
const LAUNCHERS: [(&str, &str); 3] =
    [("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"), ("PMI_RANK", "PMI_SIZE"), ("PMIX_RANK", "SLURM_STEP_NUM_TASKS")];

/// Gives `work` this process's place: in the job that a launcher started it in, or alone.
pub fn with_ranks<T>(work: impl FnOnce(&Ranks) -> Result<T>) -> Result<T> {
    #[cfg(target_os = "linux")]
    super::binding::use_the_launchers_cores();
    match launched() {
        None => refuse_unconnected_tasks().and_then(|()| work(&Ranks::ALONE)),
        #[cfg(feature = "mpi")]
        Some((_, count)) => super::mpi::with_ranks(count, work),
        #[cfg(not(feature = "mpi"))]
        Some((_, count)) => Err(Error::input(format!(
            "started as one of {count} ranks, but this build has no MPI, so each would train on its own; {MPI_CURE}"
        ))),
    }
}

/// Without a PMI plugin, `srun` starts tasks that know nothing of each other.
fn refuse_unconnected_tasks() -> Result<()> {
    let is_connected = LAUNCHERS.iter().any(|(rank, _)| number(rank).is_some());
    match number("SLURM_STEP_NUM_TASKS") {
        Some(count @ 2..) if !is_connected => Err(Error::input(format!(
            "srun started {count} tasks without PMI, so each would train on its own; use `srun --mpi=pmix` or mpirun. \
             For runs that are meant to be apart, start each with `env -u SLURM_STEP_NUM_TASKS`"
        ))),
        _ => Ok(()),
    }
}

fn number(variable: &str) -> Option<usize> {
    std::env::var(variable).ok()?.parse().ok()
}

/// This process's rank and the number of ranks, if a launcher such as `mpirun` or `srun` started several.
pub fn launched() -> Option<(usize, usize)> {
    LAUNCHERS.iter().find_map(|(rank, count)| Some((number(rank)?, number(count)?))).filter(|&(_, count)| count > 1)
}
