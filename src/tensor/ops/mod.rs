//! Each operation in Burn's own operations, which is the twin that all kernels are compared with, and on our CPU kernels.

pub mod attention;
pub mod conv;
pub mod depthwise;
pub mod norm;
pub mod resample;
#[cfg(test)]
mod tests;

use burn::backend::flex::FlexTensor;
use burn::tensor::{Shape, Tensor, TensorData};

/// One image's activation, `[y, x, channel]`.
#[derive(Clone, Copy)]
pub struct Map<'a> {
    pub values: &'a [f32],
    pub height: usize,
    pub width: usize,
    pub channels: usize,
}

/// Memory kept between layers and images. Fresh pages from the system cost a quarter as much again as the arithmetic.
#[derive(Default)]
pub struct Buffers {
    idle: Vec<Vec<f32>>,
    /// For one kernel at a time.
    pub scratch: Vec<f32>,
}

impl Buffers {
    /// A buffer of `len` values with any contents.
    pub fn take(&mut self, len: usize) -> Vec<f32> {
        self.idle.sort_by_key(Vec::capacity);
        let Some(fitting) = self.idle.iter().position(|buffer| buffer.capacity() >= len) else {
            // Each new buffer replaces a smaller one, so changing image sizes cannot pile them up.
            self.idle.pop();
            return vec![0.0; len];
        };
        let mut buffer = self.idle.remove(fitting);
        buffer.resize(len, 0.0);
        buffer
    }

    pub fn give_back(&mut self, buffer: Vec<f32>) {
        self.idle.push(buffer);
    }
}

/// Runs one of Burn's operations, which take `[batch, channel, y, x]`.
fn channels_first(x: Tensor<4>, operation: impl FnOnce(Tensor<4>) -> Tensor<4>) -> Tensor<4> {
    operation(x.permute([0, 3, 1, 2])).permute([0, 2, 3, 1])
}

fn tensor(values: Vec<f32>, shape: impl Into<Shape>) -> FlexTensor {
    FlexTensor::from_data(TensorData::new(values, shape))
}
