//! Sums across a workgroup and across the partial results of an earlier launch, in a fixed order and with no subgroup
//! operations.

use cubecl::prelude::*;

use super::view::{At, Quad, THREADS, load_if, splat, workgroups};
use crate::gpu::runtime::launch::launch;
use crate::gpu::runtime::{Buffer, Launcher};

/// Loads that a thread starts before it waits for the first.
const IN_FLIGHT: usize = 8;

/// Sums `value` over the threads that are `columns` apart, a power of two. Threads below `columns` get the totals.
#[cube]
pub fn workgroup_sum(value: Quad, columns: usize) -> Quad {
    let mut shared = Shared::<[Quad]>::new_slice(THREADS);
    let thread = UNIT_POS as usize;
    let mut total = value;
    shared[thread] = total;
    for level in 1..comptime!(THREADS.ilog2() as usize + 1) {
        let half = THREADS >> level;
        sync_cube();
        if thread < half && half >= columns {
            total += shared[thread + half];
            shared[thread] = total;
        }
    }
    total
}

/// Sums `count` vectors that are `pitch` apart, taking every `step`th from `first` on.
#[cube]
pub fn strided_sum(values: &[Quad], start: usize, pitch: usize, first: usize, step: usize, count: usize) -> Quad {
    let mut total = splat(0.0);
    for row in range_stepped(first, count, IN_FLIGHT * step) {
        let mut loaded = Array::<Quad>::new(IN_FLIGHT);
        #[unroll]
        for i in 0..IN_FLIGHT {
            loaded[i] = load_if(row + i * step < count, values, start + (row + i * step) * pitch);
        }
        #[unroll]
        for i in 0..IN_FLIGHT {
            total += loaded[i];
        }
    }
    total
}

/// Adds up the `rows` rows of `width` vectors in each of so many `matrices`, which lie [`THREADS`] apart in `shared`,
/// by folding them in halves. Each thread below `width` may then read its column's totals in the first rows.
#[cube]
pub fn fold_rows(shared: &mut Shared<[Quad]>, rows: usize, width: usize, #[comptime] matrices: usize) {
    let thread = UNIT_POS as usize;
    let mut left = rows;
    while left > 1 {
        sync_cube();
        let kept = left - left / 2;
        if thread < (left - kept) * width {
            #[unroll]
            for i in 0..matrices {
                let own = comptime!(i * THREADS) + thread;
                let other = shared[own + kept * width];
                shared[own] += other;
            }
        }
        left = kept;
    }
}

/// `count` matrices of `rows` x `columns` floats, `size` apart.
#[derive(Clone, Copy)]
pub struct Parts {
    pub count: usize,
    pub size: usize,
    pub pitch: usize,
    pub rows: usize,
    pub columns: usize,
}

/// Adds all parts to the dense matrix at `total`.
pub fn add_parts(gpu: &Launcher, buffer: &Buffer, parts: Parts, total: At) {
    let vectors = parts.rows * parts.columns / 4;
    let per_workgroup = THREADS / (parts.count / IN_FLIGHT).next_power_of_two().min(64);
    // SAFETY: reads stay within the parts, and writes within the matrix.
    unsafe {
        launch!(gpu, workgroups(vectors.div_ceil(per_workgroup)), THREADS, add_parts_kernel(
            [buffer], mut [total.run(4 * vectors)],
            total.offset / 4, vectors, parts.columns / 4, parts.pitch / 4, parts.size / 4, parts.count, per_workgroup,
        ));
    }
}

#[cube]
#[allow(clippy::too_many_arguments)]
fn add_parts_kernel(
    parts: &[Quad],
    total: &mut [Quad],
    offset: usize,
    vectors: usize,
    columns: usize,
    pitch: usize,
    size: usize,
    count: usize,
    per_workgroup: usize,
) {
    let thread = UNIT_POS as usize;
    let index = CUBE_POS * per_workgroup + thread % per_workgroup;
    let start = index / columns * pitch + index % columns;
    let sum = strided_sum(
        parts,
        start,
        size,
        thread / per_workgroup,
        THREADS / per_workgroup,
        select(index < vectors, count, 0),
    );
    let sum = workgroup_sum(sum, per_workgroup);
    if thread < per_workgroup && index < vectors {
        total[offset + index] += sum;
    }
}
