//! Each operation on the GPU: its steps forward and backward, its kernels, and their check against the twin in `tensor`.
#![warn(clippy::wildcard_enum_match_arm)]

pub mod attention;
pub mod conv;
mod deferral;
pub mod depthwise;
pub mod input;
pub mod norm;
pub mod resample;
pub mod routing;
#[cfg(test)]
mod tests;

use conv::DataGradients;

use super::compile::layout::{Body, Bundle, Offset, Task};
use super::compile::{Output, Place, Plan};
use crate::net::activation::Activation;
use crate::net::chains::Affine;
use crate::net::graph::{NodeId, Op};

const IN_A_CHAIN: &str = "these are always part of a chain";

/// Plans the forward pass.
pub fn forward(plan: &mut Plan) -> Vec<Output> {
    let (graph, layout) = (plan.graph, plan.layout);
    routing::place_values(plan);
    for (id, (node, &task)) in graph.nodes.iter().zip(&layout.tasks).enumerate() {
        plan.learns[id] |= node.op != Op::Detach && node.inputs.iter().any(|&input| plan.learns[input]);
        match task {
            Task::Bundle(index) => bundle_forward(plan, id, &layout.bundles[index]),
            Task::Done => {}
            Task::Alone => match node.op {
                Op::Input { stacked } => input::forward(plan, stacked),
                Op::Add => routing::add(plan, id),
                Op::Concat => routing::concat(plan, id),
                Op::Slice { .. } | Op::Detach => {}
                Op::Upsample => resample::upsample(plan, id),
                Op::MaxPool(pool) => resample::pool(plan, id, pool),
                Op::Attention(sizes) => attention::forward(plan, id, sizes),
                Op::Conv { .. } | Op::Depthwise { .. } | Op::Norm(_) | Op::Bias(_) | Op::Scale(_) | Op::Act(_) => {
                    unreachable!("{IN_A_CHAIN}")
                }
            },
        }
    }
    let output = |&node: &NodeId| {
        let bundle = layout.bundles.iter().find(|it| it.parts[0].chain.output == node && leaves_bias(plan, it));
        let bias = match bundle {
            Some(bundle) => Offset::Parameters(bundle.vectors.beta),
            None => plan.constant(vec![0.0; layout.channels[node].width]),
        };
        Output { node, logits: plan.value(node), bias }
    };
    graph.outputs.iter().map(output).collect()
}

/// Plans the backward pass, from the gradients that the loss has given the outputs.
pub fn backward(plan: &mut Plan) {
    let (graph, layout, mut planned) = (plan.graph, plan.layout, DataGradients::default());
    for (id, (node, &task)) in graph.nodes.iter().zip(&layout.tasks).enumerate().rev() {
        match (task, plan.gradients[id].filter(|_| plan.learns[id])) {
            (Task::Bundle(index), _) => bundle_backward(plan, id, &layout.bundles[index], &mut planned),
            (Task::Done, _) | (Task::Alone, None) => {}
            (Task::Alone, Some(gradient)) => match node.op {
                Op::Input { .. } | Op::Slice { .. } | Op::Detach => {}
                Op::Add => routing::add_backward(plan, id, gradient),
                Op::Concat => routing::concat_backward(plan, id, gradient),
                Op::Upsample => resample::upsample_backward(plan, id, gradient),
                Op::MaxPool(pool) => resample::pool_backward(plan, id, pool, gradient),
                Op::Attention(sizes) => attention::backward(plan, id, sizes, gradient),
                Op::Conv { .. } | Op::Depthwise { .. } | Op::Norm(_) | Op::Bias(_) | Op::Scale(_) | Op::Act(_) => {
                    unreachable!("{IN_A_CHAIN}")
                }
            },
        }
    }
}

/// Whether the bundle gives an output of the graph, and all that is left after its convolution is to add a bias.
fn leaves_bias(plan: &Plan, bundle: &Bundle) -> bool {
    let chain = bundle.parts[0].chain;
    let only_bias = matches!(chain.affine, Some(Affine::Bias(_))) && chain.activation == Activation::Identity;
    only_bias && chain.filters.is_some() && chain.residual.is_none() && plan.graph.outputs.contains(&chain.output)
}

/// Whether the bundle's convolution writes its result where that belongs.
fn is_direct(plan: &Plan, bundle: &Bundle) -> bool {
    bundle.parts[0].chain.is_bare() || leaves_bias(plan, bundle)
}

/// `first` is the node whose turn it is.
fn bundle_forward(plan: &mut Plan, first: NodeId, bundle: &Bundle) {
    let is_direct = is_direct(plan, bundle);
    if let (Body::Dense(filter), Some(Affine::Bias(_))) = (bundle.body, bundle.parts[0].chain.affine)
        && !plan.training
        && !is_direct
    {
        return conv::whole_chain(plan, bundle, filter);
    }
    let z = match is_direct {
        true => plan.value(bundle.parts[0].chain.output),
        false => plan.cells(bundle.stride, bundle.width, plan.tiles.format.bytes()),
    };
    plan.kept[first] = Some(z);
    let mut sums = None;
    match bundle.body {
        Body::Dense(filter) => sums = conv::forward(plan, bundle, filter, z, norm::uses_batch(plan, bundle)),
        Body::Depthwise { kernel } => depthwise::forward(plan, bundle, kernel, z),
        // The backward pass overwrites `z`, so it cannot be the input itself.
        Body::None => resample::copy(plan, plan.value(bundle.input), z, false),
    }
    if !is_direct {
        norm::forward(plan, bundle, z, sums);
    }
    for part in &bundle.parts {
        plan.learns[part.chain.output] |=
            bundle.trained && (part.chain.filters.is_some() || part.chain.affine.is_some());
    }
}

fn bundle_backward(plan: &mut Plan, first: NodeId, bundle: &Bundle, planned: &mut DataGradients) {
    let (Some(z), part) = (plan.kept[first], &bundle.parts[0]) else { return };
    if bundle.parts.iter().all(|part| plan.gradients[part.chain.output].is_none()) {
        return;
    }
    if !bundle.trained && !plan.learns[bundle.input] {
        let gradient = routing::whole_gradient(plan, part.chain.output);
        return part.chain.residual.into_iter().for_each(|residual| routing::hand_on(plan, gradient, residual));
    }
    let is_direct = is_direct(plan, bundle);
    let derives = !is_direct && deferral::derives(plan, bundle);
    let adopt: norm::Adopt = &mut |plan, gradient, columns| planned.adopt(plan, gradient, columns);
    let gradient: Place = if is_direct {
        let gradient = routing::whole_gradient(plan, part.chain.output);
        norm::parameter_gradients(plan, bundle, part, gradient, None, adopt);
        gradient
    } else {
        let gradients = norm::sum_gradients(plan, bundle, z, adopt);
        let gradient = match bundle.body {
            Body::Dense(filter) if derives => conv::deriving_weight_gradient(plan, bundle, filter, z, &gradients),
            Body::Dense(_) | Body::Depthwise { .. } | Body::None => {
                norm::backward(plan, bundle, z, &gradients);
                z
            }
        };
        // Only a bundle of one part has a residual.
        part.chain.residual.into_iter().for_each(|residual| routing::hand_on(plan, gradients[0], residual));
        gradient
    };
    match bundle.body {
        Body::Dense(filter) => {
            // This comes first, or its result would take the input's buffer and so have to wait for the weight gradient.
            conv::data_gradient(plan, bundle, filter, gradient, planned);
            if bundle.trained && !derives {
                conv::plain_weight_gradient(plan, bundle, filter, gradient);
            }
        }
        Body::Depthwise { kernel } => depthwise::backward(plan, bundle, kernel, gradient),
        Body::None => routing::hand_on(plan, gradient, bundle.input),
    }
    if bundle.trained {
        plan.completions.push((plan.steps.len(), bundle.weights));
    }
}
