//! Convolutions that apply BatchNorm and an activation as they load, against the twins of the whole chains.

use std::ops::Range;

use super::check::ConvCase;
use super::input::Source;
use super::launch::{Output, convolve};
use super::output_gradient::OutputGradient;
use super::weight_gradient::{scratch_floats, weight_gradient};
use crate::error::Result;
use crate::gpu::compile::layout::COEFFICIENTS;
use crate::gpu::kernel::check::{
    Difference, Guarded, ODD, added, differentiate, gradient_of, image, noise, tensor, values,
};
use crate::gpu::kernel::view::{At, Grid};
use crate::gpu::ops::norm::kernels::{Applied, Value, activate};
use crate::gpu::runtime::Queue;
use crate::gpu::tiling::{Filter, Pass, Product, Tile};
use crate::net::activation::Activation;
use crate::net::graph::BN_EPSILON;

/// BatchNorm and an activation on random values, with the twin's results.
struct Normalised {
    z: Vec<f32>,
    y: Vec<f32>,
    dy: Vec<f32>,
    dz: Vec<f32>,
    /// As the backward pass leaves them.
    coefficients: Vec<f32>,
}

impl Normalised {
    fn new(seed: u64, grid: Grid, channels: usize, activation: Activation) -> Self {
        let [z, dy] = [0, 1].map(|it| noise(seed + it, grid.pixels() * channels));
        let [gamma, beta] = [2, 3].map(|it| tensor(&noise(seed + it, channels), [channels]));
        let input = image(&z, grid);
        let (normalised, [mean, variance]) = crate::tensor::ops::norm::twin(input.clone(), gamma.clone(), beta.clone());
        let (y, gradients) = differentiate(crate::tensor::kernels::activation::twin(activation, normalised), &dy);
        let [d_gamma, d_beta] = [&gamma, &beta].map(|it| gradient_of(it, &gradients));
        let ([gamma, beta, mean, variance], pixels) = ([gamma, beta, mean, variance].map(values), grid.pixels() as f32);
        let coefficient = |index: usize| {
            let at = index / (4 * COEFFICIENTS) * 4 + index % 4;
            let reciprocal = (variance[at] + BN_EPSILON).sqrt().recip();
            let scale = gamma[at] * reciprocal;
            let all =
                [scale, beta[at] - mean[at] * scale, mean[at], reciprocal, d_beta[at] / pixels, d_gamma[at] / pixels];
            all[index / 4 % COEFFICIENTS]
        };
        let coefficients = (0..COEFFICIENTS * channels).map(coefficient).collect();
        Self { dz: gradient_of(&input, &gradients), z, y, dy, coefficients }
    }
}

/// Some columns of a matrix, in a buffer of their own.
fn part<'a>(queue: &'a Queue, matrix: &[f32], width: usize, columns: &Range<usize>) -> Result<Guarded<'a>> {
    let values = Vec::from_iter(matrix.chunks(width).flat_map(|row| &row[columns.clone()]).copied());
    Guarded::new(queue, &values, columns.len())
}

/// So many columns in one piece, or in two.
fn pieces(columns: usize, count: usize) -> Vec<Range<usize>> {
    if count == 1 { std::iter::once(0..columns).collect() } else { vec![0..8, 8..columns] }
}

/// Compares the forward pass, the weight gradient and the gradient that it keeps. The input has a piece for each of
/// `deferred`, which says whether it is, and the output's gradient has as many.
pub fn convolution(
    queue: &Queue,
    filter: Filter,
    [forward, backward]: [Tile; 2],
    activation: Activation,
    deferred: &[bool],
) -> Result<Difference> {
    let Filter { inputs, outputs, stride, .. } = filter;
    let source = Grid { height: ODD.height * stride, width: ODD.width * stride, ..ODD };
    let (before, after) =
        (Normalised::new(10, source, inputs, activation), Normalised::new(20, ODD, outputs, activation));
    let case = ConvCase::of(filter, ODD, before.y.clone(), after.dz.clone());

    let table = queue.upload(&[&after.coefficients[..], &before.coefficients].concat())?;
    let applied =
        |z, channel| Applied { z, coefficients: At { buffer: &table, offset: COEFFICIENTS * channel }, activation };
    let (mut xs, mut dys) = (Vec::new(), Vec::new());
    let columns = pieces(inputs, deferred.len());
    for ((columns, gradients), &is_deferred) in columns.iter().zip(pieces(outputs, deferred.len())).zip(deferred) {
        xs.push(part(queue, if is_deferred { &before.z } else { &before.y }, inputs, columns)?);
        dys.push(part(queue, &after.dy, outputs, &gradients)?);
    }
    let value = |at: usize| match deferred[at] {
        true => Value::Deferred(applied(xs[at].view(), outputs + columns[at].start)),
        false => Value::Stored(xs[at].view()),
    };
    let input = Source { first: value(0), second: (deferred.len() > 1).then(|| value(1)) };
    let like_output = || Guarded::new(queue, &after.z, outputs);
    let (output, z, kept) = (like_output()?, like_output()?, like_output()?);
    let gradient = OutputGradient {
        source: Source { first: Value::Stored(dys[0].view()), second: dys.get(1).map(|it| Value::Stored(it.view())) },
        before: Some(applied(z.view(), 0)),
        kept: Some(kept.view()),
    };

    let product = |pass| Product { pass, filter, grid: ODD };
    let (weights, total) = (queue.upload_activations(&case.weights)?, queue.upload(&case.weights)?);
    let scratch = queue.allocate(4 * scratch_floats(product(Pass::WeightGradient), backward))?;
    queue.launch(|gpu| {
        let [weights, total] = [&weights, &total].map(|buffer| At { buffer, offset: 0 });
        convolve(gpu, product(Pass::Forward), forward, input, weights, output.view(), Output::Store);
        weight_gradient(gpu, product(Pass::WeightGradient), backward, input, gradient, &scratch, total);
    })?;
    let (expected, found) = (added(&case.weights, &case.weight_gradient), queue.read(&total, filter.weights())?);
    let products = output.compare(&case.output)?.worse(Difference::between(&expected, &found, queue.format));
    Ok(kept.compare(&after.dz)?.worse(if forward.packed || backward.packed { products.packed() } else { products }))
}

/// Compares a SiLU with a shortcut that is deferred, and has this activation.
pub fn shortcut(queue: &Queue, channels: usize, activation: Activation) -> Result<Difference> {
    let activations = [Activation::Silu, activation];
    let both = [0, 1].map(|at| Normalised::new(10 * at as u64, ODD, channels, activations[at]));
    let table = queue.upload(&[&both[0].coefficients[..], &both[1].coefficients].concat())?;
    let guarded = |at: usize| Guarded::new(queue, &both[at].z, channels);
    let (zs, y) = ([guarded(0)?, guarded(1)?], guarded(0)?);
    let [own, other] = [0, 1].map(|at| {
        let coefficients = At { buffer: &table, offset: at * COEFFICIENTS * channels };
        Applied { z: zs[at].view(), coefficients, activation: activations[at] }
    });
    queue.launch(|gpu| activate(gpu, ODD.pixels(), own, Some(Value::Deferred(other)), y.view()))?;
    y.compare(&added(&both[0].y, &both[1].y))
}
