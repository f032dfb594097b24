//! Dense convolution as an implicit matrix product: forward, the data gradient and the weight gradient.

mod blocks;
pub mod check;
#[cfg(test)]
pub mod deferred_check;
mod epilogue;
mod gemm;
mod gradient_sums;
pub mod input;
pub mod launch;
pub mod output_gradient;
mod packed;
mod product;
mod results;
mod walk;
pub mod weight_gradient;
pub mod weights;

use epilogue::Epilogue;
use launch::{Output, convolve, sum_rows};
use output_gradient::OutputGradient;
use weight_gradient::{scratch_floats, weight_gradient};

use super::deferral::{Operand, Operands};
use super::norm::Summed;
use super::routing;
use crate::gpu::compile::layout::{Bundle, Offset};
use crate::gpu::compile::{Columns, Extent, Partial, Phase, Place, Plan, Step};
use crate::gpu::kernel::view::At;
use crate::gpu::tiling::{Filter, Pass, Shape, Tiles};

/// With `sum`, it also leaves the totals that BatchNorm needs.
pub fn forward(plan: &mut Plan, bundle: &Bundle, filter: Filter, z: Place, sum: bool) -> Option<Partial> {
    let shape = Shape { pass: Pass::Forward, filter, stride: bundle.stride };
    let (from, offset) = (Operands::of(plan, bundle.input), bundle.weights);
    let partial = sum.then(|| {
        plan.partial(2 * filter.outputs, move |extent| sum_rows(shape.on(extent.images), extent.tiles.of(shape)))
    });
    let sums = partial.as_ref().map(|partial| partial.place);
    let step = Step::new(Phase::Forward, from.places().chain([z]).chain(sums), move |gpu, run| {
        let (product, tile) = run.extent.tiles.product(shape, run.extent.images);
        let output = sums.map_or(Output::Store, |sums| Output::StoreAndSum(run.buffer(sums)));
        convolve(gpu, product, tile, from.on(run), At { buffer: &run.buffers.forward, offset }, run.view(z), output);
    });
    plan.push(Step { product: Some(shape), ..step });
    partial
}

/// A whole chain of a convolution, a bias, an activation and an addition, in one launch. It keeps nothing for a
/// backward pass.
pub fn whole_chain(plan: &mut Plan, bundle: &Bundle, filter: Filter) {
    let (shape, chain) = (Shape { pass: Pass::Forward, filter, stride: bundle.stride }, bundle.parts[0].chain);
    let (from, to, offset) = (plan.value(bundle.input), plan.value(chain.output), bundle.weights);
    let (bias, residual) = (Offset::Parameters(bundle.vectors.beta), chain.residual.map(|node| plan.value(node)));
    let step = Step::new(Phase::Forward, [from, to].into_iter().chain(residual), move |gpu, run| {
        let (product, tile) = run.extent.tiles.product(shape, run.extent.images);
        let (weights, residual) = (At { buffer: &run.buffers.forward, offset }, residual.map(|place| run.view(place)));
        let epilogue = Epilogue { bias: run.at(bias), activation: chain.activation, residual };
        convolve(gpu, product, tile, run.view(from).into(), weights, run.view(to), Output::Finish(epilogue));
    });
    plan.push(Step { product: Some(shape), ..step });
}

/// Here and below, `gradient` is that of the convolution's output.
pub fn data_gradient(plan: &mut Plan, bundle: &Bundle, filter: Filter, gradient: Place, planned: &mut DataGradients) {
    if plan.learns[bundle.input] {
        let (shape, weights) = (Shape { pass: Pass::DataGradient, filter, stride: bundle.stride }, bundle.weights);
        let (to, add) = routing::gradient(plan, bundle.input);
        let step = DataGradient { index: plan.steps.len(), shape, weights, gradient, to, add, sums: None };
        plan.push(step.step());
        planned.0.push(step);
    }
}

pub fn plain_weight_gradient(plan: &mut Plan, bundle: &Bundle, filter: Filter, gradient: Place) {
    plan_weight_gradient(plan, bundle, filter, &[gradient], None, None);
}

/// Takes the gradients of the parts' outputs. Returns where that of `z` is kept, if a data gradient needs it.
pub fn deriving_weight_gradient(
    plan: &mut Plan,
    bundle: &Bundle,
    filter: Filter,
    z: Place,
    of_parts: &[Place],
) -> Place {
    // It cannot overwrite `z`, which other workgroups may not have read yet.
    let kept = plan.cells(bundle.stride, bundle.width, plan.tiles.format.bytes());
    let is_needed = plan.learns[bundle.input];
    plan_weight_gradient(plan, bundle, filter, of_parts, Some(Columns::all(bundle, z)), is_needed.then_some(kept));
    kept
}

fn plan_weight_gradient(
    plan: &mut Plan,
    bundle: &Bundle,
    filter: Filter,
    gradients: &[Place],
    before: Option<Columns>,
    kept: Option<Place>,
) {
    let (shape, offset) = (Shape { pass: Pass::WeightGradient, filter, stride: bundle.stride }, bundle.weights);
    let input = Operands::of(plan, bundle.input);
    let source = Operands(Operand::stored(gradients[0]), gradients.get(1).copied().map(Operand::stored));
    let tile = if before.is_some() || input.has_deferred() { Tiles::lighter } else { Tiles::of };
    let parts = plan.scratch(move |extent| scratch_floats(shape.on(extent.images), tile(extent.tiles, shape)));
    let places = input.places().chain(source.places()).chain(before.map(|it| it.z)).chain(kept).chain([parts]);
    let step = Step::new(Phase::WeightGradient, places, move |gpu, run| {
        let (product, tile) = (shape.on(run.extent.images), tile(run.extent.tiles, shape));
        let (before, kept) = (before.map(|it| it.on(run)), kept.map(|place| run.view(place)));
        let gradient = OutputGradient { source: source.on(run), before, kept };
        let total = At { buffer: &run.learning().gradients, offset };
        weight_gradient(gpu, product, tile, input.on(run), gradient, run.buffer(parts), total);
    });
    plan.push(Step { product: Some(shape), ..step });
}

/// The data gradients that have been planned, which may yet be given sums to take.
#[derive(Default)]
pub struct DataGradients(Vec<DataGradient>);

#[derive(Clone)]
struct DataGradient {
    /// Among the plan's steps.
    index: usize,
    shape: Shape,
    weights: usize,
    gradient: Place,
    to: Place,
    add: bool,
    /// Where they go, and for each BatchNorm its first column in `to`.
    sums: Option<(Partial, Vec<(usize, Columns)>)>,
}

impl DataGradients {
    /// If a data gradient is the last step to touch `gradient`, has it take the sums of that for `columns` too.
    pub fn adopt(&mut self, plan: &mut Plan, gradient: Place, columns: Columns) -> Option<Summed> {
        let last = plan.steps.iter().rposition(|step| step.places.iter().any(|place| place.meets(gradient)))?;
        let own = self.0.iter_mut().find(|it| it.index == last && it.to.contains(gradient))?;
        let has_room = |(_, all): &(_, Vec<(_, Columns)>)| all.len() < 2 && all[0].1.activation == columns.activation;
        if !plan.graph.fusions.sums || !own.sums.as_ref().is_none_or(has_room) {
            return None;
        }
        let (shape, first) = (own.shape, gradient.offset - own.to.offset);
        let rows = move |extent: Extent| sum_rows(shape.on(extent.images), extent.tiles.of(shape));
        let (partial, all) = own.sums.get_or_insert_with(|| (plan.partial(2 * own.to.columns, rows), Vec::new()));
        all.push((first, columns));
        let summed = Summed { partial: partial.clone(), first, channels: gradient.columns, is_joined: all.len() > 1 };
        plan.steps[last] = own.step();
        Some(summed)
    }
}

impl DataGradient {
    fn step(&self) -> Step {
        let Self { shape, weights: offset, gradient, to, add, sums, .. } = self.clone();
        let mut places = Vec::from_iter([gradient, to].into_iter().chain(add.then_some(to)));
        if let Some((partial, norms)) = &sums {
            places.extend(norms.iter().map(|(_, columns)| columns.z).chain([partial.place]));
        }
        let step = Step::new(Phase::DataGradient, places, move |gpu, run| {
            let (product, tile) = run.extent.tiles.product(shape, run.extent.images);
            let output = match &sums {
                Some((partial, norms)) => {
                    let norms = [norms[0], norms[norms.len() - 1]].map(|(first, columns)| (first, columns.on(run)));
                    Output::Gradient { add, norms, totals: run.buffer(partial.place) }
                }
                None if add => Output::Add,
                None => Output::Store,
            };
            let weights = At { buffer: &run.buffers.mirrored, offset };
            convolve(gpu, product, tile, run.view(gradient).into(), weights, run.view(to), output);
        });
        Step { product: Some(shape), ..step }
    }
}
