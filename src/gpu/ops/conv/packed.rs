//! The inner product in packed f16. Most GPUs multiply and add a pair of f16 as fast as one f32.
//!
//! Both operands lie in shared memory along the sum, so a pair is two terms of one result and nothing has to be
//! rearranged. Only one stage's products are summed in f16, and those sums in f32, so rounding does not grow with the
//! length of the whole sum.

use cubecl::prelude::*;
use half::f16;

use super::gemm::{loader, owner};
use crate::gpu::kernel::view::{Four, Quad};
use crate::gpu::tiling::{Block, Blocking};

type Pair = Vector<f16, Const<2>>;

/// Moves a fetched `[k][outer]` block into shared memory as `[outer % 4][outer / 4][k]`, in which order neighbouring
/// threads use different banks. Each thread has fetched whole squares of four rows.
#[cube]
pub fn stash_turned<P: Numeric, S: Numeric>(
    held: &Array<Vector<P, Four>>,
    shared: &mut Shared<[Vector<S, Four>]>,
    stage: usize,
    #[comptime] block: Block,
) {
    let (row, column) = loader(block);
    let first = stage + block.start + column * block.pitch + row;
    let mut has_squares = true;
    if comptime!(4 * block.sweep > block.rows) {
        has_squares = row < comptime!(block.rows / 4);
    }
    if has_squares {
        #[unroll]
        for index in 0..block.loads {
            let (square, lane) = (comptime!(index / 4), comptime!(index % 4));
            let mut turned = Vector::<P, Four>::empty();
            #[unroll]
            for i in 0..4usize {
                turned.insert(i, held[comptime!(4 * square + i)].extract(lane));
            }
            let offset = comptime!(lane * block.columns * block.pitch + square * block.sweep);
            shared[first + offset] = Vector::cast_from(turned);
        }
    }
}

/// Eight terms from `start` on. Compilers make one load of them.
#[cube]
fn eight_terms<S: Numeric>(shared: &Shared<[Vector<S, Four>]>, start: usize) -> Sequence<Pair> {
    let mut pairs = Sequence::<Pair>::new();
    #[unroll]
    for vector in 0..2usize {
        let four = Vector::<f16, Four>::cast_from(shared[start + vector]);
        #[unroll]
        for half in 0..2usize {
            let mut pair = Pair::empty();
            pair.insert(0usize, four.extract(comptime!(2 * half)));
            pair.insert(1usize, four.extract(comptime!(2 * half + 1)));
            pairs.push(pair);
        }
    }
    pairs
}

/// A thread owns the same rows and columns as in f32.
#[cube]
pub fn multiply_packed<S: Numeric>(
    sums: &mut Array<Quad>,
    shared: &Shared<[Vector<S, Four>]>,
    stage: usize,
    #[comptime] b: Blocking,
) {
    let (down, across) = owner(b);
    let (left, right) = (stage + down * b.left.pitch, stage + across * b.right.pitch);
    let mut parts = Array::<Pair>::new(comptime!(b.sub_m * b.sub_n));
    #[unroll]
    for i in 0..comptime!(b.sub_m * b.sub_n) {
        parts[i] = Vector::from_int(0);
    }
    #[unroll]
    for step in 0..comptime!(b.k / 8) {
        let mut columns = Sequence::<Sequence<Pair>>::new();
        #[unroll]
        for j in 0..b.sub_n {
            columns.push(eight_terms(shared, right + comptime!(b.right.line(j, b.across) + 2 * step)));
        }
        #[unroll]
        for i in 0..b.sub_m {
            let row = eight_terms(shared, left + comptime!(b.left.line(i, b.down) + 2 * step));
            #[unroll]
            for index in 0..comptime!(4 * b.sub_n) {
                let (pair, j) = (comptime!(index / b.sub_n), comptime!(index % b.sub_n));
                let slot = comptime!(i * b.sub_n + j);
                parts[slot] = fma(*row.index(pair), *columns.index(j).index(pair), parts[slot]);
            }
        }
    }
    #[unroll]
    for i in 0..comptime!(b.sub_m * b.sub_n / 4) {
        let mut whole = Quad::empty();
        #[unroll]
        for lane in 0..4usize {
            let part = parts[comptime!(4 * i + lane)];
            whole.insert(lane, f32::cast_from(part.extract(0usize) + part.extract(1usize)));
        }
        sums[i] += whole;
    }
}
