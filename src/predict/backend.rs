//! Where inference runs: on one of the CPU backends, or on a GPU at some precision.

use super::Model;
use crate::device::{self, Compute, Gpu, Request};
use crate::error::Result;
use crate::gpu;
use crate::model::{CpuBackend, cpu_forward};
use crate::types::graph::Graph;
use crate::types::weights::Weights;

#[derive(Clone)]
pub enum Backend {
    Cpu(CpuBackend),
    Gpu(Box<Gpu>, gpu::Path),
}

impl Backend {
    /// Takes `ndarray` and `flex` besides the usual devices. `half` and `matrix` say what a GPU may use.
    pub fn open(request: &Request, half: bool, matrix: bool) -> Result<Self> {
        let backend = match request.device.trim().to_lowercase().as_str() {
            "ndarray" => Self::Cpu(CpuBackend::NdArray),
            "flex" => Self::Cpu(CpuBackend::Flex),
            _ => match device::open(request)? {
                Compute::Cpu => Self::Cpu(CpuBackend::NdArray),
                Compute::Gpu(gpu) => {
                    let best = gpu::paths(&gpu, half, matrix)[0];
                    Self::Gpu(gpu.into(), best)
                }
            },
        };
        if half && !matches!(&backend, Self::Gpu(_, path) if path.mixed) {
            tracing::warn!("half precision needs a GPU that has f16; running in f32");
        }
        Ok(backend)
    }

    /// Takes unfused weights.
    pub fn load(&self, graph: &Graph, weights: &Weights) -> Result<Model> {
        let forward = match self {
            Self::Cpu(backend) => cpu_forward(*backend, graph, weights)?,
            Self::Gpu(gpu, path) => gpu::inference(gpu, *path, graph, weights)?,
        };
        Ok(Model::new(forward, graph, weights))
    }
}

impl std::fmt::Display for Backend {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Cpu(CpuBackend::NdArray) => f.write_str("CPU (ndarray), f32"),
            Self::Cpu(CpuBackend::Flex) => f.write_str("CPU (flex), f32"),
            Self::Gpu(gpu, path) => write!(f, "{}, {path}", gpu.description),
        }
    }
}
