//! What a run computes on: makes its engines and the models that validate.

use std::sync::{Mutex, OnceLock, PoisonError};

use super::settings::{Settings, ValDevice};
use super::{cpu, verify};
use crate::device::{Compute, Gpu};
use crate::error::Result;
use crate::geometry::Size;
use crate::gpu;
use crate::model::CpuBackend;
use crate::predict::{self, Model};
use crate::types::engine::{Engine, EngineSettings, State};
use crate::types::graph::Graph;
use crate::types::weights::Weights;

/// The share of a GPU's memory that an automatic batch may fill. The desktop and the driver need the rest.
const USABLE_MEMORY: f64 = 0.8;
/// Assumed of a GPU whose API does not tell.
const UNTOLD_MEMORY: u64 = 4 << 30;

pub trait Backend: Sync {
    /// The device, API and precision, in words.
    fn describe(&self) -> String;

    fn is_gpu(&self) -> bool;

    fn is_mixed(&self) -> bool;

    /// Makes later engines and models compute in f32.
    fn drop_to_f32(&self, graph: &Graph) -> Result<()>;

    /// Whether a batch is predicted to fit in memory.
    fn fits(&self, graph: &Graph, batch: usize, size: Size) -> bool;

    fn engine(&self, graph: &Graph, state: &State, settings: &EngineSettings) -> Result<Box<dyn Engine>>;

    /// A copy of `weights` to validate.
    fn model(&self, graph: &Graph, weights: &Weights) -> Result<Model>;

    /// Makes later models run on the CPU, and returns whether they did not before.
    fn move_validation_to_cpu(&self) -> bool;
}

/// A backend on `compute`. On a GPU it takes the fastest path whose kernels agree with the CPU for this graph.
pub fn open(compute: &Compute, settings: &Settings, graph: &Graph) -> Result<Box<dyn Backend>> {
    let validator = match settings.val_device {
        ValDevice::Ndarray => Some(CpuBackend::NdArray),
        ValDevice::Flex => Some(CpuBackend::Flex),
        ValDevice::Gpu => None,
    };
    match (compute, validator) {
        (Compute::Cpu, Some(validator)) => Ok(Box::new(OnCpu { validator })),
        (Compute::Cpu, None) => {
            tracing::warn!("--val-device gpu is ignored, because the run is not on a GPU");
            Ok(Box::new(OnCpu { validator: CpuBackend::NdArray }))
        }
        (Compute::Gpu(gpu), _) => {
            let paths = gpu::paths(gpu, !settings.no_amp, !settings.no_matrix);
            let path = Mutex::new(verify::first_sound_path(gpu, &paths, graph)?);
            let validator = validator.map_or_else(OnceLock::new, OnceLock::from);
            Ok(Box::new(OnGpu { gpu: gpu.clone(), paths, path, validator }))
        }
    }
}

struct OnCpu {
    validator: CpuBackend,
}

impl Backend for OnCpu {
    fn describe(&self) -> String {
        "CPU (Flex), f32".into()
    }

    fn is_gpu(&self) -> bool {
        false
    }

    fn is_mixed(&self) -> bool {
        false
    }

    fn drop_to_f32(&self, _: &Graph) -> Result<()> {
        Ok(())
    }

    /// A larger batch is no faster on the CPU, and running out of host memory cannot be recovered from.
    fn fits(&self, _: &Graph, batch: usize, _: Size) -> bool {
        batch <= Settings::default().batch()
    }

    fn engine(&self, graph: &Graph, state: &State, settings: &EngineSettings) -> Result<Box<dyn Engine>> {
        cpu::engine(graph, state, settings)
    }

    fn model(&self, graph: &Graph, weights: &Weights) -> Result<Model> {
        predict::Backend::Cpu(self.validator).load(graph, weights)
    }

    fn move_validation_to_cpu(&self) -> bool {
        false
    }
}

struct OnGpu {
    gpu: Gpu,
    /// Those that the settings allow, best first.
    paths: Vec<gpu::Path>,
    path: Mutex<gpu::Path>,
    /// Unset while validation runs on the GPU.
    validator: OnceLock<CpuBackend>,
}

impl OnGpu {
    fn path(&self) -> gpu::Path {
        *self.path.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Backend for OnGpu {
    fn describe(&self) -> String {
        format!("{}, {}", self.gpu.description, self.path())
    }

    fn is_gpu(&self) -> bool {
        true
    }

    fn is_mixed(&self) -> bool {
        self.path().mixed
    }

    fn drop_to_f32(&self, graph: &Graph) -> Result<()> {
        let plain: Vec<_> = self.paths.iter().copied().filter(|path| !path.mixed).collect();
        let path = verify::first_sound_path(&self.gpu, &plain, graph)?;
        *self.path.lock().unwrap_or_else(PoisonError::into_inner) = path;
        Ok(())
    }

    fn fits(&self, graph: &Graph, batch: usize, size: Size) -> bool {
        let usable = USABLE_MEMORY * self.gpu.description.memory.unwrap_or(UNTOLD_MEMORY) as f64;
        let needed = gpu::training_bytes(&self.gpu, self.path(), graph, batch, size.height, size.width);
        needed.is_some_and(|needed| needed as f64 <= usable)
    }

    fn engine(&self, graph: &Graph, state: &State, settings: &EngineSettings) -> Result<Box<dyn Engine>> {
        gpu::trainer(&self.gpu, self.path(), graph, state, settings)
    }

    fn model(&self, graph: &Graph, weights: &Weights) -> Result<Model> {
        match self.validator.get() {
            Some(&validator) => predict::Backend::Cpu(validator).load(graph, weights),
            None => predict::Backend::Gpu(self.gpu.clone().into(), self.path()).load(graph, weights),
        }
    }

    fn move_validation_to_cpu(&self) -> bool {
        self.validator.set(CpuBackend::NdArray).is_ok()
    }
}
