//! Hands a training run's events to the console and the run folder, off the training thread.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::Instant;

use crossbeam_channel::{Receiver, Sender};

use super::console::Console;
use super::csv::ResultsCsv;
use super::pictures::{self, Album};
use super::tensorboard::EventFile;
use super::{Columns, EpochRow, Event, Training, best_row};
use crate::error::{Error, Result};

enum Message {
    Event(Event, Instant),
    Rows(Arc<[EpochRow]>),
}

/// A thread and its queue, which has no bound so that a sender never waits.
struct Worker<T> {
    queue: Sender<Message>,
    thread: JoinHandle<T>,
}

impl<T: Send + 'static> Worker<T> {
    fn spawn(name: &str, work: impl FnOnce(Receiver<Message>) -> T + Send + 'static) -> Result<Self> {
        let (queue, messages) = crossbeam_channel::unbounded();
        let thread = std::thread::Builder::new().name(name.into()).spawn(move || work(messages));
        Ok(Self { queue, thread: thread.map_err(|cause| Error::failed(format!("cannot start a thread: {cause}")))? })
    }

    fn join(self) -> Option<T> {
        drop(self.queue);
        self.thread.join().ok()
    }
}

/// Reports a training run. The console and the pictures each have a thread, so neither waits for the other.
pub struct Reporter {
    console: Option<Worker<Training>>,
    painter: Option<Worker<()>>,
    tables: Option<Mutex<(ResultsCsv, EventFile)>>,
}

impl Reporter {
    /// `rows` are the finished epochs that the checkpoint holds. Without a folder only the console is written.
    pub fn start(
        folder: Option<&Path>,
        names: &[String],
        columns: Columns,
        rows: Vec<EpochRow>,
        plots: bool,
    ) -> Result<Self> {
        let (names, earlier) = (names.to_vec(), rows.clone());
        let painter = folder.filter(|_| plots).map(PathBuf::from);
        let painter =
            painter.map(|folder| Worker::spawn("pictures", move |messages| paint(&folder, &names, columns, messages)));
        let reporter = Self {
            console: Some(Worker::spawn("console", move |messages| narrate(columns, earlier, messages))?),
            painter: painter.transpose()?,
            tables: folder
                .map(|folder| Mutex::new((ResultsCsv::new(folder, columns), EventFile::new(folder, columns)))),
        };
        reporter.rows(&rows)?;
        Ok(reporter)
    }

    /// Never waits.
    pub fn send(&self, event: Event) {
        let queue = match event {
            Event::Step(_) | Event::Trained(_) | Event::Validating(_) => {
                self.console.as_ref().map(|worker| &worker.queue)
            }
            Event::Labels(_) | Event::Sample(..) => self.painter.as_ref().map(|worker| &worker.queue),
        };
        if let Some(queue) = queue {
            let _ = queue.send(Message::Event(event, Instant::now()));
        }
    }

    /// Takes all finished epochs, and writes `results.csv` before it returns.
    pub fn rows(&self, rows: &[EpochRow]) -> Result<()> {
        let shared = Arc::<[EpochRow]>::from(rows);
        let queues = self.console.iter().map(|worker| &worker.queue).chain(self.painter.iter().map(|w| &w.queue));
        for queue in queues {
            let _ = queue.send(Message::Rows(shared.clone()));
        }
        if let Some(tables) = &self.tables {
            let (csv, events) = &mut *tables.lock().unwrap_or_else(PoisonError::into_inner);
            csv.write(rows)?;
            events.write(rows);
        }
        Ok(())
    }

    /// Waits until all is written. Dropping the reporter does the same.
    pub fn finish(mut self) -> Training {
        self.close()
    }

    fn close(&mut self) -> Training {
        let training = self.console.take().and_then(Worker::join).unwrap_or_default();
        self.painter.take().and_then(Worker::join);
        if let Some(tables) = self.tables.take() {
            tables.into_inner().unwrap_or_else(PoisonError::into_inner).0.close();
        }
        training
    }
}

impl Drop for Reporter {
    fn drop(&mut self) {
        self.close();
    }
}

fn narrate(columns: Columns, rows: Vec<EpochRow>, messages: Receiver<Message>) -> Training {
    let mut console = Console::new(columns, &rows);
    let mut training = Training { columns, rows, ..Training::default() };
    for message in messages {
        match message {
            Message::Event(Event::Step(step), at) => console.step(&step, at),
            Message::Event(Event::Trained(epoch), at) => {
                console.trained(&epoch, at);
                training.images += epoch.images;
                training.seconds += epoch.seconds;
                training.memory = training.memory.max(epoch.memory);
            }
            Message::Event(Event::Validating(validation), _) => console.validating(validation),
            Message::Rows(rows) => {
                console.rows(&rows);
                training.rows = rows.to_vec();
            }
            Message::Event(..) => {}
        }
    }
    training
}

fn paint(folder: &Path, names: &[String], columns: Columns, messages: Receiver<Message>) {
    let album = Album::new(folder);
    let mut newest_rows = None;
    for message in &messages {
        match message {
            Message::Event(Event::Labels(labels), _) => {
                album.add("labels.jpg", &|| pictures::labels(&labels, names));
            }
            Message::Event(Event::Sample(index, batch), _) => {
                album.add(&format!("train_batch{index}.jpg"), &|| Ok(pictures::training_batch(&batch, names)));
            }
            Message::Rows(rows) => newest_rows = Some(rows),
            Message::Event(..) => {}
        }
        // Epochs that end faster than they are drawn are drawn together.
        if let Some(rows) = newest_rows.take_if(|rows| messages.is_empty() && !rows.is_empty()) {
            album.add("results.png", &|| pictures::history(&columns, &rows, best_row(&rows, columns.rules)));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::report::fixtures::rows;

    #[test]
    fn a_resume_drops_the_rows_that_its_checkpoint_lacks() {
        let folder = tempfile::tempdir().unwrap();
        let read = || fs::read_to_string(folder.path().join("results.csv")).unwrap();
        let start = |done| Reporter::start(Some(folder.path()), &[], Columns::default(), rows(done), false).unwrap();
        start(0).rows(&rows(4)).unwrap();
        let unbroken = read();

        let resumed = start(2);
        assert_eq!(read().lines().count(), 3);
        resumed.rows(&rows(4)).unwrap();
        assert_eq!(resumed.finish().rows, rows(4));
        assert_eq!(read(), unbroken);
        assert!(!folder.path().join("results.png").exists());
    }

    /// Opening a pipe waits for its other end, so a pipe that poses as an abandoned draft holds the painter still.
    #[cfg(unix)]
    #[test]
    fn epochs_go_on_while_a_picture_is_stuck() {
        let folder = tempfile::tempdir().unwrap();
        let path = |name| folder.path().join(name);
        let pipe = path(".results.png.0-0.partial");
        assert!(std::process::Command::new("mkfifo").arg(&pipe).status().unwrap().success());
        let reporter = Reporter::start(Some(folder.path()), &[], Columns::default(), rows(1), true).unwrap();
        for done in 2..=50 {
            reporter.rows(&rows(done)).unwrap();
        }
        assert_eq!(fs::read_to_string(path("results.csv")).unwrap().lines().count(), 51);
        assert!(!path("results.png").exists());
        let _other_end = fs::File::create(&pipe).unwrap();
        reporter.finish();
        assert!(fs::read(path("results.png")).unwrap().starts_with(b"\x89PNG"));
    }
}
