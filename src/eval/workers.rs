//! Spreads a split's images over threads.
//!
//! On the CPU each thread takes one image at a time through every phase. On a GPU a few threads take whole
//! batches, so that some load or run NMS, on a pool of helpers, while others have the device.

use std::cmp::Reverse;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use rayon::ThreadPool;
use rayon::prelude::*;

use super::findings::{Findings, Found};
use super::{Job, Shard};
use crate::data::ValImage;
use crate::error::{Error, ErrorKind, Result};
use crate::geometry::{Detection, Kept, Label, Size};
use crate::metrics::Rules;
use crate::net::batch::Images;
use crate::predict::{self, Output};

const GPU_THREADS: usize = 4;
/// The losses need every logit, so fewer batches are in hand.
const GPU_THREADS_WITH_LOSS: usize = 2;
/// An 80-class image at 640 px has 9 MB of logits, so larger batches go to the GPU in pieces.
const GPU_PIECE: usize = 32;

/// Images of one batch that go through the network together.
struct Piece<'a> {
    batch: usize,
    samples: &'a [usize],
}

impl Job<'_> {
    /// Finds the detections in one shard. `progress` gets the images done and their total. Once `cancel` is set,
    /// it ends with [`ErrorKind::Interrupted`] as soon as the images in hand are through the network.
    pub fn run(&self, shard: Shard, cancel: &AtomicBool, progress: &(dyn Fn(usize, usize) + Sync)) -> Result<Findings> {
        let start = Instant::now();
        let on_gpu = self.model.wants_batches();
        let pieces = self.pieces(shard, if on_gpu { GPU_PIECE } else { 1 });
        let helpers = on_gpu.then(|| predict::thread_pool(self.settings.threads)).transpose()?;
        let total = pieces.iter().map(|piece| piece.samples.len()).sum();
        let (next, done) = (AtomicUsize::new(0), AtomicUsize::new(0));
        let work = || {
            if self.settings.beside_training {
                crate::data::yield_to_the_loader();
            }
            let (mut findings, mut images) = (Findings::default(), Images::default());
            while let Some(piece) = pieces.get(next.fetch_add(1, Relaxed)) {
                if cancel.load(Relaxed) {
                    return Err(Error::new(ErrorKind::Interrupted, "validation was stopped"));
                }
                // A failure leaves the other threads nothing to take.
                self.evaluate(piece, helpers.as_ref(), &mut images, &mut findings)
                    .inspect_err(|_| next.store(pieces.len(), Relaxed))?;
                progress(done.fetch_add(piece.samples.len(), Relaxed) + piece.samples.len(), total);
            }
            Ok(findings)
        };
        let gpu_threads = if self.settings.loss.is_some() { GPU_THREADS_WITH_LOSS } else { GPU_THREADS };
        let threads = if on_gpu { gpu_threads } else { self.settings.threads.max(1) };
        let parts: Result<Vec<Findings>> = std::thread::scope(|scope| {
            let workers: Vec<_> = (0..threads.min(pieces.len())).map(|_| scope.spawn(work)).collect();
            let ends = workers.into_iter().map(|worker| worker.join());
            ends.map(|end| end.unwrap_or_else(|panic| std::panic::resume_unwind(panic))).collect()
        });
        Ok(Findings { wall: start.elapsed().as_secs_f64(), ..Findings::merge(parts?) })
    }

    /// Has a GPU compile its kernels, so that the time per image leaves that out.
    pub fn warm_up(&self) -> Result<()> {
        match self.pieces(Shard::ALL, GPU_PIECE).first() {
            Some(piece) if self.model.wants_batches() => {
                let (count, Size { width, height }) = (piece.samples.len(), self.set.batches[piece.batch].size);
                let images = Images { count, height, width, pixels: vec![0; count * height * width * 3] };
                self.infer(&images).map(drop)
            }
            _ => Ok(()),
        }
    }

    /// A shard is a run of the set's images, so that most of its batches are whole.
    fn pieces(&self, Shard { rank, ranks }: Shard, limit: usize) -> Vec<Piece<'_>> {
        let images: usize = self.set.batches.iter().map(|batch| batch.samples.len()).sum();
        let (first, end) = (images * rank / ranks, images * (rank + 1) / ranks);
        let mut pieces = Vec::new();
        let mut before = 0;
        for (index, batch) in self.set.batches.iter().enumerate() {
            let within = |position: usize| position.saturating_sub(before).min(batch.samples.len());
            let ours = &batch.samples[within(first)..within(end)];
            pieces.extend(ours.chunks(limit).map(|samples| Piece { batch: index, samples }));
            before += batch.samples.len();
        }
        // The largest comes first, so that no buffer has to grow later.
        pieces.sort_by_key(|piece| Reverse(piece.samples.len() * self.set.batches[piece.batch].size.area()));
        pieces
    }

    fn infer(&self, images: &Images) -> Result<Vec<Output>> {
        let settings = self.settings;
        self.model.run(images, settings.augment, settings.loss.is_none().then_some(settings.conf_thres))
    }

    /// Fills `images` with those of the piece that can be read, and returns them without their pixels.
    fn load(&self, piece: &Piece, helpers: Option<&ThreadPool>, images: &mut Images) -> Vec<ValImage> {
        let size = self.set.batches[piece.batch].size;
        let (bytes, pixels) = (3 * size.area(), &mut images.pixels);
        pixels.resize(piece.samples.len() * bytes, 0);
        let load = |(place, &sample): (&mut [u8], &usize)| {
            let mut image = self.set.load(sample, size)?;
            place.copy_from_slice(&std::mem::take(&mut image.pixels));
            Some(image)
        };
        let loaded: Vec<Option<ValImage>> = match helpers {
            Some(pool) => pool.install(|| pixels.par_chunks_mut(bytes).zip(piece.samples).map(load).collect()),
            None => pixels.chunks_mut(bytes).zip(piece.samples).map(load).collect(),
        };
        for missing in (0..loaded.len()).rev().filter(|&index| loaded[index].is_none()) {
            pixels.drain(missing * bytes..(missing + 1) * bytes);
        }
        (images.count, images.height, images.width) = (pixels.len() / bytes, size.height, size.width);
        loaded.into_iter().flatten().collect()
    }

    /// `images` is only space, which a thread keeps from piece to piece.
    fn evaluate(
        &self,
        piece: &Piece,
        helpers: Option<&ThreadPool>,
        images: &mut Images,
        findings: &mut Findings,
    ) -> Result<()> {
        let mut since = Instant::now();
        let mut end_phase = |phase: usize| {
            findings.busy[phase] += since.elapsed().as_secs_f64();
            since = Instant::now();
        };

        let loaded = self.load(piece, helpers, images);
        if loaded.is_empty() {
            return Ok(());
        }
        end_phase(0);

        let outputs = self.infer(images)?;
        end_phase(1);

        let found = map(helpers, loaded.len(), &|index| self.read(piece.batch, &loaded[index], &outputs[index]));
        end_phase(2);
        findings.images.extend(found.into_iter().collect::<Result<Vec<_>>>()?);
        Ok(())
    }

    /// Turns one image's logits into what is kept of it.
    fn read(&self, batch: usize, image: &ValImage, output: &Output) -> Result<Found> {
        let settings = self.settings;
        let restore = |rect| match settings.rules {
            Rules::Yolov5 => image.letterbox.to_original(rect),
            Rules::Ultralytics => image.letterbox.to_original_unclipped(rect),
        };
        let Kept { detections, cut } = self.model.detections(output, &settings.nms());
        let detections = (detections.into_iter()).filter_map(|Detection { rect, score, class }| {
            settings.in_dataset(Detection { rect: restore(rect), score, class })
        });
        let labels = image.labels.iter().map(|label| Label { rect: restore(label.rect), class: label.class });
        let loss = (settings.loss.as_ref().zip(output.logits()))
            .map(|(criterion, logits)| criterion.image_sums(logits, &image.targets(0)))
            .transpose()?
            .unwrap_or_default();
        Ok(Found { batch, sample: image.sample, detections: detections.collect(), labels: labels.collect(), loss, cut })
    }
}

/// `item` of `0..count`, in order: on the helpers if there are any, else on this thread.
fn map<T: Send>(helpers: Option<&ThreadPool>, count: usize, item: &(dyn Fn(usize) -> T + Sync)) -> Vec<T> {
    match helpers {
        Some(pool) => pool.install(|| (0..count).into_par_iter().map(item).collect()),
        None => (0..count).map(item).collect(),
    }
}
