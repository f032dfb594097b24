//! Worker threads that keep a few training batches ready.
//!
//! The unit of work is one image, so all workers share the batch that is needed next, and memory is a few batches
//! whatever the dataset's size.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

use bytes::{Bytes, BytesMut};
use crossbeam_channel::{Receiver, Sender, unbounded};

use super::augment::Augmenter;
use super::plan::{Draw, Planner};
use super::{ImageSource, LoaderSettings};
use crate::error::{Error, Result};
use crate::geometry::Size;
use crate::net::batch::{Batch, Images, Target};

/// All cores but one, which is left to the thread that feeds the GPU.
pub fn default_workers() -> usize {
    std::thread::available_parallelism().map_or(1, |cores| (cores.get() - 1).clamp(1, 32))
}

/// One image of a batch.
struct Job {
    draws: Vec<Draw>,
    size: Size,
    index: usize,
    /// Its part of the batch's memory.
    pixels: BytesMut,
    done: Sender<Done>,
}

struct Done {
    index: usize,
    pixels: BytesMut,
    targets: Vec<Target>,
}

/// A batch that the workers are filling.
struct Pending {
    count: usize,
    size: Size,
    done: Receiver<Done>,
}

pub struct Loader {
    source: Arc<ImageSource>,
    planner: Planner,
    pending: VecDeque<Pending>,
    spare: Option<Vec<u8>>,
    jobs: Option<Sender<Job>>,
    stop: Arc<AtomicBool>,
    workers: Vec<JoinHandle<()>>,
}

impl Loader {
    /// Starts at this batch of this epoch, and goes on through all later epochs. The split must not be empty.
    pub fn start(source: Arc<ImageSource>, settings: LoaderSettings, epoch: usize, batch: usize) -> Self {
        let (jobs, queue) = unbounded::<Job>();
        let stop = Arc::new(AtomicBool::new(false));
        let spawn = |number| {
            let (queue, stop) = (queue.clone(), stop.clone());
            let mut augmenter = Augmenter::new(source.clone(), settings.augment, settings.seed);
            let work = move || {
                for job in queue.iter().take_while(|_| !stop.load(Ordering::Relaxed)) {
                    job.run(&mut augmenter);
                }
            };
            std::thread::Builder::new().name(format!("loader {number}")).spawn(work).ok()
        };
        let workers: Vec<_> = (0..settings.workers.max(1)).map_while(spawn).collect();
        let per_batch = (settings.batch_size / settings.ranks / if settings.quad { 4 } else { 1 }).max(1);
        let ahead = 2 + (2 * workers.len()).div_ceil(per_batch);
        let planner = Planner::new(&source, &settings, epoch, batch);
        let mut loader =
            Self { source, planner, pending: VecDeque::new(), spare: None, jobs: Some(jobs), stop, workers };
        (0..ahead).for_each(|_| loader.order_batch());
        loader
    }

    fn order_batch(&mut self) {
        let plan = self.planner.next();
        let (count, size, (sender, done)) = (plan.images.len(), plan.size, unbounded());
        let length = count * size.area() * 3;
        // A fresh buffer costs nothing here: its pages are mapped when the workers write them.
        let mut pixels = self.spare.take().filter(|spare| spare.len() >= length).unwrap_or_else(|| vec![0; length]);
        pixels.truncate(length);
        let mut pixels = BytesMut::from(Bytes::from(pixels));
        for (index, draws) in plan.images.into_iter().enumerate() {
            let job = Job { draws, size, index, pixels: pixels.split_to(size.area() * 3), done: sender.clone() };
            // Without workers the job is dropped, which `next_batch` notices.
            let _ = self.jobs.as_ref().map(|jobs| jobs.send(job));
        }
        self.pending.push_back(Pending { count, size, done });
    }

    /// Waits for the next batch.
    pub fn next_batch(&mut self) -> Result<Batch> {
        self.order_batch();
        let Pending { count, size, done } = self.pending.pop_front().expect("a batch was just ordered");
        let mut parts: Vec<_> = done.iter().take(count).collect();
        if parts.len() < count {
            return Err(Error::failed("a thread that loads images has stopped; try fewer --workers, and report this"));
        }
        self.source.check_health()?;
        parts.sort_by_key(|part| part.index);
        let (mut pixels, mut targets) = (BytesMut::new(), Vec::new());
        for part in parts {
            // The parts are neighbours in memory, so nothing is copied.
            pixels.unsplit(part.pixels);
            targets.extend(part.targets);
        }
        let pixels = pixels.into();
        Ok(Batch { images: Images { count, height: size.height, width: size.width, pixels }, targets })
    }

    /// Takes back a batch's memory, for a later batch.
    pub fn recycle(&mut self, batch: Batch) {
        self.spare = Some(batch.images.pixels);
    }
}

impl Drop for Loader {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
        self.jobs = None;
        self.workers.drain(..).for_each(|worker| drop(worker.join()));
    }
}

impl Job {
    fn run(self, augmenter: &mut Augmenter) {
        let Self { draws, size, index, mut pixels, done } = self;
        let labels = augmenter.compose(&draws, size, &mut pixels);
        let targets =
            labels.iter().map(|label| Target { image: index as u32, class: label.class, xywh: label.rect.xywh() });
        let _ = done.send(Done { index, pixels, targets: targets.collect() });
    }
}
