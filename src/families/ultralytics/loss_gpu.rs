//! The box, class and distance loss with their gradients, in our kernels.

use cubecl::prelude::*;

use super::assign_gpu::{Level, Tower, bin_numbers, box_around, distances, point_of, side_logits};
use super::decode::Points;
use super::loss::{LAST_BIN_MARGIN, TaskAligned};
use crate::families::criteria::Heights;
use crate::families::criteria_gpu::{Criterion, complete_iou, cross_entropy, label_box};
use crate::gpu::compile::{Extent, LABELS, Output, Phase, Plan, Step};
use crate::gpu::kernel::reduce::{strided_sum, workgroup_sum};
use crate::gpu::kernel::view::{Four, Quad, THREADS, item, lane_sum, splat, workgroups};
use crate::gpu::loss::{self, Loss};
use crate::gpu::runtime::launch::{Stored, launch};

/// Vectors of class logits that a thread takes.
const RUN: usize = 4;

impl Loss for TaskAligned {
    fn plan(&self, plan: &mut Plan, outputs: &[Output]) {
        let (points, [box_gain, class_gain, distance_gain]) = (self.points, self.gains);
        // Padding weighs nothing.
        let (mut weights, columns) = (self.class_weights.clone(), outputs[1].logits.columns);
        weights.resize(columns, 0.0);
        let weights = plan.constant(weights);
        // Each output's workgroups, which write a partial loss each.
        let workgroups_of = move |extent: Extent, output: usize| {
            let pixels = extent.images.over(points.strides[output / 2]).pixels();
            if output.is_multiple_of(2) {
                pixels.div_ceil(THREADS)
            } else {
                (pixels * columns / 4).div_ceil(RUN * THREADS)
            }
        };
        let parts_before =
            move |extent: Extent, end: usize| (0..end).map(|it| workgroups_of(extent, it)).sum::<usize>();
        for (index, &(first, one_to_one, [at_first, at_last])) in self.heads.iter().enumerate() {
            let outputs = &outputs[first..first + 6];
            let (targets, sums) = Points { one_to_one, ..points }.plan_assignment(plan, outputs);
            let (factors, parts) = (plan.scratch(|_| 4), plan.scratch(move |extent| 4 * parts_before(extent, 6)));
            let shared = sums.clone();
            // SAFETY, for all launches: each thread keeps to its level's pixels and its tower's columns.
            let step = Step::new(Phase::Loss, [sums.place, factors], move |gpu, run| unsafe {
                launch!(gpu, workgroups(1), THREADS, factors_kernel(
                    [run.buffer(sums.place)], [&run.learning().control], [&run.learning().progress], mut [run.buffer(factors)],
                    run.rows(&sums), run.all_images() as f32, at_first, at_last,
                ));
            });
            plan.push(step.after_summing(shared));
            for (level, &[sides, scores]) in outputs.as_chunks().0.iter().enumerate() {
                let (to_sides, to_scores) = (loss::gradient(plan, sides, true), loss::gradient(plan, scores, false));
                let places = [sides.logits, scores.logits, to_sides, to_scores, targets, factors, parts];
                plan.push(Step::new(Phase::Loss, places, move |gpu, run| unsafe {
                    let (extent, own) = (run.extent, points.level(run.extent, level));
                    launch!(gpu, workgroups(workgroups_of(extent, 2 * level)), THREADS, box_loss_kernel<Stored>(
                        [run.buffer(sides.logits)], [run.at(sides.bias).buffer], mut [run.buffer(to_sides)],
                        [run.working(LABELS)], [run.buffer(targets)], [run.buffer(factors)], mut [run.buffer(parts)],
                        &Tower::of(run, sides, 4), &own, box_gain, distance_gain, parts_before(extent, 2 * level),
                        points.bins / 4, const points.bins,
                    ));
                    launch!(gpu, workgroups(workgroups_of(extent, 2 * level + 1)), THREADS, class_loss_kernel<Stored>(
                        [run.buffer(scores.logits)], [run.at(scores.bias).buffer], mut [run.buffer(to_scores)],
                        [run.at(weights).buffer], [run.buffer(targets)], [run.buffer(factors)], mut [run.buffer(parts)],
                        &Tower::of(run, scores, 4), &own, &Criterion { positive_weight: 1.0, gamma: 0.0 },
                        class_gain, parts_before(extent, 2 * level + 1),
                    ));
                }));
            }
            if index + 1 == self.heads.len() {
                loss::total(plan, parts, move |extent| parts_before(extent, 6));
            }
        }
    }
}

/// Writes what a term's sum is multiplied by for the log, and what its slopes are for the gradient.
#[cube]
#[allow(clippy::too_many_arguments)]
fn factors_kernel(
    sums: &[Quad],
    control: &[f32],
    progress: &[f32],
    factors: &mut [f32],
    rows: usize,
    images: f32,
    at_first: f32,
    at_last: f32,
) {
    let total = workgroup_sum(strided_sum(sums, 0, 1, UNIT_POS as usize, THREADS, rows), 1);
    if UNIT_POS == 0 {
        let per_score = 1.0 / max(total.extract(0usize), 1.0);
        factors[0] = per_score;
        factors[1] = per_score * control[0] * images * (at_first + (at_last - at_first) * progress[0]);
    }
}

/// `gradient` must be all zeros.
#[cube]
#[allow(clippy::too_many_arguments)]
fn box_loss_kernel<F: Float>(
    logits: &[Vector<F, Four>],
    biases: &[Quad],
    gradient: &mut [Vector<F, Four>],
    labels: &[u32],
    targets: &[Quad],
    factors: &[f32],
    parts: &mut [Quad],
    tower: &Tower,
    level: &Level,
    box_gain: f32,
    distance_gain: f32,
    first_part: usize,
    side_vectors: usize,
    #[comptime] bins: usize,
) {
    let (pixel, pixels) = (item(), level.batch * level.height * level.width);
    let target = targets[point_of(min(pixel, pixels - 1), level)];
    let mut losses = splat(0.0);
    if pixel < pixels && target.extract(0usize) > 0.0 {
        let label = label_box(labels, usize::cast_from(target.extract(0usize)), level.width, level.height);
        let (sides, logs) = distances(logits, biases, tower, pixel, bins);
        let (overlap, slope) = complete_iou(box_around(pixel, sides, level), label, Heights::Padded);
        let offset = label - box_around(pixel, splat(0.0), level);
        // The label's own distances, the box loss's slope by each distance, and the share of the image that a cell is.
        let mut wanted = splat(0.0);
        let mut by_side = splat(0.0);
        let mut per_cell = splat(0.0);
        #[unroll]
        for side in 0..4usize {
            let (axis, sign) = (comptime!(side % 2), comptime!(if side < 2 { -1.0f32 } else { 1.0f32 }));
            wanted.insert(side, 0.5 * label.extract(comptime!(axis + 2)) + offset.extract(axis) * sign);
            by_side.insert(side, -box_gain * (slope.extract(comptime!(axis + 2)) + 0.5 * slope.extract(axis) * sign));
            per_cell.insert(side, 1.0 / f32::cast_from(if comptime!(axis == 0) { level.width } else { level.height }));
        }
        let (scale, per_side) = (splat(target.extract(1usize) * factors[1]), splat(0.25 * distance_gain));
        let mut errors = (sides - wanted).abs() * per_cell;
        if comptime!(bins == 1) {
            let signs = Quad::cast_from(sides.greater_than(&wanted)) - Quad::cast_from(sides.less_than(&wanted));
            gradient[pixel * tower.pitch] = Vector::cast_from(scale * fma(signs * per_cell, per_side, by_side));
        } else {
            errors = splat(0.0);
            wanted = min(max(wanted, splat(0.0)), splat(comptime!(bins as f32 - 1.0 - LAST_BIN_MARGIN)));
            #[unroll]
            for side in 0..4usize {
                // Unrolled, this would keep every logit in a register from `distances` on, and spill on Intel's GPUs.
                for part in 0..side_vectors {
                    let vector = comptime!(side * bins / 4) + part;
                    let numbers = bin_numbers(0usize) + splat(f32::cast_from(4 * part));
                    let log = side_logits(logits, biases, tower, pixel, vector) - splat(logs.extract(side));
                    let shares = max(splat(1.0) - (numbers - splat(wanted.extract(side))).abs(), splat(0.0));
                    errors -= log * shares;
                    let from_mean = numbers - splat(sides.extract(side));
                    let through_mean = log.exp() * from_mean * splat(by_side.extract(side));
                    gradient[pixel * tower.pitch + vector] =
                        Vector::cast_from(scale * fma(log.exp() - shares, per_side, through_mean));
                }
            }
        }
        losses.insert(0usize, box_gain * (1.0 - overlap));
        losses.insert(2usize, lane_sum(errors * per_side));
        losses *= splat(target.extract(1usize) * factors[0]);
    }
    let total = workgroup_sum(losses, 1);
    if UNIT_POS == 0 && pixel < pixels {
        parts[first_part + CUBE_POS] = total;
    }
}

#[cube]
#[allow(clippy::too_many_arguments)]
fn class_loss_kernel<F: Float>(
    logits: &[Vector<F, Four>],
    biases: &[Quad],
    gradient: &mut [Vector<F, Four>],
    weights: &[Quad],
    targets: &[Quad],
    factors: &[f32],
    parts: &mut [Quad],
    tower: &Tower,
    level: &Level,
    criterion: &Criterion,
    gain: f32,
    first_part: usize,
) {
    let count = level.batch * level.height * level.width * tower.pitch;
    let first = CUBE_POS * comptime!(RUN * THREADS);
    let mut sum = splat(0.0);
    for index in range_stepped(first + UNIT_POS as usize, min(first + comptime!(RUN * THREADS), count), THREADS) {
        let (pixel, column) = (index / tower.pitch, index % tower.pitch);
        let (values, target) = (side_logits(logits, biases, tower, pixel, column), targets[point_of(pixel, level)]);
        let mut losses = splat(0.0);
        let mut slopes = splat(0.0);
        #[unroll]
        for lane in 0..4usize {
            let wanted =
                select(f32::cast_from(4 * column + lane) == target.extract(2usize), target.extract(1usize), 0.0);
            let (loss, slope) = cross_entropy(values.extract(lane), wanted, criterion);
            losses.insert(lane, loss);
            slopes.insert(lane, slope);
        }
        sum = fma(losses, weights[column], sum);
        gradient[index] = Vector::cast_from(slopes * weights[column] * splat(gain * factors[1]));
    }
    let mut losses = splat(0.0);
    losses.insert(1usize, lane_sum(sum) * gain * factors[0]);
    let total = workgroup_sum(losses, 1);
    if UNIT_POS == 0 && first < count {
        parts[first_part + CUBE_POS] = total;
    }
}
