//! Sums across a cube and across the partial results of an earlier launch, in a fixed order and with no plane
//! operations.

use cubecl::prelude::*;
use cubecl::server::Handle;

use super::queue::Launcher;
use super::view::{At, Quad, UNITS, arg, cubes, serial, splat, units};

/// Sums `value` over the units that are `columns` apart, a power of two. Units below `columns` get the totals.
#[cube]
pub fn cube_sum(value: Quad, columns: usize) -> Quad {
    let mut shared = Shared::<[Quad]>::new_slice(UNITS);
    let unit = UNIT_POS as usize;
    let mut total = value;
    shared[unit] = total;
    for level in 1..comptime!(UNITS.ilog2() as usize + 1) {
        let half = UNITS >> level;
        sync_cube();
        if unit < half && half >= columns {
            total += shared[unit + half];
            shared[unit] = total;
        }
    }
    total
}

/// Sums `count` vectors that are `pitch` apart, taking every `step`th from `first` on.
#[cube]
pub fn strided_sum(values: &[Quad], start: usize, pitch: usize, first: usize, step: usize, count: usize) -> Quad {
    let mut total = splat(0.0);
    let mut row = first;
    // Four loads in flight hide most of their latency.
    while row + 3 * step < count {
        let index = start + row * pitch;
        let jump = step * pitch;
        total += (values[index] + values[index + jump]) + (values[index + 2 * jump] + values[index + 3 * jump]);
        row += 4 * step;
    }
    while row < count {
        total += values[start + row * pitch];
        row += step;
    }
    total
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
pub fn add_parts(gpu: &Launcher, buffer: &Handle, parts: Parts, total: At) {
    let vectors = parts.rows * parts.columns / 4;
    let per_cube = UNITS / (parts.count / 4).next_power_of_two().min(64);
    // SAFETY: reads stay within the parts, and writes within the matrix.
    unsafe {
        add_parts_kernel::launch_unchecked(
            gpu.next(),
            cubes(vectors.div_ceil(per_cube)),
            units(UNITS),
            serial(),
            arg(buffer),
            arg(total.buffer),
            total.offset / 4,
            vectors,
            parts.columns / 4,
            parts.pitch / 4,
            parts.size / 4,
            parts.count,
            per_cube,
        );
    }
}

#[cube(launch_unchecked)]
fn add_parts_kernel(
    _serial: u32,
    parts: &[Quad],
    total: &mut [Quad],
    offset: usize,
    vectors: usize,
    columns: usize,
    pitch: usize,
    size: usize,
    count: usize,
    per_cube: usize,
) {
    let unit = UNIT_POS as usize;
    let index = CUBE_POS * per_cube + unit % per_cube;
    let start = index / columns * pitch + index % columns;
    let sum = strided_sum(parts, start, size, unit / per_cube, UNITS / per_cube, select(index < vectors, count, 0));
    let sum = cube_sum(sum, per_cube);
    if unit < per_cube && index < vectors {
        total[offset + index] += sum;
    }
}
