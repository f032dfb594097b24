//! Whether a validation's figures stand for the whole split: images that could not be read, and caps on detections.

use super::Job;
use super::findings::{Findings, Found};
use crate::data::Split;
use crate::error::{Error, Result};
use crate::metrics::coco;

/// YOLOv5's cap on the detections in an image.
pub const USUAL_MAX_DET: usize = 300;
/// `detect` shows what scores above this.
const CONFIDENT: f32 = 0.25;

/// The usual cap, unless an image has more labels than that. Then there is room for a false alarm beside each.
pub fn max_det_for(split: &Split) -> usize {
    match split.samples.iter().map(|sample| sample.labels.len()).max() {
        Some(most) if most > USUAL_MAX_DET => 2 * most,
        _ => USUAL_MAX_DET,
    }
}

impl Job<'_> {
    /// Fails if most images could not be read: figures of the rest would pick the wrong model.
    pub fn check(&self, findings: &Findings) -> Result<()> {
        let samples = &self.set.source.split.samples;
        let (count, missing) = (samples.len(), samples.len() - findings.images.len());
        if 2 * missing <= count {
            return Ok(());
        }
        let folder = samples[0].path.parent().unwrap_or(&samples[0].path).display();
        Err(Error::failed(format!(
            "{folder}: {missing} of {count} validation images can no longer be read; check that their disk is connected"
        )))
    }

    pub(super) fn cautions(&self, findings: &Findings) -> Vec<String> {
        let samples = &self.set.source.split.samples;
        let (count, missing) = (samples.len(), samples.len() - findings.images.len());
        let mut cautions = Vec::new();
        if missing > 0 {
            cautions.push(format!(
                "{missing} of {count} validation images could not be read, so the figures leave them out"
            ));
        }
        if let Some(classes) = &self.settings.classes {
            let mut unknown = self.set.source.split.class_counts(self.names.len());
            classes.iter().flatten().for_each(|&class| unknown[class as usize] = 0);
            let unknown: Vec<_> = self.names.iter().zip(unknown).filter(|&(_, labels)| labels > 0).collect();
            if !unknown.is_empty() {
                let names = crate::report::some_of(unknown.iter().map(|(name, _)| name));
                cautions.push(format!("the model does not know {names}, so the means count a 0 for each"));
            }
        }
        // At a threshold near 0 most images fill the cap with noise, whose loss hardly moves the figures.
        let max_det = self.settings.max_det;
        let bitten =
            |image: &&Found| image.cut.is_some_and(|score| score > CONFIDENT || 2 * image.labels.len() > max_det);
        let bitten: Vec<_> = findings.images.iter().filter(bitten).collect();
        if let Some(fullest) = bitten.iter().max_by_key(|image| image.labels.len()) {
            cautions.push(format!(
                "--max-det {max_det} cuts off detections in {} of {count} images, such as {} with its {} labels, so \
                 recall and mAP may be too low; raise it",
                bitten.len(),
                samples[fullest.sample].path.display(),
                fullest.labels.len()
            ));
        }
        cautions
    }
}

/// COCO's definition has a cap of its own, for each class in each image.
pub(super) fn coco_caution(findings: &Findings) -> Option<String> {
    let is_crowded = |image: &&Found| {
        let mut classes: Vec<u32> = image.labels.iter().map(|label| label.class).collect();
        classes.sort_unstable();
        classes.chunk_by(|a, b| a == b).any(|class| class.len() > coco::LIMIT)
    };
    let crowded = findings.images.iter().filter(is_crowded).count();
    (crowded > 0).then(|| {
        format!(
            "COCO's figures count at most {} detections of a class in an image, and {crowded} images have more labels \
             than that; go by mAP50 and mAP50-95",
            coco::LIMIT
        )
    })
}
