//! A small matrix product in f32 sums, with any strides, for what is no convolution: attention and MuSGD.

use cubecl::prelude::*;

use super::view::{Quad, splat};

/// A workgroup of 256 threads computes a square of this side, each thread 4 x 4 of it.
pub const SIDE: usize = 64;
const DEPTH: usize = 16;

/// An operand as `[outer][term]`: the left one's rows, or the right one's columns.
#[derive(Clone, Copy, CubeType)]
pub struct Operand {
    pub offset: usize,
    pub outer_step: usize,
    pub term_step: usize,
    /// This workgroup's first, and the end of all.
    pub first: usize,
    pub end: usize,
}

/// Puts terms from `first_term` on into `shared` as `[term][outer / 4]`, with zeros past either end.
#[cube]
fn stage<T: Float>(
    values: &[T],
    operand: &Operand,
    first_term: usize,
    terms: usize,
    shared: &mut Shared<[Quad]>,
    #[comptime] start: usize,
) {
    // Neighbouring threads go along whichever side lies together in memory.
    let (slow, fast) = (UNIT_POS as usize / DEPTH, UNIT_POS as usize % DEPTH);
    let term = select(operand.term_step == 1, fast, slow);
    let vector = select(operand.term_step == 1, slow, fast);
    let mut quad = splat(0.0);
    #[unroll]
    for lane in 0..4usize {
        let outer = operand.first + 4 * vector + lane;
        if outer < operand.end && first_term + term < terms {
            let index = operand.offset + outer * operand.outer_step + (first_term + term) * operand.term_step;
            quad.insert(lane, f32::cast_from(values[index]));
        }
    }
    shared[start + term * comptime!(SIDE / 4 + 1) + vector] = quad;
}

/// This thread's first row and column within the workgroup's square.
#[cube]
pub fn corner() -> (usize, usize) {
    (4 * (UNIT_POS as usize / comptime!(SIDE / 4)), 4 * (UNIT_POS as usize % comptime!(SIDE / 4)))
}

/// This thread's four rows of the product. `most_terms` is at least `terms`, and must come from the launch's numbers,
/// since some compilers accept a barrier only in a loop that they can see all threads take.
#[cube]
pub fn multiply<A: Float, B: Float>(
    left_values: &[A],
    left: &Operand,
    right_values: &[B],
    right: &Operand,
    terms: usize,
    most_terms: usize,
) -> Array<Quad> {
    let (pitch, second) = (comptime!(SIDE / 4 + 1), comptime!(DEPTH * (SIDE / 4 + 1)));
    let mut shared = Shared::<[Quad]>::new_slice(comptime!(2 * DEPTH * (SIDE / 4 + 1)));
    let mut sums = Array::<Quad>::new(4usize);
    #[unroll]
    for i in 0..4usize {
        sums[i] = splat(0.0);
    }
    let (row, column) = corner();
    for first_term in range_stepped(0usize, most_terms, DEPTH) {
        if first_term < terms {
            stage(left_values, left, first_term, terms, &mut shared, 0usize);
            stage(right_values, right, first_term, terms, &mut shared, comptime!(DEPTH * (SIDE / 4 + 1)));
        }
        sync_cube();
        if first_term < terms {
            #[unroll]
            for term in 0..DEPTH {
                let lefts = shared[term * pitch + row / 4];
                let rights = shared[second + term * pitch + column / 4];
                #[unroll]
                for i in 0..4usize {
                    sums[i] = fma(splat(lefts.extract(i)), rights, sums[i]);
                }
            }
        }
        sync_cube();
    }
    sums
}
