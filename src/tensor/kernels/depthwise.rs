//! Depthwise convolution and its gradients, a row of the image at a time.

use rayon::prelude::*;

use super::conv::add;
use super::{over_pixels, vectorised};

/// One convolution's sizes. Images are `[y, x, channel]`.
#[derive(Clone, Copy, Debug)]
pub struct Depthwise {
    pub kernel: usize,
    pub height: usize,
    pub width: usize,
    pub channels: usize,
}

/// Each tap's weights by channel, repeated over a few pixels. `weight` is `[channel, 1, ky, kx]`.
pub fn taps(weight: &[f32], kernel: usize) -> Vec<Vec<f32>> {
    let count = kernel * kernel;
    (0..count).map(|tap| over_pixels(&Vec::from_iter(weight[tap..].iter().step_by(count).copied()))).collect()
}

impl Depthwise {
    pub fn row_len(&self) -> usize {
        self.width * self.channels
    }

    /// Fills `out`, which is row number `row` of the output, counted across the batch.
    pub fn forward_row(&self, x: &[f32], taps: &[Vec<f32>], row: usize, out: &mut [f32]) {
        out.fill(0.0);
        vectorised!({
            for (tap, weights) in taps.iter().enumerate() {
                let Some((skip, source)) = self.overlap(x, row, tap) else { continue };
                for (out, source) in out[skip..].chunks_mut(weights.len()).zip(source.chunks(weights.len())) {
                    out.iter_mut().zip(source).zip(weights).for_each(|((sum, x), weight)| *sum += x * weight);
                }
            }
        })
    }

    /// On all threads. With the taps reversed, it gives the input's gradient from the output's.
    pub fn forward(&self, x: &[f32], taps: &[Vec<f32>]) -> Vec<f32> {
        let mut out = vec![0.0; x.len()];
        out.par_chunks_mut(self.row_len()).enumerate().for_each(|(row, out)| self.forward_row(x, taps, row, out));
        out
    }

    /// The gradient of the weights, `[channel, 1, ky, kx]`.
    pub fn filter_gradient(&self, x: &[f32], out_gradient: &[f32]) -> Vec<f32> {
        let (count, run_len) = (self.kernel * self.kernel, over_pixels(&vec![(); self.channels]).len());
        let of_tap = |tap: usize| {
            let mut total = vec![0.0; self.channels];
            for (image, gradient) in out_gradient.chunks(self.height * self.row_len()).enumerate() {
                let mut sums = vec![0.0; run_len];
                vectorised!({
                    for (y, gradient) in gradient.chunks(self.row_len()).enumerate() {
                        let Some((skip, source)) = self.overlap(x, image * self.height + y, tap) else { continue };
                        for (gradient, source) in gradient[skip..].chunks(run_len).zip(source.chunks(run_len)) {
                            sums.iter_mut().zip(source).zip(gradient).for_each(|((sum, x), dy)| *sum += x * dy);
                        }
                    }
                });
                sums.chunks(self.channels).for_each(|pixel| add(&mut total, pixel));
            }
            total
        };
        let by_tap: Vec<Vec<f32>> = (0..count).into_par_iter().map(of_tap).collect();
        (0..self.channels * count).map(|at| by_tap[at % count][at / count]).collect()
    }

    /// The inputs that a tap meets along an output row, and how many of the row's values come before the first.
    #[inline(always)]
    fn overlap<'a>(&self, x: &'a [f32], row: usize, tap: usize) -> Option<(usize, &'a [f32])> {
        let (reach, ky, kx) = (self.kernel / 2, tap / self.kernel, tap % self.kernel);
        (row % self.height + ky).checked_sub(reach).filter(|&y| y < self.height)?;
        let pixels = self.width.checked_sub(kx.abs_diff(reach))?;
        let start = (row + ky - reach) * self.row_len() + kx.saturating_sub(reach) * self.channels;
        Some((reach.saturating_sub(kx) * self.channels, &x[start..][..pixels * self.channels]))
    }
}
