//! The training loop, and its recovery from a full GPU, a lost device and numbers that are not finite.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::advice::Advice;
use super::keeper::{Job, Keeper};
use super::progress::{Cursor, Record, Snapshot, Stage};
use super::run::Run;
use super::stepper::Stepper;
use super::stop;
use crate::data::Loader;
use crate::error::{Error, ErrorKind, Result};
use crate::net::batch::Batch;
use crate::report::{Event, Reporter, Step, Trained};

/// After a batch this slow, the state is kept at hand, so that a request to stop need not wait for the next.
const SLOW_BATCH: Duration = Duration::from_secs(1);
/// Rollbacks within one epoch before the run gives up.
const MAX_ROLLBACKS: usize = 3;

/// Why the loop left off.
enum Halt {
    /// The last epoch is recorded, or patience has run out.
    Done,
    NotFinite,
    Failed(Error),
}

impl From<Error> for Halt {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

pub enum Ending {
    /// The end of the last epoch, and the record of all.
    Recorded(Box<Snapshot>, Box<Record>),
    Diverged(Error),
}

/// Trains from `start` to the end of the run.
pub fn train(run: &Run, reporter: &Reporter, start: Snapshot, record: Record) -> Result<Ending> {
    std::thread::scope(|scope| {
        let mut keeper = Keeper::spawn(scope, run, reporter, start, record);
        // A run can then be resumed from its first moment, and a disk without room for it is found out at once.
        if !run.settings.nosave {
            keeper.submit(Job::Save(keeper.safe()));
        }
        let limit = first_limit(run)?;
        let mut setbacks = Setbacks { limit, rollbacks: 0, epoch: 0, f32_only: false };
        let mut advice = Advice::default();
        loop {
            let stretch = || Loop::start(run, reporter, &mut keeper, &mut advice, &setbacks).map(Loop::run);
            match surviving_the_driver(run, stretch).unwrap_or_else(Halt::Failed) {
                Halt::Done => {
                    return keeper.settle().map(|()| Ending::Recorded(keeper.closed.into(), keeper.record.into()));
                }
                Halt::NotFinite => {
                    if let Some(error) = setbacks.roll_back(run, &keeper.safe().cursor)? {
                        return keeper.settle().map(|()| Ending::Diverged(error));
                    }
                }
                Halt::Failed(error) if error.kind() == ErrorKind::OutOfMemory => setbacks.halve(run, &error)?,
                Halt::Failed(error) => {
                    if error.kind() == ErrorKind::DeviceLost {
                        run.backend.note_lost_device();
                    }
                    if error.kind() == ErrorKind::DeviceLost && run.context.ranks.count == 1 {
                        keeper.submit(Job::Save(keeper.safe()));
                        keeper.settle()?;
                    }
                    return Err(error);
                }
            }
        }
    })
}

/// The most images that the device takes at once, at first. Most drivers page instead of failing, which is many times
/// slower than pieces of a batch that fit.
fn first_limit(run: &Run) -> Result<usize> {
    let (share, graph) = (run.settings.batch().div_ceil(run.context.ranks.count), &run.network.graph);
    let own = run.backend.room_for(&run.network, share, run.settings.largest_size(graph));
    // Ranks that share their statistics would have to cut their batches alike.
    let limit = if run.settings.sync_bn && run.context.ranks.count > 1 {
        share
    } else {
        run.context.ranks.gather(own)?.into_iter().fold(own, usize::min)
    };
    if own < share && limit == share {
        tracing::warn!("{share} images do not fit the GPU's free memory, so it may be very slow; lower --batch-size");
    } else if limit < share {
        tracing::warn!(
            "{share} images do not fit the GPU's free memory; going on with {limit} at a time, whose gradients add up \
             to the batch's. BatchNorm sees only those, so a smaller --imgsz or model may train better"
        );
    }
    if let Some(folder) = run.writable() {
        run.backend.keep(folder, (limit < share).then_some(limit))?;
    }
    Ok(limit)
}

/// wgpu reports some faults of a driver by a panic. The run is then still saved, and says how to go on.
fn surviving_the_driver(run: &Run, work: impl FnOnce() -> Result<Halt>) -> Result<Halt> {
    if !run.backend.is_gpu() {
        return work();
    }
    std::panic::catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|_| Err(Error::new(ErrorKind::DeviceLost, "the GPU failed, for the reason above")))
}

/// What has gone wrong so far, and what is done differently for it.
struct Setbacks {
    /// The most images that the device takes at once.
    limit: usize,
    /// How often `epoch` has been rolled back.
    rollbacks: usize,
    epoch: usize,
    f32_only: bool,
}

impl Setbacks {
    fn halve(&mut self, run: &Run, error: &Error) -> Result<()> {
        // The other ranks are by now waiting in a reduction, where they cannot be told to start over.
        if self.limit == 1 || run.context.ranks.count > 1 {
            let (limit, cure) = (self.limit, if self.limit == 1 { "--imgsz" } else { "--batch-size" });
            let cures = format!("use a smaller {cure} or model, or close other programs that use the GPU");
            let message = format!("the GPU has no room for a batch of {limit} ({error}); {cures}");
            return Err(Error::new(ErrorKind::OutOfMemory, message));
        }
        self.limit = self.limit.div_ceil(2);
        tracing::warn!(
            "out of GPU memory ({error}); going on with {} images at a time, whose gradients add up to the batch's",
            self.limit
        );
        Ok(())
    }

    /// Returns the reason to give up, if it has come to that.
    fn roll_back(&mut self, run: &Run, safe: &Cursor) -> Result<Option<Error>> {
        self.rollbacks = if safe.epoch == self.epoch { self.rollbacks + 1 } else { 1 };
        self.epoch = safe.epoch;
        let what = format!("a loss or a weight is not finite in epoch {}", safe.epoch + 1);
        if self.rollbacks > MAX_ROLLBACKS {
            return Ok(Some(Error::failed(format!(
                "{what}, after {MAX_ROLLBACKS} rollbacks too, so training has diverged; lower lr0 and warmup_bias_lr \
                 with --hyp, or check the GPU with `yolotrain doctor`. No checkpoint holds those numbers"
            ))));
        }
        // f32 is much slower, so it is kept for when simply trying again has failed.
        let to_f32 = self.rollbacks > 1 && run.backend.is_mixed();
        if to_f32 {
            run.backend.drop_to_f32()?;
            self.f32_only = true;
        }
        let how = if to_f32 { "in f32 from now on" } else { "with other random draws" };
        tracing::warn!("{what}; rolling back to before its batch {} and going on {how}", safe.batch + 1);
        Ok(None)
    }
}

/// An unbroken stretch of training on one engine.
struct Loop<'a> {
    run: &'a Run<'a>,
    reporter: &'a Reporter,
    keeper: &'a mut Keeper,
    advice: &'a mut Advice,
    stepper: Stepper,
    loader: Loader,
    /// The loader was made for this epoch alone.
    redrawn: bool,
    cursor: Cursor,
    /// When `cursor.seconds` was last brought up to date, and when the state was last read to be saved.
    ticked: Instant,
    saved: Instant,
    /// When this process began on the epoch, and the images it has seen since.
    began: Instant,
    images: usize,
    /// The time spent waiting for validation that the reporter has yet to hear of.
    waited: Duration,
}

impl<'a> Loop<'a> {
    fn start(
        run: &'a Run,
        reporter: &'a Reporter,
        keeper: &'a mut Keeper,
        advice: &'a mut Advice,
        setbacks: &Setbacks,
    ) -> Result<Self> {
        let safe = keeper.safe();
        let cursor = Cursor { f32_only: safe.cursor.f32_only || setbacks.f32_only, ..safe.cursor };
        // The same batches would most likely fail in the same way.
        let redraws = if setbacks.epoch == cursor.epoch { setbacks.rollbacks } else { 0 };
        // The loader comes first, so that it fills its queue while the engine is made.
        let loader = run.feed.loader(&run.settings, run.context.ranks, &cursor, &keeper.record, redraws);
        let stepper = Stepper::new(run, &safe, setbacks.limit)?;
        let (now, redrawn) = (Instant::now(), redraws > 0);
        Ok(Self {
            run,
            reporter,
            keeper,
            advice,
            stepper,
            loader,
            redrawn,
            cursor,
            ticked: now,
            saved: now,
            began: now,
            images: 0,
            waited: Duration::ZERO,
        })
    }

    fn run(mut self) -> Halt {
        loop {
            if let Err(halt) = self.epoch() {
                return halt;
            }
        }
    }

    fn epoch(&mut self) -> Result<(), Halt> {
        let schedule = self.run.schedule(&self.cursor);
        self.stepper.engine.set_progress(schedule.progress(self.cursor.epoch))?;
        while self.cursor.batch < self.cursor.batches {
            let batch = self.loader.next_batch()?;
            let mut after = self.cursor;
            let (rates, is_due) = after.advance(&schedule);
            self.stepper.step(&batch, is_due.then(|| schedule.update(&rates, after.updates)))?;
            self.cursor = after;
            // Only the first batch is waited for.
            let finite = self.stepper.collect_losses(&mut self.cursor, !self.advice.has_stepped())?;
            self.advice.after_step(self.run);
            self.report(batch);
            self.stop_or_save_if_due(finite)?;
        }
        self.close_epoch()
    }

    fn report(&mut self, batch: Batch) {
        let Cursor { epoch, epochs, batch: done, batches, .. } = self.cursor;
        let images = self.run.feed.images_in_batch(done - 1);
        self.images += images;
        let (losses, memory) = (self.cursor.mean_losses(), self.stepper.engine.memory());
        let step = Step { epoch, epochs, done, batches, images, losses, memory };
        self.reporter.send(Event::Step(step));
        self.run.context.host.batch_ended(&step);
        // The first three batches are drawn, and the first three without mosaic.
        let index = epoch * batches + done - 1;
        let is_drawn = index < 3 || (done <= 3 && self.run.settings.mosaic_ends(epochs) == Some(epoch));
        match is_drawn && self.run.draws() {
            true => self.reporter.send(Event::Sample(index, Arc::new(batch))),
            false => self.loader.recycle(batch),
        }
    }

    /// After each batch: ends the loop on a stop request, a non-finite loss, early stopping or the time limit, and
    /// saves if that is due. The ranks decide together, so that they stay in step.
    fn stop_or_save_if_due(&mut self, finite: bool) -> Result<(), Halt> {
        let (settings, took) = (&self.run.settings, self.tick());
        let [not_finite, busy, ended, stop, out_of_time, save] = self.run.context.ranks.any([
            !finite,
            self.keeper.is_busy()?,
            self.keeper.record.stage != Stage::Training,
            self.run.context.stop.is_requested(),
            settings.time.is_some_and(|hours| self.cursor.seconds >= hours * 3600.0),
            self.saved.elapsed().as_secs_f64() >= settings.save_minutes * 60.0,
        ])?;
        if ended {
            return Err(Halt::Done);
        } else if stop {
            return Err(self.save_and_stop());
        } else if not_finite {
            return Err(Halt::NotFinite);
        } else if out_of_time {
            self.cursor.batch = self.cursor.batches;
        }
        let (save, slow) = (save && !busy, took > SLOW_BATCH && self.run.context.ranks.count == 1);
        if (save || slow) && self.cursor.batch < self.cursor.batches {
            let snapshot = self.snapshot()?;
            if save {
                self.saved = Instant::now();
                if !settings.nosave {
                    self.keeper.submit(Job::Save(snapshot.clone()));
                }
            }
            self.keeper.set_safe(snapshot);
            self.tick();
        }
        Ok(())
    }

    fn save_and_stop(&mut self) -> Halt {
        // Another rank may have had the request, and this rank's validation has to end too.
        self.run.context.stop.request();
        let snapshot = match self.snapshot() {
            Ok(snapshot) => snapshot,
            Err(Halt::NotFinite) => self.keeper.safe(),
            Err(halt) => return halt,
        };
        self.keeper.set_safe(snapshot.clone());
        self.keeper.submit(Job::Save(snapshot));
        self.keeper.settle().err().unwrap_or_else(stop::interrupted).into()
    }

    /// Hands the epoch to the keeper, and goes on without waiting unless the next depends on the result.
    fn close_epoch(&mut self) -> Result<(), Halt> {
        if !self.run.recipe.carries_gradients {
            self.stepper.engine.clear_gradients()?;
        }
        self.tick();
        let mut snapshot = self.snapshot()?;
        let trained_for = self.began.elapsed();
        let planned = self.cursor.epochs;
        self.cursor.epochs = self.cursor.epochs_that_fit(self.run.settings.time, self.cursor.epoch + 1);
        snapshot.cursor = self.cursor;

        self.wait_for_keeper()?;
        self.advice.after_epoch(self.run, &self.keeper.record, &self.cursor, trained_for, self.began.elapsed());
        let Cursor { epoch, epochs, .. } = self.cursor;
        let (losses, memory) = (self.cursor.mean_losses().unwrap_or_default(), self.stepper.engine.memory());
        let (images, seconds) = (std::mem::take(&mut self.images), trained_for.as_secs_f64());
        let waited = std::mem::take(&mut self.waited).as_secs_f64();
        self.reporter.send(Event::Trained(Trained { epoch, epochs, losses, images, seconds, waited, memory }));

        self.cursor = self.cursor.at_start_of(epoch + 1);
        self.keeper.submit(Job::Close(snapshot.clone()));
        self.keeper.set_safe(Snapshot { cursor: self.cursor, ..snapshot });
        let settings = &self.run.settings;
        if epoch + 1 >= epochs || settings.image_weights {
            self.wait_for_keeper()?;
        }
        let moved_mosaics_end = settings.close_mosaic > 0 && epochs != planned;
        if std::mem::take(&mut self.redrawn) || settings.image_weights || moved_mosaics_end {
            self.loader = self.run.feed.loader(settings, self.run.context.ranks, &self.cursor, &self.keeper.record, 0);
        }
        self.tick();
        (self.began, self.saved) = (self.ticked, self.ticked);
        Ok(())
    }

    fn wait_for_keeper(&mut self) -> Result<(), Halt> {
        let began = Instant::now();
        self.keeper.settle()?;
        self.waited += began.elapsed();
        if self.keeper.record.stage == Stage::Training { Ok(()) } else { Err(Halt::Done) }
    }

    fn snapshot(&mut self) -> Result<Snapshot, Halt> {
        self.stepper.snapshot(self.run, &mut self.cursor)?.ok_or(Halt::NotFinite)
    }

    /// Adds the time since the last call to the run's, and returns it.
    fn tick(&mut self) -> Duration {
        let before = std::mem::replace(&mut self.ticked, Instant::now());
        self.cursor.seconds += (self.ticked - before).as_secs_f64();
        self.ticked - before
    }
}
