//! The CPU's part of the benchmark: the loader, and inference as validation runs it.

use std::path::Path;
use std::time::{Duration, Instant};

use super::report::{Check, Rate};
use crate::compute::{Trial, Verdict, synthetic_batch};
use crate::data::{DataConfig, Dataset, ImageSource, Loader, LoaderSettings, Pipeline, ScanOptions, Task};
use crate::error::Result;
use crate::families::Architecture;
use crate::net::batch::Logits;
use crate::net::graph::Graph;
use crate::tensor::{self, CpuBackend};

const DURATION: Duration = Duration::from_secs(3);
/// The cached loader gets the images that fit in this, which is far more than a CPU's caches hold.
const CACHED_BYTES: usize = 256 << 20;

/// Calls a second of `work`, after as many as it takes to fill caches and drain queues.
fn rate(warm_up: usize, mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    (0..warm_up).try_for_each(|_| work())?;
    let (start, mut calls) = (Instant::now(), 0);
    while start.elapsed() < DURATION {
        work()?;
        calls += 1;
    }
    Ok(f64::from(calls) / start.elapsed().as_secs_f64())
}

/// Default augmentation: with every image read and decoded from disk, and with every image cached.
pub fn loader(data: &Path, graph: &Graph, batch_size: usize, side: usize) -> Result<[Rate; 2]> {
    let dataset = Dataset::load(&DataConfig::open(data)?, &[Task::Train], &ScanOptions::default(), &|_, _, _| ())?;
    let split = dataset.split(Task::Train);
    let source = ImageSource::for_training(split, side, Pipeline::default());
    let count = (CACHED_BYTES / (3 * side * side)).clamp(1, split.samples.len());
    let cached = source.first_in_memory(count);
    Ok([loader_rate(source, graph, batch_size)?, loader_rate(cached, graph, batch_size)?])
}

fn loader_rate(source: ImageSource, graph: &Graph, batch_size: usize) -> Result<Rate> {
    let settings = LoaderSettings { batch_size, stride: graph.size_multiple(), ..LoaderSettings::default() };
    let (threads, mut loader) = (settings.workers, Loader::start(source.into(), settings, 0, 0));
    let (mut batches, mut images) = (0, 0);
    let per_second = rate(4, || {
        let batch = loader.next_batch()?;
        (batches, images) = (batches + 1, images + batch.images.count);
        loader.recycle(batch);
        Ok(())
    })?;
    Ok(Rate { images_per_second: per_second * images as f64 / f64::from(batches), threads, check: None })
}

/// One image per thread, on every core.
pub fn inference(model: &Architecture, side: usize) -> Result<Rate> {
    let (trial, deployed) = (Trial::new(model), model.for_inference(false));
    let graph = &deployed.as_ref().unwrap_or(model).graph;
    let weights = trial.inference_weights(&trial.run(&mut *trial.cpu_engine()?)?);
    let network = tensor::cpu_forward(CpuBackend::NdArray, graph, &weights)?;
    let flat = |images: Vec<Vec<Logits>>| images.into_iter().flatten().flat_map(|it| it.values).collect::<Vec<_>>();
    let expected = flat(tensor::plain_forward(graph, &weights, &trial.batch.images)?);
    let verdict = Verdict::forward("the outputs", &expected, &flat(network.forward(&trial.batch.images)?), false);

    let (threads, image) = (rayon::current_num_threads(), synthetic_batch(model, 1, side, side).images);
    let rates = rayon::broadcast(|_| rate(1, || network.forward(&image).map(drop)));
    Ok(Rate { images_per_second: rates.into_iter().sum::<Result<f64>>()?, threads, check: Some(Check::from(&verdict)) })
}
