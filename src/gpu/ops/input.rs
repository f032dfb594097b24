//! Turns RGB bytes into activations from 0 to 1, gathering a window of pixels into each cell.

use cubecl::prelude::*;

use crate::gpu::compile::{IMAGES, Phase, Plan, Step};
use crate::gpu::kernel::view::{Four, Rows, THREADS, item, splat, workgroups};
use crate::gpu::runtime::launch::{Stored, launch};

/// What each column of a cell holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Gather {
    stride: usize,
    pad: usize,
    vectors: usize,
    /// The row and column in the window, and the colour. None for padding.
    sources: [Option<[u8; 3]>; 32],
}

impl Gather {
    fn source(self, column: usize, field: usize) -> usize {
        self.sources[column].map_or(0, |source| source[field].into())
    }
}

pub fn forward(plan: &mut Plan, stacked: bool) {
    let (to, window) = (plan.value(0), plan.layout.gather);
    let mut gather = Gather { stride: window.stride, pad: window.pad, vectors: to.columns / 4, sources: [None; 32] };
    for (channel, &column) in plan.layout.channels[0].columns.iter().enumerate() {
        let (outer, inner) = (channel / 3 / window.kernel, channel / 3 % window.kernel);
        let (y, x) = if stacked { (inner, outer) } else { (outer, inner) };
        gather.sources[column] = Some([y, x, channel % 3].map(|it| it as u8));
    }
    plan.push(Step::new(Phase::Moving, [to], move |gpu, run| {
        let (grid, to) = (run.grid(to), run.view(to));
        // SAFETY: one thread per cell of the grid. Only the top and left of a window can lie outside, and are masked.
        unsafe {
            launch!(gpu, workgroups(grid.pixels().div_ceil(THREADS)), THREADS, read_images_kernel<Stored>(
                [run.working(IMAGES)], mut [to.buffer],
                &to.rows(4),
                grid.pixels(), grid.width, grid.height, 3 * gather.stride,
                const gather,
            ));
        }
    }));
}

#[cube]
fn read_images_kernel<F: Float>(
    words: &[u32],
    to: &mut [Vector<F, Four>],
    rows: &Rows,
    pixels: usize,
    width: usize,
    height: usize,
    cell_bytes: usize,
    #[comptime] gather: Gather,
) {
    let pixel = item();
    if pixel < pixels {
        let x = pixel % width;
        let y = pixel / width % height;
        // Were `cell_bytes` a constant, Windows' FXC would know which indices are odd, and then takes the wrong byte.
        let line = width * cell_bytes;
        let centre = ((pixel - x) * gather.stride + x) * cell_bytes;
        let corner = centre - (line + 3) * gather.pad;
        #[unroll]
        for column in 0..gather.vectors {
            let mut values = splat(0.0);
            #[unroll]
            for lane in 0..4usize {
                if comptime!(gather.sources[4 * column + lane].is_some()) {
                    let down = comptime!(gather.source(4 * column + lane, 0));
                    let across = comptime!(gather.source(4 * column + lane, 1));
                    let mut inside = true;
                    if comptime!(down < gather.pad) {
                        inside = y > 0;
                    }
                    if comptime!(across < gather.pad) {
                        inside = inside && x > 0;
                    }
                    let byte = corner + down * line + comptime!(3 * across + gather.source(4 * column + lane, 2));
                    let word = words[select(inside, byte / 4, 0)] >> (8 * (byte % 4) as u32);
                    values.insert(lane, f32::cast_from(select(inside, word & 255, 0)));
                }
            }
            to[rows.at(pixel, column)] = Vector::cast_from(values / splat(255.0));
        }
    }
}
