//! Validating a run's model: after an epoch, and for the final report.

use std::time::Instant;

use super::context::Outcome;
use super::progress::{Record, Snapshot, Stage};
use super::ranks::Ranks;
use super::run::{Folder, Run};
use super::{advice, stop};
use crate::checkpoint;
use crate::error::{Error, ErrorKind, Result};
use crate::eval::{self, Findings, Job, Outputs, Shard};
use crate::families::LossOptions;
use crate::metrics::results::Validation;
use crate::net::weights::Weights;
use crate::predict;
use crate::report::{self, About, Bar, Event, Reporter, Training, Validating};

/// The figures and losses of an epoch's EMA.
pub fn epoch(run: &Run, reporter: &Reporter, ranks: &Ranks, ema: &Weights) -> Result<Validation> {
    let loss = Some(run.network.loss(&LossOptions { validating: true, ..run.loss_options() }, ema));
    let settings = eval::Settings { loss, beside_training: true, ..settings(run) };
    let (began, period, overlaps) = (Instant::now(), run.settings.val_period, !run.settings.image_weights);
    let forecast = |share: f64| {
        reporter.send(Event::Validating(Validating {
            seconds: began.elapsed().as_secs_f64() / share,
            period,
            overlaps,
        }))
    };
    with_findings(run, ranks, ema, &settings, &forecast, |job, findings| Ok(job.summarize(findings)))
}

/// Strips `best.mpk`, validates what is then on disk, writes the reports, and marks `last.mpk` as finished.
pub fn final_report(
    run: &Run,
    folder: &Folder,
    about: &About,
    training: Training,
    last: &Snapshot,
    mut record: Record,
) -> Result<Outcome> {
    let (ranks, best) = (run.context.ranks, folder.checkpoint("best"));
    let mut weights = last.state.ema.clone();
    if let Some(folder) = folder.held() {
        match checkpoint::load(&best) {
            Ok(found) => weights = found.weights,
            Err(error) => {
                tracing::warn!("{error}\nThe last epoch's model takes its place.");
                let row = record.rows.last().filter(|row| row.validated && !row.outdated);
                record.kept_fitness = row.map(|row| run.recipe.rules.fitness(&row.metrics));
                record.kept_epoch = record.rows.len().checked_sub(1);
            }
        }
        run.save_stripped(folder, &weights, None)?;
        weights = checkpoint::load(&best)?.weights;
        crate::net::params::check_weights(&run.network.graph, &weights, best.display())?;
    }
    weights.values_mut().try_for_each(|tensor| ranks.follow(&mut tensor.values))?;

    tracing::info!("Validating {}", best.display());
    let is_coco = run.feed.validation.source.split.is_coco;
    let mut settings = settings(run);
    if is_coco {
        settings.iou_thres = run.recipe.final_coco_nms_iou;
    }
    let predictions = (is_coco || run.settings.save_json).then(|| "best".to_owned());
    let model_flags = vec!["--weights".into(), best.to_string_lossy().into()];
    let outputs = Outputs { model_flags, gallery: run.draws(), predictions, ..Outputs::default() };
    let results = with_findings(run, ranks, &weights, &settings, &|_| (), |job, findings| match folder.held() {
        Some(folder) => job.conclude(findings, folder, &outputs),
        None => Ok(job.summarize(findings)),
    })?;
    if let Some((folder, delivery)) = folder.held().zip(results.delivery.as_ref().filter(|it| it.is_best)) {
        run.save_stripped(folder, &weights, Some(delivery.confidence as f32))?;
    }
    if let Some(path) = folder.writable() {
        report::print_validation(&results, true);
        let training = Training { kept_epoch: record.kept_epoch, ..training };
        report::save_validation(path, about, &results, Some(&training), run.draws());
    }
    if record.has_learned_nothing(run.recipe.rules) {
        advice::warn_of_zero_map(record.rows.len());
    }
    run.save("last", last, &Record { stage: Stage::Finished, reported: results.metrics, ..record })?;
    tracing::info!("Finished. The best model is {}", best.display());
    Ok(Outcome { folder: folder.path.clone(), metrics: results.metrics })
}

fn settings(run: &Run) -> eval::Settings {
    let threads = run.context.ranks.share_of(predict::cores());
    let max_det = run.settings.max_det.unwrap_or_else(|| eval::max_det_for(&run.feed.validation.source.split));
    eval::Settings { single_cls: run.settings.single_cls, threads, max_det, ..eval::Settings::by(run.recipe.rules) }
}

/// Has each rank go through its share of the images, and hands `then` the findings of all. `progress` hears
/// how much of that share is done.
fn with_findings<T>(
    run: &Run,
    ranks: &Ranks,
    weights: &Weights,
    settings: &eval::Settings,
    progress: &(dyn Fn(f64) + Sync),
    then: impl FnOnce(Job, &Findings) -> Result<T>,
) -> Result<T> {
    let (set, names) = (&run.feed.validation, &run.network.names[..]);
    let attempt = || {
        let (model, bar) = (run.backend.model(&run.network, weights)?, Bar::new("validating"));
        let shard = Shard { rank: ranks.rank, ranks: ranks.count };
        let job = Job { model: &model, set, names, settings };
        let findings = job.run(shard, run.context.stop.flag(), &|done, total| {
            bar.set(done, total);
            if done > 0 {
                progress(done as f64 / total as f64);
            }
        })?;
        Ok((model, findings))
    };
    let own = attempt().or_else(|error: Error| match error.kind() {
        ErrorKind::OutOfMemory if run.backend.move_validation_to_cpu() => {
            tracing::warn!("the GPU has no room to validate ({error}); validating on the CPU from now on");
            attempt()
        }
        _ => Err(error),
    });
    let own = match own {
        Err(error) if error.kind() != ErrorKind::Interrupted => return Err(error),
        own => own.ok(),
    };
    // A rank that was stopped must not leave the others waiting for its findings.
    let (Some((model, mut findings)), [false]) = ranks.any([own.is_none()]).map(|stopped| (own, stopped))? else {
        return Err(stop::interrupted());
    };
    if ranks.count > 1 {
        let parts = ranks.gather(serde_bytes::ByteBuf::from(findings.to_bytes()))?;
        findings = Findings::merge(parts.iter().map(|part| Findings::from_bytes(part)).collect::<Result<_>>()?);
    }
    let job = Job { model: &model, set, names, settings };
    job.check(&findings)?;
    then(job, &findings)
}
