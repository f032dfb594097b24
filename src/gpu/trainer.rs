//! Training on the GPU. All state stays on the device, and a batch of a known shape replays its recorded launches.

use super::execute::{Execution, Learning};
use super::network::Network;
use super::packing::Packing;
use super::program::{LABELS, Program};
use super::ranks::{self, Reduction};
use super::readback::Readback;
use super::tuning::Tiles;
use crate::error::{Error, Result};
use crate::gpu::runtime::Buffer;
use crate::gpu::runtime::Format;
use crate::gpu::runtime::{Launcher, Queue, Recording};
use crate::kernels::loss::encode_labels;
use crate::kernels::spatial::clear;
use crate::kernels::update::{self, Buffers, Control};
use crate::kernels::view::Grid;
use crate::net::batch::Batch;
use crate::net::engine::{Engine, EngineSettings, Losses, Optimizer, State, Update};
use crate::net::graph::Graph;
use crate::net::weights::Weights;

/// So many shapes get a recording, which is more than `--multi-scale` makes. Further ones are launched afresh each time.
const RECORDED_SHAPES: usize = 64;
/// The label buffer's first size, which holds 13,000 boxes.
const LABEL_WORDS: usize = 1 << 16;

pub struct Trainer {
    shapes: Vec<(Grid, Recording)>,
    settings: EngineSettings,
    packing: Packing,
    /// The entries of the model and the EMA that never change, and a loss scale that f32 does not use.
    constants: [Weights; 2],
    idle_scale: Option<(f32, u32)>,
    has_gradients: bool,
    readback: Readback,
    reduction: Reduction,
    learning: Learning,
    ema: Buffer,
    /// One for SGD, two for Adam.
    moments: Vec<Buffer>,
    scratch: Buffer,
    network: Network,
}

impl Trainer {
    pub fn new(queue: &Queue, tiles: Tiles, graph: &Graph, state: &State, settings: &EngineSettings) -> Result<Self> {
        let program = Program::new(graph, tiles, Some(&settings.frozen));
        let packing = Packing::new(graph, &program.layout);
        let [.., trained, all] = program.layout.sections;
        let mixed = queue.format != Format::Single;
        let loss_scale =
            if mixed { state.loss_scale.clamp(update::SMALLEST_SCALE, update::LARGEST_SCALE) } else { 1.0 };
        let control = Control { loss_scale, clean_steps: state.clean_steps, steps: state.steps as u32, factor: 0.0 };
        let anchors = state.model.get(&graph.anchors_name);
        let anchors = anchors.filter(|anchors| anchors.shape == [graph.heads.len(), graph.anchors, 2]);
        let anchors = anchors.ok_or_else(|| Error::input("the model's anchors do not fit it; use other weights"))?;
        let moments = [&state.first_moment, &state.second_moment];
        let moments = &moments[..if settings.optimizer == Optimizer::Sgd { 1 } else { 2 }];
        Ok(Self {
            shapes: Vec::new(),
            settings: settings.clone(),
            constants: [&state.model, &state.ema].map(|weights| packing.others(weights)),
            idle_scale: (!mixed).then_some((state.loss_scale, state.clean_steps)),
            has_gradients: !state.gradients.is_empty(),
            readback: Readback::default(),
            reduction: Reduction::default(),
            learning: Learning {
                gradients: queue.upload(&packing.pack(&state.gradients, trained, loss_scale)?)?,
                control: queue.upload(&[control])?,
                anchors: queue.upload(&anchors.values)?,
                matches: queue.allocate(4 * graph.heads.len())?,
                losses: queue.allocate(16)?,
                settings: settings.loss.clone(),
            },
            ema: queue.upload(&packing.model(&state.ema, all)?)?,
            moments: moments.iter().map(|it| queue.upload(&packing.pack(it, trained, 1.0)?)).collect::<Result<_>>()?,
            scratch: queue.allocate(4 * update::SCRATCH_FLOATS)?,
            network: Network::new(queue, program, &packing.model(&state.model, all)?)?,
            packing,
        })
    }

    pub fn execution(&self, images: Grid) -> Execution<'_> {
        Execution { network: &self.network, images, learning: Some(&self.learning), joined: None }
    }

    pub fn launch_update(&self, gpu: &Launcher, update: &Update) {
        let buffers = Buffers {
            parameters: &self.network.parameters,
            ema: &self.ema,
            gradients: &self.learning.gradients,
            first_moment: &self.moments[0],
            second_moment: &self.moments[self.moments.len() - 1],
            control: &self.learning.control,
            scratch: &self.scratch,
        };
        let (sections, optimizer) = (self.network.program.layout.sections, self.settings.optimizer);
        update::step(gpu, &buffers, sections, optimizer, update, self.idle_scale.is_none());
        self.network.copy_weights(gpu);
    }

    /// Takes other tiles, and the scratch space that they need on such a batch.
    pub fn retile(&mut self, tiles: Tiles, images: Grid) -> Result<()> {
        self.shapes.clear();
        self.network.program.tiles = tiles;
        self.network.reserve(images, 0, || ())
    }

    fn run(&mut self, images: Grid) -> Result<()> {
        let execution = Execution { network: &self.network, images, learning: Some(&self.learning), joined: None };
        if let Some(ranks) = self.settings.ranks.as_deref().filter(|_| self.settings.sync_bn) {
            return ranks::run_joined(execution, ranks);
        }
        let queue = &self.network.queue;
        if let Some((_, recording)) = self.shapes.iter().find(|(shape, _)| *shape == images) {
            return queue.replay(recording);
        }
        if self.shapes.len() == RECORDED_SHAPES {
            return queue.launch(|gpu| execution.launch_all(gpu));
        }
        self.shapes.push((images, queue.record(|gpu| execution.launch_all(gpu))?));
        queue.replay(&self.shapes[self.shapes.len() - 1].1)
    }

    fn trained(&self) -> usize {
        self.network.program.layout.sections[2]
    }
}

impl Engine for Trainer {
    fn accumulate(&mut self, batch: &Batch) -> Result<()> {
        let labels = encode_labels(batch);
        let room = labels.len().next_power_of_two().max(LABEL_WORDS);
        let images = self.network.load(&batch.images, room, || self.shapes.clear())?;
        self.network.queue.write(self.network.buffer(LABELS), &labels)?;
        self.run(images)?;
        self.has_gradients = true;
        self.readback.push(self.network.queue.read_later(&self.learning.losses, 1)?)
    }

    fn update(&mut self, update: &Update) -> Result<()> {
        let count = self.trained();
        if let Some(ranks) = self.settings.ranks.as_deref().filter(|_| count > 0) {
            self.reduction.sum(&self.network.queue, ranks, &self.learning.gradients, count)?;
        }
        self.network.queue.launch(|gpu| self.launch_update(gpu, update))?;
        self.has_gradients = false;
        Ok(())
    }

    fn clear_gradients(&mut self) -> Result<()> {
        self.network.queue.launch(|gpu| clear(gpu, &self.learning.gradients, 4 * self.trained()))?;
        self.has_gradients = false;
        Ok(())
    }

    fn take_losses(&mut self, wait: bool) -> Result<Vec<Losses>> {
        self.readback.take(wait)
    }

    fn state(&mut self) -> Result<State> {
        let (queue, packing) = (&self.network.queue, &self.packing);
        let [.., trained, all] = self.network.program.layout.sections;
        let control: Control = queue.read(&self.learning.control, 1)?[0];
        let parts = [
            (Some(&self.network.parameters), all, 1.0),
            (Some(&self.ema), all, 1.0),
            (self.moments.first(), trained, 1.0),
            (self.moments.get(1), trained, 1.0),
            (self.has_gradients.then_some(&self.learning.gradients), trained, 1.0 / control.loss_scale),
        ];
        let [model, ema, first_moment, second_moment, gradients] = std::thread::scope(|scope| {
            let readers = parts.map(|(buffer, length, factor)| {
                scope.spawn(move || match buffer.filter(|_| length > 0) {
                    Some(buffer) => queue.read_later(buffer, length)?.wait(|flat| packing.unpack(flat, factor)),
                    None => Ok(Weights::new()),
                })
            });
            readers.map(|reader| reader.join().unwrap_or_else(|_| Err(Error::failed("cannot read the GPU's state"))))
        });
        let whole = |read: Result<Weights>, constants: &Weights| {
            read.map(|it| it.into_iter().chain(constants.clone()).collect())
        };
        let (loss_scale, clean_steps) = self.idle_scale.unwrap_or((control.loss_scale, control.clean_steps));
        Ok(State {
            model: whole(model, &self.constants[0])?,
            ema: whole(ema, &self.constants[1])?,
            first_moment: first_moment?,
            second_moment: second_moment?,
            gradients: gradients?,
            steps: control.steps.into(),
            loss_scale,
            clean_steps,
        })
    }

    fn memory(&self) -> Option<u64> {
        Some((self.network.program.state_bytes(self.moments.len()) + self.network.working_bytes()) as u64)
    }
}
