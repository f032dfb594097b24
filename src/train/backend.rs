//! What a run computes on: makes its engines and the models that validate.

use std::path::Path;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use serde::{Deserialize, Serialize};

use super::settings::{Settings, ValDevice};
use crate::compute::{self, Card, Chosen, Compute, Job, Wish};
use crate::error::Result;
use crate::families::{self, Architecture, LossOptions, Spec};
use crate::files::atomic;
use crate::geometry::Size;
use crate::gpu::Kernels;
use crate::net::engine::{Engine, State};
use crate::net::graph::Graph;
use crate::net::weights::Weights;
use crate::predict::{self, Model};
use crate::tensor::CpuBackend;

/// The share of the memory budget that training may fill. The driver and validation on the GPU need the rest.
const USABLE_MEMORY: f64 = 0.85;
/// Assumed of a GPU whose API does not tell.
const UNTOLD_MEMORY: u64 = 4 << 30;
/// The file of [`Kept`] in a run's folder.
const KEPT: &str = "kernels.json";

/// What a run chose on its GPU. Resuming on the same device chooses the same, so that the results stay the same.
#[derive(Serialize, Deserialize)]
pub struct Kept {
    chosen: Chosen,
    /// The images that were taken at a time, if the batch did not fit.
    limit: Option<usize>,
}

impl Kept {
    pub fn load(folder: &Path) -> Option<Self> {
        serde_json::from_slice(&std::fs::read(folder.join(KEPT)).ok()?).ok()
    }
}

pub trait Backend: Sync {
    /// The device, API and precision, in words.
    fn describe(&self) -> String;

    fn is_gpu(&self) -> bool;

    fn is_mixed(&self) -> bool;

    /// Makes later engines and models compute in f32.
    fn drop_to_f32(&self) -> Result<()>;

    /// How many of so many images are predicted to fit in memory at once. At least one.
    fn room_for(&self, model: &Architecture, images: usize, size: Size) -> usize;

    /// The most images that an automatic batch takes.
    fn largest_useful_batch(&self) -> usize;

    /// Writes what a resumed run should choose again into the run's folder.
    fn keep(&self, _folder: &Path, _limit: Option<usize>) -> Result<()> {
        Ok(())
    }

    /// Makes later runs on this device more careful.
    fn note_lost_device(&self) {}

    fn engine(&self, graph: &Graph, state: &State, settings: &families::Settings) -> Result<Box<dyn Engine>>;

    /// A copy of `weights` to validate.
    fn model(&self, model: &Architecture, weights: &Weights) -> Result<Model>;

    /// Makes later models run on the CPU, and returns whether they did not before.
    fn move_validation_to_cpu(&self) -> bool;
}

/// Where a run validates that has no GPU kernels of ours.
pub fn cpu_validator(settings: &Settings) -> CpuBackend {
    match settings.val_device {
        ValDevice::Ndarray => CpuBackend::NdArray,
        ValDevice::Flex => CpuBackend::Flex,
        ValDevice::Gpu => {
            tracing::warn!("--val-device gpu is ignored, because the run is not on a GPU with our own kernels");
            CpuBackend::NdArray
        }
    }
}

/// A backend on `compute`. On a GPU it takes the fastest path whose kernels agree with the CPU for this model.
pub fn open(compute: &Compute, settings: &Settings, model: &Spec, kept: Option<Kept>) -> Result<Box<dyn Backend>> {
    let validator = (settings.val_device != ValDevice::Gpu).then(|| cpu_validator(settings));
    match compute {
        Compute::Cpu => Ok(Box::new(OnCpu { validator: cpu_validator(settings) })),
        Compute::Gpu(card) => {
            let job = Job::Training(settings.optimizer);
            let wish = Wish { model: model.clone(), job, mixed: !settings.no_amp, matrix: !settings.no_matrix };
            let (kernels, chosen) = card.kernels(&wish, kept.as_ref().map(|kept| &kept.chosen))?;
            Ok(Box::new(OnGpu {
                card: Card::clone(card),
                wish,
                budget: kernels.gpu().memory_budget().unwrap_or(UNTOLD_MEMORY),
                limit: kept.filter(|kept| kept.chosen == chosen).and_then(|kept| kept.limit),
                kernels: Mutex::new((kernels, chosen)),
                validator: validator.map_or_else(OnceLock::new, OnceLock::from),
            }))
        }
    }
}

struct OnCpu {
    validator: CpuBackend,
}

impl Backend for OnCpu {
    fn describe(&self) -> String {
        "CPU, f32".into()
    }

    fn is_gpu(&self) -> bool {
        false
    }

    fn is_mixed(&self) -> bool {
        false
    }

    fn drop_to_f32(&self) -> Result<()> {
        Ok(())
    }

    fn room_for(&self, _: &Architecture, images: usize, _: Size) -> usize {
        images
    }

    /// A larger batch is no faster on the CPU, and running out of host memory cannot be recovered from.
    fn largest_useful_batch(&self) -> usize {
        Settings::default().batch()
    }

    fn engine(&self, graph: &Graph, state: &State, settings: &families::Settings) -> Result<Box<dyn Engine>> {
        crate::tensor::cpu_engine(graph, state, settings)
    }

    fn model(&self, model: &Architecture, weights: &Weights) -> Result<Model> {
        predict::Backend::Cpu(self.validator).load(model, weights)
    }

    fn move_validation_to_cpu(&self) -> bool {
        false
    }
}

struct OnGpu {
    card: Card,
    wish: Wish,
    /// Bytes that were free when the run began.
    budget: u64,
    /// The images that the run's earlier part took at a time, if not all.
    limit: Option<usize>,
    kernels: Mutex<(Kernels, Chosen)>,
    /// Unset while validation runs on the GPU.
    validator: OnceLock<CpuBackend>,
}

impl OnGpu {
    fn chosen(&self) -> MutexGuard<'_, (Kernels, Chosen)> {
        self.kernels.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn kernels(&self) -> Kernels {
        self.chosen().0.clone()
    }
}

impl Backend for OnGpu {
    fn describe(&self) -> String {
        let kernels = self.kernels();
        format!("{}, {}", kernels.gpu().description, kernels.path())
    }

    fn is_gpu(&self) -> bool {
        true
    }

    fn is_mixed(&self) -> bool {
        self.kernels().path().mixed
    }

    fn drop_to_f32(&self) -> Result<()> {
        let plain = self.card.kernels(&Wish { mixed: false, ..self.wish.clone() }, None)?;
        *self.chosen() = plain;
        Ok(())
    }

    fn room_for(&self, model: &Architecture, images: usize, size: Size) -> usize {
        let (kernels, usable) = (self.kernels(), USABLE_MEMORY * self.budget as f64);
        // Any weights will do for the sizes, so only those that the loss reads are made.
        let settings =
            families::Settings::new(model.loss(&LossOptions::default(), &crate::net::params::buffers(&model.graph)));
        let fits = |&count: &usize| {
            kernels
                .training_bytes(&model.graph, &settings, [count, size.height, size.width])
                .is_some_and(|needed| needed as f64 <= usable)
        };
        Vec::from_iter(1..=images.min(self.limit.unwrap_or(usize::MAX))).partition_point(fits).max(1)
    }

    /// An integrated GPU is busy with few images, and takes their memory from the loader.
    fn largest_useful_batch(&self) -> usize {
        if self.kernels().gpu().profile.shares_host_memory() { 32 } else { 1024 }
    }

    fn keep(&self, folder: &Path, limit: Option<usize>) -> Result<()> {
        let kept = Kept { chosen: self.chosen().1.clone(), limit };
        atomic::replace(&folder.join(KEPT), |out| Ok(serde_json::to_writer_pretty(out, &kept)?))
    }

    fn note_lost_device(&self) {
        compute::note_lost_device(self.kernels().gpu());
        tracing::warn!(
            "a watchdog may have reset the GPU, so from the next start on it gets its work in smaller pieces"
        );
    }

    fn engine(&self, graph: &Graph, state: &State, settings: &families::Settings) -> Result<Box<dyn Engine>> {
        self.kernels().trainer(graph, state, settings)
    }

    fn model(&self, model: &Architecture, weights: &Weights) -> Result<Model> {
        match self.validator.get() {
            Some(&validator) => predict::Backend::Cpu(validator).load(model, weights),
            None => predict::Backend::Gpu(self.kernels().into()).load(model, weights),
        }
    }

    fn move_validation_to_cpu(&self) -> bool {
        self.validator.set(CpuBackend::NdArray).is_ok()
    }
}
