//! The box, class and distance loss in Burn tensors, on any device.

use burn::tensor::Tensor;
use burn::tensor::activation::{log_sigmoid, log_softmax};

use super::assign::{Level, Positive};
use super::decode::Points;
use crate::error::Result;
use crate::families::LossOptions;
use crate::families::criteria::{Heights, ciou, pick, table};
use crate::net::batch::Target;
use crate::tensor::{Evaluation, Exchange, Loss, Mean, read};

/// A distance stays this far below the last bin, so that the bin after its own exists.
pub const LAST_BIN_MARGIN: f32 = 0.01;

#[derive(Clone)]
pub struct TaskAligned {
    pub points: Points,
    /// Of the box, class and distance terms.
    pub gains: [f32; 3],
    pub class_weights: Vec<f32>,
    /// Each set of towers that counts: its first output, whether it is one-to-one, and its weight in the first epoch
    /// and in the last. Logs show the last of them alone.
    pub heads: Vec<(usize, bool, [f32; 2])>,
}

impl TaskAligned {
    pub fn new(options: &LossOptions, points: Points, has_both: bool) -> Self {
        let gains = [("box", 7.5), ("cls", 0.5), ("dfl", 1.5)].map(|(name, usual)| options.get(name, usual));
        let heads = match (has_both, options.validating) {
            (false, _) => vec![(0, points.one_to_one, [1.0; 2])],
            (true, false) => vec![(0, false, [0.8, 0.1]), (6, true, [0.2, 0.9])],
            (true, true) => vec![(6, true, [1.0; 2])],
        };
        let class_weights = class_weights(&options.class_counts, options.get("cls_pw", 0.0), points.classes);
        Self { points, gains: [0, 1, 2].map(|term| gains[term] * options.factors[term]), class_weights, heads }
    }

    /// The positives of one set of towers, whose six outputs these are.
    pub fn positives(&self, outputs: &[Tensor<4>], targets: &[Target], one_to_one: bool) -> Result<Vec<Positive>> {
        let level = |pair: &[Tensor<4>]| {
            let [_, height, width, _] = pair[0].dims();
            Ok(Level { height, width, sides: read(pair[0].clone())?, scores: read(pair[1].clone())? })
        };
        let levels: Vec<_> = outputs.chunks(2).map(level).collect::<Result<_>>()?;
        Ok(Points { one_to_one, ..self.points }.assign(&levels, targets))
    }

    /// Each term's sum over one level, before its gain and the division.
    fn sums(
        &self,
        level: usize,
        [sides, scores]: [&Tensor<4>; 2],
        positives: &[Positive],
        targets: &[Target],
    ) -> [Tensor<1>; 3] {
        let (Points { bins, classes, .. }, [images, height, width, _], device) =
            (self.points, sides.dims(), sides.device());
        let (mut rows, mut weights, mut boxes, mut wanted) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        // A stand-in that counts for nothing comes last, so no tensor is empty and all ranks walk the same tape.
        let stand_in = (Target { image: 0, class: 0, xywh: [0.5; 4] }, [0; 2], 0.0);
        let own = positives.iter().filter(|it| it.level == level).map(|it| (targets[it.label], it.cell, it.score));
        for (target, [x, y], score) in own.chain([stand_in]) {
            let (grid, point) = ([width as f32, height as f32], [x as f32 + 0.5, y as f32 + 0.5, 0.0, 0.0]);
            rows.push(((target.image as usize * height + y) * width + x) as i64);
            weights.push(score);
            boxes.push(std::array::from_fn::<f32, 4, _>(|at| target.xywh[at] * grid[at % 2] - point[at]));
            wanted.extend((0..classes).map(|class| if class == target.class as usize { score } else { 0.0 }));
        }
        let count = rows.len();
        let (weights, class_weights) =
            (table(weights, 1, &device), table(self.class_weights.clone(), classes, &device));

        let scores: Tensor<2> = scores.clone().reshape([-1, classes as i64]);
        let as_negatives = (log_sigmoid(-scores.clone()) * class_weights.clone()).reshape([images as i64, -1]);
        let correction = pick(&scores, &rows) * table(wanted, classes, &device) * class_weights;
        // Row by row first: Flex adds up a very long tensor in an order that depends on its threads.
        let class_sum = -(as_negatives.sum_dim(1).sum() + correction.sum_dim(1).sum());

        let logits = pick(&sides.clone().reshape([-1, 4 * bins as i64]), &rows);
        let edges = |&[x, y, w, h]: &[f32; 4]| [w / 2.0 - x, h / 2.0 - y, w / 2.0 + x, h / 2.0 + y];
        let true_distances: Vec<f32> = boxes.iter().flat_map(edges).collect();
        let (distances, errors) = if bins == 1 {
            let per_side = table([width, height].repeat(2).into_iter().map(|it| 1.0 / it as f32).collect(), 4, &device);
            (logits.clone(), (logits - table(true_distances, 4, &device)).abs() * per_side)
        } else {
            // [positive * side, bin]
            let logs = log_softmax(logits.reshape([4 * count, bins]), 1);
            let nearness = |distance: f32| {
                let distance = distance.clamp(0.0, bins as f32 - 1.0 - LAST_BIN_MARGIN);
                (0..bins).map(move |bin| (1.0 - (bin as f32 - distance).abs()).max(0.0))
            };
            let shares = table(true_distances.into_iter().flat_map(nearness).collect(), bins, &device);
            let indices = table((0..bins).map(|bin| bin as f32).collect(), bins, &device);
            (
                (logs.clone().exp() * indices).sum_dim(1).reshape([count, 4]),
                -(logs * shares).sum_dim(1).reshape([count, 4]),
            )
        };
        let (before, after) = (distances.clone().narrow(1, 0, 2), distances.narrow(1, 2, 2));
        let (centre, size) = ((after.clone() - before.clone()) * 0.5, before + after);
        let overlap = ciou(centre, size, table(boxes.concat(), 4, &device), Heights::Padded);
        [((1.0_f32 - overlap) * weights.clone()).sum(), class_sum, (errors.mean_dim(1) * weights).sum()]
    }
}

/// Each class's count to the power of minus `power`, scaled to a mean of 1. A class without labels gets that mean.
fn class_weights(counts: &[usize], power: f32, classes: usize) -> Vec<f32> {
    let raw = |class: usize| counts.get(class).filter(|&&count| count > 0).map(|&count| (count as f32).powf(-power));
    let known: Vec<f32> = (0..classes).filter_map(raw).collect();
    let mean = known.iter().sum::<f32>() / known.len() as f32;
    (0..classes).map(|class| raw(class).map_or(1.0, |weight| weight / mean)).collect()
}

impl Loss for TaskAligned {
    fn evaluate(
        &self,
        outputs: &[Tensor<4>],
        targets: &[Target],
        progress: f32,
        ranks: &Exchange,
    ) -> Result<Evaluation> {
        let mut last: Option<Evaluation> = None;
        for &(first, one_to_one, [at_first, at_last]) in &self.heads {
            let outputs = &outputs[first..first + 6];
            let positives = self.positives(outputs, targets, one_to_one)?;
            let mut counts =
                [outputs[0].dims()[0] as f32, positives.iter().map(|it| f64::from(it.score)).sum::<f64>() as f32];
            ranks.sum(&mut counts);
            let [images, count] = counts;
            let levels =
                [0, 1, 2].map(|it| self.sums(it, [&outputs[2 * it], &outputs[2 * it + 1]], &positives, targets));
            let mean = |term: usize| {
                let values = Tensor::cat(levels.iter().map(|sums| sums[term].clone()).collect(), 0);
                Mean { term, gain: self.gains[term], values, count }
            };
            let means = Vec::from([0, 1, 2].map(mean));
            let losses =
                Tensor::cat(means.iter().map(|it| it.values.clone().sum() * (it.gain / count.max(1.0))).collect(), 0);
            let own = losses.clone().sum() * (images * (at_first + (at_last - at_first) * progress));
            last =
                Some(Evaluation { objective: last.into_iter().fold(own, |own, it| own + it.objective), losses, means });
        }
        Ok(last.expect("a model has a head"))
    }
}

#[test]
fn rare_classes_weigh_more_and_the_mean_weight_stays_one() {
    assert_eq!(
        class_weights(&[4, 0, 36], 0.5, 3).iter().map(|it| (it * 1e4).round()).collect::<Vec<_>>(),
        [15e3, 1e4, 5e3]
    );
    assert_eq!([class_weights(&[4, 0, 36], 0.0, 3), class_weights(&[], 1.0, 3)], [[1.0; 3]; 2]);
}
