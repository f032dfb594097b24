//! Fusion: the one pass that finds the operations that a back end runs as one, and the switches that turn it off.

use serde::{Deserialize, Serialize};

use super::activation::Activation;
use super::graph::{Graph, NodeId, Norm, Op, ParamId, Window};
use crate::error::{Error, Result};

const VARIABLE: &str = "YOLOTRAIN_NO_FUSION";

/// Which fusions are allowed. Each changes only speed, memory and rounding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fusions {
    /// A convolution runs together with the normalisation, activation and addition after it.
    pub chains: bool,
    /// On a GPU, convolutions of one input share a matrix product.
    pub siblings: bool,
    /// On a GPU, the first convolution's windows are gathered as the image is read.
    pub stem: bool,
    /// On a GPU, a concatenation's inputs are written straight into it, and a gradient is handed on without a copy.
    pub in_place: bool,
    /// On a GPU, a data gradient also takes the sums that the BatchNorm before its convolution needs.
    pub sums: bool,
    /// On a GPU, convolutions apply the BatchNorm and activation before them as they load their input.
    pub activations: bool,
    /// On a GPU, a weight gradient goes back through the activation and BatchNorm after its convolution as it loads.
    pub gradients: bool,
    /// On a GPU, launches that do not depend on each other run side by side.
    pub overlap: bool,
    /// On a GPU, inference drops the cells that can give no result before it reads its outputs back.
    pub gate: bool,
}

impl Fusions {
    pub const ALL: Self = Self {
        chains: true,
        siblings: true,
        stem: true,
        in_place: true,
        sums: true,
        activations: true,
        gradients: true,
        overlap: true,
        gate: true,
    };
    pub const NONE: Self = Self {
        chains: false,
        siblings: false,
        stem: false,
        in_place: false,
        sums: false,
        activations: false,
        gradients: false,
        overlap: false,
        gate: false,
    };

    /// All but those that the environment variable lists.
    pub fn allowed() -> Result<Self> {
        Self::without(&std::env::var(VARIABLE).unwrap_or_default())
    }

    pub fn without(list: &str) -> Result<Self> {
        let mut fusions = Self::ALL;
        for name in list.split(',').map(str::trim).filter(|name| !name.is_empty()) {
            match name {
                "all" => fusions = Self::NONE,
                "chains" => fusions.chains = false,
                "siblings" => fusions.siblings = false,
                "stem" => fusions.stem = false,
                "in_place" => fusions.in_place = false,
                "sums" => fusions.sums = false,
                "activations" => fusions.activations = false,
                "gradients" => fusions.gradients = false,
                "overlap" => fusions.overlap = false,
                "gate" => fusions.gate = false,
                _ => {
                    let cure =
                        "use all, or some of chains,siblings,stem,in_place,sums,activations,gradients,overlap,gate";
                    return Err(Error::input(format!("{VARIABLE} has `{name}`; {cure}")));
                }
            }
        }
        Ok(fusions)
    }
}

/// The convolution at the start of a [`Chain`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Filters {
    Dense { weight: ParamId, window: Window },
    Depthwise { weight: ParamId, kernel: usize },
}

/// What a [`Chain`] does to each channel before its activation.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Affine {
    Norm(Norm),
    Bias(ParamId),
    Scale(ParamId),
}

/// `activation(affine(filters(input))) + residual`, with any parts missing. Nothing else reads what lies between them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Chain {
    pub input: NodeId,
    pub filters: Option<Filters>,
    pub affine: Option<Affine>,
    pub activation: Activation,
    /// It is computed before the chain starts.
    pub residual: Option<NodeId>,
    /// The node whose value the chain gives.
    pub output: NodeId,
}

impl Chain {
    /// Whether it is a convolution and nothing more.
    pub fn is_bare(&self) -> bool {
        self.affine.is_none() && self.activation == Activation::Identity
    }
}

/// What a back end does in a node's turn.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Turn {
    /// The chain that starts here. Every convolution, normalisation and activation is part of one.
    Chain(Chain),
    /// An earlier chain has done it.
    Fused,
    Alone,
}

/// The turn of each node.
pub fn turns(graph: &Graph) -> Vec<Turn> {
    let (readers, mut turns) = (graph.readers(), vec![Turn::Alone; graph.nodes.len()]);
    for (id, node) in graph.nodes.iter().enumerate() {
        let Some(&input) = node.inputs.first().filter(|_| turns[id] != Turn::Fused) else { continue };
        let (filters, affine, activation, residual) = (None, None, Activation::Identity, None);
        let mut chain = Chain { input, filters, affine, activation, residual, output: input };
        if !extend(&mut chain, graph, id, id) {
            continue;
        }
        while let [next] = readers[chain.output][..]
            && graph.fusions.chains
            && extend(&mut chain, graph, id, next)
        {
            turns[next] = Turn::Fused;
        }
        turns[id] = Turn::Chain(chain);
    }
    turns
}

/// Adds the node `next` to the chain that starts at `first`, if it fits there.
fn extend(chain: &mut Chain, graph: &Graph, first: NodeId, next: NodeId) -> bool {
    let (node, is_open) = (&graph.nodes[next], chain.residual.is_none());
    let takes_activation = is_open && chain.activation == Activation::Identity;
    let takes_affine = takes_activation && chain.affine.is_none();
    match node.op {
        Op::Conv { weight, window } if next == first => chain.filters = Some(Filters::Dense { weight, window }),
        Op::Depthwise { weight, kernel } if next == first => {
            chain.filters = Some(Filters::Depthwise { weight, kernel });
        }
        Op::Norm(norm) if takes_affine => chain.affine = Some(Affine::Norm(norm)),
        Op::Bias(bias) if takes_affine => chain.affine = Some(Affine::Bias(bias)),
        Op::Scale(scale) if takes_affine => chain.affine = Some(Affine::Scale(scale)),
        Op::Act(activation) if takes_activation => chain.activation = activation,
        Op::Add if is_open && !chain.is_bare() && node.inputs[1] == chain.output && node.inputs[0] < first => {
            chain.residual = Some(node.inputs[0]);
        }
        Op::Input { .. }
        | Op::Conv { .. }
        | Op::Depthwise { .. }
        | Op::Norm(_)
        | Op::Bias(_)
        | Op::Scale(_)
        | Op::Act(_)
        | Op::Add
        | Op::Concat
        | Op::Slice { .. }
        | Op::Detach
        | Op::Upsample
        | Op::MaxPool(_)
        | Op::Attention(_) => return false,
    }
    chain.output = next;
    true
}
