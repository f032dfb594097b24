//! YOLOv5's assignment and loss with their gradient, one level at a time.
//!
//! One thread takes one anchor of one cell and looks through its image's labels. No two threads write one value, so there
//! are no atomics, and "the last match sets the objectness target" holds exactly.

use cubecl::prelude::*;

use super::criterion;
use crate::families::criteria::Heights;
use crate::families::criteria_gpu::{Criterion, complete_iou, cross_entropy, label_box, sigmoid};
use crate::gpu::compile::layout::Offset;
use crate::gpu::compile::{Execution, Extent, LABELS, Output, Partial, Phase, Place, Plan, Step};
use crate::gpu::kernel::reduce::workgroup_sum;
use crate::gpu::kernel::view::{Grid, Quad, Rows, THREADS, item, splat, workgroups};
use crate::gpu::loss::{self, LABEL, Loss};
use crate::gpu::runtime::launch::{Stored, launch, numbers};

/// The ways in which a label can take a cell: its own, and those left, above, right and below.
pub const RULES: usize = 5;

/// One level of the head.
#[derive(Clone, Copy)]
pub struct Level {
    pub index: usize,
    pub output: Output,
    pub stride: usize,
    pub anchors: usize,
    /// `[level][anchor][2]`, in cells.
    pub sizes: Offset,
    anchor_t: f32,
}

impl Level {
    pub fn cells(&self, run: &Execution) -> Cells {
        let Grid { batch, height, width } = run.grid(self.output.logits);
        Cells { batch, height, width, anchors: self.anchors, level: self.index, anchor_t: self.anchor_t }
    }

    /// The partial losses that it writes.
    fn parts(&self, extent: Extent) -> usize {
        (extent.images.over(self.stride).pixels() * self.anchors).div_ceil(THREADS)
    }
}

impl Loss for criterion::Criterion {
    fn plan(&self, plan: &mut Plan, outputs: &[Output]) {
        let levels = self.levels(plan, outputs);
        let matches = plan.partial(levels.len(), |_| 1);
        for &level in &levels {
            let counts = matches.place;
            plan.push(Step::new(Phase::Loss, [counts], move |gpu, run| {
                // SAFETY: the labels' header bounds them, and the level's index is within the other two buffers.
                unsafe {
                    launch!(gpu, workgroups(1), THREADS, count_kernel(
                        [run.working(LABELS)], [run.at(level.sizes).buffer], mut [run.buffer(counts)],
                        &level.cells(run),
                    ));
                }
            }));
        }
        self.plan_terms(plan, &levels, matches, None);
    }
}

impl criterion::Criterion {
    pub fn levels(&self, plan: &mut Plan, outputs: &[Output]) -> Vec<Level> {
        let sizes = plan.constant(self.anchors.concat().concat());
        let level = |(index, &output): (usize, &Output)| {
            let (stride, anchors) = (plan.graph.nodes[output.node].stride, self.anchors[index].len());
            Level { index, output, stride, anchors, sizes, anchor_t: self.anchor_t }
        };
        outputs.iter().enumerate().map(level).collect()
    }

    /// `matches` has each level's count of them. `owners` may give each match to another label than the one that
    /// proposed it: for each [`slot`] it has where that label starts, or 0 for none.
    pub fn plan_terms(&self, plan: &mut Plan, levels: &[Level], matches: Partial, owners: Option<Place>) {
        let parts_of = |levels: &[Level]| {
            let levels = levels.to_vec();
            move |extent: Extent| levels.iter().map(|level| level.parts(extent)).sum::<usize>()
        };
        let all_parts = parts_of(levels);
        let (parts, counts) = (plan.scratch(move |extent| 4 * all_parts(extent)), matches.place);
        for &level in levels {
            let (gradient, own) = (loss::gradient(plan, level.output, true), self.clone());
            let (logits, earlier_parts) = (level.output.logits, parts_of(&levels[..level.index]));
            let step =
                Step::new(Phase::Loss, [logits, gradient, counts, parts].into_iter().chain(owners), move |gpu, run| {
                    let (cells, images, bias) = (level.cells(run), run.all_images(), run.at(level.output.bias));
                    let predictions = images * cells.height * cells.width * cells.anchors;
                    let gains = Gains {
                        boxes: own.box_gain,
                        objects: own.obj_gain * own.balance[level.index] / predictions as f32,
                        classes: if own.classes > 1 { own.cls_gain / own.classes as f32 } else { 0.0 },
                        images: images as f32,
                        floor: own.label_smoothing / 2.0,
                    };
                    // SAFETY: one thread per anchor and cell; classes are clamped to the head's.
                    unsafe {
                        launch!(gpu, workgroups(level.parts(run.extent)), THREADS, loss_kernel<Stored>(
                            [run.buffer(logits)], mut [run.buffer(gradient)], [bias.buffer], [run.working(LABELS)],
                            [run.at(level.sizes).buffer], [run.buffer(counts)], [&run.learning().control],
                            [run.buffer(owners.unwrap_or(counts))], mut [run.buffer(parts)],
                            &run.view(logits).rows(1), &cells, &gains,
                            &Criterion { positive_weight: own.obj_pw, gamma: own.fl_gamma },
                            &Criterion { positive_weight: own.cls_pw, gamma: own.fl_gamma },
                            own.classes, bias.offset, earlier_parts(run.extent), run.extent.labels,
                            const owners.is_some(),
                        ));
                    }
                });
            plan.push(if level.index == 0 { step.after_summing(matches.clone()) } else { step });
        }
        loss::total(plan, parts, parts_of(levels));
    }
}

numbers! {
    pub struct Cells {
        pub batch: usize,
        pub height: usize,
        pub width: usize,
        pub anchors: usize,
        pub level: usize,
        anchor_t: f32,
    }
}

/// The place of a possible match among all, in YOLOv5's order. There is `room` for so many labels.
#[cube]
pub fn slot(cells: &Cells, rule: usize, anchor: usize, label: usize, room: usize) -> usize {
    ((cells.level * RULES + rule) * cells.anchors + anchor) * room + label
}

/// The box that four logits stand for, in cells from the cell's corner, and its slope by each logit.
#[cube]
pub fn predict<F: Float>(
    logits: &[F],
    own: usize,
    biases: &[f32],
    own_bias: usize,
    sizes: &[f32],
    own_size: usize,
) -> (Quad, Quad) {
    let mut predicted = splat(0.0);
    let mut slope = splat(0.0);
    #[unroll]
    for i in 0..4usize {
        let gate = sigmoid(f32::cast_from(logits[own + i]) + biases[own_bias + i]);
        if comptime!(i < 2) {
            predicted.insert(i, 2.0 * gate - 0.5);
            slope.insert(i, 2.0 * gate * (1.0 - gate));
        } else {
            let size = 4.0 * gate * gate * sizes[own_size + comptime!(i - 2)];
            predicted.insert(i, size);
            slope.insert(i, 2.0 * size * (1.0 - gate));
        }
    }
    (predicted, slope)
}

#[cube]
pub fn fits(label: Quad, sizes: &[f32], anchor: usize, cells: &Cells) -> bool {
    let first = 2 * (cells.level * cells.anchors + anchor);
    let across = label.extract(2usize) / sizes[first];
    let down = label.extract(3usize) / sizes[first + 1];
    max(across, down) < cells.anchor_t && min(across, down) * cells.anchor_t > 1.0
}

/// Whether a label at `centre` also takes the cell before its own on this axis, and the one after.
#[cube]
fn neighbours(centre: f32, side: usize) -> (bool, bool) {
    let mirrored = f32::cast_from(side) - centre;
    (centre - centre.floor() < 0.5 && centre > 1.0, mirrored - mirrored.floor() < 0.5 && mirrored > 1.0)
}

#[cube]
pub fn cell(position: f32, side: usize) -> usize {
    min(usize::cast_from(max(position, 0.0)), side - 1)
}

/// The rules by which a label takes the cell (x, y), one bit each: own, left, up, right, down.
#[cube]
pub fn rules(label: Quad, x: usize, y: usize, cells: &Cells) -> u32 {
    let centre_x = label.extract(0usize);
    let centre_y = label.extract(1usize);
    let own_x = cell(centre_x, cells.width) == x;
    let own_y = cell(centre_y, cells.height) == y;
    let mut bits = 0u32;
    if own_x || own_y {
        let (left, right) = neighbours(centre_x, cells.width);
        let (up, down) = neighbours(centre_y, cells.height);
        bits = u32::cast_from(own_x && own_y)
            | u32::cast_from(left && own_y && cell(centre_x - 0.5, cells.width) == x) << 1
            | u32::cast_from(up && own_x && cell(centre_y - 0.5, cells.height) == y) << 2
            | u32::cast_from(right && own_y && cell(centre_x + 0.5, cells.width) == x) << 3
            | u32::cast_from(down && own_x && cell(centre_y + 0.5, cells.height) == y) << 4;
    }
    bits
}

/// Of the rules `bits` by which the label at `start` takes a cell, those of one `turn`, and the label that they match.
/// Without `owners` there is one turn for all rules.
#[cube]
#[allow(clippy::too_many_arguments)]
fn claim(
    bits: u32,
    start: usize,
    turn: usize,
    owners: &[u32],
    anchor: usize,
    cells: &Cells,
    room: usize,
    #[comptime] has_owners: bool,
) -> (u32, usize) {
    let mut claimed = bits;
    let mut owner = start;
    if comptime!(has_owners) {
        owner = owners[slot(cells, turn, anchor, (start - cells.batch - 1) / LABEL, room)] as usize;
        claimed = select(owner == 0, 0, bits & (1 << turn as u32));
    }
    (claimed, owner)
}

/// Counts the level's matches, which its box and class losses are means over.
#[cube]
fn count_kernel(labels: &[u32], sizes: &[f32], matches: &mut [f32], cells: &Cells) {
    let mut count = 0u32;
    let first = labels[0] as usize + LABEL * UNIT_POS as usize;
    for start in range_stepped(first, labels[cells.batch] as usize, comptime!(LABEL * THREADS)) {
        let label = label_box(labels, start, cells.width, cells.height);
        let (left, right) = neighbours(label.extract(0usize), cells.width);
        let (up, down) = neighbours(label.extract(1usize), cells.height);
        let taken = 1 + u32::cast_from(left) + u32::cast_from(up) + u32::cast_from(right) + u32::cast_from(down);
        for anchor in 0..cells.anchors {
            count += select(fits(label, sizes, anchor, cells), taken, 0);
        }
    }
    let total = workgroup_sum(splat(f32::cast_from(count)), 1);
    if UNIT_POS == 0 {
        matches[cells.level] = total.extract(0usize);
    }
}

numbers! {
    struct Gains {
        /// Before the division by the matches.
        boxes: f32,
        objects: f32,
        classes: f32,
        images: f32,
        /// The target of a wrong class.
        floor: f32,
    }
}

#[cube]
#[allow(clippy::too_many_arguments)]
fn loss_kernel<F: Float>(
    logits: &[F],
    gradient: &mut [F],
    parameters: &[f32],
    labels: &[u32],
    sizes: &[f32],
    matches: &[f32],
    control: &[f32],
    owners: &[u32],
    parts: &mut [Quad],
    rows: &Rows,
    cells: &Cells,
    gains: &Gains,
    objectness: &Criterion,
    classification: &Criterion,
    classes: usize,
    bias: usize,
    first_part: usize,
    room: usize,
    #[comptime] has_owners: bool,
) {
    let turns = comptime!(if has_owners { RULES } else { 1 });
    let count = cells.batch * cells.height * cells.width * cells.anchors;
    let mut losses = splat(0.0);
    if item() < count {
        let anchor = item() % cells.anchors;
        let pixel = item() / cells.anchors;
        let x = pixel % cells.width;
        let y = pixel / cells.width % cells.height;
        let image = pixel / (cells.width * cells.height);
        let own = rows.at(pixel, anchor * (5 + classes));
        let own_bias = bias + anchor * (5 + classes);
        let scale = control[0] * gains.images;
        let per_match = 1.0 / max(matches[cells.level], 1.0);
        let first_label = labels[image] as usize;
        let end_label = labels[image + 1] as usize;

        let own_size = 2 * (cells.level * cells.anchors + anchor);
        let (predicted, slope) = predict(logits, own, parameters, own_bias, sizes, own_size);
        let mut corner = splat(0.0);
        corner.insert(0usize, f32::cast_from(x));
        corner.insert(1usize, f32::cast_from(y));

        let mut taken = 0.0f32;
        let mut box_loss = 0.0f32;
        let mut box_slope = splat(0.0);
        let mut target = 0.0f32;
        let mut last_rule = 32u32;
        // Nearly always, all matches on a cell are of one class: the first one's.
        let mut main_class = 0usize;
        let mut of_main_class = 0.0f32;
        for start in range_stepped(first_label, end_label, LABEL) {
            let label = label_box(labels, start, cells.width, cells.height);
            let bits = rules(label, x, y, cells);
            if bits != 0 && fits(label, sizes, anchor, cells) {
                for turn in 0..turns {
                    let (claimed, owner) = claim(bits, start, turn, owners, anchor, cells, room, has_owners);
                    if claimed != 0 {
                        let times = f32::cast_from(claimed.count_ones());
                        let wanted = label_box(labels, owner, cells.width, cells.height) - corner;
                        let (overlap, overlap_slope) = complete_iou(predicted, wanted, Heights::Floored);
                        box_loss += times * (1.0 - overlap);
                        box_slope -= splat(times) * overlap_slope;
                        // Matches are ordered by rule, then by label.
                        if claimed.leading_zeros() <= last_rule {
                            last_rule = claimed.leading_zeros();
                            target = max(overlap, 0.0);
                        }
                        main_class = select(taken == 0.0, labels[owner] as usize, main_class);
                        of_main_class += select(labels[owner] as usize == main_class, times, 0.0);
                        taken += times;
                    }
                }
            }
        }

        let logit = f32::cast_from(logits[own + 4]) + parameters[own_bias + 4];
        let (object_loss, object_slope) = cross_entropy(logit, target, objectness);
        gradient[own + 4] = F::cast_from(object_slope * gains.objects * scale);
        losses.insert(1usize, object_loss * gains.objects);

        if taken > 0.0 {
            losses.insert(0usize, box_loss * gains.boxes * per_match);
            let box_gradient = box_slope * slope * splat(gains.boxes * per_match * scale);
            #[unroll]
            for i in 0..4usize {
                gradient[own + i] = F::cast_from(box_gradient.extract(i));
            }
            let class_scale = gains.classes * per_match * scale;
            let mut class_loss = 0.0f32;
            for class in 0..classes {
                let right = class == main_class;
                let logit = f32::cast_from(logits[own + 5 + class]) + parameters[own_bias + 5 + class];
                let (loss, slope) = cross_entropy(logit, select(right, 1.0 - gains.floor, gains.floor), classification);
                class_loss += taken * loss;
                gradient[own + 5 + class] = F::cast_from(taken * slope * class_scale);
            }
            // That treated every match as one of the main class. Put the others right.
            for start in range_stepped(first_label, select(of_main_class < taken, end_label, 0), LABEL) {
                let label = label_box(labels, start, cells.width, cells.height);
                let bits = rules(label, x, y, cells);
                // Each turn twice: to add to its own class, and to take from the main one.
                for half in 0..select(bits != 0 && fits(label, sizes, anchor, cells), 2 * turns, 0) {
                    let (claimed, owner) = claim(bits, start, half / 2, owners, anchor, cells, room, has_owners);
                    if claimed != 0 && labels[owner] as usize != main_class {
                        let class = min(select(half % 2 == 0, labels[owner] as usize, main_class), classes - 1);
                        let times = f32::cast_from(claimed.count_ones()) * select(half % 2 == 0, 1.0f32, -1.0f32);
                        let logit = f32::cast_from(logits[own + 5 + class]) + parameters[own_bias + 5 + class];
                        let (right_loss, right_slope) = cross_entropy(logit, 1.0 - gains.floor, classification);
                        let (wrong_loss, wrong_slope) = cross_entropy(logit, gains.floor, classification);
                        class_loss += times * (right_loss - wrong_loss);
                        let before = f32::cast_from(gradient[own + 5 + class]);
                        let change = times * (right_slope - wrong_slope) * class_scale;
                        gradient[own + 5 + class] = F::cast_from(before + change);
                    }
                }
            }
            losses.insert(2usize, class_loss * gains.classes * per_match);
        }
    }
    let total = workgroup_sum(losses, 1);
    if UNIT_POS == 0 && item() < count {
        parts[first_part + CUBE_POS] = total;
    }
}
