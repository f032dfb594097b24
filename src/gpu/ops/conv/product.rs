//! A convolution's forward pass and data gradient, as one implicit matrix product with a row per pixel.
//!
//! The data gradient is the convolution of the output's gradient with the mirrored, transposed weights. At stride 2
//! each of the four positions in the stride meets its own subset of the taps, and is a product of its own.

use cubecl::prelude::*;

use super::blocks::{Held, aim, fetch, hold, loader, stash};
use super::gemm::{Sums, multiply, zero_sums};
use super::input::{Pieces, complete, load_piece, piece};
use crate::gpu::kernel::view::{Four, Overflow, Quad, Rows};
use crate::gpu::runtime::launch::numbers;
use crate::gpu::tiling::Blocking;
use crate::net::activation::Activation;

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
        pub pieces: Pieces,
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

/// Computes the workgroup's part. Afterwards `shared` is free. Only a `deferred` input needs `second` and `coefficients`.
#[cube]
#[allow(clippy::too_many_arguments)]
pub fn product<P: Numeric, S: Numeric>(
    from: &[Vector<P, Four>],
    second: &[Vector<P, Four>],
    coefficients: &[Quad],
    weights: &[Vector<P, Four>],
    shared: &mut Shared<[Vector<S, Four>]>,
    g: &Geometry,
    place: &Place,
    overflow: &Overflow,
    #[comptime] b: Blocking,
    #[comptime] pointwise: bool,
    #[comptime] deferred: Option<Activation>,
) -> Sums {
    if comptime!(b.packed) {
        let mut halves = Shared::<[Vector<P, Four>]>::new_slice(b.halves);
        add_products(from, second, coefficients, weights, &mut halves, g, place, overflow, b, pointwise, deferred)
    } else {
        add_products(from, second, coefficients, weights, shared, g, place, overflow, b, pointwise, deferred)
    }
}

#[cube]
#[allow(clippy::too_many_arguments)]
fn add_products<P: Numeric, S: Numeric>(
    from: &[Vector<P, Four>],
    second: &[Vector<P, Four>],
    coefficients: &[Quad],
    weights: &[Vector<P, Four>],
    shared: &mut Shared<[Vector<S, Four>]>,
    g: &Geometry,
    place: &Place,
    overflow: &Overflow,
    #[comptime] b: Blocking,
    #[comptime] pointwise: bool,
    #[comptime] deferred: Option<Activation>,
) -> Sums {
    let (mut sums, patches) = (zero_sums(b), patches(g, place, b, pointwise));
    let (mut left, mut right) = (hold::<P>(b.left), Array::<Vector<P, Four>>::new(b.right.loads));
    let (_, right_column) = loader(b.right);
    let right_column = min(place.first_column + right_column, place.columns - 1);
    // A position in the stride may meet no tap.
    let end_weight = select(patches.depth > 0, patches.first_weight + patches.depth * b.lanes, 1);
    let mut column = fetch_left(&mut left, from, second, g, place, &patches, 0, b, pointwise, deferred);
    fetch(&mut right, weights, &g.weights, patches.first_weight, end_weight, right_column, b.right);
    let mut stage = 0usize;
    for step in 0..(patches.depth + comptime!(b.left.columns - 1)) / b.left.columns {
        complete(&mut left, coefficients, &g.pieces, column, overflow, b, deferred, true);
        stash(&left.values, shared, stage, b.left);
        stash(&right, shared, stage, b.right);
        sync_cube();
        let next = (step + 1) * b.left.columns;
        column = fetch_left(&mut left, from, second, g, place, &patches, next, b, pointwise, deferred);
        fetch(
            &mut right,
            weights,
            &g.weights,
            patches.first_weight + next * b.lanes,
            end_weight,
            right_column,
            b.right,
        );
        stage = multiply(&mut sums, &*shared, stage, b);
    }
    if comptime!(b.stages > 1) {
        sync_cube();
    }
    sums
}

/// The rows of the gathered matrix `[pixel][tap, channel]` that a thread loads.
#[derive(CubeType)]
struct Patches {
    /// Vectors in a row, and taps in one line of the window.
    depth: usize,
    taps_x: usize,
    /// The row of the weights that meets the first tap.
    first_weight: usize,
    /// Of each one's top left tap.
    y: Array<usize>,
    x: Array<usize>,
    index: Array<usize>,
}

// Coordinates left of or above the image wrap around to huge numbers, so one comparison tests both edges.
#[cube]
fn patches(g: &Geometry, place: &Place, #[comptime] b: Blocking, #[comptime] pointwise: bool) -> Patches {
    let (window, (load_row, _)) = (&g.window, loader(b.left));
    let mut top = Array::<usize>::new(b.left.loads);
    let mut left = Array::<usize>::new(b.left.loads);
    let mut index = Array::<usize>::new(b.left.loads);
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
            top[i] = select(row < window.pixels, y * window.stride - above, 1usize << 30);
            left[i] = x;
            index[i] = g.from.at((line * window.stride - above) * window.width * window.stride + x, 0);
        }
    }
    Patches { depth, taps_x, first_weight, y: top, x: left, index }
}

/// Fetches the block that starts at `first_column`. Returns which of a pixel's vectors this thread has.
#[cube]
#[allow(clippy::too_many_arguments)]
fn fetch_left<P: Numeric>(
    held: &mut Held<P>,
    from: &[Vector<P, Four>],
    second: &[Vector<P, Four>],
    g: &Geometry,
    place: &Place,
    patches: &Patches,
    first_column: usize,
    #[comptime] b: Blocking,
    #[comptime] pointwise: bool,
    #[comptime] deferred: Option<Activation>,
) -> usize {
    let (window, (_, column)) = (&g.window, loader(b.left));
    let (column, may_split) = (first_column + column, comptime!(pointwise && deferred.is_some()));
    let mut vector = min(column, window.vectors - 1);
    let piece = piece(&g.pieces, &g.from, vector, may_split);
    if comptime!(pointwise) {
        aim(held, &piece.rows, place.first_row, window.pixels, column, window.vectors, b.left);
    } else {
        let tap = quotient(column, window.vectors);
        let tap_y = quotient(tap, patches.taps_x);
        let tap_x = tap - tap_y * patches.taps_x;
        let width = window.width * window.stride;
        let height = select(column < patches.depth, window.height * window.stride, 0);
        vector = column - tap * window.vectors;
        let offset = (tap_y * width + tap_x) * g.from.pitch + vector;
        #[unroll]
        for i in 0..b.left.loads {
            let inside_y = patches.y[i] + tap_y < height;
            let inside_x = patches.x[i] + tap_x < width;
            held.inside[i] = inside_y && inside_x;
            held.index[i] = patches.index[i] + offset;
        }
    }
    load_piece(held, from, second, &piece, b, may_split);
    vector
}
