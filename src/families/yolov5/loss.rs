//! YOLOv5's loss in Burn tensors, on any device.

use burn::tensor::Tensor;
use burn::tensor::activation::{log_sigmoid, sigmoid};

use super::assign::Match;
use super::criterion::Criterion;
use crate::error::Result;
use crate::families::criteria::{Heights, ciou, pick, table};
use crate::net::batch::Target;
use crate::tensor::{Evaluation, Exchange, Loss, Mean, read};

/// The weight of positives in the focal loss.
const FOCAL_ALPHA: f32 = 0.25;

/// A batch's matches, and the counts that its means divide by.
struct Assignment {
    levels: Vec<Vec<Match>>,
    /// The images, then each level's matches, over all ranks.
    counts: Vec<f32>,
}

/// What the matched predictions of all levels are compared with, a row each.
#[derive(Default)]
struct Wanted {
    anchors: Vec<f32>,
    boxes: Vec<f32>,
    classes: Vec<f32>,
    /// One over the level's match count.
    shares: Vec<f32>,
}

impl Loss for Criterion {
    fn evaluate(&self, levels: &[Tensor<4>], targets: &[Target], _: f32, ranks: &Exchange) -> Result<Evaluation> {
        let assign = |(level, logits): (usize, &Tensor<4>)| {
            let [_, height, width, _] = logits.dims();
            self.assign(level, [height, width], targets)
        };
        self.evaluate_matches(levels, levels.iter().enumerate().map(assign).collect(), ranks)
    }
}

impl Criterion {
    /// The box, objectness and class loss, given each level's matches.
    pub fn evaluate_matches(
        &self,
        levels: &[Tensor<4>],
        matches: Vec<Vec<Match>>,
        ranks: &Exchange,
    ) -> Result<Evaluation> {
        let counts = [levels[0].dims()[0]].into_iter().chain(matches.iter().map(Vec::len));
        let assignment = &mut Assignment { counts: counts.map(|count| count as f32).collect(), levels: matches };
        ranks.sum(&mut assignment.counts);
        let (device, fields) = (levels[0].device(), 5 + self.classes);
        let flat: Vec<Tensor<2>> = levels.iter().map(|logits| logits.clone().reshape([-1, fields as i64])).collect();
        let mut wanted = Wanted::default();
        let rows: Vec<_> =
            (0..levels.len()).map(|level| self.list(level, levels[level].dims(), assignment, &mut wanted)).collect();
        // [match, 5 + nc]
        let matched = Tensor::cat(flat.iter().zip(&rows).map(|(logits, rows)| pick(logits, rows)).collect(), 0);
        let shares = table(wanted.shares, 1, &device);

        let doubled = sigmoid(matched.clone().narrow(1, 0, 4)) * 2.0;
        let size = doubled.clone().narrow(1, 2, 2).square() * table(wanted.anchors, 2, &device);
        let overlap = ciou(doubled.narrow(1, 0, 2) - 0.5, size, table(wanted.boxes, 4, &device), Heights::Floored);
        // [match, 1]
        let box_rows = 1.0_f32 - overlap.clone();
        let box_loss = (box_rows.clone() * shares.clone()).sum();
        let class_rows = if self.classes > 1 {
            let targets = table(wanted.classes, self.classes, &device);
            self.entropy(matched.narrow(1, 5, self.classes), targets, self.cls_pw).mean_dim(1)
        } else {
            box_rows.zeros_like()
        };
        let class_loss = (class_rows.clone() * shares).sum();

        // A device read: scattering on the host lets the last match win, which no device promises.
        let (overlaps, mut object_loss, mut means, mut first) = (read(overlap)?, box_loss.zeros_like(), Vec::new(), 0);
        for (level, logits) in flat.into_iter().enumerate() {
            let ([images, height, width, _], count) = (levels[level].dims(), assignment.levels[level].len());
            let per_image = height * width * self.anchors[level].len();
            let mut targets = vec![0.0; images * per_image];
            rows[level][..count]
                .iter()
                .zip(&overlaps[first..])
                .for_each(|(&row, it)| targets[row as usize] = it.max(0.0));
            let logits = logits.narrow(1, 4, 1).reshape([images, per_image]);
            let entropy = self.entropy(logits, table(targets, per_image, &device), self.obj_pw);
            // Per image first: Flex adds up a very long tensor in an order that depends on its threads.
            object_loss =
                object_loss + entropy.clone().mean_dim(1).sum() * (self.balance[level] / assignment.counts[0]);

            let mut mean = |term, gain, values: Tensor<2>, count: usize| {
                means.push(Mean { term, gain, values: values.flatten(0, 1), count: count as f32 });
            };
            let own = |rows: &Tensor<2>| {
                if count > 0 { rows.clone().narrow(0, first, count) } else { table(vec![0.0], 1, &device) }
            };
            mean(0, self.box_gain, own(&box_rows), count);
            mean(1, self.obj_gain * self.balance[level], entropy, images * per_image);
            mean(2, self.cls_gain, own(&class_rows), count);
            first += count + 1;
        }
        let losses =
            Tensor::cat(vec![box_loss * self.box_gain, object_loss * self.obj_gain, class_loss * self.cls_gain], 0);
        Ok(Evaluation { objective: losses.clone().sum() * assignment.counts[0], losses, means })
    }

    /// Adds a level's matches to `wanted`, and returns their rows in its logits. A stand-in that counts for nothing
    /// comes last, so no tensor is empty and all ranks walk the same tape in the same order.
    fn list(&self, level: usize, shape: [usize; 4], assignment: &Assignment, wanted: &mut Wanted) -> Vec<i64> {
        let ([_, height, width, _], anchors) = (shape, &self.anchors[level]);
        let share = assignment.counts[1 + level].recip();
        let real = assignment.levels[level].iter().map(|&found| (found, anchors[found.anchor], share));
        let stand_in = Match { image: 0, anchor: 0, y: 0, x: 0, class: 0, xywh: [1.0; 4] };
        let add = |(found, anchor, share): (Match, [f32; 2], f32)| {
            wanted.anchors.extend(anchor);
            wanted.boxes.extend(found.xywh);
            wanted.classes.extend((0..self.classes).map(|class| self.class_target(class == found.class)));
            wanted.shares.push(share);
            (((found.image * height + found.y) * width + found.x) * anchors.len() + found.anchor) as i64
        };
        real.chain([(stand_in, [1.0; 2], 0.0)]).map(add).collect()
    }

    /// Binary cross-entropy per element, focal if asked for.
    fn entropy(&self, logits: Tensor<2>, yes: Tensor<2>, positive_weight: f32) -> Tensor<2> {
        let (no, opposite) = (1.0_f32 - yes.clone(), -logits.clone());
        let loss =
            log_sigmoid(logits.clone()) * (yes.clone() * -positive_weight) - log_sigmoid(opposite.clone()) * no.clone();
        if self.fl_gamma <= 0.0 {
            return loss;
        }
        // The floor keeps the power's slope finite for a gamma under 1.
        let miss = (sigmoid(opposite) * yes.clone() + sigmoid(logits) * no.clone()).clamp_min(1e-30);
        loss * (yes * FOCAL_ALPHA + no * (1.0 - FOCAL_ALPHA)) * miss.powf_scalar(self.fl_gamma)
    }
}
