//! Passes over a matrix in which each thread keeps to one vector of channels.

use cubecl::prelude::*;

use super::view::{Four, Rows, THREADS};
use crate::gpu::runtime::launch::numbers;

/// Rows that a thread has in flight.
const UNROLL: usize = 4;

/// A kernel takes its rows in two passes: in whole groups, and then one at a time. A test of each row would let a
/// compiler move the loads apart.
pub fn rows_at_once(pass: usize) -> usize {
    [UNROLL, 1][pass]
}

numbers! {
    /// How workgroups cover a matrix so that each thread stays in one column and keeps its coefficients in registers.
    pub struct Sweep {
        rows: usize,
        /// In vectors, like `group_columns`.
        pub columns: usize,
        pub group_columns: usize,
        group_rows: usize,
        groups: usize,
        /// 2^16 over `group_columns`, rounded up. It divides a thread's number exactly.
        reciprocal: usize,
    }
}

/// A sweep with at most about `most` workgroups, and how many they are across and down.
pub fn sweep(rows: usize, channels: usize, most: usize) -> ([usize; 3], Sweep) {
    let columns = channels / 4;
    let across = columns.div_ceil(32);
    let group_columns = columns.div_ceil(across);
    let group_rows = rows.div_ceil((most / across).max(1)).max(1).next_multiple_of(UNROLL * (THREADS / group_columns));
    let (groups, reciprocal) = (rows.div_ceil(group_rows), (1usize << 16).div_ceil(group_columns));
    ([across, groups, 1], Sweep { rows, columns, group_columns, group_rows, groups, reciprocal })
}

/// Workgroups for a pass that only streams, and for one that leaves a row of totals per workgroup.
pub const STREAMING_WORKGROUPS: usize = 4096;
pub const SUMMING_WORKGROUPS: usize = 1024;

/// A thread's share of a [`Sweep`]: rows `first`, `first + step` and so on, before `end`.
#[derive(CubeType)]
pub struct Share {
    pub column: usize,
    pub first: usize,
    pub step: usize,
    pub end: usize,
}

#[cube]
pub fn share(sweep: &Sweep) -> Share {
    share_of(sweep, CUBE_POS_Y as usize)
}

/// The first workgroups take the last rows, which the launch before is likeliest to have left in the cache. They leave
/// the first rows there for the next.
#[cube]
pub fn share_from_the_end(sweep: &Sweep) -> Share {
    share_of(sweep, sweep.groups - 1 - CUBE_POS_Y as usize)
}

#[cube]
fn share_of(sweep: &Sweep, group: usize) -> Share {
    let step = (THREADS * sweep.reciprocal) >> 16;
    let row = (UNIT_POS as usize * sweep.reciprocal) >> 16;
    let column = CUBE_POS_X as usize * sweep.group_columns + UNIT_POS as usize - row * sweep.group_columns;
    let first = group * sweep.group_rows;
    let working = row < step && column < sweep.columns;
    let end = select(working, min(first + sweep.group_rows, sweep.rows), 0);
    Share { column: min(column, sweep.columns - 1), first: first + row, step, end }
}

/// Whether the thread has `count` more rows from `first` on.
#[cube]
pub fn has_rows(share: &Share, first: usize, #[comptime] count: usize) -> bool {
    first + comptime!(count - 1) * share.step < share.end
}

/// Loads a thread's next `count` rows.
#[cube]
pub fn load_rows<F: Float>(
    buffer: &[Vector<F, Four>],
    rows: &Rows,
    share: &Share,
    first: usize,
    #[comptime] count: usize,
) -> Array<Vector<F, Four>> {
    let mut values = Array::<Vector<F, Four>>::new(count);
    #[unroll]
    for i in 0..count {
        values[i] = buffer[rows.at(first + i * share.step, share.column)];
    }
    values
}

#[test]
fn the_reciprocal_divides_every_thread_exactly() {
    for channels in (4..=128).step_by(4) {
        let Sweep { group_columns, reciprocal, .. } = sweep(1, channels, 1).1;
        assert!((0..=THREADS).all(|thread| (thread * reciprocal) >> 16 == thread / group_columns), "{channels}");
    }
}
