//! Ranks that talk through MPI.

use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use mpi::Threading;
use mpi::collective::SystemOperation;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Root};

use super::ranks::{Link, Ranks};
use crate::error::{Error, Result};
use crate::net::engine::{Collective, LANES};

struct Channel {
    communicator: SimpleCommunicator,
    /// Kept between sums, since the gradients take tens of megabytes.
    scratch: Vec<f32>,
}

// SAFETY: a communicator is only a handle, and `with_ranks` makes sure that any thread may call the library.
unsafe impl Send for Channel {}

/// The lanes, and then the link's own channel.
struct MpiLink([Mutex<Channel>; LANES + 1]);

impl MpiLink {
    fn channel(&self) -> MutexGuard<'_, Channel> {
        self.lane(LANES)
    }

    fn lane(&self, lane: usize) -> MutexGuard<'_, Channel> {
        self.0[lane].lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Collective for MpiLink {
    fn sum(&self, values: &mut [f32]) -> Result<()> {
        let Channel { communicator, scratch } = &mut *self.channel();
        scratch.clear();
        scratch.extend_from_slice(values);
        communicator.all_reduce_into(&scratch[..], values, SystemOperation::sum());
        Ok(())
    }

    fn sum_into(&self, lane: usize, values: &[f32], sums: &mut [f32]) -> Result<()> {
        self.lane(lane).communicator.all_reduce_into(values, sums, SystemOperation::sum());
        Ok(())
    }
}

impl Link for MpiLink {
    fn gather(&self, bytes: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        let communicator = &self.channel().communicator;
        let mut lengths = vec![0u64; communicator.size() as usize];
        communicator.all_gather_into(&(bytes.len() as u64), &mut lengths[..]);
        let broadcast = |(rank, length): (i32, u64)| {
            let mut part = if rank == communicator.rank() { bytes.clone() } else { vec![0; length as usize] };
            communicator.process_at_rank(rank).broadcast_into(&mut part[..]);
            part
        };
        Ok((0..).zip(lengths).map(broadcast).collect())
    }
}

/// Joins the MPI job of `count` ranks that this process was started in, for as long as `work` runs.
pub fn with_ranks<T>(count: usize, work: impl FnOnce(&Ranks) -> Result<T>) -> Result<T> {
    let Some((universe, Threading::Multiple)) = mpi::initialize_with_threading(Threading::Multiple) else {
        return Err(Error::input("this MPI library does not offer MPI_THREAD_MULTIPLE; use a build that does"));
    };
    let world = universe.world();
    if world.size() == 1 {
        return Err(Error::input(format!(
            "started as one of {count} ranks, but the MPI library sees only this one, so each would train on its own; \
             use that library's own mpirun, or `srun --mpi=pmix`"
        )));
    }
    let machine = world.split_shared(world.rank());
    let channel = |_| Mutex::new(Channel { communicator: world.duplicate(), scratch: Vec::new() });
    let link = || Arc::new(MpiLink(std::array::from_fn(channel)));
    let ranks = Ranks {
        rank: world.rank() as usize,
        count: world.size() as usize,
        local_rank: machine.rank() as usize,
        local_count: machine.size() as usize,
        links: Some([link(), link()]),
    };
    // Leaving the job in good order waits for all the others. After an error or a panic they may never come, so the
    // process just exits, and the launcher ends the rest.
    let job = ManuallyDrop::new((ranks, machine, universe));
    let value = work(&job.0)?;
    drop(ManuallyDrop::into_inner(job));
    Ok(value)
}
