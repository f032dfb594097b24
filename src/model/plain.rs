//! Inference in Burn's own operations, with BatchNorm not fused: the slow twin that `infer` is compared with.

use burn::tensor::activation::silu;
use burn::tensor::module::batch_norm;
use burn::tensor::{Device, Tensor, TensorData};

use super::network::{max_pool, pixels, upsample};
use super::weights::check_weights;
use crate::error::{Error, Result};
use crate::kernels::cpu::{Window, twin};
use crate::types::batch::{Images, Logits};
use crate::types::graph::{BN_EPSILON, Graph, Op};
use crate::types::weights::Weights;

/// Runs on Flex, and returns `[image][level]`.
pub fn plain_forward(graph: &Graph, weights: &Weights, images: &Images) -> Result<Vec<Vec<Logits>>> {
    check_weights(graph, weights, "the model")?;
    let device = Device::flex();
    let data = |name: String| TensorData::new(weights[&name].values.clone(), weights[&name].shape.clone());
    // [batch, y, x, channel]
    let mut outputs: Vec<Tensor<4>> = Vec::with_capacity(graph.nodes.len());
    for node in &graph.nodes {
        let input = |at: usize| outputs[node.inputs[at]].clone();
        let convolve = |weight, bias| {
            twin::conv(input(0).permute([0, 3, 1, 2]), Tensor::from_data(data(weight), &device), bias, Window::of(&node.op))
        };
        let output = match &node.op {
            Op::Input => pixels(images, &device),
            Op::Conv { name, .. } => {
                let [gamma, beta, mean, variance] = ["weight", "bias", "running_mean", "running_var"]
                    .map(|field| Tensor::from_data(data(format!("{name}.bn.{field}")), &device));
                let x = convolve(format!("{name}.conv.weight"), None);
                silu(batch_norm(x, gamma, beta, mean, variance, BN_EPSILON.into())).permute([0, 2, 3, 1])
            }
            Op::Head { name } => {
                let bias = Tensor::from_data(data(format!("{name}.bias")), &device);
                convolve(format!("{name}.weight"), Some(bias)).permute([0, 2, 3, 1])
            }
            Op::Add => input(0) + input(1),
            Op::Concat => Tensor::cat((0..node.inputs.len()).map(input).collect(), 3),
            Op::Upsample => upsample(input(0)),
            Op::MaxPool { kernel } => max_pool(input(0), *kernel),
        };
        outputs.push(output);
    }
    let logits = |image: usize, head: usize| {
        let [_, height, width, _] = outputs[head].dims();
        let values = outputs[head].clone().narrow(0, image, 1).try_into_vec_as();
        Ok(Logits { height, width, values: values.map_err(|error| Error::failed(format!("cannot read the logits: {error}")))? })
    };
    (0..images.count).map(|image| graph.heads.iter().map(|&head| logits(image, head)).collect()).collect()
}
