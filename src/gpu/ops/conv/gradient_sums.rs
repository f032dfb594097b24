//! A data gradient that also takes the sums for the backward pass of the BatchNorms that gave its convolution's input.
//! That saves reading the gradient again.

use cubecl::prelude::*;

use super::blocks::widen;
use super::input::STORED;
use super::product::{Geometry, place, product};
use super::results::{ADD, is_inside, own_column, own_pixels, share_sums, store, take, write_totals};
use crate::gpu::compile::layout::COEFFICIENTS;
use crate::gpu::kernel::view::{Four, Overflow, Quad, Rows};
use crate::gpu::ops::norm::kernels::Applied;
use crate::gpu::ops::norm::sums::GradientSums;
use crate::gpu::runtime::launch::numbers;
use crate::gpu::tiling::Blocking;
use crate::net::activation::Activation;

numbers! {
    /// The columns of the result that are one BatchNorm's, and where its `z` and its coefficients lie. All count vectors.
    pub struct Normalised {
        first: usize,
        columns: usize,
        z: Rows,
        coefficients: usize,
    }
}

impl Normalised {
    pub fn new((first, Applied { z, coefficients, .. }): (usize, Applied), lanes: usize) -> Self {
        Self {
            first: first / lanes,
            columns: z.columns / lanes,
            z: z.rows(lanes),
            coefficients: coefficients.offset / 4,
        }
    }

    /// Without columns if it is `unused`.
    pub fn unless(self, unused: bool) -> Self {
        Self { columns: if unused { 0 } else { self.columns }, ..self }
    }
}

/// The totals of columns that are neither `one`'s nor the `other`'s mean nothing.
#[cube]
#[allow(clippy::too_many_arguments)]
pub fn data_gradient_kernel<P: Numeric, S: Numeric>(
    from: &[Vector<P, Four>],
    weights: &[Vector<P, Four>],
    to: &mut [Vector<P, Four>],
    totals: &mut [Quad],
    one_z: &[Vector<P, Four>],
    other_z: &[Vector<P, Four>],
    coefficients: &[Quad],
    mode: u32,
    g: &Geometry,
    one: &Normalised,
    other: &Normalised,
    overflow: &Overflow,
    #[comptime] b: Blocking,
    #[comptime] pointwise: bool,
    #[comptime] activation: Activation,
) {
    let (mut shared, place) = (Shared::<[Vector<S, Four>]>::new_slice(b.shared), place(g, b, pointwise));
    let results =
        product(from, from, coefficients, weights, &mut shared, g, &place, overflow, b, pointwise, comptime!(STORED));
    let pixels = own_pixels(g, &place, b, pointwise);
    #[unroll]
    for j in 0..b.own_columns {
        let column = own_column(j, b);
        // A column before the first wraps around to a huge number.
        let (in_one, in_other) = (place.first_column + column - one.first, place.first_column + column - other.first);
        let (is_one, is_other) = (in_one < one.columns, in_other < other.columns);
        let mut z = Array::<Vector<P, Four>>::new(b.own_rows);
        let mut values = take::<P, S>(&results, &mut shared, j, b);
        // Any `z` will do for a row or a column that counts for nothing.
        if is_other {
            load_z(&mut z, other_z, &other.z, &pixels, in_other, b);
        } else {
            load_z(&mut z, one_z, &one.z, &pixels, select(is_one, in_one, 0), b);
        }
        store(&mut values, to, g, &place, &pixels, column, mode == ADD, b);
        if comptime!(b.matrix) {
            sync_cube();
        }
        let per_vector = comptime!(b.lanes / 4 * COEFFICIENTS);
        let of_one = one.coefficients + select(is_one, in_one, 0) * per_vector;
        let first = select(is_other, other.coefficients + in_other * per_vector, of_one);
        #[unroll]
        for quad in 0..comptime!(b.lanes / 4) {
            let own = first + comptime!(quad * COEFFICIENTS);
            let mut sums = GradientSums::new(coefficients, own, true);
            // Rows past the end have a gradient of zero.
            #[unroll]
            for i in 0..b.own_rows {
                sums.add(widen(values[i], quad, b), widen(z[i], quad, b), activation);
            }
            share_sums(&mut shared, column, quad, sums.sum(overflow), sums.moment(coefficients, own, true), b);
        }
    }
    write_totals(&shared, totals, &place, b);
}

#[cube]
fn load_z<P: Numeric>(
    z: &mut Array<Vector<P, Four>>,
    buffer: &[Vector<P, Four>],
    rows: &Rows,
    pixels: &Array<usize>,
    column: usize,
    #[comptime] b: Blocking,
) {
    #[unroll]
    for i in 0..b.own_rows {
        z[i] = buffer[rows.at(select(is_inside(pixels[i]), pixels[i], 0), column)];
    }
}
