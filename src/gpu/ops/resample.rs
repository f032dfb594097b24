//! Operations that move values about: copies, upsampling and pooling, with their gradients.

use cubecl::prelude::*;

use super::routing;
use crate::error::Result;
use crate::gpu::compile::{Phase, Place, Plan, Step};
use crate::gpu::kernel::check::{Difference, Guarded, added, differentiate, gradient_of, image, noise};
use crate::gpu::kernel::view::{Four, Grid, Quad, Rows, THREADS, View, item, load_if, splat, workgroups};
use crate::gpu::runtime::launch::{Stored, launch};
use crate::gpu::runtime::{Buffer, Launcher, Queue};
use crate::net::graph::{NodeId, Pool};
use crate::tensor::ops::resample as twin;

fn plan_resample(plan: &mut Plan, source: Source, from: Place, (to, add): (Place, bool), kept: Option<Place>) {
    plan.push(Step::new(Phase::Moving, [from, to].into_iter().chain(kept), move |gpu, run| {
        resample(gpu, source, run.grid(to), run.view(from), run.view(to), kept.map(|it| run.buffer(it)), add);
    }));
}

pub fn copy(plan: &mut Plan, from: Place, to: Place, add: bool) {
    plan_resample(plan, Source::Same, from, (to, add), None);
}

/// Sets a whole tensor to zero.
pub fn clear(plan: &mut Plan, place: Place) {
    plan.push(Step::new(Phase::Moving, [place], move |gpu, run| {
        clear_buffer(gpu, run.buffer(place), run.tensors[place.tensor].bytes(run.extent));
    }));
}

pub fn upsample(plan: &mut Plan, id: NodeId) {
    let (from, to) = (plan.value(plan.graph.nodes[id].inputs[0]), plan.value(id));
    plan_resample(plan, Source::Coarser, from, (to, false), None);
}

pub fn upsample_backward(plan: &mut Plan, id: NodeId, gradient: Place) {
    let to = routing::gradient(plan, plan.graph.nodes[id].inputs[0]);
    plan_resample(plan, Source::Finer, gradient, to, None);
}

pub fn pool(plan: &mut Plan, id: NodeId, pool: Pool) {
    let node = &plan.graph.nodes[id];
    let (from, to) = (plan.value(node.inputs[0]), plan.value(id));
    match pool {
        Pool::Centred(size) => {
            plan.kept[id] = Some(plan.cells(node.stride, to.columns, size_of::<u32>()));
            plan_resample(plan, Source::Largest(size), from, (to, false), plan.kept[id]);
        }
        Pool::Halving | Pool::ZeroPadded => plan.push(Step::new(Phase::Moving, [from, to], move |gpu, run| {
            pair_pool(gpu, pool, run.grid(from), run.view(from), None, run.view(to), false);
        })),
    }
}

pub fn pool_backward(plan: &mut Plan, id: NodeId, pool: Pool, gradient: Place) {
    let input = plan.graph.nodes[id].inputs[0];
    let (from, (to, add)) = (plan.value(input), routing::gradient(plan, input));
    match pool {
        Pool::Centred(size) => plan_resample(plan, Source::PoolGradient(size), gradient, (to, add), plan.kept[id]),
        Pool::Halving | Pool::ZeroPadded => {
            plan.push(Step::new(Phase::Moving, [from, gradient, to], move |gpu, run| {
                pair_pool(gpu, pool, run.grid(from), run.view(from), Some(run.view(gradient)), run.view(to), add);
            }))
        }
    }
}

/// Where each result comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Source {
    /// The same pixel.
    Same,
    /// The pixel under it in a grid half as fine: upsampling.
    Coarser,
    /// The sum of the four over it in a grid twice as fine: the gradient of upsampling.
    Finer,
    /// The largest in a window of this size.
    Largest(usize),
    /// The sum of those whose window chose it: the gradient of `Largest`.
    PoolGradient(usize),
}

/// Fills `to`, whose pixels are `grid`, or adds to it. Pooling keeps its choices in `choices`, one u32 per value.
fn resample(gpu: &Launcher, source: Source, grid: Grid, from: View, to: View, choices: Option<&Buffer>, add: bool) {
    let columns = to.columns / 4;
    // SAFETY: one thread per vector of the grid, and windows are cut off at its edges.
    unsafe {
        launch!(gpu, workgroups((grid.pixels() * columns).div_ceil(THREADS)), THREADS, resample_kernel<Stored>(
            [from], mut [to], mut [choices.map_or(to, |choices| View::dense(choices, to.columns))],
            &from.rows(4), &to.rows(4),
            grid.pixels(), grid.height, grid.width, columns, u32::from(add),
            const source,
        ));
    }
}

#[cube]
#[allow(clippy::too_many_arguments)]
fn resample_kernel<F: Float>(
    from: &[Vector<F, Four>],
    to: &mut [Vector<F, Four>],
    choices: &mut [Vector<u32, Four>],
    from_rows: &Rows,
    to_rows: &Rows,
    pixels: usize,
    height: usize,
    width: usize,
    columns: usize,
    add: u32,
    #[comptime] source: Source,
) {
    let pixel = item() / columns;
    let column = item() - pixel * columns;
    if pixel < pixels {
        let line = pixel / width;
        let x = pixel - line * width;
        let mut value = splat(0.0);
        if comptime!(source == Source::Same) {
            value = Vector::cast_from(from[from_rows.at(pixel, column)]);
        } else if comptime!(source == Source::Coarser) {
            value = Vector::cast_from(from[from_rows.at(line / 2 * (width / 2) + x / 2, column)]);
        } else if comptime!(source == Source::Finer) {
            #[unroll]
            for i in 0..4usize {
                let fine = (2 * line + comptime!(i / 2)) * 2 * width + 2 * x + comptime!(i % 2);
                value += Quad::cast_from(from[from_rows.at(fine, column)]);
            }
        } else {
            let size = comptime!(match source {
                Source::Largest(size) | Source::PoolGradient(size) => size,
                Source::Same | Source::Coarser | Source::Finer => 1,
            });
            let pooling = comptime!(matches!(source, Source::Largest(_)));
            let reach = comptime!(size / 2);
            let y = line % height;
            let mut choice = Vector::<u32, Four>::new(pixel as u32);
            if comptime!(pooling) {
                value = splat(f32::MIN);
            }
            for near_y in max(y, reach) - reach..min(y + reach + 1, height) {
                #[unroll]
                for i in 0..size {
                    // Clamping repeats an edge pixel, which changes no maximum. It keeps the loads free of branches.
                    let near_x = min(max(x + i, reach) - reach, width - 1);
                    let near = (line - y + near_y) * width + near_x;
                    let candidate = Quad::cast_from(from[from_rows.at(near, column)]);
                    if comptime!(pooling) {
                        // The first of equal values wins, as in PyTorch.
                        let wins = candidate.greater_than(&value);
                        value = select_many(wins, candidate, value);
                        choice = select_many(wins, Vector::new(near as u32), choice);
                    } else {
                        let chosen = choices[near * columns + column].equal(&choice);
                        let counted = select(near_x + reach == x + i, candidate, splat(0.0));
                        value += select_many(chosen, counted, splat(0.0));
                    }
                }
            }
            if comptime!(pooling) {
                choices[item()] = choice;
            }
        }
        let index = to_rows.at(pixel, column);
        if add != 0 {
            value += Quad::cast_from(to[index]);
        }
        to[index] = Vector::cast_from(value);
    }
}

/// A max pool of 2 x 2 pixels of `grid`. With the output's `gradient`, it gives the input's instead.
fn pair_pool(gpu: &Launcher, pool: Pool, grid: Grid, input: View, gradient: Option<View>, to: View, add: bool) {
    let (stride, columns, other) =
        (if pool == Pool::Halving { 2 } else { 1 }, to.columns / 4, gradient.unwrap_or(input));
    let count = if gradient.is_some() { grid } else { grid.over(stride) }.pixels() * columns;
    // SAFETY: one thread per vector of the result, and windows are masked at the grid's edges.
    unsafe {
        launch!(gpu, workgroups(count.div_ceil(THREADS)), THREADS, pair_pool_kernel<Stored>(
            [input], [other], mut [to],
            &input.rows(4), &other.rows(4), &to.rows(4),
            count, grid.height, grid.width, columns, u32::from(add),
            const stride, const gradient.is_some(),
        ));
    }
}

/// The largest of the window whose top left is the pixel `x` of `line`, and the first place in it that has it.
#[cube]
fn pair_winner<F: Float>(
    input: &[Vector<F, Four>],
    rows: &Rows,
    line: usize,
    x: usize,
    column: usize,
    height: usize,
    width: usize,
) -> (Quad, Vector<u32, Four>) {
    let mut largest = Quad::cast_from(input[rows.at(line * width + x, column)]);
    let mut winner = Vector::<u32, Four>::new(0u32);
    #[unroll]
    for i in 1..4usize {
        let inside = line % height + comptime!(i / 2) < height && x + comptime!(i % 2) < width;
        let index = rows.at((line + comptime!(i / 2)) * width + x + comptime!(i % 2), column);
        let candidate = Quad::cast_from(load_if(inside, input, index));
        let wins = candidate.greater_than(&largest);
        largest = select_many(wins, candidate, largest);
        winner = select_many(wins, Vector::new(comptime!(i as u32)), winner);
    }
    (largest, winner)
}

#[cube]
#[allow(clippy::too_many_arguments)]
fn pair_pool_kernel<F: Float>(
    input: &[Vector<F, Four>],
    gradient: &[Vector<F, Four>],
    to: &mut [Vector<F, Four>],
    input_rows: &Rows,
    gradient_rows: &Rows,
    to_rows: &Rows,
    count: usize,
    height: usize,
    width: usize,
    columns: usize,
    add: u32,
    #[comptime] stride: usize,
    #[comptime] backward: bool,
) {
    let pixel = item() / columns;
    let column = item() - pixel * columns;
    let narrow = width / stride;
    if item() < count {
        let mut value = Quad::cast_from(load_if(add != 0, &*to, to_rows.at(pixel, column)));
        if comptime!(backward) {
            let (line, x) = (pixel / width, pixel % width);
            // The windows that hold this pixel: one at stride 2, and up to four at stride 1.
            #[unroll]
            for i in 0..comptime!(4 / (stride * stride)) {
                let down = line % stride + comptime!(i / 2);
                let across = x % stride + comptime!(i % 2);
                if down <= line % height && across <= x {
                    let (_, winner) = pair_winner(input, input_rows, line - down, x - across, column, height, width);
                    let window = (line - down) / stride * narrow + (x - across) / stride;
                    let won = winner.equal(&Vector::new((2 * down + across) as u32));
                    value += select_many(won, Quad::cast_from(gradient[gradient_rows.at(window, column)]), splat(0.0));
                }
            }
        } else {
            let (line, x) = (pixel / narrow * stride, pixel % narrow * stride);
            let (largest, _) = pair_winner(input, input_rows, line, x, column, height, width);
            value = largest;
        }
        to[to_rows.at(pixel, column)] = Vector::cast_from(value);
    }
}

/// Sets the first `bytes` of `buffer` to zero, rounded up to 16.
pub fn clear_buffer(gpu: &Launcher, buffer: &Buffer, bytes: usize) {
    let count = bytes.div_ceil(16);
    // SAFETY: buffers are allocated in multiples of 16 bytes.
    unsafe {
        launch!(gpu, workgroups(count.div_ceil(THREADS)), THREADS, clear_kernel(
            mut [buffer],
            count,
        ))
    }
}

#[cube]
fn clear_kernel(buffer: &mut [Quad], count: usize) {
    if item() < count {
        buffer[item()] = splat(0.0);
    }
}

/// A copy, upsampling and every kind of max pool against their twins, each with its gradient.
pub fn check(queue: &Queue, coarse: Grid, channels: usize, window: usize) -> Result<Difference> {
    type Kernel<'a> = &'a dyn Fn(&Launcher, [View; 2], Option<View>);
    let fine = Grid { height: 2 * coarse.height, width: 2 * coarse.width, ..coarse };
    let choices = queue.allocate(4 * coarse.pixels() * channels)?;
    // The kernel gets the input and where to write, and for the backward pass the output's gradient.
    let check = |[from, to]: [Grid; 2], kernel: Kernel, twin: &dyn Fn(_) -> _| -> Result<Difference> {
        let (input, gradient) = (noise(1, from.pixels() * channels), noise(2, to.pixels() * channels));
        let leaf = image(&input, from);
        let (output, gradients) = differentiate(twin(leaf.clone()), &gradient);
        let guarded = |values| Guarded::new(queue, values, channels);
        let (x, dx, y, dy) = (guarded(&input)?, guarded(&input)?, guarded(&gradient)?, guarded(&gradient)?);
        queue.launch(|gpu| {
            kernel(gpu, [x.view(), y.view()], None);
            kernel(gpu, [x.view(), dx.view()], Some(dy.view()));
        })?;
        Ok(y.compare(&output)?.worse(dx.compare(&added(&input, &gradient_of(&leaf, &gradients)))?))
    };
    let moved = |sources: [Source; 2], to: Grid, twin: &dyn Fn(_) -> _| {
        let kernel: Kernel = &|gpu, [x, out], dy| match dy {
            None => resample(gpu, sources[0], to, x, out, Some(&choices), false),
            Some(dy) => resample(gpu, sources[1], coarse, dy, out, Some(&choices), true),
        };
        check([coarse, to], kernel, twin)
    };
    let paired = |pool: Pool, from: Grid| {
        let kernel: Kernel = &|gpu, [x, out], dy| pair_pool(gpu, pool, from, x, dy, out, dy.is_some());
        check([from, coarse], kernel, &|x| twin::max_pool(x, pool))
    };
    let centred = [Source::Largest(window), Source::PoolGradient(window)];
    Ok(moved([Source::Same; 2], coarse, &|x| x)?
        .worse(moved([Source::Coarser, Source::Finer], fine, &twin::upsample)?)
        .worse(moved(centred, coarse, &|x| twin::max_pool(x, Pool::Centred(window)))?)
        .worse(paired(Pool::Halving, fine)?)
        .worse(paired(Pool::ZeroPadded, coarse)?))
}
