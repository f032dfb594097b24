//! The learning rate, momentum, accumulation and EMA decay at any point of a run, as pure arithmetic.

use std::f64::consts::PI;

use super::settings::Settings;
use crate::net::engine::{Optimizer, Update};

/// Gradients are summed until about this many images have been seen.
const NOMINAL_BATCH: f64 = 64.0;
const CLIP_NORM: f32 = 10.0;

pub struct Schedule<'a> {
    pub settings: &'a Settings,
    /// The length of the run. Under a time budget it differs from the settings'.
    pub epochs: usize,
    /// Batches per epoch.
    pub batches: usize,
}

/// What holds for one batch.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rates {
    /// For biases, convolution weights and BatchNorm weights.
    pub lr: [f64; 3],
    pub momentum: f64,
    /// An update is due once this many batches have passed since the last.
    pub accumulate: usize,
}

impl Schedule<'_> {
    /// The last iteration of the warm-up, counting batches from 0 across epochs.
    pub fn warmup_end(&self) -> usize {
        ((self.settings.hyp.warmup_epochs * self.batches as f64).round_ties_even() as usize).max(100)
    }

    pub fn rates(&self, epoch: usize, batch: usize) -> Rates {
        let hyp = &self.settings.hyp;
        let (iteration, warmup_end) = (epoch * self.batches + batch, self.warmup_end());
        if iteration > warmup_end {
            // As in YOLOv5, the warm-up's last rate holds to the end of its epoch, and later epochs lag one behind.
            let lr = self.rate((epoch.max(1) - 1).max(warmup_end / self.batches));
            return Rates { lr: [lr; 3], momentum: hyp.momentum, accumulate: self.accumulate(1.0) };
        }
        let share = iteration as f64 / warmup_end as f64;
        let ramp = |from: f64, to: f64| from + (to - from) * share;
        let momentum = match self.settings.optimizer {
            Optimizer::Sgd => ramp(hyp.warmup_momentum, hyp.momentum),
            Optimizer::Adam | Optimizer::AdamW => hyp.momentum,
        };
        let lr = [hyp.warmup_bias_lr, 0.0, 0.0].map(|start| ramp(start, self.rate(epoch)));
        Rates { lr, momentum, accumulate: self.accumulate(share) }
    }

    /// The numbers of a run's `count`th update, counted from 1.
    pub fn update(&self, rates: &Rates, count: u64) -> Update {
        let images = self.settings.batch_size as f64 * self.accumulate(1.0) as f64;
        Update {
            lr: rates.lr.map(|lr| lr as f32),
            momentum: rates.momentum as f32,
            weight_decay: (self.settings.hyp.weight_decay * images / NOMINAL_BATCH) as f32,
            clip_norm: CLIP_NORM,
            ema_decay: (0.9999 * (1.0 - (-(count as f64) / 2000.0).exp())) as f32,
        }
    }

    fn rate(&self, epoch: usize) -> f64 {
        let hyp = &self.settings.hyp;
        let done = (epoch as f64 / self.epochs as f64).min(1.0);
        let fallen = if self.settings.cos_lr { (1.0 - (PI * done).cos()) / 2.0 } else { done };
        hyp.lr0 * (1.0 + (hyp.lrf - 1.0) * fallen)
    }

    /// Batches per update, `share` of the way through the warm-up.
    fn accumulate(&self, share: f64) -> usize {
        let full = NOMINAL_BATCH / self.settings.batch_size as f64;
        ((1.0 + (full - 1.0) * share).round_ties_even() as usize).max(1)
    }
}
