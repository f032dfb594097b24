//! Task-aligned assignment: each label takes the points inside it that already score and place it best.

use std::collections::BTreeMap;
use std::f32::consts::PI;

use super::decode::Points;
use crate::families::criteria::{EPSILON, shared_area, sigmoid};
use crate::net::batch::Target;

/// A smaller label counts as this many pixels wide and high when its points are found.
pub const SMALLEST_SIDE: f32 = 16.0;
/// How far inside a label a point must lie, and what keeps the target scores' division finite.
pub const MARGIN: f32 = 1e-9;

/// A point that must find a label.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Positive {
    pub level: usize,
    /// Its x and y.
    pub cell: [usize; 2],
    /// An index into the batch's targets.
    pub label: usize,
    /// The target of its label's class score.
    pub score: f32,
}

/// One level's logits for a batch.
pub struct Level {
    pub height: usize,
    pub width: usize,
    pub sides: Vec<f32>,
    pub scores: Vec<f32>,
}

/// Complete IoU of two boxes given as centre and size.
fn ciou(a: [f32; 4], b: [f32; 4]) -> f32 {
    let (mut diagonal, mut distance) = (EPSILON, 0.0);
    for axis in 0..2 {
        let [low, high] = [-0.5, 0.5].map(|side| [a, b].map(|xywh| xywh[axis] + side * xywh[axis + 2]));
        diagonal += (high[0].max(high[1]) - low[0].min(low[1])).powi(2);
        distance += (a[axis] - b[axis]).powi(2);
    }
    let (shared, [a_height, b_height]) = (shared_area(a, b), [a[3] + EPSILON, b[3] + EPSILON]);
    let iou = shared / (a[2] * a_height + b[2] * b_height - shared + EPSILON);
    let aspect = 4.0 / (PI * PI) * ((b[2] / b_height).atan() - (a[2] / a_height).atan()).powi(2);
    iou - distance / diagonal - aspect * aspect / (aspect - iou + (1.0 + EPSILON))
}

/// A point's level, y and x, which sort as points are numbered.
type Point = [usize; 3];

impl Points {
    /// How many points each label claims.
    pub fn claims(&self) -> usize {
        if self.one_to_one { 7 } else { 10 }
    }

    /// Sorted by image and point.
    pub fn assign(&self, levels: &[Level], targets: &[Target]) -> Vec<Positive> {
        let size = [levels[0].width, levels[0].height].map(|cells| (cells * self.strides[0]) as f32);
        let boxes: Vec<[f32; 4]> =
            targets.iter().map(|it| std::array::from_fn(|at| it.xywh[at] * size[at % 2])).collect();
        let is_inside = |label: usize, stride: usize, axis: usize, cell: usize| {
            let (centre, half) = (boxes[label][axis], 0.5 * boxes[label][axis + 2].max(SMALLEST_SIDE));
            let point = (cell as f32 + 0.5) * stride as f32;
            (point - (centre - half)).min(centre + half - point) > MARGIN
        };
        // A point's alignment with a label, and the overlap that went into it.
        let judge = |label: usize, [level, y, x]: Point| {
            let (own, Target { image, class, .. }) = (&levels[level], targets[label]);
            if !(is_inside(label, self.strides[level], 0, x) && is_inside(label, self.strides[level], 1, y)) {
                return [0.0; 2];
            }
            let row = (image as usize * own.height + y) * own.width + x;
            let overlap = ciou(boxes[label], self.predicted(level, [x, y], &own.sides[row * 4 * self.bins..])).max(0.0);
            [sigmoid(own.scores[row * self.classes + class as usize]).sqrt() * overlap.powi(6), overlap]
        };
        let (mut positives, mut first) = (Vec::new(), 0);
        for image in targets.chunk_by(|a, b| a.image == b.image) {
            let (labels, mut claimants) = (first..first + image.len(), BTreeMap::<Point, Vec<usize>>::new());
            for label in labels.clone() {
                let mut aligned = Vec::new();
                for (level, (own, stride)) in levels.iter().zip(self.strides).enumerate() {
                    let inside =
                        |axis, cells| Vec::from_iter((0..cells).filter(|&cell| is_inside(label, stride, axis, cell)));
                    let (columns, rows) = (inside(0, own.width), inside(1, own.height));
                    let points = rows.iter().flat_map(|&y| columns.iter().map(move |&x| [level, y, x]));
                    aligned.extend(points.map(|point| (judge(label, point)[0], point)).filter(|&(it, _)| it > 0.0));
                }
                aligned.sort_by(|a, b| b.0.total_cmp(&a.0));
                aligned
                    .iter()
                    .take(self.claims())
                    .for_each(|&(_, point)| claimants.entry(point).or_default().push(label));
            }
            let award = |(point, claimants): (Point, Vec<usize>)| {
                let by_overlap = |a: &usize, b: &usize| judge(*b, point)[1].total_cmp(&judge(*a, point)[1]);
                let label =
                    if claimants.len() > 1 { labels.clone().min_by(by_overlap) } else { None }.unwrap_or(claimants[0]);
                (point, label, judge(label, point))
            };
            positives.extend(self.score(claimants.into_iter().map(award).collect()));
            first = labels.end;
        }
        positives
    }

    /// Takes each point with its label, alignment and overlap. A label's best point gets its best overlap as the score.
    fn score(&self, mut owned: Vec<(Point, usize, [f32; 2])>) -> Vec<Positive> {
        if self.one_to_one {
            let mut best = BTreeMap::<usize, (Point, f32)>::new();
            for &(point, label, [alignment, _]) in &owned {
                let kept = best.entry(label).or_insert((point, alignment));
                *kept = if alignment > kept.1 { (point, alignment) } else { *kept };
            }
            owned.retain(|(point, label, _)| best[label].0 == *point);
        }
        let mut most = BTreeMap::<usize, [f32; 2]>::new();
        for &(_, label, own) in &owned {
            let most = most.entry(label).or_default();
            *most = [0, 1].map(|at| most[at].max(own[at]));
        }
        let positive = |([level, y, x], label, [alignment, _]): (Point, usize, [f32; 2])| Positive {
            level,
            cell: [x, y],
            label,
            score: alignment * most[&label][1] / (most[&label][0] + MARGIN),
        };
        owned.into_iter().map(positive).collect()
    }
}
