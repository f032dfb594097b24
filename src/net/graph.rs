//! A network flattened to small operations, with one table of parameters. Every back end walks this one graph.

use super::activation::Activation;
use super::chains::Fusions;
use super::params::{Param, Role};

/// An index into [`Graph::nodes`].
pub type NodeId = usize;
/// An index into [`Graph::params`].
pub type ParamId = usize;

/// BatchNorm's epsilon.
pub const BN_EPSILON: f32 = 1e-3;
/// How far running statistics move towards a batch's.
pub const BN_MOMENTUM: f32 = 0.03;

/// How a square convolution slides. The stride is 1 or 2, and the padding makes each side the input's over the stride.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    pub kernel: usize,
    pub stride: usize,
    pub pad: usize,
}

impl Window {
    pub fn new(kernel: usize, stride: usize) -> Self {
        Self { kernel, stride, pad: (kernel - 1) / 2 }
    }
}

/// The parameters of one BatchNorm.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Norm {
    pub gain: ParamId,
    pub bias: ParamId,
    pub mean: ParamId,
    pub variance: ParamId,
    pub counter: ParamId,
}

/// The window of a max pool. Of equal values, the first in row order gets the gradient.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pool {
    /// Odd, at stride 1, and padded with minus infinity to keep the size.
    Centred(usize),
    /// 2 x 2 at stride 2.
    Halving,
    /// 2 x 2 at stride 1, with zeros past the right and lower edge.
    ZeroPadded,
}

/// The sizes of self-attention over all cells. Its input holds, head by head, the queries, keys and values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attention {
    pub heads: usize,
    /// Channels of one head's queries, and of its keys.
    pub key: usize,
    pub value: usize,
}

impl Attention {
    /// The first input channel of a head's queries, keys and values.
    pub fn starts(self, head: usize) -> [usize; 3] {
        [0, 1, 2].map(|part| head * (2 * self.key + self.value) + part * self.key)
    }

    /// What the products of queries and keys are multiplied by.
    pub fn scale(self) -> f32 {
        (self.key as f32).sqrt().recip()
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Op {
    /// RGB / 255, always node 0. With `stacked`, the pixels of each 2 x 2 block lie in 12 channels, column by column.
    Input {
        stacked: bool,
    },
    /// `weight` is `[out, in, ky, kx]`.
    Conv {
        weight: ParamId,
        window: Window,
    },
    /// One odd filter per channel, at stride 1. `weight` is `[channel, 1, ky, kx]`.
    Depthwise {
        weight: ParamId,
        kernel: usize,
    },
    Norm(Norm),
    /// Adds a number to each channel.
    Bias(ParamId),
    /// Multiplies each channel by a number.
    Scale(ParamId),
    Act(Activation),
    /// Of two inputs.
    Add,
    /// Joins the inputs along the channels, in order.
    Concat,
    /// The input's channels from `start` on.
    Slice {
        start: usize,
    },
    /// The input, with no gradient passing back.
    Detach,
    /// Nearest-neighbour, by 2.
    Upsample,
    MaxPool(Pool),
    Attention(Attention),
}

impl Op {
    pub fn params_mut(&mut self) -> Vec<&mut ParamId> {
        match self {
            Self::Conv { weight, .. } | Self::Depthwise { weight, .. } => vec![weight],
            Self::Norm(Norm { gain, bias, mean, variance, counter }) => vec![gain, bias, mean, variance, counter],
            Self::Bias(param) | Self::Scale(param) => vec![param],
            Self::Input { .. }
            | Self::Act(_)
            | Self::Add
            | Self::Concat
            | Self::Slice { .. }
            | Self::Detach
            | Self::Upsample
            | Self::MaxPool(_)
            | Self::Attention(_) => Vec::new(),
        }
    }

    pub fn params(mut self) -> Vec<ParamId> {
        self.params_mut().into_iter().map(|param| *param).collect()
    }

    /// The output's stride, given the input's.
    pub fn stride(self, before: usize) -> usize {
        match self {
            Self::Conv { window, .. } => before * window.stride,
            Self::Input { stacked: true } | Self::MaxPool(Pool::Halving) => before * 2,
            Self::Upsample => before / 2,
            Self::Input { stacked: false }
            | Self::Depthwise { .. }
            | Self::Norm(_)
            | Self::Bias(_)
            | Self::Scale(_)
            | Self::Act(_)
            | Self::Add
            | Self::Concat
            | Self::Slice { .. }
            | Self::Detach
            | Self::MaxPool(Pool::Centred(_) | Pool::ZeroPadded)
            | Self::Attention(_) => before,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub op: Op,
    /// Earlier nodes only.
    pub inputs: Vec<NodeId>,
    /// Output channels.
    pub channels: usize,
    /// Input pixels per output cell, along one side.
    pub stride: usize,
    /// The row of the model's description that this node comes from.
    pub layer: usize,
    /// The PyTorch modules that would be running, as an ONNX export names them: `/model.2/m/m.0/cv1/conv`.
    pub scope: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Graph {
    /// In the order of execution. Every node leads to an output.
    pub nodes: Vec<Node>,
    /// In the order in which their first values are drawn.
    pub params: Vec<Param>,
    /// The logits. No node reads them.
    pub outputs: Vec<NodeId>,
    pub fusions: Fusions,
}

impl Graph {
    /// The stride of each output.
    pub fn strides(&self) -> Vec<usize> {
        self.outputs.iter().map(|&output| self.nodes[output].stride).collect()
    }

    /// Image sides must be multiples of this.
    pub fn size_multiple(&self) -> usize {
        self.nodes.iter().map(|node| node.stride).fold(32, usize::max)
    }

    /// The rows of the description.
    pub fn layers(&self) -> usize {
        self.nodes.last().map_or(0, |node| node.layer + 1)
    }

    /// The parameter's name in a state dict.
    pub fn name(&self, param: ParamId) -> &str {
        &self.params[param].name
    }

    /// By node, the nodes that read it, once for each time that they do.
    pub fn readers(&self) -> Vec<Vec<NodeId>> {
        let mut readers = vec![Vec::new(); self.nodes.len()];
        for (id, node) in self.nodes.iter().enumerate() {
            node.inputs.iter().for_each(|&input| readers[input].push(id));
        }
        readers
    }

    /// Without the nodes that lead to no output, and their parameters.
    pub fn pruned(mut self) -> Self {
        let mut read = vec![false; self.nodes.len()];
        let mut used: Vec<_> = self.params.iter().map(|it| matches!(it.role, Role::Fixed | Role::Buffer)).collect();
        self.outputs.iter().for_each(|&output| read[output] = true);
        for (id, node) in self.nodes.iter().enumerate().rev() {
            if read[id] {
                node.inputs.iter().for_each(|&input| read[input] = true);
                node.op.params().into_iter().for_each(|param| used[param] = true);
            }
        }
        let (node_ids, param_ids) = (retain(&mut self.nodes, &read), retain(&mut self.params, &used));
        for node in &mut self.nodes {
            node.inputs.iter_mut().for_each(|input| *input = node_ids[*input]);
            node.op.params_mut().into_iter().for_each(|param| *param = param_ids[*param]);
        }
        self.outputs.iter_mut().for_each(|output| *output = node_ids[*output]);
        self
    }
}

/// Keeps the items that are `wanted`, and returns the new index of each.
fn retain<T>(items: &mut Vec<T>, wanted: &[bool]) -> Vec<usize> {
    *items = items.drain(..).zip(wanted).filter_map(|(item, wanted)| wanted.then_some(item)).collect();
    wanted.iter().scan(0, |next, &wanted| Some(std::mem::replace(next, *next + usize::from(wanted)))).collect()
}
