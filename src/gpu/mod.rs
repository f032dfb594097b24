//! Training and inference on a GPU.
//!
//! A graph is compiled once into a fixed [`plan`] of kernel launches over a fixed set of buffers. There is no tape and
//! no allocation in a step, so the step is recorded and replayed, and the host only uploads images and labels.

mod execute;
mod inference;
mod layout;
mod network;
mod packing;
mod plan;
mod profile;
mod program;
mod ranks;
mod readback;
mod search;
mod slots;
mod steps;
#[cfg(test)]
pub mod tests;
mod trainer;
mod tuning;

use std::fmt;

pub use profile::{Cost, Layer, Profiler};
pub use search::Search;

use crate::device::Gpu;
use crate::error::{Error, Result};
use crate::kernels::conv::{Output, convolve};
use crate::kernels::format::Format;
use crate::kernels::queue::{Launcher, Queue};
use crate::kernels::tile::{Filter, Pass, Product, Tile};
use crate::kernels::view::{At, Grid, View};
use crate::types::engine::{Engine, EngineSettings, Forward, State};
use crate::types::graph::Graph;
use crate::types::weights::Weights;
use program::Program;
use tuning::Tiles;

/// Which kernels run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Path {
    /// f16 activations, with f32 sums and master weights.
    pub mixed: bool,
    /// Convolutions on matrix units, which need `mixed`.
    pub matrix: bool,
}

impl Path {
    fn of(format: Format) -> Self {
        Self { mixed: format != Format::Single, matrix: matches!(format, Format::Matrix(_)) }
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match (self.mixed, self.matrix) {
            (true, true) => "mixed precision, matrix units",
            (true, false) => "mixed precision, no matrix units",
            (false, _) => "f32, no matrix units",
        })
    }
}

/// The paths that the device offers and the flags allow, best first. The last is always f32.
pub fn paths(gpu: &Gpu, amp: bool, matrix: bool) -> Vec<Path> {
    let offered = Format::offered(&gpu.client).into_iter().map(Path::of);
    offered.filter(|path| (amp || !path.mixed) && (matrix || !path.matrix)).collect()
}

fn open(gpu: &Gpu, path: Path) -> Result<(Queue, Tiles)> {
    let format = Format::offered(&gpu.client).into_iter().find(|&format| Path::of(format) == path);
    let format = format.ok_or_else(|| Error::failed(format!("{} does not offer {path}", gpu.description)))?;
    let queue = Queue::new(&gpu.client, &gpu.wgpu, format);
    let tiles = Tiles::by_rule(format, queue.shared_memory());
    let file = tiles.file(&gpu.description.fingerprint());
    Ok((queue, tiles.load(&file)))
}

/// A number that changes when `bench --tune` saves other tiles for this path.
pub fn tuning_id(gpu: &Gpu, path: Path) -> u64 {
    open(gpu, path).map_or(0, |(_, tiles)| xxhash_rust::xxh3::xxh3_64(format!("{:?}", tiles.saved).as_bytes()))
}

pub fn trainer(
    gpu: &Gpu,
    path: Path,
    graph: &Graph,
    state: &State,
    settings: &EngineSettings,
) -> Result<Box<dyn Engine>> {
    let (queue, tiles) = open(gpu, path)?;
    Ok(Box::new(trainer::Trainer::new(&queue, tiles, graph, state, settings)?))
}

/// Takes unfused weights.
pub fn inference(gpu: &Gpu, path: Path, graph: &Graph, weights: &Weights) -> Result<Box<dyn Forward>> {
    let (queue, tiles) = open(gpu, path)?;
    Ok(Box::new(inference::Inference::new(&queue, tiles, graph, weights)?))
}

/// About the GPU memory that training on such a batch needs, or none if one tensor is over the API's size limit.
pub fn training_bytes(gpu: &Gpu, path: Path, graph: &Graph, batch: usize, height: usize, width: usize) -> Option<u64> {
    let (queue, tiles) = open(gpu, path).ok()?;
    let program = Program::new(graph, tiles, Some(&[]));
    let buffers = program.working_bytes(Grid { batch, height, width }, 0);
    let allowed = buffers.iter().all(|&bytes| bytes as u64 <= queue.largest_buffer());
    allowed.then(|| (program.state_bytes(2) + buffers.iter().sum::<usize>()) as u64)
}

/// `a [m, k]` times the transpose of `b [n, k]` on the convolution kernel, and the seconds that takes.
pub fn matmul(gpu: &Gpu, path: Path, a: &[f32], b: &[f32], [m, n, k]: [usize; 3]) -> Result<(Vec<f32>, f64)> {
    let (queue, _) = open(gpu, path)?;
    let lanes = queue.format.lanes();
    assert!(a.len() == m * k && b.len() == n * k && n % lanes == 0 && k % lanes == 0, "sides must be whole vectors");
    let filter = Filter { inputs: k, outputs: n, kernel: 1, stride: 1, pad: 0 };
    let product = Product { pass: Pass::Forward, filter, grid: Grid { batch: 1, height: 1, width: m } };
    let tile = Tile::by_rule(queue.format, product.pass, filter, queue.shared_memory());
    let turned: Vec<f32> = (0..k * n).map(|index| b[index % n * k + index / n]).collect();
    let (left, right) = (queue.upload_activations(a)?, queue.upload_activations(&turned)?);
    let result = queue.allocate(m * n * queue.format.bytes())?;
    let (from, weights, to) = (View::dense(&left, k), At { buffer: &right, offset: 0 }, View::dense(&result, n));
    let timing = queue.time(5, |gpu: &Launcher| convolve(gpu, product, tile, from, weights, to, Output::Store))?;
    Ok((queue.read_activations(&result, m * n)?, timing.seconds))
}
