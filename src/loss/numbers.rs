//! The loss in plain numbers, without gradients. Images are summed one by one, so any thread can take any image.

use std::f32::consts::PI;

use serde::{Deserialize, Serialize};

use super::{Criterion, EPSILON, FOCAL_ALPHA};
use crate::net::batch::{Logits, Target};
use crate::net::engine::Losses;

/// The loss's terms over some images, not yet averaged. Add those of a batch with `+=`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sums(Vec<LevelSums>);

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
struct LevelSums {
    boxes: f64,
    objectness: f64,
    classes: f64,
    matches: usize,
    predictions: usize,
}

impl std::ops::AddAssign<&Sums> for Sums {
    fn add_assign(&mut self, other: &Sums) {
        self.0.resize(self.0.len().max(other.0.len()), LevelSums::default());
        for (sums, other) in self.0.iter_mut().zip(&other.0) {
            sums.boxes += other.boxes;
            sums.objectness += other.objectness;
            sums.classes += other.classes;
            sums.matches += other.matches;
            sums.predictions += other.predictions;
        }
    }
}

impl Criterion {
    /// One image's share of the loss. `targets` are its own labels; their `image` is not read.
    pub fn image_sums(&self, levels: &[Logits], targets: &[Target]) -> Sums {
        Sums(levels.iter().enumerate().map(|(level, logits)| self.level_sums(level, logits, targets)).collect())
    }

    /// The losses of the batch whose images were added to `sums`.
    pub fn batch_losses(&self, sums: &Sums) -> Losses {
        let mean = |sum: f64, count: usize| (sum / count.max(1) as f64) as f32;
        let mut losses = [0.0; 3];
        for (level, balance) in sums.0.iter().zip(&self.settings.balance) {
            losses[0] += self.settings.box_gain * mean(level.boxes, level.matches);
            losses[1] += self.settings.obj_gain * balance * mean(level.objectness, level.predictions);
            losses[2] += self.settings.cls_gain * mean(level.classes, level.matches * self.classes);
        }
        losses
    }

    fn level_sums(&self, level: usize, logits: &Logits, targets: &[Target]) -> LevelSums {
        let (anchors, fields) = (&self.anchors[level], 5 + self.classes);
        let matches = self.assign(level, [logits.height, logits.width], targets);
        let mut objectness = vec![0.0; logits.values.len() / fields];
        let mut sums = LevelSums { matches: matches.len(), predictions: objectness.len(), ..LevelSums::default() };
        for found in matches {
            let row = (found.y * logits.width + found.x) * anchors.len() + found.anchor;
            let raw = &logits.values[row * fields..][..fields];
            let [x, y, w, h] = std::array::from_fn(|field| 2.0 * sigmoid(raw[field]));
            let [anchor_w, anchor_h] = anchors[found.anchor];
            let overlap = ciou([x - 0.5, y - 0.5, w * w * anchor_w, h * h * anchor_h], found.xywh);
            sums.boxes += f64::from(1.0 - overlap);
            objectness[row] = overlap.max(0.0);
            if self.classes > 1 {
                for (class, &logit) in raw[5..].iter().enumerate() {
                    sums.classes += self.entropy(logit, self.class_target(class == found.class), self.settings.cls_pw);
                }
            }
        }
        for (raw, target) in logits.values.chunks_exact(fields).zip(objectness) {
            sums.objectness += self.entropy(raw[4], target, self.settings.obj_pw);
        }
        sums
    }

    /// Binary cross-entropy, focal if asked for.
    fn entropy(&self, logit: f32, target: f32, positive_weight: f32) -> f64 {
        let tail = (-logit.abs()).exp().ln_1p();
        let mut loss = positive_weight * target * (tail - logit.min(0.0)) + (1.0 - target) * (tail + logit.max(0.0));
        if self.settings.fl_gamma > 0.0 {
            let miss = target * sigmoid(-logit) + (1.0 - target) * sigmoid(logit);
            loss *= (FOCAL_ALPHA * target + (1.0 - FOCAL_ALPHA) * (1.0 - target)) * miss.powf(self.settings.fl_gamma);
        }
        loss.into()
    }
}

fn sigmoid(logit: f32) -> f32 {
    1.0 / (1.0 + (-logit).exp())
}

/// Complete IoU of two boxes given as centre and size.
fn ciou(a: [f32; 4], b: [f32; 4]) -> f32 {
    let (mut shared, mut diagonal, mut distance) = (1.0, EPSILON, 0.0);
    for axis in 0..2 {
        let [(a_low, a_high), (b_low, b_high)] =
            [a, b].map(|xywh| (xywh[axis] - xywh[axis + 2] / 2.0, xywh[axis] + xywh[axis + 2] / 2.0));
        shared *= (a_high.min(b_high) - a_low.max(b_low)).max(0.0);
        diagonal += (a_high.max(b_high) - a_low.min(b_low)).powi(2);
        distance += (a[axis] - b[axis]).powi(2);
    }
    let iou = shared / (a[2] * a[3] + b[2] * b[3] - shared + EPSILON);
    let aspect = 4.0 / (PI * PI) * (b[2].atan2(b[3]) - a[2].atan2(a[3])).powi(2);
    iou - distance / diagonal - aspect * aspect / (aspect - iou + (1.0 + EPSILON))
}
