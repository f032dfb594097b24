//! Dense convolution as an implicit matrix product: forward, the data gradient and the weight gradient.

pub mod check;
mod epilogue;
mod gemm;
pub mod product;
pub mod weight_gradient;
pub mod weights;

use epilogue::Epilogue;
use product::{Output, convolve, sum_rows};
use weight_gradient::{scratch_floats, weight_gradient};

use super::routing;
use crate::gpu::compile::layout::{Bundle, Offset};
use crate::gpu::compile::{Partial, Phase, Place, Plan, Step};
use crate::gpu::kernel::view::At;
use crate::gpu::tiling::{Filter, Pass, Shape};

/// With `sum`, it also leaves the totals that BatchNorm needs.
pub fn forward(plan: &mut Plan, bundle: &Bundle, filter: Filter, z: Place, sum: bool) -> Option<Partial> {
    let shape = Shape { pass: Pass::Forward, filter, stride: bundle.stride };
    let (from, offset) = (plan.value(bundle.input), bundle.weights);
    let partial = sum.then(|| {
        plan.partial(2 * filter.outputs, move |extent| sum_rows(shape.on(extent.images), extent.tiles.of(shape)))
    });
    let sums = partial.as_ref().map(|partial| partial.place);
    let step = Step::new(Phase::Forward, [from, z].into_iter().chain(sums), move |gpu, run| {
        let (product, tile) = run.extent.tiles.product(shape, run.extent.images);
        let output = sums.map_or(Output::Store, |sums| Output::StoreAndSum(run.buffer(sums)));
        convolve(gpu, product, tile, run.view(from), At { buffer: &run.buffers.forward, offset }, run.view(z), output);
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
        convolve(gpu, product, tile, run.view(from), weights, run.view(to), Output::Finish(epilogue));
    });
    plan.push(Step { product: Some(shape), ..step });
}

/// `gradient` is that of the convolution's output.
pub fn backward(plan: &mut Plan, bundle: &Bundle, filter: Filter, gradient: Place) {
    let (input, offset) = (plan.value(bundle.input), bundle.weights);
    if bundle.trained {
        let shape = Shape { pass: Pass::WeightGradient, filter, stride: bundle.stride };
        let parts = plan.scratch(move |extent| scratch_floats(shape.on(extent.images), extent.tiles.of(shape)));
        let step = Step::new(Phase::WeightGradient, [input, gradient, parts], move |gpu, run| {
            let (product, tile) = run.extent.tiles.product(shape, run.extent.images);
            let total = At { buffer: &run.learning().gradients, offset };
            weight_gradient(gpu, product, tile, run.view(input), run.view(gradient), run.buffer(parts), total);
        });
        plan.push(Step { product: Some(shape), ..step });
    }
    if plan.learns[bundle.input] {
        let shape = Shape { pass: Pass::DataGradient, filter, stride: bundle.stride };
        let (to, add) = routing::gradient(plan, bundle.input);
        let step =
            Step::new(Phase::DataGradient, [gradient, to].into_iter().chain(add.then_some(to)), move |gpu, run| {
                let (product, tile) = run.extent.tiles.product(shape, run.extent.images);
                let (weights, output) =
                    (At { buffer: &run.buffers.mirrored, offset }, if add { Output::Add } else { Output::Store });
                convolve(gpu, product, tile, run.view(gradient), weights, run.view(to), output);
            });
        plan.push(Step { product: Some(shape), ..step });
    }
}
