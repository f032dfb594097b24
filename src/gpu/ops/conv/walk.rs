//! Where the weight gradient finds a convolution's input, for a window wider than one pixel.

use cubecl::prelude::*;

use super::blocks::{Held, loaded_row, loader};
use super::product::{Window, quotient};
use crate::gpu::kernel::view::Rows;
use crate::gpu::tiling::Blocking;

/// A thread keeps one column of the gathered matrix `[pixel][tap, channel]`, and walks down the pixels.
#[derive(CubeType)]
pub struct Walk {
    /// The output pixel of each row that the thread loads.
    y: Array<usize>,
    x: Array<usize>,
    /// How far one step moves them.
    step_y: usize,
    step_x: usize,
    /// The tap, from the window's centre. Negative numbers wrap around.
    tap_y: usize,
    tap_x: usize,
    /// Which of a pixel's vectors the column is.
    pub vector: usize,
    /// The column's place in the input, from the window's centre.
    offset: usize,
    /// The input's height, or 0 for a column past the end.
    height: usize,
}

#[cube]
pub fn start_walk(
    rows: &Rows,
    window: &Window,
    first_pixel: usize,
    first_column: usize,
    #[comptime] b: Blocking,
) -> Walk {
    let (row, column) = loader(b.left);
    let tap = quotient(first_column + column, window.vectors);
    let tap_y = quotient(tap, window.kernel) - window.pad;
    let tap_x = tap - quotient(tap, window.kernel) * window.kernel - window.pad;
    let first_line = first_pixel / window.width;
    let (first_y, first_x) = (first_line % window.height, first_pixel - first_line * window.width);
    let mut y = Array::<usize>::new(b.left.loads);
    let mut x = Array::<usize>::new(b.left.loads);
    #[unroll]
    for i in 0..b.left.loads {
        let along = first_x + loaded_row(row, i, b.left);
        let lines = quotient(along, window.width);
        y[i] = first_y + lines - quotient(first_y + lines, window.height) * window.height;
        x[i] = along - lines * window.width;
    }
    let vector = first_column + column - tap * window.vectors;
    Walk {
        y,
        x,
        step_y: (b.k / window.width) % window.height,
        step_x: b.k % window.width,
        tap_y,
        tap_x,
        vector,
        offset: rows.at(tap_y * window.width * window.stride + tap_x, vector),
        height: select(tap < window.kernel * window.kernel, window.height * window.stride, 0),
    }
}

/// Aims at the block that starts at `first_pixel`, and moves the walk on to the next.
#[cube]
pub fn aim_at_taps<P: Numeric>(
    held: &mut Held<P>,
    rows: &Rows,
    window: &Window,
    walk: &mut Walk,
    first_pixel: usize,
    end_pixel: usize,
    #[comptime] b: Blocking,
) {
    let (row, _) = loader(b.left);
    let stride = window.stride;
    #[unroll]
    for i in 0..b.left.loads {
        let pixel = first_pixel + loaded_row(row, i, b.left);
        let y = walk.y[i];
        let x = walk.x[i];
        let inside_y = y * stride + walk.tap_y < walk.height;
        let inside_x = x * stride + walk.tap_x < window.width * stride;
        let inside_run = pixel < end_pixel;
        let centre = ((pixel - x) * stride + x) * (stride * rows.pitch);
        held.inside[i] = inside_y && inside_x && inside_run;
        held.index[i] = centre + walk.offset;

        let wraps = x + walk.step_x >= window.width;
        let y = y + walk.step_y + usize::cast_from(wraps);
        walk.x[i] = x + walk.step_x - select(wraps, window.width, 0);
        walk.y[i] = min(y, y - window.height);
    }
}
