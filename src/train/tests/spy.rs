//! Stands between a run and its backend: records what passes, and injects faults.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::Duration;

use crate::error::{Error, ErrorKind, Result};
use crate::families::{Architecture, Settings as EngineSettings};
use crate::geometry::Size;
use crate::net::batch::Batch;
use crate::net::engine::{Engine, Losses, State, Update};
use crate::net::graph::Graph;
use crate::net::weights::Weights;
use crate::predict::Model;
use crate::report::{EpochRow, Step};
use crate::train::backend::Backend;
use crate::train::{Host, Stop};

#[derive(Clone, Default)]
pub struct Seen {
    /// What each engine started from.
    pub engines: Vec<(State, EngineSettings)>,
    pub batches: Vec<Batch>,
    pub updates: Vec<Update>,
    pub validated: Vec<Weights>,
    pub rows: Vec<EpochRow>,
    pub in_f32: bool,
    pub validating_on_cpu: bool,
    pub lost_device: bool,
    /// The pixels that fit the device at once, if there is a limit.
    pub room: Option<usize>,
}

pub enum Fault {
    Fails(ErrorKind),
    Panics,
    NanLoss,
    NanWeight,
}

type Hook<T> = Box<dyn Fn(&Spy) -> T + Send + Sync>;

/// Each hook is called once the spy has recorded what it is about.
pub struct Spy {
    pub stop: Stop,
    seen: Mutex<Seen>,
    changed: Condvar,
    on_batch: Hook<Option<Fault>>,
    /// May set the bias of every output of the model that is validated.
    on_validation: Hook<Result<Option<f32>>>,
}

impl Spy {
    pub fn new(
        on_batch: impl Fn(&Self) -> Option<Fault> + Send + Sync + 'static,
        on_validation: impl Fn(&Self) -> Result<Option<f32>> + Send + Sync + 'static,
    ) -> Arc<Self> {
        let (stop, seen, changed) = Default::default();
        Arc::new(Self { stop, seen, changed, on_batch: Box::new(on_batch), on_validation: Box::new(on_validation) })
    }

    pub fn idle() -> Arc<Self> {
        Self::on_batch(|_| None)
    }

    pub fn on_batch(hook: impl Fn(&Self) -> Option<Fault> + Send + Sync + 'static) -> Arc<Self> {
        Self::new(hook, |_| Ok(None))
    }

    /// Asks for a stop during the `count`th batch, once the epochs before it are saved.
    pub fn stopping_at(count: usize) -> Arc<Self> {
        Self::on_batch(move |spy| {
            if spy.batches() == count {
                spy.wait_until(|seen| seen.rows.len() == (count - 1) / super::BATCHES);
                spy.stop.request();
            }
            None
        })
    }

    pub fn lock(&self) -> MutexGuard<'_, Seen> {
        self.seen.lock().unwrap()
    }

    pub fn seen(&self) -> Seen {
        self.lock().clone()
    }

    pub fn batches(&self) -> usize {
        self.lock().batches.len()
    }

    pub fn wait_until(&self, condition: impl Fn(&Seen) -> bool) {
        let waited = self.changed.wait_timeout_while(self.lock(), Duration::from_secs(300), |seen| !condition(seen));
        assert!(!waited.unwrap().1.timed_out(), "the other thread never came that far");
    }

    fn note<T>(&self, change: impl FnOnce(&mut Seen) -> T) -> T {
        let result = change(&mut self.lock());
        self.changed.notify_all();
        result
    }

    /// `backend`, posing as a GPU in mixed precision with room for 7 images of 64 pixels.
    pub fn watch(self: &Arc<Self>, backend: Box<dyn Backend>) -> Box<dyn Backend> {
        Box::new(Watched { spy: self.clone(), backend })
    }
}

impl Host for Spy {
    fn weights_file(&self, argument: &Path) -> Result<PathBuf> {
        Ok(argument.to_owned())
    }

    fn fetch_dataset(&self, _: &Path) -> Result<()> {
        Ok(())
    }

    fn batch_ended(&self, _: &Step) {}

    fn epoch_ended(&self, row: &EpochRow) {
        self.note(|seen| seen.rows.push(*row));
    }
}

struct Watched {
    spy: Arc<Spy>,
    backend: Box<dyn Backend>,
}

impl Backend for Watched {
    fn describe(&self) -> String {
        self.backend.describe()
    }

    fn is_gpu(&self) -> bool {
        true
    }

    fn is_mixed(&self) -> bool {
        !self.spy.lock().in_f32
    }

    fn drop_to_f32(&self) -> Result<()> {
        self.spy.note(|seen| seen.in_f32 = true);
        Ok(())
    }

    fn room_for(&self, _: &Architecture, images: usize, size: Size) -> usize {
        images.min(self.spy.lock().room.unwrap_or(usize::MAX) / size.area()).max(1)
    }

    fn note_lost_device(&self) {
        self.spy.note(|seen| seen.lost_device = true);
    }

    fn largest_useful_batch(&self) -> usize {
        1024
    }

    fn engine(&self, graph: &Graph, state: &State, settings: &EngineSettings) -> Result<Box<dyn Engine>> {
        self.spy.note(|seen| seen.engines.push((state.clone(), settings.clone())));
        let engine = self.backend.engine(graph, state, settings)?;
        Ok(Box::new(WatchedEngine { spy: self.spy.clone(), engine, nan_loss: false, nan_weight: false }))
    }

    fn model(&self, model: &Architecture, weights: &Weights) -> Result<Model> {
        self.spy.note(|seen| seen.validated.push(weights.clone()));
        let mut weights = weights.clone();
        if let Some(bias) = (self.spy.on_validation)(&self.spy)? {
            for name in model.head.class_rows().names.iter().filter(|name| name.ends_with(".bias")) {
                weights.get_mut(name).unwrap().values.fill(bias);
            }
        }
        self.backend.model(model, &weights)
    }

    fn move_validation_to_cpu(&self) -> bool {
        !self.spy.note(|seen| std::mem::replace(&mut seen.validating_on_cpu, true))
    }
}

struct WatchedEngine {
    spy: Arc<Spy>,
    engine: Box<dyn Engine>,
    nan_loss: bool,
    nan_weight: bool,
}

impl Engine for WatchedEngine {
    fn accumulate(&mut self, batch: &Batch) -> Result<()> {
        self.spy.note(|seen| seen.batches.push(batch.clone()));
        match (self.spy.on_batch)(&self.spy) {
            Some(Fault::Fails(kind)) => return Err(Error::new(kind, "an injected fault")),
            Some(Fault::Panics) => panic!("an injected fault"),
            Some(Fault::NanLoss) => self.nan_loss = true,
            Some(Fault::NanWeight) => self.nan_weight = true,
            None => {}
        }
        self.engine.accumulate(batch)
    }

    fn update(&mut self, update: &Update) -> Result<()> {
        self.spy.note(|seen| seen.updates.push(*update));
        self.engine.update(update)
    }

    fn set_progress(&mut self, progress: f32) -> Result<()> {
        self.engine.set_progress(progress)
    }

    fn clear_gradients(&mut self) -> Result<()> {
        self.engine.clear_gradients()
    }

    fn take_losses(&mut self, wait: bool) -> Result<Vec<Losses>> {
        let mut losses = self.engine.take_losses(wait)?;
        if self.nan_loss {
            losses.fill([f32::NAN; 3]);
        }
        Ok(losses)
    }

    fn state(&mut self) -> Result<State> {
        let mut state = self.engine.state()?;
        if self.nan_weight {
            state.model.get_mut("model.0.conv.weight").unwrap().values[0] = f32::INFINITY;
        }
        Ok(state)
    }

    fn memory(&self) -> Option<u64> {
        self.engine.memory()
    }
}
