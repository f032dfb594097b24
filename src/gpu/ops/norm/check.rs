//! BatchNorm and its activation against their twins.

use burn::tensor::Tensor;

use super::kernels::{self as norm, Applied, Destinations, Totals, Value};
use crate::error::Result;
use crate::gpu::compile::layout::{COEFFICIENTS, Vectors};
use crate::gpu::kernel::check::{
    Difference, Guarded, added, compare_floats, differentiate, gradient_of, image, noise, tensor, values,
};
use crate::gpu::kernel::view::{At, Grid};
use crate::gpu::runtime::Queue;
use crate::net::activation::Activation;
use crate::net::graph::BN_MOMENTUM;
use crate::tensor::kernels::activation;
use crate::tensor::ops::norm::twin;

/// The activation with a residual and the running statistics, then the three gradients.
pub fn normalisation(queue: &Queue, grid: Grid, channels: usize, activation: Activation) -> Result<[Difference; 2]> {
    let pixels = grid.pixels();
    let [input, residual, gradient] = [1, 2, 3].map(|seed| noise(seed, pixels * channels));
    let input: Vec<f32> =
        input.iter().enumerate().map(|(index, value)| value + (index % channels % 3) as f32).collect();
    let start = noise(4, 4 * channels);
    let x = image(&input, grid);
    let [gamma, beta] = [0, 1].map(|part| tensor(&start[part * channels..][..channels], [channels]));
    let (output, [mean, variance]) = twin(x.clone(), gamma.clone(), beta.clone());
    let (output, gradients) = differentiate(activation::twin(activation, output), &gradient);
    let batch = values(Tensor::cat(vec![mean, variance * (pixels as f32 / (pixels - 1) as f32)], 0));
    let mut moved = start.clone();
    moved[2 * channels..].iter_mut().zip(batch).for_each(|(old, new)| *old += BN_MOMENTUM * (new - *old));

    let guarded = |values| Guarded::new(queue, values, channels);
    let (z, shortcut, y, dy) = (guarded(&input)?, guarded(&residual)?, guarded(&input)?, guarded(&gradient)?);
    let (parameters, sums) = (queue.upload(&start)?, queue.allocate(8 * input.len())?);
    let table = queue.allocate(4 * COEFFICIENTS * channels)?;
    let coefficients = At { buffer: &table, offset: 0 };
    let affine = Vectors { gamma: 0, beta: channels, mean: 2 * channels, variance: 3 * channels };
    let totals = Totals {
        buffer: &sums,
        rows: norm::gradient_sum_rows(pixels, channels),
        width: channels,
        first: 0,
        channels,
        pixels,
    };
    let applied = Applied { z: z.view(), coefficients, activation };
    queue.launch(|gpu| {
        norm::gradient_sums(gpu, pixels, z.view(), None, &sums);
        norm::statistics(gpu, totals, &parameters, affine, coefficients);
        norm::activate(gpu, pixels, applied, Some(Value::Stored(shortcut.view())), y.view());
    })?;
    let forward = y.compare(&added(&output, &residual))?.worse(compare_floats(queue, &parameters, &moved)?);

    let to = Destinations {
        gradients: &parameters,
        gamma: Some(0),
        beta: Some(channels),
        share: 1.0,
        coefficients: Some(coefficients),
    };
    queue.launch(|gpu| {
        norm::gradient_sums(gpu, pixels, dy.view(), Some(applied), &sums);
        norm::gradient_means(gpu, totals, to);
        norm::input_gradient(gpu, pixels, dy.view(), applied);
    })?;
    let expected = added(&start, &[gradient_of(&gamma, &gradients), gradient_of(&beta, &gradients)].concat());
    Ok([forward, z.compare(&gradient_of(&x, &gradients))?.worse(compare_floats(queue, &parameters, &expected)?)])
}
