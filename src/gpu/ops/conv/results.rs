//! How a convolution's results leave its workgroup: stored or added, and perhaps summed for BatchNorm.
//!
//! Each thread keeps to some columns, and takes some rows of each. With matrix units that is one vector of eight halves,
//! and without them its own sub-tile's vectors of four.

use cubecl::cmma::{self, MatrixLayout};
use cubecl::prelude::*;
use half::f16;

use super::blocks::{loader, narrow, widen};
use super::gemm::{Sums, has_sub_tile, owner};
use super::product::{Geometry, Place, place, product, quotient};
use crate::gpu::kernel::view::{Four, Overflow, Quad, Rows, load_if, splat};
use crate::gpu::tiling::Blocking;
use crate::net::activation::Activation;

pub const STORE: u32 = 0;
pub const ADD: u32 = 1;
pub const STORE_AND_SUM: u32 = 2;

/// The pixel of a row past the last.
const OUTSIDE: usize = u32::MAX as usize;

/// With an activation, the input is `deferred`: see [`super::input`].
#[cube]
#[allow(clippy::too_many_arguments)]
pub fn convolve_kernel<P: Numeric, S: Numeric>(
    from: &[Vector<P, Four>],
    weights: &[Vector<P, Four>],
    to: &mut [Vector<P, Four>],
    totals: &mut [Quad],
    second: &[Vector<P, Four>],
    coefficients: &[Quad],
    mode: u32,
    g: &Geometry,
    overflow: &Overflow,
    #[comptime] b: Blocking,
    #[comptime] pointwise: bool,
    #[comptime] deferred: Option<Activation>,
) {
    let (mut shared, place) = (Shared::<[Vector<S, Four>]>::new_slice(b.shared), place(g, b, pointwise));
    let sums = product(from, second, coefficients, weights, &mut shared, g, &place, overflow, b, pointwise, deferred);
    let pixels = own_pixels(g, &place, b, pointwise);
    #[unroll]
    for j in 0..b.own_columns {
        let (column, mut values) = (own_column(j, b), take::<P, S>(&sums, &mut shared, j, b));
        store(&mut values, to, g, &place, &pixels, column, mode == ADD, b);
        if mode == STORE_AND_SUM {
            if comptime!(b.matrix) {
                sync_cube();
            }
            #[unroll]
            for quad in 0..comptime!(b.lanes / 4) {
                let mut sum = splat(0.0);
                let mut squares = splat(0.0);
                // Rows past the end were loaded as zeros, so they add nothing.
                #[unroll]
                for i in 0..b.own_rows {
                    let value = widen(values[i], quad, b);
                    sum += value;
                    squares = fma(value, value, squares);
                }
                share_sums(&mut shared, column, quad, sum, squares, b);
            }
        }
    }
    if mode == STORE_AND_SUM {
        write_totals(&shared, totals, &place, b);
    }
}

/// Which of the tile's groups of rows this thread has.
#[cube]
fn own_group(#[comptime] b: Blocking) -> usize {
    let (row, _) = loader(b.right);
    let (down, _) = owner(b);
    if comptime!(b.matrix) { row } else { down }
}

/// The vector of the tile's rows that is this thread's column `j`.
#[cube]
pub fn own_column(#[comptime] j: usize, #[comptime] b: Blocking) -> usize {
    let (_, column) = loader(b.right);
    let (_, across) = owner(b);
    if comptime!(b.matrix) { column } else { across + comptime!(j * b.across) }
}

/// The tile's row that is this thread's row `i`.
#[cube]
fn own_row(#[comptime] i: usize, #[comptime] b: Blocking) -> usize {
    own_group(b) + comptime!(i * b.m / b.own_rows)
}

/// The result's pixel for each of this thread's rows.
#[cube]
#[allow(clippy::collapsible_if, reason = "the outer test is made while compiling")]
pub fn own_pixels(g: &Geometry, place: &Place, #[comptime] b: Blocking, #[comptime] pointwise: bool) -> Array<usize> {
    let width = g.window.width;
    let mut pixels = Array::<usize>::new(b.own_rows);
    #[unroll]
    for i in 0..b.own_rows {
        let row = place.first_row + own_row(i, b);
        pixels[i] = select(row < g.window.pixels, row, OUTSIDE);
    }
    if comptime!(!pointwise) {
        if g.spread == 2 {
            let (first_x, shift) = (place.first_row % width, 2 * place.position_y * width + place.position_x);
            #[unroll]
            for i in 0..b.own_rows {
                let x = first_x + own_row(i, b);
                let pixel = 4 * pixels[i] - 2 * (x - quotient(x, width) * width) + shift;
                pixels[i] = select(pixels[i] == OUTSIDE, OUTSIDE, pixel);
            }
        }
    }
    pixels
}

#[cube]
pub fn is_inside(pixel: usize) -> bool {
    pixel != OUTSIDE
}

/// The results in this thread's column `j`, as they are stored. With matrix units, `shared` is in use until the next
/// barrier.
#[cube]
pub fn take<P: Numeric, S: Numeric>(
    sums: &Sums,
    shared: &mut Shared<[Vector<S, Four>]>,
    #[comptime] j: usize,
    #[comptime] b: Blocking,
) -> Array<Vector<P, Four>> {
    let mut values = Array::<Vector<P, Four>>::new(b.own_rows);
    if comptime!(b.matrix) {
        #[unroll]
        for round in 0..b.rounds {
            take_fragments(&mut values, sums, shared, round, b);
        }
    } else {
        #[unroll]
        for i in 0..b.own_rows {
            values[i] = Vector::cast_from(sums.quads[comptime!(i * b.own_columns + j)]);
        }
    }
    values
}

/// A fragment's layout is the driver's secret, so results pass through shared memory and leave in whole rows. Each
/// round takes a band of every sub-tile's rows.
#[cube]
fn take_fragments<P: Numeric, S: Numeric>(
    values: &mut Array<Vector<P, Four>>,
    sums: &Sums,
    shared: &mut Shared<[Vector<S, Four>]>,
    #[comptime] round: usize,
    #[comptime] b: Blocking,
) {
    let (pitch, band) = (comptime!(b.right.pitch), comptime!(b.sub_m / b.rounds));
    if comptime!(round > 0) {
        sync_cube();
    }
    if has_sub_tile(b) {
        let (down, across) = owner(b);
        let corner = down * comptime!(band * pitch) + across * comptime!(b.sub_n / 8);
        let columns = comptime!(b.sub_n / b.fragment[1]);
        let count = comptime!(band / b.fragment[0] * columns);
        #[unroll]
        for i in 0..count {
            let halves = cmma::cast::<f32, f16, cmma::Plane>(sums.fragments.index(comptime!(round * count + i)));
            let start = corner + comptime!(i / columns * b.fragment[0] * pitch + i % columns * b.fragment[1] / 8);
            cmma::store(&mut shared[start..b.shared], &halves, comptime!(4 * pitch as u32), MatrixLayout::RowMajor);
        }
    }
    sync_cube();
    let first = own_group(b) * pitch + own_column(0usize, b);
    #[unroll]
    for i in 0..b.own_rows {
        let row = comptime!(i * b.right.sweep);
        if comptime!(row % b.sub_m / band == round) {
            values[i] = Vector::cast_from(shared[first + comptime!((row / b.sub_m * band + row % band) * pitch)]);
        }
    }
}

/// Loads one column at each of `pixels`, or zeros.
#[cube]
pub fn load_column<P: Numeric>(
    wanted: bool,
    buffer: &[Vector<P, Four>],
    rows: &Rows,
    pixels: &Array<usize>,
    column: usize,
    #[comptime] b: Blocking,
) -> Array<Vector<P, Four>> {
    let mut values = Array::<Vector<P, Four>>::new(b.own_rows);
    #[unroll]
    for i in 0..b.own_rows {
        let is_inside = is_inside(pixels[i]);
        values[i] = load_if(wanted && is_inside, buffer, rows.at(pixels[i], column));
    }
    values
}

/// Stores the tile's `column`. With `add`, what was there is added to `values` first.
#[cube]
#[allow(clippy::too_many_arguments)]
pub fn store<P: Numeric>(
    values: &mut Array<Vector<P, Four>>,
    to: &mut [Vector<P, Four>],
    g: &Geometry,
    place: &Place,
    pixels: &Array<usize>,
    column: usize,
    add: bool,
    #[comptime] b: Blocking,
) {
    let column = place.first_column + column;
    let has_column = column < place.columns;
    if add {
        let old = load_column(has_column, &*to, &g.to, pixels, column, b);
        #[unroll]
        for i in 0..b.own_rows {
            let last = comptime!(b.lanes / 4 - 1);
            let low = widen(values[i], 0usize, b) + widen(old[i], 0usize, b);
            values[i] = narrow(low, widen(values[i], last, b) + widen(old[i], last, b), b);
        }
    }
    #[unroll]
    for i in 0..b.own_rows {
        let is_inside = is_inside(pixels[i]);
        if has_column && is_inside {
            to[g.to.at(pixels[i], column)] = values[i];
        }
    }
}

/// Leaves this thread's two sums for four channels in shared memory, as `[group of rows][channel / 4][2]`.
#[cube]
pub fn share_sums<S: Numeric>(
    shared: &mut Shared<[Vector<S, Four>]>,
    column: usize,
    #[comptime] quad: usize,
    first: Quad,
    second: Quad,
    #[comptime] b: Blocking,
) {
    let index = own_group(b) * comptime!(b.n / 2) + column * comptime!(b.lanes / 2) + comptime!(2 * quad);
    shared[index] = Vector::reinterpret(first);
    shared[index + 1] = Vector::reinterpret(second);
}

/// Adds up what [`share_sums`] has left.
#[cube]
pub fn write_totals<S: Numeric>(
    shared: &Shared<[Vector<S, Four>]>,
    totals: &mut [Quad],
    place: &Place,
    #[comptime] b: Blocking,
) {
    sync_cube();
    let per_vector = comptime!(b.lanes / 2);
    let first = place.first_column * per_vector;
    let width = place.columns * per_vector;
    #[unroll]
    for turn in 0..comptime!((b.n / 2).div_ceil(b.threads)) {
        let column = UNIT_POS as usize + comptime!(turn * b.threads);
        if column < min(comptime!(b.n / 2), width - first) {
            let mut total = splat(0.0);
            for group in 0..comptime!(b.m / b.own_rows) {
                total += Quad::reinterpret(shared[group * comptime!(b.n / 2) + column]);
            }
            totals[place.sum_row * width + first + column] = total;
        }
    }
}
