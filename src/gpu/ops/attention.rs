//! Self-attention and its gradient, as small matrix products around a softmax.
//!
//! The weights are kept in f32 as `[image, head, key's cell, query's cell]`.

use cubecl::prelude::*;

use super::routing;
use crate::gpu::compile::{Phase, Place, Plan, Step};
use crate::gpu::kernel::matmul::{Operand, SIDE, corner, multiply};
use crate::gpu::kernel::view::{Four, Grid, Quad, Rows, THREADS, View, load_if, splat, workgroups};
use crate::gpu::runtime::launch::{Stored, launch, numbers};
use crate::gpu::runtime::{Buffer, Launcher};
use crate::net::graph::{Attention, NodeId};

fn weights(plan: &mut Plan, id: NodeId, sizes: Attention) -> Place {
    let stride = plan.graph.nodes[id].stride;
    plan.scratch(move |extent| floats(extent.images.over(stride), sizes))
}

fn floats(grid: Grid, sizes: Attention) -> usize {
    grid.batch * sizes.heads * (grid.height * grid.width).pow(2)
}

pub fn forward(plan: &mut Plan, id: NodeId, sizes: Attention) {
    let (from, to, weights) = (plan.value(plan.graph.nodes[id].inputs[0]), plan.value(id), weights(plan, id, sizes));
    plan.kept[id] = Some(weights);
    plan.push(Step::new(Phase::Attention, [from, to, weights], move |gpu, run| {
        attend(gpu, run.grid(to), sizes, run.view(from), run.buffer(weights), run.view(to));
    }));
}

pub fn backward(plan: &mut Plan, id: NodeId, sizes: Attention, gradient: Place) {
    let (input, Some(kept)) = (plan.graph.nodes[id].inputs[0], plan.kept[id]) else { return };
    let (from, to, scratch) = (plan.value(input), routing::whole_gradient(plan, input), weights(plan, id, sizes));
    plan.push(Step::new(Phase::Attention, [from, gradient, to, to, kept, scratch], move |gpu, run| {
        let (views, buffers) = ([from, gradient, to].map(|it| run.view(it)), [kept, scratch].map(|it| run.buffer(it)));
        attend_backward(gpu, run.grid(to), sizes, views, buffers);
    }));
}

/// One matrix `[cell][channel]` for each head.
#[derive(Clone, Copy)]
struct Heads<'a> {
    /// The first head's.
    first: View<'a>,
    /// Columns from one head to the next.
    step: usize,
}

impl<'a> Heads<'a> {
    fn whole(view: View<'a>, sizes: Attention) -> Self {
        let step = view.columns / sizes.heads;
        Self { first: View { columns: step, ..view }, step }
    }

    /// The queries, keys and values of an input, with their padding.
    fn split(view: View<'a>, sizes: Attention, lanes: usize) -> [Self; 3] {
        let (step, key) = (view.columns / sizes.heads, sizes.key.next_multiple_of(lanes));
        let part = |(start, columns)| Self { first: View { offset: view.offset + start, columns, ..view }, step };
        [(0, key), (key, key), (2 * key, step - 2 * key)].map(part)
    }
}

numbers! {
    struct Sizes {
        /// Images times heads.
        matrices: usize,
        heads: usize,
        cells: usize,
        /// Squares of the result, down and across.
        down: usize,
        across: usize,
        channels: usize,
        scale: f32,
    }
}

impl Sizes {
    fn new(grid: Grid, sizes: Attention, columns: usize, channels: usize, scale: f32) -> Self {
        let (heads, cells) = (sizes.heads, grid.height * grid.width);
        let (down, across) = (cells.div_ceil(SIDE), columns.div_ceil(SIDE));
        Self { matrices: grid.batch * heads, heads, cells, down, across, channels, scale }
    }
}

fn attend(gpu: &Launcher, grid: Grid, sizes: Attention, from: View, weights: &Buffer, to: View) {
    let [queries, keys, values] = Heads::split(from, sizes, gpu.format.lanes());
    compare(gpu, grid, sizes, [keys, queries], sizes.scale(), weights);
    softmax(gpu, grid, sizes, weights, None);
    mix(gpu, grid, sizes, (weights, Over::Keys), values, 1.0, (Heads::whole(to, sizes), false));
}

/// Adds to the input's gradient `to`.
fn attend_backward(
    gpu: &Launcher,
    grid: Grid,
    sizes: Attention,
    [from, gradient, to]: [View; 3],
    [weights, scratch]: [&Buffer; 2],
) {
    let [[queries, keys, values], [to_queries, to_keys, to_values]] =
        [from, to].map(|view| Heads::split(view, sizes, gpu.format.lanes()));
    let gradient = Heads::whole(gradient, sizes);
    mix(gpu, grid, sizes, (weights, Over::Queries), gradient, 1.0, (to_values, true));
    compare(gpu, grid, sizes, [values, gradient], 1.0, scratch);
    softmax(gpu, grid, sizes, scratch, Some(weights));
    mix(gpu, grid, sizes, (scratch, Over::Keys), keys, sizes.scale(), (to_queries, true));
    mix(gpu, grid, sizes, (scratch, Over::Queries), queries, sizes.scale(), (to_keys, true));
}

/// This workgroup's matrix, and its square's first row and column.
#[cube]
fn square(sizes: &Sizes) -> (usize, usize, usize) {
    let matrix = CUBE_POS / (sizes.down * sizes.across);
    (matrix, CUBE_POS / sizes.across % sizes.down * SIDE, CUBE_POS % sizes.across * SIDE)
}

/// Where a matrix of [`Heads`] starts. A spare workgroup gets the last.
#[cube]
fn start(rows: &Rows, step: usize, matrix: usize, sizes: &Sizes) -> usize {
    let matrix = min(matrix, sizes.matrices - 1);
    rows.at(matrix / sizes.heads * sizes.cells, matrix % sizes.heads * step)
}

/// `to[j][i] = scale * left[j] . right[i]`.
fn compare(gpu: &Launcher, grid: Grid, sizes: Attention, [left, right]: [Heads; 2], scale: f32, to: &Buffer) {
    let sizes = Sizes::new(grid, sizes, grid.height * grid.width, left.first.columns, scale);
    // SAFETY: loads and stores are masked by the cells, the channels and the number of matrices.
    unsafe {
        launch!(gpu, workgroups(sizes.matrices * sizes.down * sizes.across), THREADS, compare_kernel<Stored>(
            [left.first.buffer], [right.first.buffer], mut [to],
            &left.first.rows(1), &right.first.rows(1), &sizes,
            left.step, right.step, 1usize,
        ));
    }
    gpu.count_flops(2 * sizes.matrices * sizes.cells * sizes.cells * sizes.channels);
}

#[cube]
#[allow(clippy::too_many_arguments)]
fn compare_kernel<F: Float>(
    left_values: &[F],
    right_values: &[F],
    to: &mut [f32],
    left_rows: &Rows,
    right_rows: &Rows,
    sizes: &Sizes,
    left_step: usize,
    right_step: usize,
    term_step: usize,
) {
    let (matrix, first_row, first_column) = square(sizes);
    let offset = start(left_rows, left_step, matrix, sizes);
    let left = Operand { offset, outer_step: left_rows.pitch, term_step, first: first_row, end: sizes.cells };
    let offset = start(right_rows, right_step, matrix, sizes);
    let right = Operand { offset, outer_step: right_rows.pitch, term_step, first: first_column, end: sizes.cells };
    let sums = multiply::<F, F>(left_values, &left, right_values, &right, sizes.channels, sizes.channels);
    let (down, across) = corner();
    #[unroll]
    for i in 0..16usize {
        let (row, column) = (first_row + down + comptime!(i / 4), first_column + across + comptime!(i % 4));
        if matrix < sizes.matrices && row < sizes.cells && column < sizes.cells {
            let sum = sums[comptime!(i / 4)].extract(comptime!(i % 4));
            to[(matrix * sizes.cells + row) * sizes.cells + column] = sum * sizes.scale;
        }
    }
}

/// The cells that a product with the weights sums over.
#[derive(Clone, Copy, PartialEq)]
enum Over {
    Keys,
    Queries,
}

/// `to = scale * weights x values`, or adds that.
fn mix(
    gpu: &Launcher,
    grid: Grid,
    sizes: Attention,
    (weights, over): (&Buffer, Over),
    values: Heads,
    scale: f32,
    (to, add): (Heads, bool),
) {
    let sizes = Sizes::new(grid, sizes, to.first.columns, to.first.columns, scale);
    let [outer_step, term_step] = if over == Over::Keys { [1, sizes.cells] } else { [sizes.cells, 1] };
    // SAFETY: loads and stores are masked by the cells, the channels and the number of matrices.
    unsafe {
        launch!(gpu, workgroups(sizes.matrices * sizes.down * sizes.across), THREADS, mix_kernel<Stored>(
            [weights], [values.first.buffer], mut [to.first.buffer],
            &values.first.rows(1), &to.first.rows(4), &sizes,
            outer_step, term_step, values.step, to.step / 4, 1usize, u32::from(add),
        ));
    }
    gpu.count_flops(2 * sizes.matrices * sizes.cells * sizes.cells * sizes.channels);
}

#[cube]
#[allow(clippy::too_many_arguments)]
fn mix_kernel<F: Float>(
    weights: &[f32],
    values: &[F],
    to: &mut [Vector<F, Four>],
    value_rows: &Rows,
    to_rows: &Rows,
    sizes: &Sizes,
    outer_step: usize,
    term_step: usize,
    value_step: usize,
    to_step: usize,
    channel_step: usize,
    add: u32,
) {
    let (matrix, first_row, first_column) = square(sizes);
    let offset = min(matrix, sizes.matrices - 1) * sizes.cells * sizes.cells;
    let left = Operand { offset, outer_step, term_step, first: first_row, end: sizes.cells };
    let offset = start(value_rows, value_step, matrix, sizes);
    let right = Operand {
        offset,
        outer_step: channel_step,
        term_step: value_rows.pitch,
        first: first_column,
        end: sizes.channels,
    };
    let sums = multiply::<f32, F>(weights, &left, values, &right, sizes.cells, sizes.cells);
    let (down, across) = corner();
    #[unroll]
    for i in 0..4usize {
        let (row, column) = (first_row + down + i, first_column + across);
        if matrix < sizes.matrices && row < sizes.cells && column < sizes.channels {
            let index = start(to_rows, to_step, matrix, sizes) + row * to_rows.pitch + column / 4;
            let old = Quad::cast_from(load_if(add != 0, &*to, index));
            to[index] = Vector::cast_from(fma(sums[i], splat(sizes.scale), old));
        }
    }
}

/// Queries in a workgroup of the softmax. Its other threads share their keys.
const QUERIES: usize = 32;

/// The softmax over the keys, in place. Given that softmax's `weights`, takes their gradient back through it instead.
fn softmax(gpu: &Launcher, grid: Grid, sizes: Attention, values: &Buffer, weights: Option<&Buffer>) {
    let cells = grid.height * grid.width;
    let queries = grid.batch * sizes.heads * cells;
    // SAFETY: each thread keeps to one query's column, and spare threads have no keys.
    unsafe {
        launch!(gpu, workgroups(queries.div_ceil(QUERIES)), THREADS, softmax_kernel(
            mut [values], [weights.unwrap_or(values)],
            queries, cells,
            const weights.is_some(),
        ));
    }
}

#[cube]
fn softmax_kernel(values: &mut [f32], weights: &[f32], queries: usize, cells: usize, #[comptime] backward: bool) {
    let (thread, slices) = (UNIT_POS as usize, comptime!(THREADS / QUERIES));
    let query = CUBE_POS * QUERIES + thread % QUERIES;
    let first = query / cells * cells * cells + query % cells;
    let keys = select(query < queries, cells, 0);
    let mut largest = f32::new(-1e30f32);
    let mut sum = 0.0f32;
    for key in range_stepped(thread / QUERIES, keys, slices) {
        let value = values[first + key * cells];
        if comptime!(backward) {
            sum += value * weights[first + key * cells];
        } else {
            let top = max(largest, value);
            sum = sum * (largest - top).exp() + (value - top).exp();
            largest = top;
        }
    }
    let mut shared = Shared::<[f32]>::new_slice(comptime!(2 * THREADS));
    shared[thread] = sum;
    shared[THREADS + thread] = largest;
    sync_cube();
    for slice in 0..slices {
        largest = max(largest, shared[THREADS + slice * QUERIES + thread % QUERIES]);
    }
    let mut total = 0.0f32;
    for slice in 0..slices {
        let other = slice * QUERIES + thread % QUERIES;
        total += shared[other] * (shared[THREADS + other] - largest).exp();
    }
    for key in range_stepped(thread / QUERIES, keys, slices) {
        let index = first + key * cells;
        if comptime!(backward) {
            values[index] = weights[index] * (values[index] - total);
        } else {
            values[index] = (values[index] - largest).exp() / total;
        }
    }
}

/// `sizes` must be whole vectors.
#[cfg(test)]
pub fn check(
    queue: &crate::gpu::runtime::Queue,
    grid: Grid,
    sizes: Attention,
) -> crate::error::Result<crate::gpu::kernel::check::Difference> {
    use crate::gpu::kernel::check::{Guarded, added, differentiate, gradient_of, image, noise};
    let [inputs, outputs] = [2 * sizes.key + sizes.value, sizes.value].map(|each| sizes.heads * each);
    let input: Vec<_> = noise(1, grid.pixels() * inputs).iter().map(|value| 4.0 * value).collect();
    let (gradient, leaf) = (noise(2, grid.pixels() * outputs), image(&input, grid));
    let (output, gradients) = differentiate(crate::tensor::ops::attention::twin(leaf.clone(), sizes), &gradient);
    let before = noise(3, input.len());
    let (x, dx) = (Guarded::new(queue, &input, inputs)?, Guarded::new(queue, &before, inputs)?);
    let (y, dy) = (Guarded::new(queue, &gradient, outputs)?, Guarded::new(queue, &gradient, outputs)?);
    let (weights, scratch) = (queue.allocate(4 * floats(grid, sizes))?, queue.allocate(4 * floats(grid, sizes))?);
    queue.launch(|gpu| {
        attend(gpu, grid, sizes, x.view(), &weights, y.view());
        attend_backward(gpu, grid, sizes, [x.view(), dy.view(), dx.view()], [&weights, &scratch]);
    })?;
    Ok(y.compare(&output)?.worse(dx.compare(&added(&before, &gradient_of(&leaf, &gradients)))?))
}
