//! `--engine burn`: training with only Burn's own operations. It is slow, and a second opinion on our kernels.

use burn::tensor::Device;

use super::backend::Backend;
use crate::compute::Compute;
use crate::error::Result;
use crate::families::{Architecture, Settings};
use crate::geometry::Size;
use crate::net::engine::{Engine, State};
use crate::net::graph::Graph;
use crate::net::weights::Weights;
use crate::predict::{self, Model};
use crate::tensor::{CpuBackend, plain_engine};

pub struct OnBurn {
    device: Device,
    /// None on the CPU.
    gpu: Option<String>,
    validator: CpuBackend,
}

impl OnBurn {
    pub fn open(compute: &Compute, validator: CpuBackend) -> Result<Self> {
        Ok(match compute {
            Compute::Cpu => Self { device: Device::flex(), gpu: None, validator },
            Compute::Gpu(card) => {
                let gpu = format!("{} ({})", card.first.description.name, card.first.description.api);
                Self { device: card.first.burn_device()?, gpu: Some(gpu), validator }
            }
        })
    }
}

impl Backend for OnBurn {
    fn describe(&self) -> String {
        format!("{}, f32, Burn's own kernels", self.gpu.as_deref().unwrap_or("CPU"))
    }

    fn is_gpu(&self) -> bool {
        self.gpu.is_some()
    }

    fn is_mixed(&self) -> bool {
        false
    }

    fn drop_to_f32(&self) -> Result<()> {
        Ok(())
    }

    /// Burn allocates as it goes, so its needs are not known beforehand.
    fn room_for(&self, _: &Architecture, images: usize, _: Size) -> usize {
        images
    }

    fn largest_useful_batch(&self) -> usize {
        8
    }

    fn engine(&self, graph: &Graph, state: &State, settings: &Settings) -> Result<Box<dyn Engine>> {
        plain_engine(self.device.clone(), graph, state, settings)
    }

    fn model(&self, model: &Architecture, weights: &Weights) -> Result<Model> {
        predict::Backend::Cpu(self.validator).load(model, weights)
    }

    fn move_validation_to_cpu(&self) -> bool {
        false
    }
}
