//! A convolution's weight gradient: `[tap, input][output]`, summed over every pixel of the batch.
//!
//! The result is small and the sum long, so workgroups take a run of pixels each and a second kernel adds their parts.
//! That needs no float atomics, and gives the same bits every time.

use cubecl::cmma::{self, MatrixLayout};
use cubecl::prelude::*;

use super::gemm::{Sums, fetch, has_sub_tile, loaded_row, loader, multiply, owner, stash, zero_sums};
use super::product::{Window, quotient};
use crate::gpu::kernel::reduce::{Parts, add_parts};
use crate::gpu::kernel::view::{At, Four, Grid, Quad, Rows, View, load_if};
use crate::gpu::runtime::launch::{Loaded, MAX_WORKGROUPS, Staged, launch, numbers};
use crate::gpu::runtime::{Buffer, Launcher};
use crate::gpu::tiling::{Blocking, Filter, Product, Tile};

/// The parts lie in whole tiles, so that the kernel stores them without a bounds check.
fn parts(product: Product, tile: Tile) -> Parts {
    let (rows, columns) = product.sides();
    let pitch = columns.next_multiple_of(tile.n);
    Parts { count: tile.splits(product).0, size: rows.next_multiple_of(tile.m) * pitch, pitch, rows, columns }
}

/// Floats of scratch space that [`weight_gradient`] needs.
pub fn scratch_floats(product: Product, tile: Tile) -> usize {
    let parts = parts(product, tile);
    parts.count * parts.size
}

/// Adds the gradient to `total`, given the convolution's input and its output's gradient.
pub fn weight_gradient(
    gpu: &Launcher,
    product: Product,
    tile: Tile,
    input: View,
    gradient: View,
    scratch: &Buffer,
    total: At,
) {
    let Product { pass, filter, grid } = product;
    let blocking = Blocking::new(tile, gpu.format, pass);
    let lanes = blocking.lanes;
    let (parts, vectors) = (parts(product, tile), input.columns / lanes);
    let (Grid { height, width, .. }, Filter { kernel, stride, pad, .. }) = (grid, filter);
    let window = Window { pixels: grid.pixels(), height, width, vectors, kernel, stride, pad };
    let geometry = Geometry {
        input: input.rows(lanes),
        gradient: gradient.rows(lanes),
        window,
        columns: gradient.columns / lanes,
    };
    let each = parts.count.div_ceil(product.flops().div_ceil(gpu.most_flops).max(1)).clamp(1, MAX_WORKGROUPS);
    for first in (0..parts.count).step_by(each) {
        let count = [parts.columns.div_ceil(tile.n), parts.rows.div_ceil(tile.m), each.min(parts.count - first)];
        // SAFETY: loads are masked by the grid and the views' columns; stores stay within `scratch_floats`.
        unsafe {
            launch!(gpu, count, blocking.threads, weight_gradient_kernel<Loaded, Staged>(
                [input], [gradient], mut [scratch],
                &geometry, tile.splits(product).1, first,
                const blocking, const filter.pointwise(),
            ));
        }
        gpu.count_flops(product.flops() / parts.count * count[2]);
    }
    add_parts(gpu, scratch, parts, total);
}

numbers! {
    struct Geometry {
        input: Rows,
        gradient: Rows,
        window: Window,
        /// The gradient's, in vectors.
        columns: usize,
    }
}

/// A thread keeps one column of the gathered matrix `[pixel][tap, channel]`, and walks down the pixels.
#[derive(CubeType)]
struct Walk {
    /// The output pixel of each row that the thread loads.
    y: Array<usize>,
    x: Array<usize>,
    /// How far one step moves them.
    step_y: usize,
    step_x: usize,
    /// The tap, from the window's centre. Negative numbers wrap around.
    tap_y: usize,
    tap_x: usize,
    /// The column's place in the input, from the window's centre.
    offset: usize,
    /// The input's height, or 0 for a column past the end.
    height: usize,
}

#[cube]
fn start_walk(rows: &Rows, window: &Window, first_pixel: usize, first_column: usize, #[comptime] b: Blocking) -> Walk {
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
    Walk {
        y,
        x,
        step_y: (b.k / window.width) % window.height,
        step_x: b.k % window.width,
        tap_y,
        tap_x,
        offset: rows.at(tap_y * window.width * window.stride + tap_x, first_column + column - tap * window.vectors),
        height: select(tap < window.kernel * window.kernel, window.height * window.stride, 0),
    }
}

/// Fetches the block that starts at `first_pixel`, and moves the walk on to the next.
#[cube]
#[allow(clippy::too_many_arguments)]
fn gather<P: Numeric>(
    held: &mut Array<Vector<P, Four>>,
    input: &[Vector<P, Four>],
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
        held[i] = load_if(inside_y && inside_x && inside_run, input, centre + walk.offset);

        let wraps = x + walk.step_x >= window.width;
        let y = y + walk.step_y + usize::cast_from(wraps);
        walk.x[i] = x + walk.step_x - select(wraps, window.width, 0);
        walk.y[i] = min(y, y - window.height);
    }
}

#[cube]
#[allow(clippy::too_many_arguments)]
fn weight_gradient_kernel<P: Numeric, S: Numeric>(
    input: &[Vector<P, Four>],
    gradient: &[Vector<P, Four>],
    parts: &mut [Quad],
    g: &Geometry,
    part_pixels: usize,
    first_part: usize,
    #[comptime] b: Blocking,
    #[comptime] pointwise: bool,
) {
    let part = first_part + CUBE_POS_Z as usize;
    let first_pixel = part * part_pixels;
    let end_pixel = min(first_pixel + part_pixels, g.window.pixels);
    let mut sums = zero_sums(b);
    if comptime!(b.packed) {
        let mut halves = Shared::<[Vector<P, Four>]>::new_slice(b.halves);
        add_products(&mut sums, input, gradient, &mut halves, g, first_pixel, end_pixel, b, pointwise);
    } else {
        let mut shared = Shared::<[Vector<S, Four>]>::new_slice(b.shared);
        add_products(&mut sums, input, gradient, &mut shared, g, first_pixel, end_pixel, b, pointwise);
    }

    let pitch = CUBE_COUNT_X as usize * comptime!(b.n / 4);
    let first_row = (part * CUBE_COUNT_Y as usize + CUBE_POS_Y as usize) * b.m;
    write_part(&sums, parts, first_row * pitch + CUBE_POS_X as usize * comptime!(b.n / 4), pitch, b);
}

#[cube]
#[allow(clippy::too_many_arguments)]
fn add_products<P: Numeric, S: Numeric>(
    sums: &mut Sums,
    input: &[Vector<P, Four>],
    gradient: &[Vector<P, Four>],
    shared: &mut Shared<[Vector<S, Four>]>,
    g: &Geometry,
    first_pixel: usize,
    end_pixel: usize,
    #[comptime] b: Blocking,
    #[comptime] pointwise: bool,
) {
    let left_column = CUBE_POS_Y as usize * b.left.columns;
    let right_column = CUBE_POS_X as usize * b.right.columns;
    let mut left = Array::<Vector<P, Four>>::new(b.left.loads);
    let mut right = Array::<Vector<P, Four>>::new(b.right.loads);
    let mut walk = start_walk(&g.input, &g.window, first_pixel, left_column, b);
    if comptime!(pointwise) {
        fetch(&mut left, input, &g.input, first_pixel, end_pixel, left_column, g.window.vectors, b.left);
    } else {
        gather(&mut left, input, &g.input, &g.window, &mut walk, first_pixel, end_pixel, b);
    }
    fetch(&mut right, gradient, &g.gradient, first_pixel, end_pixel, right_column, g.columns, b.right);
    let mut stage = 0usize;
    for pixel in range_stepped(first_pixel, end_pixel, b.k) {
        stash(&left, shared, stage, b.left);
        stash(&right, shared, stage, b.right);
        sync_cube();
        if comptime!(pointwise) {
            fetch(&mut left, input, &g.input, pixel + b.k, end_pixel, left_column, g.window.vectors, b.left);
        } else {
            gather(&mut left, input, &g.input, &g.window, &mut walk, pixel + b.k, end_pixel, b);
        }
        fetch(&mut right, gradient, &g.gradient, pixel + b.k, end_pixel, right_column, g.columns, b.right);
        stage = multiply(sums, &*shared, stage, b);
    }
}

#[cube]
fn write_part(sums: &Sums, parts: &mut [Quad], corner: usize, pitch: usize, #[comptime] b: Blocking) {
    let (down, across) = owner(b);
    if comptime!(b.matrix) {
        if has_sub_tile(b) {
            let corner = corner + down * b.sub_m * pitch + across * comptime!(b.sub_n / 4);
            let columns = comptime!(b.sub_n / b.fragment[1]);
            #[unroll]
            for i in 0..comptime!(b.sub_m / b.fragment[0] * columns) {
                let row = comptime!(i / columns * b.fragment[0]);
                let start = corner + row * pitch + comptime!(i % columns * b.fragment[1] / 4);
                let end = parts.len();
                cmma::store(&mut parts[start..end], sums.fragments.index(i), 4 * pitch as u32, MatrixLayout::RowMajor);
            }
        }
    } else {
        let columns = comptime!(b.sub_n / 4);
        #[unroll]
        for i in 0..comptime!(b.sub_m * columns) {
            let row = 4 * down + comptime!(i / columns / 4 * 4 * b.down + i / columns % 4);
            parts[corner + row * pitch + across + comptime!(i % columns * b.across)] = sums.quads[i];
        }
    }
}
