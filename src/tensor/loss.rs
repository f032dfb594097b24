//! A loss in Burn tensors: what the CPU trains with, what validation reports, and the oracle of the GPU's kernels.

use burn::tensor::{Device, Tensor, TensorData};
use serde::{Deserialize, Serialize};

use super::{Exchange, read};
use crate::error::Result;
use crate::net::batch::{Logits, Target};
use crate::net::engine::Losses;

pub trait Loss: Send + Sync {
    /// `outputs` are the graph's, each `[batch, y, x, channel]`. `progress` is that of
    /// [`Engine::set_progress`](crate::net::engine::Engine::set_progress). Whatever the loss divides by is summed over
    /// the `ranks`, so that their losses add up to that of their joined batch.
    fn evaluate(
        &self,
        outputs: &[Tensor<4>],
        targets: &[Target],
        progress: f32,
        ranks: &Exchange,
    ) -> Result<Evaluation>;

    /// One image's share of a batch's loss. `targets` are its own, as those of image 0.
    fn image_sums(&self, outputs: &[Logits], targets: &[Target]) -> Result<Sums> {
        let tensor = |Logits { height, width, values }: &Logits| {
            let shape = [1, *height, *width, values.len() / (height * width)];
            Tensor::from_data(TensorData::new(values.clone(), shape), &Device::flex())
        };
        let evaluation =
            self.evaluate(&Vec::from_iter(outputs.iter().map(tensor)), targets, 0.0, &Exchange::default())?;
        let sum = |Mean { term, gain, values, count }| {
            Ok((term, f64::from(gain) * read(values)?.into_iter().map(f64::from).sum::<f64>(), f64::from(count)))
        };
        evaluation.means.into_iter().map(sum).collect::<Result<_>>().map(Sums)
    }
}

pub struct Evaluation {
    /// One number, whose gradient trains the model.
    pub objective: Tensor<1>,
    /// The three terms that logs show.
    pub losses: Tensor<1>,
    /// The same terms in pieces that add up over images.
    pub means: Vec<Mean>,
}

/// Adds `gain * sum(values) / max(count, 1)` to a term.
pub struct Mean {
    pub term: usize,
    pub gain: f32,
    pub values: Tensor<1>,
    pub count: f32,
}

/// The term, sum and count of each [`Mean`] over some images. Add those of a batch with `+=`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sums(Vec<(usize, f64, f64)>);

impl Sums {
    /// The losses of the batch whose images were added.
    pub fn losses(&self) -> Losses {
        let mut losses = [0.0; 3];
        self.0.iter().for_each(|&(term, sum, count)| losses[term] += (sum / count.max(1.0)) as f32);
        losses
    }
}

impl std::ops::AddAssign<&Sums> for Sums {
    fn add_assign(&mut self, other: &Sums) {
        self.0.resize(self.0.len().max(other.0.len()), (0, 0.0, 0.0));
        for (own, &(term, sum, count)) in self.0.iter_mut().zip(&other.0) {
            *own = (term, own.1 + sum, own.2 + count);
        }
    }
}
