//! What `doctor` runs: a matrix product, a training step and inference, on the CPU and on each path of a GPU.

use std::time::{Duration, Instant};

use burn::tensor::{Device, Tensor, TensorData};
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};

use serde::{Deserialize, Serialize};

use super::question::Answer;
use super::trial::{Trial, Verdict, synthetic_batch};
use crate::device::Target;
use crate::error::{Error, Result};
use crate::families::Architecture;
use crate::gpu::Kernels;
use crate::net::batch::Batch;
use crate::net::engine::{Engine, Optimizer};
use crate::net::graph::Graph;

const TIMED_IMAGES: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Work {
    Product,
    Step,
    Inference,
}

/// The side of the matrices and of the timed images. A software adapter would need minutes for a GPU's.
fn sides(target: &Target, graph: &Graph) -> (usize, usize) {
    let (side, pixels) = if target.is_software() { (256, 32) } else { (1024, 256) };
    (side, graph.size_multiple().max(pixels))
}

impl Work {
    pub const ALL: [Self; 3] = [Self::Product, Self::Step, Self::Inference];

    pub fn title(self, target: &Target, graph: &Graph) -> String {
        let (side, pixels) = sides(target, graph);
        match self {
            Self::Product => format!("Matrix product, {side} a side"),
            Self::Step => format!("Forward and backward, timed on {TIMED_IMAGES} images of {pixels} px"),
            Self::Inference => "Inference".into(),
        }
    }
}

pub fn examine(kernels: &Kernels, model: &Architecture, work: Work) -> Result<Answer> {
    let graph = &model.graph;
    let (side, pixels) = sides(kernels.gpu(), graph);
    match work {
        Work::Product => Product::on_cpu(side, if kernels.packs() { 4 } else { 64 })?.measure(kernels),
        Work::Step => {
            let (trial, batch) = (Trial::new(model), synthetic_batch(model, TIMED_IMAGES, pixels, pixels));
            let verdict = trial.check_training(kernels, &Optimizer::ALL)?;
            let on_gpu = time_step(&mut *kernels.trainer(graph, &trial.state, &trial.settings)?, &batch)?;
            Ok(Answer::of(&verdict, Some([on_gpu, time_step(&mut *trial.cpu_engine()?, &batch)?])))
        }
        Work::Inference => {
            let trial = Trial::new(model);
            Ok(Answer::of(&trial.check_inference(kernels, &trial.expected()?)?, None))
        }
    }
}

struct Product {
    side: usize,
    factors: [Vec<f32>; 2],
    expected: Vec<f32>,
    cpu_seconds: f64,
}

impl Product {
    /// The factors are multiples of one over `steps`.
    fn on_cpu(side: usize, steps: i8) -> Result<Self> {
        let mut random = ChaCha8Rng::seed_from_u64(2);
        // These are exact in f16, and so are their sums, so only the rounding of the result remains.
        let mut value = |_| f32::from(random.random_range(-steps..=steps)) / f32::from(steps);
        let factors = [(); 2].map(|()| (0..side * side).map(&mut value).collect::<Vec<_>>());
        let tensor = |values| Tensor::<2>::from_data(TensorData::new(values, [side; 2]), &Device::flex());
        let [left, right] = factors.clone().map(tensor);
        let multiply = || left.clone().matmul(right.clone().transpose()).into_data();
        let cpu_seconds = time(&mut || {
            multiply();
            Ok(())
        })?;
        Ok(Self { side, expected: multiply().iter::<f32>().collect(), factors, cpu_seconds })
    }

    fn measure(&self, kernels: &Kernels) -> Result<Answer> {
        let (found, seconds) = kernels.matmul(&self.factors[0], &self.factors[1], [self.side; 3])?;
        if found.len() != self.expected.len() {
            return Err(Error::failed("its result has the wrong size"));
        }
        // Value by value: one wrong result among a million must show.
        let errors = self.expected.iter().zip(found).map(|(&right, found)| (found - right) / right.abs().max(1.0));
        let error = errors.map(f32::abs).max_by(f32::total_cmp).unwrap_or_default().into();
        let verdict =
            Verdict { what: "the product".into(), error, tolerance: if kernels.path().mixed { 2e-3 } else { 1e-5 } };
        Ok(Answer::of(&verdict, Some([seconds, self.cpu_seconds])))
    }
}

/// The seconds of a forward and backward pass.
pub fn time_step(engine: &mut dyn Engine, batch: &Batch) -> Result<f64> {
    time(&mut || {
        engine.accumulate(batch)?;
        engine.take_losses(true).map(drop)
    })
}

/// The fastest of at least two runs, since the first one prepares.
fn time(work: &mut dyn FnMut() -> Result<()>) -> Result<f64> {
    work()?;
    let (began, mut fastest) = (Instant::now(), f64::INFINITY);
    while fastest.is_infinite() || began.elapsed() < Duration::from_millis(200) {
        let start = Instant::now();
        work()?;
        fastest = fastest.min(start.elapsed().as_secs_f64());
    }
    Ok(fastest)
}
