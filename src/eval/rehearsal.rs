//! The split's images once more, as `detect` sees them.
//!
//! mAP is measured the way that published figures are: with a grey border of half a stride around each image, another
//! filter for shrinking, every class of a box as a candidate, and perhaps a looser NMS. Each of these moves the
//! confidences, the border most of all, so a threshold that is read there does not hold for `detect`.

use std::cmp::Reverse;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rayon::prelude::*;

use super::Job;
use super::findings::Found;
use crate::data::load_image;
use crate::error::Result;
use crate::geometry::{Label, NmsSettings, Size};
use crate::metrics::Delivery;
use crate::predict::{self, DetectorOptions, Finder};
use crate::report::Bar;

/// A larger split is sampled evenly. The results say how many images they are of.
const MOST_IMAGES: usize = 1000;
const GPU_BATCH: usize = 8;
const LEAST_CONFIDENCE: f32 = 0.001;

impl Job<'_> {
    /// What `detect` finds at its best threshold, and in each image down to a confidence near 0.
    /// `model_flags` are the arguments that make `detect` load this model.
    pub(super) fn rehearse(&self, model_flags: &[String]) -> Result<(Delivery, Vec<Found>)> {
        let (settings, usual, imgsz) = (self.settings, DetectorOptions::default(), self.set.source.imgsz);
        let nms = NmsSettings {
            conf: LEAST_CONFIDENCE,
            iou: settings.rules.detection_iou(),
            max_det: usual.max_det.max(settings.max_det),
            multi_label: false,
            ..settings.nms()
        };
        let finder = Finder { rules: settings.rules, bounds: Size::square(imgsz), augment: settings.augment, nms };
        let images = self.find_as_detect(&finder)?;
        let pairs: Vec<_> = images.iter().map(|image| (&image.detections[..], &image.labels[..])).collect();
        let mut delivery = Delivery::of(settings.rules, self.names, &pairs, usual.conf_thres.into());

        let folder = self.set.source.split.samples[0].path.parent().filter(|folder| !folder.as_os_str().is_empty());
        let mut flags = format!("--imgsz {imgsz} --conf-thres {}", delivery.confidence);
        if finder.nms.max_det != usual.max_det {
            flags += &format!(" --max-det {}", finder.nms.max_det);
        }
        flags += if settings.single_cls && self.model.classes() > 1 { " --agnostic-nms" } else { "" };
        flags += if settings.augment { " --augment" } else { "" };
        delivery.command = [&["detect".to_owned()], model_flags].concat();
        delivery.command.extend(flags.split(' ').map(String::from));
        if let Some(classes) = finder.nms.classes.as_ref().filter(|classes| classes.len() < self.model.classes()) {
            delivery.command.extend(std::iter::once("--classes".into()).chain(classes.iter().map(u32::to_string)));
        }
        delivery.command.extend(["--source".into(), folder.unwrap_or(Path::new(".")).to_string_lossy().into()]);
        Ok((delivery, images))
    }

    fn find_as_detect(&self, finder: &Finder) -> Result<Vec<Found>> {
        let samples = &self.set.source.split.samples;
        let count = samples.len().min(MOST_IMAGES);
        let mut chosen = Vec::from_iter((0..count).map(|step| step * samples.len() / count));
        chosen.sort_by_key(|&sample| {
            let input = finder.letterbox(self.model, samples[sample].size).input;
            Reverse((input.area(), input.width))
        });
        let (bar, done) = (Bar::new("choosing a threshold"), AtomicUsize::new(0));
        let load = |&sample: &usize| {
            // The validation itself has named the images that cannot be read.
            let image = load_image(&samples[sample].path).ok()?;
            let (width, height) = (image.width() as f32, image.height() as f32);
            let in_pixels =
                |label: &Label<_>| Label { rect: label.rect.map(|x| x * width, |y| y * height), class: label.class };
            let labels = samples[sample].labels.iter().map(in_pixels).collect();
            Some((Found { sample, labels, ..Found::default() }, finder.fit(self.model, &image)))
        };
        let find = |batch: &[usize]| {
            bar.set(done.fetch_add(batch.len(), Relaxed), count);
            let (mut images, fitted): (Vec<_>, Vec<_>) = batch.iter().filter_map(load).unzip();
            for (image, (detections, _)) in images.iter_mut().zip(finder.find_all(self.model, &fitted)?) {
                image.detections = detections.into_iter().filter_map(|found| self.settings.in_dataset(found)).collect();
            }
            Ok(images)
        };
        let pool = predict::thread_pool(self.settings.threads)?;
        // No batch is larger than validation's own, for which the GPU is known to have room.
        let most = self.set.batches.iter().map(|batch| batch.samples.len()).fold(1, usize::max).min(GPU_BATCH);
        let batches = chosen.par_chunks(if self.model.wants_batches() { most } else { 1 });
        let found: Result<Vec<Vec<Found>>> = pool.install(|| batches.map(find).collect());
        let mut found = Vec::from_iter(found?.into_iter().flatten());
        found.sort_by_key(|image| image.sample);
        Ok(found)
    }
}
