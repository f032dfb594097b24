//! A convolution's forward pass and data gradient, as one implicit matrix product with a row per pixel.
//!
//! The data gradient is the convolution of the output's gradient with the mirrored, transposed weights. At stride 2
//! each of the four positions in the stride meets its own subset of the taps, and is a product of its own.

use cubecl::cmma::{self, MatrixLayout};
use cubecl::prelude::*;
use half::f16;

use super::epilogue::{Epilogue, Operands, finish_fragments, finish_quads};
use super::gemm::{Sums, fetch, has_sub_tile, loader, multiply, owner, stash, zero_sums};
use crate::gpu::kernel::view::{At, Four, Quad, Rows, View, load_if, splat};
use crate::gpu::runtime::launch::{Loaded, MAX_WORKGROUPS, Staged, launch, numbers};
use crate::gpu::runtime::{Buffer, Launcher};
use crate::gpu::tiling::{Blocking, Filter, Pass, Product, Tile};
use crate::net::activation::Activation;

/// What happens to the results.
#[derive(Clone, Copy)]
pub enum Output<'a> {
    Store,
    /// Added to what is there.
    Add,
    /// Stored, and summed for BatchNorm: this buffer gets `[tile][channel / 4][sum, sum of squares][4]`.
    StoreAndSum(&'a Buffer),
    /// Stored after an epilogue, in the forward pass only. Each activation makes a variant of the kernel.
    Finish(Epilogue<'a>),
}

/// Rows of sums that [`Output::StoreAndSum`] writes.
pub fn sum_rows(product: Product, tile: Tile) -> usize {
    product.grid.pixels().div_ceil(tile.m)
}

/// The place of each tap `ky * kernel + kx` in the data gradient's weights `[place][output][input]`: mirrored, and
/// grouped by the position in the stride that meets it.
pub fn mirrored_taps(filter: Filter) -> Vec<usize> {
    let Filter { kernel, stride, pad, .. } = filter;
    let mut taps: Vec<usize> = (0..kernel * kernel).rev().collect();
    let position = |tap: usize| (tap + pad) % stride;
    taps.sort_by_key(|tap| (position(tap / kernel), position(tap % kernel)));
    (0..kernel * kernel).map(|tap| taps.iter().position(|&it| it == tap).unwrap_or_default()).collect()
}

/// Computes `to` from `from`: the output from the input, or the input's gradient from the output's.
pub fn convolve(gpu: &Launcher, product: Product, tile: Tile, from: View, weights: At, to: View, output: Output) {
    let Product { pass, filter, grid } = product;
    let blocking = Blocking::new(tile, gpu.format, pass);
    let lanes = blocking.lanes;
    let (stride, spread, pad) = match pass {
        Pass::Forward => (filter.stride, 1, filter.pad),
        Pass::DataGradient | Pass::WeightGradient => (1, filter.stride, filter.kernel - 1 - filter.pad),
    };
    let (mode, sums) = match output {
        Output::Store | Output::Finish(_) => (STORE, to.buffer),
        Output::Add => (ADD, to.buffer),
        Output::StoreAndSum(sums) => (STORE_AND_SUM, sums),
    };
    let (finishes, epilogue) = match output {
        Output::Finish(epilogue) => (true, epilogue),
        Output::Store | Output::Add | Output::StoreAndSum(_) => {
            (false, Epilogue { bias: weights, activation: Activation::Identity, residual: None })
        }
    };
    let tiles = sum_rows(product, tile);
    let each = tiles.div_ceil(product.flops().div_ceil(gpu.most_flops).max(1)).clamp(1, MAX_WORKGROUPS);
    for first in (0..tiles).step_by(each) {
        let across = to.columns.div_ceil(tile.n) * spread * spread;
        // SAFETY: the kernel masks every access by the grid and the views' columns, which the caller's buffers cover.
        unsafe {
            launch!(gpu, [across, each.min(tiles - first), 1], blocking.threads, convolve_kernel<Loaded, Staged>(
                [from.buffer], [weights.buffer], mut [to.buffer], mut [sums],
                [epilogue.bias.buffer], [epilogue.residual.unwrap_or(from).buffer],
                &from.rows(lanes), &Rows { offset: weights.offset / lanes, pitch: to.columns / lanes },
                &to.rows(lanes),
                &Window { pixels: grid.pixels(), height: grid.height, width: grid.width, vectors: from.columns / lanes, kernel: filter.kernel, stride, pad },
                spread, first, mode, &epilogue.operands(lanes),
                const blocking, const filter.pointwise(), const finishes, const epilogue.activation,
            ));
        }
        gpu.count_flops(product.flops() / tiles * each.min(tiles - first));
    }
}

const STORE: u32 = 0;
const ADD: u32 = 1;
const STORE_AND_SUM: u32 = 2;

numbers! {
    /// How a row of the left operand is gathered. The source's sides are `stride` times these.
    pub struct Window {
        pub pixels: usize,
        pub height: usize,
        pub width: usize,
        /// Vectors in one tap.
        pub vectors: usize,
        pub kernel: usize,
        pub stride: usize,
        pub pad: usize,
    }
}

/// Where a workgroup's results go.
#[derive(CubeType)]
pub struct Place {
    pub tile: usize,
    /// In vectors, like `columns`.
    pub first_column: usize,
    pub columns: usize,
    pub pixels: usize,
    width: usize,
    /// The data gradient's stride, and this workgroup's position in it as an offset in pixels.
    spread: usize,
    shift: usize,
    mode: u32,
}

#[cube]
impl Place {
    fn pixel(&self, row: usize) -> usize {
        let mut pixel = row;
        if self.spread == 2 {
            pixel = 4 * row - 2 * (row % self.width) + self.shift;
        }
        pixel
    }
}

/// `value / divisor` for values under 2^20, from the divisor's reciprocal. An integer division costs ten times more.
#[cube]
fn quotient(value: usize, reciprocal: f32) -> usize {
    usize::cast_from((f32::cast_from(value) + 0.5) * reciprocal)
}

// Coordinates left of or above the image wrap around to huge numbers, so one comparison tests both edges.
#[cube]
#[allow(clippy::too_many_arguments)]
fn convolve_kernel<P: Numeric, S: Numeric>(
    from: &[Vector<P, Four>],
    weights: &[Vector<P, Four>],
    to: &mut [Vector<P, Four>],
    totals: &mut [Quad],
    biases: &[Quad],
    residual: &[Vector<P, Four>],
    from_rows: &Rows,
    weight_rows: &Rows,
    to_rows: &Rows,
    window: &Window,
    spread: usize,
    first_tile: usize,
    mode: u32,
    operands: &Operands,
    #[comptime] b: Blocking,
    #[comptime] pointwise: bool,
    #[comptime] finishes: bool,
    #[comptime] activation: Activation,
) {
    // `spread` is 1 or 2, so `odd` serves as both the mask and the shift that divide by it.
    let odd = spread - 1;
    let position_x = CUBE_POS_X as usize & odd;
    let position_y = (CUBE_POS_X as usize >> odd) & odd;
    let place = Place {
        tile: first_tile + CUBE_POS_Y as usize,
        first_column: (CUBE_POS_X as usize >> (2 * odd)) * b.right.columns,
        columns: weight_rows.pitch,
        pixels: window.pixels,
        width: window.width,
        spread,
        shift: 2 * position_y * window.width + position_x,
        mode,
    };

    let skip_y = (window.pad + position_y) & odd;
    let skip_x = (window.pad + position_x) & odd;
    let taps_y = (window.kernel + odd - skip_y) >> odd;
    let taps_x = (window.kernel + odd - skip_x) >> odd;
    let even_taps = (window.kernel + odd - (window.pad & odd)) >> odd;
    let earlier_taps = (position_y * window.kernel + position_x * taps_y) * even_taps;
    let depth = taps_y * taps_x * window.vectors;
    let first_weight = earlier_taps * window.vectors * b.lanes;

    let (load_row, load_column) = loader(b.left);
    let mut corners =
        Corners { y: Array::new(b.left.loads), x: Array::new(b.left.loads), index: Array::new(b.left.loads) };
    if comptime!(!pointwise) {
        #[unroll]
        for i in 0..b.left.loads {
            let row = place.tile * b.m + load_row + comptime!(i * b.left.sweep);
            let line = row / window.width;
            let above = (window.pad - position_y - skip_y) >> odd;
            let x = (row - line * window.width) * window.stride - ((window.pad - position_x - skip_x) >> odd);
            corners.y[i] = select(row < window.pixels, (line % window.height) * window.stride - above, 1usize << 30);
            corners.x[i] = x;
            corners.index[i] = from_rows.at((line * window.stride - above) * window.width * window.stride + x, 0);
        }
    }

    let mut shared = Shared::<[Vector<S, Four>]>::new_slice(b.shared);
    let mut left = Array::<Vector<P, Four>>::new(b.left.loads);
    let mut right = Array::<Vector<P, Four>>::new(b.right.loads);
    let mut sums = zero_sums(b);
    let end_weight = first_weight + depth * b.lanes;
    let first_row = place.tile * b.m;
    if comptime!(pointwise) {
        fetch(&mut left, from, from_rows, first_row, window.pixels, 0, depth, b.left);
    } else {
        gather(&mut left, from, from_rows, window, &corners, load_column, taps_x, depth, b);
    }
    fetch(&mut right, weights, weight_rows, first_weight, end_weight, place.first_column, place.columns, b.right);
    let mut stage = 0usize;
    for step in 0..(depth + comptime!(b.left.columns - 1)) / b.left.columns {
        stash(&left, &mut shared, stage, b.left);
        stash(&right, &mut shared, stage, b.right);
        sync_cube();
        let next = (step + 1) * b.left.columns;
        if comptime!(pointwise) {
            fetch(&mut left, from, from_rows, first_row, window.pixels, next, depth, b.left);
        } else {
            gather(&mut left, from, from_rows, window, &corners, next + load_column, taps_x, depth, b);
        }
        let next_weight = first_weight + next * b.lanes;
        fetch(&mut right, weights, weight_rows, next_weight, end_weight, place.first_column, place.columns, b.right);
        stage = multiply(&mut sums, &shared, stage, b);
    }
    sync_cube();

    if comptime!(finishes && b.matrix) {
        share_fragments(&sums, &mut shared, b);
        finish_fragments(&shared, biases, residual, to, to_rows, operands, &place, b, activation);
    } else if comptime!(finishes) {
        finish_quads(&sums, biases, residual, to, to_rows, operands, &place, b, activation);
    } else {
        if comptime!(b.matrix) {
            write_fragments(&sums, &mut shared, to, to_rows, &place, b);
        } else {
            write_quads(&sums, &mut shared, to, to_rows, &place, b);
        }
        if mode == STORE_AND_SUM {
            write_totals(&shared, totals, &place, b);
        }
    }
}

/// The top left tap of each row that a thread loads.
#[derive(CubeType)]
struct Corners {
    y: Array<usize>,
    x: Array<usize>,
    index: Array<usize>,
}

/// Fetches the vector `column` of the gathered matrix `[pixel][tap, channel]`, for each of this thread's rows.
#[cube]
#[allow(clippy::too_many_arguments)]
fn gather<P: Numeric>(
    held: &mut Array<Vector<P, Four>>,
    from: &[Vector<P, Four>],
    rows: &Rows,
    window: &Window,
    corners: &Corners,
    column: usize,
    taps_x: usize,
    depth: usize,
    #[comptime] b: Blocking,
) {
    let tap = quotient(column, 1.0 / f32::cast_from(window.vectors));
    let tap_y = quotient(tap, 1.0 / f32::cast_from(taps_x));
    let tap_x = tap - tap_y * taps_x;
    let width = window.width * window.stride;
    let height = select(column < depth, window.height * window.stride, 0);
    let offset = (tap_y * width + tap_x) * rows.pitch + column - tap * window.vectors;
    #[unroll]
    for i in 0..b.left.loads {
        let inside_y = corners.y[i] + tap_y < height;
        let inside_x = corners.x[i] + tap_x < width;
        held[i] = load_if(inside_y && inside_x, from, corners.index[i] + offset);
    }
}

/// Four of the eight halves in `words`.
#[cube]
pub fn unpack(words: Vector<u32, Four>, #[comptime] half: usize) -> Quad {
    let mut pair = Vector::<u32, Const<2>>::empty();
    pair.insert(0usize, words.extract(comptime!(2 * half)));
    pair.insert(1usize, words.extract(comptime!(2 * half + 1)));
    Vector::cast_from(Vector::<f16, Four>::reinterpret(pair))
}

#[cube]
pub fn pack(low: Quad, high: Quad) -> Vector<u32, Four> {
    let low = Vector::<u32, Const<2>>::reinterpret(Vector::<f16, Four>::cast_from(low));
    let high = Vector::<u32, Const<2>>::reinterpret(Vector::<f16, Four>::cast_from(high));
    let mut words = Vector::<u32, Four>::empty();
    words.insert(0usize, low.extract(0usize));
    words.insert(1usize, low.extract(1usize));
    words.insert(2usize, high.extract(0usize));
    words.insert(3usize, high.extract(1usize));
    words
}

/// A fragment's layout is the driver's secret, so results pass through shared memory and leave in whole rows.
#[cube]
fn share_fragments<S: Numeric>(sums: &Sums, shared: &mut Shared<[Vector<S, Four>]>, #[comptime] b: Blocking) {
    let pitch = comptime!(b.right.pitch);
    if has_sub_tile(b) {
        let (down, across) = owner(b);
        let corner = down * comptime!(b.sub_m * pitch) + across * comptime!(b.sub_n / 8);
        let columns = comptime!(b.sub_n / b.fragment[1]);
        #[unroll]
        for i in 0..comptime!(b.sub_m / b.fragment[0] * columns) {
            let halves = cmma::cast::<f32, f16, cmma::Plane>(sums.fragments.index(i));
            let start = corner + comptime!(i / columns * b.fragment[0] * pitch + i % columns * b.fragment[1] / 8);
            cmma::store(&mut shared[start..b.shared], &halves, comptime!(4 * pitch as u32), MatrixLayout::RowMajor);
        }
    }
    sync_cube();
}

#[cube]
fn write_fragments<P: Numeric, S: Numeric>(
    sums: &Sums,
    shared: &mut Shared<[Vector<S, Four>]>,
    to: &mut [Vector<P, Four>],
    rows: &Rows,
    place: &Place,
    #[comptime] b: Blocking,
) {
    share_fragments(sums, shared, b);
    let pitch = comptime!(b.right.pitch);
    let (first_row, column) = loader(b.right);
    let mut low_sum = splat(0.0);
    let mut low_squares = splat(0.0);
    let mut high_sum = splat(0.0);
    let mut high_squares = splat(0.0);
    for i in 0..comptime!(b.m / b.right.sweep) {
        let local = first_row + i * b.right.sweep;
        let row = place.tile * b.m + local;
        if row < place.pixels && place.first_column + column < place.columns {
            let index = rows.at(place.pixel(row), place.first_column + column);
            let mut words = Vector::<u32, Four>::cast_from(shared[local * pitch + column]);
            let low = unpack(words, 0usize);
            let high = unpack(words, 1usize);
            if place.mode == ADD {
                let old = Vector::<u32, Four>::cast_from(to[index]);
                words = pack(low + unpack(old, 0usize), high + unpack(old, 1usize));
            }
            to[index] = Vector::cast_from(words);
            low_sum += low;
            high_sum += high;
            low_squares = fma(low, low, low_squares);
            high_squares = fma(high, high, high_squares);
        }
    }
    if place.mode == STORE_AND_SUM {
        sync_cube();
        let first = 4 * UNIT_POS as usize;
        shared[first] = Vector::reinterpret(low_sum);
        shared[first + 1] = Vector::reinterpret(low_squares);
        shared[first + 2] = Vector::reinterpret(high_sum);
        shared[first + 3] = Vector::reinterpret(high_squares);
    }
}

#[cube]
fn write_quads<P: Numeric, S: Numeric>(
    sums: &Sums,
    shared: &mut Shared<[Vector<S, Four>]>,
    to: &mut [Vector<P, Four>],
    rows: &Rows,
    place: &Place,
    #[comptime] b: Blocking,
) {
    let (down, across) = owner(b);
    let columns = comptime!(b.sub_n / 4);
    #[unroll]
    for i in 0..b.sub_m {
        let row = place.tile * b.m + down + comptime!(i * b.down);
        let start = rows.at(place.pixel(row), 0);
        #[unroll]
        for j in 0..columns {
            let column = place.first_column + across + comptime!(j * b.across);
            let inside_row = row < place.pixels;
            let inside_column = column < place.columns;
            if inside_row && inside_column {
                let old = load_if(place.mode == ADD, &*to, start + column);
                to[start + column] = Vector::cast_from(sums.quads[comptime!(i * columns + j)] + Quad::cast_from(old));
            }
        }
    }
    if place.mode == STORE_AND_SUM {
        // Rows past the end were loaded as zeros, so they add nothing.
        #[unroll]
        for j in 0..columns {
            let mut sum = splat(0.0);
            let mut squares = splat(0.0);
            #[unroll]
            for i in 0..b.sub_m {
                let value = sums.quads[comptime!(i * columns + j)];
                sum += value;
                squares = fma(value, value, squares);
            }
            let first = down * comptime!(b.n / 2) + 2 * (across + comptime!(j * b.across));
            shared[first] = Vector::reinterpret(sum);
            shared[first + 1] = Vector::reinterpret(squares);
        }
    }
}

/// Adds up the threads' sums, which lie in shared memory as `[group of rows][channel / 4][sum, sum of squares]`.
#[cube]
fn write_totals<S: Numeric>(
    shared: &Shared<[Vector<S, Four>]>,
    totals: &mut [Quad],
    place: &Place,
    #[comptime] b: Blocking,
) {
    sync_cube();
    let per_vector = comptime!(b.lanes / 2);
    let first = place.first_column * per_vector;
    let width = place.columns * per_vector;
    for column in range_stepped(UNIT_POS as usize, min(comptime!(b.n / 2), width - first), b.threads) {
        let mut total = splat(0.0);
        for group in 0..comptime!(if b.matrix { b.right.sweep } else { b.down }) {
            total += Quad::reinterpret(shared[group * comptime!(b.n / 2) + column]);
        }
        totals[place.tile * width + first + column] = total;
    }
}
