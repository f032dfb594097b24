//! Typical layers with made-up operands, to time on a device before there is a model.

use crate::error::Result;
use crate::gpu::kernel::check::noise;
use crate::gpu::kernel::view::{At, Grid, View};
use crate::gpu::ops::conv::launch::{Output, convolve};
use crate::gpu::ops::conv::weight_gradient::{scratch_floats, weight_gradient};
use crate::gpu::runtime::{Buffer, Launcher, Queue};
use crate::gpu::tiling::{Class, Filter, Pass, Product, Tile};

/// A layer of each class in a small detector: channels, kernel size, and the side of its output at 640 pixels.
pub const LAYERS: [[usize; 3]; 4] = [[64, 3, 80], [128, 3, 40], [256, 1, 40], [32, 3, 160]];
/// The rows of a layer 20 wide in a batch of 16. A slow GPU is timed on fewer.
const MOST_ROWS: usize = 16 * 20;
/// Layers grow until one takes this long.
const LONG_ENOUGH: f64 = 0.004;
const SUBMISSION_SECONDS: f64 = 0.02;

pub fn product(pass: Pass, [channels, kernel, side]: [usize; 3], rows: usize) -> Product {
    let filter = Filter { inputs: channels, outputs: channels, kernel, stride: 1, pad: kernel / 2 };
    Product { pass, filter, grid: Grid { batch: 1, height: rows * side / 20, width: side } }
}

pub fn tiles(queue: &Queue, product: Product) -> Vec<Tile> {
    Class::of(product.pass, product.filter).tiles(queue.format, &queue.gpu.profile)
}

pub fn launch(gpu: &Launcher, product: Product, tile: Tile, [x, y, weights, scratch]: [&Buffer; 4]) {
    let (x, y) = (View::dense(x, product.filter.inputs), View::dense(y, product.filter.outputs));
    let weights = At { buffer: weights, offset: 0 };
    match product.pass {
        Pass::Forward => convolve(gpu, product, tile, x.into(), weights, y, Output::Store),
        Pass::DataGradient => convolve(gpu, product, tile, y.into(), weights, x, Output::Store),
        Pass::WeightGradient => weight_gradient(gpu, product, tile, x.into(), y.into(), scratch, weights),
    }
}

/// Compiles the kernels of these products side by side.
pub fn compile(queue: &Queue, products: &[(Product, Tile)]) -> Result<()> {
    let unused = [queue.allocate(0)?, queue.allocate(0)?, queue.allocate(0)?, queue.allocate(0)?];
    queue.compile(|gpu| products.iter().for_each(|&(product, tile)| launch(gpu, product, tile, unused.each_ref())))
}

/// Zeros would be multiplied faster than real data. A short run of noise, repeated, is quick to make.
fn filled(queue: &Queue, values: usize) -> Result<Buffer> {
    let run: Vec<u8> = match queue.format.bytes() {
        2 => noise(0, 1021).into_iter().flat_map(|value| half::f16::from_f32(value).to_le_bytes()).collect(),
        _ => noise(0, 1021).into_iter().flat_map(f32::to_le_bytes).collect(),
    };
    queue.upload(&run.repeat(values.div_ceil(1021)))
}

/// The input, the output and the weights.
pub fn operands(queue: &Queue, Product { filter, grid, .. }: Product) -> Result<[Buffer; 3]> {
    let (x, y) = (filled(queue, grid.pixels() * filter.inputs)?, filled(queue, grid.pixels() * filter.outputs)?);
    // The weight gradient's total is f32.
    Ok([x, y, filled(queue, 2 * filter.weights())?])
}

/// The seconds that the product takes with each tile.
pub fn time(queue: &Queue, product: Product, tiles: &[Tile]) -> Result<Vec<f64>> {
    let [x, y, weights] = operands(queue, product)?;
    let seconds = |&tile: &Tile| {
        let floats = if product.pass == Pass::WeightGradient { scratch_floats(product, tile) } else { 0 };
        let scratch = queue.allocate(4 * floats)?;
        Ok(queue.time(3, |gpu| launch(gpu, product, tile, [&x, &y, &weights, &scratch]))?.fastest)
    };
    tiles.iter().map(seconds).collect()
}

/// The rows at which timing is cheap, and yet the GPU is full if it is fast. Also a queue that does not cut such
/// products into the small submissions that an unknown GPU gets.
pub fn rows_to_time(queue: &Queue) -> Result<(usize, Queue)> {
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

pub fn warm_up(queue: &Queue, rows: usize) -> Result<()> {
    let product = product(Pass::Forward, LAYERS[0], rows);
    let ([x, y, weights], tile) = (operands(queue, product)?, tiles(queue, product)[0]);
    queue.warm_up(|gpu| launch(gpu, product, tile, [&x, &y, &weights, &y]))
}
