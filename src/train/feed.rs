//! A run's images: the loaders that its settings ask for, and the batches that it validates on.

use std::path::Path;
use std::sync::Arc;

use super::progress::{Cursor, Record};
use super::ranks::Ranks;
use super::settings::{Settings, ValDevice};
use crate::data::{self, Augment, Cache, Claims, Dataset, ImageSource, Loader, LoaderSettings, Pipeline, Task, ValSet};
use crate::net::graph::Graph;
use crate::report::Bar;

pub struct Feed {
    training: Arc<ImageSource>,
    pub validation: ValSet,
    pipeline: Pipeline,
    /// Over all ranks.
    batch: usize,
    /// The sides of a batch are multiples of this.
    stride: usize,
    /// What the scan found wrong.
    pub warnings: Vec<String>,
}

impl Feed {
    pub fn new(dataset: &Dataset, settings: &Settings, graph: &Graph, pipeline: Pipeline, claims: Claims) -> Self {
        let (imgsz, cache, batch) = (settings.imgsz, settings.cache, settings.batch());
        let mut training = ImageSource::for_training(dataset.split(Task::Train), imgsz, pipeline);
        let mut validation = ImageSource::for_validation(dataset.split(Task::Val), imgsz, pipeline);
        let bar = matches!(cache, Cache::Ram | Cache::Disk).then(|| Bar::new("caching images"));
        let progress = |_: &str, done, total| bar.iter().for_each(|bar| bar.set(done, total));
        // Beside inference on the CPU, decoding an image that needs no shrinking takes no time worth saving.
        let is_small = |sample: &data::Sample| sample.size.width.max(sample.size.height) <= imgsz;
        let is_quick = settings.val_device != ValDevice::Gpu && validation.split.samples.iter().all(is_small);
        let cached = if cache == Cache::Auto && is_quick { 1 } else { 2 };
        cache.provide(&mut [&mut training, &mut validation][..cached], claims, &progress);
        Self {
            training: training.into(),
            pipeline,
            validation: ValSet::new(validation, 2 * batch, graph.size_multiple()),
            batch,
            stride: graph.size_multiple(),
            warnings: dataset.warnings(),
        }
    }

    pub fn describe(&self, data: &Path, classes: usize) -> String {
        let (training, validation) = (self.training.split.summary(), self.validation.source.split.summary());
        let noun = if classes == 1 { "class" } else { "classes" };
        format!("{}: {classes} {noun}; train: {training}; val: {validation}", data.display())
    }

    fn images(&self) -> usize {
        self.training.split.samples.len()
    }

    /// Per epoch.
    pub fn batches(&self) -> usize {
        LoaderSettings { batch_size: self.batch, ..LoaderSettings::default() }.batches(self.images())
    }

    pub fn images_in_batch(&self, index: usize) -> usize {
        self.batch.min(self.images() - index * self.batch)
    }

    pub fn labels(&self) -> Vec<(u32, [f32; 4])> {
        let labels = self.training.split.samples.iter().flat_map(|sample| &sample.labels);
        labels.map(|label| (label.class, label.rect.xywh())).collect()
    }

    pub fn split(&self) -> &data::Split {
        &self.training.split
    }

    /// The training labels of each class.
    pub fn class_counts(&self, classes: usize) -> Vec<usize> {
        let mut counts = vec![0; classes];
        self.split()
            .samples
            .iter()
            .flat_map(|sample| &sample.labels)
            .for_each(|label| counts[label.class as usize] += 1);
        counts
    }

    /// The batches from `cursor` on. Each number of `redraws` gives other ones.
    pub fn loader(
        &self,
        settings: &Settings,
        ranks: &Ranks,
        cursor: &Cursor,
        record: &Record,
        redraws: usize,
    ) -> Loader {
        let hyp = &settings.hyp;
        let augment = Augment {
            pipeline: self.pipeline,
            hsv_h: hyp["hsv_h"],
            hsv_s: hyp["hsv_s"],
            hsv_v: hyp["hsv_v"],
            degrees: hyp["degrees"],
            translate: hyp["translate"],
            scale: hyp["scale"],
            shear: hyp["shear"],
            perspective: hyp["perspective"],
            flipud: hyp["flipud"],
            fliplr: hyp["fliplr"],
            mosaic: hyp["mosaic"],
            mixup: hyp["mixup"],
            copy_paste: hyp["copy_paste"],
            cutmix: hyp.get("cutmix").unwrap_or(0.0),
            bgr: hyp.get("bgr").unwrap_or(0.0),
            paste_in: hyp.get("paste_in").unwrap_or(0.0),
        };
        let loading = LoaderSettings {
            batch_size: self.batch,
            stride: self.stride,
            augment,
            seed: settings.seed ^ ((redraws as u64) << 48),
            rect: settings.rect,
            multi_scale: settings.multi_scale.0,
            quad: settings.quad,
            mosaic_epochs: settings.mosaic_ends(cursor.epochs).unwrap_or(usize::MAX),
            class_ap: settings.image_weights.then(|| record.class_ap.clone()),
            rank: ranks.rank,
            ranks: ranks.count,
            workers: settings.workers.unwrap_or_else(|| ranks.share_of(data::default_workers())).max(1),
        };
        Loader::start(self.training.clone(), loading, cursor.epoch, cursor.batch)
    }
}
