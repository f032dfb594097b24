//! The GPU's part of the benchmark.

use super::report::{Check, LayerLine, Line, Report, StepLine, TunedLine};
use super::{Args, Part};
use crate::compute::{Card, Job, Trial, Wish, synthetic_batch, time_step};
use crate::error::Result;
use crate::families::Architecture;
use crate::gpu::Profiler;
use crate::net::engine::Optimizer;
use crate::report::Bar;
use crate::tensor::plain_engine;

/// About how long the pace of training is timed.
const PACE_SECONDS: f64 = 1.0;

pub fn measure(args: &Args, card: &Card, model: &Architecture, report: &mut Report) -> Result<()> {
    let Architecture { spec, graph, .. } = model;
    let job = Job::Training(Optimizer::Sgd);
    let wish = Wish { model: spec.clone(), job, mixed: !args.no_amp, matrix: !args.no_matrix };
    let (mut kernels, _) = card.kernels(&wish, None)?;
    let trial = Trial::new(model);
    let batch = synthetic_batch(model, report.batch_size, report.imgsz, report.imgsz);
    let start = |kernels: &_| Profiler::new(kernels, graph, &trial.state, &trial.settings, &batch);
    if args.tune {
        let bar = Bar::new("tuning");
        let (file, searches) = start(&kernels)?.tune(&|done, total| bar.set(done, total))?;
        drop(bar);
        tracing::info!("Saved the tiles in {}; delete that file to go back to the built-in choices", file.display());
        report.tuning = searches.iter().map(TunedLine::of).collect();
        kernels = card.kernels(&wish, None)?.0;
    }
    report.device = Some(kernels.gpu().description.to_string());
    report.kernels = Some(kernels.path().to_string());
    if args.wants(Part::Burn) {
        let mut engine = plain_engine(card.first.burn_device()?, graph, &trial.state, &trial.settings)?;
        report.burn_step_ms = Some(1e3 * time_step(&mut *engine, &batch)?);
    }
    if !args.wants(Part::Step) && !args.wants(Part::Layers) {
        return Ok(());
    }
    let start_engine = |state: &_, settings: &_| kernels.trainer(graph, state, settings);
    let whole = Check::from(&trial.check_step(&start_engine, kernels.path().mixed)?.0);

    let mut profiler = start(&kernels)?;
    tracing::debug!("launches:\n{}", profiler.launches().join("\n"));
    if args.wants(Part::Step) {
        let cost = profiler.step()?;
        let pace = profiler.pace(&batch, ((PACE_SECONDS / cost.seconds) as usize).clamp(1, 100))?;
        report.step = Some(StepLine {
            line: Line::new("forward, loss and backward", cost, whole),
            images_per_second: report.batch_size as f64 / pace,
            memory_bytes: profiler.memory(),
            bytes_moved: cost.bytes,
            repeats: kernels.repeats(),
        });
    }
    if args.wants(Part::Layers) {
        let layers = profiler.layers()?;
        let phases = profiler.phases(&layers)?.into_iter();
        report.phases =
            phases.map(|it| Line::new(it.name, it.cost, it.difference.map_or(whole, Check::from))).collect();
        report.layers = layers.iter().map(LayerLine::of).collect();
    }
    Ok(())
}
