//! How an operand's blocks get from memory into a workgroup's registers, and from there into its shared memory.

use cubecl::prelude::*;
use half::f16;

use crate::gpu::kernel::view::{Four, Quad, Rows, load_if};
use crate::gpu::tiling::{Block, Blocking};

/// The first row, and the column, that this thread loads of a block.
#[cube]
pub fn loader(#[comptime] block: Block) -> (usize, usize) {
    (UNIT_POS as usize / block.columns, UNIT_POS as usize % block.columns)
}

/// The row of a block that is a thread's load number `i`, given its first from [`loader`].
#[cube]
pub fn loaded_row(first: usize, #[comptime] i: usize, #[comptime] block: Block) -> usize {
    let run = comptime!(if block.turned { 4usize } else { 1usize });
    first * run + comptime!(i % run + i / run * run * block.sweep)
}

/// A thread's share of a block of the left operand, which is zero wherever it lies outside its matrix.
#[derive(CubeType)]
pub struct Held<P: Numeric> {
    /// Where each vector comes from, if it is `inside`.
    pub index: Array<usize>,
    pub inside: Array<bool>,
    pub values: Array<Vector<P, Four>>,
}

#[cube]
pub fn hold<P: Numeric>(#[comptime] block: Block) -> Held<P> {
    Held::<P> { index: Array::new(block.loads), inside: Array::new(block.loads), values: Array::new(block.loads) }
}

/// Aims at the block of a plain matrix that starts at `first_row`. `column` is this thread's.
#[cube]
pub fn aim<P: Numeric>(
    held: &mut Held<P>,
    rows: &Rows,
    first_row: usize,
    end_row: usize,
    column: usize,
    end_column: usize,
    #[comptime] block: Block,
) {
    let (row, _) = loader(block);
    #[unroll]
    for i in 0..block.loads {
        let row = first_row + loaded_row(row, i, block);
        let (has_row, has_column) = (row < end_row, column < end_column);
        held.inside[i] = has_row && has_column;
        held.index[i] = rows.at(row, column);
    }
}

#[cube]
pub fn load<P: Numeric>(held: &mut Held<P>, buffer: &[Vector<P, Four>], #[comptime] block: Block) {
    #[unroll]
    for i in 0..block.loads {
        if comptime!(block.branches) {
            held.values[i] = load_if(held.inside[i], buffer, held.index[i]);
        } else {
            held.values[i] = buffer[select(held.inside[i], held.index[i], 0)];
        }
    }
}

#[cube]
pub fn clear_outside<P: Numeric>(held: &mut Held<P>, #[comptime] block: Block) {
    #[unroll]
    for i in 0..block.loads {
        held.values[i] = select(held.inside[i], held.values[i], Vector::<P, Four>::from_int(0));
    }
}

/// Fetches the block of the right operand that starts at `first_row`. `column` is this thread's, and must be inside.
/// Past the last row it repeats that, since those meet zeros on the left.
#[cube]
pub fn fetch<P: Numeric>(
    values: &mut Array<Vector<P, Four>>,
    buffer: &[Vector<P, Four>],
    rows: &Rows,
    first_row: usize,
    end_row: usize,
    column: usize,
    #[comptime] block: Block,
) {
    let (row, _) = loader(block);
    #[unroll]
    for i in 0..block.loads {
        values[i] = buffer[rows.at(min(first_row + loaded_row(row, i, block), end_row - 1), column)];
    }
}

/// Moves a fetched block into the stage that starts at `stage`.
#[cube]
pub fn stash<P: Numeric, S: Numeric>(
    held: &Array<Vector<P, Four>>,
    shared: &mut Shared<[Vector<S, Four>]>,
    stage: usize,
    #[comptime] block: Block,
) {
    let (row, column) = loader(block);
    let first = stage + block.start + row * block.pitch + column;
    if comptime!(block.turned) {
        stash_turned(held, shared, stage, block);
    } else if comptime!(block.sweep > block.rows) {
        if row < block.rows {
            shared[first] = Vector::cast_from(held[0]);
        }
    } else {
        #[unroll]
        for i in 0..block.loads {
            shared[first + comptime!(i * block.sweep * block.pitch)] = Vector::cast_from(held[i]);
        }
    }
}

/// Moves a fetched `[k][outer]` block into shared memory as `[outer % 4][outer / 4][k]`, in which order neighbouring
/// threads use different banks. Each thread has fetched whole squares of four rows.
#[cube]
fn stash_turned<P: Numeric, S: Numeric>(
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

/// Four of the values in a stored vector. With matrix units it has eight, as pairs of halves.
#[cube]
pub fn widen<P: Numeric>(stored: Vector<P, Four>, #[comptime] quad: usize, #[comptime] b: Blocking) -> Quad {
    if comptime!(b.matrix) {
        let (words, mut pair) = (Vector::<u32, Four>::cast_from(stored), Vector::<u32, Const<2>>::empty());
        pair.insert(0usize, words.extract(comptime!(2 * quad)));
        pair.insert(1usize, words.extract(comptime!(2 * quad + 1)));
        Quad::cast_from(Vector::<f16, Four>::reinterpret(pair))
    } else {
        Quad::cast_from(stored)
    }
}

/// The opposite of [`widen`]. Only a vector of eight takes `high`.
#[cube]
pub fn narrow<P: Numeric>(low: Quad, high: Quad, #[comptime] b: Blocking) -> Vector<P, Four> {
    if comptime!(b.matrix) {
        let low = Vector::<u32, Const<2>>::reinterpret(Vector::<f16, Four>::cast_from(low));
        let high = Vector::<u32, Const<2>>::reinterpret(Vector::<f16, Four>::cast_from(high));
        let mut words = Vector::<u32, Four>::empty();
        words.insert(0usize, low.extract(0usize));
        words.insert(1usize, low.extract(1usize));
        words.insert(2usize, high.extract(0usize));
        words.insert(3usize, high.extract(1usize));
        Vector::<P, Four>::cast_from(words)
    } else {
        Vector::<P, Four>::cast_from(low)
    }
}
