//! The inner product that all convolution kernels share, on matrix units or on register tiles in f32 or packed f16.
//!
//! A kernel fetches the next operand blocks into registers while it multiplies the last ones from shared memory.
//! `P` is the element that it loads and `S` the one in shared memory (see `Format::types`).

use cubecl::cmma::{self, Matrix, MatrixIdent, MatrixLayout};
use cubecl::prelude::*;
use half::f16;

use super::packed::multiply_packed;
use crate::gpu::kernel::view::{Four, Quad, splat};
use crate::gpu::tiling::Blocking;

/// A sub-tile's sums. Each kind of kernel uses one of the fields.
#[derive(CubeType)]
pub struct Sums {
    /// `[sub_m / m][sub_n / n]` fragments.
    pub fragments: Sequence<Matrix<f32>>,
    /// `[sub_m][sub_n / 4]`. Neighbouring threads own neighbouring vectors of a row.
    pub quads: Array<Quad>,
}

#[cube]
pub fn zero_sums(#[comptime] b: Blocking) -> Sums {
    let mut fragments = Sequence::<Matrix<f32>>::new();
    let mut quads = Array::<Quad>::new(comptime!(if b.matrix { 1 } else { b.sub_m * b.sub_n / 4 }));
    if comptime!(b.matrix) {
        #[unroll]
        for _ in 0..comptime!(b.sub_m / b.fragment[0] * (b.sub_n / b.fragment[1])) {
            fragments.push(Matrix::<f32>::from_value(
                MatrixIdent::Accumulator,
                comptime!(b.fragment[0]),
                comptime!(b.fragment[1]),
                comptime!(b.fragment[2]),
                MatrixLayout::Undefined,
                0.0,
            ));
        }
    } else {
        #[unroll]
        for i in 0..comptime!(b.sub_m * b.sub_n / 4) {
            quads[i] = splat(0.0);
        }
    }
    Sums { fragments, quads }
}

/// The sub-tile of this subgroup or thread, down and across.
#[cube]
pub fn owner(#[comptime] b: Blocking) -> (usize, usize) {
    let index = if comptime!(b.matrix) { PLANE_POS as usize } else { UNIT_POS as usize };
    (index / b.across, index % b.across)
}

/// False for a subgroup that only helps to load.
#[cube]
pub fn has_sub_tile(#[comptime] b: Blocking) -> bool {
    let mut has = true;
    if comptime!(b.spare_subgroups) {
        has = (PLANE_POS as usize) < comptime!(b.down * b.across);
    }
    has
}

/// Adds the product of a stage's blocks to `sums`, and returns the stage to fill next.
#[cube]
pub fn multiply<S: Numeric>(
    sums: &mut Sums,
    shared: &Shared<[Vector<S, Four>]>,
    stage: usize,
    #[comptime] b: Blocking,
) -> usize {
    if comptime!(b.matrix) {
        if has_sub_tile(b) {
            multiply_fragments(sums, shared, stage, b);
        }
    } else if comptime!(b.packed) {
        multiply_packed(&mut sums.quads, shared, stage, b);
    } else if comptime!(b.transposed) {
        multiply_columns(&mut sums.quads, shared, stage, b);
    } else {
        multiply_rows(&mut sums.quads, shared, stage, b);
    }
    if comptime!(b.stages == 1) {
        sync_cube();
    }
    comptime!((b.stages - 1) * b.stage) - stage
}

#[cube]
fn load_fragment<S: Numeric>(
    shared: &Shared<[Vector<S, Four>]>,
    start: usize,
    #[comptime] ident: MatrixIdent,
    #[comptime] b: Blocking,
) -> Matrix<f16> {
    let is_left = comptime!(ident == MatrixIdent::A);
    let layout = comptime!(if is_left && b.transposed { MatrixLayout::ColMajor } else { MatrixLayout::RowMajor });
    let mut fragment = unsafe {
        Matrix::<f16>::uninitialized(
            ident,
            comptime!(b.fragment[0]),
            comptime!(b.fragment[1]),
            comptime!(b.fragment[2]),
            layout,
        )
    };
    // The stride counts the slice's own scalars.
    let stride = comptime!(4 * if is_left { b.left.pitch } else { b.right.pitch } as u32);
    cmma::load(&mut fragment, &shared[start..b.shared], stride);
    fragment
}

#[cube]
fn multiply_fragments<S: Numeric>(
    sums: &mut Sums,
    shared: &Shared<[Vector<S, Four>]>,
    stage: usize,
    #[comptime] b: Blocking,
) {
    let (down, across) = owner(b);
    let columns = comptime!(b.sub_n / b.fragment[1]);
    let left = stage + down * comptime!(if b.transposed { b.sub_m / 8 } else { b.sub_m * b.left.pitch });
    let right = stage + b.right.start + across * comptime!(b.sub_n / 8);
    // Unrolling over small fragments makes a kernel so long that a driver compiles it for a minute.
    let unroll = comptime!(b.fragment[2] > 8);
    #[unroll(unroll)]
    for step in 0..comptime!(b.k / b.fragment[2]) {
        let left = left + step * comptime!(if b.transposed { b.fragment[2] * b.left.pitch } else { b.fragment[2] / 8 });
        let right = right + step * comptime!(b.fragment[2] * b.right.pitch);
        let mut rights = Sequence::<Matrix<f16>>::new();
        #[unroll]
        for j in 0..columns {
            rights.push(load_fragment(shared, right + comptime!(j * b.fragment[1] / 8), MatrixIdent::B, b));
        }
        #[unroll]
        for i in 0..comptime!(b.sub_m / b.fragment[0]) {
            let offset = comptime!(i * if b.transposed { b.fragment[0] / 8 } else { b.fragment[0] * b.left.pitch });
            let fragment = load_fragment(shared, left + offset, MatrixIdent::A, b);
            #[unroll]
            for j in 0..columns {
                let sum = sums.fragments.index(comptime!(i * columns + j));
                cmma::execute(&fragment, rights.index(j), sum, sum);
            }
        }
    }
}

/// The left block is `[m][k]`. A thread owns rows `down + i * b.down`, and reads four terms of each at once.
#[cube]
fn multiply_rows<S: Numeric>(
    sums: &mut Array<Quad>,
    shared: &Shared<[Vector<S, Four>]>,
    stage: usize,
    #[comptime] b: Blocking,
) {
    let (down, across) = owner(b);
    let columns = comptime!(b.sub_n / 4);
    #[unroll]
    for step in 0..comptime!(b.k / 4) {
        let left = stage + down * b.left.pitch + step;
        let right = stage + b.right.start + across + step * comptime!(4 * b.right.pitch);
        let mut rights = Sequence::<Quad>::new();
        #[unroll]
        for index in 0..comptime!(4 * columns) {
            let offset = comptime!(index / columns * b.right.pitch + index % columns * b.across);
            rights.push(Vector::cast_from(shared[right + offset]));
        }
        #[unroll]
        for i in 0..b.sub_m {
            let terms = Quad::cast_from(shared[left + comptime!(i * b.down * b.left.pitch)]);
            #[unroll]
            for index in 0..comptime!(4 * columns) {
                let term = splat(terms.extract(comptime!(index / columns)));
                let slot = comptime!(i * columns + index % columns);
                sums[slot] = fma(term, *rights.index(index), sums[slot]);
            }
        }
    }
}

/// The left block is `[k][m]`. A thread owns runs of four rows, which start at `4 * (down + i * b.down)`.
#[cube]
fn multiply_columns<S: Numeric>(
    sums: &mut Array<Quad>,
    shared: &Shared<[Vector<S, Four>]>,
    stage: usize,
    #[comptime] b: Blocking,
) {
    let (down, across) = owner(b);
    let columns = comptime!(b.sub_n / 4);
    #[unroll]
    for step in 0..b.k {
        let left = stage + down + step * b.left.pitch;
        let right = stage + b.right.start + across + step * b.right.pitch;
        let mut rights = Sequence::<Quad>::new();
        #[unroll]
        for j in 0..columns {
            rights.push(Vector::cast_from(shared[right + comptime!(j * b.across)]));
        }
        #[unroll]
        for run in 0..comptime!(b.sub_m / 4) {
            let terms = Quad::cast_from(shared[left + comptime!(run * b.down)]);
            #[unroll]
            for index in 0..comptime!(4 * columns) {
                let term = splat(terms.extract(comptime!(index / columns)));
                let slot = comptime!(4 * run * columns + index);
                sums[slot] = fma(term, *rights.index(comptime!(index % columns)), sums[slot]);
            }
        }
    }
}
