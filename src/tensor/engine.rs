//! Training with burn-autodiff. The state lies in host memory, and on the CPU the same inputs give the same bits.

use burn::tensor::Device;

use super::kernels::norm::{Exchange, Moments};
use super::network::{Pass, leaves};
use super::{Loss, optimizer, read};
use crate::error::{Error, Result};
use crate::net::batch::Batch;
use crate::net::engine::{Engine, EngineSettings, Losses, State, Update};
use crate::net::graph::{BN_MOMENTUM, Graph, Norm};
use crate::net::params::check_weights;
use crate::net::weights::{HostTensor, Weights};

/// On Flex with our kernels, using the threads of the rayon pool that it is called in.
pub fn cpu_engine<L>(graph: &Graph, state: &State, settings: &EngineSettings<L>) -> Result<Box<dyn Engine>>
where
    L: Loss + ?Sized + 'static,
{
    TensorEngine::start(Device::flex(), true, graph, state, settings)
}

/// With only Burn's own operations, on any of its devices.
pub fn plain_engine<L>(
    on: Device,
    graph: &Graph,
    state: &State,
    settings: &EngineSettings<L>,
) -> Result<Box<dyn Engine>>
where
    L: Loss + ?Sized + 'static,
{
    if settings.sync_bn {
        return Err(Error::input("--sync-bn needs our own kernels; leave it out, or leave out --engine burn"));
    }
    TensorEngine::start(on, false, graph, state, settings)
}

struct TensorEngine<L: ?Sized> {
    device: Device,
    tuned: bool,
    graph: Graph,
    state: State,
    settings: EngineSettings<L>,
    progress: f32,
    losses: Vec<Losses>,
}

impl<L: Loss + ?Sized + 'static> TensorEngine<L> {
    fn start(
        device: Device,
        tuned: bool,
        graph: &Graph,
        state: &State,
        settings: &EngineSettings<L>,
    ) -> Result<Box<dyn Engine>> {
        check_weights(graph, &state.model, "the model")?;
        check_weights(graph, &state.ema, "the EMA model")?;
        let (device, graph, state, settings) = (device.autodiff(), graph.clone(), state.clone(), settings.clone());
        Ok(Box::new(Self { device, tuned, graph, state, settings, progress: 0.0, losses: Vec::new() }))
    }

    fn move_statistics(&mut self, norm: Norm, Moments { mean, variance, count }: Moments) {
        let unbias = count / (count - 1.0).max(1.0);
        for (param, batch, factor) in [(norm.mean, mean, 1.0), (norm.variance, variance, unbias)] {
            let running = self.state.model.get_mut(self.graph.name(param)).expect("the weights were checked");
            running.values.iter_mut().zip(batch).for_each(|(old, new)| *old += BN_MOMENTUM * (new * factor - *old));
        }
    }
}

impl<L: Loss + ?Sized + 'static> Engine for TensorEngine<L> {
    fn accumulate(&mut self, batch: &Batch) -> Result<()> {
        if batch.images.count == 0 {
            return Err(Error::failed("a batch has no images; use a batch size of at least the number of ranks"));
        }
        let Self { graph, settings, device, .. } = &*self;
        let ranks = &Exchange::new(settings.ranks.clone().filter(|_| settings.sync_bn));
        let is_trained = graph.params.iter().map(|param| optimizer::is_trained(param, &settings.frozen));
        let leaves = leaves(graph, &self.state.model, device).into_iter().zip(is_trained);
        let params: &Vec<_> = &leaves.map(|(leaf, is_trained)| leaf.set_require_grad(is_trained)).collect();
        let uses_batch = &|layer| !(settings.frozen_statistics && settings.frozen.contains(&layer));
        let mut pass = Pass { graph, params, tuned: self.tuned, uses_batch, ranks, moments: Vec::new() };

        let outputs = pass.run(&batch.images, device)?;
        let (moments, evaluation) =
            (pass.moments, settings.loss.evaluate(&outputs, &batch.targets, self.progress, ranks)?);
        if evaluation.objective.is_tracked() {
            let mut gradients = evaluation.objective.backward();
            for (param, leaf) in self.graph.params.iter().zip(params) {
                if let Some(gradient) = leaf.grad_remove(&mut gradients) {
                    add_gradient(&mut self.state.gradients, &param.name, &param.shape, read(gradient)?);
                }
            }
        }
        moments.into_iter().for_each(|(norm, moments)| self.move_statistics(norm, moments));
        let losses = read(evaluation.losses)?;
        self.losses.push([losses[0], losses[1], losses[2]]);
        ranks.check()
    }

    fn set_progress(&mut self, progress: f32) -> Result<()> {
        self.progress = progress;
        Ok(())
    }

    fn update(&mut self, update: &Update) -> Result<()> {
        optimizer::update(&mut self.state, &self.graph.params, &self.settings, update)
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

fn add_gradient(sums: &mut Weights, name: &str, shape: &[usize], gradient: Vec<f32>) {
    match sums.get_mut(name) {
        Some(sum) => sum.values.iter_mut().zip(&gradient).for_each(|(sum, value)| *sum += value),
        None => drop(sums.insert(name.to_owned(), HostTensor::new(shape, gradient))),
    }
}
