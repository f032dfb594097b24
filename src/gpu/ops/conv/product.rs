//! A convolution's forward pass and data gradient, as one implicit matrix product with a row per pixel.
//!
//! The data gradient is the convolution of the output's gradient with the mirrored, transposed weights. At stride 2
//! each of the four positions in the stride meets its own subset of the taps, and is a product of its own.

use cubecl::prelude::*;

use super::gemm::{Sums, fetch, loader, multiply, stash, zero_sums};
use crate::gpu::kernel::view::{Four, Rows, load_if};
use crate::gpu::runtime::launch::numbers;
use crate::gpu::tiling::Blocking;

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

numbers! {
    pub struct Geometry {
        pub from: Rows,
        pub weights: Rows,
        pub to: Rows,
        pub window: Window,
        /// The data gradient's stride, 1 or 2. One less serves as both the mask and the shift that divide by it.
        pub spread: usize,
        pub first_tile: usize,
    }
}

/// A workgroup's part of the result.
#[derive(CubeType)]
pub struct Place {
    pub first_row: usize,
    /// In vectors, like `columns`.
    pub first_column: usize,
    pub columns: usize,
    /// Its position in the data gradient's stride.
    pub position_y: usize,
    pub position_x: usize,
    /// Its row among the sums of all workgroups.
    pub sum_row: usize,
}

#[cube]
pub fn place(g: &Geometry, #[comptime] b: Blocking, #[comptime] pointwise: bool) -> Place {
    let odd = if comptime!(pointwise) { 0usize.runtime() } else { g.spread - 1 };
    let (across, tile) = (CUBE_POS_X as usize, g.first_tile + CUBE_POS_Y as usize);
    Place {
        first_row: tile * b.m,
        first_column: (across >> (2 * odd)) * b.right.columns,
        columns: g.weights.pitch,
        position_y: (across >> odd) & odd,
        position_x: across & odd,
        sum_row: (tile << (2 * odd)) + (across & (3 * odd)),
    }
}

/// `value / divisor` for values under 2^20. An integer division costs ten times more.
#[cube]
pub fn quotient(value: usize, divisor: usize) -> usize {
    usize::cast_from((f32::cast_from(value) + 0.5) * (1.0 / f32::cast_from(divisor)))
}

/// Computes the workgroup's part. Afterwards `shared` is free.
#[cube]
pub fn product<P: Numeric, S: Numeric>(
    from: &[Vector<P, Four>],
    weights: &[Vector<P, Four>],
    shared: &mut Shared<[Vector<S, Four>]>,
    g: &Geometry,
    place: &Place,
    #[comptime] b: Blocking,
    #[comptime] pointwise: bool,
) -> Sums {
    let mut sums = zero_sums(b);
    if comptime!(b.packed) {
        let mut halves = Shared::<[Vector<P, Four>]>::new_slice(b.halves);
        add_products(&mut sums, from, weights, &mut halves, g, place, b, pointwise);
    } else {
        add_products(&mut sums, from, weights, shared, g, place, b, pointwise);
    }
    sums
}

// Coordinates left of or above the image wrap around to huge numbers, so one comparison tests both edges.
#[cube]
#[allow(clippy::too_many_arguments)]
fn add_products<P: Numeric, S: Numeric>(
    sums: &mut Sums,
    from: &[Vector<P, Four>],
    weights: &[Vector<P, Four>],
    shared: &mut Shared<[Vector<S, Four>]>,
    g: &Geometry,
    place: &Place,
    #[comptime] b: Blocking,
    #[comptime] pointwise: bool,
) {
    let (window, (load_row, load_column)) = (&g.window, loader(b.left));
    let mut corners =
        Corners { y: Array::new(b.left.loads), x: Array::new(b.left.loads), index: Array::new(b.left.loads) };
    let mut depth = window.vectors;
    let mut first_weight = 0usize;
    let mut taps_x = 1usize;
    if comptime!(!pointwise) {
        let odd = g.spread - 1;
        let skip_y = (window.pad + place.position_y) & odd;
        let skip_x = (window.pad + place.position_x) & odd;
        let taps_y = (window.kernel + odd - skip_y) >> odd;
        let even_taps = (window.kernel + odd - (window.pad & odd)) >> odd;
        let earlier_taps = (place.position_y * window.kernel + place.position_x * taps_y) * even_taps;
        taps_x = (window.kernel + odd - skip_x) >> odd;
        depth = taps_y * taps_x * window.vectors;
        first_weight = earlier_taps * window.vectors * b.lanes;

        let above = (window.pad - place.position_y - skip_y) >> odd;
        let before = (window.pad - place.position_x - skip_x) >> odd;
        let first_line = place.first_row / window.width;
        let first_y = first_line % window.height;
        #[unroll]
        for i in 0..b.left.loads {
            let row = place.first_row + load_row + comptime!(i * b.left.sweep);
            let lines = quotient(row - first_line * window.width, window.width);
            let (line, y) =
                (first_line + lines, first_y + lines - quotient(first_y + lines, window.height) * window.height);
            let x = (row - line * window.width) * window.stride - before;
            corners.y[i] = select(row < window.pixels, y * window.stride - above, 1usize << 30);
            corners.x[i] = x;
            corners.index[i] = g.from.at((line * window.stride - above) * window.width * window.stride + x, 0);
        }
    }

    let mut left = Array::<Vector<P, Four>>::new(b.left.loads);
    let mut right = Array::<Vector<P, Four>>::new(b.right.loads);
    let end_weight = first_weight + depth * b.lanes;
    if comptime!(pointwise) {
        fetch(&mut left, from, &g.from, place.first_row, window.pixels, 0, depth, b.left);
    } else {
        gather(&mut left, from, &g.from, window, &corners, load_column, taps_x, depth, b);
    }
    fetch(&mut right, weights, &g.weights, first_weight, end_weight, place.first_column, place.columns, b.right);
    let mut stage = 0usize;
    for step in 0..(depth + comptime!(b.left.columns - 1)) / b.left.columns {
        stash(&left, shared, stage, b.left);
        stash(&right, shared, stage, b.right);
        sync_cube();
        let next = (step + 1) * b.left.columns;
        if comptime!(pointwise) {
            fetch(&mut left, from, &g.from, place.first_row, window.pixels, next, depth, b.left);
        } else {
            gather(&mut left, from, &g.from, window, &corners, next + load_column, taps_x, depth, b);
        }
        let next_weight = first_weight + next * b.lanes;
        fetch(&mut right, weights, &g.weights, next_weight, end_weight, place.first_column, place.columns, b.right);
        stage = multiply(sums, &*shared, stage, b);
    }
    if comptime!(b.stages > 1) {
        sync_cube();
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
    let tap = quotient(column, window.vectors);
    let tap_y = quotient(tap, taps_x);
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
