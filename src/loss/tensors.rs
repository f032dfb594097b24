//! The loss on Burn tensors, on any device, for autodiff.

use std::f32::consts::PI;

use burn::tensor::activation::{log_sigmoid, sigmoid};
use burn::tensor::{Device, Int, Tensor, TensorData};

use super::assign::Match;
use super::{Criterion, EPSILON, FOCAL_ALPHA};
use crate::net::batch::Target;

/// A batch's matches, and the counts that its means divide by.
pub struct Assignment {
    levels: Vec<Vec<Match>>,
    /// The images, then each level's matches. Summed over ranks, they make the ranks' losses add up to one batch's.
    pub counts: Vec<f32>,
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

impl Criterion {
    /// `levels` are the logits, each `[batch, y, x, anchor * (5 + nc)]`.
    pub fn assign_batch(&self, levels: &[Tensor<4>], targets: &[Target]) -> Assignment {
        let images = levels[0].dims()[0];
        let assign = |(level, logits): (usize, &Tensor<4>)| {
            let [_, height, width, _] = logits.dims();
            self.assign(level, [height, width], targets)
        };
        let levels: Vec<_> = levels.iter().enumerate().map(assign).collect();
        let counts = [images].into_iter().chain(levels.iter().map(Vec::len)).map(|count| count as f32).collect();
        Assignment { levels, counts }
    }

    /// The box, objectness and class loss with their gains, `[3]`.
    pub fn tensor_losses(&self, levels: &[Tensor<4>], assignment: &Assignment) -> Tensor<1> {
        let (device, fields) = (levels[0].device(), 5 + self.classes);
        let flat: Vec<Tensor<2>> = levels.iter().map(|logits| logits.clone().reshape([-1, fields as i64])).collect();
        let mut wanted = Wanted::default();
        let rows: Vec<_> =
            (0..levels.len()).map(|level| self.list(level, levels[level].dims(), assignment, &mut wanted)).collect();
        let pick = |(logits, rows): (&Tensor<2>, &Vec<i64>)| {
            logits.clone().select(0, Tensor::<1, Int>::from_data(&rows[..], &device))
        };
        // [match, 5 + nc]
        let matched = Tensor::cat(flat.iter().zip(&rows).map(pick).collect(), 0);
        let shares = table(wanted.shares, 1, &device);

        let doubled = sigmoid(matched.clone().narrow(1, 0, 4)) * 2.0;
        let size = doubled.clone().narrow(1, 2, 2).square() * table(wanted.anchors, 2, &device);
        let overlap = ciou(doubled.narrow(1, 0, 2) - 0.5, size, table(wanted.boxes, 4, &device));
        let box_loss = ((1.0_f32 - overlap.clone()) * shares.clone()).sum();

        let class_loss = if self.classes > 1 {
            let targets = table(wanted.classes, self.classes, &device);
            (self.tensor_entropy(matched.narrow(1, 5, self.classes), targets, self.settings.cls_pw).mean_dim(1)
                * shares)
                .sum()
        } else {
            box_loss.zeros_like()
        };

        // A device read: scattering on the host lets the last match win, which no device promises.
        let overlap = overlap.into_data();
        let mut overlaps = overlap.iter::<f32>();
        let mut object_loss = box_loss.zeros_like();
        for (level, logits) in flat.into_iter().enumerate() {
            let [images, height, width, _] = levels[level].dims();
            let per_image = height * width * self.anchors[level].len();
            let mut targets = vec![0.0; images * per_image];
            for (&row, overlap) in rows[level][..assignment.levels[level].len()].iter().zip(&mut overlaps) {
                targets[row as usize] = overlap.max(0.0);
            }
            let _stand_in = overlaps.next();
            let logits = logits.narrow(1, 4, 1).reshape([images, per_image]);
            let entropy = self.tensor_entropy(logits, table(targets, per_image, &device), self.settings.obj_pw);
            // Per image first: Flex adds up a very long tensor in an order that depends on its threads.
            object_loss =
                object_loss + entropy.mean_dim(1).sum() * (self.settings.balance[level] / assignment.counts[0]);
        }

        let gains = &self.settings;
        Tensor::cat(vec![box_loss * gains.box_gain, object_loss * gains.obj_gain, class_loss * gains.cls_gain], 0)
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
    fn tensor_entropy(&self, logits: Tensor<2>, yes: Tensor<2>, positive_weight: f32) -> Tensor<2> {
        let (no, opposite) = (1.0_f32 - yes.clone(), -logits.clone());
        let loss =
            log_sigmoid(logits.clone()) * (yes.clone() * -positive_weight) - log_sigmoid(opposite.clone()) * no.clone();
        if self.settings.fl_gamma <= 0.0 {
            return loss;
        }
        // The floor keeps the power's slope finite for a gamma under 1.
        let miss = (sigmoid(opposite) * yes.clone() + sigmoid(logits) * no.clone()).clamp_min(1e-30);
        loss * (yes * FOCAL_ALPHA + no * (1.0 - FOCAL_ALPHA)) * miss.powf_scalar(self.settings.fl_gamma)
    }
}

fn table(values: Vec<f32>, columns: usize, device: &Device) -> Tensor<2> {
    let shape = [values.len() / columns, columns];
    Tensor::from_data(TensorData::new(values, shape), device)
}

/// Complete IoU, `[match, 1]`, of centres and sizes `[match, 2]` with boxes `[match, 4]`.
fn ciou(centre: Tensor<2>, size: Tensor<2>, boxes: Tensor<2>) -> Tensor<2> {
    let (true_centre, true_size) = (boxes.clone().narrow(1, 0, 2), boxes.narrow(1, 2, 2));
    let corners = |centre: &Tensor<2>, size: &Tensor<2>| [-0.5, 0.5].map(|side| centre.clone() + size.clone() * side);
    let ([low, high], [true_low, true_high]) = (corners(&centre, &size), corners(&true_centre, &true_size));
    let area = |sides: &Tensor<2>| sides.clone().narrow(1, 0, 1) * sides.clone().narrow(1, 1, 1);
    // A saturated prediction has no size at all. The floor keeps the ratio and its slope finite.
    let angle =
        |sides: &Tensor<2>| (sides.clone().narrow(1, 0, 1) / sides.clone().narrow(1, 1, 1).clamp_min(1e-15)).atan();

    let shared = high.clone().min_pair(true_high.clone()) - low.clone().max_pair(true_low.clone());
    let shared = area(&shared.clamp_min(0.0));
    let iou = shared.clone() / (area(&size) + area(&true_size) - shared + EPSILON);
    let diagonal = (high.max_pair(true_high) - low.min_pair(true_low)).square().sum_dim(1) + EPSILON;
    let distance = (centre - true_centre).square().sum_dim(1);
    let aspect = (angle(&true_size) - angle(&size)).square() * (4.0 / (PI * PI));
    let alpha = (aspect.clone() / (aspect.clone() - iou.clone() + (1.0 + EPSILON))).detach();
    iou - distance / diagonal - aspect * alpha
}
