//! A request to save and stop, which any thread may make.

use std::sync::atomic::{AtomicBool, Ordering};

use crate::error::{Error, ErrorKind};

pub fn interrupted() -> Error {
    Error::new(ErrorKind::Interrupted, "stopped on request")
}

#[derive(Default)]
pub struct Stop {
    requested: AtomicBool,
    heeded: AtomicBool,
    /// Ends the process. It is called when the run is saved but a slow batch keeps the loop from returning.
    pub abandon: Option<fn(&Error)>,
}

impl Stop {
    pub const fn new(abandon: fn(&Error)) -> Self {
        Self { requested: AtomicBool::new(false), heeded: AtomicBool::new(false), abandon: Some(abandon) }
    }

    pub fn request(&self) {
        self.requested.store(true, Ordering::SeqCst);
    }

    /// Whether a run has begun, so that it is worth waiting for it to save.
    pub fn is_heeded(&self) -> bool {
        self.heeded.load(Ordering::SeqCst)
    }

    pub fn is_requested(&self) -> bool {
        self.requested.load(Ordering::SeqCst)
    }

    pub(super) fn flag(&self) -> &AtomicBool {
        &self.requested
    }

    /// From now on there is something to save.
    pub(super) fn heed(&self) {
        self.heeded.store(true, Ordering::SeqCst);
    }
}
