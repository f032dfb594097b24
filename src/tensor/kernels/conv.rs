//! Convolution and its gradients as matrix products, a tile of output pixels at a time.
//!
//! A tile's patches are gathered into a buffer that stays in the cache, and `gemm` multiplies them by the filters.
//! Tiles run on across rows and images, so small maps still make large products.

use std::cell::RefCell;

use rayon::prelude::*;

use crate::net::graph::Window;

/// Output pixels in a tile: a multiple of the 4 or 6 that `gemm` takes at once.
const TILE: usize = 408;
/// The most partial sums of a filter gradient, and so the most threads in a backward pass.
const MAX_SHARDS: usize = 16;

thread_local! {
    static PATCHES: RefCell<Vec<f32>> = const { RefCell::new(Vec::new()) };
}

/// One convolution's sizes. Inputs are `[batch, y, x, inputs]` and filters `[ky, kx, inputs, outputs]`.
#[derive(Clone, Copy, Debug)]
pub struct Conv {
    pub window: Window,
    pub height: usize,
    pub width: usize,
    pub inputs: usize,
    pub outputs: usize,
}

impl Conv {
    pub fn output_shape(&self, batch: usize) -> [usize; 4] {
        [batch, self.height / self.window.stride, self.width / self.window.stride, self.outputs]
    }

    /// Values in one tile of the output.
    pub fn tile_len(&self) -> usize {
        TILE * self.outputs
    }

    /// Fills `out`, which is the output's tile number `tile`.
    pub fn forward_tile(&self, x: &[f32], filters: &[f32], tile: usize, out: &mut [f32]) {
        self.with_patches(x, tile * TILE, out.len() / self.outputs, |patches| {
            multiply(out, Store::Replace, Left::Plain(patches), filters, self.outputs);
        });
    }

    /// The gradient of the filters.
    pub fn filter_gradient(&self, x: &[f32], out_gradient: &[f32]) -> Vec<f32> {
        let pixels = out_gradient.len() / self.outputs;
        let per_shard = pixels.div_ceil(MAX_SHARDS).next_multiple_of(TILE);
        let shard_sum = |(shard, gradient): (usize, &[f32])| {
            let mut sum = vec![0.0; self.patch_len() * self.outputs];
            for (tile, gradient) in gradient.chunks(self.tile_len()).enumerate() {
                self.with_patches(x, shard * per_shard + tile * TILE, gradient.len() / self.outputs, |patches| {
                    multiply(&mut sum, Store::Add, Left::Transposed(patches), gradient, self.outputs);
                });
            }
            sum
        };
        let sums: Vec<_> = out_gradient.par_chunks(per_shard * self.outputs).enumerate().map(shard_sum).collect();
        let total = sums.into_iter().reduce(|mut total, sum| {
            add(&mut total, &sum);
            total
        });
        total.unwrap_or_default()
    }

    /// The gradient of the input. `transposed` is the filters as `[outputs, ky, kx, inputs]`.
    pub fn input_gradient(&self, transposed: &[f32], out_gradient: &[f32]) -> Vec<f32> {
        let [_, height, width, _] = self.output_shape(1);
        let input_len = self.height * self.width * self.inputs;
        let output_len = height * width * self.outputs;
        let mut gradient = vec![0.0; out_gradient.len() / output_len * input_len];
        // Patches overlap, so threads take whole images.
        let images = (TILE / (height * width)).max(1);
        let groups = gradient.par_chunks_mut(images * input_len).zip(out_gradient.par_chunks(images * output_len));
        groups.for_each(|(gradient, out_gradient)| {
            for (tile, out_gradient) in out_gradient.chunks(self.tile_len()).enumerate() {
                let count = out_gradient.len() / self.outputs;
                let spread = |patches: &mut [f32]| {
                    multiply(patches, Store::Replace, Left::Plain(out_gradient), transposed, self.patch_len());
                };
                if self.is_pointwise() {
                    spread(&mut gradient[tile * TILE * self.inputs..][..count * self.inputs]);
                    continue;
                }
                with_scratch(count * self.patch_len(), |patches| {
                    spread(patches);
                    self.for_each_run(tile * TILE, count, patches, |row, run| {
                        add(&mut gradient[run.source..][..run.len], &row[run.skip..][..run.len]);
                    });
                });
            }
        });
        gradient
    }

    fn patch_len(&self) -> usize {
        self.window.kernel * self.window.kernel * self.inputs
    }

    fn is_pointwise(&self) -> bool {
        self.window.kernel == 1 && self.window.stride == 1
    }

    /// Lends the patches `[count, ky, kx, inputs]` of the output pixels from `first` on.
    fn with_patches(&self, x: &[f32], first: usize, count: usize, read: impl FnOnce(&[f32])) {
        if self.is_pointwise() {
            return read(&x[first * self.inputs..][..count * self.inputs]);
        }
        with_scratch(count * self.patch_len(), |patches| {
            self.for_each_run(first, count, patches, |row, run| {
                if run.len < row.len() {
                    row.fill(0.0);
                }
                row[run.skip..run.skip + run.len].copy_from_slice(&x[run.source..run.source + run.len]);
            });
            read(patches);
        });
    }

    /// Pairs each row `[kx, inputs]` of each patch with the part of the input that it covers.
    #[inline(always)]
    fn for_each_run(&self, first: usize, count: usize, patches: &mut [f32], mut visit: impl FnMut(&mut [f32], Run)) {
        let Window { kernel, stride, pad } = self.window;
        let [_, height, width, _] = self.output_shape(1);
        let (mut image, mut y, mut x) = (first / (height * width), first / width % height, first % width);
        for patch in patches.chunks_exact_mut(self.patch_len()).take(count) {
            let left = (x * stride).saturating_sub(pad);
            let right = (x * stride + kernel - pad).min(self.width);
            let (skip, len) = ((left + pad - x * stride) * self.inputs, (right - left) * self.inputs);
            for ky in 0..kernel {
                // Rows above the image wrap round to far below it.
                let row = (y * stride + ky).wrapping_sub(pad);
                let run = if row < self.height {
                    Run { source: ((image * self.height + row) * self.width + left) * self.inputs, skip, len }
                } else {
                    Run { source: 0, skip: 0, len: 0 }
                };
                visit(&mut patch[ky * kernel * self.inputs..(ky + 1) * kernel * self.inputs], run);
            }
            (image, y, x) = match (y + 1 == height, x + 1 == width) {
                (true, true) => (image + 1, 0, 0),
                (false, true) => (image, y + 1, 0),
                (_, false) => (image, y, x + 1),
            };
        }
    }
}

/// `len` values from `source` in the input lie `skip` values into a patch's row. The rest of the row is padding.
struct Run {
    source: usize,
    skip: usize,
    len: usize,
}

fn with_scratch(len: usize, work: impl FnOnce(&mut [f32])) {
    PATCHES.with_borrow_mut(|scratch| {
        scratch.resize(scratch.len().max(len), 0.0);
        work(&mut scratch[..len]);
    });
}

pub fn add(sums: &mut [f32], values: &[f32]) {
    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += value);
}

#[derive(PartialEq)]
pub enum Store {
    Replace,
    Add,
}

pub enum Left<'a> {
    /// `[rows, depth]`.
    Plain(&'a [f32]),
    /// `[depth, rows]`.
    Transposed(&'a [f32]),
}

/// Multiplies `left` by `right`, `[depth, columns]`, into `out`, `[rows, columns]`, on this thread.
pub fn multiply(out: &mut [f32], store: Store, left: Left, right: &[f32], columns: usize) {
    let (rows, depth) = (out.len() / columns, right.len() / columns);
    let (left, row_step, depth_step) = match left {
        Left::Plain(values) => (values, depth, 1),
        Left::Transposed(values) => (values, 1, rows),
    };
    assert_eq!(left.len(), rows * depth);
    // `gemm` vectorises down columns, so it is given the transposed product.
    // SAFETY: the three slices hold every element that these sizes and steps reach, and `out` is borrowed alone.
    unsafe {
        gemm::gemm(
            columns,
            rows,
            depth,
            out.as_mut_ptr(),
            columns as isize,
            1,
            store == Store::Add,
            right.as_ptr(),
            columns as isize,
            1,
            left.as_ptr(),
            row_step as isize,
            depth_step as isize,
            1.0,
            1.0,
            false,
            false,
            false,
            gemm::Parallelism::None,
        );
    }
}
