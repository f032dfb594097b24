//! Operations that only move values about: the input, slices, concatenation, upsampling and pooling.
//!
//! Each is here in Burn's own operations on `[batch, y, x, channel]`, and for inference on one image.

use burn::tensor::Tensor;
use burn::tensor::module::max_pool2d;
use burn::tensor::ops::MaxPoolOptions;

use super::{Buffers, Map, channels_first};
use crate::net::graph::Pool;
use crate::tensor::kernels::vectorised;

/// RGB bytes over 255, for images `width` wide. See [`Op::Input`](crate::net::graph::Op::Input) for `stacked`.
pub fn read_pixels(pixels: &[u8], width: usize, stacked: bool, out: &mut [f32]) {
    if !stacked {
        return vectorised!({ out.iter_mut().zip(pixels).for_each(|(value, &byte)| *value = f32::from(byte) / 255.0) });
    }
    for (out, rows) in out.chunks_exact_mut(6 * width).zip(pixels.chunks_exact(6 * width)) {
        for (at, pixel) in out.chunks_exact_mut(3).enumerate() {
            let bytes = &rows[3 * (at % 2 * width + at / 2)..];
            pixel.iter_mut().zip(bytes).for_each(|(value, &byte)| *value = f32::from(byte) / 255.0);
        }
    }
}

pub fn upsample(x: Tensor<4>) -> Tensor<4> {
    let [batch, height, width, channels] = x.dims();
    // Each pixel twice along a row, then each row twice.
    let rows = Tensor::cat(vec![x.clone(), x], 3).reshape([batch, height, 2 * width, channels]);
    Tensor::cat(vec![rows.clone(), rows], 2).reshape([batch, 2 * height, 2 * width, channels])
}

pub fn max_pool(x: Tensor<4>, pool: Pool) -> Tensor<4> {
    let padded = |x: Tensor<4>, axis: usize| Tensor::cat(vec![x.clone(), x.narrow(axis, 0, 1).zeros_like()], axis);
    let (x, kernel, stride, pad) = match pool {
        Pool::Centred(kernel) => (x, kernel, 1, kernel / 2),
        Pool::Halving => (x, 2, 2, 0),
        Pool::ZeroPadded => (padded(padded(x, 1), 2), 2, 1, 0),
    };
    let options = MaxPoolOptions::new([kernel; 2]).with_stride([stride; 2]).with_padding([pad; 2]);
    channels_first(x, |x| max_pool2d(x, options))
}

/// Joins ranges of channels, each given with its map.
pub fn infer_gather(parts: &[(Map, std::ops::Range<usize>)], buffers: &mut Buffers) -> Vec<f32> {
    let channels = parts.iter().map(|(_, range)| range.len()).sum();
    let mut out = buffers.take(parts[0].0.height * parts[0].0.width * channels);
    for (pixel, mut out) in out.chunks_exact_mut(channels).enumerate() {
        for (map, range) in parts {
            out[..range.len()].copy_from_slice(&map.values[pixel * map.channels..][range.clone()]);
            out = &mut out[range.len()..];
        }
    }
    out
}

pub fn infer_upsample(Map { values, width, channels, .. }: Map, buffers: &mut Buffers) -> Vec<f32> {
    let (row_len, mut out) = (width * channels, buffers.take(4 * values.len()));
    for (rows, row) in out.chunks_exact_mut(4 * row_len).zip(values.chunks_exact(row_len)) {
        for (at, pixel) in rows.chunks_exact_mut(channels).enumerate() {
            pixel.copy_from_slice(&row[at / 2 % width * channels..][..channels]);
        }
    }
    out
}

pub fn infer_max_pool(x: Map, pool: Pool, buffers: &mut Buffers) -> Vec<f32> {
    match pool {
        Pool::Centred(kernel) => centred_pool(x, kernel, buffers),
        Pool::Halving => pair_pool(x, 2, buffers),
        Pool::ZeroPadded => pair_pool(x, 1, buffers),
    }
}

/// Down the columns, then along the rows.
fn centred_pool(Map { values, width, channels, .. }: Map, kernel: usize, buffers: &mut Buffers) -> Vec<f32> {
    let (row_len, mut columns, mut out) = (width * channels, buffers.take(values.len()), buffers.take(values.len()));
    sliding_max(&mut columns, values, row_len, kernel / 2);
    for (out, row) in out.chunks_exact_mut(row_len).zip(columns.chunks_exact(row_len)) {
        sliding_max(out, row, channels, kernel / 2);
    }
    buffers.give_back(columns);
    out
}

fn pair_pool(Map { values, height, width, channels }: Map, stride: usize, buffers: &mut Buffers) -> Vec<f32> {
    let (zeros, mut out) = (vec![0.0; channels], buffers.take(values.len() / (stride * stride)));
    let pixel = |y, x| if y < height && x < width { &values[(y * width + x) * channels..][..channels] } else { &zeros };
    vectorised!({
        for (at, out) in out.chunks_exact_mut(channels).enumerate() {
            let (y, x) = (at / (width / stride) * stride, at % (width / stride) * stride);
            out.copy_from_slice(pixel(y, x));
            for other in [pixel(y, x + 1), pixel(y + 1, x), pixel(y + 1, x + 1)] {
                out.iter_mut().zip(other).for_each(|(most, &value)| *most = most.max(value));
            }
        }
    });
    out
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
