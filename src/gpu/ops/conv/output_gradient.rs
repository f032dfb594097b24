//! The gradient of a convolution's output, as the weight gradient loads it.
//!
//! It may be *derived* there from the gradient after BatchNorm and the activation, which saves a pass over it. The weight
//! gradient then keeps it for the data gradient, if there is one.

use cubecl::prelude::*;

use super::blocks::{fetch, loaded_row, loader, narrow, widen};
use super::input::{Pieces, Source, piece};
use crate::gpu::compile::layout::COEFFICIENTS;
use crate::gpu::kernel::view::{Four, Overflow, Quad, Rows, Runs, View};
use crate::gpu::ops::norm::kernels::Applied;
use crate::gpu::ops::norm::terms::GradientTerms;
use crate::gpu::runtime::launch::numbers;
use crate::gpu::tiling::Blocking;
use crate::net::activation::Activation;

#[derive(Clone, Copy)]
pub struct OutputGradient<'a> {
    /// Nothing of it is deferred, and it has two pieces only if something comes `before`.
    pub source: Source<'a>,
    /// What lies between the convolution and the values whose gradient `source` is.
    pub before: Option<Applied<'a>>,
    /// It gets what is derived.
    pub kept: Option<View<'a>>,
}

impl<'a> From<View<'a>> for OutputGradient<'a> {
    fn from(view: View<'a>) -> Self {
        Self { source: view.into(), before: None, kept: None }
    }
}

impl<'a> OutputGradient<'a> {
    pub fn coefficients(self) -> Option<Runs<'a>> {
        self.before.map(|it| it.coefficients.run(COEFFICIENTS * it.z.columns))
    }

    pub fn derivation(self, lanes: usize) -> Derivation {
        let rows = |view: Option<View>| view.map_or(Rows { offset: 0, pitch: 0 }, |view| view.rows(lanes));
        Derivation {
            rows: self.source.first.view().rows(lanes),
            columns: self.source.columns() / lanes,
            pieces: self.source.pieces(lanes),
            z: rows(self.before.map(|it| it.z)),
            terms: self.before.map_or(0, |it| it.coefficients.offset / 4),
            kept: rows(self.kept),
        }
    }
}

numbers! {
    /// An [`OutputGradient`] as a kernel sees it. Nothing is kept at a pitch of zero.
    pub struct Derivation {
        rows: Rows,
        /// In vectors.
        pub columns: usize,
        pieces: Pieces,
        z: Rows,
        terms: usize,
        kept: Rows,
    }
}

/// Fetches the block that starts at `first_pixel`, and if it is to be `derived`, the same of `z` into `before`.
#[cube]
#[allow(clippy::too_many_arguments)]
pub fn fetch_gradient<P: Numeric>(
    values: &mut Array<Vector<P, Four>>,
    before: &mut Array<Vector<P, Four>>,
    dy: &[Vector<P, Four>],
    second_dy: &[Vector<P, Four>],
    z: &[Vector<P, Four>],
    derivation: &Derivation,
    first_pixel: usize,
    end_pixel: usize,
    column: usize,
    #[comptime] b: Blocking,
    #[comptime] derived: Option<Activation>,
) {
    if comptime!(derived.is_some()) {
        let piece = piece(&derivation.pieces, &derivation.rows, column, true);
        if piece.is_second {
            fetch(values, second_dy, &piece.rows, first_pixel, end_pixel, column, b.right);
        } else {
            fetch(values, dy, &piece.rows, first_pixel, end_pixel, column, b.right);
        }
        fetch(before, z, &derivation.z, first_pixel, end_pixel, column, b.right);
    } else {
        fetch(values, dy, &derivation.rows, first_pixel, end_pixel, column, b.right);
    }
}

/// Turns what [`fetch_gradient`] gave into the gradient of `z`. A thread that `keeps` it stores it too.
#[cube]
#[allow(clippy::too_many_arguments)]
pub fn derive<P: Numeric>(
    values: &mut Array<Vector<P, Four>>,
    before: &Array<Vector<P, Four>>,
    coefficients: &[Quad],
    kept: &mut [Vector<P, Four>],
    derivation: &Derivation,
    overflow: &Overflow,
    first_pixel: usize,
    end_pixel: usize,
    column: usize,
    keeps: bool,
    #[comptime] b: Blocking,
    #[comptime] derived: Option<Activation>,
) {
    if comptime!(derived.is_some()) {
        let (quads, activation) = (comptime!(b.lanes / 4), comptime!(derived.unwrap_or(Activation::Identity)));
        let own = derivation.terms + column * comptime!(quads * COEFFICIENTS);
        let mut terms = Sequence::<GradientTerms>::new();
        #[unroll]
        for quad in 0..quads {
            terms.push(GradientTerms::new(coefficients, own + comptime!(quad * COEFFICIENTS)));
        }
        #[unroll]
        for i in 0..b.right.loads {
            let mut results = Array::<Quad>::new(quads);
            #[unroll]
            for quad in 0..quads {
                let (gradient, z) = (widen(values[i], quad, b), widen(before[i], quad, b));
                let result = terms.index(quad).gradient(gradient, z, activation);
                results[quad] = overflow.mark(result, result);
            }
            values[i] = narrow(results[0], results[comptime!(quads - 1)], b);
        }
        let (first_row, _) = loader(b.right);
        let rows = select(keeps && derivation.kept.pitch > 0, min(end_pixel - first_pixel, b.k), 0);
        #[unroll]
        for i in 0..b.right.loads {
            let row = loaded_row(first_row, i, b.right);
            if row < rows {
                kept[derivation.kept.at(first_pixel + row, column)] = values[i];
            }
        }
    }
}
