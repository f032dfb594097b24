//! Reads each batch's losses late, on a thread of its own, so that the training loop never waits for them.

use std::future::Future;
use std::pin::Pin;
use std::sync::mpsc::{Receiver, SyncSender, channel, sync_channel};

use cubecl::future::block_on;

use crate::error::{Error, Result};
use crate::types::engine::Losses;

/// Reads that may wait behind the one in progress. This bounds how far the host runs ahead of the GPU, and with it
/// the memory that holds images on their way.
const AHEAD: usize = 2;

type Read = Pin<Box<dyn Future<Output = Result<Vec<f32>>> + Send>>;

pub struct Readback {
    reads: SyncSender<Read>,
    results: Receiver<Result<Vec<f32>>>,
    outstanding: usize,
}

impl Readback {
    pub fn new() -> Self {
        let (reads, queued) = sync_channel::<Read>(AHEAD);
        let (finished, results) = channel();
        std::thread::spawn(move || queued.into_iter().try_for_each(|read| finished.send(block_on(read))));
        Self { reads, results, outstanding: 0 }
    }

    pub fn push(&mut self, read: impl Future<Output = Result<Vec<f32>>> + Send + 'static) -> Result<()> {
        self.outstanding += 1;
        self.reads.send(Box::pin(read)).map_err(|_| stopped())
    }

    /// The losses that have arrived, or with `wait` all of them.
    pub fn take(&mut self, wait: bool) -> Result<Vec<Losses>> {
        let mut losses = Vec::new();
        while self.outstanding > 0 {
            let next =
                if wait { Some(self.results.recv().map_err(|_| stopped())?) } else { self.results.try_recv().ok() };
            let Some(next) = next else { break };
            self.outstanding -= 1;
            losses.extend(next?.first_chunk().copied());
        }
        Ok(losses)
    }
}

fn stopped() -> Error {
    Error::failed("the GPU's results cannot be read; update its driver, and run `yolotrain doctor`")
}
