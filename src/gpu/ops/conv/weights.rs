//! The copies of the weights that convolutions read: in the activations' precision, and mirrored for the data gradient.

use cubecl::prelude::*;

use super::launch::mirrored_taps;
use crate::gpu::kernel::view::{Four, Quad, THREADS, workgroups};
use crate::gpu::runtime::launch::{Stored, launch};
use crate::gpu::runtime::{Buffer, Launcher};
use crate::gpu::tiling::Filter;

/// Rows and columns of one [`Patch`].
const PATCH: usize = 64;

/// One workgroup's piece of one tap's `[input][output]` matrix, counted in vectors of four.
#[repr(C)]
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
pub struct Patch {
    start: u32,
    mirrored_start: u32,
    rows_left: u32,
    columns_left: u32,
    pitch: u32,
    mirrored_pitch: u32,
}

/// The patches that cover the weights at `offset`.
pub fn patches(filter: Filter, offset: usize) -> Vec<Patch> {
    let Filter { inputs, outputs, .. } = filter;
    let vectors = |elements: usize| (elements / 4) as u32;
    let mut patches = Vec::new();
    for (tap, place) in mirrored_taps(filter).into_iter().enumerate() {
        for row in (0..inputs).step_by(PATCH) {
            patches.extend((0..outputs).step_by(PATCH).map(|column| Patch {
                start: vectors(offset + (tap * inputs + row) * outputs + column),
                mirrored_start: vectors(offset + (place * outputs + column) * inputs + row),
                rows_left: vectors(inputs - row),
                columns_left: vectors(outputs - column),
                pitch: vectors(outputs),
                mirrored_pitch: vectors(inputs),
            }));
        }
    }
    patches
}

/// Copies the master weights, in the activations' precision, to the same offsets in `forward` and `mirrored`.
pub fn copy_weights(
    gpu: &Launcher,
    patches: &Buffer,
    count: usize,
    parameters: &Buffer,
    forward: &Buffer,
    mirrored: &Buffer,
) {
    // SAFETY: patches lie within the weights, which all three buffers cover.
    unsafe {
        launch!(gpu, workgroups(count), THREADS, copy_weights_kernel<Stored>(
            [patches], [parameters], mut [forward], mut [mirrored],
            count,
        ));
    }
}

#[cube]
#[allow(clippy::too_many_arguments)]
fn copy_weights_kernel<F: Float>(
    patches: &[u32],
    parameters: &[Quad],
    forward: &mut [Vector<F, Four>],
    mirrored: &mut [Vector<F, Four>],
    count: usize,
) {
    // Each thread transposes four rows of one vector.
    let row = UNIT_POS / comptime!(PATCH as u32 / 4);
    let column = UNIT_POS % comptime!(PATCH as u32 / 4);
    let patch = min(CUBE_POS, count - 1) * comptime!(size_of::<Patch>() / 4);
    if CUBE_POS < count && row < patches[patch + 2] && column < patches[patch + 3] {
        let mut block = Array::<Vector<F, Four>>::new(4usize);
        #[unroll]
        for i in 0..4usize {
            let index = (patches[patch] + (4 * row + i as u32) * patches[patch + 4] + column) as usize;
            block[i] = Vector::cast_from(parameters[index]);
            forward[index] = block[i];
        }
        #[unroll]
        for j in 0..4usize {
            let mut turned = Vector::<F, Four>::empty();
            #[unroll]
            for i in 0..4usize {
                turned.insert(i, block[i].extract(j));
            }
            mirrored[(patches[patch + 1] + (4 * column + j as u32) * patches[patch + 5] + row) as usize] = turned;
        }
    }
}
