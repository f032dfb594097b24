//! Which kernels run on a device, and the engines that are made of them.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::kernel::view::{At, Grid, View};
use super::loss::Loss;
use super::ops::conv::launch::{Output, convolve};
use super::program::Program;
use super::runtime::{Format, Gpu, Launcher, Queue};
use super::tiling::{Class, Filter, Pass, Product, Shape, Tile, Tiles};
use super::{inference, trainer};
use crate::device::{Profile, Target};
use crate::error::{Error, Result};
use crate::net::engine::{Engine, EngineSettings, Forward, State};
use crate::net::graph::Graph;
use crate::net::weights::Weights;

/// A submission's arithmetic until the GPU's speed is known: about 50 ms of the slowest that can train.
const CAUTIOUS_FLOPS: usize = 5_000_000_000;

/// A number format, and whether matrix units multiply it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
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

    fn format(self, target: &Target) -> Result<Format> {
        let format = Format::offered(&target.profile).into_iter().find(|&format| Self::of(format) == self);
        format.ok_or_else(|| Error::failed(format!("{} does not offer {self}", target.description)))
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

/// The paths that the device offers and the flags allow, from the usually fastest down. The last is always f32.
pub fn paths(profile: &Profile, amp: bool, matrix: bool) -> Vec<Path> {
    let offered = Format::offered(profile).into_iter().map(Path::of);
    offered.filter(|path| (amp || !path.mixed) && (matrix || !path.matrix)).collect()
}

/// All that decides which kernels run on a device, and so the last bits of every result.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Selection {
    pub path: Path,
    /// What was fastest on first start, and what `bench --tune` found.
    pub measured: Vec<(Class, Tile)>,
    pub tuned: Vec<(Shape, Tile)>,
    /// What first start found for [`Kernels::repeats`].
    pub repeats: Option<usize>,
}

impl Selection {
    /// With the device profile's tiles.
    pub fn by_rule(path: Path) -> Self {
        Self { path, measured: Vec::new(), tuned: Vec::new(), repeats: None }
    }

    /// With what `bench --tune` has saved for this device.
    pub fn tuned(self, target: &Target) -> Result<Self> {
        let file = Tiles::by_rule(self.path.format(target)?, target.profile).file(&target.description.fingerprint());
        Ok(Self { tuned: Tiles::load(&file), ..self })
    }
}

/// A [`Selection`] on an opened device.
#[derive(Clone)]
pub struct Kernels {
    pub(super) queue: Queue,
    pub(super) tiles: Tiles,
}

impl Kernels {
    /// A submission does at most `flops` of arithmetic.
    pub fn new(gpu: &Gpu, selection: &Selection, flops: Option<usize>) -> Result<Self> {
        let format = selection.path.format(gpu)?;
        let mut tiles = Tiles::by_rule(format, gpu.profile).with(&selection.measured, &selection.tuned);
        tiles.measured_repeats = selection.repeats;
        Ok(Self { queue: Queue::new(gpu, format, flops.unwrap_or(CAUTIOUS_FLOPS)), tiles })
    }

    pub fn by_rule(gpu: &Gpu, path: Path) -> Result<Self> {
        Self::new(gpu, &Selection::by_rule(path), None)
    }

    pub fn gpu(&self) -> &Gpu {
        &self.queue.gpu
    }

    pub fn path(&self) -> Path {
        Path::of(self.queue.format)
    }

    /// Whether some convolutions multiply in packed f16.
    pub fn packs(&self) -> bool {
        self.tiles.packs()
    }

    /// How often convolutions may compute an activation as they load it, before it is better stored.
    pub fn repeats(&self) -> usize {
        self.tiles.repeats()
    }

    pub fn trainer<L: Loss + ?Sized>(
        &self,
        graph: &Graph,
        state: &State,
        settings: &EngineSettings<L>,
    ) -> Result<Box<dyn Engine>> {
        Ok(Box::new(trainer::Trainer::new(&self.queue, self.tiles.clone(), graph, state, settings)?))
    }

    /// Takes the graph and the weights as they were trained.
    pub fn inference(&self, graph: &Graph, weights: &Weights) -> Result<Box<dyn Forward>> {
        Ok(Box::new(inference::Inference::new(&self.queue, self.tiles.clone(), graph, weights)?))
    }

    /// About the GPU memory that training on such a batch needs, or none if one tensor is over the API's size limit.
    pub fn training_bytes<L: Loss + ?Sized>(
        &self,
        graph: &Graph,
        settings: &EngineSettings<L>,
        [batch, height, width]: [usize; 3],
    ) -> Option<u64> {
        let program = Program::training(graph, self.tiles.clone(), settings);
        let buffers = program.working_bytes(Grid { batch, height, width }, trainer::FIRST_LABELS);
        let allowed = buffers.iter().all(|&bytes| bytes as u64 <= self.gpu().profile.largest_buffer);
        allowed.then(|| (program.state_bytes(2) + buffers.iter().sum::<usize>()) as u64)
    }

    /// `a [m, k]` times the transpose of `b [n, k]` on the convolution kernel, and the seconds that takes.
    pub fn matmul(&self, a: &[f32], b: &[f32], [m, n, k]: [usize; 3]) -> Result<(Vec<f32>, f64)> {
        let (queue, lanes) = (&self.queue, self.queue.format.lanes());
        assert!(
            a.len() == m * k && b.len() == n * k && n % lanes == 0 && k % lanes == 0,
            "sides must be whole vectors"
        );
        let filter = Filter { inputs: k, outputs: n, kernel: 1, stride: 1, pad: 0 };
        let shape = Shape { pass: Pass::Forward, filter, stride: 1 };
        let (product, tile): (Product, _) = (shape.on(Grid { batch: 1, height: 1, width: m }), self.tiles.of(shape));
        let turned: Vec<f32> = (0..k * n).map(|index| b[index % n * k + index / n]).collect();
        let (left, right) = (queue.upload_activations(a)?, queue.upload_activations(&turned)?);
        let result = queue.allocate(m * n * queue.format.bytes())?;
        let (from, weights, to) = (View::dense(&left, k), At { buffer: &right, offset: 0 }, View::dense(&result, n));
        let work = |gpu: &Launcher| convolve(gpu, product, tile, from.into(), weights, to, Output::Store);
        let timing = queue.warm_up(work).and_then(|()| queue.time(5, work))?;
        Ok((queue.read_activations(&result, m * n)?, timing.seconds))
    }
}
