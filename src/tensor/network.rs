//! A graph run on Burn tensors, for autodiff. All activations are `[batch, y, x, channel]`.

use burn::tensor::{Device, Tensor, TensorData};

use super::kernels::activation;
use super::kernels::norm::{Exchange, Moments};
use super::ops::{attention, conv, depthwise, norm, resample};
use super::read;
use crate::error::Result;
use crate::net::activation::Activation;
use crate::net::batch::{Images, Logits};
use crate::net::chains::{Affine, Chain, Filters, Turn, turns};
use crate::net::graph::{Graph, Node, Norm, Op};
use crate::net::params::check_weights;
use crate::net::weights::Weights;

/// One forward pass.
pub struct Pass<'a> {
    pub graph: &'a Graph,
    /// Each parameter's values in one row.
    pub params: &'a [Tensor<1>],
    /// Whether to run our CPU kernels, which need Flex, or only Burn's own operations.
    pub tuned: bool,
    /// Whether a layer's BatchNorms take the batch's statistics.
    pub uses_batch: &'a dyn Fn(usize) -> bool,
    pub ranks: &'a Exchange,
    /// The statistics of each BatchNorm that has taken them.
    pub moments: Vec<(Norm, Moments)>,
}

impl Pass<'_> {
    /// The graph's outputs.
    pub fn run(&mut self, images: &Images, device: &Device) -> Result<Vec<Tensor<4>>> {
        let graph = self.graph;
        let mut values: Vec<Option<Tensor<4>>> = vec![None; graph.nodes.len()];
        for (id, (node, turn)) in graph.nodes.iter().zip(turns(graph)).enumerate() {
            let value = |node: usize| values[node].clone().expect("a node comes after its inputs");
            let (id, output) = match turn {
                Turn::Fused => continue,
                Turn::Alone => (id, alone(node, node.inputs.iter().map(|&it| value(it)).collect(), images, device)),
                Turn::Chain(chain) => {
                    let branch = self.chain(&chain, node.layer, value(chain.input))?;
                    (chain.output, chain.residual.map(value).into_iter().fold(branch, |branch, it| it + branch))
                }
            };
            values[id] = Some(output);
        }
        Ok(graph.outputs.iter().filter_map(|&output| values[output].clone()).collect())
    }

    fn chain(&mut self, chain: &Chain, layer: usize, x: Tensor<4>) -> Result<Tensor<4>> {
        let param = |id: usize| self.params[id].clone();
        let filters =
            |id: usize| param(id).reshape(std::array::from_fn::<_, 4, _>(|at| self.graph.params[id].shape[at]));
        let x = match (chain.filters, self.tuned) {
            (None, _) => x,
            (Some(Filters::Dense { weight, window }), true) => conv::tuned(x, filters(weight), window),
            (Some(Filters::Dense { weight, window }), false) => conv::twin(x, filters(weight), window),
            (Some(Filters::Depthwise { weight, .. }), true) => depthwise::tuned(x, filters(weight)),
            (Some(Filters::Depthwise { weight, .. }), false) => depthwise::twin(x, filters(weight)),
        };
        let x = match chain.affine {
            None => x,
            Some(Affine::Bias(bias)) => x + param(bias).unsqueeze(),
            Some(Affine::Scale(scale)) => x * param(scale).unsqueeze(),
            Some(Affine::Norm(norm)) if (self.uses_batch)(layer) => return self.normalise(norm, chain.activation, x),
            Some(Affine::Norm(it)) => norm::by_statistics(x, [it.gain, it.bias, it.mean, it.variance].map(param)),
        };
        Ok(activation::twin(chain.activation, x))
    }

    fn normalise(&mut self, norm: Norm, then: Activation, x: Tensor<4>) -> Result<Tensor<4>> {
        let [gain, bias] = [norm.gain, norm.bias].map(|id| self.params[id].clone());
        let (out, moments) = if self.tuned {
            norm::tuned(x, [gain, bias], then, self.ranks)
        } else {
            let count = x.dims()[..3].iter().product::<usize>() as f32;
            let (out, [mean, variance]) = norm::twin(x, gain, bias);
            (activation::twin(then, out), Moments { mean: read(mean)?, variance: read(variance)?, count })
        };
        self.moments.push((norm, moments));
        Ok(out)
    }
}

fn alone(node: &Node, mut inputs: Vec<Tensor<4>>, images: &Images, device: &Device) -> Tensor<4> {
    match node.op {
        Op::Input { stacked } => {
            let mut values = vec![0.0; images.pixels.len()];
            resample::read_pixels(&images.pixels, images.width, stacked, &mut values);
            let shape = [images.count, images.height / node.stride, images.width / node.stride, node.channels];
            Tensor::from_data(TensorData::new(values, shape), device)
        }
        Op::Add => inputs.remove(0) + inputs.remove(0),
        Op::Concat => Tensor::cat(inputs, 3),
        Op::Slice { start } => inputs.remove(0).narrow(3, start, node.channels),
        Op::Detach => inputs.remove(0).detach(),
        Op::Upsample => resample::upsample(inputs.remove(0)),
        Op::MaxPool(pool) => resample::max_pool(inputs.remove(0), pool),
        Op::Attention(sizes) => attention::twin(inputs.remove(0), sizes),
        Op::Conv { .. } | Op::Depthwise { .. } | Op::Norm(_) | Op::Bias(_) | Op::Scale(_) | Op::Act(_) => {
            unreachable!("these are always part of a chain")
        }
    }
}

/// Each parameter's values in one row. A counter that the weights lack is zero.
pub fn leaves(graph: &Graph, weights: &Weights, device: &Device) -> Vec<Tensor<1>> {
    let values = |name| weights.get(name).map_or(&[0.0][..], |tensor| &tensor.values);
    graph.params.iter().map(|param| Tensor::from_data(values(&param.name), device)).collect()
}

/// Inference in Burn's own operations on Flex, with nothing folded: the slow twin of `inference`.
pub fn plain_forward(graph: &Graph, weights: &Weights, images: &Images) -> Result<Vec<Vec<Logits>>> {
    check_weights(graph, weights, "the model")?;
    let (device, ranks) = (Device::flex(), &Exchange::default());
    let params = &leaves(graph, weights, &device);
    let mut pass = Pass { graph, params, tuned: false, uses_batch: &|_| false, ranks, moments: Vec::new() };
    let outputs = pass.run(images, &device)?;
    let logits = |image: usize, output: &Tensor<4>| {
        let [_, height, width, _] = output.dims();
        Ok(Logits { height, width, values: read(output.clone().narrow(0, image, 1))? })
    };
    (0..images.count).map(|image| outputs.iter().map(|output| logits(image, output)).collect()).collect()
}
