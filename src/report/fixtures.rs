//! Made-up results for this module's tests.

use super::EpochRow;
use crate::metrics::results::{
    CURVE_POINTS, ClassResult, Confusion, Curves, Gallery, Mark, Metrics, Picture, Validation,
};
use crate::metrics::{Counts, Delivery};

/// A run that learns.
pub fn rows(count: usize) -> Vec<EpochRow> {
    let row = |epoch: usize| {
        let rest = 1.0 / (epoch as f32 / 4.0 + 1.1);
        let (train, val) = ([0.1, 0.2, 0.03].map(|loss| loss * rest), [0.11, 0.25, 0.04].map(|loss| loss * rest));
        EpochRow {
            epoch,
            train,
            metrics: metrics(1.0 - f64::from(rest)),
            val,
            lr: [0.01; 3],
            seconds: epoch as f64,
            validated: true,
            outdated: false,
        }
    };
    (0..count).map(row).collect()
}

fn metrics(quality: f64) -> Metrics {
    Metrics { precision: quality * 0.9, recall: quality * 0.8, map50: quality, map50_95: quality * 0.6 }
}

pub fn picture(classes: usize) -> Picture {
    let mark = |left: f32, class: usize, confidence| Mark {
        xyxy: [left, 20.0, left + 30.0, 50.0],
        class: class % classes,
        confidence,
        matched: class == 0,
    };
    Picture {
        path: "images/a.jpg".into(),
        width: 128,
        height: 64,
        pixels: vec![114; 128 * 64 * 3],
        labels: vec![mark(4.0, 0, None), mark(44.0, 1, None)],
        detections: vec![mark(5.0, 0, Some(0.9)), mark(90.0, 2, Some(0.4))],
    }
}

pub fn validation(names: &[&str]) -> Validation {
    let curve = |f: &dyn Fn(f32) -> f32| (0..CURVE_POINTS).map(|i| f(i as f32 / 999.0)).collect::<Vec<_>>();
    let class = |class: usize| {
        let power = 2.0 + (class % 7) as f32 + class as f32 / 20.0;
        let curves = Curves {
            precision: curve(&|x| 1.0 - (1.0 - x).powf(power)),
            recall: curve(&|x| 1.0 - x.powf(power)),
            f1: curve(&|x| (1.0 - (1.0 - x).powf(power)) * (1.0 - x.powf(power))),
            precision_by_recall: curve(&|x| 1.0 - x.powf(power)),
        };
        ClassResult { class, images: 5, instances: 12, metrics: metrics(f64::from(power / (power + 1.0))), curves }
    };
    let (classes, side) = ((0..names.len()).map(class).collect::<Vec<_>>(), names.len() + 1);
    let count = |at: usize| if at / side != at % side { 1 } else { 9 * u32::from(at + 1 < side * side) };
    let pictures = vec![picture(names.len())];
    let results = Validation {
        names: names.iter().map(|&name| name.into()).collect(),
        images: 8,
        instances: 12 * names.len(),
        metrics: metrics(0.7),
        mean_f1: classes[0].curves.f1.clone(),
        classes,
        best_confidence: 0.5,
        confusion: Confusion {
            classes: names.len(),
            confidence: 0.25,
            counts: (0..side * side).map(|at| ((at / side, at % side), count(at))).collect(),
        },
        gallery: Gallery { batches: vec![pictures.clone()], misses: pictures.clone(), false_alarms: pictures },
        ..Validation::default()
    };
    let counts = |times| Counts { found: 9 * times, missed: 3 * times, false_alarms: 3 * times };
    let confusion = Confusion { confidence: 0.612, ..results.confusion.clone() };
    let mut delivery = Delivery {
        confidence: 0.612,
        is_best: true,
        counts: counts(names.len()),
        classes: vec![Default::default(); names.len()],
        scored: Validation { confusion, ..results.clone() }.into(),
        command: vec!["detect".into()],
    };
    delivery.classes.iter_mut().for_each(|class| class.counts = counts(1));
    Validation { delivery: Some(delivery), ..results }
}
