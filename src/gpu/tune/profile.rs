//! Times a training step: whole, by phase, and by the shape of its convolutions.

use std::collections::BTreeMap;

use crate::error::Result;
use crate::gpu::compile::{self, Place};
use crate::gpu::kernel::check::{Difference, ODD};
use crate::gpu::kernel::view::Grid;
use crate::gpu::ops::conv::check::ConvCase;
use crate::gpu::ops::{norm, resample};
use crate::gpu::runtime::{Launcher, Queue};
use crate::gpu::tiling::{Pass, Product, Shape, Tile};
use crate::gpu::trainer::Trainer;
use crate::gpu::{Kernels, Loss};
use crate::net::activation::Activation;
use crate::net::batch::Batch;
use crate::net::engine::{Engine, EngineSettings, State, Update};
use crate::net::graph::Graph;

/// Rates of zero leave the weights as they are, however often the update runs.
const IDLE: Update = Update { lr: [0.0; 3], momentum: 0.9, weight_decay: 0.0, clip_norm: 10.0, ema_decay: 0.5 };

/// What some steps take. Bytes count each tensor once per step that touches it.
#[derive(Clone, Copy, Debug)]
pub struct Cost {
    pub seconds: f64,
    pub launches: usize,
    pub flops: usize,
    pub bytes: usize,
}

/// All convolutions of one shape.
pub struct Layer {
    pub product: Product,
    pub tile: Tile,
    pub count: usize,
    pub cost: Cost,
    pub difference: Difference,
}

pub struct Phase {
    pub name: &'static str,
    pub cost: Cost,
    /// None where only the whole step has a twin.
    pub difference: Option<Difference>,
}

/// A trainer that has taken one step on a batch, which stays on the device.
pub struct Profiler {
    pub(super) trainer: Trainer,
    pub(super) images: Grid,
    pub(super) fingerprint: String,
}

impl Profiler {
    pub fn new<L: Loss + ?Sized>(
        kernels: &Kernels,
        graph: &Graph,
        state: &State,
        settings: &EngineSettings<L>,
        batch: &Batch,
    ) -> Result<Self> {
        let mut trainer = Trainer::new(&kernels.queue, kernels.tiles.clone(), graph, state, settings)?;
        trainer.accumulate(batch)?;
        trainer.take_losses(true)?;
        let images = Grid { batch: batch.images.count, height: batch.images.height, width: batch.images.width };
        Ok(Self { trainer, images, fingerprint: kernels.queue.gpu.description.fingerprint() })
    }

    pub fn memory(&self) -> u64 {
        self.trainer.memory().unwrap_or_default()
    }

    /// Here and below, steps are known by their place in the program.
    pub(super) fn launch(&self, gpu: &Launcher, steps: &[usize]) {
        let run = self.trainer.execution(self.images);
        steps.iter().for_each(|&step| (self.trainer.memory.program.steps[step].launch)(gpu, &run));
    }

    fn all_steps(&self) -> Vec<usize> {
        (0..self.trainer.memory.program.steps.len()).collect()
    }

    fn grouped<K: Ord>(&self, key: impl Fn(&compile::Step) -> Option<K>) -> BTreeMap<K, Vec<usize>> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for (index, step) in self.trainer.memory.program.steps.iter().enumerate() {
            key(step).into_iter().for_each(|key| groups.entry(key).or_default().push(index));
        }
        groups
    }

    pub(super) fn warm_up(&self) -> Result<()> {
        self.trainer.memory.queue.warm_up(|gpu| self.launch(gpu, &self.all_steps()))
    }

    /// Forward, loss and backward.
    pub fn step(&self) -> Result<Cost> {
        self.warm_up()?;
        self.cost(&self.trainer.memory.queue, &self.all_steps(), 21)
    }

    /// A line for each launch of a step and its update.
    pub fn launches(&self) -> Vec<String> {
        self.trainer.memory.queue.describe(|gpu| {
            self.launch(gpu, &self.all_steps());
            self.trainer.launch_update(gpu, &IDLE);
        })
    }

    /// Seconds per batch as training runs it, with the upload and an update each time.
    pub fn pace(&mut self, batch: &Batch, batches: usize) -> Result<f64> {
        let mut run = |batches: usize| {
            let start = std::time::Instant::now();
            for _ in 0..batches {
                self.trainer.accumulate(batch)?;
                self.trainer.update(&IDLE)?;
            }
            self.trainer.take_losses(true).map(|_| start.elapsed().as_secs_f64() / batches as f64)
        };
        run(2)?;
        run(batches)
    }

    /// The steps of each convolution shape.
    pub(super) fn shapes(&self) -> BTreeMap<Shape, Vec<usize>> {
        self.grouped(|step| step.product)
    }

    pub fn layers(&self) -> Result<Vec<Layer>> {
        let memory = &self.trainer.memory;
        let (shapes, mut cases) = (self.shapes(), BTreeMap::new());
        // The GPU would slow down during the comparisons, so they come afterwards.
        self.warm_up()?;
        let costs =
            shapes.values().map(|steps| self.cost(&memory.queue.in_order(), steps, 5)).collect::<Result<Vec<_>>>()?;
        let layer = |((shape, steps), cost): ((Shape, Vec<usize>), Cost)| {
            let tile = memory.program.tiles.of(shape);
            let case = cases.entry(shape.filter).or_insert_with(|| ConvCase::new(shape.filter, ODD));
            let difference = case.difference(&memory.queue, shape.pass, tile)?;
            Ok(Layer { product: shape.on(self.images), tile, count: steps.len(), cost, difference })
        };
        shapes.into_iter().zip(costs).map(layer).collect()
    }

    /// Each phase on its own, and the update last. `layers` give the convolutions' differences.
    pub fn phases(&self, layers: &[Layer]) -> Result<Vec<Phase>> {
        let memory = &self.trainer.memory;
        let of_pass = |pass: Pass| {
            layers.iter().filter(|it| it.product.pass == pass).map(|it| it.difference).reduce(Difference::worse)
        };
        let [forward, backward] = norm::check::normalisation(&memory.queue, ODD, 64, Activation::Silu)?;
        let moving = resample::check(&memory.queue, ODD, 64, 5)?;
        self.warm_up()?;
        let mut phases = Vec::new();
        for (phase, steps) in self.grouped(|step| Some(step.phase)) {
            let difference = match phase {
                compile::Phase::Forward => of_pass(Pass::Forward),
                compile::Phase::DataGradient => of_pass(Pass::DataGradient),
                compile::Phase::WeightGradient => of_pass(Pass::WeightGradient),
                compile::Phase::NormForward => Some(forward),
                compile::Phase::NormBackward => Some(backward),
                compile::Phase::Moving => Some(moving),
                compile::Phase::Depthwise | compile::Phase::Attention | compile::Phase::Loss => None,
            };
            phases.push(Phase {
                name: phase.name(),
                cost: self.cost(&memory.queue.in_order(), &steps, 7)?,
                difference,
            });
        }
        let timing = memory.queue.time(7, |gpu| self.trainer.launch_update(gpu, &IDLE))?;
        // The update reads and writes nearly all of the state once.
        let cost = Cost {
            seconds: timing.seconds,
            launches: timing.launches,
            flops: 0,
            bytes: 2 * memory.program.state_bytes(1),
        };
        phases.push(Phase { name: "update", cost, difference: None });
        Ok(phases)
    }

    fn cost(&self, queue: &Queue, indices: &[usize], samples: usize) -> Result<Cost> {
        let timing = queue.time(samples, |gpu| self.launch(gpu, indices))?;
        let (run, program) = (self.trainer.execution(self.images), &self.trainer.memory.program);
        let steps = || indices.iter().map(|&index| &program.steps[index]);
        let flops = steps().filter_map(|step| step.product).map(|shape| shape.on(self.images).flops()).sum();
        let size = |&it: &Place| run.grid(it).pixels() * it.columns * program.tensors[it.tensor].shape()[2];
        let bytes = steps().flat_map(|step| &step.places).map(size).sum();
        Ok(Cost { seconds: timing.seconds, launches: timing.launches, flops, bytes })
    }
}
