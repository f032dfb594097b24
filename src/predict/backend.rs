//! Where inference runs: on one of the CPU backends, or on a GPU at some precision.

use super::Model;
use crate::compute::{Compute, Job, Wish};
use crate::device::Request;
use crate::error::Result;
use crate::families::{Architecture, Spec};
use crate::gpu::Kernels;
use crate::net::weights::Weights;
use crate::tensor::{CpuBackend, cpu_forward};

#[derive(Clone)]
pub enum Backend {
    Cpu(CpuBackend),
    Gpu(Box<Kernels>),
}

impl Backend {
    /// Takes `ndarray` and `flex` besides the usual devices. `half` and `matrix` say what a GPU may use.
    pub fn open(request: &Request, model: &Spec, half: bool, matrix: bool) -> Result<Self> {
        let backend = match request.device.trim().to_lowercase().as_str() {
            "ndarray" => Self::Cpu(CpuBackend::NdArray),
            "flex" => Self::Cpu(CpuBackend::Flex),
            _ => match Compute::open(request)? {
                Compute::Cpu => Self::Cpu(CpuBackend::NdArray),
                Compute::Gpu(card) => {
                    let wish = Wish { model: model.clone(), job: Job::Inference, mixed: half, matrix };
                    Self::Gpu(card.kernels(&wish, None)?.0.into())
                }
            },
        };
        if half && !matches!(&backend, Self::Gpu(kernels) if kernels.path().mixed) {
            tracing::warn!("half precision needs a GPU that has f16; running in f32");
        }
        Ok(backend)
    }

    /// Fails where [`Self::open`] would not find the device.
    pub fn check(request: &Request) -> Result<()> {
        match request.device.trim().to_lowercase().as_str() {
            "ndarray" | "flex" => Ok(()),
            _ => crate::device::resolve(request, &crate::compute::find).map(drop),
        }
    }

    /// Takes the weights as they were trained.
    pub fn load(&self, model: &Architecture, weights: &Weights) -> Result<Model> {
        let graph = &model.graph;
        let forward = match self {
            Self::Cpu(backend) => cpu_forward(*backend, graph, weights)?,
            Self::Gpu(kernels) => kernels.inference(graph, weights)?,
        };
        Ok(Model::new(forward, model, weights))
    }
}

impl std::fmt::Display for Backend {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Cpu(CpuBackend::NdArray) => f.write_str("CPU, f32"),
            Self::Cpu(CpuBackend::Flex) => f.write_str("CPU (flex), f32"),
            Self::Gpu(kernels) => write!(f, "{}, {}", kernels.gpu().description, kernels.path()),
        }
    }
}
