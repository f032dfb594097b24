//! One update on weights in host memory: summing over ranks, clipping, SGD or Adam, and the EMA.

use crate::error::Result;
use crate::net::engine::{EngineSettings, Optimizer, State, Update};
use crate::net::graph::{Graph, Op};
use crate::net::weights::{HostTensor, Weights};

const ADAM_BETA2: f64 = 0.999;
const ADAM_EPSILON: f32 = 1e-8;

/// In the order of [`Update::lr`].
#[derive(Clone, Copy, PartialEq)]
enum Group {
    Bias,
    Filters,
    NormWeight,
}

pub struct Parameter {
    pub name: String,
    pub frozen: bool,
    group: Group,
}

pub fn parameters(graph: &Graph, frozen: &[usize]) -> Vec<Parameter> {
    let mut parameters = Vec::new();
    for node in &graph.nodes {
        let (name, fields): (_, &[_]) = match &node.op {
            Op::Conv { name, .. } => {
                (name, &[("conv.weight", Group::Filters), ("bn.weight", Group::NormWeight), ("bn.bias", Group::Bias)])
            }
            Op::Head { name } => (name, &[("weight", Group::Filters), ("bias", Group::Bias)]),
            _ => continue,
        };
        let frozen = frozen.contains(&node.layer);
        parameters.extend(fields.iter().map(|&(field, group)| Parameter {
            name: format!("{name}.{field}"),
            frozen,
            group,
        }));
    }
    parameters
}

pub fn update(state: &mut State, parameters: &[Parameter], settings: &EngineSettings, update: &Update) -> Result<()> {
    let trained = || parameters.iter().filter(|parameter| !parameter.frozen);
    let mut gradients = Vec::new();
    for Parameter { name, .. } in trained() {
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
        for Parameter { name, group, .. } in trained() {
            let HostTensor { shape, values } = state.model.get_mut(name).expect("the weights were checked");
            let (gradient, later) = rest.split_at(values.len());
            rest = later;
            let decay = if *group == Group::Filters { update.weight_decay } else { 0.0 };
            let step = Step { lr: update.lr[*group as usize], momentum: update.momentum, decay, clip };
            let first = or_zeros(&mut state.first_moment, name, shape);
            match settings.optimizer {
                Optimizer::Sgd => step.nesterov(values, gradient, first),
                adam => {
                    let moments = [first, or_zeros(&mut state.second_moment, name, shape)];
                    step.adam(values, gradient, moments, state.steps, adam == Optimizer::AdamW);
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
