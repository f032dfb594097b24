//! Inference in Burn's own operations, with BatchNorm not fused: the slow twin that `infer` is compared with.

use burn::tensor::activation::silu;
use burn::tensor::{Device, Tensor};

use super::network::{Layers, tensor_forward};
use super::weights::check_weights;
use crate::error::{Error, Result};
use crate::kernels::cpu::{Window, twin};
use crate::net::batch::{Images, Logits};
use crate::net::graph::{BN_EPSILON, Graph};
use crate::net::weights::Weights;

/// Runs on Flex, and returns `[image][level]`.
pub fn plain_forward(graph: &Graph, weights: &Weights, images: &Images) -> Result<Vec<Vec<Logits>>> {
    check_weights(graph, weights, "the model")?;
    let levels = tensor_forward(graph, &mut Plain(weights), images, &Device::flex());
    let logits = |image: usize, level: &Tensor<4>| {
        let [_, height, width, _] = level.dims();
        let values = level.clone().narrow(0, image, 1).try_into_vec_as();
        let values = values.map_err(|error| Error::failed(format!("cannot read the logits on the CPU: {error}")))?;
        Ok(Logits { height, width, values })
    };
    (0..images.count).map(|image| levels.iter().map(|level| logits(image, level)).collect()).collect()
}

struct Plain<'a>(&'a Weights);

impl Layers for Plain<'_> {
    fn parameter(&self, name: &str) -> Tensor<1> {
        Tensor::from_data(&self.0[name].values[..], &Device::flex())
    }

    fn conv(&self, x: Tensor<4>, weight: Tensor<4>, window: Window) -> Tensor<4> {
        twin::conv(x.permute([0, 3, 1, 2]), weight, None, window).permute([0, 2, 3, 1])
    }

    fn norm_silu(&mut self, name: &str, x: Tensor<4>) -> Tensor<4> {
        let [gamma, beta, mean, variance] = ["weight", "bias", "running_mean", "running_var"]
            .map(|field| self.parameter(&format!("{name}.{field}")).unsqueeze::<4>());
        silu((x - mean) * (gamma / (variance + BN_EPSILON).sqrt()) + beta)
    }
}
