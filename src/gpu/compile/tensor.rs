//! The tensors of a plan. Their sizes are known only once a batch is.

use std::sync::Arc;

use crate::gpu::kernel::view::Grid;
use crate::gpu::tiling::Tiles;
use crate::net::activation::Activation;

/// All that the size of a tensor or of a launch may depend on.
#[derive(Clone, Copy)]
pub struct Extent<'a> {
    pub images: Grid,
    /// The labels that there is room for. How many a batch has is known only on the device.
    pub labels: usize,
    pub tiles: &'a Tiles,
}

pub type Count = Arc<dyn Fn(Extent) -> usize + Send + Sync>;

#[derive(Clone)]
pub enum Tensor {
    /// A matrix with a row per cell. A cell covers `stride` x `stride` pixels, and a value takes `bytes`.
    Cells { stride: usize, width: usize, bytes: usize },
    /// So many 32-bit words, in any arrangement.
    Scratch(Count),
}

impl Tensor {
    pub fn bytes(&self, extent: Extent) -> usize {
        match *self {
            Self::Cells { stride, width, bytes } => extent.images.over(stride).pixels() * width * bytes,
            Self::Scratch(ref words) => 4 * words(extent),
        }
    }

    /// The stride, width and bytes of a matrix. Scratch space counts as one without columns.
    pub fn shape(&self) -> [usize; 3] {
        match *self {
            Self::Cells { stride, width, bytes } => [stride, width, bytes],
            Self::Scratch(_) => [1, 0, 0],
        }
    }
}

/// Some columns of one of the plan's tensors.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Place {
    pub tensor: usize,
    pub offset: usize,
    pub columns: usize,
}

impl Place {
    pub fn part(self, first: usize, columns: usize) -> Self {
        Self { tensor: self.tensor, offset: self.offset + first, columns }
    }

    pub fn meets(self, other: Self) -> bool {
        self.tensor == other.tensor && self.offset < other.end() && other.offset < self.end()
    }

    pub fn contains(self, other: Self) -> bool {
        self.tensor == other.tensor && self.offset <= other.offset && other.end() <= self.end()
    }

    fn end(self) -> usize {
        self.offset + self.columns
    }
}

/// Some columns of a convolution's output `z`, with what is applied to them.
#[derive(Clone, Copy)]
pub struct Columns {
    pub z: Place,
    /// The offset in the buffer of coefficients.
    pub coefficients: usize,
    pub activation: Activation,
}

/// Rows of `width` floats that are still to be added up.
#[derive(Clone)]
pub struct Partial {
    pub place: Place,
    pub width: usize,
    pub rows: Count,
}
