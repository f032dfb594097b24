//! A convolution's weight gradient: `[tap, input][output]`, summed over every pixel of the batch.
//!
//! The result is small and the sum long, so workgroups take a run of pixels each and a second kernel adds their parts.
//! That needs no float atomics, and gives the same bits every time.

use cubecl::cmma::{self, MatrixLayout};
use cubecl::prelude::*;

use super::blocks::{Held, aim, hold, loader, stash};
use super::gemm::{Sums, has_sub_tile, multiply, owner, zero_sums};
use super::input::{Pieces, Source, complete, load_piece, piece};
use super::output_gradient::{Derivation, OutputGradient, derive, fetch_gradient};
use super::product::Window;
use super::walk::{Walk, aim_at_taps, start_walk};
use crate::gpu::kernel::reduce::{Parts, add_parts};
use crate::gpu::kernel::view::{At, Four, Grid, Overflow, Quad, Rows, Runs};
use crate::gpu::runtime::launch::{Loaded, MAX_WORKGROUPS, Staged, launch, numbers};
use crate::gpu::runtime::{Buffer, Launcher};
use crate::gpu::tiling::{Blocking, Filter, Product, Tile};
use crate::net::activation::Activation;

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
    input: Source,
    gradient: OutputGradient,
    scratch: &Buffer,
    total: At,
) {
    let launch = if tile.packed { write_parts::<Loaded> } else { write_parts::<Staged> };
    launch(gpu, product, tile, input, gradient, scratch);
    add_parts(gpu, scratch, parts(product, tile), total);
}

fn write_parts<S: Numeric>(
    gpu: &Launcher,
    product: Product,
    tile: Tile,
    input: Source,
    gradient: OutputGradient,
    scratch: &Buffer,
) {
    let Product { pass, filter, grid } = product;
    let blocking = Blocking::new(tile, gpu.format, pass);
    let lanes = blocking.lanes;
    let (parts, vectors) = (parts(product, tile), input.columns() / lanes);
    let (Grid { height, width, .. }, Filter { kernel, stride, pad, .. }) = (grid, filter);
    let window = Window { pixels: grid.pixels(), height, width, vectors, kernel, stride, pad };
    let ([x, second_x], [dy, second_dy]) = (input.views(), gradient.source.views());
    let geometry =
        Geometry { input: x.rows(lanes), window, gradient: gradient.derivation(lanes), pieces: input.pieces(lanes) };
    let each = parts.count.div_ceil(product.flops().div_ceil(gpu.most_flops).max(1)).clamp(1, MAX_WORKGROUPS);
    for first in (0..parts.count).step_by(each) {
        let count = [parts.columns.div_ceil(tile.n), parts.rows.div_ceil(tile.m), each.min(parts.count - first)];
        // SAFETY: loads are masked by the grid and the views' columns; stores stay within `scratch_floats`.
        unsafe {
            launch!(gpu, count, blocking.threads, weight_gradient_kernel<Loaded, S>(
                [x], [second_x], [dy], [second_dy], [gradient.before.map_or(dy, |it| it.z)],
                [input.coefficients().and(gradient.coefficients())],
                mut [gradient.kept.ok_or(Runs::new(scratch, [], 0))], mut [scratch],
                tile.splits(product).1, first, &geometry, &Overflow::of(gpu.format),
                const blocking, const filter.pointwise(), const input.activation(),
                const gradient.before.map(|it| it.activation),
            ));
        }
        gpu.count_flops(product.flops() / parts.count * count[2]);
    }
}

numbers! {
    struct Geometry {
        input: Rows,
        window: Window,
        gradient: Derivation,
        pieces: Pieces,
    }
}

#[cube]
#[allow(clippy::too_many_arguments)]
fn fetch_input<P: Numeric>(
    held: &mut Held<P>,
    x: &[Vector<P, Four>],
    second_x: &[Vector<P, Four>],
    g: &Geometry,
    walk: &mut Walk,
    first_pixel: usize,
    end_pixel: usize,
    #[comptime] b: Blocking,
    #[comptime] pointwise: bool,
    #[comptime] deferred: Option<Activation>,
) {
    let may_split = comptime!(pointwise && deferred.is_some());
    let piece = piece(&g.pieces, &g.input, walk.vector, may_split);
    if comptime!(pointwise) {
        // A column past the end has wrapped around, and its results are not read.
        aim(held, &piece.rows, first_pixel, end_pixel, walk.vector, g.window.vectors, b.left);
    } else {
        aim_at_taps(held, &g.input, &g.window, walk, first_pixel, end_pixel, b);
    }
    load_piece(held, x, second_x, &piece, b, may_split);
}

/// The input is `deferred` and the gradient `derived` if they have an activation.
#[cube]
#[allow(clippy::too_many_arguments)]
fn weight_gradient_kernel<P: Numeric, S: Numeric>(
    x: &[Vector<P, Four>],
    second_x: &[Vector<P, Four>],
    dy: &[Vector<P, Four>],
    second_dy: &[Vector<P, Four>],
    z: &[Vector<P, Four>],
    coefficients: &[Quad],
    dz: &mut [Vector<P, Four>],
    parts: &mut [Quad],
    part_pixels: usize,
    first_part: usize,
    g: &Geometry,
    overflow: &Overflow,
    #[comptime] b: Blocking,
    #[comptime] pointwise: bool,
    #[comptime] deferred: Option<Activation>,
    #[comptime] derived: Option<Activation>,
) {
    let part = first_part + CUBE_POS_Z as usize;
    let first = part * part_pixels;
    let end = min(first + part_pixels, g.window.pixels);
    let mut shared = Shared::<[Vector<S, Four>]>::new_slice(comptime!(if b.packed { b.halves } else { b.shared }));
    let (mut sums, mut left) = (zero_sums(b), hold::<P>(b.left));
    let mut walk = start_walk(&g.input, &g.window, first, CUBE_POS_Y as usize * b.left.columns, b);
    let mut right = Array::<Vector<P, Four>>::new(b.right.loads);
    let mut before = Array::<Vector<P, Four>>::new(b.right.loads);
    let (_, column) = loader(b.right);
    let column = CUBE_POS_X as usize * b.right.columns + column;
    // Every row of tiles derives the same values.
    let (keeps, column) = (CUBE_POS_Y == 0 && column < g.gradient.columns, min(column, g.gradient.columns - 1));
    fetch_input(&mut left, x, second_x, g, &mut walk, first, end, b, pointwise, deferred);
    fetch_gradient(&mut right, &mut before, dy, second_dy, z, &g.gradient, first, end, column, b, derived);
    let mut stage = 0usize;
    for pixel in range_stepped(first, end, b.k) {
        complete(&mut left, coefficients, &g.pieces, walk.vector, overflow, b, deferred, false);
        stash(&left.values, &mut shared, stage, b.left);
        derive(&mut right, &before, coefficients, dz, &g.gradient, overflow, pixel, end, column, keeps, b, derived);
        stash(&right, &mut shared, stage, b.right);
        sync_cube();
        let next = pixel + b.k;
        fetch_input(&mut left, x, second_x, g, &mut walk, next, end, b, pointwise, deferred);
        fetch_gradient(&mut right, &mut before, dy, second_dy, z, &g.gradient, next, end, column, b, derived);
        stage = multiply(&mut sums, &shared, stage, b);
    }

    let pitch = CUBE_COUNT_X as usize * comptime!(b.n / 4);
    let first_row = (part * CUBE_COUNT_Y as usize + CUBE_POS_Y as usize) * b.m;
    write_part(&sums, parts, first_row * pitch + CUBE_POS_X as usize * comptime!(b.n / 4), pitch, b);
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
