//! How a convolution's results leave in inference: with the bias, the activation and the residual already applied.

use cubecl::prelude::*;

use super::blocks::{narrow, widen};
use super::input::STORED;
use super::product::{Geometry, place, product};
use super::results::{load_column, own_column, own_pixels, store, take};
use crate::gpu::kernel::view::{At, Four, Overflow, Quad, Rows, View, load_if};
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

#[cube]
#[allow(clippy::too_many_arguments)]
pub fn finish_kernel<P: Numeric, S: Numeric>(
    from: &[Vector<P, Four>],
    weights: &[Vector<P, Four>],
    to: &mut [Vector<P, Four>],
    biases: &[Quad],
    residual: &[Vector<P, Four>],
    g: &Geometry,
    operands: &Operands,
    overflow: &Overflow,
    #[comptime] b: Blocking,
    #[comptime] pointwise: bool,
    #[comptime] activation: Activation,
) {
    let (mut shared, place) = (Shared::<[Vector<S, Four>]>::new_slice(b.shared), place(g, b, pointwise));
    let sums = product(from, from, biases, weights, &mut shared, g, &place, overflow, b, pointwise, comptime!(STORED));
    // Only a data gradient's pixels are spread out.
    let pixels = own_pixels(g, &place, b, true);
    let quads = comptime!(b.lanes / 4);
    #[unroll]
    for j in 0..b.own_columns {
        let mut values = take::<P, S>(&sums, &mut shared, j, b);
        let column = place.first_column + own_column(j, b);
        let (has_column, has_residual) = (column < place.columns, operands.has_residual != 0);
        let added = load_column(has_column && has_residual, residual, &operands.residual, &pixels, column, b);
        let mut bias = Array::<Quad>::new(quads);
        #[unroll]
        for quad in 0..quads {
            bias[quad] = load_if(has_column, biases, operands.bias + quads * column + quad);
        }
        #[unroll]
        for i in 0..b.own_rows {
            let mut results = Array::<Quad>::new(quads);
            #[unroll]
            for quad in 0..quads {
                let value = widen(values[i], quad, b);
                let result = activated(value + bias[quad], activation) + widen(added[i], quad, b);
                results[quad] = overflow.mark(result, max(value.abs(), result.abs()));
            }
            values[i] = narrow(results[0], results[comptime!(quads - 1)], b);
        }
        store(&mut values, to, g, &place, &pixels, own_column(j, b), false, b);
    }
}
