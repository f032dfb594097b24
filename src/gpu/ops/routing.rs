//! Addition, concatenation and slices, which mostly only decide where values and gradients lie.

use super::resample::{clear, copy};
use crate::gpu::compile::{Place, Plan};
use crate::net::graph::{NodeId, Op};

/// A concatenation's inputs, each with its columns of `whole`.
pub fn members(plan: &Plan, concat: NodeId, whole: Place) -> Vec<(NodeId, Place)> {
    let mut end = 0;
    let member = |&member: &NodeId| {
        let width = plan.layout.channels[member].width;
        end += width;
        (member, whole.part(end - width, width))
    };
    plan.graph.nodes[concat].inputs.iter().map(member).collect()
}

/// If the node's value is only some columns of another's: that node, and the first of them.
fn source(plan: &Plan, id: NodeId) -> Option<(NodeId, usize)> {
    let node = &plan.graph.nodes[id];
    let start = if let Op::Slice { start } = node.op { Some(start) } else { (node.op == Op::Detach).then_some(0) }?;
    Some((node.inputs[0], plan.layout.channels[node.inputs[0]].columns[start]))
}

/// A concatenation's inputs are written straight into it. One that two of them read is copied into the other.
pub fn place_values(plan: &mut Plan) {
    let count = plan.graph.nodes.len();
    for id in (0..count).rev() {
        if source(plan, id).is_none() && plan.values[id].is_none() {
            plan.values[id] = Some(plan.like(id));
        }
        if plan.graph.nodes[id].op == Op::Concat && plan.graph.fusions.in_place {
            for (member, part) in members(plan, id, plan.value(id)) {
                plan.values[member].get_or_insert(part);
            }
        }
    }
    for id in 0..count {
        if let Some((whole, first)) = source(plan, id) {
            plan.values[id] = Some(plan.value(whole).part(first, plan.layout.channels[id].width));
        }
    }
}

pub fn concat(plan: &mut Plan, id: NodeId) {
    for (member, part) in members(plan, id, plan.value(id)) {
        if plan.value(member) != part && plan.deferred[member].is_none() {
            copy(plan, plan.value(member), part, false);
        }
    }
}

pub fn concat_backward(plan: &mut Plan, id: NodeId, gradient: Place) {
    members(plan, id, gradient).into_iter().for_each(|(member, part)| hand_on(plan, part, member));
}

pub fn add(plan: &mut Plan, id: NodeId) {
    for (index, &input) in plan.graph.nodes[id].inputs.iter().enumerate() {
        copy(plan, plan.value(input), plan.value(id), index > 0);
    }
}

/// Only one input may take the gradient where it lies, and only after the other has its copy.
pub fn add_backward(plan: &mut Plan, id: NodeId, gradient: Place) {
    let inputs = &plan.graph.nodes[id].inputs;
    copy_back(plan, gradient, inputs[0]);
    hand_on(plan, gradient, inputs[1]);
}

/// Where to put a share of the node's gradient, and whether it must be added to what is there.
pub fn gradient(plan: &mut Plan, node: NodeId) -> (Place, bool) {
    if let Some((whole, first)) = source(plan, node) {
        return (whole_gradient(plan, whole).part(first, plan.layout.channels[node].width), true);
    }
    let earlier = plan.gradients[node];
    let place = earlier.unwrap_or_else(|| plan.like(node));
    plan.gradients[node] = Some(place);
    (place, earlier.is_some())
}

/// The node's gradient so far, which is zeros if it has had no share.
pub fn whole_gradient(plan: &mut Plan, node: NodeId) -> Place {
    let (place, is_written) = gradient(plan, node);
    if !is_written {
        clear(plan, place);
    }
    place
}

fn copy_back(plan: &mut Plan, from: Place, node: NodeId) {
    if plan.learns[node] {
        let (to, add) = gradient(plan, node);
        copy(plan, from, to, add);
    }
}

/// Gives `node` a gradient that nothing else will read. The first is not copied: later shares are added where it lies.
pub fn hand_on(plan: &mut Plan, from: Place, node: NodeId) {
    let is_first = plan.gradients[node].is_none() && source(plan, node).is_none();
    if is_first && plan.learns[node] && plan.graph.fusions.in_place {
        plan.gradients[node] = Some(from);
    } else {
        copy_back(plan, from, node);
    }
}
