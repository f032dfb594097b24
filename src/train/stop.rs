//! A request to save and stop, which any thread may make.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use crate::error::{Error, ErrorKind};

/// How long work gets to answer a request to stop before the run is saved without it.
const GRACE: Duration = Duration::from_secs(2);
/// How often a thread that waits looks for a request.
pub const POLL: Duration = Duration::from_millis(100);

pub fn interrupted() -> Error {
    Error::new(ErrorKind::Interrupted, "stopped on request")
}

#[derive(Default)]
pub struct Stop {
    requested: AtomicBool,
    run_began: AtomicBool,
    /// Ends the process. It is called when the run is saved but a slow batch or a stuck read keeps the loop from returning.
    pub abandon: Option<fn(&Error)>,
}

impl Stop {
    pub const fn new(abandon: fn(&Error)) -> Self {
        Self { requested: AtomicBool::new(false), run_began: AtomicBool::new(false), abandon: Some(abandon) }
    }

    pub fn request(&self) {
        self.requested.store(true, Ordering::SeqCst);
    }

    /// Whether a run has begun, so that it is worth waiting for it to save.
    pub fn has_run_begun(&self) -> bool {
        self.run_began.load(Ordering::SeqCst)
    }

    pub fn is_requested(&self) -> bool {
        self.requested.load(Ordering::SeqCst)
    }

    /// Ends the process with the error that `rescue` gives, if a request has gone unanswered for too long.
    /// `heard` keeps, from one call to the next, when the request was first seen.
    pub(super) fn abandon_if_overdue(&self, heard: &mut Option<Instant>, rescue: &mut dyn FnMut() -> Error) {
        if let Some(abandon) = self.abandon
            && self.is_requested()
            && heard.get_or_insert_with(Instant::now).elapsed() > GRACE
        {
            abandon(&rescue());
        }
    }

    /// Does `work` under a watchdog thread, so that a read that never returns cannot block a request to stop.
    pub(super) fn watching<T>(&self, work: impl FnOnce() -> T, mut rescue: impl FnMut() -> Error + Send) -> T {
        std::thread::scope(|scope| {
            let (_working, ended) = channel::<()>();
            scope.spawn(move || {
                let mut heard = None;
                while ended.recv_timeout(POLL) == Err(RecvTimeoutError::Timeout) {
                    self.abandon_if_overdue(&mut heard, &mut rescue);
                }
            });
            work()
        })
    }

    pub(super) fn flag(&self) -> &AtomicBool {
        &self.requested
    }

    /// From this call on, a signal waits for the run to be saved instead of ending the process at once.
    pub(super) fn note_run_began(&self) {
        self.run_began.store(true, Ordering::SeqCst);
    }
}
