//! What can be asked of a GPU, and the work that answers it. Any of it may crash the process.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::examination::{self, Work};
use super::trial::{Trial, Verdict};
use crate::device::Target;
use crate::error::{ErrorKind, Result};
use crate::families::{Architecture, Spec};
use crate::gpu::{self, Gpu, Kernels, Path, Selection};
use crate::net::engine::Optimizer;

/// How long the search for tiles may go on starting new measurements.
const TILE_BUDGET: Duration = Duration::from_secs(4);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Job {
    /// It includes inference, for validation.
    Training(Optimizer),
    Inference,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Question {
    /// How fast is the path on typical layers, and is it right on them?
    Speed(Path),
    /// Which tiles beat the profile's, and how many repeats pay with them?
    Tiles(Path),
    /// Do these kernels do the job on this model as the CPU does?
    Check(Selection, Spec, Job),
    /// One of `doctor`'s lines.
    Examine(Path, Spec, Work),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Answer {
    /// In FLOP/s.
    Speed(f64),
    Tiles(Selection),
    /// The comparison that came nearest to its limit, and where timed, the seconds on the GPU and on the CPU.
    Passed(String, Option<[f64; 2]>),
    /// What went wrong.
    Failed(String),
}

impl Answer {
    pub(super) fn of(verdict: &Verdict, seconds: Option<[f64; 2]>) -> Self {
        match verdict.passed() {
            true => Self::Passed(verdict.to_string(), seconds),
            false => Self::Failed(format!("it differs from the CPU; {verdict}")),
        }
    }
}

impl Question {
    /// Only a lack of memory is an error, since it says nothing about the kernels.
    pub fn answer(&self, target: &Target) -> Result<Answer> {
        // wgpu reports some faults of a driver by a panic.
        match std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| self.work_out(&Gpu::open(target)?))) {
            Ok(Err(error)) if error.kind() != ErrorKind::OutOfMemory => Ok(Answer::Failed(error.to_string())),
            Ok(result) => result,
            Err(_) => Ok(Answer::Failed("its kernels crashed".into())),
        }
    }

    fn work_out(&self, gpu: &Gpu) -> Result<Answer> {
        match self {
            Self::Speed(path) => gpu::speed(&Kernels::by_rule(gpu, *path)?).map(Answer::Speed),
            Self::Tiles(path) => gpu::fastest_selection(&Kernels::by_rule(gpu, *path)?, TILE_BUDGET).map(Answer::Tiles),
            Self::Check(selection, spec, job) => {
                let (kernels, model) = (Kernels::new(gpu, selection, None)?, Architecture::build(spec, "the model")?);
                let trial = Trial::new(&model);
                let verdict = match *job {
                    Job::Training(optimizer) => trial.check_training(&kernels, &[optimizer])?,
                    Job::Inference => trial.check_inference(&kernels, &trial.expected()?)?,
                };
                Ok(Answer::of(&verdict, None))
            }
            Self::Examine(path, spec, work) => {
                examination::examine(&Kernels::by_rule(gpu, *path)?, &Architecture::build(spec, "the model")?, *work)
            }
        }
    }
}
