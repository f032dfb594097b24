//! GPU kernels against their twins in plain Burn on the CPU, gradients included.
//!
//! Operands are exact in f16, so that only the rounding of results remains. Each lies between guard columns, which a
//! kernel must neither read nor change.

use burn::tensor::{Device, Tensor, TensorData};
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};

use super::view::{Grid, View};
use crate::error::Result;
use crate::gpu::runtime::Buffer;
use crate::gpu::runtime::Format;
use crate::gpu::runtime::Queue;

/// Odd sides, and more pixels than any tile has rows.
pub const ODD: Grid = Grid { batch: 2, height: 9, width: 15 };

/// The largest difference from the twin, over the twin's largest value.
#[derive(Clone, Copy, Debug)]
pub struct Difference {
    pub error: f64,
    pub tolerance: f64,
}

impl Difference {
    pub fn between(expected: &[f32], found: &[f32], format: Format) -> Self {
        let largest =
            |values: &mut dyn Iterator<Item = f32>| values.map(f32::abs).max_by(f32::total_cmp).unwrap_or(0.0);
        let wrong = largest(&mut expected.iter().zip(found).map(|(expected, found)| expected - found));
        let error = f64::from(wrong / largest(&mut expected.iter().copied()).max(f32::MIN_POSITIVE));
        // A result in f16 is rounded twice at most, by 2^-11 or, on GPUs that truncate, 2^-10 each time.
        let tolerance = if format == Format::Single { 5e-5 } else { 2e-3 };
        Self { error: if error.is_nan() || expected.len() != found.len() { f64::INFINITY } else { error }, tolerance }
    }

    /// With the limit for sums that are partly taken in f16, in which each term is rounded by 2^-11 of its part.
    pub fn packed(self) -> Self {
        Self { tolerance: 4e-3, ..self }
    }

    pub fn passed(self) -> bool {
        self.error <= self.tolerance
    }

    /// The one that is nearer to failing.
    pub fn worse(self, other: Self) -> Self {
        if self.error / self.tolerance >= other.error / other.tolerance { self } else { other }
    }
}

/// Multiples of 1/64 from -1 to 1.
pub fn noise(seed: u64, count: usize) -> Vec<f32> {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    (0..count).map(|_| f32::from(random.random_range(-64i8..=64)) / 64.0).collect()
}

pub fn tensor<const D: usize>(values: &[f32], shape: [usize; D]) -> Tensor<D> {
    Tensor::from_data(TensorData::new(values.to_vec(), shape), &Device::flex().autodiff()).require_grad()
}

/// A matrix with a row per pixel, as the twins take it.
pub fn image(values: &[f32], grid: Grid) -> Tensor<4> {
    tensor(values, [grid.batch, grid.height, grid.width, values.len() / grid.pixels()])
}

pub fn values<const D: usize>(tensor: Tensor<D>) -> Vec<f32> {
    tensor.into_data().iter::<f32>().collect()
}

/// A twin's output, and the gradients of the tensors before it, given the output's.
pub fn differentiate(output: Tensor<4>, gradient: &[f32]) -> (Vec<f32>, burn::tensor::Gradients) {
    let gradients = (output.clone() * tensor(gradient, output.dims()).detach()).sum().backward();
    (values(output), gradients)
}

pub fn gradient_of<const D: usize>(leaf: &Tensor<D>, gradients: &burn::tensor::Gradients) -> Vec<f32> {
    leaf.grad(gradients).map(values).unwrap_or_default()
}

pub fn added(first: &[f32], second: &[f32]) -> Vec<f32> {
    first.iter().zip(second).map(|(first, second)| first + second).collect()
}

/// A matrix on the device, with guard columns on both sides.
pub struct Guarded<'a> {
    queue: &'a Queue,
    pub buffer: Buffer,
    rows: usize,
    columns: usize,
}

const GUARD_COLUMNS: usize = 8;
const GUARD: [f32; GUARD_COLUMNS] = [4096.0; GUARD_COLUMNS];

impl<'a> Guarded<'a> {
    pub fn new(queue: &'a Queue, values: &[f32], columns: usize) -> Result<Self> {
        let padded: Vec<f32> = values.chunks(columns).flat_map(|row| [&GUARD[..], row, &GUARD[..]].concat()).collect();
        Ok(Self { queue, buffer: queue.upload_activations(&padded)?, rows: values.len() / columns, columns })
    }

    pub fn view(&self) -> View<'_> {
        View {
            buffer: &self.buffer,
            offset: GUARD_COLUMNS,
            pitch: self.columns + 2 * GUARD_COLUMNS,
            columns: self.columns,
        }
    }

    pub fn compare(&self, expected: &[f32]) -> Result<Difference> {
        let pitch = self.view().pitch;
        let all = self.queue.read_activations(&self.buffer, self.rows * pitch)?;
        let rows = all.chunks(pitch).filter(|row| row.starts_with(&GUARD) && row.ends_with(&GUARD));
        let found: Vec<f32> = rows.flat_map(|row| &row[GUARD_COLUMNS..][..self.columns]).copied().collect();
        Ok(Difference::between(expected, &found, self.queue.format))
    }
}

/// Compares f32 results.
pub fn compare_floats(queue: &Queue, buffer: &Buffer, expected: &[f32]) -> Result<Difference> {
    Ok(Difference::between(expected, &queue.read(buffer, expected.len())?, Format::Single))
}
