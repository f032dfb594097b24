//! YOLOv5's assignment and loss with their gradient, one level at a time.
//!
//! One thread takes one anchor of one cell and looks through its image's labels. No two threads write one value, so there
//! are no atomics, and "the last match sets the objectness target" holds exactly.

use cubecl::prelude::*;

use super::criteria::{Criterion, complete_iou, cross_entropy, sigmoid};
use super::reduce::{strided_sum, workgroup_sum};
use super::view::{At, Grid, Quad, Rows, THREADS, View, item, splat, workgroups};
use crate::gpu::runtime::launch::{Stored, launch, numbers};
use crate::gpu::runtime::{Buffer, Launcher};
use crate::net::batch::Batch;
use crate::net::engine::LossSettings;

/// Floats per label: its class, centre and size.
const LABEL: usize = 5;

/// A batch's labels as the kernels read them: where each image's labels start and the last one's end, then the
/// labels. Only contents change from batch to batch, so a recorded step can be replayed.
pub fn encode_labels(batch: &Batch) -> Vec<u32> {
    let header = batch.images.count + 1;
    let start = |image: usize| batch.targets.partition_point(|target| (target.image as usize) < image);
    let mut words: Vec<u32> = (0..header).map(|image| (header + LABEL * start(image)) as u32).collect();
    for target in &batch.targets {
        words.push(target.class);
        words.extend(target.xywh.map(f32::to_bits));
    }
    words
}

/// One level of the head.
#[derive(Clone, Copy)]
pub struct Level<'a> {
    pub index: usize,
    pub grid: Grid,
    pub anchors: usize,
    pub classes: usize,
    /// Images in the batch that the loss is a mean over: more than the grid's when ranks share it.
    pub images: usize,
    /// `[level][anchor][2]`, in cells.
    pub sizes: &'a Buffer,
    pub labels: &'a Buffer,
    /// The matches on each level, as f32.
    pub matches: &'a Buffer,
    pub settings: &'a LossSettings,
}

/// Partial losses that [`level_loss`] writes, four floats each.
pub fn loss_parts(grid: Grid, anchors: usize) -> usize {
    (grid.pixels() * anchors).div_ceil(THREADS)
}

impl Level<'_> {
    fn cells(&self) -> Cells {
        let Grid { batch, height, width } = self.grid;
        Cells { batch, height, width, anchors: self.anchors, level: self.index, anchor_t: self.settings.anchor_t }
    }
}

numbers! {
    struct Cells {
        batch: usize,
        height: usize,
        width: usize,
        anchors: usize,
        level: usize,
        anchor_t: f32,
    }
}

/// The label at `start` in cells: centre and size. The `max` keeps a compiler from fusing this product into a later
/// subtraction, which would move labels that lie exactly on a cell's edge.
#[cube]
fn label_box(labels: &[u32], start: usize, cells: &Cells) -> Quad {
    let mut label = splat(0.0);
    #[unroll]
    for i in 0..4usize {
        let side = if comptime!(i % 2 == 0) { cells.width } else { cells.height };
        label.insert(i, f32::reinterpret(labels[start + 1 + i]) * f32::cast_from(side));
    }
    max(label, splat(0.0))
}

#[cube]
fn fits(label: Quad, sizes: &[f32], anchor: usize, cells: &Cells) -> bool {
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
fn cell(position: f32, side: usize) -> usize {
    min(usize::cast_from(max(position, 0.0)), side - 1)
}

/// The rules by which a label takes the cell (x, y), one bit each: own, left, up, right, down.
#[cube]
fn rules(label: Quad, x: usize, y: usize, cells: &Cells) -> u32 {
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

/// Counts the level's matches, which its box and class losses are means over.
pub fn count_matches(gpu: &Launcher, level: &Level) {
    let (labels, sizes, matches) = (level.labels, level.sizes, level.matches);
    // SAFETY: `encode_labels` bounds the labels, and the level's index is within the other two buffers.
    unsafe {
        launch!(gpu, workgroups(1), THREADS, count_kernel(
            [labels], [sizes], mut [matches],
            &level.cells(),
        ))
    }
}

#[cube]
fn count_kernel(labels: &[u32], sizes: &[f32], matches: &mut [f32], cells: &Cells) {
    let mut count = 0u32;
    let first = labels[0] as usize + LABEL * UNIT_POS as usize;
    for start in range_stepped(first, labels[cells.batch] as usize, comptime!(LABEL * THREADS)) {
        let label = label_box(labels, start, cells);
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

/// Writes the level's partial losses to `parts`, and the scaled gradient of the loss times the image count to
/// `gradient`, which must be all zeros and laid out like `logits`. The logits come without their `bias`.
pub fn level_loss(
    gpu: &Launcher,
    level: &Level,
    logits: View,
    bias: At,
    gradient: &Buffer,
    control: &Buffer,
    parts: At,
) {
    let settings = level.settings;
    let cells = level.images * level.grid.height * level.grid.width * level.anchors;
    let class_gain = if level.classes > 1 { settings.cls_gain / level.classes as f32 } else { 0.0 };
    // SAFETY: one thread per anchor and cell; classes are clamped to the head's.
    unsafe {
        launch!(gpu, workgroups(loss_parts(level.grid, level.anchors)), THREADS, loss_kernel<Stored>(
            [logits.buffer], mut [gradient], [bias.buffer], [level.labels], [level.sizes], [level.matches], [control],
            mut [parts.buffer],
            &logits.rows(1), &level.cells(),
            &Gains { boxes: settings.box_gain, objects: settings.obj_gain * settings.balance[level.index] / cells as f32, classes: class_gain, images: level.images as f32, floor: settings.label_smoothing / 2.0 },
            &Criterion { positive_weight: settings.obj_pw, gamma: settings.fl_gamma },
            &Criterion { positive_weight: settings.cls_pw, gamma: settings.fl_gamma },
            level.classes, bias.offset, parts.offset / 4,
        ));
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
    parts: &mut [Quad],
    rows: &Rows,
    cells: &Cells,
    gains: &Gains,
    objectness: &Criterion,
    classification: &Criterion,
    classes: usize,
    bias: usize,
    first_part: usize,
) {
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

        // The predicted box, from the cell's corner, and its slope by each logit.
        let mut predicted = splat(0.0);
        let mut slope = splat(0.0);
        #[unroll]
        for i in 0..4usize {
            let gate = sigmoid(f32::cast_from(logits[own + i]) + parameters[own_bias + i]);
            if comptime!(i < 2) {
                predicted.insert(i, 2.0 * gate - 0.5);
                slope.insert(i, 2.0 * gate * (1.0 - gate));
            } else {
                let size = 4.0 * gate * gate * sizes[2 * (cells.level * cells.anchors + anchor) + comptime!(i - 2)];
                predicted.insert(i, size);
                slope.insert(i, 2.0 * size * (1.0 - gate));
            }
        }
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
            let label = label_box(labels, start, cells);
            let bits = rules(label, x, y, cells);
            if bits != 0 && fits(label, sizes, anchor, cells) {
                let times = f32::cast_from(bits.count_ones());
                let (overlap, overlap_slope) = complete_iou(predicted, label - corner);
                box_loss += times * (1.0 - overlap);
                box_slope -= splat(times) * overlap_slope;
                // Matches are ordered by rule, then by label.
                if bits.leading_zeros() <= last_rule {
                    last_rule = bits.leading_zeros();
                    target = max(overlap, 0.0);
                }
                main_class = select(taken == 0.0, labels[start] as usize, main_class);
                of_main_class += select(labels[start] as usize == main_class, times, 0.0);
                taken += times;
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
                let label = label_box(labels, start, cells);
                let bits = rules(label, x, y, cells);
                if labels[start] as usize != main_class && bits != 0 && fits(label, sizes, anchor, cells) {
                    for side in 0..2u32 {
                        let class = min(select(side == 0, labels[start] as usize, main_class), classes - 1);
                        let times = f32::cast_from(bits.count_ones()) * select(side == 0, 1.0f32, -1.0f32);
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

/// Adds `count` partial losses into the first four floats of `losses`.
pub fn total_loss(gpu: &Launcher, parts: &Buffer, count: usize, losses: &Buffer) {
    // SAFETY: `level_loss` wrote that many parts.
    unsafe {
        launch!(gpu, workgroups(1), THREADS, total_kernel(
            [parts], mut [losses],
            count,
        ))
    }
}

#[cube]
fn total_kernel(parts: &[Quad], losses: &mut [Quad], count: usize) {
    let total = workgroup_sum(strided_sum(parts, 0, 1, UNIT_POS as usize, THREADS, count), 1);
    if UNIT_POS == 0 {
        losses[0] = total;
    }
}
