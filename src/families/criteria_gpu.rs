//! The formulas that several losses' kernels share, for one prediction, each with its derivative.

use cubecl::prelude::*;

use super::criteria::{EPSILON, Heights};
use crate::gpu::kernel::view::{Quad, splat};
use crate::gpu::runtime::launch::numbers;

/// `4 / pi^2`.
const ASPECT: f32 = 4.0 / (std::f32::consts::PI * std::f32::consts::PI);

numbers! {
    pub struct Criterion {
        pub positive_weight: f32,
        /// The focal exponent, or 0.
        pub gamma: f32,
    }
}

#[cube]
pub fn sigmoid(logit: f32) -> f32 {
    1.0 / (1.0 + min(-logit, 80.0).exp())
}

/// Binary cross-entropy, and its slope by the logit.
#[cube]
pub fn cross_entropy(logit: f32, target: f32, criterion: &Criterion) -> (f32, f32) {
    let yes = sigmoid(logit);
    let no = sigmoid(-logit);
    // ln(1 + e), by its series where a GPU's logarithm would lose e's digits.
    let e = (-logit.abs()).exp();
    let tail = select(e < 0.03, e * (1.0 - e * (0.5 - e * (comptime!(1.0f32 / 3.0) - e * 0.25))), (1.0 + e).ln());
    let positive = criterion.positive_weight * target;
    // Written with `abs`, not `max`, so that a NaN reaches the loss.
    let above = 0.5 * (logit.abs() + logit);
    let below = 0.5 * (logit.abs() - logit);
    let mut loss = positive * (below + tail) + (1.0 - target) * (above + tail);
    let mut slope = (1.0 - target) * yes - positive * no;
    if criterion.gamma > 0.0 {
        let miss = max(target * no + (1.0 - target) * yes, 1e-30);
        let focus = (0.75 - 0.5 * target) * (criterion.gamma * miss.ln()).exp();
        slope = focus * (slope + loss * criterion.gamma * (1.0 - 2.0 * target) * yes * no / miss);
        loss *= focus;
    }
    (loss, slope)
}

/// Two boxes along one axis: the length that they share and the length that holds both, each with its slope by the
/// first box's centre and size.
#[derive(CubeType)]
struct Axis {
    shared: f32,
    shared_by_centre: f32,
    shared_by_size: f32,
    hull: f32,
    hull_by_centre: f32,
    hull_by_size: f32,
}

#[cube]
fn axis(first: Quad, second: Quad, #[comptime] index: usize) -> Axis {
    let low = first.extract(index) - 0.5 * first.extract(comptime!(index + 2));
    let high = first.extract(index) + 0.5 * first.extract(comptime!(index + 2));
    let other_low = second.extract(index) - 0.5 * second.extract(comptime!(index + 2));
    let other_high = second.extract(index) + 0.5 * second.extract(comptime!(index + 2));
    let high_inside = f32::cast_from(high < other_high);
    let low_inside = f32::cast_from(low > other_low);
    let shared = min(high, other_high) - max(low, other_low);
    let touching = f32::cast_from(shared >= 0.0);
    Axis {
        shared: max(shared, 0.0),
        shared_by_centre: touching * (high_inside - low_inside),
        shared_by_size: touching * 0.5 * (high_inside + low_inside),
        hull: max(high, other_high) - min(low, other_low),
        hull_by_centre: low_inside - high_inside,
        hull_by_size: 1.0 - 0.5 * (high_inside + low_inside),
    }
}

/// The area that two boxes share. Both are given as centre and size.
#[cube]
pub fn shared_area(first: Quad, second: Quad) -> f32 {
    axis(first, second, 0usize).shared * axis(first, second, 1usize).shared
}

/// The label at `start` on a grid of this size: centre and size. The `max` keeps a compiler from fusing this product
/// into a later subtraction, which would move labels that lie exactly on a cell's edge.
#[cube]
pub fn label_box(labels: &[u32], start: usize, width: usize, height: usize) -> Quad {
    let mut label = splat(0.0);
    #[unroll]
    for i in 0..4usize {
        let side = if comptime!(i % 2 == 0) { width } else { height };
        label.insert(i, f32::reinterpret(labels[start + 1 + i]) * f32::cast_from(side));
    }
    max(label, splat(0.0))
}

/// The CIoU of two boxes given as centre and size, and its slope by the first box.
#[cube]
pub fn complete_iou(predicted: Quad, target: Quad, #[comptime] heights: Heights) -> (f32, Quad) {
    let across = axis(predicted, target, 0usize);
    let down = axis(predicted, target, 1usize);
    let width = predicted.extract(2usize);
    let mut height = predicted.extract(3usize);
    let mut target_height = target.extract(3usize);
    if comptime!(heights == Heights::Padded) {
        height += EPSILON;
        target_height += EPSILON;
    }
    let shared = across.shared * down.shared;
    let union = width * height + target.extract(2usize) * target_height - shared + EPSILON;
    let iou = shared / union;
    let apart_x = predicted.extract(0usize) - target.extract(0usize);
    let apart_y = predicted.extract(1usize) - target.extract(1usize);
    let diagonal = across.hull * across.hull + down.hull * down.hull + EPSILON;
    let distance = (apart_x * apart_x + apart_y * apart_y) / diagonal;
    let turn =
        (target.extract(2usize) / target_height).atan() - (width / select(height.abs() < 1e-30, 1e-30, height)).atan();
    let aspect = ASPECT * turn * turn;
    let alpha = aspect / (aspect - iou + (1.0 + EPSILON));

    let by_shared = (1.0 + iou) / union;
    let by_area = -iou / union;
    let by_hull = 2.0 * distance / diagonal;
    let by_turn = 2.0 * alpha * ASPECT * turn / max(width * width + height * height, 1e-30);
    let x = by_shared * down.shared * across.shared_by_centre + by_hull * across.hull * across.hull_by_centre;
    let y = by_shared * across.shared * down.shared_by_centre + by_hull * down.hull * down.hull_by_centre;
    let w = by_shared * down.shared * across.shared_by_size + by_hull * across.hull * across.hull_by_size;
    let h = by_shared * across.shared * down.shared_by_size + by_hull * down.hull * down.hull_by_size;
    let mut slope = splat(0.0);
    slope.insert(0usize, x - 2.0 * apart_x / diagonal);
    slope.insert(1usize, y - 2.0 * apart_y / diagonal);
    slope.insert(2usize, w + (by_area + by_turn) * height);
    slope.insert(3usize, h + (by_area - by_turn) * width);
    (iou - distance - alpha * aspect, slope)
}
