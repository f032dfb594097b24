//! What the training loop and validation ask of a backend. The GPU and the CPU each implement it.

use std::sync::Arc;

use super::batch::{Batch, Images, Logits};
use super::gate::{Gate, Sparse, keep};
use super::weights::Weights;
use crate::error::Result;

/// The three terms of one batch's loss, with their gains. The model's head names them.
pub type Losses = [f32; 3];

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Optimizer {
    #[serde(rename = "SGD")]
    Sgd,
    Adam,
    AdamW,
    /// Muon and SGD together.
    #[serde(rename = "MuSGD")]
    MuSgd,
}

impl Optimizer {
    pub const ALL: [Self; 4] = [Self::Sgd, Self::Adam, Self::AdamW, Self::MuSgd];

    /// How many of [`State`]'s two moments it keeps.
    pub fn moments(self) -> usize {
        match self {
            Self::Sgd => 1,
            Self::Adam | Self::AdamW | Self::MuSgd => 2,
        }
    }
}

/// MuSGD's constants.
pub mod muon {
    /// The share of the learning rate that the orthogonalised step gets.
    pub const RATE: f32 = 0.2;
    /// Each Newton-Schulz iteration is `X = a X + (b G + c G G) X`, with `G = X X^T`.
    pub const COEFFICIENTS: [f32; 3] = [3.4445, -4.775, 2.0315];
    pub const ITERATIONS: usize = 5;
    /// Added to the norm that a matrix is first divided by.
    pub const EPSILON: f32 = 1e-7;
}

/// The processes that train one model together.
pub trait Collective: Send + Sync {
    /// Replaces `values` with their sum over all ranks. Every rank gets the same bits.
    fn sum(&self, values: &mut [f32]) -> Result<()>;

    /// The same from one slice to another, on one of [`LANES`] further channels. Each may have a thread of its own.
    fn sum_into(&self, lane: usize, values: &[f32], sums: &mut [f32]) -> Result<()>;
}

/// One core moves memory several times slower than a machine can.
pub const LANES: usize = 4;

/// `L` is the loss, in the form that the engine needs.
pub struct EngineSettings<L: ?Sized> {
    pub loss: Arc<L>,
    pub optimizer: Optimizer,
    /// Layers whose parameters get no gradient and no update.
    pub frozen: Vec<usize>,
    /// Their BatchNorms use the running statistics and leave them alone. Otherwise those still move.
    pub frozen_statistics: bool,
    /// The other ranks. An update first sums the gradients over them.
    pub ranks: Option<Arc<dyn Collective>>,
    /// Share BatchNorm statistics and the loss's image and match counts among the ranks, so that they compute what
    /// one rank would on the joined batch. The ranks' losses then sum to that batch's.
    pub sync_bn: bool,
}

impl<L: ?Sized> EngineSettings<L> {
    /// SGD on every layer, in one process.
    pub fn new(loss: Arc<L>) -> Self {
        let (frozen, optimizer) = (Vec::new(), Optimizer::Sgd);
        Self { loss, optimizer, frozen, frozen_statistics: false, ranks: None, sync_bn: false }
    }
}

impl<L: ?Sized> Clone for EngineSettings<L> {
    fn clone(&self) -> Self {
        Self { loss: self.loss.clone(), frozen: self.frozen.clone(), ranks: self.ranks.clone(), ..*self }
    }
}

/// The numbers of one optimiser step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Update {
    /// For biases, convolution weights and BatchNorm weights.
    pub lr: [f32; 3],
    /// SGD's momentum, or Adam's first beta.
    pub momentum: f32,
    /// For convolution weights only.
    pub weight_decay: f32,
    pub clip_norm: f32,
    pub ema_decay: f32,
}

/// All that a backend holds between batches. Any backend continues from any other's.
#[derive(Clone, Debug, PartialEq)]
pub struct State {
    pub model: Weights,
    pub ema: Weights,
    /// SGD's momentum buffer or Adam's first moment. Here and below, a missing parameter means zeros.
    pub first_moment: Weights,
    /// Adam's second moment, or the momentum of MuSGD's orthogonalised step.
    pub second_moment: Weights,
    /// This rank's gradients, summed since the last update, without the loss scale.
    pub gradients: Weights,
    /// Updates that were not skipped.
    pub steps: u64,
    /// Only mixed precision uses these two.
    pub loss_scale: f32,
    pub clean_steps: u32,
}

impl State {
    /// The state before the first batch.
    pub fn fresh(model: Weights) -> Self {
        Self {
            ema: model.clone(),
            model,
            first_moment: Weights::new(),
            second_moment: Weights::new(),
            gradients: Weights::new(),
            steps: 0,
            loss_scale: 65536.0,
            clean_steps: 0,
        }
    }
}

/// A model in training. Work may be queued, so an error can surface at a later call.
pub trait Engine {
    /// Runs forward, and backward on the summed losses times the image count, adding to the gradients.
    fn accumulate(&mut self, batch: &Batch) -> Result<()>;

    /// Says that an update follows the next batch, so that ranks can exchange its gradients as they appear.
    fn expect_update(&mut self) {}

    /// Tells the loss how far the run has come, from 0 in its first epoch to 1 in its last. At first it is 0.
    fn set_progress(&mut self, progress: f32) -> Result<()>;

    /// Clips, steps the optimiser, clears the gradients and moves the EMA. Non-finite gradients skip the optimiser.
    fn update(&mut self, update: &Update) -> Result<()>;

    fn clear_gradients(&mut self) -> Result<()>;

    /// Hands over the losses of finished batches, each once and in order. With `wait` that is all batches so far;
    /// without, the call does not stall the device and the newest may come later.
    fn take_losses(&mut self, wait: bool) -> Result<Vec<Losses>>;

    /// A device read.
    fn state(&mut self) -> Result<State>;

    /// Bytes reserved on the GPU, if there is one.
    fn memory(&self) -> Option<u64>;
}

/// A model that only infers, with BatchNorm fused.
pub trait Forward: Send + Sync {
    /// Returns `[image][output of the graph]`.
    fn forward(&self, images: &Images) -> Result<Vec<Vec<Logits>>>;

    /// The same, with only the cells that the gates keep.
    fn forward_gated(&self, images: &Images, gates: &[Gate]) -> Result<Vec<Vec<Sparse>>> {
        Ok(self.forward(images)?.iter().map(|outputs| keep(gates, outputs)).collect())
    }

    /// True on a GPU: call with whole batches. False on the CPU: a call uses one thread, so call from many.
    fn wants_batches(&self) -> bool;
}
