//! The inner product in packed f16, for GPUs without matrix units: one instruction multiplies and adds two pairs.
//!
//! Only the terms of one block are summed in f16. Each such sum is then added to a total in f32, so the rounding does
//! not grow with the length of the product.

use cubecl::prelude::*;
use half::f16;

use crate::gpu::kernel::view::{Four, Quad};
use crate::gpu::tiling::Blocking;

type Halves = Vector<f16, Four>;

/// Four of the eight halves in `words`.
#[cube]
pub fn halves(words: Vector<u32, Four>, #[comptime] half: usize) -> Halves {
    let mut pair = Vector::<u32, Const<2>>::empty();
    pair.insert(0usize, words.extract(comptime!(2 * half)));
    pair.insert(1usize, words.extract(comptime!(2 * half + 1)));
    Halves::reinterpret(pair)
}

#[cube]
fn eight<S: Numeric>(shared: &Shared<[Vector<S, Four>]>, index: usize) -> Sequence<Halves> {
    let words = Vector::<u32, Four>::cast_from(shared[index]);
    let mut both = Sequence::<Halves>::new();
    both.push(halves(words, 0usize));
    both.push(halves(words, 1usize));
    both
}

/// Adds the `lane`th of `lefts` times all of `rights` to a row of sums.
#[cube]
fn add_row(
    sums: &mut Array<Halves>,
    lefts: &Sequence<Halves>,
    rights: &Sequence<Halves>,
    #[comptime] lane: usize,
    #[comptime] row: usize,
) {
    let term = Halves::new(lefts.index(comptime!(lane / 4)).extract(comptime!(lane % 4)));
    #[unroll]
    for j in 0..2usize {
        sums[comptime!(2 * row + j)] = fma(term, *rights.index(j), sums[comptime!(2 * row + j)]);
    }
}

/// A thread owns eight neighbouring columns. Its rows are `down + i * b.down`, or, if the left block is `[k][m]`, the
/// eight from `8 * down` on.
#[cube]
pub fn multiply_packed<S: Numeric>(
    totals: &mut Array<Quad>,
    shared: &Shared<[Vector<S, Four>]>,
    stage: usize,
    owner: (usize, usize),
    #[comptime] b: Blocking,
) {
    let (down, across) = owner;
    let right = stage + b.right.start + across;
    let mut sums = Array::<Halves>::new(comptime!(2 * b.sub_m));
    #[unroll]
    for i in 0..comptime!(2 * b.sub_m) {
        sums[i] = Halves::from_int(0);
    }
    if comptime!(b.transposed) {
        #[unroll]
        for term in 0..b.k {
            let lefts = eight(shared, stage + down + comptime!(term * b.left.pitch));
            let rights = eight(shared, right + comptime!(term * b.right.pitch));
            #[unroll]
            for row in 0..b.sub_m {
                add_row(&mut sums, &lefts, &rights, row, row);
            }
        }
    } else {
        let left = stage + down * b.left.pitch;
        #[unroll]
        for step in 0..comptime!(b.k / 8) {
            let mut rights = Sequence::<Sequence<Halves>>::new();
            #[unroll]
            for term in 0..8usize {
                rights.push(eight(shared, right + comptime!((8 * step + term) * b.right.pitch)));
            }
            #[unroll]
            for row in 0..b.sub_m {
                let lefts = eight(shared, left + comptime!(row * b.down * b.left.pitch + step));
                #[unroll]
                for term in 0..8usize {
                    add_row(&mut sums, &lefts, rights.index(term), term, row);
                }
            }
        }
    }
    #[unroll]
    for i in 0..comptime!(2 * b.sub_m) {
        totals[i] += Quad::cast_from(sums[i]);
    }
}
