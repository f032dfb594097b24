//! Training-mode BatchNorm followed by an activation, forward and backward, over `[pixel, channel]`.

use std::sync::{Arc, OnceLock};

use rayon::prelude::*;

use super::activation::{sigmoid, with_activation};
use super::{over_pixels, vectorised};
use crate::error::{Error, Result};
use crate::net::activation::Activation;
use crate::net::engine::Collective;
use crate::net::graph::BN_EPSILON;

/// A thread takes this many runs of [`over_pixels`] at a time.
const RUNS_PER_TASK: usize = 128;

/// The ranks that share their statistics, if any. A backward pass cannot return an error, so the first one is kept.
#[derive(Clone, Default)]
pub struct Exchange {
    ranks: Option<Arc<dyn Collective>>,
    failure: Arc<OnceLock<Error>>,
}

impl Exchange {
    pub fn new(ranks: Option<Arc<dyn Collective>>) -> Self {
        Self { ranks, failure: Arc::default() }
    }

    /// Replaces `values` with their sum over the ranks.
    pub fn sum(&self, values: &mut [f32]) {
        if let (Some(ranks), None) = (&self.ranks, self.failure.get())
            && let Err(error) = ranks.sum(values)
        {
            self.failure.get_or_init(|| error);
        }
    }

    /// Fails if any sum did.
    pub fn check(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }
}

impl std::fmt::Debug for Exchange {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.debug_struct("Exchange").finish_non_exhaustive()
    }
}

/// A batch's statistics per channel.
#[derive(Clone, Debug, Default)]
pub struct Moments {
    pub mean: Vec<f32>,
    /// Biased.
    pub variance: Vec<f32>,
    /// The pixels that they were taken over.
    pub count: f32,
}

impl Moments {
    pub fn of(x: &[f32], channels: usize, exchange: &Exchange) -> Self {
        let run_len = over_pixels(&vec![(); channels]).len();
        let tasks = x.par_chunks(run_len * RUNS_PER_TASK).map(|x| {
            let (mut sums, mut squares) = (vec![0.0; run_len], vec![0.0; run_len]);
            vectorised!({
                for run in x.chunks(run_len) {
                    for ((sum, square), &x) in sums.iter_mut().zip(&mut squares).zip(run) {
                        *sum += x as f64;
                        *square += x as f64 * x as f64;
                    }
                }
            });
            [sums, squares]
        });
        let [sums, squares] = per_channel(tasks.collect(), channels);
        let own_count = (x.len() / channels) as f64;

        // Ranks exchange f32, in which a sum of squares would lose the variance. So they agree on the mean first.
        let mut mean: Vec<f32> = sums.iter().chain([&own_count]).map(|&sum| sum as f32).collect();
        exchange.sum(&mut mean);
        let count = mean.remove(channels);
        mean.iter_mut().for_each(|sum| *sum /= count);
        let spread = |c: usize| squares[c] - f64::from(mean[c]) * (2.0 * sums[c] - own_count * f64::from(mean[c]));
        let mut variance: Vec<f32> = (0..channels).map(|channel| spread(channel).abs() as f32 / count).collect();
        exchange.sum(&mut variance);
        Self { mean, variance, count }
    }

    fn inverse_deviation(&self, channel: usize) -> f32 {
        (self.variance[channel] + BN_EPSILON).sqrt().recip()
    }
}

/// Adds up the tasks' pairs of sums, in order.
fn per_channel<T: Copy + Into<f64>>(tasks: Vec<[Vec<T>; 2]>, channels: usize) -> [Vec<f64>; 2] {
    [0, 1].map(|which| {
        let mut totals = vec![0.0; channels];
        for pixel in tasks.iter().flat_map(|task| task[which].chunks_exact(channels)) {
            totals.iter_mut().zip(pixel).for_each(|(total, &sum)| *total += sum.into());
        }
        totals
    })
}

/// One layer on one batch: the activation's input is `(x - mean) * scale + shift`.
#[derive(Clone, Debug)]
pub struct Norm {
    moments: Moments,
    mean: Vec<f32>,
    scale: Vec<f32>,
    shift: Vec<f32>,
    activation: Activation,
}

impl Norm {
    pub fn new(moments: &Moments, gamma: &[f32], beta: &[f32], activation: Activation) -> Self {
        let scale: Vec<f32> = (0..gamma.len()).map(|c| gamma[c] * moments.inverse_deviation(c)).collect();
        let [mean, scale, shift] = [&moments.mean, &scale, beta].map(over_pixels);
        Self { moments: moments.clone(), mean, scale, shift, activation }
    }

    pub fn forward(&self, x: &[f32]) -> Vec<f32> {
        with_activation!(self.activation, |activate, _| self.activated(x, activate))
    }

    fn activated(&self, x: &[f32], activate: impl Fn(f32) -> f32 + Sync) -> Vec<f32> {
        let (run_len, task_len) = (self.mean.len(), self.mean.len() * RUNS_PER_TASK);
        let mut out = vec![0.0; x.len()];
        out.par_chunks_mut(task_len).zip(x.par_chunks(task_len)).for_each(|(out, x)| {
            vectorised!({
                for (out, x) in out.chunks_mut(run_len).zip(x.chunks(run_len)) {
                    let len = out.len();
                    let [x, mean, scale, shift] =
                        [&x[..len], &self.mean[..len], &self.scale[..len], &self.shift[..len]];
                    for at in 0..len {
                        out[at] = activate((x[at] - mean[at]) * scale[at] + shift[at]);
                    }
                }
            })
        });
        out
    }

    /// Turns the output's gradient into the input's, and returns this rank's gradients of gamma and beta.
    pub fn backward(&self, x: &[f32], gradient: &mut [f32], exchange: &Exchange) -> [Vec<f32>; 2] {
        let (channels, count) = (self.moments.mean.len(), self.moments.count);
        let [products, sums] = with_activation!(self.activation, |_, slope| self.through(x, gradient, slope));
        let gamma: Vec<f32> = (0..channels).map(|c| products[c] as f32 * self.moments.inverse_deviation(c)).collect();
        let beta: Vec<f32> = sums.iter().map(|&sum| sum as f32).collect();

        // Every input also moves the batch's mean and variance, and through them the outputs of all ranks.
        let mut shared = [&gamma[..], &beta[..]].concat();
        exchange.sum(&mut shared);
        let tilt: Vec<f32> = (0..channels).map(|c| shared[c] / count * self.moments.inverse_deviation(c)).collect();
        let offset: Vec<f32> = shared[channels..].iter().map(|sum| sum / count).collect();
        let (tilt, offset) = (over_pixels(&tilt), over_pixels(&offset));
        let (run_len, task_len) = (self.mean.len(), self.mean.len() * RUNS_PER_TASK);
        gradient.par_chunks_mut(task_len).zip(x.par_chunks(task_len)).for_each(|(gradient, x)| {
            vectorised!({
                for (gradient, x) in gradient.chunks_mut(run_len).zip(x.chunks(run_len)) {
                    let len = gradient.len();
                    let [x, mean, scale] = [&x[..len], &self.mean[..len], &self.scale[..len]];
                    let [tilt, offset] = [&tilt[..len], &offset[..len]];
                    for at in 0..len {
                        gradient[at] = scale[at] * (gradient[at] - offset[at] - (x[at] - mean[at]) * tilt[at]);
                    }
                }
            })
        });
        [gamma, beta]
    }

    /// Takes `gradient` back through the activation. Returns its sums per channel: times the centred input, and alone.
    fn through(&self, x: &[f32], gradient: &mut [f32], slope: impl Fn(f32) -> f32 + Sync) -> [Vec<f64>; 2] {
        let (run_len, task_len) = (self.mean.len(), self.mean.len() * RUNS_PER_TASK);
        let tasks = gradient.par_chunks_mut(task_len).zip(x.par_chunks(task_len)).map(|(gradient, x)| {
            let (mut products, mut sums) = (vec![0.0_f32; run_len], vec![0.0_f32; run_len]);
            vectorised!({
                for (gradient, x) in gradient.chunks_mut(run_len).zip(x.chunks(run_len)) {
                    let len = gradient.len();
                    let [x, mean, scale, shift] =
                        [&x[..len], &self.mean[..len], &self.scale[..len], &self.shift[..len]];
                    let (products, sums) = (&mut products[..len], &mut sums[..len]);
                    for at in 0..len {
                        let centred = x[at] - mean[at];
                        let inner = gradient[at] * slope(centred * scale[at] + shift[at]);
                        gradient[at] = inner;
                        products[at] += inner * centred;
                        sums[at] += inner;
                    }
                }
            });
            [products, sums]
        });
        per_channel(tasks.collect(), self.moments.mean.len())
    }
}
