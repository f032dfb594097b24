//! The first lines of a run, and the report that ends it.

use std::path::Path;

use rayon::prelude::*;

use super::pictures::{self, Album, Curve};
use super::{About, Training, html, log, replace_or_explain, table};
use crate::metrics::results::Validation;

/// Logs the first lines of a run.
pub fn introduce(about: &About) {
    tracing::info!("Device:  {}\nDataset: {}\nModel:   {}", about.device, about.dataset, about.model);
}

/// Warns of what is amiss, and prints a validation's table, speed and COCO figures to standard output, and to the log file.
pub fn print_validation(results: &Validation, per_class: bool) {
    results.cautions.iter().for_each(|caution| tracing::warn!("{caution}"));
    log::print(&format!("\n{}", table::text(results, per_class)));
}

/// The same on standard error, for when standard output is taken.
pub fn log_validation(results: &Validation, per_class: bool) {
    results.cautions.iter().for_each(|caution| tracing::warn!("{caution}"));
    tracing::info!("\n{}", table::text(results, per_class).trim_end());
}

/// Writes a validation's pictures, if `plots`, and `report.html`. A failure is only a warning.
pub fn save_validation(folder: &Path, about: &About, results: &Validation, training: Option<&Training>, plots: bool) {
    let figures = if plots { draw(folder, results, training) } else { html::Figures::default() };
    let page = html::page(about, results, training, &figures);
    if let Err(warning) = replace_or_explain(&folder.join("report.html"), page.as_bytes()) {
        tracing::warn!("{warning}");
    }
}

/// The pictures are drawn side by side.
fn draw(folder: &Path, results: &Validation, training: Option<&Training>) -> html::Figures {
    let (album, names, gallery) = (&Album::new(folder), &results.names, &results.gallery);
    let training = training.filter(|training| !training.rows.is_empty());
    let mistakes = |pictures: &[_]| {
        let jpeg = |picture| pictures::encode("jpg", &|| Ok(pictures::mistakes(picture, names))).ok();
        pictures.par_iter().map(jpeg).collect()
    };
    // Whatever depends on a threshold is drawn from `detect`'s detections, so that one threshold runs through all.
    let delivered = results.delivery.as_ref().map_or(results, |delivery| &delivery.scored);
    let source = |curve| if curve == Curve::PrecisionRecall { results } else { delivered };
    let mut figures = html::Figures::default();
    let html::Figures { history, curves, confusion, misses, false_alarms } = &mut figures;
    rayon::scope(|scope| {
        scope.spawn(|_| {
            *confusion = album.add("confusion_matrix.png", &|| Ok(pictures::confusion(&delivered.confusion, names)))
        });
        for (curve, figure) in Curve::ALL.into_iter().zip(curves) {
            scope.spawn(move |_| *figure = album.add(curve.file_name(), &|| pictures::curve(curve, source(curve))));
        }
        if let Some(it) = training {
            scope.spawn(|_| {
                *history = album.add("results.png", &|| pictures::history(&it.columns, &it.rows, it.kept_row()))
            });
        }
        for (index, batch) in gallery.batches.iter().enumerate().filter(|(_, batch)| !batch.is_empty()) {
            for (kind, detections) in [("labels", false), ("pred", true)] {
                let name = format!("val_batch{index}_{kind}.jpg");
                scope.spawn(move |_| {
                    drop(album.add(&name, &|| Ok(pictures::validation_batch(batch, detections, names))))
                });
            }
        }
        (*misses, *false_alarms) = (mistakes(&gallery.misses), mistakes(&gallery.false_alarms));
    });
    figures
}
