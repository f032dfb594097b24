//! The inner product in packed f16. Most GPUs multiply and add a pair of f16 as fast as one f32.
//!
//! Both operands lie in shared memory along the sum, so a pair is two terms of one result and nothing has to be
//! rearranged. Only one stage's products are summed in f16, and those sums in f32, so rounding does not grow with the
//! length of the whole sum.

use cubecl::prelude::*;
use half::f16;

use super::gemm::owner;
use crate::gpu::kernel::view::{Four, Quad};
use crate::gpu::tiling::Blocking;

type Pair = Vector<f16, Const<2>>;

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
