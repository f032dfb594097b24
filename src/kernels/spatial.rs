//! Kernels that move values about: the input, copies, upsampling and pooling, with their gradients.

use cubecl::prelude::*;

use super::view::{Four, Grid, Quad, Rows, THREADS, View, item, splat, workgroups};
use crate::gpu::runtime::launch::{Stored, launch};
use crate::gpu::runtime::{Buffer, Launcher};

/// Turns RGB bytes into activations in 0 to 1. Each `fold` x `fold` block of pixels becomes one pixel of `grid`, with
/// channels `[y, x, colour]` and then zeros.
pub fn read_images(gpu: &Launcher, bytes: &Buffer, grid: Grid, fold: usize, to: View) {
    // SAFETY: one thread per pixel of the grid, which the bytes and the view cover.
    unsafe {
        launch!(gpu, workgroups(grid.pixels().div_ceil(THREADS)), THREADS, read_images_kernel<Stored>(
            [bytes], mut [to.buffer],
            &to.rows(4),
            grid.pixels(), grid.width, 3 * fold,
            const fold, const to.columns / 4,
        ));
    }
}

#[cube]
#[allow(clippy::too_many_arguments)]
fn read_images_kernel<F: Float>(
    words: &[u32],
    to: &mut [Vector<F, Four>],
    rows: &Rows,
    pixels: usize,
    width: usize,
    block_bytes: usize,
    #[comptime] fold: usize,
    #[comptime] columns: usize,
) {
    let pixel = item();
    if pixel < pixels {
        let x = pixel % width;
        // Were `block_bytes` a constant, Windows' FXC would know which indices are odd, and then takes the wrong byte.
        let line = width * block_bytes;
        let corner = ((pixel - x) * fold + x) * block_bytes;
        #[unroll]
        for column in 0..columns {
            let mut values = splat(0.0);
            #[unroll]
            for lane in 0..4usize {
                let channel = comptime!(4 * column + lane);
                if comptime!(channel < 3 * fold * fold) {
                    let byte = corner + comptime!(channel / (3 * fold)) * line + comptime!(channel % (3 * fold));
                    values.insert(lane, f32::cast_from((words[byte / 4] >> (8 * (byte % 4) as u32)) & 255));
                }
            }
            to[rows.at(pixel, column)] = Vector::cast_from(values / splat(255.0));
        }
    }
}

/// Where each result comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Source {
    /// The same pixel.
    Same,
    /// The pixel under it in a grid half as fine: upsampling.
    Coarser,
    /// The sum of the four over it in a grid twice as fine: the gradient of upsampling.
    Finer,
    /// The largest in a window of this size.
    Largest(usize),
    /// The sum of those whose window chose it: the gradient of `Largest`.
    Choosers(usize),
}

/// Fills `to`, whose pixels are `grid`, or adds to it. Pooling keeps its choices in `choices`, one u32 per value.
pub fn resample(gpu: &Launcher, source: Source, grid: Grid, from: View, to: View, choices: Option<&Buffer>, add: bool) {
    let columns = to.columns / 4;
    // SAFETY: one thread per vector of the grid, and windows are cut off at its edges.
    unsafe {
        launch!(gpu, workgroups((grid.pixels() * columns).div_ceil(THREADS)), THREADS, resample_kernel<Stored>(
            [from.buffer], mut [to.buffer], mut [choices.unwrap_or(to.buffer)],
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
                Source::Largest(size) | Source::Choosers(size) => size,
                _ => 1,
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

/// Sets the first `bytes` of `buffer` to zero, rounded up to 16.
pub fn clear(gpu: &Launcher, buffer: &Buffer, bytes: usize) {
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
