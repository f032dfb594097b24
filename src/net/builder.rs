//! Adds nodes and parameters to a graph, and refuses what is over the limits.

use super::activation::Activation;
use super::chains::Fusions;
use super::graph::{Graph, Node, NodeId, Norm, Op, ParamId, Window};
use super::params::{Init, Param, Role};

// YOLOv5x6 has 609 operations and up to 2560 channels.
pub const MAX_OPERATIONS: usize = 12_288;
pub const MAX_CHANNELS: usize = 16_384;
const MAX_STRIDE: usize = 256;

/// What is wrong with a layer and how to mend it. The caller adds the file and the layer.
pub type Problem = String;
pub type Built = Result<NodeId, Problem>;

/// A PyTorch module's place in its model.
#[derive(Clone, Debug)]
pub struct Name {
    /// As in a state dict: `model.2.m.0.cv1`.
    pub key: String,
    /// See [`Node::scope`].
    pub scope: String,
}

impl Name {
    pub fn layer(index: usize) -> Self {
        Self { key: format!("model.{index}"), scope: format!("/model.{index}") }
    }

    /// An attribute, or with a dot a member of a `ModuleList`: `cv1`, `m.0`.
    pub fn child(&self, name: &str) -> Self {
        Self { key: format!("{}.{name}", self.key), scope: format!("{}/{name}", self.scope) }
    }

    /// A member of this `Sequential`.
    pub fn member(&self, index: usize) -> Self {
        let own = self.scope.rsplit('/').next().unwrap_or_default();
        Self { key: format!("{}.{index}", self.key), scope: format!("{}/{own}.{index}", self.scope) }
    }
}

pub struct Builder {
    pub graph: Graph,
    /// What new nodes and parameters get.
    pub layer: usize,
    pub boost: f32,
}

impl Builder {
    pub fn new(fusions: Fusions) -> Self {
        let op = Op::Input { stacked: false };
        let input = Node { op, inputs: Vec::new(), channels: 3, stride: 1, layer: 0, scope: "/model.0".into() };
        let graph = Graph { nodes: vec![input], params: Vec::new(), outputs: Vec::new(), fusions };
        Self { graph, layer: 0, boost: 1.0 }
    }

    pub fn channels(&self, node: NodeId) -> usize {
        self.graph.nodes[node].channels
    }

    pub fn stride(&self, node: NodeId) -> usize {
        self.graph.nodes[node].stride
    }

    /// Makes the input hold each 2 x 2 block of pixels in one cell. Nothing may have read it yet.
    pub fn stack_input(&mut self) {
        let input = &mut self.graph.nodes[0];
        (input.op, input.channels, input.stride) = (Op::Input { stacked: true }, 12, 2);
    }

    pub fn param(&mut self, module: &Name, field: &str, shape: &[usize], role: Role, init: Init) -> ParamId {
        let name = format!("{}.{field}", module.key);
        self.graph.params.push(Param { name, shape: shape.into(), role, init, layer: self.layer, boost: self.boost });
        self.graph.params.len() - 1
    }

    /// A convolution without bias.
    pub fn conv(&mut self, name: &Name, x: NodeId, channels: usize, window: Window) -> Built {
        let weight = self.filters(name, channels, self.channels(x), window.kernel);
        self.push(name, Op::Conv { weight, window }, vec![x], within_limits(channels)?)
    }

    pub fn depthwise(&mut self, name: &Name, x: NodeId, kernel: usize) -> Built {
        let weight = self.filters(name, self.channels(x), 1, kernel);
        self.apply(name, Op::Depthwise { weight, kernel }, x)
    }

    /// A 1 x 1 convolution with a bias, of any width. `bias` gets the fan-in.
    pub fn logits(&mut self, name: &Name, x: NodeId, channels: usize, bias: impl FnOnce(usize) -> Init) -> Built {
        let weight = self.filters(name, channels, self.channels(x), 1);
        let product = self.push(name, Op::Conv { weight, window: Window::new(1, 1) }, vec![x], channels)?;
        let bias = self.param(name, "bias", &[channels], Role::Bias, bias(self.channels(x)));
        self.apply(name, Op::Bias(bias), product)
    }

    fn filters(&mut self, name: &Name, outputs: usize, inputs: usize, kernel: usize) -> ParamId {
        let init = Init::Uniform { fan_in: inputs * kernel * kernel, priors: vec![0.0] };
        self.param(name, "weight", &[outputs, inputs, kernel, kernel], Role::Filter, init)
    }

    /// BatchNorm. With `probed` it starts as one that has seen a batch of zeros, at PyTorch's default momentum.
    pub fn norm(&mut self, name: &Name, x: NodeId, probed: bool) -> Built {
        let shape = [self.channels(x)];
        let mut add =
            |field, shape: &[usize], role, value| self.param(name, field, shape, role, Init::Values(vec![value]));
        let norm = Norm {
            gain: add("weight", &shape, Role::Gain, 1.0),
            bias: add("bias", &shape, Role::Bias, 0.0),
            mean: add("running_mean", &shape, Role::Statistic, 0.0),
            variance: add("running_var", &shape, Role::Statistic, if probed { 0.9 } else { 1.0 }),
            counter: add("num_batches_tracked", &[], Role::Counter, probed.into()),
        };
        self.apply(name, Op::Norm(norm), x)
    }

    pub fn activate(&mut self, name: &Name, x: NodeId, activation: Activation) -> Built {
        if activation == Activation::Identity { Ok(x) } else { self.apply(name, Op::Act(activation), x) }
    }

    /// Give the branch second: an addition is fused into what computes that.
    pub fn add(&mut self, name: &Name, shortcut: NodeId, branch: NodeId) -> Built {
        let [first, second] = [shortcut, branch].map(|node| (self.channels(node), self.stride(node)));
        if first != second {
            return Err(format!("it adds {} channels to {}; give it as many as its input has", second.0, first.0));
        }
        self.push(name, Op::Add, vec![shortcut, branch], first.0)
    }

    pub fn concat(&mut self, name: &Name, inputs: Vec<NodeId>) -> Built {
        let strides: Vec<_> = inputs.iter().map(|&input| self.stride(input)).collect();
        if strides.iter().any(|&stride| stride != strides[0]) {
            return Err(format!("its inputs have the strides {strides:?}; join layers of one stride"));
        }
        let channels = within_limits(inputs.iter().map(|&input| self.channels(input)).sum())?;
        if let [only] = inputs[..] { Ok(only) } else { self.push(name, Op::Concat, inputs, channels) }
    }

    pub fn slice(&mut self, name: &Name, x: NodeId, start: usize, channels: usize) -> Built {
        self.push(name, Op::Slice { start }, vec![x], within_limits(channels)?)
    }

    /// An operation that keeps the number of channels.
    pub fn apply(&mut self, name: &Name, op: Op, x: NodeId) -> Built {
        self.push(name, op, vec![x], self.channels(x))
    }

    pub fn push(&mut self, name: &Name, op: Op, inputs: Vec<NodeId>, channels: usize) -> Built {
        let stride = op.stride(self.stride(inputs[0]));
        if !(1..=MAX_STRIDE).contains(&stride) {
            return Err(format!("it takes the stride outside 1 to {MAX_STRIDE}; remove a layer that resizes"));
        }
        if self.graph.nodes.len() == MAX_OPERATIONS {
            return Err(format!("the model passes the limit of {MAX_OPERATIONS} operations here; use fewer repeats"));
        }
        self.graph.nodes.push(Node { op, inputs, channels, stride, layer: self.layer, scope: name.scope.clone() });
        Ok(self.graph.nodes.len() - 1)
    }
}

fn within_limits(channels: usize) -> Result<usize, Problem> {
    match channels {
        1..=MAX_CHANNELS => Ok(channels),
        _ => Err(format!("it has {channels} channels, outside the limits of 1 to {MAX_CHANNELS}; change its width")),
    }
}
