//! A trained network made ready for inference, by folding all that is linear into its convolutions.

use super::graph::{BN_EPSILON, Graph, Node, NodeId, Op, ParamId, Window};
use super::params::{Init, Param, Role};
use super::weights::{HostTensor, Weights};

/// `x * scale + shift` for each channel.
struct PerChannel {
    scale: Vec<f32>,
    shift: Vec<f32>,
}

/// A convolution with its bias.
struct Linear {
    node: Node,
    /// Its module's name in the state dict.
    module: String,
    filters: HostTensor,
    bias: Vec<f32>,
}

/// What has become of a node.
enum Folded {
    Linear(Linear),
    PerChannel(Node, String, PerChannel),
    Kept(Node),
    /// A later node has taken it in.
    Gone,
}

/// The same function with no BatchNorm, with a bias after every convolution, and with parallel convolutions summed.
/// `weights` must fit `graph`.
pub fn fold(graph: &Graph, weights: &Weights) -> (Graph, Weights) {
    let (readers, mut all) = (graph.readers(), Vec::<Folded>::with_capacity(graph.nodes.len()));
    let tensor = |param: ParamId| &weights[graph.name(param)];
    for node in &graph.nodes {
        let module = node.op.params().first().and_then(|&param| graph.name(param).rsplit_once('.'));
        let module = module.map(|(module, _)| module.to_owned()).unwrap_or_default();
        let is_private = node.inputs.iter().all(|&input| readers[input].len() == 1);
        let constant = |value: f32| vec![value; node.channels];
        let change = match node.op {
            Op::Conv { weight, .. } | Op::Depthwise { weight, .. } => {
                let linear =
                    Linear { node: node.clone(), module, filters: tensor(weight).clone(), bias: constant(0.0) };
                let folded = if is_private { linear.after(&mut all[node.inputs[0]]) } else { linear };
                all.push(Folded::Linear(folded));
                continue;
            }
            Op::Norm(norm) => {
                let [gain, bias, mean, variance] =
                    [norm.gain, norm.bias, norm.mean, norm.variance].map(|param| &tensor(param).values);
                let scale: Vec<_> = (0..node.channels).map(|c| gain[c] / (variance[c] + BN_EPSILON).sqrt()).collect();
                PerChannel { shift: (0..node.channels).map(|c| bias[c] - scale[c] * mean[c]).collect(), scale }
            }
            Op::Bias(bias) => PerChannel { scale: constant(1.0), shift: tensor(bias).values.clone() },
            Op::Scale(scale) => PerChannel { scale: tensor(scale).values.clone(), shift: constant(0.0) },
            Op::Add => {
                let sum = is_private.then(|| summed(&mut all, node)).flatten();
                all.push(sum.map_or_else(|| Folded::Kept(node.clone()), Folded::Linear));
                continue;
            }
            Op::Input { .. }
            | Op::Act(_)
            | Op::Concat
            | Op::Slice { .. }
            | Op::Detach
            | Op::Upsample
            | Op::MaxPool(_)
            | Op::Attention(_) => {
                all.push(Folded::Kept(node.clone()));
                continue;
            }
        };
        let folded = match is_private.then(|| take_linear(&mut all[node.inputs[0]])).flatten() {
            Some(linear) => Folded::Linear(linear.then(&change)),
            None => Folded::PerChannel(node.clone(), module, change),
        };
        all.push(folded);
    }
    assemble(graph, all)
}

fn take_linear(folded: &mut Folded) -> Option<Linear> {
    match std::mem::replace(folded, Folded::Gone) {
        Folded::Linear(linear) => Some(linear),
        other @ (Folded::PerChannel(..) | Folded::Kept(_) | Folded::Gone) => {
            *folded = other;
            None
        }
    }
}

impl Linear {
    fn window(&self) -> Option<Window> {
        if let Op::Conv { window, .. } = self.node.op { Some(window) } else { None }
    }

    fn then(mut self, change: &PerChannel) -> Self {
        let fan_in = self.filters.values.len() / self.bias.len();
        for (channel, filter) in self.filters.values.chunks_exact_mut(fan_in).enumerate() {
            filter.iter_mut().for_each(|weight| *weight *= change.scale[channel]);
            self.bias[channel] = self.bias[channel] * change.scale[channel] + change.shift[channel];
        }
        self
    }

    /// Takes in what comes before, if that is per channel and no padding would escape it.
    fn after(mut self, before: &mut Folded) -> Self {
        if let (Folded::PerChannel(node, _, change), Some(Window { kernel: 1, .. })) = (&*before, self.window()) {
            for (filter, bias) in self.filters.values.chunks_exact_mut(node.channels).zip(&mut self.bias) {
                *bias += filter.iter().zip(&change.shift).map(|(weight, shift)| weight * shift).sum::<f32>();
                filter.iter_mut().zip(&change.scale).for_each(|(weight, scale)| *weight *= scale);
            }
            self.node.inputs = node.inputs.clone();
            *before = Folded::Gone;
        }
        self
    }
}

/// The sum of an odd convolution and a 1 x 1 one of the same input, as RepConv has them.
fn summed(all: &mut [Folded], add: &Node) -> Option<Linear> {
    let (Folded::Linear(wide), Folded::Linear(point)) = (&all[add.inputs[0]], &all[add.inputs[1]]) else { return None };
    let taps = wide.window()?.kernel.pow(2);
    if wide.node.inputs != point.node.inputs || taps % 2 == 0 || point.window()?.kernel != 1 {
        return None;
    }
    let (mut wide, point) = (take_linear(&mut all[add.inputs[0]])?, take_linear(&mut all[add.inputs[1]])?);
    let centres = wide.filters.values[taps / 2..].iter_mut().step_by(taps);
    centres.zip(point.filters.values).chain(wide.bias.iter_mut().zip(point.bias)).for_each(|(sum, it)| *sum += it);
    // The branches are named `BLOCK.BRANCH.0`.
    wide.module = format!("{}.rbr_reparam", wide.module.rsplitn(3, '.').last()?);
    wide.node.scope = format!("{}/rbr_reparam", add.scope);
    Some(wide)
}

fn assemble(old: &Graph, all: Vec<Folded>) -> (Graph, Weights) {
    let mut graph = Graph { nodes: Vec::new(), params: Vec::new(), outputs: Vec::new(), fusions: old.fusions };
    let (mut weights, mut ids) = (Weights::new(), Vec::<NodeId>::with_capacity(all.len()));
    for folded in all {
        let mut param = |node: &Node, name: String, role, tensor: HostTensor| {
            let (shape, init) = (tensor.shape.clone(), Init::Values(vec![0.0]));
            graph.params.push(Param { name: name.clone(), shape, role, init, layer: node.layer, boost: 1.0 });
            weights.insert(name, tensor);
            graph.params.len() - 1
        };
        let vector = |values: Vec<f32>| HostTensor::new([values.len()], values);
        let (mut node, bias) = match folded {
            Folded::Gone => {
                ids.push(NodeId::MAX);
                continue;
            }
            Folded::Kept(node) => (node, None),
            Folded::Linear(Linear { mut node, module, filters, bias }) => {
                let weight = param(&node, format!("{module}.weight"), Role::Filter, filters);
                *node.op.params_mut()[0] = weight;
                let bias = param(&node, format!("{module}.bias"), Role::Bias, vector(bias));
                (node, Some(bias))
            }
            Folded::PerChannel(node, module, PerChannel { scale, shift }) => {
                let scale = param(&node, format!("{module}.weight"), Role::Gain, vector(scale));
                let shift = param(&node, format!("{module}.bias"), Role::Bias, vector(shift));
                (Node { op: Op::Scale(scale), ..node }, Some(shift))
            }
        };
        node.inputs.iter_mut().for_each(|input| *input = ids[*input]);
        let bias = bias.map(|bias| Node { op: Op::Bias(bias), inputs: vec![graph.nodes.len()], ..node.clone() });
        graph.nodes.extend([node].into_iter().chain(bias));
        ids.push(graph.nodes.len() - 1);
    }
    graph.outputs = old.outputs.iter().map(|&output| ids[output]).collect();
    (graph, weights)
}
