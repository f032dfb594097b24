//! A model over a split, giving metrics.
//!
//! [`Job::run`] finds each image's detections, on many threads and perhaps on many ranks. All else is worked out from
//! those [`Findings`] in one fixed order, so the results depend on neither count.

mod classes;
mod completeness;
pub mod disputes;
mod findings;
mod gallery;
mod outputs;
mod rehearsal;
mod workers;

pub use classes::match_by_name;
pub use completeness::{USUAL_MAX_DET, max_det_for};
pub use findings::Findings;
pub use outputs::MetricsFile;

use crate::data::ValSet;
use crate::error::Result;
use crate::families::Loss;
use crate::files::run_folder::RunFolder;
use crate::geometry::{Detection, NmsSettings};
use crate::metrics::results::Validation;
use crate::metrics::{Rules, Tally};
use crate::net::engine::Losses;
use crate::predict::Model;
use crate::tensor::Sums;

#[derive(Clone)]
pub struct Settings {
    pub rules: Rules,
    pub conf_thres: f32,
    pub iou_thres: f32,
    pub max_det: usize,
    /// Every detection counts as class 0.
    pub single_cls: bool,
    /// The dataset's class for each of the model's, if they are not the same. Detections without one are dropped.
    pub classes: Option<Vec<Option<u32>>>,
    /// Join three scaled and mirrored passes.
    pub augment: bool,
    pub threads: usize,
    /// The threads take only the time that the loader leaves.
    pub beside_training: bool,
    /// Also compute the validation losses.
    pub loss: Option<std::sync::Arc<dyn Loss>>,
}

impl Default for Settings {
    fn default() -> Self {
        Self::by(Rules::default())
    }
}

impl Settings {
    /// Those that figures by these rules are usually measured with.
    pub fn by(rules: Rules) -> Self {
        let threads = crate::predict::cores();
        Self {
            rules,
            conf_thres: 0.001,
            iou_thres: rules.validation_iou(),
            max_det: USUAL_MAX_DET,
            single_cls: false,
            classes: None,
            augment: false,
            threads,
            beside_training: false,
            loss: None,
        }
    }

    fn nms(&self) -> NmsSettings {
        let known = |classes: &Vec<Option<u32>>| (0..).zip(classes).filter_map(|(own, it)| it.map(|_| own)).collect();
        NmsSettings {
            conf: self.conf_thres,
            iou: self.iou_thres,
            max_det: self.max_det,
            multi_label: true,
            agnostic: self.single_cls,
            classes: self.classes.as_ref().map(known),
        }
    }

    /// With the dataset's class in place of the model's.
    fn in_dataset<S>(&self, found: Detection<S>) -> Option<Detection<S>> {
        let class = match &self.classes {
            _ if self.single_cls => 0,
            Some(classes) => classes[found.class as usize]?,
            None => found.class,
        };
        Some(Detection { class, ..found })
    }
}

/// One rank's part of a split.
#[derive(Clone, Copy, Debug)]
pub struct Shard {
    pub rank: usize,
    pub ranks: usize,
}

impl Shard {
    pub const ALL: Self = Self { rank: 0, ranks: 1 };
}

/// What a final validation gives besides `metrics.json`.
#[derive(Clone, Debug, Default)]
pub struct Outputs {
    /// The arguments that make `detect` load the model, for the command that the report advises.
    pub model_flags: Vec<String>,
    /// Gather the pictures that a report shows.
    pub gallery: bool,
    /// The weights' file stem, to write `STEM_predictions.json`.
    pub predictions: Option<String>,
    /// Write each image's detections to `labels/`.
    pub save_txt: bool,
    /// With their confidences.
    pub save_conf: bool,
}

/// One validation. Unless `settings` map its classes, the model has a class for each of `names`.
#[derive(Clone, Copy)]
pub struct Job<'a> {
    pub model: &'a Model,
    pub set: &'a ValSet,
    pub names: &'a [String],
    pub settings: &'a Settings,
}

impl Job<'_> {
    /// The figures, curves and losses of a whole split's findings.
    pub fn summarize(&self, findings: &Findings) -> Validation {
        let mut tally = Tally::new(self.names.len(), self.settings.rules);
        tally.add_all(&Vec::from_iter(findings.images.iter().map(|image| (&image.detections[..], &image.labels[..]))));
        Validation {
            names: self.names.to_vec(),
            losses: self.losses(findings),
            speed: findings.speed(),
            cautions: self.cautions(findings),
            ..tally.score()
        }
    }

    /// The final results: [`Self::summarize`], what `detect` delivers, the gallery, COCO's figures, and the files in `folder`.
    pub fn conclude(&self, findings: &Findings, folder: &RunFolder, wanted: &Outputs) -> Result<Validation> {
        let split = &self.set.source.split;
        let (mut results, rehearsal) = rayon::join(|| self.summarize(findings), || self.rehearse(&wanted.model_flags));
        let (delivery, rehearsed) = rehearsal?;
        if wanted.gallery {
            results.gallery = gallery::gather(self.set, results.rules, findings, &rehearsed, delivery.confidence);
        }
        results.delivery = Some(delivery);
        // A fault in the annotation file must not cost the rest of the report.
        results.coco = outputs::coco_figures(split, findings).unwrap_or_else(|error| {
            tracing::warn!("COCO's figures are left out: {error}");
            None
        });
        results.cautions.extend(results.coco.and_then(|_| completeness::coco_caution(findings)));
        folder.verify()?;
        outputs::write_metrics(&folder.path().join("metrics.json"), &results)?;
        if let Some(stem) = &wanted.predictions {
            outputs::write_predictions(&folder.path().join(format!("{stem}_predictions.json")), split, findings)?;
        }
        if wanted.save_txt {
            outputs::write_label_files(folder, split, findings, wanted.save_conf)?;
        }
        Ok(results)
    }

    /// The mean over batches of the loss that each would have had as a whole.
    fn losses(&self, findings: &Findings) -> Losses {
        let batch_losses = findings.batches().map(|images| {
            let mut sums = Sums::default();
            images.iter().for_each(|image| sums += &image.loss);
            sums.losses()
        });
        let batches: Vec<Losses> = batch_losses.collect();
        let total = |term: usize| batches.iter().map(|losses| f64::from(losses[term])).sum::<f64>();
        std::array::from_fn(|term| (total(term) / batches.len().max(1) as f64) as f32)
    }
}

#[cfg(test)]
mod tests;
