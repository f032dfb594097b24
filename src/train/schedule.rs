//! The optimiser, and its learning rate, momentum, accumulation and EMA decay at any point of a run, as pure arithmetic.
#![warn(clippy::wildcard_enum_match_arm, clippy::match_wildcard_for_single_variants)]

use std::f64::consts::PI;

use super::settings::Settings;
use crate::families::{Recipe, Warmup};
use crate::net::engine::{Optimizer, Update};

/// Gradients are summed until about this many images have been seen, unless the hyperparameter `nbs` says otherwise.
const NOMINAL_BATCH: f64 = 64.0;
const CLIP_NORM: f32 = 10.0;
/// Beyond this many updates, the automatic optimiser is MuSGD.
const LONG_RUN: f64 = 10_000.0;

fn nominal_batch(settings: &Settings) -> f64 {
    settings.hyp.get("nbs").unwrap_or(NOMINAL_BATCH)
}

/// Sets the optimiser and its rates as Ultralytics' `optimizer=auto` does. Returns the updates that it reckons with.
pub fn choose_optimizer(settings: &mut Settings, images: usize, classes: usize) -> u64 {
    let updates =
        (images as f64 / nominal_batch(settings).max(settings.batch() as f64)).ceil() * settings.epochs as f64;
    if updates > LONG_RUN {
        settings.optimizer = Optimizer::MuSgd;
        settings.hyp.set("lr0", 0.01);
    } else {
        settings.optimizer = Optimizer::AdamW;
        settings.hyp.set("lr0", (1e4 / (4.0 + classes as f64)).round_ties_even().max(1.0) / 1e6);
        settings.hyp.set("momentum", 0.9);
    }
    settings.hyp.set("warmup_bias_lr", 0.0);
    updates as u64
}

pub struct Schedule<'a> {
    pub settings: &'a Settings,
    pub recipe: &'a Recipe,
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
    /// Batches per update.
    pub accumulate: usize,
}

impl Schedule<'_> {
    /// The last iteration of the warm-up, counting batches from 0 across epochs.
    pub fn warmup_end(&self) -> usize {
        let asked = self.settings.hyp["warmup_epochs"];
        let batches = |epochs: f64| (epochs * self.batches as f64).round_ties_even() as usize;
        match self.recipe.warmup {
            Warmup::AtLeast(floor) => batches(asked).max(floor),
            Warmup::WithinRun => batches(asked.min(self.epochs as f64 - 1.0)),
        }
    }

    /// How far the run has come at the start of `epoch`: 0 in the first, 1 in the last.
    pub fn progress(&self, epoch: usize) -> f32 {
        epoch as f32 / (self.epochs.max(2) - 1) as f32
    }

    pub fn rates(&self, epoch: usize, batch: usize) -> Rates {
        let hyp = &self.settings.hyp;
        let (iteration, warmup_end) = (epoch * self.batches + batch, self.warmup_end());
        if iteration > warmup_end || warmup_end == 0 {
            // A rate that lags still keeps the warm-up's last value to the end of that epoch.
            let lagging = (epoch.max(1) - 1).max(warmup_end / self.batches);
            let lr = self.rate(if self.recipe.rate_lags { lagging } else { epoch });
            return Rates { lr: [lr; 3], momentum: hyp["momentum"], accumulate: self.accumulate(1.0) };
        }
        let share = iteration as f64 / warmup_end as f64;
        let ramp = |from: f64, to: f64| from + (to - from) * share;
        let momentum = match self.settings.optimizer {
            Optimizer::Sgd | Optimizer::MuSgd => ramp(hyp["warmup_momentum"], hyp["momentum"]),
            Optimizer::Adam | Optimizer::AdamW => hyp["momentum"],
        };
        let lr = [hyp["warmup_bias_lr"], 0.0, 0.0].map(|start| ramp(start, self.rate(epoch)));
        Rates { lr, momentum, accumulate: self.accumulate(share) }
    }

    /// Whether an update follows this batch, which is the `pending`th since the last.
    pub fn is_update_due(&self, epoch: usize, batch: usize, pending: usize) -> bool {
        let accumulate = self.rates(epoch, batch).accumulate;
        match self.recipe.updates_on_multiples {
            true => (epoch * self.batches + batch).is_multiple_of(accumulate),
            false => pending >= accumulate,
        }
    }

    /// The numbers of a run's `count`th update, counted from 1.
    pub fn update(&self, rates: &Rates, count: u64) -> Update {
        let images = self.settings.batch_size as f64 * self.accumulate(1.0) as f64;
        Update {
            lr: rates.lr.map(|lr| lr as f32),
            momentum: rates.momentum as f32,
            weight_decay: (self.settings.hyp["weight_decay"] * images / nominal_batch(self.settings)) as f32,
            clip_norm: CLIP_NORM,
            ema_decay: (0.9999 * (1.0 - (-(count as f64) / 2000.0).exp())) as f32,
        }
    }

    fn rate(&self, epoch: usize) -> f64 {
        let hyp = &self.settings.hyp;
        let done = |epochs: usize| (epoch as f64 / epochs as f64).min(1.0);
        let fallen = match (self.settings.cos_lr, self.recipe.line_ends_in_last_epoch) {
            (true, _) => (1.0 - (PI * done(self.epochs)).cos()) / 2.0,
            (false, true) => done(self.epochs.max(2) - 1),
            (false, false) => done(self.epochs),
        };
        hyp["lr0"] * (1.0 + (hyp["lrf"] - 1.0) * fallen)
    }

    /// Batches per update, `share` of the way through the warm-up.
    fn accumulate(&self, share: f64) -> usize {
        let ratio = nominal_batch(self.settings) / self.settings.batch_size as f64;
        let full = match self.recipe.warmup {
            Warmup::AtLeast(_) => ratio,
            Warmup::WithinRun => ratio.round_ties_even().max(1.0),
        };
        ((1.0 + (full - 1.0) * share).round_ties_even() as usize).max(1)
    }
}
