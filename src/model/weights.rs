//! A graph's weights: which entries it has, their first values, transfer from another model, and fusing BatchNorm.

use std::fmt::Display;

use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};

use crate::error::{Error, Result};
use crate::families::{Anchors, Spec};
use crate::net::graph::{BN_EPSILON, Graph, Node, Op};
use crate::net::weights::{HostTensor, Weights};

const COUNTER: &str = "num_batches_tracked";

enum Start {
    Constant(f32),
    /// Uniform within one over the root of this.
    FanIn(usize),
}

/// The name, shape and first values of each of a node's entries.
fn entries(graph: &Graph, node: &Node) -> Vec<(String, Vec<usize>, Start)> {
    let out = node.channels;
    let filters = |name: String, kernel: usize| {
        let channels = graph.nodes[node.inputs[0]].channels;
        (name, vec![out, channels, kernel, kernel], Start::FanIn(channels * kernel * kernel))
    };
    match &node.op {
        Op::Conv { name, kernel, .. } => {
            let norm = |field, shape, value| (format!("{name}.bn.{field}"), shape, Start::Constant(value));
            vec![
                filters(format!("{name}.conv.weight"), *kernel),
                norm("weight", vec![out], 1.0),
                norm("bias", vec![out], 0.0),
                norm("running_mean", vec![out], 0.0),
                // YOLOv5 finds its strides by running zeros through the new model, which leaves these two values.
                norm("running_var", vec![out], 0.9),
                norm(COUNTER, vec![], 1.0),
            ]
        }
        Op::Head { name } => {
            let bias = (format!("{name}.bias"), vec![out], Start::FanIn(graph.nodes[node.inputs[0]].channels));
            vec![filters(format!("{name}.weight"), 1), bias]
        }
        _ => Vec::new(),
    }
}

/// The weights of an untrained model. `graph` must be built from `spec`.
pub fn fresh_weights(spec: &Spec, graph: &Graph, seed: u64) -> Weights {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    let mut weights = Weights::from([(graph.anchors_name.clone(), anchors_in_cells(spec, graph))]);
    for node in &graph.nodes {
        for (name, shape, start) in entries(graph, node) {
            let mut tensor = HostTensor::filled(shape, 0.0);
            match start {
                Start::Constant(value) => tensor.values.fill(value),
                Start::FanIn(fan_in) => {
                    let bound = (fan_in as f32).sqrt().recip();
                    tensor.values.fill_with(|| (2.0 * random.random::<f32>() - 1.0) * bound);
                }
            }
            if matches!(node.op, Op::Head { .. }) && name.ends_with(".bias") {
                add_priors(&mut tensor.values, graph, node.stride);
            }
            weights.insert(name, tensor);
        }
    }
    weights
}

/// Starts a head off expecting 8 objects in an image of 640 pixels, of any class alike.
fn add_priors(bias: &mut [f32], graph: &Graph, stride: usize) {
    let object = (8.0 / (640.0 / stride as f64).powi(2)).ln() as f32;
    let class = (0.6 / (graph.classes as f64 - 0.99999)).ln() as f32;
    for anchor in bias.chunks_exact_mut(graph.fields()) {
        anchor[4] += object;
        anchor[5..].iter_mut().for_each(|bias| *bias += class);
    }
}

fn anchors_in_cells(spec: &Spec, graph: &Graph) -> HostTensor {
    let strides = graph.strides();
    let mut levels = match &spec.anchors {
        Anchors::Pixels(levels) => levels.clone(),
        Anchors::Count(count) => vec![(0..2 * count).map(|size| size as f32).collect(); strides.len()],
    };
    // Large anchors belong on coarse levels, in whichever order the file lists either.
    let area = |level: &[f32]| level.chunks_exact(2).map(|size| size[0] * size[1]).sum::<f32>();
    let last = strides.len() - 1;
    if (area(&levels[last]) - area(&levels[0])) * (strides[last] as f32 - strides[0] as f32) < 0.0 {
        levels.reverse();
    }
    let cells = levels.iter().zip(&strides).flat_map(|(level, &stride)| level.iter().map(move |v| v / stride as f32));
    HostTensor::new([strides.len(), graph.anchors, 2], cells.collect())
}

/// Copies the entries of equal name and shape, and returns how many there were. `graph` is that of `into`.
pub fn transfer(from: &Weights, into: &mut Weights, graph: &Graph, with_anchors: bool) -> usize {
    let mut copied = 0;
    for (name, tensor) in into.iter_mut().filter(|(name, _)| with_anchors || **name != graph.anchors_name) {
        if let Some(source) = from.get(name).filter(|source| source.shape == tensor.shape) {
            tensor.clone_from(source);
            copied += 1;
        }
    }
    copied
}

/// Checks that weights from a file fit their graph. Everything else takes that for granted.
pub fn check_weights(graph: &Graph, weights: &Weights, origin: impl Display) -> Result<()> {
    let anchors = (graph.anchors_name.clone(), vec![graph.heads.len(), graph.anchors, 2]);
    let needed = graph.nodes.iter().flat_map(|node| entries(graph, node)).map(|(name, shape, _)| (name, shape));
    for (name, shape) in needed.chain([anchors]).filter(|(name, _)| !name.ends_with(COUNTER)) {
        let fault = match weights.get(&name) {
            None => "is missing".to_owned(),
            Some(found) if found.shape != shape => format!("has the shape {:?}, not {shape:?}", found.shape),
            Some(_) => continue,
        };
        return Err(Error::input(format!(
            "{origin}: the weights do not fit the model's description: {name} {fault}; use a checkpoint as training \
             wrote it, not a fused or pruned one"
        )));
    }
    Ok(())
}

/// The filters `[out, in, ky, kx]` and bias `[out]` that do a `Conv` node's convolution and BatchNorm in one step, or
/// those of a `Head`. Other nodes have none.
pub fn fuse(op: &Op, weights: &Weights) -> Option<(HostTensor, HostTensor)> {
    let name = match op {
        Op::Conv { name, .. } => name,
        Op::Head { name } => {
            return Some((weights[&format!("{name}.weight")].clone(), weights[&format!("{name}.bias")].clone()));
        }
        _ => return None,
    };
    let entry = |field| &weights[&format!("{name}.{field}")];
    let (mut filters, mut bias) = (entry("conv.weight").clone(), entry("bn.bias").clone());
    let [gain, mean, variance] = ["bn.weight", "bn.running_mean", "bn.running_var"].map(|field| &entry(field).values);
    let fan_in = filters.values.len() / bias.values.len();
    for (channel, filter) in filters.values.chunks_exact_mut(fan_in).enumerate() {
        let scale = gain[channel] / (variance[channel] + BN_EPSILON).sqrt();
        filter.iter_mut().for_each(|weight| *weight *= scale);
        bias.values[channel] -= scale * mean[channel];
    }
    Some((filters, bias))
}
