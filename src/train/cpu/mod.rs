//! Training on the CPU: the network and the loss on Flex with autodiff. The same inputs give the same bits.

mod optimizer;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use burn::tensor::{Device, Tensor};

use crate::error::{Error, Result};
use crate::kernels::cpu::{Exchange, Moments, Window, training};
use crate::loss::Criterion;
use crate::model::{Layers, check_weights, tensor_forward};
use crate::net::batch::Batch;
use crate::net::engine::{Engine, EngineSettings, Losses, State, Update};
use crate::net::graph::{BN_MOMENTUM, Graph};
use crate::net::weights::{HostTensor, Weights};
use optimizer::Parameter;

/// An engine that uses the threads of the rayon pool that it is called in.
pub fn engine(graph: &Graph, state: &State, settings: &EngineSettings) -> Result<Box<dyn Engine>> {
    Ok(Box::new(CpuEngine::new(graph, state, settings)?))
}

struct CpuEngine {
    graph: Graph,
    state: State,
    settings: EngineSettings,
    parameters: Vec<Parameter>,
    losses: Vec<Losses>,
}

impl CpuEngine {
    fn new(graph: &Graph, state: &State, settings: &EngineSettings) -> Result<Self> {
        check_weights(graph, &state.model, "the model")?;
        check_weights(graph, &state.ema, "the EMA model")?;
        Ok(Self {
            graph: graph.clone(),
            state: state.clone(),
            settings: settings.clone(),
            parameters: optimizer::parameters(graph, &settings.frozen),
            losses: Vec::new(),
        })
    }
}

impl Engine for CpuEngine {
    fn accumulate(&mut self, batch: &Batch) -> Result<()> {
        if batch.images.count == 0 {
            return Err(Error::failed("a batch has no images; use a batch size of at least the number of ranks"));
        }
        let device = Device::flex().autodiff();
        let criterion = Criterion::new(&self.settings.loss, &self.graph, &self.state.model);
        let exchange = Exchange::new(self.settings.ranks.clone().filter(|_| self.settings.sync_bn));
        let leaf = |parameter: &Parameter| {
            let tensor = Tensor::from_data(&self.state.model[&parameter.name].values[..], &device);
            (parameter.name.clone(), tensor.set_require_grad(!parameter.frozen))
        };
        let leaves = self.parameters.iter().map(leaf).collect();
        let mut pass = Pass { leaves, exchange: &exchange, model: &mut self.state.model };

        let logits = tensor_forward(&self.graph, &mut pass, &batch.images, &device);
        let mut assignment = criterion.assign_batch(&logits, &batch.targets);
        exchange.sum(&mut assignment.counts);
        let losses = criterion.tensor_losses(&logits, &assignment);
        if losses.is_tracked() {
            let mut gradients = (losses.clone().sum() * assignment.counts[0]).backward();
            for (name, leaf) in &pass.leaves {
                if let Some(gradient) = leaf.grad_remove(&mut gradients) {
                    add_gradient(&mut self.state.gradients, name, &pass.model[name].shape, read(gradient)?);
                }
            }
        }
        let losses = read(losses)?;
        self.losses.push([losses[0], losses[1], losses[2]]);
        exchange.check()
    }

    fn update(&mut self, update: &Update) -> Result<()> {
        optimizer::update(&mut self.state, &self.parameters, &self.settings, update)
    }

    fn clear_gradients(&mut self) -> Result<()> {
        self.state.gradients.clear();
        Ok(())
    }

    fn take_losses(&mut self, _wait: bool) -> Result<Vec<Losses>> {
        Ok(std::mem::take(&mut self.losses))
    }

    fn state(&mut self) -> Result<State> {
        Ok(self.state.clone())
    }

    fn memory(&self) -> Option<u64> {
        None
    }
}

fn read(tensor: Tensor<1>) -> Result<Vec<f32>> {
    tensor.try_into_vec_as().map_err(|error| Error::failed(format!("cannot read a tensor on the CPU: {error}")))
}

fn add_gradient(sums: &mut Weights, name: &str, shape: &[usize], gradient: Vec<f32>) {
    match sums.get_mut(name) {
        Some(sum) => sum.values.iter_mut().zip(&gradient).for_each(|(sum, value)| *sum += value),
        None => drop(sums.insert(name.to_owned(), HostTensor::new(shape, gradient))),
    }
}

/// One forward pass. It moves the running statistics in `model` as it goes.
struct Pass<'a> {
    leaves: BTreeMap<String, Tensor<1>>,
    exchange: &'a Exchange,
    model: &'a mut Weights,
}

impl Layers for Pass<'_> {
    fn parameter(&self, name: &str) -> Tensor<1> {
        self.leaves[name].clone()
    }

    fn conv(&self, x: Tensor<4>, weight: Tensor<4>, window: Window) -> Tensor<4> {
        training::conv(x, weight, window)
    }

    fn norm_silu(&mut self, name: &str, x: Tensor<4>) -> Tensor<4> {
        let [gamma, beta] = ["weight", "bias"].map(|field| self.parameter(&format!("{name}.{field}")));
        let (out, Moments { mean, variance, count }) = training::norm_silu(x, gamma, beta, self.exchange);
        let unbias = count / (count - 1.0).max(1.0);
        for (field, batch, factor) in [("running_mean", mean, 1.0), ("running_var", variance, unbias)] {
            let running = self.model.get_mut(&format!("{name}.{field}")).expect("the weights were checked");
            running.values.iter_mut().zip(batch).for_each(|(old, new)| *old += BN_MOMENTUM * (new * factor - *old));
        }
        out
    }
}
