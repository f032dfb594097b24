//! Which passes of BatchNorm and the activation are left to the convolutions beside them, as those load their operands.
//!
//! That saves writing a tensor and reading it back. But a value is loaded once for every tap and tile that needs it, and
//! computed each time, so it pays only where those are few. How few is measured on the device: see `Tiles::repeats`.

use super::conv::input::Source;
use super::norm::kernels::Value;
use super::routing;
use crate::gpu::compile::layout::{Body, Bundle};
use crate::gpu::compile::{Columns, Execution, Place, Plan};
use crate::gpu::tiling::{Filter, Pass, Shape, Tile};
use crate::net::chains::Chain;
use crate::net::graph::{Node, NodeId, Op};

/// Values as a step will find them.
#[derive(Clone, Copy)]
pub struct Operand {
    /// What is read.
    pub place: Place,
    deferred: Option<Columns>,
}

impl Operand {
    pub fn stored(place: Place) -> Self {
        Self { place, deferred: None }
    }

    /// Of a node that is no concatenation of deferred ones.
    pub fn of(plan: &Plan, node: NodeId) -> Self {
        let deferred = plan.deferred[node];
        Self { place: deferred.map_or(plan.value(node), |it| it.z), deferred }
    }

    pub fn on<'a>(self, run: &Execution<'a>) -> Value<'a> {
        self.deferred.map_or(Value::Stored(run.view(self.place)), |it| Value::Deferred(it.on(run)))
    }
}

/// One [`Operand`], or two side by side.
#[derive(Clone, Copy)]
pub struct Operands(pub Operand, pub Option<Operand>);

impl Operands {
    /// Of a convolution's input.
    pub fn of(plan: &Plan, node: NodeId) -> Self {
        let whole = plan.value(node);
        let members =
            if plan.graph.nodes[node].op == Op::Concat { routing::members(plan, node, whole) } else { vec![] };
        if members.iter().all(|&(member, _)| plan.deferred[member].is_none()) {
            return Self(Operand::of(plan, node), None);
        }
        let or_stored =
            |member: NodeId, place| plan.deferred[member].map_or(Operand::stored(place), |_| Operand::of(plan, member));
        let (first, place) = members[0];
        let rest = whole.part(place.columns, whole.columns - place.columns);
        Self(or_stored(first, place), members.get(1).map(|&(second, _)| or_stored(second, rest)))
    }

    pub fn has_deferred(self) -> bool {
        [self.0].into_iter().chain(self.1).any(|it| it.deferred.is_some())
    }

    pub fn places(self) -> impl Iterator<Item = Place> {
        [self.0].into_iter().chain(self.1).map(|it| it.place)
    }

    pub fn on<'a>(self, run: &Execution<'a>) -> Source<'a> {
        Source { first: self.0.on(run), second: self.1.map(|it| it.on(run)) }
    }
}

fn tile(plan: &Plan, bundle: &Bundle, filter: Filter, pass: Pass) -> Tile {
    plan.tiles.of(Shape { pass, filter, stride: bundle.stride })
}

/// Whether the chain's output is best never written.
pub fn pays(plan: &Plan, chain: &Chain) -> bool {
    let may = plan.training && plan.graph.fusions.activations && chain.residual.is_none();
    may && repeats(plan, chain, chain.output).is_some_and(|repeats| repeats <= plan.tiles.repeats() as f32)
}

/// How often those that read `node` would compute each of the chain's values in it. None if one of them cannot.
fn repeats(plan: &Plan, chain: &Chain, node: NodeId) -> Option<f32> {
    let is_own = node == chain.output;
    let of_bundle = |bundle: &Bundle| match bundle.body {
        Body::Dense(filter) if is_own || filter.pointwise() => {
            // A weight gradient's tiles load whole rows, even where they hang over the result's edge.
            let [forward, backward] =
                [Pass::Forward, Pass::WeightGradient].map(|pass| tile(plan, bundle, filter, pass));
            let again = filter.outputs.div_ceil(backward.n) * filter.depth().next_multiple_of(backward.m);
            let loads = filter.outputs.div_ceil(forward.n) * filter.depth() + usize::from(bundle.trained) * again;
            Some(loads as f32 / (filter.inputs * filter.stride.pow(2)) as f32)
        }
        Body::Dense(_) | Body::Depthwise { .. } | Body::None => None,
    };
    let bundles = &plan.layout.bundles;
    let chains = bundles.iter().flat_map(|bundle| &bundle.parts).map(|part| part.chain);
    let of_other = |(id, reader): (NodeId, &Node)| {
        let is_shortcut = chains.clone().any(|it| it.output == id && it.residual == Some(node));
        let is_alike = |&member: &NodeId| plan.deferred[member].is_none_or(|it| it.activation == chain.activation);
        // A concatenation's first input is one piece, and the rest is the other.
        let is_piece = reader.inputs.len() == 2 || !reader.inputs[1..].contains(&node);
        if matches!(reader.op, Op::Conv { .. }) {
            Some(0.0)
        } else if is_own && is_shortcut {
            Some(1.0)
        } else if is_own && reader.op == Op::Concat && is_piece && reader.inputs.iter().all(is_alike) {
            repeats(plan, chain, id)
        } else {
            None
        }
    };
    let readers = plan.graph.nodes.iter().enumerate().filter(|(_, reader)| reader.inputs.contains(&node));
    let all = bundles.iter().filter(|bundle| bundle.input == node).map(of_bundle).chain(readers.map(of_other));
    all.sum::<Option<f32>>().filter(|_| !plan.graph.outputs.contains(&node))
}

/// Whether the bundle's weight gradient is best left to derive the gradient of its convolution's output.
pub fn derives(plan: &Plan, bundle: &Bundle) -> bool {
    let Body::Dense(filter) = bundle.body else { return false };
    let is_alike = bundle.parts.iter().all(|part| part.chain.activation == bundle.parts[0].chain.activation);
    let repeats = filter.depth().div_ceil(tile(plan, bundle, filter, Pass::WeightGradient).m);
    // This costs a little more than an activation, and saves half as much unless no data gradient needs the result.
    let most = plan.tiles.repeats() * if plan.learns[bundle.input] { 2 } else { 4 } / 5;
    plan.graph.fusions.gradients && bundle.trained && bundle.parts.len() <= 2 && is_alike && repeats <= most
}
