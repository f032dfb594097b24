//! Launching a convolution's forward pass or data gradient, with one of the ways in which its results can leave.

use super::epilogue::{Epilogue, finish_kernel};
use super::gradient_sums::{Normalised, data_gradient_kernel};
use super::input::Source;
use super::product::{Geometry, Window};
use super::results::{ADD, STORE, STORE_AND_SUM, convolve_kernel};
use crate::gpu::compile::layout::COEFFICIENTS;
use crate::gpu::kernel::view::{At, Overflow, Rows, Runs, View};
use crate::gpu::ops::norm::kernels::Applied;
use crate::gpu::runtime::launch::{Loaded, MAX_WORKGROUPS, Staged, launch};
use crate::gpu::runtime::{Buffer, Launcher};
use crate::gpu::tiling::{Blocking, Filter, Pass, Product, Tile};

/// What happens to the results.
#[derive(Clone, Copy)]
pub enum Output<'a> {
    Store,
    /// Added to what is there.
    Add,
    /// Stored, and summed for BatchNorm: this buffer gets `[row][channel / 4][sum, sum of squares][4]`.
    StoreAndSum(&'a Buffer),
    /// Stored after an epilogue, in the forward pass only. Each activation makes a variant of the kernel.
    Finish(Epilogue<'a>),
    /// Stored or added, in the data gradient only. From its first column on, each of `norms` has its gradient there,
    /// and `totals` gets what `norm::kernels::gradient_sums` would find. They have one activation, and may be the same.
    Gradient {
        add: bool,
        norms: [(usize, Applied<'a>); 2],
        totals: &'a Buffer,
    },
}

/// The data gradient's stride.
fn spread(product: Product) -> usize {
    if product.pass == Pass::Forward { 1 } else { product.filter.stride }
}

/// Rows of sums that the product writes.
pub fn sum_rows(product: Product, tile: Tile) -> usize {
    product.grid.pixels().div_ceil(tile.m) * spread(product).pow(2)
}

/// The place of each tap `ky * kernel + kx` in the data gradient's weights `[place][output][input]`: mirrored, and
/// grouped by the position in the stride that meets it.
pub fn mirrored_taps(filter: Filter) -> Vec<usize> {
    let Filter { kernel, stride, pad, .. } = filter;
    let mut taps: Vec<usize> = (0..kernel * kernel).rev().collect();
    let position = |tap: usize| (tap + pad) % stride;
    taps.sort_by_key(|tap| (position(tap / kernel), position(tap % kernel)));
    (0..kernel * kernel).map(|tap| taps.iter().position(|&it| it == tap).unwrap_or_default()).collect()
}

/// Computes `to` from `from`: the output from the input, or the input's gradient from the output's. `Finish` and
/// `Gradient` take no deferred `source`.
pub fn convolve(gpu: &Launcher, product: Product, tile: Tile, source: Source, weights: At, to: View, output: Output) {
    let [from, second] = source.views();
    let Product { pass, filter, grid } = product;
    let (b, spread, pointwise) = (Blocking::new(tile, gpu.format, pass), spread(product), filter.pointwise());
    let (stride, pad) = match pass {
        Pass::Forward => (filter.stride, filter.pad),
        Pass::DataGradient | Pass::WeightGradient => (1, filter.kernel - 1 - filter.pad),
    };
    let (pixels, vectors, overflow) = (grid.pixels(), source.columns() / b.lanes, Overflow::of(gpu.format));
    let tiles = pixels.div_ceil(tile.m);
    let each = tiles.div_ceil(product.flops().div_ceil(gpu.most_flops).max(1)).clamp(1, MAX_WORKGROUPS);
    for first_tile in (0..tiles).step_by(each) {
        let count = [to.columns.div_ceil(tile.n) * spread * spread, each.min(tiles - first_tile), 1];
        let geometry = Geometry {
            from: from.rows(b.lanes),
            weights: Rows { offset: weights.offset / b.lanes, pitch: to.columns / b.lanes },
            to: to.rows(b.lanes),
            window: Window {
                pixels,
                height: grid.height,
                width: grid.width,
                vectors,
                kernel: filter.kernel,
                stride,
                pad,
            },
            spread,
            first_tile,
            pieces: source.pieces(b.lanes),
        };
        // SAFETY, here and below: the kernels mask every access by the grid and the views' columns, which the caller's
        // buffers cover.
        let plain = |mode: u32, totals: Runs| unsafe {
            launch!(gpu, count, b.threads, convolve_kernel<Loaded, Staged>(
                [from], [weights.buffer], mut [to], mut [totals], [second], [source.coefficients()],
                mode, &geometry, &overflow,
                const b, const pointwise, const source.activation(),
            ));
        };
        match output {
            Output::Store => plain(STORE, Runs::new(to.buffer, [], 0)),
            Output::Add => plain(ADD, Runs::new(to.buffer, [], 0)),
            Output::StoreAndSum(buffer) => {
                plain(STORE_AND_SUM, At { buffer, offset: 0 }.run(2 * tiles * to.columns));
            }
            Output::Finish(epilogue) => unsafe {
                launch!(gpu, count, b.threads, finish_kernel<Loaded, Staged>(
                    [from], [weights.buffer], mut [to], [epilogue.bias.buffer], [epilogue.residual.unwrap_or(from)],
                    &geometry, &epilogue.operands(b.lanes), &overflow,
                    const b, const pointwise, const epilogue.activation,
                ));
            },
            Output::Gradient { add, norms, totals } => unsafe {
                let [(_, one), (_, other)] = norms;
                let second = Normalised::new(norms[1], b.lanes).unless(norms[0].0 == norms[1].0);
                let offsets = [one, other].map(|it| it.coefficients.offset);
                let coefficients =
                    Runs::new(one.coefficients.buffer, offsets, COEFFICIENTS * one.z.columns.max(other.z.columns));
                launch!(gpu, count, b.threads, data_gradient_kernel<Loaded, Staged>(
                    [from], [weights.buffer], mut [to], mut [totals], [one.z], [other.z], [coefficients],
                    if add { ADD } else { STORE }, &geometry,
                    &Normalised::new(norms[0], b.lanes), &second, &overflow,
                    const b, const pointwise, const one.activation,
                ));
            },
        }
        gpu.count_flops(product.flops() / tiles * count[1]);
    }
}
