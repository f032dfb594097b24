//! Training on the GPU. All state stays on the device, and a batch of a known shape replays its recorded launches.

use std::ops::Range;
use std::sync::Arc;

use super::compile::{Execution, LABELS, Learning, Packing};
use super::kernel::view::Grid;
use super::loss::{Loss, encode_labels};
use super::memory::Memory;
use super::ops::resample::clear_buffer;
use super::program::Program;
use super::ranks;
use super::readback::Readback;
use super::reduction::Reduction;
use super::runtime::{Buffer, Format, Launcher, Queue, Recording};
use super::tiling::Tiles;
use super::update::{self, Buffers, Control, Muon, Rule};
use crate::error::{Error, Result};
use crate::net::batch::Batch;
use crate::net::engine::{Collective, Engine, EngineSettings, Losses, Optimizer, State, Update};
use crate::net::graph::Graph;
use crate::net::weights::Weights;

/// So many shapes get a recording, which is more than `--multi-scale` makes. Further ones are launched afresh each time.
const RECORDED_SHAPES: usize = 64;
/// At first there is room for so many labels. It doubles whenever a batch has more.
pub const FIRST_LABELS: usize = 1024;

pub struct Trainer {
    /// Each with a recording for every one of the `stretches`.
    shapes: Vec<(Grid, Vec<Recording>)>,
    /// The program's steps: all in one, or with several ranks, those of each bucket.
    stretches: Vec<Range<usize>>,
    optimizer: Optimizer,
    muon: Option<Muon>,
    /// Those that share their statistics.
    joined: Option<Arc<dyn Collective>>,
    reduction: Option<Reduction>,
    expects_update: bool,
    /// It waits for the reduction, so that the host can stage the next batch meanwhile.
    postponed: Option<Update>,
    packing: Packing,
    /// The entries of the model and the EMA that never change, and a loss scale that f32 does not use.
    constants: [Weights; 2],
    idle_scale: Option<(f32, u32)>,
    has_gradients: bool,
    readback: Readback,
    learning: Learning,
    ema: Buffer,
    moments: Vec<Buffer>,
    scratch: Buffer,
    pub memory: Memory,
}

impl Trainer {
    pub fn new<L: Loss + ?Sized>(
        queue: &Queue,
        tiles: Tiles,
        graph: &Graph,
        state: &State,
        settings: &EngineSettings<L>,
    ) -> Result<Self> {
        let queue = &if graph.fusions.overlap { queue.clone() } else { queue.in_order() };
        let program = Program::training(graph, tiles, settings);
        let packing = Packing::new(graph, &program.layout);
        let [.., trained, all] = program.layout.sections;
        let mixed = queue.format != Format::Single;
        let loss_scale =
            if mixed { state.loss_scale.clamp(update::SMALLEST_SCALE, update::LARGEST_SCALE) } else { 1.0 };
        let control = Control { loss_scale, clean_steps: state.clean_steps, steps: state.steps as u32, factor: 0.0 };
        let moments = [&state.first_moment, &state.second_moment];
        let moments = &moments[..settings.optimizer.moments()];
        let gradients = queue.upload(&packing.pack(&state.gradients, trained, loss_scale)?)?;
        let reduction = settings.ranks.clone().map(|ranks| Reduction::new(queue, ranks, &program, &gradients));
        Ok(Self {
            shapes: Vec::new(),
            stretches: match &reduction {
                Some(reduction) => reduction.buckets.iter().map(|bucket| bucket.steps.clone()).collect(),
                None => Vec::from_iter(Some(0..program.steps.len())),
            },
            optimizer: settings.optimizer,
            muon: (settings.optimizer == Optimizer::MuSgd)
                .then(|| Muon::new(queue, graph, &program.layout))
                .transpose()?,
            joined: settings.ranks.clone().filter(|_| settings.sync_bn),
            reduction,
            expects_update: false,
            postponed: None,
            constants: [&state.model, &state.ema].map(|weights| packing.others(weights)),
            idle_scale: (!mixed).then_some((state.loss_scale, state.clean_steps)),
            has_gradients: !state.gradients.is_empty(),
            readback: Readback::default(),
            learning: Learning {
                gradients,
                control: queue.upload(&[control])?,
                progress: queue.upload(&[0.0_f32])?,
                losses: queue.allocate(16)?,
            },
            ema: queue.upload(&packing.model(&state.ema, all)?)?,
            moments: moments.iter().map(|it| queue.upload(&packing.pack(it, trained, 1.0)?)).collect::<Result<_>>()?,
            scratch: queue.allocate(4 * update::SCRATCH_FLOATS)?,
            memory: Memory::new(queue, program, &packing.model(&state.model, all)?)?,
            packing,
        })
    }

    pub fn execution(&self, images: Grid) -> Execution<'_> {
        self.memory.execution(images, Some(&self.learning))
    }

    pub fn launch_update(&self, gpu: &Launcher, update: &Update) {
        let buffers = Buffers {
            parameters: &self.memory.buffers.parameters,
            ema: &self.ema,
            gradients: &self.learning.gradients,
            first_moment: &self.moments[0],
            second_moment: &self.moments[self.moments.len() - 1],
            control: &self.learning.control,
            scratch: &self.scratch,
        };
        let rule = match (self.optimizer, &self.muon) {
            (Optimizer::Sgd, _) => Rule::Sgd,
            (Optimizer::Adam, _) => Rule::Adam,
            (Optimizer::AdamW, _) => Rule::AdamW,
            (Optimizer::MuSgd, muon) => Rule::MuSgd(muon.as_ref().expect("it was made for this optimiser")),
        };
        update::step(gpu, &buffers, self.memory.program.layout.sections, rule, update, self.idle_scale.is_none());
        self.memory.copy_weights(gpu);
    }

    /// Takes other tiles, and the scratch space that they need on such a batch.
    pub fn retile(&mut self, tiles: Tiles, images: Grid) -> Result<()> {
        self.shapes.clear();
        self.memory.program.tiles = tiles;
        self.memory.reserve(images, 0, || ())
    }

    fn run(&mut self, images: Grid) -> Result<()> {
        let (memory, expects_update) = (&self.memory, std::mem::take(&mut self.expects_update));
        let (queue, execution) = (&memory.queue, memory.execution(images, Some(&self.learning)));
        self.reduction.iter_mut().for_each(Reduction::forget);
        if let Some(ranks) = &self.joined {
            return ranks::run_joined(memory, execution, &**ranks);
        }
        let launch = |gpu: &Launcher, steps: &Range<usize>| memory.program.launch_steps(gpu, &execution, steps.clone());
        if self.shapes.len() < RECORDED_SHAPES && self.shapes.iter().all(|(shape, _)| *shape != images) {
            let queues = std::iter::once(queue.clone()).chain(std::iter::repeat(queue.following()));
            let recordings = queues.zip(&self.stretches).map(|(queue, steps)| queue.record(|gpu| launch(gpu, steps)));
            self.shapes.push((images, recordings.collect::<Result<_>>()?));
        }
        let recorded = self.shapes.iter().find(|(shape, _)| *shape == images);
        for (index, steps) in self.stretches.iter().enumerate() {
            match recorded {
                Some((_, recordings)) => queue.replay(&recordings[index])?,
                None => queue.launch(|gpu| launch(gpu, steps))?,
            }
            self.reduction.iter_mut().filter(|_| expects_update).try_for_each(Reduction::read_next)?;
        }
        Ok(())
    }

    /// Queues the update that has been postponed, if any.
    fn settle(&mut self) -> Result<()> {
        let Some(update) = self.postponed.take() else { return Ok(()) };
        self.reduction.iter_mut().try_for_each(Reduction::finish)?;
        self.memory.queue.launch(|gpu| self.launch_update(gpu, &update))
    }

    fn trained(&self) -> usize {
        self.memory.program.layout.sections[2]
    }
}

impl Engine for Trainer {
    fn accumulate(&mut self, batch: &Batch) -> Result<()> {
        let labels = encode_labels(batch);
        let room = batch.targets.len().next_power_of_two().max(FIRST_LABELS);
        let images = self.memory.load(&batch.images, room, || self.shapes.clear())?;
        self.settle()?;
        self.memory.queue.write(self.execution(images).working(LABELS), &labels)?;
        self.run(images)?;
        self.has_gradients = true;
        self.readback.push(self.memory.queue.read_later(&self.learning.losses, 1)?)
    }

    fn expect_update(&mut self) {
        self.expects_update = true;
    }

    fn set_progress(&mut self, progress: f32) -> Result<()> {
        self.memory.queue.write(&self.learning.progress, &[progress])
    }

    fn update(&mut self, update: &Update) -> Result<()> {
        self.settle()?;
        (self.postponed, self.has_gradients) = (Some(*update), false);
        match &mut self.reduction {
            Some(reduction) => reduction.start(),
            None => self.settle(),
        }
    }

    fn clear_gradients(&mut self) -> Result<()> {
        self.settle()?;
        self.reduction.iter_mut().for_each(Reduction::forget);
        self.memory.queue.launch(|gpu| clear_buffer(gpu, &self.learning.gradients, 4 * self.trained()))?;
        self.has_gradients = false;
        Ok(())
    }

    fn take_losses(&mut self, wait: bool) -> Result<Vec<Losses>> {
        self.readback.take(wait)
    }

    fn state(&mut self) -> Result<State> {
        self.settle()?;
        let (queue, packing) = (&self.memory.queue, &self.packing);
        let [.., trained, all] = self.memory.program.layout.sections;
        let control: Control = queue.read(&self.learning.control, 1)?[0];
        let parts = [
            (Some(&self.memory.buffers.parameters), all, 1.0),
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
        let state = self.memory.program.state_bytes(self.moments.len()) + self.muon.as_ref().map_or(0, Muon::bytes);
        Some((state + self.memory.working_bytes()) as u64)
    }
}
