//! A program's buffers on a device.

use super::program::{FIRST_SLOT, IMAGES, Program};
use super::steps::Place;
use crate::error::{Error, Result};
use crate::gpu::runtime::Buffer;
use crate::gpu::runtime::Staging;
use crate::gpu::runtime::{Launcher, Queue};
use crate::kernels::norm::COEFFICIENTS;
use crate::kernels::update::{copy_weights, patches};
use crate::kernels::view::{At, Grid, View};
use crate::net::batch::Images;

pub struct Network {
    pub program: Program,
    pub parameters: Buffer,
    /// The convolutions' weights in the activations' precision, for the forward pass and for the data gradient.
    pub forward: Buffer,
    pub mirrored: Buffer,
    patches: (Buffer, usize),
    coefficients: Buffer,
    /// Empty until the first batch, and after a failed allocation.
    working: Vec<Option<Buffer>>,
    staging: Staging,
    pub queue: Queue,
}

impl Network {
    pub fn new(queue: &Queue, program: Program, parameters: &[f32]) -> Result<Self> {
        let layout = &program.layout;
        let patches: Vec<_> = layout.units.iter().flat_map(|unit| patches(unit.filter, unit.weights)).collect();
        let network = Self {
            parameters: queue.upload(parameters)?,
            forward: queue.allocate(layout.weights_end * queue.format.bytes())?,
            mirrored: queue.allocate(layout.weights_end * queue.format.bytes())?,
            patches: (queue.upload(&patches)?, patches.len()),
            coefficients: queue.allocate(4 * layout.coefficients)?,
            working: Vec::new(),
            staging: Staging::default(),
            queue: queue.clone(),
            program,
        };
        queue.launch(|gpu| network.copy_weights(gpu))?;
        Ok(network)
    }

    /// Brings the convolutions' copies up to date with the parameters.
    pub fn copy_weights(&self, gpu: &Launcher) {
        copy_weights(gpu, &self.patches.0, self.patches.1, &self.parameters, &self.forward, &self.mirrored);
    }

    /// Makes room for a batch and queues its images. `moving` is called before any buffer is replaced.
    pub fn load(&mut self, images: &Images, label_words: usize, moving: impl FnOnce()) -> Result<Grid> {
        let Images { count: batch, height, width, ref pixels } = *images;
        let grid = Grid { batch, height, width };
        let fits = |stride: usize| height % stride == 0 && width % stride == 0;
        let whole_cells = self.program.plan.tensors.iter().all(|tensor| fits(tensor.stride));
        if grid.pixels() == 0 || pixels.len() != 3 * grid.pixels() || !whole_cells {
            let cure = "use at least one image per rank, with sides that are multiples of the model's stride";
            return Err(Error::failed(format!("cannot run {batch} images of {width}x{height}; {cure}")));
        }
        self.reserve(grid, label_words, moving)?;
        let buffer = self.buffer(IMAGES).clone();
        self.staging.write(&self.queue, &buffer, pixels)?;
        Ok(grid)
    }

    /// Grows the working buffers that are too small for such a batch.
    pub fn reserve(&mut self, images: Grid, label_words: usize, moving: impl FnOnce()) -> Result<()> {
        let needed = self.program.working_bytes(images, label_words);
        self.working.resize(needed.len(), None);
        let too_small = |buffer: &Option<Buffer>, bytes: usize| buffer.as_ref().is_none_or(|it| it.size() < bytes);
        if !self.working.iter().zip(&needed).any(|(buffer, &bytes)| too_small(buffer, bytes)) {
            return Ok(());
        }
        moving();
        for (buffer, &bytes) in self.working.iter_mut().zip(&needed) {
            buffer.take_if(|it| it.size() < bytes);
        }
        self.queue.sync()?;
        for (index, bytes) in needed.into_iter().enumerate() {
            if self.working[index].is_none() {
                // What did fit of a batch that does not would crowd out a smaller one.
                let buffer = self.queue.allocate(bytes).or_else(|error| self.unload().and(Err(error)))?;
                self.working[index] = Some(buffer);
            }
        }
        Ok(())
    }

    /// Frees the working buffers.
    pub fn unload(&mut self) -> Result<()> {
        self.working.clear();
        self.queue.sync()
    }

    pub fn working_bytes(&self) -> usize {
        self.working.iter().flatten().map(|buffer| buffer.size()).sum()
    }

    pub fn buffer(&self, index: usize) -> &Buffer {
        self.working[index].as_ref().expect("a batch is loaded before it runs")
    }

    pub fn view(&self, Place { tensor, offset, columns }: Place) -> View<'_> {
        let plan = &self.program.plan;
        let buffer = self.buffer(FIRST_SLOT + plan.slots.of[tensor]);
        View { buffer, offset, pitch: plan.tensors[tensor].width, columns }
    }

    /// The unit's BatchNorm coefficients, from its column `first` on.
    pub fn coefficients(&self, unit: usize, first: usize) -> At<'_> {
        At { buffer: &self.coefficients, offset: self.program.layout.units[unit].coefficients + COEFFICIENTS * first }
    }
}
