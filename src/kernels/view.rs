//! Where a tensor lies in a buffer. Activations are NHWC, so every tensor is a matrix with a row per pixel.

use std::sync::atomic::{AtomicU32, Ordering};

use cubecl::prelude::*;
use cubecl::server::Handle;

/// Every load and store moves a vector of four.
pub type Four = Const<4>;
/// Four numbers in full precision.
pub type Quad = Vector<f32, Four>;

/// Units in a cube, for every kernel but the convolutions.
pub const UNITS: usize = 256;
/// The fewest cubes along one axis that any API allows.
pub const MAX_CUBES: usize = 65535;

/// Some columns of a row-major matrix. All three numbers count elements and are multiples of the format's lanes.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub buffer: &'a Handle,
    pub offset: usize,
    /// From one row to the next.
    pub pitch: usize,
    pub columns: usize,
}

/// A place in a flat buffer.
#[derive(Clone, Copy)]
pub struct At<'a> {
    pub buffer: &'a Handle,
    pub offset: usize,
}

/// The pixels of an activation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
pub struct Grid {
    pub batch: usize,
    pub height: usize,
    pub width: usize,
}

/// A [`View`] as a kernel sees it, counted in vectors.
#[derive(CubeLaunch, CubeType)]
pub struct Rows {
    pub offset: usize,
    pub pitch: usize,
}

#[cube]
impl Rows {
    pub fn at(&self, row: usize, column: usize) -> usize {
        self.offset + row * self.pitch + column
    }
}

impl<'a> View<'a> {
    /// A whole buffer.
    pub fn dense(buffer: &'a Handle, columns: usize) -> Self {
        Self { buffer, offset: 0, pitch: columns, columns }
    }

    pub(super) fn rows(&self, lanes: usize) -> RowsLaunch {
        RowsLaunch::new(self.offset / lanes, self.pitch / lanes)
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

/// A buffer as a kernel argument. Kernels take their bounds from their other arguments.
pub(super) fn arg(buffer: &Handle) -> BufferArg {
    // SAFETY: every buffer holds at least one element, and no kernel reads this length.
    unsafe { BufferArg::from_raw_parts(buffer.clone(), 1) }
}

/// Every kernel's first argument, which only makes each launch's numbers differ from all others'.
///
/// CubeCL 0.11 caches 512 sets of numbers in device buffers, and recordings pin theirs. When they fill the cache, a set
/// that a launch has just found there is evicted and overwritten before that launch runs. A new set is always safe.
pub(super) fn serial() -> u32 {
    static LAUNCHES: AtomicU32 = AtomicU32::new(0);
    LAUNCHES.fetch_add(1, Ordering::Relaxed)
}

/// At least `count` cubes, to be told apart by `CUBE_POS`.
pub(super) fn cubes(count: usize) -> CubeCount {
    let rows = count.div_ceil(MAX_CUBES).max(1);
    CubeCount::Static(count.div_ceil(rows) as u32, rows as u32, 1)
}

pub(super) fn units(count: usize) -> CubeDim {
    CubeDim::new_1d(count as u32)
}

/// The index of this unit among all units of a launch over [`cubes`] of [`UNITS`].
#[cube]
pub(super) fn item() -> usize {
    CUBE_POS * UNITS + UNIT_POS as usize
}

#[cube]
pub(super) fn splat(value: f32) -> Quad {
    Vector::new(value)
}
