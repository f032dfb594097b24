//! What a step sees when it launches: the batch's size, and the buffer behind each place.

use super::layout::Offset;
use super::{Extent, Partial, Place, Tensor};
use crate::gpu::kernel::view::{At, Grid, View};
use crate::gpu::runtime::Buffer;

/// The working buffers. The plan's slots follow them.
pub const IMAGES: usize = 0;
pub const LABELS: usize = 1;
pub const FIRST_SLOT: usize = 2;

pub struct Buffers {
    pub parameters: Buffer,
    /// The convolutions' weights in the activations' precision, for the forward pass and for the data gradient.
    pub forward: Buffer,
    pub mirrored: Buffer,
    pub coefficients: Buffer,
    pub constants: Vec<Buffer>,
    /// Those that grow with the batch. Empty until the first, and after a failed allocation.
    pub working: Vec<Option<Buffer>>,
}

/// What only training needs.
pub struct Learning {
    pub gradients: Buffer,
    /// It starts with the loss scale.
    pub control: Buffer,
    /// One float: how far the run has come. It lies on the device so that a recorded step sees it change.
    pub progress: Buffer,
    pub losses: Buffer,
}

/// The batch of all ranks together.
#[derive(Clone, Copy)]
pub struct Joined {
    pub ranks: usize,
    pub images: usize,
    pub pixels: usize,
}

/// One batch on its way through a plan.
#[derive(Clone, Copy)]
pub struct Execution<'a> {
    pub extent: Extent<'a>,
    pub tensors: &'a [Tensor],
    /// The slot of each tensor.
    pub slots: &'a [usize],
    pub buffers: &'a Buffers,
    pub learning: Option<&'a Learning>,
    pub joined: Option<Joined>,
}

impl<'a> Execution<'a> {
    pub fn working(&self, index: usize) -> &'a Buffer {
        self.buffers.working[index].as_ref().expect("a batch is loaded before it runs")
    }

    pub fn buffer(&self, place: Place) -> &'a Buffer {
        self.working(FIRST_SLOT + self.slots[place.tensor])
    }

    pub fn view(&self, place: Place) -> View<'a> {
        let [_, pitch, _] = self.tensors[place.tensor].shape();
        View { buffer: self.buffer(place), offset: place.offset, pitch, columns: place.columns }
    }

    pub fn grid(&self, place: Place) -> Grid {
        self.extent.images.over(self.tensors[place.tensor].shape()[0])
    }

    /// Once ranks have summed them, there is one.
    pub fn rows(&self, partial: &Partial) -> usize {
        if self.joined.is_some() { 1 } else { (partial.rows)(self.extent) }
    }

    /// The images that a loss is taken over: more than this batch's when ranks share it.
    pub fn all_images(&self) -> usize {
        self.joined.map_or(self.extent.images.batch, |joined| joined.images)
    }

    pub fn coefficients(&self, offset: usize) -> At<'a> {
        At { buffer: &self.buffers.coefficients, offset }
    }

    pub fn at(&self, offset: Offset) -> At<'a> {
        match offset {
            Offset::Parameters(offset) => At { buffer: &self.buffers.parameters, offset },
            Offset::Constant(index) => At { buffer: &self.buffers.constants[index], offset: 0 },
        }
    }

    pub fn learning(&self) -> &'a Learning {
        self.learning.expect("only a plan for training asks for it")
    }
}
