//! How a convolution's results leave in inference: with the bias, the activation and the residual already applied.

use cubecl::prelude::*;

use super::gemm::{Sums, loader, owner};
use super::product::{Place, pack, unpack};
use crate::gpu::kernel::view::{At, Four, Quad, Rows, View, load_if};
use crate::gpu::ops::norm::activation::activated;
use crate::gpu::runtime::launch::numbers;
use crate::gpu::tiling::Blocking;
use crate::net::activation::Activation;

/// `activation(result + bias) + residual`.
#[derive(Clone, Copy)]
pub struct Epilogue<'a> {
    pub bias: At<'a>,
    pub activation: Activation,
    pub residual: Option<View<'a>>,
}

numbers! {
    /// Where an [`Epilogue`]'s operands lie, in vectors.
    pub struct Operands {
        bias: usize,
        residual: Rows,
        has_residual: u32,
    }
}

impl Epilogue<'_> {
    pub(super) fn operands(&self, lanes: usize) -> Operands {
        let residual = self.residual.map_or(Rows { offset: 0, pitch: 0 }, |view| view.rows(lanes));
        Operands { bias: self.bias.offset / 4, residual, has_residual: self.residual.is_some().into() }
    }
}

/// Takes the results of matrix units from shared memory.
#[cube]
#[allow(clippy::too_many_arguments)]
pub fn finish_fragments<P: Numeric, S: Numeric>(
    shared: &Shared<[Vector<S, Four>]>,
    biases: &[Quad],
    residual: &[Vector<P, Four>],
    to: &mut [Vector<P, Four>],
    rows: &Rows,
    operands: &Operands,
    place: &Place,
    #[comptime] b: Blocking,
    #[comptime] activation: Activation,
) {
    let (first_row, local_column) = loader(b.right);
    let column = place.first_column + local_column;
    if column < place.columns {
        let low_bias = biases[operands.bias + 2 * column];
        let high_bias = biases[operands.bias + 2 * column + 1];
        for i in 0..comptime!(b.m / b.right.sweep) {
            let local = first_row + i * b.right.sweep;
            let row = place.tile * b.m + local;
            if row < place.pixels {
                let added = load_if(operands.has_residual != 0, residual, operands.residual.at(row, column));
                let added = Vector::<u32, Four>::cast_from(added);
                let words = Vector::<u32, Four>::cast_from(shared[local * b.right.pitch + local_column]);
                let low = activated(unpack(words, 0usize) + low_bias, unpack(added, 0usize), activation);
                let high = activated(unpack(words, 1usize) + high_bias, unpack(added, 1usize), activation);
                to[rows.at(row, column)] = Vector::cast_from(pack(low, high));
            }
        }
    }
}

#[cube]
#[allow(clippy::too_many_arguments)]
pub fn finish_quads<P: Numeric>(
    sums: &Sums,
    biases: &[Quad],
    residual: &[Vector<P, Four>],
    to: &mut [Vector<P, Four>],
    rows: &Rows,
    operands: &Operands,
    place: &Place,
    #[comptime] b: Blocking,
    #[comptime] activation: Activation,
) {
    let (down, across) = owner(b);
    let columns = comptime!(b.sub_n / 4);
    #[unroll]
    for j in 0..columns {
        let column = place.first_column + across + comptime!(j * b.across);
        let inside_column = column < place.columns;
        let bias = load_if(inside_column, biases, operands.bias + column);
        #[unroll]
        for i in 0..b.sub_m {
            let row = place.tile * b.m + down + comptime!(i * b.down);
            let inside_row = row < place.pixels;
            if inside_row && inside_column {
                let added = load_if(operands.has_residual != 0, residual, operands.residual.at(row, column));
                let value = sums.quads[comptime!(i * columns + j)] + bias;
                to[rows.at(row, column)] = Vector::cast_from(activated(value, Quad::cast_from(added), activation));
            }
        }
    }
}
