//! Task-aligned assignment in our kernels. Memory grows with the points plus the labels, never with their product.
//!
//! Points are numbered across the levels. The points inside a label are shared among [`LANES`] threads.

use cubecl::prelude::*;

use super::assign::{MARGIN, SMALLEST_SIDE};
use super::decode::Points;
use crate::families::criteria::Heights;
use crate::families::criteria_gpu::{complete_iou, label_box, sigmoid};
use crate::families::ranking_gpu::{empty, holds, merge, offer, store};
use crate::gpu::compile::{Execution, Extent, LABELS, Output, Partial, Phase, Place, Plan, Step};
use crate::gpu::kernel::reduce::workgroup_sum;
use crate::gpu::kernel::view::{Four, Quad, THREADS, item, lane_sum, splat, workgroups};
use crate::gpu::loss::{LABEL, image_of};
use crate::gpu::runtime::launch::{Stored, launch, numbers};

const LANES: usize = 32;

numbers! {
    /// One level's points among all.
    pub struct Level {
        pub batch: usize,
        pub height: usize,
        pub width: usize,
        pub stride: usize,
        /// The number of its first point, and the points of all levels, in one image.
        pub first: usize,
        pub points: usize,
    }
}

numbers! {
    /// Where one tower's logits and their bias lie.
    pub struct Tower {
        pub pitch: usize,
        pub bias: usize,
    }
}

impl Tower {
    /// Counted in vectors of so many `lanes`.
    pub fn of(run: &Execution, output: Output, lanes: usize) -> Self {
        Self { pitch: run.view(output.logits).pitch / lanes, bias: run.at(output.bias).offset / lanes }
    }
}

impl Points {
    pub fn level(&self, extent: Extent, index: usize) -> Level {
        let cells = self.strides.map(|stride| extent.images.height / stride * (extent.images.width / stride));
        let (stride, grid) = (self.strides[index], extent.images.over(self.strides[index]));
        let (first, points) = (cells[..index].iter().sum(), cells.iter().sum());
        Level { batch: grid.batch, height: grid.height, width: grid.width, stride, first, points }
    }

    /// Returns a vector for each point of each image: where its label starts or 0, its target score and its class.
    /// Also returns the partial sums of those scores.
    pub fn plan_assignment(self, plan: &mut Plan, outputs: &[Output]) -> (Place, Partial) {
        let (claims, classes) = (self.claims(), self.classes);
        let all_points = move |extent: Extent| extent.images.batch * self.level(extent, 0).points;
        let [boxes, owners] = [(); 2].map(|()| plan.scratch(move |extent| 4 * all_points(extent)));
        let [rankings, picks, bests, factors] =
            [LANES * 2 * claims, claims, LANES * 4, 4].map(|words| plan.scratch(move |extent| words * extent.labels));
        let sums = plan.partial(4, |extent| extent.labels.div_ceil(THREADS));
        let threads = |count: usize| workgroups(count.div_ceil(THREADS));
        let mut push = |places: &[Place], launch: Box<dyn Fn(&_, &Execution) + Send + Sync>| {
            plan.push(Step::new(Phase::Loss, places.iter().copied(), launch));
        };
        // SAFETY, for all launches: each thread has one point of its level, or one label that the batch has.
        for (index, &[sides, scores]) in outputs.as_chunks().0.iter().enumerate() {
            push(
                &[sides.logits, scores.logits, boxes, rankings],
                Box::new(move |gpu, run| unsafe {
                    let level = self.level(run.extent, index);
                    launch!(gpu, threads(run.grid(sides.logits).pixels()), THREADS, decode_kernel<Stored>(
                        [run.buffer(sides.logits)], [run.at(sides.bias).buffer], mut [run.buffer(boxes)],
                        &Tower::of(run, sides, 4), &level,
                        const self.bins,
                    ));
                    launch!(gpu, threads(LANES * run.extent.labels), THREADS, rank_points_kernel<Stored>(
                        [run.buffer(scores.logits)], [run.at(scores.bias).buffer], [run.working(LABELS)], [run.buffer(boxes)],
                        mut [run.buffer(rankings)],
                        &Tower::of(run, scores, 1), &level, classes,
                        const claims,
                    ));
                }),
            );
        }
        push(
            &[rankings, picks],
            Box::new(move |gpu, run| unsafe {
                launch!(gpu, threads(run.extent.labels), THREADS, claim_kernel(
                    [run.working(LABELS)], [run.buffer(rankings)], mut [run.buffer(picks)],
                    run.extent.images.batch,
                    const claims,
                ));
            }),
        );
        for (index, &[_, scores]) in outputs.as_chunks().0.iter().enumerate() {
            push(
                &[scores.logits, boxes, picks, owners],
                Box::new(move |gpu, run| unsafe {
                    launch!(gpu, threads(run.grid(scores.logits).pixels()), THREADS, award_points_kernel<Stored>(
                        [run.buffer(scores.logits)], [run.at(scores.bias).buffer], [run.working(LABELS)], [run.buffer(boxes)],
                        [run.buffer(picks)], mut [run.buffer(owners)],
                        &Tower::of(run, scores, 1), &self.level(run.extent, index), classes,
                        const claims,
                    ));
                }),
            );
        }
        let totals = sums.place;
        push(
            &[owners, bests, factors, totals],
            Box::new(move |gpu, run| unsafe {
                let ([fine, middle, coarse], single) =
                    ([0, 1, 2].map(|it| self.level(run.extent, it)), u32::from(self.one_to_one));
                launch!(gpu, threads(LANES * run.extent.labels), THREADS, survey_kernel(
                    [run.working(LABELS)], [run.buffer(owners)], mut [run.buffer(bests)],
                    &fine, &middle, &coarse, single,
                ));
                launch!(gpu, threads(run.extent.labels), THREADS, normalise_kernel(
                    [run.working(LABELS)], [run.buffer(bests)], mut [run.buffer(factors)], mut [run.buffer(totals)],
                    fine.batch, run.extent.labels, single,
                ));
                launch!(gpu, threads(all_points(run.extent)), THREADS, score_kernel(
                    [run.working(LABELS)], [run.buffer(factors)], mut [run.buffer(owners)],
                    fine.batch, fine.points, single,
                ));
            }),
        );
        (owners, sums)
    }
}

/// A side's logits for the four bins from `4 * vector` on.
#[cube]
pub fn side_logits<F: Float>(
    logits: &[Vector<F, Four>],
    biases: &[Quad],
    tower: &Tower,
    pixel: usize,
    vector: usize,
) -> Quad {
    Quad::cast_from(logits[pixel * tower.pitch + vector]) + biases[tower.bias + vector]
}

/// The numbers of the four bins from `4 * vector` on.
#[cube]
pub fn bin_numbers(#[comptime] vector: usize) -> Quad {
    let mut numbers = splat(0.0);
    #[unroll]
    for lane in 0..4usize {
        numbers.insert(lane, comptime!((4 * vector + lane) as f32));
    }
    numbers
}

/// The distances to the left, top, right and bottom in cells, and the logarithm of each one's softmax's divisor.
#[cube]
pub fn distances<F: Float>(
    logits: &[Vector<F, Four>],
    biases: &[Quad],
    tower: &Tower,
    pixel: usize,
    #[comptime] bins: usize,
) -> (Quad, Quad) {
    let mut means = side_logits(logits, biases, tower, pixel, 0);
    let mut logs = splat(0.0);
    if comptime!(bins > 1) {
        let vectors = comptime!(bins / 4);
        #[unroll]
        for side in 0..4usize {
            let mut values = Array::<Quad>::new(vectors);
            let mut top = splat(-3e38);
            #[unroll]
            for vector in 0..vectors {
                values[vector] = side_logits(logits, biases, tower, pixel, comptime!(side * vectors + vector));
                top = max(top, values[vector]);
            }
            let largest =
                max(max(top.extract(0usize), top.extract(1usize)), max(top.extract(2usize), top.extract(3usize)));
            let mut total = splat(0.0);
            let mut moment = splat(0.0);
            #[unroll]
            for vector in 0..vectors {
                let weights = (values[vector] - splat(largest)).exp();
                total += weights;
                moment = fma(weights, bin_numbers(vector), moment);
            }
            means.insert(side, lane_sum(moment) / lane_sum(total));
            logs.insert(side, largest + lane_sum(total).ln());
        }
    }
    (means, logs)
}

/// The box with these distances from the centre of a pixel's cell: centre and size, in cells.
#[cube]
pub fn box_around(pixel: usize, distances: Quad, level: &Level) -> Quad {
    let mut xywh = splat(0.0);
    #[unroll]
    for axis in 0..2usize {
        let cell = if comptime!(axis == 0) { pixel % level.width } else { pixel / level.width % level.height };
        let (before, after) = (distances.extract(axis), distances.extract(comptime!(axis + 2)));
        xywh.insert(axis, f32::cast_from(cell) + 0.5 + 0.5 * (after - before));
        xywh.insert(comptime!(axis + 2), before + after);
    }
    xywh
}

/// The place of a pixel of this level among the points of all images.
#[cube]
pub fn point_of(pixel: usize, level: &Level) -> usize {
    let cells = level.height * level.width;
    pixel / cells * level.points + level.first + pixel % cells
}

#[cube]
fn decode_kernel<F: Float>(
    logits: &[Vector<F, Four>],
    biases: &[Quad],
    boxes: &mut [Quad],
    tower: &Tower,
    level: &Level,
    #[comptime] bins: usize,
) {
    let pixel = item();
    if pixel < level.batch * level.height * level.width {
        let (sides, _) = distances(logits, biases, tower, pixel, bins);
        boxes[point_of(pixel, level)] = box_around(pixel, sides, level) * splat(f32::cast_from(level.stride));
    }
}

/// The label at `start`, in pixels.
#[cube]
fn label_in_pixels(labels: &[u32], start: usize, level: &Level) -> Quad {
    label_box(labels, start, level.width * level.stride, level.height * level.stride)
}

#[cube]
fn is_inside(label: Quad, cell: usize, level: &Level, #[comptime] axis: usize) -> bool {
    let half = 0.5 * max(label.extract(comptime!(axis + 2)), SMALLEST_SIDE);
    let point = (f32::cast_from(cell) + 0.5) * f32::cast_from(level.stride);
    min(point - (label.extract(axis) - half), label.extract(axis) + half - point) > MARGIN
}

/// The first of a run of cells that holds all that are inside the label along one axis, and their number.
#[cube]
fn span(label: Quad, cells: usize, level: &Level, #[comptime] axis: usize) -> (usize, usize) {
    let half = 0.5 * max(label.extract(comptime!(axis + 2)), SMALLEST_SIDE);
    let first = min(usize::cast_from(max(label.extract(axis) - half, 0.0)) / level.stride, cells - 1);
    (first, min(usize::cast_from(label.extract(axis) + half) / level.stride + 1, cells) - first)
}

/// A pixel's alignment with the label at `start`, and the overlap that went into it. Both are 0 outside the label.
#[cube]
#[allow(clippy::too_many_arguments)]
fn judge<F: Float>(
    scores: &[F],
    biases: &[f32],
    labels: &[u32],
    boxes: &[Quad],
    start: usize,
    pixel: usize,
    tower: &Tower,
    level: &Level,
    classes: usize,
) -> (f32, f32) {
    let label = label_in_pixels(labels, start, level);
    let mut alignment = 0.0f32;
    let mut overlap = 0.0f32;
    if is_inside(label, pixel % level.width, level, 0usize)
        && is_inside(label, pixel / level.width % level.height, level, 1usize)
    {
        let class = min(labels[start] as usize, classes - 1);
        let (found, _) = complete_iou(boxes[point_of(pixel, level)], label, Heights::Padded);
        overlap = max(found, 0.0);
        let cube = overlap * overlap * overlap;
        alignment = sigmoid(f32::cast_from(scores[pixel * tower.pitch + class]) + biases[tower.bias + class]).sqrt()
            * cube
            * cube;
    }
    (alignment, overlap)
}

/// Each lane adds its share of a label's points on this level to its ranking.
#[cube]
#[allow(clippy::too_many_arguments)]
fn rank_points_kernel<F: Float>(
    scores: &[F],
    biases: &[f32],
    labels: &[u32],
    boxes: &[Quad],
    rankings: &mut [u32],
    tower: &Tower,
    level: &Level,
    classes: usize,
    #[comptime] claims: usize,
) {
    let start = level.batch + 1 + item() / LANES * LABEL;
    if start < labels[level.batch] as usize {
        let own = item() * comptime!(2 * claims);
        let mut ranking = empty(claims);
        if level.first > 0 {
            merge(&mut ranking, &*rankings, own, claims);
        }
        let (label, image) = (label_in_pixels(labels, start, level), image_of(labels, start, level.batch));
        let (left, across) = span(label, level.width, level, 0usize);
        let (top, down) = span(label, level.height, level, 1usize);
        for index in range_stepped(item() % LANES, across * down, LANES) {
            let cell = (top + index / across) * level.width + left + index % across;
            let pixel = image * level.height * level.width + cell;
            let (alignment, _) = judge(scores, biases, labels, boxes, start, pixel, tower, level, classes);
            if alignment > 0.0 {
                offer(&mut ranking, alignment, (level.first + cell) as u32, claims);
            }
        }
        store(&ranking, rankings, own, claims);
    }
}

#[cube]
fn claim_kernel(labels: &[u32], rankings: &[u32], picks: &mut [u32], batch: usize, #[comptime] claims: usize) {
    if batch + 1 + item() * LABEL < labels[batch] as usize {
        let mut ranking = empty(claims);
        for lane in 0..LANES {
            merge(&mut ranking, rankings, (item() * LANES + lane) * comptime!(2 * claims), claims);
        }
        #[unroll]
        for place in 0..claims {
            picks[item() * claims + place] = ranking.ids[place];
        }
    }
}

/// Writes each point's label as one more than its index, or 0, with their alignment and overlap.
#[cube]
#[allow(clippy::too_many_arguments)]
fn award_points_kernel<F: Float>(
    scores: &[F],
    biases: &[f32],
    labels: &[u32],
    boxes: &[Quad],
    picks: &[u32],
    owners: &mut [Quad],
    tower: &Tower,
    level: &Level,
    classes: usize,
    #[comptime] claims: usize,
) {
    let (pixel, cells) = (item(), level.height * level.width);
    if pixel < level.batch * cells {
        let (x, y) = (pixel % level.width, pixel % cells / level.width);
        let (first, end) = (labels[pixel / cells] as usize, labels[pixel / cells + 1] as usize);
        let mut claimants = 0u32;
        let mut claimant = 0usize;
        for start in range_stepped(first, end, LABEL) {
            let label = label_in_pixels(labels, start, level);
            if is_inside(label, x, level, 0usize) && is_inside(label, y, level, 1usize) {
                let own = (start - level.batch - 1) / LABEL * claims;
                let has_claimed = holds(picks, own, (level.first + pixel % cells) as u32, claims);
                claimants += u32::cast_from(has_claimed);
                claimant = select(has_claimed, start, claimant);
            }
        }
        // One claimant is judged alone. Several bring in every label of the image.
        let mut owner = splat(0.0);
        let last = select(claimants > 1, end, claimant + usize::cast_from(claimants));
        for start in range_stepped(select(claimants > 1, first, claimant), last, LABEL) {
            let (alignment, overlap) = judge(scores, biases, labels, boxes, start, pixel, tower, level, classes);
            if overlap > owner.extract(2usize) {
                owner.insert(0usize, f32::cast_from((start - level.batch - 1) / LABEL + 1));
                owner.insert(1usize, alignment);
                owner.insert(2usize, overlap);
            }
        }
        owners[point_of(pixel, level)] = owner;
    }
}

/// Joins two surveys of a label's points. Each has the best point's number, the highest alignment, the highest overlap
/// or with `single` the best point's, and the sum of the alignments.
#[cube]
fn join(first: Quad, second: Quad, single: u32) -> Quad {
    let is_tied = second.extract(1usize) == first.extract(1usize) && second.extract(0usize) < first.extract(0usize);
    let mut both = first;
    if second.extract(1usize) > first.extract(1usize) || is_tied {
        both = second;
    }
    if single == 0 {
        both.insert(2usize, max(first.extract(2usize), second.extract(2usize)));
    }
    both.insert(3usize, first.extract(3usize) + second.extract(3usize));
    both
}

#[cube]
fn survey_level(labels: &[u32], owners: &[Quad], before: Quad, level: &Level, single: u32) -> Quad {
    let start = level.batch + 1 + item() / LANES * LABEL;
    let (label, image) = (label_in_pixels(labels, start, level), image_of(labels, start, level.batch));
    let (left, across) = span(label, level.width, level, 0usize);
    let (top, down) = span(label, level.height, level, 1usize);
    let mut survey = before;
    for index in range_stepped(item() % LANES, across * down, LANES) {
        let point = level.first + (top + index / across) * level.width + left + index % across;
        let mut found = owners[image * level.points + point];
        if found.extract(0usize) == f32::cast_from(item() / LANES + 1) {
            found.insert(0usize, f32::cast_from(point));
            found.insert(3usize, found.extract(1usize));
            survey = join(survey, found, single);
        }
    }
    survey
}

#[cube]
fn survey_kernel(
    labels: &[u32],
    owners: &[Quad],
    bests: &mut [Quad],
    fine: &Level,
    middle: &Level,
    coarse: &Level,
    single: u32,
) {
    if fine.batch + 1 + item() / LANES * LABEL < labels[fine.batch] as usize {
        let survey = survey_level(labels, owners, splat(0.0), fine, single);
        let survey = survey_level(labels, owners, survey, middle, single);
        bests[item()] = survey_level(labels, owners, survey, coarse, single);
    }
}

/// Writes each label's best point, and what turns its points' alignments into target scores.
#[cube]
fn normalise_kernel(
    labels: &[u32],
    bests: &[Quad],
    factors: &mut [Quad],
    sums: &mut [Quad],
    batch: usize,
    room: usize,
    single: u32,
) {
    let mut sum = 0.0f32;
    if batch + 1 + item() * LABEL < labels[batch] as usize {
        let mut survey = splat(0.0);
        for lane in 0..LANES {
            survey = join(survey, bests[item() * LANES + lane], single);
        }
        let factor = survey.extract(2usize) / (survey.extract(1usize) + MARGIN);
        sum = factor * select(single == 0, survey.extract(3usize), survey.extract(1usize));
        survey.insert(1usize, factor);
        factors[item()] = survey;
    }
    let total = workgroup_sum(splat(sum), 1);
    if UNIT_POS == 0 && item() < room {
        sums[CUBE_POS] = total;
    }
}

#[cube]
fn score_kernel(labels: &[u32], factors: &[Quad], owners: &mut [Quad], batch: usize, points: usize, single: u32) {
    if item() < batch * points {
        let owner = owners[item()];
        if owner.extract(0usize) > 0.0 {
            let label = usize::cast_from(owner.extract(0usize)) - 1;
            let (start, factor) = (batch + 1 + label * LABEL, factors[label]);
            let mut target = splat(0.0);
            if single == 0 || factor.extract(0usize) == f32::cast_from(item() % points) {
                target.insert(0usize, f32::cast_from(start));
                target.insert(1usize, owner.extract(1usize) * factor.extract(1usize));
                target.insert(2usize, f32::cast_from(labels[start]));
            }
            owners[item()] = target;
        }
    }
}
