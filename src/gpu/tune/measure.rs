//! What is measured when a device is first used: how fast each path runs typical layers, and with which tiles.

use std::time::{Duration, Instant};

use crate::error::{Error, Result};
use crate::gpu::Kernels;
use crate::gpu::kernel::check::noise;
use crate::gpu::kernel::view::{At, Grid, View};
use crate::gpu::ops::conv::check::ConvCase;
use crate::gpu::ops::conv::launch::{Output, convolve};
use crate::gpu::ops::conv::weight_gradient::{scratch_floats, weight_gradient};
use crate::gpu::runtime::{Buffer, Launcher, Queue};
use crate::gpu::tiling::{Class, Filter, Pass, Product, Tile};

/// A layer of each class in a small detector: channels, kernel size, and the side of its output at 640 pixels.
const LAYERS: [[usize; 3]; 4] = [[64, 3, 80], [128, 3, 40], [256, 1, 40], [32, 3, 160]];
/// The rows of a layer 20 wide in a batch of 16. A slow GPU is timed on fewer.
const MOST_ROWS: usize = 16 * 20;
/// Layers grow until one takes this long.
const LONG_ENOUGH: f64 = 0.004;
const SUBMISSION_SECONDS: f64 = 0.02;
/// Another tile must take no more than this share of the profile's time, so that noise does not decide.
const CLEAR_WIN: f64 = 0.9;

fn product(pass: Pass, [channels, kernel, side]: [usize; 3], rows: usize) -> Product {
    let filter = Filter { inputs: channels, outputs: channels, kernel, stride: 1, pad: kernel / 2 };
    Product { pass, filter, grid: Grid { batch: 1, height: rows * side / 20, width: side } }
}

fn tiles(queue: &Queue, product: Product) -> Vec<Tile> {
    Class::of(product.pass, product.filter).tiles(queue.format, &queue.gpu.profile)
}

fn launch(gpu: &Launcher, product: Product, tile: Tile, [x, y, weights, scratch]: [&Buffer; 4]) {
    let (x, y) = (View::dense(x, product.filter.inputs), View::dense(y, product.filter.outputs));
    let weights = At { buffer: weights, offset: 0 };
    match product.pass {
        Pass::Forward => convolve(gpu, product, tile, x, weights, y, Output::Store),
        Pass::DataGradient => convolve(gpu, product, tile, y, weights, x, Output::Store),
        Pass::WeightGradient => weight_gradient(gpu, product, tile, x, y, scratch, weights),
    }
}

/// Compiles the kernels of these products side by side.
pub fn compile(queue: &Queue, products: &[(Product, Tile)]) -> Result<()> {
    let unused = [queue.allocate(0)?, queue.allocate(0)?, queue.allocate(0)?, queue.allocate(0)?];
    queue.compile(|gpu| products.iter().for_each(|&(product, tile)| launch(gpu, product, tile, unused.each_ref())))
}

/// The seconds that the product takes with each tile.
fn time(queue: &Queue, product: Product, tiles: &[Tile]) -> Result<Vec<f64>> {
    // Zeros would be multiplied faster than real data. A short run of noise, repeated, is quick to make.
    let run: Vec<u8> = match queue.format.bytes() {
        2 => noise(0, 1021).into_iter().flat_map(|value| half::f16::from_f32(value).to_le_bytes()).collect(),
        _ => noise(0, 1021).into_iter().flat_map(f32::to_le_bytes).collect(),
    };
    let filled = |values: usize| queue.upload(&run.repeat(values.div_ceil(1021)));
    let Product { filter, grid, .. } = product;
    let (x, y) = (filled(grid.pixels() * filter.inputs)?, filled(grid.pixels() * filter.outputs)?);
    // The weight gradient's total is f32.
    let weights = filled(2 * filter.weights())?;
    let seconds = |&tile: &Tile| {
        let floats = if product.pass == Pass::WeightGradient { scratch_floats(product, tile) } else { 0 };
        let scratch = queue.allocate(4 * floats)?;
        Ok(queue.time(3, |gpu| launch(gpu, product, tile, [&x, &y, &weights, &scratch]))?.fastest)
    };
    tiles.iter().map(seconds).collect()
}

fn check(queue: &Queue, product: Product, tile: Tile) -> Result<()> {
    let difference =
        ConvCase::new(product.filter, Grid { batch: 1, height: 9, width: 15 }).difference(queue, product.pass, tile)?;
    if difference.passed() {
        return if tile.packed { check_overflow(queue, product.pass, tile) } else { Ok(()) };
    }
    Err(Error::failed(format!("a convolution differs from the CPU's by {:.1e}, with tile {tile}", difference.error)))
}

/// A sum in f16 that stopped at its largest number, and did not become infinite, would be wrong without a sign.
fn check_overflow(queue: &Queue, pass: Pass, tile: Tile) -> Result<()> {
    let sum = overflowing_sum(queue, pass, tile)?;
    match sum.is_finite() && sum != 0.0 {
        true => Err(Error::failed(format!("an overflow in f16 stays finite, with tile {tile}"))),
        false => Ok(()),
    }
}

/// A sum that is zero, but whose first half is too large for f16.
fn overflowing_sum(queue: &Queue, pass: Pass, tile: Tile) -> Result<f32> {
    const SIDE: usize = 32;
    let filter = Filter { inputs: SIDE, outputs: SIDE, kernel: 1, stride: 1, pad: 0 };
    let product = Product { pass, filter, grid: Grid { batch: 1, height: 1, width: SIDE } };
    let signed =
        |sign: fn(usize) -> bool| Vec::from_iter((0..SIDE * SIDE).map(|at| if sign(at) { 200.0 } else { -200.0 }));
    let (same, halves) = (signed(|_| true), signed(|at| at < SIDE * SIDE / 2));
    let (x, y) = (queue.upload_activations(&same)?, queue.upload_activations(&halves)?);
    let found = if pass == Pass::WeightGradient {
        let (total, scratch) =
            (queue.upload(&[0.0f32; SIDE * SIDE])?, queue.allocate(4 * scratch_floats(product, tile))?);
        queue.launch(|gpu| launch(gpu, product, tile, [&x, &y, &total, &scratch]))?;
        queue.read::<f32>(&total, 1)?
    } else {
        let result = queue.allocate(2 * SIDE * SIDE)?;
        queue.launch(|gpu| launch(gpu, product, tile, [&x, &result, &y, &y]))?;
        queue.read_activations(&result, 1)?
    };
    Ok(found[0])
}

/// The rows at which timing is cheap, and yet the GPU is full if it is fast. Also a queue that does not cut such
/// products into the small submissions that an unknown GPU gets.
fn rows_to_time(queue: &Queue) -> Result<(usize, Queue)> {
    let mut rows = MOST_ROWS / 256;
    loop {
        let product = product(Pass::Forward, LAYERS[0], rows);
        let seconds = time(queue, product, &tiles(queue, product)[..1])?[0];
        if seconds > LONG_ENOUGH || rows == MOST_ROWS {
            let flops = product.flops() as f64 * (SUBMISSION_SECONDS / seconds).max(1.0);
            return Ok((rows, Queue::new(&queue.gpu, queue.format, flops as usize)));
        }
        rows = (rows * 7).min(MOST_ROWS);
    }
}

/// The FLOP/s of a training step's three products on two typical layers. Fails if one of them is wrong.
pub fn speed(kernels: &Kernels) -> Result<f64> {
    let queue = &kernels.queue;
    let products = |rows| {
        let all = LAYERS[..2]
            .iter()
            .flat_map(|&layer| [Pass::Forward, Pass::WeightGradient].map(|it| product(it, layer, rows)));
        Vec::from_iter(all.map(|product| (product, tiles(queue, product)[0])))
    };
    compile(queue, &products(1))?;
    products(1).into_iter().try_for_each(|(product, tile)| check(queue, product, tile))?;
    let (mut flops, mut seconds) = (0.0, 0.0);
    let (rows, queue) = &rows_to_time(queue)?;
    for (product, tile) in products(*rows) {
        // The data gradient runs the forward pass's kernel.
        let times = if product.pass == Pass::Forward { 2.0 } else { 1.0 };
        flops += times * product.flops() as f64;
        seconds += times * time(queue, product, &[tile])?[0];
    }
    Ok(flops / seconds)
}

/// The classes of layers on which another tile clearly beats the profile's and is right. Those that `budget` does not
/// reach keep the profile's.
pub fn fastest_tiles(kernels: &Kernels, budget: Duration) -> Result<Vec<(Class, Tile)>> {
    let began = Instant::now();
    let (rows, ref queue) = rows_to_time(&kernels.queue)?;
    let mut classes = std::collections::BTreeSet::new();
    let all = LAYERS.iter().flat_map(|&layer| [Pass::Forward, Pass::WeightGradient].map(|it| product(it, layer, rows)));
    let products: Vec<_> = all.filter(|it| classes.insert(Class::of(it.pass, it.filter))).collect();
    let mut winners = Vec::new();
    // As many at a time as keep the compilers busy.
    let at_once = std::thread::available_parallelism().map_or(1, usize::from).div_ceil(2);
    for products in products.chunks(at_once).take_while(|_| began.elapsed() < budget) {
        let variants = products.iter().flat_map(|&it| tiles(queue, it).into_iter().map(move |tile| (it, tile)));
        compile(queue, &Vec::from_iter(variants))?;
        for &product in products {
            let tiles = tiles(queue, product);
            let seconds = time(queue, product, &tiles)?;
            let best = (0..tiles.len()).min_by(|&a, &b| seconds[a].total_cmp(&seconds[b])).unwrap_or(0);
            if seconds[best] < CLEAR_WIN * seconds[0] && check(queue, product, tiles[best]).is_ok() {
                winners.push((Class::of(product.pass, product.filter), tiles[best]));
            }
        }
    }
    Ok(winners)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gpu::runtime::Format;
    use crate::gpu::test_gpu;

    #[test]
    #[cfg_attr(not(has_adapter), ignore = "needs a GPU or a software adapter")]
    fn the_probe_for_overflow_is_zero_in_f32_and_overflows_in_packed_f16() {
        let gpu = test_gpu();
        let queue = Queue::new(&gpu, if gpu.profile.f16 { Format::Half } else { Format::Single }, usize::MAX);
        for pass in [Pass::Forward, Pass::WeightGradient] {
            for tile in tiles(&queue, product(pass, LAYERS[0], 1)) {
                let sum = overflowing_sum(&queue, pass, tile).unwrap();
                assert!(if tile.packed { !sum.is_finite() } else { sum == 0.0 }, "{pass:?} {tile}: {sum}");
            }
        }
    }
}
