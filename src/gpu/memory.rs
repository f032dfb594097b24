//! A program's buffers on a device.

use super::compile::layout::{Body, Bundle};
use super::compile::{Buffers, Execution, Extent, IMAGES, Learning};
use super::kernel::view::Grid;
use super::ops::conv::weights::{copy_weights, patches};
use super::program::Program;
use super::runtime::{Buffer, Launcher, Queue, Staging};
use crate::error::{Error, Result};
use crate::net::batch::Images;

pub struct Memory {
    pub program: Program,
    pub buffers: Buffers,
    /// The labels that there is room for.
    labels: usize,
    patches: (Buffer, usize),
    staging: Staging,
    pub queue: Queue,
}

impl Memory {
    pub fn new(queue: &Queue, program: Program, parameters: &[f32]) -> Result<Self> {
        let layout = &program.layout;
        let of_bundle =
            |it: &Bundle| if let Body::Dense(filter) = it.body { patches(filter, it.weights) } else { vec![] };
        let patches: Vec<_> = layout.bundles.iter().flat_map(of_bundle).collect();
        let buffers = Buffers {
            parameters: queue.upload(parameters)?,
            forward: queue.allocate(layout.weights_end * queue.format.bytes())?,
            mirrored: queue.allocate(layout.weights_end * queue.format.bytes())?,
            coefficients: queue.allocate(4 * layout.coefficients)?,
            constants: program.constants.iter().map(|values| queue.upload(values)).collect::<Result<_>>()?,
            working: Vec::new(),
        };
        let (patches, staging) = ((queue.upload(&patches)?, patches.len()), Staging::default());
        let memory = Self { program, buffers, labels: 0, patches, staging, queue: queue.clone() };
        queue.launch(|gpu| {
            memory.copy_weights(gpu);
            let run = memory.execution(Grid { batch: 0, height: 0, width: 0 }, None);
            memory.program.setup.iter().for_each(|step| (step.launch)(gpu, &run));
        })?;
        Ok(memory)
    }

    pub fn execution<'a>(&'a self, images: Grid, learning: Option<&'a Learning>) -> Execution<'a> {
        let Program { tiles, tensors, slots, .. } = &self.program;
        let extent = Extent { images, labels: self.labels, tiles };
        Execution { extent, tensors, slots: &slots.of, buffers: &self.buffers, learning, joined: None }
    }

    /// Brings the convolutions' copies up to date with the parameters.
    pub fn copy_weights(&self, gpu: &Launcher) {
        let Buffers { parameters, forward, mirrored, .. } = &self.buffers;
        copy_weights(gpu, &self.patches.0, self.patches.1, parameters, forward, mirrored);
    }

    /// Makes room for a batch and queues its images. `moving` is called before recorded launches go out of date.
    pub fn load(&mut self, images: &Images, labels: usize, moving: impl FnOnce()) -> Result<Grid> {
        let Images { count: batch, height, width, ref pixels } = *images;
        let grid = Grid { batch, height, width };
        let fits = |stride: usize| height % stride == 0 && width % stride == 0;
        let whole_cells = self.program.tensors.iter().all(|tensor| fits(tensor.shape()[0]));
        if grid.pixels() == 0 || pixels.len() != 3 * grid.pixels() || !whole_cells {
            let cure = "use at least one image per rank, with sides that are multiples of the model's stride";
            return Err(Error::failed(format!("cannot run {batch} images of {width}x{height}; {cure}")));
        }
        self.reserve(grid, labels, moving)?;
        let buffer = self.execution(grid, None).working(IMAGES).clone();
        self.staging.write(&self.queue, &buffer, pixels)?;
        Ok(grid)
    }

    /// Grows the working buffers that are too small for such a batch.
    pub fn reserve(&mut self, images: Grid, labels: usize, moving: impl FnOnce()) -> Result<()> {
        let has_room = labels <= self.labels;
        self.labels = self.labels.max(labels);
        let needed = self.program.working_bytes(images, self.labels);
        self.buffers.working.resize(needed.len(), None);
        let too_small = |buffer: &Option<Buffer>, bytes: usize| buffer.as_ref().is_none_or(|it| it.size() < bytes);
        if has_room && !self.buffers.working.iter().zip(&needed).any(|(buffer, &bytes)| too_small(buffer, bytes)) {
            return Ok(());
        }
        moving();
        for (buffer, &bytes) in self.buffers.working.iter_mut().zip(&needed) {
            buffer.take_if(|it| it.size() < bytes);
        }
        self.queue.sync()?;
        for (index, bytes) in needed.into_iter().enumerate() {
            if self.buffers.working[index].is_none() {
                // What did fit of a batch that does not would crowd out a smaller one.
                let buffer = self.queue.allocate(bytes).or_else(|error| self.unload().and(Err(error)))?;
                self.buffers.working[index] = Some(buffer);
            }
        }
        Ok(())
    }

    /// Frees the working buffers.
    pub fn unload(&mut self) -> Result<()> {
        self.buffers.working.clear();
        self.queue.sync()
    }

    pub fn working_bytes(&self) -> usize {
        self.buffers.working.iter().flatten().map(|buffer| buffer.size()).sum()
    }
}
