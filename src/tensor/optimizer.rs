//! One update on weights in host memory: summing over ranks, clipping, the optimiser, and the EMA.

use super::kernels::conv::{Left, Store, multiply};
use crate::error::Result;
use crate::net::engine::{EngineSettings, Optimizer, State, Update, muon};
use crate::net::params::{Param, Role};
use crate::net::weights::{HostTensor, Weights};

const ADAM_BETA2: f64 = 0.999;
const ADAM_EPSILON: f32 = 1e-8;

pub fn is_trained(param: &Param, frozen: &[usize]) -> bool {
    param.role.group().is_some() && !frozen.contains(&param.layer)
}

pub fn update<L: ?Sized>(
    state: &mut State,
    params: &[Param],
    settings: &EngineSettings<L>,
    update: &Update,
) -> Result<()> {
    let trained = || params.iter().filter(|param| is_trained(param, &settings.frozen));
    let mut gradients = Vec::new();
    for Param { name, .. } in trained() {
        gradients.extend_from_slice(or_zeros(&mut state.gradients, name, &state.model[name].shape));
    }
    state.gradients.clear();
    if let Some(ranks) = &settings.ranks {
        ranks.sum(&mut gradients)?;
    }

    let norm = gradients.iter().map(|&value| value as f64 * value as f64).sum::<f64>().sqrt() as f32;
    if norm.is_finite() {
        state.steps += 1;
        let clip = (update.clip_norm / (norm + 1e-6)).min(1.0);
        let mut rest = &gradients[..];
        for Param { name, role, boost, .. } in trained() {
            let HostTensor { shape, values } = state.model.get_mut(name).expect("the weights were checked");
            let (gradient, later) = rest.split_at(values.len());
            rest = later;
            let decay = if *role == Role::Filter { update.weight_decay } else { 0.0 };
            let lr = role.group().map_or(0.0, |group| update.lr[group]);
            let step = Step { lr, momentum: update.momentum, decay, clip };
            let first = or_zeros(&mut state.first_moment, name, shape);
            match settings.optimizer {
                Optimizer::Sgd => step.nesterov(values, gradient, first),
                adam @ (Optimizer::Adam | Optimizer::AdamW) => {
                    let moments = [first, or_zeros(&mut state.second_moment, name, shape)];
                    step.adam(values, gradient, moments, state.steps, adam == Optimizer::AdamW);
                }
                Optimizer::MuSgd => {
                    // The boost is on the rate that all groups share, not on the biases' head start in the warm-up.
                    let step = Step { lr: lr + (boost - 1.0) * update.lr[1], ..step };
                    if *role == Role::Filter {
                        step.muon(values, gradient, or_zeros(&mut state.second_moment, name, shape), shape[0]);
                    }
                    step.nesterov(values, gradient, first);
                }
            }
        }
    }

    // In this form an entry that never changes, such as the anchors, keeps its bits.
    let pull = 1.0 - update.ema_decay;
    for (name, ema) in &mut state.ema {
        if let Some(live) = state.model.get(name) {
            ema.values.iter_mut().zip(&live.values).for_each(|(ema, live)| *ema += pull * (*live - *ema));
        }
    }
    Ok(())
}

fn or_zeros<'a>(tensors: &'a mut Weights, name: &str, shape: &[usize]) -> &'a mut [f32] {
    &mut tensors.entry(name.to_owned()).or_insert_with(|| HostTensor::filled(shape, 0.0)).values
}

/// The numbers of one parameter's step.
struct Step {
    lr: f32,
    momentum: f32,
    decay: f32,
    clip: f32,
}

impl Step {
    fn nesterov(&self, values: &mut [f32], gradient: &[f32], velocity: &mut [f32]) {
        for ((value, &gradient), velocity) in values.iter_mut().zip(gradient).zip(velocity) {
            let gradient = self.clip * gradient + self.decay * *value;
            *velocity = self.momentum * *velocity + gradient;
            *value -= self.lr * (gradient + self.momentum * *velocity);
        }
    }

    /// The orthogonalised half of MuSGD, on a matrix with a row per output channel.
    fn muon(&self, values: &mut [f32], gradient: &[f32], momentum: &mut [f32], rows: usize) {
        let ahead = |(momentum, &gradient): (&mut f32, &f32)| {
            let fresh = (1.0 - self.momentum) * self.clip * gradient;
            *momentum = self.momentum * *momentum + fresh;
            self.momentum * *momentum + fresh
        };
        let direction = orthogonalised(momentum.iter_mut().zip(gradient).map(ahead).collect(), rows);
        values.iter_mut().zip(direction).for_each(|(value, it)| *value -= muon::RATE * self.lr * it);
    }

    /// `step` counts from 1. With `decoupled`, which is AdamW, the decay bypasses the moments.
    fn adam(&self, values: &mut [f32], gradient: &[f32], [first, second]: [&mut [f32]; 2], step: u64, decoupled: bool) {
        let (shrink, decay) = if decoupled { (1.0 - self.lr * self.decay, 0.0) } else { (1.0, self.decay) };
        let [first_bias, second_bias] =
            [self.momentum.into(), ADAM_BETA2].map(|beta: f64| 1.0 - beta.powf(step as f64));
        let (lr, root_bias) = (self.lr / first_bias as f32, second_bias.sqrt() as f32);
        for (((value, &gradient), first), second) in values.iter_mut().zip(gradient).zip(first).zip(second) {
            let gradient = self.clip * gradient + decay * *value;
            *first += (1.0 - self.momentum) * (gradient - *first);
            *second += (1.0 - ADAM_BETA2) as f32 * (gradient * gradient - *second);
            *value = *value * shrink - lr * *first / (second.sqrt() / root_bias + ADAM_EPSILON);
        }
    }
}

fn transposed(matrix: &[f32], rows: usize) -> Vec<f32> {
    let columns = matrix.len() / rows;
    (0..columns).flat_map(|column| matrix[column..].iter().step_by(columns)).copied().collect()
}

/// Brings the matrix's singular values near to 1, by Newton-Schulz iteration.
fn orthogonalised(mut x: Vec<f32>, rows: usize) -> Vec<f32> {
    let (columns, [a, b, c]) = (x.len() / rows, muon::COEFFICIENTS);
    if rows > columns {
        return transposed(&orthogonalised(transposed(&x, rows), columns), columns);
    }
    let norm = x.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt() as f32;
    x.iter_mut().for_each(|value| *value /= norm + muon::EPSILON);
    let (mut gram, mut factor) = (vec![0.0; rows * rows], vec![0.0; rows * rows]);
    for _ in 0..muon::ITERATIONS {
        multiply(&mut gram, Store::Replace, Left::Plain(&x), &transposed(&x, rows), rows);
        multiply(&mut factor, Store::Replace, Left::Plain(&gram), &gram, rows);
        factor.iter_mut().zip(&gram).for_each(|(square, gram)| *square = b * gram + c * *square);
        let mut next: Vec<f32> = x.iter().map(|value| a * value).collect();
        multiply(&mut next, Store::Add, Left::Plain(&factor), &x, columns);
        x = next;
    }
    x
}
