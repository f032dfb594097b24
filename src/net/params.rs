//! The table of parameters: what each is for, its first values, and whether weights from a file fit it.

use std::fmt::Display;

use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
use rand_distr::StandardNormal;

use super::graph::Graph;
use super::weights::{HostTensor, Weights};
use crate::error::{Error, Result};

/// One entry of the state dict.
#[derive(Clone, Debug, PartialEq)]
pub struct Param {
    pub name: String,
    pub shape: Vec<usize>,
    pub role: Role,
    pub init: Init,
    /// The row of the model's description that it belongs to.
    pub layer: usize,
    /// What MuSGD multiplies its learning rate by.
    pub boost: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Bias,
    /// A convolution's weights. Only these decay.
    Filter,
    /// BatchNorm's weight, or another vector that is trained at its rate.
    Gain,
    /// BatchNorm's running mean or variance.
    Statistic,
    /// PyTorch's count of BatchNorm's batches. Nothing reads it, and a file may lack it.
    Counter,
    /// Counted as a parameter, but never trained.
    Fixed,
    /// Comes from the description or the dataset, as anchors do.
    Buffer,
}

impl Role {
    /// Its index in [`Update::lr`](super::engine::Update::lr), if it is trained.
    pub fn group(self) -> Option<usize> {
        match self {
            Self::Bias => Some(0),
            Self::Filter => Some(1),
            Self::Gain => Some(2),
            Self::Statistic | Self::Counter | Self::Fixed | Self::Buffer => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Init {
    /// These values, repeated to fill the shape.
    Values(Vec<f32>),
    /// Uniform within one over the root of `fan_in`, plus `priors`, which are repeated to fill the shape.
    Uniform {
        fan_in: usize,
        priors: Vec<f32>,
    },
    Normal {
        mean: f32,
        deviation: f32,
    },
    /// The first values of the earlier parameter of this name.
    CopyOf(String),
}

/// The weights of an untrained model.
pub fn fresh_weights(graph: &Graph, seed: u64) -> Weights {
    let (mut weights, mut random) = (Weights::new(), ChaCha8Rng::seed_from_u64(seed));
    for Param { name, shape, init, .. } in &graph.params {
        let count = shape.iter().product();
        let values = match init {
            Init::Values(values) => values.iter().copied().cycle().take(count).collect(),
            Init::Uniform { fan_in, priors } => {
                let bound = (*fan_in as f32).sqrt().recip();
                let draw = |prior: &f32| (2.0 * random.random::<f32>() - 1.0) * bound + prior;
                priors.iter().cycle().take(count).map(draw).collect()
            }
            Init::Normal { mean, deviation } => {
                (0..count).map(|_| mean + deviation * random.sample::<f32, _>(StandardNormal)).collect()
            }
            Init::CopyOf(other) => weights[other].values.clone(),
        };
        weights.insert(name.clone(), HostTensor::new(&shape[..], values));
    }
    weights
}

/// Of [`fresh_weights`], only the buffers.
pub fn buffers(graph: &Graph) -> Weights {
    let params = graph.params.iter().filter(|param| param.role == Role::Buffer).cloned().collect();
    fresh_weights(&Graph { nodes: Vec::new(), params, outputs: Vec::new(), fusions: graph.fusions }, 0)
}

/// Checks that weights from a file fit their graph. Everything else takes that for granted.
pub fn check_weights(graph: &Graph, weights: &Weights, origin: impl Display) -> Result<()> {
    for Param { name, shape, .. } in graph.params.iter().filter(|param| param.role != Role::Counter) {
        let fault = match weights.get(name) {
            None => "is missing".to_owned(),
            Some(found) if found.shape != *shape => format!("has the shape {:?}, not {shape:?}", found.shape),
            Some(_) => continue,
        };
        return Err(Error::input(format!(
            "{origin}: the weights do not fit the model's description: {name} {fault}; use a checkpoint as training \
             wrote it, not a fused or pruned one"
        )));
    }
    Ok(())
}
