//! BatchNorm with SiLU, upsampling and pooling against Burn's.

use burn::tensor::Tensor;
use burn::tensor::module::max_pool2d;
use burn::tensor::ops::MaxPoolOptions;

use super::conv::with_squares;
use super::{
    Difference, Guarded, added, compare_floats, differentiate, gradient_of, image, nchw, noise, tensor, values,
};
use crate::error::Result;
use crate::gpu::runtime::Queue;
use crate::kernels::cpu::twin;
use crate::kernels::norm::{self, Affine, COEFFICIENTS, Destinations, Totals};
use crate::kernels::spatial::{Source, resample};
use crate::kernels::view::{At, Grid};
use crate::net::graph::BN_MOMENTUM;

/// The activation with a residual and the running statistics, then the three gradients.
pub fn normalisation(queue: &Queue, grid: Grid, channels: usize) -> Result<[Difference; 2]> {
    let pixels = grid.pixels();
    let [input, residual, gradient] = [1, 2, 3].map(|seed| noise(seed, pixels * channels));
    let input: Vec<f32> =
        input.iter().enumerate().map(|(index, value)| value + (index % channels % 3) as f32).collect();
    let start = noise(4, 4 * channels);
    let x = image(&input, grid);
    let [gamma, beta] = [0, 1].map(|part| tensor(&start[part * channels..][..channels], [channels]));
    let (output, mean, variance) = twin::norm_silu(nchw(&x), gamma.clone(), beta.clone());
    let (output, gradients) = differentiate(output, &gradient);
    let batch = values(Tensor::cat(vec![mean, variance * (pixels as f32 / (pixels - 1) as f32)], 0));
    let mut moved = start.clone();
    moved[2 * channels..].iter_mut().zip(batch).for_each(|(old, new)| *old += BN_MOMENTUM * (new - *old));

    let guarded = |values| Guarded::new(queue, values, channels);
    let (z, shortcut, y, dy) = (guarded(&input)?, guarded(&residual)?, guarded(&input)?, guarded(&gradient)?);
    let (parameters, sums) = (queue.upload(&start)?, queue.upload(&with_squares(&input))?);
    let table = queue.allocate(4 * COEFFICIENTS * channels)?;
    let coefficients = At { buffer: &table, offset: 0 };
    let affine = Affine { gamma: 0, beta: channels, mean: 2 * channels, variance: 3 * channels };
    let totals = Totals { buffer: &sums, rows: pixels, channels, pixels };
    queue.launch(|gpu| {
        norm::statistics(gpu, totals, &parameters, affine, coefficients);
        norm::activate(gpu, pixels, z.view(), coefficients, Some(shortcut.view()), y.view());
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
        norm::gradient_sums(gpu, pixels, dy.view(), Some((z.view(), coefficients)), &sums);
        norm::gradient_means(gpu, Totals { rows: norm::gradient_sum_rows(pixels, channels), ..totals }, to);
        norm::input_gradient(gpu, pixels, dy.view(), z.view(), coefficients);
    })?;
    let expected = added(&start, &[gradient_of(&gamma, &gradients), gradient_of(&beta, &gradients)].concat());
    Ok([forward, z.compare(&gradient_of(&x, &gradients))?.worse(compare_floats(queue, &parameters, &expected)?)])
}

/// A copy, upsampling and a max pool of this `window`, each with its gradient.
pub fn resampling(queue: &Queue, grid: Grid, channels: usize, window: usize) -> Result<Difference> {
    let Grid { batch, height, width } = grid;
    let fine = Grid { batch, height: 2 * height, width: 2 * width };
    let input = noise(1, grid.pixels() * channels);
    let choices = queue.allocate(4 * input.len())?;
    let check = |[forward, backward]: [Source; 2], to: Grid, twin: &dyn Fn(Tensor<4>) -> Tensor<4>| {
        let (leaf, gradient) = (image(&input, grid), noise(2, to.pixels() * channels));
        let (output, gradients) = differentiate(twin(nchw(&leaf)), &gradient);
        let guarded = |values| Guarded::new(queue, values, channels);
        let (x, y, dy) = (guarded(&input)?, guarded(&gradient)?, guarded(&gradient)?);
        queue.launch(|gpu| {
            resample(gpu, forward, to, x.view(), y.view(), Some(&choices), false);
            resample(gpu, backward, grid, dy.view(), x.view(), Some(&choices), true);
        })?;
        Ok(y.compare(&output)?.worse(x.compare(&added(&input, &gradient_of(&leaf, &gradients)))?))
    };
    let upsample = |x: Tensor<4>| {
        let cells = x.reshape([batch, channels, height, 1, width, 1]).repeat_dim(3, 2).repeat_dim(5, 2);
        cells.reshape([batch, channels, fine.height, fine.width])
    };
    let pool = |x| max_pool2d(x, MaxPoolOptions::new([window; 2]).with_stride([1; 2]).with_padding([window / 2; 2]));
    let copied: Result<Difference> = check([Source::Same; 2], grid, &|x| x);
    let upsampled = check([Source::Coarser, Source::Finer], fine, &upsample)?;
    Ok(copied?.worse(upsampled).worse(check([Source::Largest(window), Source::Choosers(window)], grid, &pool)?))
}
