//! Where a tensor lies in a buffer. Activations are NHWC, so every tensor is a matrix with a row per pixel.

use crate::gpu::runtime::launch::{MAX_WORKGROUPS, Region, Touched, numbers};
use crate::gpu::runtime::{Buffer, Format};
use cubecl::prelude::*;

/// Every load and store moves a vector of four.
pub type Four = Const<4>;
/// Four numbers in full precision.
pub type Quad = Vector<f32, Four>;

/// Threads in a workgroup, for every kernel but the convolutions.
pub const THREADS: usize = 256;

/// Some columns of a row-major matrix. All three numbers count elements and are multiples of the format's lanes.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub buffer: &'a Buffer,
    pub offset: usize,
    /// From one row to the next.
    pub pitch: usize,
    pub columns: usize,
}

/// A place in a flat buffer.
#[derive(Clone, Copy)]
pub struct At<'a> {
    pub buffer: &'a Buffer,
    pub offset: usize,
}

/// The pixels of an activation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
pub struct Grid {
    pub batch: usize,
    pub height: usize,
    pub width: usize,
}

numbers! {
    /// A [`View`] as a kernel sees it, counted in vectors.
    pub struct Rows {
        pub offset: usize,
        pub pitch: usize,
    }
}

#[cube]
impl Rows {
    pub fn at(&self, row: usize, column: usize) -> usize {
        self.offset + row * self.pitch + column
    }
}

impl<'a> View<'a> {
    /// A whole buffer.
    pub fn dense(buffer: &'a Buffer, columns: usize) -> Self {
        Self { buffer, offset: 0, pitch: columns, columns }
    }

    pub fn rows(&self, lanes: usize) -> Rows {
        Rows { offset: self.offset / lanes, pitch: self.pitch / lanes }
    }
}

impl Touched for View<'_> {
    fn touched(&self) -> (&Buffer, Option<Vec<Region>>) {
        let Self { buffer, offset, pitch, columns } = *self;
        (buffer, Some(vec![Region { offset, pitch, columns }]))
    }
}

/// The runs of elements that a kernel keeps to in a flat buffer.
pub struct Runs<'a>(&'a Buffer, Vec<Region>);

impl<'a> Runs<'a> {
    pub fn new(buffer: &'a Buffer, offsets: impl IntoIterator<Item = usize>, length: usize) -> Self {
        Self::of(buffer, offsets.into_iter().map(|offset| (offset, length)))
    }

    /// With `more` of the same buffer. If there are none so far, it may be another.
    pub fn and(self, more: Option<Self>) -> Self {
        match more {
            Some(Self(buffer, more)) => Self(buffer, [self.1, more].concat()),
            None => self,
        }
    }

    /// Each with its own length.
    pub fn of(buffer: &'a Buffer, runs: impl IntoIterator<Item = (usize, usize)>) -> Self {
        Self(buffer, runs.into_iter().map(|(offset, columns)| Region { offset, pitch: usize::MAX, columns }).collect())
    }
}

/// The argument of a kernel that may have no use for it.
impl<Used: Touched> Touched for Result<Used, Runs<'_>> {
    fn touched(&self) -> (&Buffer, Option<Vec<Region>>) {
        self.as_ref().map_or_else(Runs::touched, Used::touched)
    }
}

impl Touched for Runs<'_> {
    fn touched(&self) -> (&Buffer, Option<Vec<Region>>) {
        (self.0, Some(self.1.clone()))
    }
}

impl<'a> At<'a> {
    /// So many elements from here on.
    pub fn run(self, length: usize) -> Runs<'a> {
        Runs::new(self.buffer, [self.offset], length)
    }
}

impl Grid {
    pub fn pixels(self) -> usize {
        self.batch * self.height * self.width
    }

    /// The grid after a stride.
    pub fn over(self, stride: usize) -> Self {
        Self { batch: self.batch, height: self.height / stride, width: self.width / stride }
    }
}

/// At least `count` workgroups, to be told apart by `CUBE_POS`.
pub fn workgroups(count: usize) -> [usize; 3] {
    let rows = count.div_ceil(MAX_WORKGROUPS).max(1);
    [count.div_ceil(rows), rows, 1]
}

/// The index of this thread among all threads of a launch over [`workgroups`] of [`THREADS`].
#[cube]
pub fn item() -> usize {
    CUBE_POS * THREADS + UNIT_POS as usize
}

#[cube]
pub fn splat(value: f32) -> Quad {
    Vector::new(value)
}

/// Loads one vector, or zeros from outside the tensor.
#[cube]
pub fn load_if<P: Numeric>(inside: bool, buffer: &[Vector<P, Four>], index: usize) -> Vector<P, Four> {
    let mut value = Vector::<P, Four>::from_int(0);
    if inside {
        value = buffer[index];
    }
    value
}

#[cube]
pub fn lane_sum(value: Quad) -> f32 {
    (value.extract(0usize) + value.extract(1usize)) + (value.extract(2usize) + value.extract(3usize))
}

/// f16's largest number is 65504. A conversion that rounds toward zero gives that instead of infinity, and a later
/// addition may take a little off it again.
const SATURATED: f32 = 60_000.0;

numbers! {
    /// Tells which stored values have overflowed. It is a number and not a constant, so that a compiler that takes all
    /// floats to be finite cannot remove what it does.
    pub struct Overflow {
        from: f32,
        infinity: f32,
    }
}

impl Overflow {
    pub fn of(format: Format) -> Self {
        Self { from: if format == Format::Single { f32::MAX } else { SATURATED }, infinity: f32::INFINITY }
    }
}

#[cube]
impl Overflow {
    /// `value`, or infinity where `witness` is saturated. Infinity survives any rounding, and reaches the loss scaler.
    pub fn mark(&self, value: Quad, witness: Quad) -> Quad {
        select_many(witness.abs().greater_equal(&splat(self.from)), splat(self.infinity), value)
    }
}
