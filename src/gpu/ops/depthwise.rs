//! Depthwise convolution and its gradients. Each thread keeps to four channels, and reads the f32 master weights.

use cubecl::prelude::*;

use super::routing;
use crate::gpu::compile::layout::Bundle;
use crate::gpu::compile::{Phase, Place, Plan, Step};
use crate::gpu::kernel::reduce::{Parts, add_parts, fold_rows};
use crate::gpu::kernel::sweep::{STREAMING_WORKGROUPS, Sweep, share, sweep};
use crate::gpu::kernel::view::{At, Four, Grid, Overflow, Quad, Rows, THREADS, View, load_if, splat};
use crate::gpu::runtime::launch::{Stored, launch};
use crate::gpu::runtime::{Buffer, Launcher};

/// For each row of taps in the weight gradient.
const WORKGROUPS: usize = 512;

pub fn forward(plan: &mut Plan, bundle: &Bundle, kernel: usize, z: Place) {
    let (from, offset) = (plan.value(bundle.input), bundle.weights);
    plan.push(Step::new(Phase::Depthwise, [from, z], move |gpu, run| {
        let weights = At { buffer: &run.buffers.parameters, offset };
        convolve(gpu, run.grid(z), kernel, run.view(from), weights, run.view(z), Direction::Forward);
    }));
}

pub fn backward(plan: &mut Plan, bundle: &Bundle, kernel: usize, gradient: Place) {
    let (input, offset, stride) = (plan.value(bundle.input), bundle.weights, bundle.stride);
    if bundle.trained {
        let scratch = plan.scratch(move |extent| scratch_floats(extent.images.over(stride), kernel, input.columns));
        plan.push(Step::new(Phase::Depthwise, [input, gradient, scratch], move |gpu, run| {
            let (views, total) =
                ([input, gradient].map(|it| run.view(it)), At { buffer: &run.learning().gradients, offset });
            weight_gradient(gpu, run.grid(input), kernel, views, run.buffer(scratch), total);
        }));
    }
    if plan.learns[bundle.input] {
        let (to, add) = routing::gradient(plan, bundle.input);
        plan.push(Step::new(Phase::Depthwise, [gradient, to].into_iter().chain(add.then_some(to)), move |gpu, run| {
            let weights = At { buffer: &run.buffers.parameters, offset };
            convolve(gpu, run.grid(to), kernel, run.view(gradient), weights, run.view(to), Direction::Backward { add });
        }));
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Forward,
    /// The data gradient is the same convolution with the taps reversed.
    Backward {
        add: bool,
    },
}

fn convolve(gpu: &Launcher, grid: Grid, kernel: usize, from: View, weights: At, to: View, direction: Direction) {
    let (count, sweep) = sweep(grid.pixels(), to.columns, STREAMING_WORKGROUPS);
    // SAFETY: a sweep stays within the pixels and columns, and taps outside the image are masked.
    unsafe {
        launch!(gpu, count, THREADS, depthwise_kernel<Stored>(
            [from], [weights.run(kernel * kernel * to.columns)], mut [to],
            &from.rows(4), &to.rows(4), &sweep, &Overflow::of(gpu.format),
            weights.offset / 4, grid.height, grid.width,
            u32::from(direction != Direction::Forward), u32::from(direction == Direction::Backward { add: true }),
            const kernel,
        ));
    }
}

// Coordinates left of or above the image wrap around to huge numbers, so one comparison tests both edges.
#[cube]
#[allow(clippy::too_many_arguments)]
fn depthwise_kernel<F: Float>(
    from: &[Vector<F, Four>],
    weights: &[Quad],
    to: &mut [Vector<F, Four>],
    from_rows: &Rows,
    to_rows: &Rows,
    sweep: &Sweep,
    overflow: &Overflow,
    offset: usize,
    height: usize,
    width: usize,
    reversed: u32,
    add: u32,
    #[comptime] kernel: usize,
) {
    let share = share(sweep);
    let (reach, last) = (comptime!(kernel / 2), comptime!(kernel * kernel - 1));
    // A larger window's weights would not fit the registers.
    let unroll = comptime!(kernel <= 3);
    for pixel in range_stepped(share.first, share.end, share.step) {
        let (y, x) = (pixel / width % height, pixel % width);
        let index = to_rows.at(pixel, share.column);
        let mut sum = Quad::cast_from(load_if(add != 0, &*to, index));
        let mut largest = splat(0.0);
        #[unroll(unroll)]
        for ky in 0..kernel {
            #[unroll]
            for kx in 0..kernel {
                let inside = y + ky - reach < height && x + kx - reach < width;
                let near = pixel + ky * width + kx - reach * (width + 1);
                let value = Quad::cast_from(load_if(inside, from, from_rows.at(near, share.column)));
                let tap = select(reversed != 0, last - (ky * kernel + kx), ky * kernel + kx);
                sum = fma(value, weights[offset + tap * sweep.columns + share.column], sum);
                largest = max(largest, value.abs());
            }
        }
        to[index] = Vector::cast_from(overflow.mark(sum, largest));
    }
}

fn scratch_floats(grid: Grid, kernel: usize, channels: usize) -> usize {
    sweep(grid.pixels(), channels, WORKGROUPS).0[1] * kernel * kernel * channels
}

/// Adds to `total`, given the input and the output's gradient.
fn weight_gradient(
    gpu: &Launcher,
    grid: Grid,
    kernel: usize,
    [input, gradient]: [View; 2],
    scratch: &Buffer,
    total: At,
) {
    let ([across, down, _], sweep) = sweep(grid.pixels(), input.columns, WORKGROUPS);
    // A workgroup takes a row of taps, if their sums fit in the least shared memory that a device may have.
    let taps = if kernel <= 3 { kernel } else { 1 };
    // SAFETY: as above, and each workgroup writes its own taps within `scratch_floats`.
    unsafe {
        launch!(gpu, [across, down, kernel * kernel / taps], THREADS, depthwise_weights_kernel<Stored>(
            [input], [gradient], mut [scratch],
            &input.rows(4), &gradient.rows(4), &sweep,
            grid.height, grid.width,
            const kernel, const taps,
        ));
    }
    let (rows, columns) = (kernel * kernel, input.columns);
    add_parts(gpu, scratch, Parts { count: down, size: rows * columns, pitch: columns, rows, columns }, total);
}

#[cube]
#[allow(clippy::too_many_arguments)]
fn depthwise_weights_kernel<F: Float>(
    input: &[Vector<F, Four>],
    gradient: &[Vector<F, Four>],
    parts: &mut [Quad],
    input_rows: &Rows,
    gradient_rows: &Rows,
    sweep: &Sweep,
    height: usize,
    width: usize,
    #[comptime] kernel: usize,
    #[comptime] taps: usize,
) {
    let share = share(sweep);
    let (reach, first_tap) = (comptime!(kernel / 2), CUBE_POS_Z as usize * taps);
    let (ky, first_kx) = (first_tap / kernel, first_tap % kernel);
    let mut sums = Array::<Quad>::new(taps);
    #[unroll]
    for i in 0..taps {
        sums[i] = splat(0.0);
    }
    for pixel in range_stepped(share.first, share.end, share.step) {
        let (y, x) = (pixel / width % height, pixel % width);
        let own = Quad::cast_from(gradient[gradient_rows.at(pixel, share.column)]);
        #[unroll]
        for i in 0..taps {
            let kx = first_kx + i;
            let inside_y = y + ky - reach < height;
            let inside_x = x + kx - reach < width;
            let near = pixel + ky * width + kx - reach * (width + 1);
            let value = load_if(inside_y && inside_x, input, input_rows.at(near, share.column));
            sums[i] = fma(own, Quad::cast_from(value), sums[i]);
        }
    }
    // `[tap][row of threads][column]`
    let mut shared = Shared::<[Quad]>::new_slice(comptime!(taps * THREADS));
    let thread = UNIT_POS as usize;
    #[unroll]
    for i in 0..taps {
        shared[comptime!(i * THREADS) + thread] = sums[i];
    }
    fold_rows(&mut shared, share.step, sweep.group_columns, taps);
    let column = CUBE_POS_X as usize * sweep.group_columns + thread;
    if thread < sweep.group_columns && column < sweep.columns {
        #[unroll]
        for i in 0..taps {
            let tap = CUBE_POS_Y as usize * comptime!(kernel * kernel) + first_tap + i;
            parts[tap * sweep.columns + column] = shared[comptime!(i * THREADS) + thread];
        }
    }
}

#[cfg(test)]
pub fn check(
    queue: &crate::gpu::runtime::Queue,
    grid: Grid,
    channels: usize,
    kernel: usize,
) -> crate::error::Result<crate::gpu::kernel::check::Difference> {
    use crate::gpu::kernel::check::{Guarded, added, compare_floats, differentiate, gradient_of, image, noise, tensor};
    let [input, gradient] = [1, 2].map(|seed| noise(seed, grid.pixels() * channels));
    let weights = noise(3, kernel * kernel * channels);
    let (leaf, filters) = (image(&input, grid), tensor(&weights, [kernel, kernel, 1, channels]));
    let twin = crate::tensor::ops::depthwise::twin(leaf.clone(), filters.clone().permute([3, 2, 0, 1]));
    let (output, gradients) = differentiate(twin, &gradient);
    let guarded = |values| Guarded::new(queue, values, channels);
    let (x, dx, y, dy) = (guarded(&input)?, guarded(&input)?, guarded(&input)?, guarded(&gradient)?);
    let (master, scratch) = (queue.upload(&weights)?, queue.allocate(4 * scratch_floats(grid, kernel, channels))?);
    let at = At { buffer: &master, offset: 0 };
    queue.launch(|gpu| {
        convolve(gpu, grid, kernel, x.view(), at, y.view(), Direction::Forward);
        convolve(gpu, grid, kernel, dy.view(), at, dx.view(), Direction::Backward { add: true });
        weight_gradient(gpu, grid, kernel, [x.view(), dy.view()], &scratch, at);
    })?;
    let of_weights = compare_floats(queue, &master, &added(&weights, &gradient_of(&filters, &gradients)))?;
    Ok(y.compare(&output)?.worse(dx.compare(&added(&input, &gradient_of(&leaf, &gradients)))?).worse(of_weights))
}
