//! Whole runs of a tiny model on the CPU, with a spy between the loop and its engine.

mod faults;
mod options;
mod resuming;
mod spy;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use super::progress::Progress;
use super::ranks::Ranks;
use super::resume::Resumed;
use super::run::Ready;
use super::{Changes, Context, Outcome, Resume, Settings, phases, setup};
use crate::checkpoint;
use crate::data::write_shapes;
use crate::error::Result;
use crate::net::engine::State;
use spy::Spy;

/// Batches per epoch.
const BATCHES: usize = 3;
const BASE: &str = "weights: '', cfg: tiny.yaml, imgsz: 64, epochs: 2, batch_size: 4, device: cpu, workers: 1, \
                    noplots: true, noautoanchor: true";

/// A scratch folder with 10 training and 2 validation images, and the runs made on them.
struct Lab {
    folder: tempfile::TempDir,
    data: PathBuf,
}

fn changes(yaml: &str) -> Changes {
    Changes::parse(&format!("{{{yaml}}}"), "test").unwrap()
}

fn context(spy: &Spy) -> Context<'_> {
    static ALONE: Ranks = Ranks::ALONE;
    Context { host: spy, ranks: &ALONE, stop: &spy.stop, launched: Instant::now() }
}

fn execute(mut ready: Ready, spy: &Arc<Spy>) -> Result<Outcome> {
    ready.run.backend = spy.watch(ready.run.backend);
    phases::execute(ready)
}

impl Lab {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let data = write_shapes(&folder.path().join("data"), 10, 2, 64).unwrap();
        Self { folder, data }
    }

    fn path(&self, relative: &str) -> PathBuf {
        self.folder.path().join(relative)
    }

    fn changes(&self, name: &str, yaml: &str) -> Changes {
        let place = format!("data: '{}', project: '{}', name: '{name}'", self.data.display(), self.path("").display());
        changes(BASE).then(changes(&place)).then(changes(yaml))
    }

    fn settings(&self, name: &str, yaml: &str) -> Settings {
        self.changes(name, yaml).provisional().unwrap()
    }

    /// Trains into the folder `name`. `yaml` changes settings.
    fn train(&self, name: &str, yaml: &str, spy: &Arc<Spy>) -> Result<Outcome> {
        execute(setup::new_run(context(spy), &self.changes(name, yaml))?, spy)
    }

    /// What the spy saw of a run that must succeed.
    fn watch(&self, name: &str, yaml: &str) -> spy::Seen {
        let spy = Spy::idle();
        self.train(name, yaml, &spy).unwrap();
        spy.seen()
    }

    fn resume_file(&self, file: &Path, yaml: &str, spy: &Arc<Spy>) -> Result<Outcome> {
        match (Resume { path: None, changes: changes(yaml) }).load(context(spy), file)? {
            Resumed::Ready(ready) => execute(*ready, spy),
            Resumed::AlreadyFinished(outcome) => Ok(outcome),
        }
    }

    fn resume(&self, name: &str, yaml: &str) -> Result<Outcome> {
        self.resume_file(&self.checkpoint(name, "last"), yaml, &Spy::idle())
    }

    fn checkpoint(&self, name: &str, stem: &str) -> PathBuf {
        self.path(&format!("{name}/weights/{stem}.mpk"))
    }

    fn last(&self, name: &str) -> (State, Progress) {
        let training = checkpoint::load(&self.checkpoint(name, "last")).unwrap().training.unwrap();
        (training.state, serde_json::from_value(training.progress).unwrap())
    }

    fn results(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name).join("results.csv")).unwrap()
    }

    #[track_caller]
    fn assert_same_run(&self, one: &str, other: &str) {
        assert_eq!(self.results(one), self.results(other));
        assert!(self.last(one).0 == self.last(other).0, "the last states of {one} and {other} differ");
        let best = |name| checkpoint::load(&self.checkpoint(name, "best")).unwrap();
        assert!(best(one) == best(other), "the best models of {one} and {other} differ");
    }
}
