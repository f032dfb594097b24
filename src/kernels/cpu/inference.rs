//! The backend extension that ndarray and Flex share for inference. Each operation takes one image, on one thread.
#![allow(deprecated, reason = "Burn deprecates its ndarray backend, which `--val-device ndarray` names")]

use burn::backend::ndarray::NdArrayTensor;
use burn::backend::tensor::FloatTensor;
use burn::backend::{Backend, Flex, NdArray, TensorMetadata};
use burn::tensor::TensorData;

use super::conv::{self, Conv, Window};
use super::silu::add_bias;
use super::{over_pixels, vectorised};
use crate::net::weights::HostTensor;

/// A convolution with its bias, laid out once for the kernel.
pub struct Filters {
    window: Window,
    inputs: usize,
    outputs: usize,
    /// `[ky, kx, inputs, outputs]`.
    values: Vec<f32>,
    bias: Vec<f32>,
    activate: bool,
}

impl Filters {
    /// `weight` is `[outputs, inputs, ky, kx]`. With `activate`, SiLU follows the bias.
    pub fn new(weight: &HostTensor, bias: &[f32], window: Window, activate: bool) -> Self {
        let (outputs, inputs, taps) = (weight.shape[0], weight.shape[1], window.kernel * window.kernel);
        let mut values = Vec::with_capacity(weight.values.len());
        for tap in 0..taps {
            for input in 0..inputs {
                values.extend(weight.values[input * taps + tap..].iter().step_by(inputs * taps));
            }
        }
        Self { window, inputs, outputs, values, bias: over_pixels(bias), activate }
    }
}

/// Memory kept between layers and images. Fresh pages from the system cost a quarter as much again as the arithmetic.
#[derive(Default)]
pub struct Buffers(Vec<Vec<f32>>);

impl Buffers {
    /// A buffer of `len` values with any contents.
    fn take(&mut self, len: usize) -> Vec<f32> {
        self.0.sort_by_key(Vec::capacity);
        let Some(fitting) = self.0.iter().position(|buffer| buffer.capacity() >= len) else {
            // Each new buffer replaces a smaller one, so changing image sizes cannot pile them up.
            self.0.pop();
            return vec![0.0; len];
        };
        let mut buffer = self.0.remove(fitting);
        buffer.resize(len, 0.0);
        buffer
    }
}

/// Tensors are `[1, y, x, channel]`, and come from these operations only.
pub trait InferenceOps: Backend {
    fn values(tensor: &FloatTensor<Self>) -> &[f32];

    fn into_values(tensor: FloatTensor<Self>) -> Vec<f32>;

    fn from_values(values: Vec<f32>, shape: [usize; 4]) -> FloatTensor<Self> {
        Self::float_from_data(TensorData::new(values, shape), &Default::default())
    }

    /// Takes back a tensor that nothing reads any more.
    fn recycle(tensor: FloatTensor<Self>, buffers: &mut Buffers) {
        buffers.0.push(Self::into_values(tensor));
    }

    /// RGB bytes over 255.
    fn image(pixels: &[u8], [height, width]: [usize; 2], buffers: &mut Buffers) -> FloatTensor<Self> {
        let mut out = buffers.take(pixels.len());
        vectorised!({ out.iter_mut().zip(pixels).for_each(|(value, &byte)| *value = f32::from(byte) / 255.0) });
        Self::from_values(out, [1, height, width, 3])
    }

    /// Convolution, bias and SiLU in one pass: each tile is finished while it is in the cache.
    fn fused_conv(x: &FloatTensor<Self>, filters: &Filters, buffers: &mut Buffers) -> FloatTensor<Self> {
        let [_, height, width, inputs] = x.shape().dims();
        assert_eq!(inputs, filters.inputs);
        let conv = Conv { window: filters.window, height, width, inputs, outputs: filters.outputs };
        let (x, shape) = (Self::values(x), conv.output_shape(1));
        let mut out = buffers.take(shape.iter().product());
        for (tile, out) in out.chunks_mut(conv.tile_len()).enumerate() {
            conv.forward_tile(x, &filters.values, tile, out);
            add_bias(out, &filters.bias, filters.activate);
        }
        Self::from_values(out, shape)
    }

    /// Adds in place.
    fn add_shortcut(x: FloatTensor<Self>, shortcut: &FloatTensor<Self>) -> FloatTensor<Self> {
        let shape = x.shape().dims();
        let mut out = Self::into_values(x);
        conv::add(&mut out, Self::values(shortcut));
        Self::from_values(out, shape)
    }

    fn join_channels(parts: &[&FloatTensor<Self>], buffers: &mut Buffers) -> FloatTensor<Self> {
        let [_, height, width, _] = parts[0].shape().dims();
        let parts: Vec<_> = parts.iter().map(|part| (Self::values(part), part.shape()[3])).collect();
        let channels = parts.iter().map(|(_, channels)| channels).sum();
        let mut out = buffers.take(height * width * channels);
        for (pixel, mut out) in out.chunks_exact_mut(channels).enumerate() {
            for &(values, len) in &parts {
                out[..len].copy_from_slice(&values[pixel * len..][..len]);
                out = &mut out[len..];
            }
        }
        Self::from_values(out, [1, height, width, channels])
    }

    fn upsample(x: &FloatTensor<Self>, buffers: &mut Buffers) -> FloatTensor<Self> {
        let [_, height, width, channels] = x.shape().dims();
        let (x, row_len) = (Self::values(x), width * channels);
        let mut out = buffers.take(4 * x.len());
        for (rows, row) in out.chunks_exact_mut(4 * row_len).zip(x.chunks_exact(row_len)) {
            for (at, pixel) in rows.chunks_exact_mut(channels).enumerate() {
                pixel.copy_from_slice(&row[at / 2 % width * channels..][..channels]);
            }
        }
        Self::from_values(out, [1, 2 * height, 2 * width, channels])
    }

    /// An odd window at stride 1: down the columns, then along the rows.
    fn max_pool(x: &FloatTensor<Self>, kernel: usize, buffers: &mut Buffers) -> FloatTensor<Self> {
        let shape @ [_, _, width, channels] = x.shape().dims();
        let (x, row_len) = (Self::values(x), width * channels);
        let (mut columns, mut out) = (buffers.take(x.len()), buffers.take(x.len()));
        sliding_max(&mut columns, x, row_len, kernel / 2);
        for (out, row) in out.chunks_exact_mut(row_len).zip(columns.chunks_exact(row_len)) {
            sliding_max(out, row, channels, kernel / 2);
        }
        buffers.0.push(columns);
        Self::from_values(out, shape)
    }
}

/// The greatest of each value and those up to `reach` steps to either side.
fn sliding_max(out: &mut [f32], values: &[f32], step: usize, reach: usize) {
    out.copy_from_slice(values);
    vectorised!({
        for shift in (1..=reach).map(|steps| steps * step).take_while(|&shift| shift < values.len()) {
            out.iter_mut().zip(&values[shift..]).for_each(|(most, &value)| *most = most.max(value));
            out[shift..].iter_mut().zip(values).for_each(|(most, &value)| *most = most.max(value));
        }
    })
}

impl InferenceOps for Flex {
    fn values(tensor: &FloatTensor<Self>) -> &[f32] {
        tensor.as_slice().expect("a contiguous f32 tensor")
    }

    fn into_values(tensor: FloatTensor<Self>) -> Vec<f32> {
        tensor.into_data().try_into_vec().expect("an f32 tensor")
    }
}

impl InferenceOps for NdArray {
    fn values(tensor: &FloatTensor<Self>) -> &[f32] {
        let NdArrayTensor::F32(storage) = tensor else { unreachable!("an f32 tensor") };
        storage.view().to_slice().expect("a contiguous tensor")
    }

    fn into_values(tensor: FloatTensor<Self>) -> Vec<f32> {
        let NdArrayTensor::F32(storage) = tensor else { unreachable!("an f32 tensor") };
        storage.into_shared().into_owned().into_raw_vec_and_offset().0
    }
}
