//! Sums the gradients over the ranks, through the host, while the backward pass is still running.
//!
//! The last layers' gradients are complete first, and are most of all. So they are cut into buckets, and each is read as
//! soon as its steps have run. A thread for each lane sums its part of every bucket.

use std::ops::Range;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use super::program::Program;
use super::runtime::{Buffer, Queue, Read, Staging};
use crate::error::{Error, Result};
use crate::net::engine::{Collective, LANES};

/// A bucket ends once it has this share of the weights. Each costs a few submissions.
const SHARE: usize = 5;

/// Gradients that no step after `steps` adds to.
#[derive(Clone, Debug, PartialEq)]
pub struct Bucket {
    pub steps: Range<usize>,
    gradients: Vec<Range<usize>>,
}

impl Bucket {
    /// The steps of all of them are the whole program, in order, and their gradients are all that it has.
    pub fn all(program: &Program) -> Vec<Self> {
        let [biases_end, weights_end, trained_end, _] = program.layout.sections;
        let (mut buckets, mut first_step, mut end) = (Vec::new(), 0, weights_end);
        for &(steps, start) in &program.completions {
            // The last bucket is the one that nothing hides, so the last tenth is not left to it whole.
            let (taken, left) = (end - start, start - biases_end);
            if left > 0 && (SHARE * taken >= weights_end - biases_end || taken > 2 * SHARE * left) {
                buckets.push(Self { steps: first_step..steps, gradients: Vec::from_iter(Some(start..end)) });
                (first_step, end) = (steps, start);
            }
        }
        buckets
            .push(Self { steps: first_step..program.steps.len(), gradients: vec![0..end, weights_end..trained_end] });
        buckets
    }
}

/// One thread's work. Its host memory is kept, since mapping it afresh costs more than the sum.
#[derive(Default)]
struct Lane {
    /// Each with its first gradient.
    reads: Vec<(usize, Read<f32>)>,
    sums: Vec<f32>,
    stagings: Vec<Staging>,
}

impl Lane {
    fn sum(mut self, number: usize, queue: &Queue, ranks: &dyn Collective) -> Result<Self> {
        self.stagings.resize_with(self.reads.len(), Staging::default);
        for ((first, mut read), staging) in self.reads.drain(..).zip(&mut self.stagings) {
            // A wait inside the driver can wake a millisecond late.
            while !read.has_arrived()? {
                std::thread::sleep(Duration::from_micros(100));
            }
            let count = read.wait(|values| {
                self.sums.resize(self.sums.len().max(values.len()), 0.0);
                ranks.sum_into(number, values, &mut self.sums[..values.len()]).map(|()| values.len())
            })??;
            staging.fill(queue, 4 * first as u64, bytemuck::cast_slice(&self.sums[..count]))?;
        }
        Ok(self)
    }
}

pub struct Reduction {
    queue: Queue,
    ranks: Arc<dyn Collective>,
    gradients: Buffer,
    pub buckets: Vec<Bucket>,
    /// The buckets whose reads are queued.
    read: usize,
    lanes: Vec<Lane>,
    working: Vec<JoinHandle<Result<Lane>>>,
}

impl Reduction {
    pub fn new(queue: &Queue, ranks: Arc<dyn Collective>, program: &Program, gradients: &Buffer) -> Self {
        let (queue, gradients, buckets) = (queue.clone(), gradients.clone(), Bucket::all(program));
        Self { queue, ranks, gradients, buckets, read: 0, lanes: Vec::new(), working: Vec::new() }
    }

    /// Queues the reads of the next bucket.
    pub fn read_next(&mut self) -> Result<()> {
        self.lanes.resize_with(LANES, Lane::default);
        let (mut lanes, mut parts) = (Vec::new(), Vec::new());
        for range in self.buckets[self.read].gradients.iter().filter(|range| !range.is_empty()) {
            let each = range.len().div_ceil(LANES).next_multiple_of(4);
            for (lane, first) in range.clone().step_by(each).enumerate() {
                lanes.push((lane, first));
                parts.push(first..range.end.min(first + each));
            }
        }
        for ((lane, first), read) in lanes.into_iter().zip(self.queue.read_ranges(&self.gradients, &parts)?) {
            self.lanes[lane].reads.push((first, read));
        }
        self.read += 1;
        Ok(())
    }

    /// Drops reads that the gradients are about to outdate.
    pub fn forget(&mut self) {
        self.lanes.iter_mut().for_each(|lane| lane.reads.clear());
        self.read = 0;
    }

    /// Starts the sums, and returns without waiting for them.
    pub fn start(&mut self) -> Result<()> {
        (self.read..self.buckets.len()).try_for_each(|_| self.read_next())?;
        self.read = 0;
        for (number, lane) in self.lanes.drain(..).enumerate() {
            let (queue, ranks) = (self.queue.clone(), self.ranks.clone());
            let thread = std::thread::Builder::new().spawn(move || lane.sum(number, &queue, &*ranks));
            self.working.push(thread.map_err(|cause| Error::failed(format!("cannot start a thread: {cause}")))?);
        }
        Ok(())
    }

    /// Waits for the sums, and queues their writes.
    pub fn finish(&mut self) -> Result<()> {
        let join = |thread: JoinHandle<_>| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        self.lanes = self.working.drain(..).map(join).collect::<Result<_>>()?;
        Staging::send(&self.queue, &self.gradients, self.lanes.iter_mut().flat_map(|lane| &mut lane.stagings))
    }
}
