//! GPU kernels against their twins in plain Burn on the CPU, gradients included.
//!
//! Operands are exact in f16, so that only the rounding of results remains. Each lies between guard columns, which a
//! kernel must neither read nor change.

mod conv;
mod layers;
#[cfg(test)]
mod tests;

use burn::tensor::{Device, Tensor, TensorData};
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};

pub use conv::ConvCase;
pub use layers::{normalisation, resampling};

use super::view::{Grid, View};
use crate::error::Result;
use crate::gpu::runtime::Buffer;
use crate::gpu::runtime::Format;
use crate::gpu::runtime::Queue;

/// The largest difference from the twin, over the twin's largest value.
#[derive(Clone, Copy, Debug)]
pub struct Difference {
    pub error: f64,
    pub tolerance: f64,
}

impl Difference {
    fn between(expected: &[f32], found: &[f32], format: Format) -> Self {
        let largest =
            |values: &mut dyn Iterator<Item = f32>| values.map(f32::abs).max_by(f32::total_cmp).unwrap_or(0.0);
        let wrong = largest(&mut expected.iter().zip(found).map(|(expected, found)| expected - found));
        let error = f64::from(wrong / largest(&mut expected.iter().copied()).max(f32::MIN_POSITIVE));
        // A result in f16 is rounded twice at most, by 2^-11 or, on GPUs that truncate, 2^-10 each time.
        let tolerance = if format == Format::Single { 5e-5 } else { 2e-3 };
        Self { error: if error.is_nan() || expected.len() != found.len() { f64::INFINITY } else { error }, tolerance }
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

fn tensor<const D: usize>(values: &[f32], shape: [usize; D]) -> Tensor<D> {
    Tensor::from_data(TensorData::new(values.to_vec(), shape), &Device::flex().autodiff()).require_grad()
}

/// An NHWC matrix, which [`nchw`] turns into what the twins take.
fn image(values: &[f32], grid: Grid) -> Tensor<4> {
    tensor(values, [grid.batch, grid.height, grid.width, values.len() / grid.pixels()])
}

fn nchw(image: &Tensor<4>) -> Tensor<4> {
    image.clone().permute([0, 3, 1, 2])
}

fn values<const D: usize>(tensor: Tensor<D>) -> Vec<f32> {
    tensor.into_data().iter::<f32>().collect()
}

/// A twin's output as an NHWC matrix, and the gradient of a tensor before it, given the output's.
fn differentiate(output: Tensor<4>, gradient: &[f32]) -> (Vec<f32>, burn::tensor::Gradients) {
    let output = output.permute([0, 2, 3, 1]);
    let gradients = (output.clone() * tensor(gradient, output.dims()).detach()).sum().backward();
    (values(output), gradients)
}

fn gradient_of<const D: usize>(leaf: &Tensor<D>, gradients: &burn::tensor::Gradients) -> Vec<f32> {
    leaf.grad(gradients).map(values).unwrap_or_default()
}

fn added(first: &[f32], second: &[f32]) -> Vec<f32> {
    first.iter().zip(second).map(|(first, second)| first + second).collect()
}

/// A matrix on the device, with guard columns on both sides.
struct Guarded<'a> {
    queue: &'a Queue,
    buffer: Buffer,
    rows: usize,
    columns: usize,
}

const GUARD_COLUMNS: usize = 8;
const GUARD: [f32; GUARD_COLUMNS] = [4096.0; GUARD_COLUMNS];

impl<'a> Guarded<'a> {
    fn new(queue: &'a Queue, values: &[f32], columns: usize) -> Result<Self> {
        let padded: Vec<f32> = values.chunks(columns).flat_map(|row| [&GUARD[..], row, &GUARD[..]].concat()).collect();
        Ok(Self { queue, buffer: queue.upload_activations(&padded)?, rows: values.len() / columns, columns })
    }

    fn view(&self) -> View<'_> {
        View {
            buffer: &self.buffer,
            offset: GUARD_COLUMNS,
            pitch: self.columns + 2 * GUARD_COLUMNS,
            columns: self.columns,
        }
    }

    fn compare(&self, expected: &[f32]) -> Result<Difference> {
        let pitch = self.view().pitch;
        let all = self.queue.read_activations(&self.buffer, self.rows * pitch)?;
        let rows = all.chunks(pitch).filter(|row| row.starts_with(&GUARD) && row.ends_with(&GUARD));
        let found: Vec<f32> = rows.flat_map(|row| &row[GUARD_COLUMNS..][..self.columns]).copied().collect();
        Ok(Difference::between(expected, &found, self.queue.format))
    }
}

/// Compares f32 results.
fn compare_floats(queue: &Queue, buffer: &Buffer, expected: &[f32]) -> Result<Difference> {
    Ok(Difference::between(expected, &queue.read(buffer, expected.len())?, Format::Single))
}
