//! What `doctor` runs: a matrix product, a training step and inference, on the CPU and on each path of a GPU.

use std::time::{Duration, Instant};

use burn::tensor::{Device, Tensor, TensorData};
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};

use super::guarded;
use super::trial::{Trial, Verdict, synthetic_batch};
use crate::device::{Gpu, Kind};
use crate::error::{Error, Result};
use crate::gpu;
use crate::model::{self, CpuBackend};
use crate::types::batch::Batch;
use crate::types::engine::{Engine, Forward};
use crate::types::graph::Graph;

const TIMED_IMAGES: usize = 4;

pub enum Finding {
    /// What the next findings are about. It comes first, so that a driver that hangs or crashes leaves a trace.
    Begun(String),
    Made(gpu::Path, Result<Measured>),
}

pub struct Measured {
    pub verdict: Verdict,
    /// On the GPU and on the CPU.
    pub seconds: Option<[f64; 2]>,
}

/// Hands over each finding as soon as it is made.
pub fn examine(gpu: &Gpu, graph: &Graph, found: &mut dyn FnMut(Finding)) -> Result<()> {
    let mut on_each_path = |work: String, measure: &dyn Fn(gpu::Path) -> Result<Measured>| {
        found(Finding::Begun(work));
        // The plainest path first: it is the least likely to take the device down.
        for path in gpu::paths(gpu, true, true).into_iter().rev() {
            found(Finding::Made(path, guarded(|| measure(path))));
        }
    };

    // A software adapter would need minutes for what a GPU needs to show its speed.
    let (side, pixels) = if gpu.description.kind == Kind::Software { (256, 32) } else { (1024, 256) };
    let pixels = graph.size_multiple().max(pixels);

    let product = Product::on_cpu(side)?;
    on_each_path(format!("Matrix product, {side} a side"), &|path| product.measure(gpu, path));

    let trial = Trial::new(graph);
    let batch = synthetic_batch(graph, TIMED_IMAGES, pixels, pixels);
    let mut on_cpu = trial.cpu_engine()?;
    let (expected, cpu_seconds) = (trial.run(&mut *on_cpu)?, time_step(&mut *on_cpu, &trial, &batch)?);
    on_each_path(format!("Forward and backward, timed on {TIMED_IMAGES} images of {pixels} px"), &|path| {
        let mut engine = gpu::trainer(gpu, path, graph, &trial.state, &trial.settings)?;
        let verdict = trial.compare(&expected, &trial.run(&mut *engine)?, path.mixed);
        Ok(Measured { verdict, seconds: Some([time_step(&mut *engine, &trial, &batch)?, cpu_seconds]) })
    });

    let weights = trial.inference_weights(&expected);
    let logits = |model: Box<dyn Forward>| -> Result<Vec<f32>> {
        Ok(model.forward(&trial.batch.images)?.into_iter().flatten().flat_map(|level| level.values).collect())
    };
    let expected = logits(model::cpu_forward(CpuBackend::Flex, graph, &weights)?)?;
    on_each_path("Inference".into(), &|path| {
        let found = logits(gpu::inference(gpu, path, graph, &weights)?)?;
        Ok(Measured { verdict: Verdict::forward("the outputs", &expected, &found, path.mixed), seconds: None })
    });
    Ok(())
}

struct Product {
    side: usize,
    factors: [Vec<f32>; 2],
    expected: Vec<f32>,
    cpu_seconds: f64,
}

impl Product {
    fn on_cpu(side: usize) -> Result<Self> {
        let mut random = ChaCha8Rng::seed_from_u64(2);
        // These are exact in f16, and their sums in f32, so only the rounding of the result remains.
        let mut value = |_| f32::from(random.random_range(-64i8..=64)) / 64.0;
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

    fn measure(&self, gpu: &Gpu, path: gpu::Path) -> Result<Measured> {
        let (found, seconds) = gpu::matmul(gpu, path, &self.factors[0], &self.factors[1], [self.side; 3])?;
        if found.len() != self.expected.len() {
            return Err(Error::failed("its result has the wrong size"));
        }
        // Value by value: one wrong result among a million must show.
        let errors = self.expected.iter().zip(found).map(|(&right, found)| (found - right) / right.abs().max(1.0));
        let error = errors.map(f32::abs).max_by(f32::total_cmp).unwrap_or_default().into();
        let verdict = Verdict { what: "the product".into(), error, tolerance: if path.mixed { 2e-3 } else { 1e-5 } };
        Ok(Measured { verdict, seconds: Some([seconds, self.cpu_seconds]) })
    }
}

fn time_step(engine: &mut dyn Engine, trial: &Trial, batch: &Batch) -> Result<f64> {
    engine.restore(&trial.state, &trial.settings)?;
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
