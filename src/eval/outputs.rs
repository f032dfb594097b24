//! What a final validation writes for other programs: `metrics.json`, COCO predictions and label files.

use std::path::Path;

use serde::{Serialize, Serializer};

use super::findings::Findings;
use crate::data::{ImageId, Split};
use crate::error::Result;
use crate::files::atomic;
use crate::files::run_folder::RunFolder;
use crate::metrics::coco::{self, Prediction, Truth};
use crate::metrics::results::{COCO_FIGURES, CocoFigures, Metrics, Validation};
use crate::metrics::{Counts, Delivery, Rules};
use crate::predict::LabelFolder;
use crate::predict::files::{distinct_stems, rounded};

/// `metrics.json`. Times are left out, so that equal runs write equal files.
#[derive(Serialize)]
pub struct MetricsFile<'a> {
    #[serde(flatten)]
    metrics: Metrics,
    definition: Rules,
    fitness: f64,
    best_confidence: f64,
    images: usize,
    instances: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    coco: Option<ByKey>,
    classes: Vec<ClassEntry<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    detect: Option<DetectEntry<'a>>,
}

#[derive(Serialize)]
struct DetectEntry<'a> {
    conf_thres: f64,
    images: usize,
    #[serde(flatten)]
    counts: CountsEntry,
    classes: Vec<DetectClassEntry<'a>>,
}

#[derive(Serialize)]
struct DetectClassEntry<'a> {
    class: usize,
    name: &'a str,
    #[serde(flatten)]
    counts: CountsEntry,
    best_conf_thres: Option<f64>,
}

#[derive(Serialize)]
struct CountsEntry {
    found: usize,
    missed: usize,
    false_alarms: usize,
    precision: Option<f64>,
    recall: Option<f64>,
}

impl From<Counts> for CountsEntry {
    fn from(counts: Counts) -> Self {
        let Counts { found, missed, false_alarms } = counts;
        Self { found, missed, false_alarms, precision: counts.precision(), recall: counts.recall() }
    }
}

impl<'a> DetectEntry<'a> {
    fn of(delivery: &Delivery, names: &'a [String]) -> Self {
        let classes = delivery.classes.iter().enumerate().filter(|(_, own)| own.counts != Counts::default());
        let classes = classes.map(|(class, own)| DetectClassEntry {
            class,
            name: &names[class],
            counts: own.counts.into(),
            best_conf_thres: own.best_confidence,
        });
        let (conf_thres, images) = (delivery.confidence, delivery.scored.images);
        Self { conf_thres, images, counts: delivery.counts.into(), classes: classes.collect() }
    }
}

#[derive(Serialize)]
struct ClassEntry<'a> {
    class: usize,
    name: &'a str,
    images: usize,
    instances: usize,
    #[serde(flatten)]
    metrics: Metrics,
}

struct ByKey(CocoFigures);

impl Serialize for ByKey {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(COCO_FIGURES.iter().map(|(key, _)| key).zip(self.0))
    }
}

impl<'a> MetricsFile<'a> {
    pub fn of(results: &'a Validation) -> Self {
        let classes = results.classes.iter().map(|result| ClassEntry {
            class: result.class,
            name: &results.names[result.class],
            images: result.images,
            instances: result.instances,
            metrics: result.metrics,
        });
        Self {
            metrics: results.metrics,
            definition: results.rules,
            fitness: results.rules.fitness(&results.metrics),
            best_confidence: results.best_confidence,
            images: results.images,
            instances: results.instances,
            coco: results.coco.map(ByKey),
            classes: classes.collect(),
            detect: results.delivery.as_ref().map(|delivery| DetectEntry::of(delivery, &results.names)),
        }
    }
}

pub fn write_metrics(path: &Path, results: &Validation) -> Result<()> {
    atomic::replace(path, |out| {
        serde_json::to_writer_pretty(&mut *out, &MetricsFile::of(results))?;
        writeln!(out)
    })
}

/// Every detection as the predictions file has it, rounding included. `image` is the sample's index.
fn predictions<'a>(split: &'a Split, findings: &'a Findings) -> impl Iterator<Item = Prediction> + 'a {
    findings.images.iter().flat_map(move |image| {
        image.clipped(split.samples[image.sample].size).map(move |found| Prediction {
            image: image.sample,
            category: split.category_id(found.class),
            bbox: [found.rect.x1, found.rect.y1, found.rect.width(), found.rect.height()].map(|side| rounded(side, 3)),
            score: rounded(found.score, 5),
        })
    })
}

fn image_ids(split: &Split) -> Vec<ImageId> {
    (0..split.samples.len()).map(|sample| split.image_id(sample)).collect()
}

pub fn write_predictions(path: &Path, split: &Split, findings: &Findings) -> Result<()> {
    #[derive(Serialize)]
    struct Row<'a> {
        image_id: &'a ImageId,
        category_id: i64,
        bbox: [f64; 4],
        score: f64,
    }

    let ids = image_ids(split);
    let rows = predictions(split, findings).map(|row| Row {
        image_id: &ids[row.image],
        category_id: row.category,
        bbox: row.bbox,
        score: row.score,
    });
    // COCO's file has over a million rows, so it is streamed.
    atomic::replace(path, |out| Ok(serde_json::Serializer::new(out).collect_seq(rows)?))
}

/// What pycocotools would make of the predictions file, if the split has COCO annotations.
pub fn coco_figures(split: &Split, findings: &Findings) -> Result<Option<CocoFigures>> {
    let Some(annotations) = split.coco_truth()? else { return Ok(None) };
    let ids = image_ids(split);
    let mut sorted: Vec<&ImageId> = ids.iter().collect();
    sorted.sort_unstable();
    let places: Vec<usize> = ids.iter().map(|id| sorted.partition_point(|&other| other < id)).collect();
    let truths = annotations.iter().map(|annotation| Truth {
        image: places[annotation.image],
        category: annotation.category_id,
        bbox: annotation.bbox,
        area: annotation.area,
        crowd: annotation.crowd,
        id_is_zero: annotation.id == 0,
    });
    let predictions = predictions(split, findings).map(|row| Prediction { image: places[row.image], ..row });
    Ok(Some(coco::figures(&truths.collect::<Vec<_>>(), &predictions.collect::<Vec<_>>())))
}

pub fn write_label_files(folder: &RunFolder, split: &Split, findings: &Findings, with_confidence: bool) -> Result<()> {
    let paths = || split.samples.iter().map(|sample| sample.path.as_path());
    let (stems, labels) = (distinct_stems(paths()), LabelFolder::open(folder, paths(), with_confidence)?);
    for image in &findings.images {
        let size = split.samples[image.sample].size;
        labels.write(&stems[image.sample], &image.clipped(size).collect::<Vec<_>>(), size)?;
    }
    labels.finish();
    Ok(())
}
