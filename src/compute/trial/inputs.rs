//! Weights and batches on which rounding errors stay small, so that a real fault stands out.

use std::collections::HashMap;

use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};

use crate::families::Architecture;
use crate::net::activation::Activation;
use crate::net::batch::{Batch, Images, Target};
use crate::net::graph::{Graph, Node, Op};
use crate::net::params::{Role, fresh_weights};
use crate::net::weights::Weights;

const POOLED_SCALE: f32 = 0.125;

/// A fresh network multiplies any rounding error layer after layer. Small BatchNorm scales keep a smooth activation
/// nearly linear, so that errors only add up. All values differ, so that a mixed-up channel shows.
pub fn trial_weights(model: &Architecture, seed: u64) -> Weights {
    let (graph, mut random) = (&model.graph, ChaCha8Rng::seed_from_u64(seed));
    let (mut weights, readers, mut ranges) = (fresh_weights(graph, seed), graph.readers(), HashMap::new());
    let mut before_kinks = Vec::new();
    for (node, readers) in graph.nodes.iter().zip(readers) {
        let Op::Norm(norm) = node.op else { continue };
        let has_kink = |&it: &usize| matches!(graph.nodes[it].op, Op::Act(Activation::Relu | Activation::Leaky(_)));
        before_kinks.extend(readers.iter().any(has_kink).then_some(norm));
        let own = [(norm.gain, 0.3..0.6), (norm.bias, 0.2..0.6), (norm.mean, 0.0..1e-4), (norm.variance, 0.0..1e-4)];
        ranges.extend(own.map(|(param, range)| (graph.name(param), range)));
    }
    ranges.extend(graph.params.iter().filter(|it| it.role == Role::Buffer).map(|it| (&*it.name, 1.0..3.0)));
    for (name, tensor) in &mut weights {
        if let Some(range) = ranges.get(name.as_str()) {
            tensor.values.fill_with(|| random.random_range(range.clone()));
        }
    }
    // Rounding would move values across a kink at zero, so each channel keeps to one side of it.
    for norm in before_kinks {
        let gains = weights[graph.name(norm.gain)].values.clone();
        let biases = gains.iter().enumerate().map(|(channel, gain)| gain * if channel % 4 == 3 { -3.0 } else { 3.0 });
        weights.entry(graph.name(norm.bias).into()).and_modify(|it| it.values = biases.collect());
    }
    damp_pooled_channels(graph, &mut weights);
    model.head.aim(&mut weights);
    weights
}

/// Lets little of the gradient pass through max pools, so that their change of winners blurs the layers before less.
fn damp_pooled_channels(graph: &Graph, weights: &mut Weights) {
    for node in &graph.nodes {
        let Op::Conv { weight, window } = node.op else { continue };
        let joined = &graph.nodes[node.inputs[0]];
        let parts = joined.inputs.iter().map(|&part| &graph.nodes[part]).filter(|_| joined.op == Op::Concat);
        let scales = parts.flat_map(|part: &Node| {
            let scale = if matches!(part.op, Op::MaxPool(_)) { POOLED_SCALE } else { 1.0 };
            std::iter::repeat_n(scale, part.channels * window.kernel * window.kernel)
        });
        let filters = weights.get_mut(graph.name(weight)).expect("fresh weights have every entry");
        filters.values.iter_mut().zip(scales.cycle()).for_each(|(value, scale)| *value *= scale);
    }
}

/// Noise under coloured blocks, with boxes of a size for every level.
pub fn synthetic_batch(model: &Architecture, count: usize, height: usize, width: usize) -> Batch {
    let mut random = ChaCha8Rng::seed_from_u64(1);
    let palette: Vec<u8> = (0..251).map(|_| random.random_range(0..192)).collect();
    let mut pixels = Vec::with_capacity(count * height * width * 3);
    for row in 0..count * height {
        for value in 0..width * 3 {
            let block = (row / 13 * 31 + value / 3 / 11) * 3 + value % 3;
            pixels.push(palette[block % palette.len()] + random.random_range(0..64));
        }
    }
    let mut targets = Vec::new();
    for image in 0..count as u32 {
        for stride in model.head.strides().repeat(3) {
            let mut side = |limit: usize| (stride as f32 * random.random_range(0.8..2.5) / limit as f32).min(0.9);
            let (w, h) = (side(width), side(height));
            let xywh = [random.random_range(0.1..0.9), random.random_range(0.1..0.9), w, h];
            targets.push(Target { image, class: random.random_range(0..model.classes() as u32), xywh });
        }
    }
    Batch { images: Images { count, height, width, pixels }, targets }
}
