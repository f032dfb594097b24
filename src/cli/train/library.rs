//! Training from another program.

use std::ffi::OsString;
use std::ops::ControlFlow;
use std::sync::{Mutex, PoisonError};

use super::Args;
use crate::error::Result;
use crate::metrics::results::Metrics;
use crate::train::{Outcome, Stop};

/// What has happened in a run. Epochs and batches are counted from 0.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// A batch has gone to the device.
    #[non_exhaustive]
    BatchEnded {
        /// The epoch that it belongs to.
        epoch: usize,
        /// Its place in that epoch.
        batch: usize,
        /// Batches per epoch.
        batches: usize,
    },
    /// An epoch is validated and saved. The next has usually begun.
    #[non_exhaustive]
    EpochEnded {
        /// The epoch that has ended.
        epoch: usize,
        /// Its mean box, objectness and class losses.
        losses: [f32; 3],
        /// None if its validation was left out, as under `--val-period`.
        metrics: Option<Metrics>,
    },
}

/// Trains as the `yolotrain` program does with these flags, and writes the same run folder.
///
/// `on_event` is called from two threads, one at a time, and training waits for it. If it breaks, the run is saved
/// and ends with [`ErrorKind::Interrupted`](crate::ErrorKind::Interrupted); `--resume` goes on from there.
pub fn train(
    flags: impl IntoIterator<Item = impl Into<OsString>>,
    on_event: impl FnMut(Event) -> ControlFlow<()> + Send,
) -> Result<Outcome> {
    let (stop, on_event) = (Stop::default(), Mutex::new(on_event));
    super::launch(&Args::parse(flags)?, &stop, &|event| {
        if on_event.lock().unwrap_or_else(PoisonError::into_inner)(event).is_break() {
            stop.request();
        }
    })
}
