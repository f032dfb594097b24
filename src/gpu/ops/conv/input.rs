//! A convolution's input as its kernels load it.
//!
//! An input may be *deferred*: BatchNorm and the activation have not been applied to it, and every kernel that loads it
//! does that itself. Since nothing has been written into a concatenation then, it may lie in two pieces.

use cubecl::prelude::*;

use super::blocks::{Held, clear_outside, load, narrow, widen};
use crate::gpu::compile::layout::COEFFICIENTS;
use crate::gpu::kernel::view::{Four, Overflow, Quad, Rows, Runs, View};
use crate::gpu::ops::norm::kernels::Value;
use crate::gpu::ops::norm::terms::Terms;
use crate::gpu::runtime::launch::numbers;
use crate::gpu::tiling::Blocking;
use crate::net::activation::Activation;

/// For a kernel whose input is never deferred.
pub const STORED: Option<Activation> = None;
const NOWHERE: usize = u32::MAX as usize;

/// A matrix whose columns lie in one place, or in two. Those that are deferred have one activation. An input has two
/// only if the convolution is pointwise and one of them is deferred.
#[derive(Clone, Copy)]
pub struct Source<'a> {
    pub first: Value<'a>,
    pub second: Option<Value<'a>>,
}

impl<'a> From<View<'a>> for Source<'a> {
    fn from(view: View<'a>) -> Self {
        Self { first: Value::Stored(view), second: None }
    }
}

impl<'a> Source<'a> {
    fn both(self) -> [Value<'a>; 2] {
        [self.first, self.second.unwrap_or(self.first)]
    }

    /// Twice the same, if there is only one.
    pub fn views(self) -> [View<'a>; 2] {
        self.both().map(Value::view)
    }

    pub fn columns(self) -> usize {
        self.first.view().columns + self.second.map_or(0, |second| second.view().columns)
    }

    pub fn activation(self) -> Option<Activation> {
        self.both().into_iter().find_map(Value::applied).map(|applied| applied.activation)
    }

    pub fn coefficients(self) -> Runs<'a> {
        let applied = self.both().into_iter().filter_map(Value::applied);
        let buffer = applied.clone().next().map_or(self.first.view().buffer, |it| it.coefficients.buffer);
        Runs::of(buffer, applied.map(|it| (it.coefficients.offset, COEFFICIENTS * it.z.columns)))
    }

    pub fn pieces(self, lanes: usize) -> Pieces {
        let [first, second] = self.views();
        let [first_terms, second_terms] =
            self.both().map(|it| it.applied().map_or(NOWHERE, |it| it.coefficients.offset / 4));
        Pieces { split: first.columns / lanes, second: second.rows(lanes), first_terms, second_terms }
    }
}

numbers! {
    /// A [`Source`] as a kernel sees it, but for the rows of the first piece.
    pub struct Pieces {
        /// The vectors in a row of the first.
        split: usize,
        second: Rows,
        /// Where each one's coefficients start, if it is deferred.
        first_terms: usize,
        second_terms: usize,
    }
}

/// Where one column of a [`Source`] lies.
#[derive(CubeType)]
pub struct Piece {
    pub is_second: bool,
    /// They take the column among those of both pieces.
    pub rows: Rows,
}

/// Unless it `may_split`, there is only the `first`.
#[cube]
pub fn piece(pieces: &Pieces, first: &Rows, column: usize, #[comptime] may_split: bool) -> Piece {
    let is_second = if comptime!(may_split) { column >= pieces.split } else { false.runtime() };
    let offset = select(is_second, pieces.second.offset - pieces.split, first.offset);
    Piece { is_second, rows: Rows { offset, pitch: select(is_second, pieces.second.pitch, first.pitch) } }
}

/// Loads what `held` is aimed at.
#[cube]
pub fn load_piece<P: Numeric>(
    held: &mut Held<P>,
    first: &[Vector<P, Four>],
    second: &[Vector<P, Four>],
    piece: &Piece,
    #[comptime] b: Blocking,
    #[comptime] may_split: bool,
) {
    if comptime!(may_split) {
        if piece.is_second {
            load(held, second, b.left);
        } else {
            load(held, first, b.left);
        }
    } else {
        load(held, first, b.left);
    }
}

/// Makes what was loaded of `column` ready to be multiplied. With `marks`, a saturated value becomes infinite.
#[cube]
#[allow(clippy::too_many_arguments)]
pub fn complete<P: Numeric>(
    held: &mut Held<P>,
    coefficients: &[Quad],
    pieces: &Pieces,
    column: usize,
    overflow: &Overflow,
    #[comptime] b: Blocking,
    #[comptime] deferred: Option<Activation>,
    #[comptime] marks: bool,
) {
    if comptime!(deferred.is_some()) {
        let (quads, is_second) = (comptime!(b.lanes / 4), column >= pieces.split);
        let start = select(is_second, pieces.second_terms, pieces.first_terms);
        if start != NOWHERE {
            let own = start + (column - select(is_second, pieces.split, 0)) * comptime!(quads * COEFFICIENTS);
            let mut terms = Sequence::<Terms>::new();
            #[unroll]
            for quad in 0..quads {
                terms.push(Terms::new(coefficients, own + comptime!(quad * COEFFICIENTS)));
            }
            #[unroll]
            for i in 0..b.left.loads {
                let mut results = Array::<Quad>::new(quads);
                #[unroll]
                for quad in 0..quads {
                    let z = widen(held.values[i], quad, b);
                    let result = terms.index(quad).apply(z, comptime!(deferred.unwrap_or(Activation::Identity)));
                    results[quad] =
                        if comptime!(marks) { overflow.mark(result, max(z.abs(), result.abs())) } else { result };
                }
                held.values[i] = narrow(results[0], results[comptime!(quads - 1)], b);
            }
        }
    }
    if comptime!(deferred.is_some() || !b.left.branches) {
        clear_outside(held, b.left);
    }
}
