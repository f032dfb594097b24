//! The custom operations in plain Burn, on any device and differentiable. Tensors are `[batch, channel, y, x]`.

use burn::tensor::Tensor;
use burn::tensor::activation::silu;
use burn::tensor::module::conv2d;
use burn::tensor::ops::ConvOptions;

use super::Window;
use crate::net::graph::BN_EPSILON;

/// `weight` is `[out, in, ky, kx]`.
pub fn conv(x: Tensor<4>, weight: Tensor<4>, bias: Option<Tensor<1>>, window: Window) -> Tensor<4> {
    conv2d(x, weight, bias, ConvOptions::new([window.stride; 2], [window.pad; 2], [1; 2], 1))
}

/// Training-mode BatchNorm, then SiLU. Also returns the batch's mean and biased variance.
pub fn norm_silu(x: Tensor<4>, gamma: Tensor<1>, beta: Tensor<1>) -> (Tensor<4>, Tensor<1>, Tensor<1>) {
    let channels = x.dims()[1];
    let mean = x.clone().mean_dims(&[3, 2, 0]);
    let centred = x - mean.clone();
    let variance = centred.clone().square().mean_dims(&[3, 2, 0]);
    let scale = gamma.reshape([1, channels, 1, 1]) / (variance.clone() + BN_EPSILON).sqrt();
    let out = silu(centred * scale + beta.reshape([1, channels, 1, 1]));
    (out, mean.reshape([channels]), variance.reshape([channels]))
}
