//! The thread that validates and saves an epoch while the next one trains.
//!
//! It alone changes the record and writes checkpoints, and it takes its jobs in order. What it writes is therefore
//! what it would write if training waited for it.

use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, TryRecvError, channel};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::Scope;
use std::time::{Duration, Instant};

use super::progress::{Cursor, Record, Snapshot, Stage};
use super::ranks::Ranks;
use super::run::Run;
use super::stop;
use crate::data::yield_to_the_loader;
use crate::error::{Error, ErrorKind, Result};
use crate::metrics::results::Validation;
use crate::report::{EpochRow, Reporter};

/// An epoch is saved before it is validated, too, if this much unsaved work would be at stake meanwhile.
const UNSAVED_LIMIT: Duration = Duration::from_secs(60);

pub enum Job {
    /// Validate an epoch whose batches are all done, and record and save it.
    Close(Snapshot),
    Save(Snapshot),
}

/// The record, and the moment at which its last epoch ended.
type Reply = (Record, Snapshot);

/// The loop's end of the thread.
pub struct Keeper {
    jobs: Sender<Job>,
    replies: Receiver<Result<Reply>>,
    unanswered: usize,
    /// The latest moment to fall back on.
    safe: Arc<Mutex<Snapshot>>,
    /// These two are as of the latest reply. When a run stops early, the loop is already past `closed`.
    pub record: Record,
    pub closed: Snapshot,
}

impl Keeper {
    pub fn spawn<'scope>(
        scope: &'scope Scope<'scope, '_>,
        run: &'scope Run,
        reporter: &'scope Reporter,
        start: Snapshot,
        record: Record,
    ) -> Self {
        let ((jobs, inbox), (outbox, replies)) = (channel(), channel());
        let safe = Arc::new(Mutex::new(start.clone()));
        let (ranks, saved) = (run.context.ranks.beside(), Instant::now());
        let worker =
            Worker { run, reporter, ranks, record: record.clone(), closed: start.clone(), saved, cautioned: false };
        let standby = safe.clone();
        scope.spawn(move || worker.serve(&inbox, &outbox, &standby));
        Self { jobs, replies, unanswered: 0, safe, record, closed: start }
    }

    pub fn submit(&mut self, job: Job) {
        self.unanswered += 1;
        // If the thread is gone, the missing reply tells.
        let _ = self.jobs.send(job);
    }

    /// Takes the replies that have come, and returns whether any is still to come.
    pub fn is_busy(&mut self) -> Result<bool> {
        while self.unanswered > 0 {
            match self.replies.try_recv() {
                Err(TryRecvError::Empty) => return Ok(true),
                reply => self.take(reply.ok())?,
            }
        }
        Ok(false)
    }

    /// Waits for all jobs.
    pub fn settle(&mut self) -> Result<()> {
        while self.unanswered > 0 {
            self.take(self.replies.recv().ok())?;
        }
        Ok(())
    }

    fn take(&mut self, reply: Option<Result<Reply>>) -> Result<()> {
        self.unanswered -= 1;
        (self.record, self.closed) =
            reply.unwrap_or_else(|| Err(Error::failed("validation ended without a result")))?;
        Ok(())
    }

    pub fn safe(&self) -> Snapshot {
        self.safe.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub fn set_safe(&self, snapshot: Snapshot) {
        *self.safe.lock().unwrap_or_else(PoisonError::into_inner) = snapshot;
    }
}

struct Worker<'a> {
    run: &'a Run<'a>,
    reporter: &'a Reporter,
    ranks: Ranks,
    record: Record,
    closed: Snapshot,
    saved: Instant,
    /// The validations so far have been warned about.
    cautioned: bool,
}

impl Worker<'_> {
    fn serve(mut self, inbox: &Receiver<Job>, outbox: &Sender<Result<Reply>>, safe: &Mutex<Snapshot>) {
        yield_to_the_loader();
        let mut heard_stop = None;
        loop {
            match inbox.recv_timeout(stop::POLL) {
                Ok(job) => drop(outbox.send(self.handle(&job).map(|()| (self.record.clone(), self.closed.clone())))),
                Err(RecvTimeoutError::Disconnected) => return,
                Err(RecvTimeoutError::Timeout) => {
                    self.run.context.stop.abandon_if_overdue(&mut heard_stop, &mut || {
                        let safe = safe.lock().unwrap_or_else(PoisonError::into_inner).clone();
                        self.rescue(&safe)
                    })
                }
            }
        }
    }

    /// Saves what there is, and returns the error to exit with.
    fn rescue(&mut self, snapshot: &Snapshot) -> Error {
        self.run.with_resume_command(self.save_within_epoch(snapshot).err().unwrap_or_else(stop::interrupted))
    }

    fn handle(&mut self, job: &Job) -> Result<()> {
        let result = match job {
            Job::Close(snapshot) => self.close(snapshot),
            Job::Save(snapshot) => self.save_within_epoch(snapshot),
        };
        // The first rank to exit ends them all, so none may leave while the leader is still writing.
        if result.as_ref().err().is_none_or(|error| error.kind() == ErrorKind::Interrupted) {
            self.ranks.meet()?;
        }
        result
    }

    /// Saves nothing unless the snapshot follows straight on the recorded epochs. It does not when the run has
    /// stopped early, or when the last validation was cut short.
    fn save_within_epoch(&mut self, snapshot: &Snapshot) -> Result<()> {
        if self.record.stage == Stage::Training && snapshot.cursor.epoch == self.record.rows.len() {
            self.save(&["last"], snapshot)?;
        }
        self.run.verify_folder()
    }

    fn close(&mut self, snapshot: &Snapshot) -> Result<()> {
        let (settings, cursor) = (&self.run.settings, snapshot.cursor);
        let is_last = cursor.epoch + 1 >= cursor.epochs;
        let is_due = !settings.noval && (cursor.epoch + 1).is_multiple_of(settings.val_period);
        let validation = if is_last || is_due { Some(self.validate(snapshot)?) } else { None };
        let row = self.add_row(snapshot, validation.as_ref());
        self.closed = Snapshot { cursor: cursor.at_start_of(row.epoch + 1), ..snapshot.clone() };

        if is_last {
            self.record.stage = Stage::Reporting;
        } else if self.record.is_out_of_patience(settings.patience, &self.run.recipe) {
            self.record.stage = Stage::Reporting;
            let patience = settings.patience;
            tracing::info!("Stopping early: no better model in {patience} epochs. --patience 0 turns this off.");
        }
        self.save_closed(&row)?;
        self.run.verify_folder()?;
        // After the checkpoint, which holds the same rows: a kill in between loses none and repeats none.
        self.reporter.rows(&self.record.rows)?;
        self.run.context.host.epoch_ended(&row);
        Ok(())
    }

    fn validate(&mut self, snapshot: &Snapshot) -> Result<Validation> {
        if !self.run.settings.nosave && self.saved.elapsed() > UNSAVED_LIMIT {
            self.save_within_epoch(snapshot)?;
        }
        let (run, reporter, ranks) = (self.run, self.reporter, self.ranks.clone());
        let validate = || super::validate::epoch(run, reporter, &ranks, &snapshot.state.ema);
        let validation = run.context.stop.watching(validate, || self.rescue(snapshot)).or_else(|error| {
            // The epoch's training is not lost with its validation: a resumed run starts by validating.
            self.save_within_epoch(snapshot)?;
            Err(error)
        })?;
        if !validation.cautions.is_empty() && !std::mem::replace(&mut self.cautioned, true) {
            validation.cautions.iter().for_each(|caution| tracing::warn!("{caution}"));
        }
        Ok(validation)
    }

    fn add_row(&mut self, snapshot: &Snapshot, validation: Option<&Validation>) -> EpochRow {
        let cursor @ Cursor { epoch, lr, seconds, .. } = snapshot.cursor;
        let before = self.record.rows.last().copied().unwrap_or_default();
        let train = cursor.mean_losses().unwrap_or_default();
        let mut row = EpochRow { epoch, train, lr, seconds, validated: false, outdated: false, ..before };
        if let Some(validation) = validation {
            // A checkpoint holds no NaN, and a model whose outputs overflow is as bad as can be.
            let val = validation.losses.map(|loss| if loss.is_finite() { loss } else { f32::MAX });
            row = EpochRow { metrics: validation.metrics, val, validated: true, ..row };
            // As in YOLOv5, a class without validation labels counts as an average one.
            self.record.class_ap = vec![validation.metrics.map50_95; self.run.network.names.len()];
            for class in &validation.classes {
                self.record.class_ap[class.class] = class.metrics.map50_95;
            }
        }
        self.record.rows.push(row);
        row
    }

    fn save_closed(&mut self, row: &EpochRow) -> Result<()> {
        let (period, numbered) = (self.run.settings.save_period, format!("epoch{}", row.epoch));
        let saves = !self.run.settings.nosave || self.record.stage == Stage::Reporting;
        let (fitness, mut stems) = (self.run.recipe.rules.fitness(&row.metrics), Vec::new());
        // Until there is a validated model the latest counts as the best, as it does in YOLOv5 under --noval.
        if saves && self.record.kept_fitness.is_none_or(|kept| row.validated && fitness >= kept) {
            self.record.kept_fitness = row.validated.then_some(fitness);
            self.record.kept_epoch = Some(row.epoch);
            stems.push("best");
        }
        if period > 0 && row.epoch.is_multiple_of(period as usize) {
            stems.push(&numbered);
        }
        // Last of all, so that a run killed among these writes does the epoch again, and writes them again.
        // A run whose folder was renamed is about to stop, so it is saved even under --nosave.
        if saves || self.run.verify_folder().is_err() {
            stems.push("last");
        }
        self.save(&stems, &self.closed.clone())
    }

    fn save(&mut self, stems: &[&str], snapshot: &Snapshot) -> Result<()> {
        stems.iter().try_for_each(|stem| self.run.save(stem, snapshot, &self.record))?;
        self.saved = Instant::now();
        Ok(())
    }
}
