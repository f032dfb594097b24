//! SimOTA: of the matches that YOLOv5 proposes, each label keeps the few that already predict it best.

use burn::tensor::Tensor;

use crate::error::Result;
use crate::families::criteria::{shared_area, sigmoid};
use crate::families::yolov5::assign::Match;
use crate::families::yolov5::criterion::Criterion;
use crate::net::batch::Target;
use crate::tensor::{Evaluation, Exchange, Loss, read};

/// A label takes as many candidates as its best so many overlaps add up to.
pub const MOST_PICKS: usize = 10;
pub const OVERLAP_WEIGHT: f32 = 3.0;
/// A score stays this far from 1, and an overlap from 0, so that their logarithms are finite.
pub const SCORE_MARGIN: f32 = 1e-7;
pub const OVERLAP_MARGIN: f32 = 1e-8;

#[derive(Clone)]
pub struct SimOta {
    pub criterion: Criterion,
    pub strides: Vec<usize>,
}

struct Candidate<'a> {
    level: usize,
    place: Match,
    logits: &'a [f32],
    /// Centre and size, in pixels.
    xywh: [f32; 4],
    /// What its class scores would cost if every class were wrong.
    cost_if_wrong: f32,
}

/// The logarithms of a class's score, and of one minus that.
fn log_scores(logits: &[f32], class: usize) -> [f32; 2] {
    let log_sigmoid = |logit: f32| logit.min(0.0) - (-logit.abs()).exp().ln_1p();
    let log = 0.5 * (log_sigmoid(logits[4]) + log_sigmoid(logits[5 + class]));
    [log, (1.0 - log.exp()).max(SCORE_MARGIN).ln()]
}

impl Candidate<'_> {
    fn overlap(&self, label: [f32; 4]) -> f32 {
        let shared = shared_area(self.xywh, label);
        shared / (self.xywh[2] * self.xywh[3] + label[2] * label[3] - shared).max(f32::MIN_POSITIVE)
    }

    fn cost(&self, label: [f32; 4], class: usize) -> f32 {
        let [right, wrong] = log_scores(self.logits, class);
        self.cost_if_wrong + (wrong - right) - OVERLAP_WEIGHT * (self.overlap(label) + OVERLAP_MARGIN).ln()
    }
}

impl SimOta {
    /// Each level's matches. `levels` are its height, its width and its logits.
    pub fn assign(&self, levels: &[([usize; 2], Vec<f32>)], targets: &[Target]) -> Vec<Vec<Match>> {
        let mut matches = vec![Vec::new(); levels.len()];
        let size = [1, 0].map(|axis| (levels[0].0[axis] * self.strides[0]) as f32);
        for labels in targets.chunk_by(|a, b| a.image == b.image) {
            let candidates = self.candidates(levels, labels);
            let boxes: Vec<[f32; 4]> =
                labels.iter().map(|it| std::array::from_fn(|at| it.xywh[at] * size[at % 2])).collect();
            let cost = |label: usize, candidate: &Candidate| candidate.cost(boxes[label], labels[label].class as usize);
            let mut pickers = vec![Vec::new(); candidates.len()];
            for (label, &xywh) in boxes.iter().enumerate() {
                let overlaps = lowest(candidates.iter().map(|it| -it.overlap(xywh)));
                let picks = (overlaps.iter().map(|(it, _)| -it).sum::<f32>() as usize).max(1);
                let cheapest = lowest(candidates.iter().map(|it| cost(label, it)));
                cheapest.into_iter().take(picks).for_each(|(_, index)| pickers[index].push(label));
            }
            for (candidate, pickers) in candidates.iter().zip(pickers) {
                let label = match pickers[..] {
                    [] => continue,
                    [only] => labels[only],
                    _ => labels[lowest((0..labels.len()).map(|label| cost(label, candidate)))[0].1],
                };
                let ([height, width], Match { x, y, .. }) = (levels[candidate.level].0, candidate.place);
                let (grid, corner) = ([width, height], [x, y, 0, 0]);
                let xywh = std::array::from_fn(|at| label.xywh[at] * grid[at % 2] as f32 - corner[at] as f32);
                matches[candidate.level].push(Match { class: label.class as usize, xywh, ..candidate.place });
            }
        }
        matches
    }

    /// For one image's labels, with duplicates.
    fn candidates<'a>(&self, levels: &'a [([usize; 2], Vec<f32>)], labels: &[Target]) -> Vec<Candidate<'a>> {
        let (classes, mut all) = (self.criterion.classes, Vec::new());
        for (level, &([height, width], ref values)) in levels.iter().enumerate() {
            let anchors = &self.criterion.anchors[level];
            for place @ Match { image, anchor, y, x, .. } in self.criterion.assign(level, [height, width], labels) {
                let row = ((image * height + y) * width + x) * anchors.len() + anchor;
                let logits = &values[row * (5 + classes)..][..5 + classes];
                let [dx, dy, w, h] = std::array::from_fn(|at| 2.0 * sigmoid(logits[at]));
                let cells =
                    [dx - 0.5 + x as f32, dy - 0.5 + y as f32, w * w * anchors[anchor][0], h * h * anchors[anchor][1]];
                let cost_if_wrong = -(0..classes).map(|class| log_scores(logits, class)[1]).sum::<f32>();
                all.push(Candidate {
                    level,
                    place,
                    logits,
                    xywh: cells.map(|it| it * self.strides[level] as f32),
                    cost_if_wrong,
                });
            }
        }
        all
    }
}

/// The [`MOST_PICKS`] lowest values with their places, in order. Of equals, the earlier comes first.
fn lowest(values: impl Iterator<Item = f32>) -> Vec<(f32, usize)> {
    let mut kept = Vec::<(f32, usize)>::with_capacity(MOST_PICKS + 1);
    for (index, value) in values.enumerate() {
        if kept.get(MOST_PICKS - 1).is_none_or(|&(last, _)| value < last) {
            kept.insert(kept.partition_point(|&(other, _)| other <= value), (value, index));
            kept.truncate(MOST_PICKS);
        }
    }
    kept
}

impl Loss for SimOta {
    fn evaluate(&self, outputs: &[Tensor<4>], targets: &[Target], _: f32, ranks: &Exchange) -> Result<Evaluation> {
        let level = |output: &Tensor<4>| Ok(([output.dims()[1], output.dims()[2]], read(output.clone())?));
        let levels: Vec<_> = outputs.iter().map(level).collect::<Result<_>>()?;
        self.criterion.evaluate_matches(outputs, self.assign(&levels, targets), ranks)
    }
}
