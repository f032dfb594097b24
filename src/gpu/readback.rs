//! Reads each batch's losses late, so that the training loop does not wait for them.

use std::collections::VecDeque;

use super::runtime::Read;
use crate::error::Result;
use crate::net::engine::Losses;

/// Batches that may be queued behind the one in progress. This bounds how far the host runs ahead of the GPU.
const AHEAD: usize = 2;

#[derive(Default)]
pub struct Readback {
    reads: VecDeque<Read<Losses>>,
    arrived: Vec<Losses>,
}

impl Readback {
    pub fn push(&mut self, read: Read<Losses>) -> Result<()> {
        self.reads.push_back(read);
        self.receive(AHEAD + 1)
    }

    /// The losses that have arrived, or with `wait` all of them.
    pub fn take(&mut self, wait: bool) -> Result<Vec<Losses>> {
        self.receive(if wait { 0 } else { usize::MAX })?;
        Ok(std::mem::take(&mut self.arrived))
    }

    /// Takes in what has arrived, and waits until at most `left` reads remain.
    fn receive(&mut self, left: usize) -> Result<()> {
        while let Some(mut read) = self.reads.pop_front() {
            if self.reads.len() < left && !read.has_arrived()? {
                self.reads.push_front(read);
                break;
            }
            self.arrived.push(read.wait(|losses| losses[0])?);
        }
        Ok(())
    }
}
