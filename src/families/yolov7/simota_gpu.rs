//! SimOTA in our kernels. It fills the table of owners that YOLOv5's loss kernel then reads.
//!
//! Every label has a slot for each level, rule and anchor, which holds a candidate or is empty. A *group* is the slots
//! of all labels for one of those.

use cubecl::prelude::*;

use super::simota::{MOST_PICKS, OVERLAP_MARGIN, OVERLAP_WEIGHT, SCORE_MARGIN, SimOta};
use crate::families::criteria_gpu::{label_box, shared_area};
use crate::families::ranking_gpu::{NOBODY, empty, holds, merge, offer, store};
use crate::families::yolov5::loss_gpu::{Cells, Level, RULES, cell, fits, predict, rules, slot};
use crate::gpu::compile::{Execution, LABELS, Output, Phase, Plan, Step};
use crate::gpu::kernel::reduce::workgroup_sum;
use crate::gpu::kernel::view::{Quad, Rows, THREADS, item, splat, workgroups};
use crate::gpu::loss::{LABEL, Loss, image_of};
use crate::gpu::runtime::launch::{Stored, launch, numbers};

/// Words of one label's two rankings of one group: by overlap, and by cost.
const RANKINGS: usize = 4 * MOST_PICKS;

numbers! {
    /// Where one level's logits lie.
    struct Head {
        pitch: usize,
        bias: usize,
        classes: usize,
        stride: usize,
        /// The labels that there is room for.
        room: usize,
    }
}

impl Loss for SimOta {
    fn plan(&self, plan: &mut Plan, outputs: &[Output]) {
        let (levels, classes) = (self.criterion.levels(plan, outputs), self.criterion.classes);
        let per_level = RULES * levels[0].anchors;
        let groups = levels.len() * per_level;
        let [candidates, rankings, picks, owners] =
            [8 * groups, RANKINGS * groups, MOST_PICKS, groups].map(|words| plan.scratch(move |it| words * it.labels));
        let matches = plan.partial(levels.len(), |_| 1);
        let head = move |level: Level, run: &Execution| {
            let (Rows { pitch, .. }, bias) = (run.view(level.output.logits).rows(1), run.at(level.output.bias).offset);
            Head { pitch, bias, classes, stride: level.stride, room: run.extent.labels }
        };
        let per_slot = move |run: &Execution| workgroups((per_level * run.extent.labels).div_ceil(THREADS));
        // SAFETY, for all launches: each thread has one slot or one label, within the room and the batch's labels.
        for &level in &levels {
            let logits = level.output.logits;
            plan.push(Step::new(Phase::Loss, [logits, candidates, rankings], move |gpu, run| unsafe {
                launch!(gpu, per_slot(run), THREADS, propose_kernel<Stored>(
                    [run.buffer(logits)], [run.at(level.output.bias).buffer], [run.working(LABELS)],
                    [run.at(level.sizes).buffer], mut [run.buffer(candidates)],
                    &level.cells(run), &head(level, run),
                ));
                launch!(gpu, per_slot(run), THREADS, rank_kernel<Stored>(
                    [run.buffer(logits)], [run.at(level.output.bias).buffer], [run.working(LABELS)],
                    [run.buffer(candidates)], mut [run.buffer(rankings)],
                    &level.cells(run), &head(level, run),
                ));
            }));
        }
        plan.push(Step::new(Phase::Loss, [rankings, picks], move |gpu, run| unsafe {
            launch!(gpu, workgroups(run.extent.labels.div_ceil(THREADS)), THREADS, pick_kernel(
                [run.working(LABELS)], [run.buffer(rankings)], mut [run.buffer(picks)],
                run.extent.images.batch, groups, run.extent.labels,
            ));
        }));
        for &level in &levels {
            let (logits, counts) = (level.output.logits, matches.place);
            plan.push(Step::new(Phase::Loss, [logits, candidates, picks, owners, counts], move |gpu, run| unsafe {
                launch!(gpu, per_slot(run), THREADS, award_kernel<Stored>(
                    [run.buffer(logits)], [run.at(level.output.bias).buffer], [run.working(LABELS)],
                    [run.buffer(candidates)], [run.buffer(picks)], mut [run.buffer(owners)],
                    &level.cells(run), &head(level, run),
                ));
                launch!(gpu, workgroups(1), THREADS, count_owned_kernel(
                    [run.working(LABELS)], [run.buffer(owners)], mut [run.buffer(counts)],
                    &level.cells(run), run.extent.labels,
                ));
            }));
        }
        self.criterion.plan_terms(plan, &levels, matches, Some(owners));
    }
}

/// One thread's slot.
#[derive(CubeType)]
struct Own {
    is_real: bool,
    label: usize,
    /// Where its label starts.
    start: usize,
    rule: usize,
    anchor: usize,
    slot: usize,
}

#[cube]
fn own(labels: &[u32], cells: &Cells, room: usize) -> Own {
    let (label, group) = (item() % room, item() / room);
    let (rule, anchor) = (group / cells.anchors, group % cells.anchors);
    let start = cells.batch + 1 + label * LABEL;
    let is_real = rule < RULES && start < labels[cells.batch] as usize;
    Own { is_real, label, start, rule, anchor, slot: slot(cells, rule, anchor, label, room) }
}

#[cube]
fn log_sigmoid(logit: f32) -> f32 {
    min(logit, 0.0) - (1.0 + (-logit.abs()).exp()).ln()
}

/// The logarithms of a class's score, and of one minus that.
#[cube]
fn log_scores(log_objectness: f32, logit: f32) -> (f32, f32) {
    let log = 0.5 * (log_objectness + log_sigmoid(logit));
    (log, max(1.0 - log.exp(), SCORE_MARGIN).ln())
}

/// Where the logits of an anchor in a cell start.
#[cube]
fn first_logit(image: usize, cell: usize, anchor: usize, cells: &Cells, head: &Head) -> usize {
    (image * cells.height * cells.width + cell) * head.pitch + anchor * (5 + head.classes)
}

/// A candidate is two vectors: its box in pixels; then its cell or -1, its cost if every class were wrong, and the
/// logarithm of its objectness.
#[cube]
fn propose_kernel<F: Float>(
    logits: &[F],
    biases: &[f32],
    labels: &[u32],
    sizes: &[f32],
    candidates: &mut [Quad],
    cells: &Cells,
    head: &Head,
) {
    let own = own(labels, cells, head.room);
    if own.is_real {
        let label = label_box(labels, own.start, cells.width, cells.height);
        let shift_x = 0.5 * (f32::cast_from(own.rule == 3) - f32::cast_from(own.rule == 1));
        let shift_y = 0.5 * (f32::cast_from(own.rule == 4) - f32::cast_from(own.rule == 2));
        let x = cell(label.extract(0usize) + shift_x, cells.width);
        let y = cell(label.extract(1usize) + shift_y, cells.height);
        let mut about = splat(-1.0);
        if (rules(label, x, y, cells) >> own.rule as u32) & 1 != 0 && fits(label, sizes, own.anchor, cells) {
            let first =
                first_logit(image_of(labels, own.start, cells.batch), y * cells.width + x, own.anchor, cells, head);
            let bias = head.bias + own.anchor * (5 + head.classes);
            let (predicted, _) =
                predict(logits, first, biases, bias, sizes, 2 * (cells.level * cells.anchors + own.anchor));
            let mut corner = splat(0.0);
            corner.insert(0usize, f32::cast_from(x));
            corner.insert(1usize, f32::cast_from(y));
            candidates[2 * own.slot] = (predicted + corner) * splat(f32::cast_from(head.stride));
            let log_objectness = log_sigmoid(f32::cast_from(logits[first + 4]) + biases[bias + 4]);
            let mut cost = 0.0f32;
            for class in 5..5 + head.classes {
                let (_, wrong) =
                    log_scores(log_objectness, f32::cast_from(logits[first + class]) + biases[bias + class]);
                cost -= wrong;
            }
            about.insert(0usize, f32::cast_from(y * cells.width + x));
            about.insert(1usize, cost);
            about.insert(2usize, log_objectness);
        }
        candidates[2 * own.slot + 1] = about;
    }
}

/// The overlap of the candidate in `slot` with the label at `start`, and what it costs that label.
#[cube]
#[allow(clippy::too_many_arguments)]
fn judge<F: Float>(
    logits: &[F],
    biases: &[f32],
    labels: &[u32],
    candidates: &[Quad],
    slot: usize,
    start: usize,
    image: usize,
    anchor: usize,
    cells: &Cells,
    head: &Head,
) -> (f32, f32) {
    let (predicted, about) = (candidates[2 * slot], candidates[2 * slot + 1]);
    let label = label_box(labels, start, cells.width * head.stride, cells.height * head.stride);
    let shared = shared_area(predicted, label);
    let areas = predicted.extract(2usize) * predicted.extract(3usize) + label.extract(2usize) * label.extract(3usize);
    let overlap = shared / max(areas - shared, 1e-30);
    let class = 5 + min(labels[start] as usize, head.classes - 1);
    let first = first_logit(image, usize::cast_from(about.extract(0usize)), anchor, cells, head);
    let logit = f32::cast_from(logits[first + class]) + biases[head.bias + anchor * (5 + head.classes) + class];
    let (right, wrong) = log_scores(about.extract(2usize), logit);
    (overlap, about.extract(1usize) + (wrong - right) - OVERLAP_WEIGHT * (overlap + OVERLAP_MARGIN).ln())
}

/// Each thread ranks, for its label, the candidates that its image has in its group.
#[cube]
fn rank_kernel<F: Float>(
    logits: &[F],
    biases: &[f32],
    labels: &[u32],
    candidates: &[Quad],
    rankings: &mut [u32],
    cells: &Cells,
    head: &Head,
) {
    let own = own(labels, cells, head.room);
    if own.is_real {
        let image = image_of(labels, own.start, cells.batch);
        let mut by_overlap = empty(MOST_PICKS);
        let mut by_cost = empty(MOST_PICKS);
        for start in range_stepped(labels[image] as usize, labels[image + 1] as usize, LABEL) {
            let other = own.slot - own.label + (start - cells.batch - 1) / LABEL;
            if candidates[2 * other + 1].extract(0usize) >= 0.0 {
                let (overlap, cost) =
                    judge(logits, biases, labels, candidates, other, own.start, image, own.anchor, cells, head);
                offer(&mut by_overlap, overlap, other as u32, MOST_PICKS);
                // Without the `max`, Windows' FXC folds the minus into an instruction that cannot take one.
                offer(&mut by_cost, max(-cost, f32::new(-3e38f32)), other as u32, MOST_PICKS);
            }
        }
        store(&by_overlap, rankings, own.slot * RANKINGS, MOST_PICKS);
        store(&by_cost, rankings, own.slot * RANKINGS + comptime!(RANKINGS / 2), MOST_PICKS);
    }
}

#[cube]
fn pick_kernel(labels: &[u32], rankings: &[u32], picks: &mut [u32], batch: usize, groups: usize, room: usize) {
    if batch + 1 + item() * LABEL < labels[batch] as usize {
        let mut by_overlap = empty(MOST_PICKS);
        let mut by_cost = empty(MOST_PICKS);
        for group in 0..groups {
            let start = (group * room + item()) * RANKINGS;
            merge(&mut by_overlap, rankings, start, MOST_PICKS);
            merge(&mut by_cost, rankings, start + comptime!(RANKINGS / 2), MOST_PICKS);
        }
        let mut sum = 0.0f32;
        #[unroll]
        for place in 0..MOST_PICKS {
            sum += max(by_overlap.scores[place], 0.0);
        }
        let count = max(usize::cast_from(sum), 1);
        #[unroll]
        for place in 0..MOST_PICKS {
            picks[item() * MOST_PICKS + place] = select(count > place, by_cost.ids[place], NOBODY);
        }
    }
}

/// A candidate that several labels have picked goes to the one that it costs least, of all in its image.
#[cube]
#[allow(clippy::too_many_arguments)]
fn award_kernel<F: Float>(
    logits: &[F],
    biases: &[f32],
    labels: &[u32],
    candidates: &[Quad],
    picks: &[u32],
    owners: &mut [u32],
    cells: &Cells,
    head: &Head,
) {
    let own = own(labels, cells, head.room);
    if own.is_real {
        let image = image_of(labels, own.start, cells.batch);
        let first = labels[image] as usize;
        let end = select(candidates[2 * own.slot + 1].extract(0usize) >= 0.0, labels[image + 1] as usize, 0);
        let mut pickers = 0u32;
        let mut owner = 0usize;
        for start in range_stepped(first, end, LABEL) {
            if holds(picks, (start - cells.batch - 1) / LABEL * MOST_PICKS, own.slot as u32, MOST_PICKS) {
                pickers += 1;
                owner = start;
            }
        }
        let mut least = f32::new(3e38f32);
        for start in range_stepped(first, select(pickers > 1, end, 0), LABEL) {
            let (_, cost) = judge(logits, biases, labels, candidates, own.slot, start, image, own.anchor, cells, head);
            owner = select(cost < least, start, owner);
            least = min(least, cost);
        }
        owners[own.slot] = owner as u32;
    }
}

#[cube]
fn count_owned_kernel(labels: &[u32], owners: &[u32], matches: &mut [f32], cells: &Cells, room: usize) {
    let mut count = 0u32;
    for label in range_stepped(UNIT_POS as usize, (labels[cells.batch] as usize - cells.batch - 1) / LABEL, THREADS) {
        for group in 0..RULES * cells.anchors {
            count += u32::cast_from(owners[slot(cells, 0, group, label, room)] != 0);
        }
    }
    let total = workgroup_sum(splat(f32::cast_from(count)), 1);
    if UNIT_POS == 0 {
        matches[cells.level] = total.extract(0usize);
    }
}
