//! Times a training step: whole, by phase, and by the shape of its convolutions.

use std::collections::BTreeMap;

use super::Kernels;
use super::execute::Execution;
use super::runtime::Queue;
use super::steps::{Place, Step};
use super::trainer::Trainer;
use super::tuning::Shape;
use crate::error::Result;
use crate::kernels::check::{self, ConvCase, Difference};
use crate::kernels::tile::{Pass, Product, Tile};
use crate::kernels::view::Grid;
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

const PHASES: [&str; 7] = [
    "convolution forward",
    "BatchNorm and SiLU forward",
    "input, upsampling and pooling",
    "loss",
    "BatchNorm and SiLU backward",
    "convolution data gradient",
    "convolution weight gradient",
];

fn phase(step: Step) -> &'static str {
    PHASES[match step {
        Step::Convolve { .. } => 0,
        Step::Statistics { .. } | Step::Activate { .. } => 1,
        Step::ReadImages { .. } | Step::Resample { .. } => 2,
        Step::CountMatches { .. } | Step::Loss { .. } | Step::TotalLoss => 3,
        Step::GradientSums { .. } | Step::GradientMeans { .. } | Step::InputGradient { .. } => 4,
        Step::DataGradient { .. } => 5,
        Step::WeightGradient { .. } => 6,
    }]
}

/// A trainer that has taken one step on a batch, which stays on the device.
pub struct Profiler {
    pub(super) trainer: Trainer,
    pub(super) images: Grid,
    pub(super) fingerprint: String,
}

impl Profiler {
    pub fn new(
        kernels: &Kernels,
        graph: &Graph,
        state: &State,
        settings: &EngineSettings,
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

    pub(super) fn execution(&self) -> Execution<'_> {
        self.trainer.execution(self.images)
    }

    /// Forward, loss and backward.
    pub fn step(&self) -> Result<Cost> {
        let network = self.execution().network;
        self.cost(&network.queue, &network.program.plan.steps, 21)
    }

    /// A line for each launch of a step and its update.
    pub fn launches(&self) -> Vec<String> {
        self.execution().network.queue.describe(|gpu| {
            self.execution().launch_all(gpu);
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
    pub(super) fn shapes(&self) -> BTreeMap<Shape, Vec<Step>> {
        let program = &self.execution().network.program;
        let mut shapes = BTreeMap::<_, Vec<_>>::new();
        for &step in &program.plan.steps {
            if let Some((unit, pass)) = step.product() {
                shapes.entry(program.shape(unit, pass)).or_default().push(step);
            }
        }
        shapes
    }

    pub fn layers(&self) -> Result<Vec<Layer>> {
        let network = self.execution().network;
        let mut cases = BTreeMap::new();
        let layer = |(shape, steps): (Shape, Vec<Step>)| {
            let tile = network.program.tiles.of(shape);
            let case = cases.entry(shape.filter).or_insert_with(|| ConvCase::new(shape.filter, ConvCase::ODD));
            let difference = case.difference(&network.queue, shape.pass, tile)?;
            Ok(Layer {
                product: shape.on(self.images),
                tile,
                count: steps.len(),
                cost: self.cost(&network.queue.in_order(), &steps, 5)?,
                difference,
            })
        };
        self.shapes().into_iter().map(layer).collect()
    }

    /// Each phase on its own, and the update last. `layers` give the convolutions' differences.
    pub fn phases(&self, layers: &[Layer]) -> Result<Vec<Phase>> {
        let network = self.execution().network;
        let of_pass = |pass: Pass| {
            layers.iter().filter(|it| it.product.pass == pass).map(|it| it.difference).reduce(Difference::worse)
        };
        let [forward, backward] = check::normalisation(&network.queue, ConvCase::ODD, 64)?.map(Some);
        let resampling = Some(check::resampling(&network.queue, ConvCase::ODD, 64, 5)?);
        let differences = [
            of_pass(Pass::Forward),
            forward,
            resampling,
            None,
            backward,
            of_pass(Pass::DataGradient),
            of_pass(Pass::WeightGradient),
        ];
        let mut phases = Vec::new();
        for (name, difference) in PHASES.into_iter().zip(differences) {
            let steps: Vec<_> =
                network.program.plan.steps.iter().copied().filter(|&step| phase(step) == name).collect();
            phases.push(Phase { name, cost: self.cost(&network.queue.in_order(), &steps, 7)?, difference });
        }
        let timing = network.queue.time(7, |gpu| self.trainer.launch_update(gpu, &IDLE))?;
        // The update reads and writes nearly all of the state once.
        let cost = Cost {
            seconds: timing.seconds,
            launches: timing.launches,
            flops: 0,
            bytes: 2 * network.program.state_bytes(1),
        };
        phases.push(Phase { name: "update", cost, difference: None });
        Ok(phases)
    }

    fn cost(&self, queue: &Queue, steps: &[Step], samples: usize) -> Result<Cost> {
        let execution = self.execution();
        let program = &execution.network.program;
        let timing = queue.time(samples, |gpu| steps.iter().for_each(|&it| execution.launch(gpu, it)))?;
        let products = steps.iter().filter_map(|step| step.product());
        let flops = products.map(|(unit, pass)| program.shape(unit, pass).on(self.images).flops()).sum();
        let size = |it: Place| execution.grid(it).pixels() * it.columns * program.plan.tensors[it.tensor].bytes;
        let bytes = steps.iter().flat_map(|step| step.places()).map(size).sum();
        Ok(Cost { seconds: timing.seconds, launches: timing.launches, flops, bytes })
    }
}
