//! Passes over a matrix in which each thread keeps to one vector of channels.

use cubecl::prelude::*;

use super::view::{Four, Rows, THREADS, load_if};
use crate::gpu::runtime::launch::numbers;

/// Rows that a thread has in flight.
pub const UNROLL: usize = 4;

numbers! {
    /// How workgroups cover a matrix so that each thread stays in one column and keeps its coefficients in registers.
    pub struct Sweep {
        rows: usize,
        /// In vectors, like `group_columns`.
        pub columns: usize,
        pub group_columns: usize,
        group_rows: usize,
    }
}

/// A sweep with at most about `most` workgroups, and the workgroups down the rows.
pub fn sweep(rows: usize, channels: usize, most: usize) -> ([usize; 3], Sweep, usize) {
    let columns = channels / 4;
    let across = columns.div_ceil(32);
    let group_columns = columns.div_ceil(across);
    let group_rows = rows.div_ceil((most / across).max(1)).max(1).next_multiple_of(UNROLL * (THREADS / group_columns));
    let down = rows.div_ceil(group_rows);
    ([across, down, 1], Sweep { rows, columns, group_columns, group_rows }, down)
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
    share_of(sweep, (sweep.rows - 1) / sweep.group_rows - CUBE_POS_Y as usize)
}

#[cube]
fn share_of(sweep: &Sweep, group: usize) -> Share {
    let step = THREADS / sweep.group_columns;
    let row = UNIT_POS as usize / sweep.group_columns;
    let column = CUBE_POS_X as usize * sweep.group_columns + UNIT_POS as usize - row * sweep.group_columns;
    let first = group * sweep.group_rows;
    let working = row < step && column < sweep.columns;
    let end = select(working, min(first + sweep.group_rows, sweep.rows), 0);
    Share { column: min(column, sweep.columns - 1), first: first + row, step, end }
}

/// Loads a thread's next rows.
#[cube]
pub fn load_rows<F: Float>(
    buffer: &[Vector<F, Four>],
    rows: &Rows,
    share: &Share,
    first: usize,
    end: usize,
) -> Array<Vector<F, Four>> {
    let mut values = Array::<Vector<F, Four>>::new(UNROLL);
    #[unroll]
    for i in 0..UNROLL {
        let row = first + i * share.step;
        values[i] = load_if(row < end, buffer, rows.at(row, share.column));
    }
    values
}
