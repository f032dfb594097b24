//! Which images make up each batch, and at what size. All of it follows from the seed, the epoch and the batch.

use rand::RngExt;
use rand::distr::weighted::WeightedIndex;
use rand::seq::SliceRandom;

use super::validation::{ValBatch, rect_batches};
use super::{Augment, ImageSource, Split, Stream, default_workers, random};
use crate::geometry::Size;

#[derive(Clone, Debug)]
pub struct LoaderSettings {
    /// Over all ranks.
    pub batch_size: usize,
    /// Both sides of a batch are multiples of this.
    pub stride: usize,
    pub augment: Augment,
    pub seed: u64,
    /// Batches of similar shapes with little padding, in a fixed order and without mosaics.
    pub rect: bool,
    /// Each batch gets a size that differs from the source's by up to this share. At 0 all have the source's.
    pub multi_scale: f64,
    /// Every four samples make one image of twice the size.
    pub quad: bool,
    /// From this epoch on no images are mixed: there is no mosaic, mixup or cutmix.
    pub mosaic_epochs: usize,
    /// Each class's AP50-95 so far, 0 where it is missing. With it, images are drawn by weight and `rect` is off.
    pub class_ap: Option<Vec<f64>>,
    pub rank: usize,
    pub ranks: usize,
    /// Threads. Their number changes nothing but the speed.
    pub workers: usize,
}

impl Default for LoaderSettings {
    fn default() -> Self {
        Self {
            batch_size: 16,
            stride: 32,
            augment: Augment::default(),
            seed: 0,
            rect: false,
            multi_scale: 0.0,
            quad: false,
            mosaic_epochs: usize::MAX,
            class_ap: None,
            rank: 0,
            ranks: 1,
            workers: default_workers(),
        }
    }
}

impl LoaderSettings {
    /// The batches of an epoch over this many images. The short last one counts.
    pub fn batches(&self, images: usize) -> usize {
        images.div_ceil(self.batch_size)
    }
}

/// One training sample, before its augmentation is drawn.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Draw {
    /// An index in the split.
    pub sample: usize,
    pub epoch: usize,
    /// Its place in the epoch, over all ranks.
    pub position: usize,
    /// The size at which it is composed and its boxes are judged.
    pub frame: Size,
    /// Mosaic, mixup and cutmix are allowed.
    pub may_mix: bool,
}

/// This rank's part of a batch.
#[derive(Debug)]
pub struct BatchPlan {
    pub size: Size,
    /// For each image, one sample that fills it, or up to four for its quarters.
    pub images: Vec<Vec<Draw>>,
}

/// Plans one batch after another, without end.
pub struct Planner {
    settings: LoaderSettings,
    imgsz: usize,
    rect: Option<Vec<ValBatch>>,
    weights: Option<WeightedIndex<f64>>,
    /// The samples of `epoch`, in turn.
    order: Vec<usize>,
    epoch: usize,
    batch: usize,
}

impl Planner {
    pub fn new(source: &ImageSource, settings: &LoaderSettings, epoch: usize, batch: usize) -> Self {
        let rect = settings.rect && settings.class_ap.is_none();
        let mut planner = Self {
            settings: settings.clone(),
            imgsz: source.imgsz,
            rect: rect.then(|| rect_batches(source, settings.batch_size, settings.stride, 0.0)),
            // If every weight is zero, the epoch is shuffled as usual.
            weights: settings
                .class_ap
                .as_ref()
                .and_then(|ap| WeightedIndex::new(image_weights(&source.split, ap)).ok()),
            order: vec![0; source.split.samples.len()],
            epoch,
            batch,
        };
        planner.draw_order();
        planner
    }

    fn draw_order(&mut self) {
        let (mut rng, count) = (random(self.settings.seed, Stream::Order, self.epoch, 0), self.order.len());
        if let Some(batches) = &self.rect {
            self.order = batches.iter().flat_map(|batch| batch.samples.iter().copied()).collect();
        } else if let Some(weights) = &self.weights {
            self.order = rng.sample_iter(weights).take(count).collect();
        } else {
            self.order = (0..count).collect();
            self.order.shuffle(&mut rng);
        }
    }

    pub fn next(&mut self) -> BatchPlan {
        if self.batch >= self.settings.batches(self.order.len()) {
            (self.epoch, self.batch) = (self.epoch + 1, 0);
            self.draw_order();
        }
        let LoaderSettings { batch_size, seed, quad, rank, ranks, .. } = self.settings;
        let (epoch, count, group) = (self.epoch, self.order.len(), if quad { 4 } else { 1 });
        let frame = self.rect.as_ref().map_or(Size::square(self.imgsz), |batches| batches[self.batch].size);
        let may_mix = self.rect.is_none() && epoch < self.settings.mosaic_epochs;
        let start = self.batch * batch_size;
        // No rank may be left without an image, so a very short batch borrows from what follows.
        let end = (start + batch_size).min(count).max(start + (ranks - 1) * group + 1);
        let images = (end - start).div_ceil(group);
        let image = |index: usize| {
            let first = start + index * group;
            let enlarged = quad && random(seed, Stream::Quad, epoch, first).random_bool(0.5);
            let positions = first..(first + if enlarged { 1 } else { group }).min(end);
            positions
                .map(|position| Draw { sample: self.order[position % count], epoch, position, frame, may_mix })
                .collect()
        };
        let plan = BatchPlan {
            size: self.size(frame),
            images: (images * rank / ranks..images * (rank + 1) / ranks).map(image).collect(),
        };
        self.batch += 1;
        plan
    }

    fn size(&self, frame: Size) -> Size {
        let LoaderSettings { stride, seed, quad, multi_scale, .. } = self.settings;
        if multi_scale == 0.0 {
            return if quad { Size::new(frame.width * 2, frame.height * 2) } else { frame };
        }
        let [least, most] = [1.0 - multi_scale, 1.0 + multi_scale].map(|share| (self.imgsz as f64 * share) as usize);
        let drawn = random(seed, Stream::Scale, self.epoch, self.batch).random_range(least..most + stride);
        let long = (drawn / stride).max(1) * stride;
        let side = |side: usize| (side * long).div_ceil(frame.width.max(frame.height)).next_multiple_of(stride);
        Size::new(side(frame.width), side(frame.height))
    }
}

/// Rare classes and poorly learned ones weigh most. Backgrounds weigh nothing, which is kept for parity.
fn image_weights(split: &Split, class_ap: &[f64]) -> Vec<f64> {
    let classes = split.samples.iter().flat_map(|sample| &sample.labels).map(|label| label.class as usize + 1).max();
    let counts = split.class_counts(classes.unwrap_or(0));
    let weight = |class: usize| (1.0 - class_ap.get(class).unwrap_or(&0.0)).powi(2) / counts[class] as f64;
    split.samples.iter().map(|sample| sample.labels.iter().map(|label| weight(label.class as usize)).sum()).collect()
}
