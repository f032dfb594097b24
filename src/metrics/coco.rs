//! COCO's twelve standard figures for boxes, as pycocotools computes them.
//!
//! They differ from YOLOv5's: a detection whose best label is taken gets a second choice, crowd regions and labels
//! of another size excuse detections, and precision is read in steps instead of interpolated.

use std::collections::BTreeMap;

use rayon::prelude::*;

use super::THRESHOLDS;
use super::precision::{grid, keep_best_from_here_on};
use crate::metrics::results::CocoFigures;

/// An annotation. Boxes here are left, top, width, height.
#[derive(Clone, Copy, Debug)]
pub struct Truth {
    /// Any number that orders the images as their ids do; it breaks ties between scores.
    pub image: usize,
    pub category: i64,
    pub bbox: [f64; 4],
    pub area: f64,
    pub crowd: bool,
    /// pycocotools writes "no match" as id 0, so it counts a match with the annotation of that id as a false alarm.
    /// Kept, because the point of these figures is to agree with it.
    pub id_is_zero: bool,
}

/// A row of the predictions file.
#[derive(Clone, Copy, Debug)]
pub struct Prediction {
    pub image: usize,
    pub category: i64,
    pub bbox: [f64; 4],
    pub score: f64,
}

/// Area limits, both inclusive: all, small, medium, large.
const SIZES: [(f64, f64); 4] = [(0.0, 1e10), (0.0, 1024.0), (1024.0, 9216.0), (9216.0, 1e10)];
/// Detections that count, per image and category.
pub const LIMIT: usize = 100;

/// One category's annotations and predictions in one image.
#[derive(Default)]
struct Scene<'a> {
    truths: Vec<&'a Truth>,
    predictions: Vec<&'a Prediction>,
}

/// What became of a prediction. The masks hold a bit per IoU threshold.
struct Verdict {
    score: f64,
    /// Its place in its scene, best first.
    rank: usize,
    hit: u16,
    excused: u16,
}

/// One category's values at each IoU threshold.
type ByThreshold = [f64; THRESHOLDS];

struct Scores {
    precision: ByThreshold,
    /// With 1, 10 and 100 detections.
    recall: [ByThreshold; 3],
}

pub fn figures(truths: &[Truth], predictions: &[Prediction]) -> CocoFigures {
    let mut categories: BTreeMap<i64, BTreeMap<usize, Scene>> = BTreeMap::new();
    for truth in truths {
        categories.entry(truth.category).or_default().entry(truth.image).or_default().truths.push(truth);
    }
    for prediction in predictions {
        if let Some(scenes) = categories.get_mut(&prediction.category) {
            scenes.entry(prediction.image).or_default().predictions.push(prediction);
        }
    }
    // [category][size]
    let scores: Vec<[Option<Scores>; 4]> = categories.into_par_iter().map(|(_, scenes)| score(scenes)).collect();
    let mean = |size: usize, pick: &dyn Fn(&Scores) -> &[f64]| {
        let values: Vec<f64> = scores.iter().flat_map(|sizes| &sizes[size]).flat_map(pick).copied().collect();
        if values.is_empty() { -1.0 } else { values.iter().sum::<f64>() / values.len() as f64 }
    };
    let ap = |size| mean(size, &|scores| &scores.precision);
    let ap_at = |threshold: usize| mean(0, &|scores| &scores.precision[threshold..=threshold]);
    let ar = |size, limit: usize| mean(size, &|scores| &scores.recall[limit]);
    [ap(0), ap_at(0), ap_at(5), ap(1), ap(2), ap(3), ar(0, 0), ar(0, 1), ar(0, 2), ar(1, 2), ar(2, 2), ar(3, 2)]
}

/// Scores one category at each size that it has annotations of.
fn score(mut scenes: BTreeMap<usize, Scene>) -> [Option<Scores>; 4] {
    for scene in scenes.values_mut() {
        scene.predictions.sort_by(|a, b| b.score.total_cmp(&a.score));
        scene.predictions.truncate(LIMIT);
    }
    SIZES.map(|size| {
        let wanted = scenes.values().flat_map(|scene| &scene.truths).filter(|truth| counts(truth, size)).count();
        if wanted == 0 {
            return None;
        }
        let mut verdicts: Vec<Verdict> = scenes.values().flat_map(|scene| judge(scene, size)).collect();
        verdicts.sort_by(|a, b| b.score.total_cmp(&a.score));
        let recall = [1, 10, LIMIT].map(|limit| {
            std::array::from_fn(|threshold| {
                let hits = counted(&verdicts, threshold).filter(|&(verdict, hit)| hit && verdict.rank < limit);
                hits.count() as f64 / wanted as f64
            })
        });
        let precision = std::array::from_fn(|threshold| average_precision(&verdicts, threshold, wanted));
        Some(Scores { precision, recall })
    })
}

fn within(area: f64, (least, most): (f64, f64)) -> bool {
    (least..=most).contains(&area)
}

fn counts(truth: &Truth, size: (f64, f64)) -> bool {
    !truth.crowd && within(truth.area, size)
}

/// The verdicts that are not excused at a threshold, each with whether it is a hit.
fn counted(verdicts: &[Verdict], threshold: usize) -> impl Iterator<Item = (&Verdict, bool)> {
    let kept = verdicts.iter().filter(move |verdict| verdict.excused >> threshold & 1 == 0);
    kept.map(move |verdict| (verdict, verdict.hit >> threshold & 1 == 1))
}

/// Matches a scene's predictions, best first, each to the free annotation that it overlaps most.
fn judge(scene: &Scene, size: (f64, f64)) -> Vec<Verdict> {
    let mut taken = vec![0u16; scene.truths.len()];
    let mut overlaps = Vec::new();
    let mut verdicts = Vec::with_capacity(scene.predictions.len());
    for (rank, prediction) in scene.predictions.iter().enumerate() {
        overlaps.clear();
        let all = scene.truths.iter().map(|truth| overlap(&prediction.bbox, truth)).enumerate();
        overlaps.extend(all.filter(|&(_, iou)| iou >= 0.5));
        let other_size = !within(prediction.bbox[2] * prediction.bbox[3], size);
        let mut verdict = Verdict { score: prediction.score, rank, hit: 0, excused: 0 };
        for threshold in 0..THRESHOLDS {
            let (bit, least) = (1 << threshold, threshold as f64 * ((0.95 - 0.5) / 9.0) + 0.5);
            let free = |index: usize| scene.truths[index].crowd || taken[index] & bit == 0;
            let wanted = |index: usize| counts(scene.truths[index], size);
            // An annotation that counts beats one that does not, whatever the overlap. Of equals, the last wins.
            let best = (overlaps.iter().filter(|&&(index, iou)| iou >= least && free(index)))
                .max_by(|a, b| wanted(a.0).cmp(&wanted(b.0)).then(a.1.total_cmp(&b.1)))
                .map(|&(index, _)| index);
            let hit = best.is_some_and(|index| !scene.truths[index].id_is_zero);
            if best.is_some_and(|index| !wanted(index)) || (!hit && other_size) {
                verdict.excused |= bit;
            } else if hit {
                verdict.hit |= bit;
            }
            if let Some(index) = best {
                taken[index] |= bit;
            }
        }
        verdicts.push(verdict);
    }
    verdicts
}

/// IoU, or against a crowd the share of the prediction that lies inside it.
fn overlap(bbox: &[f64; 4], truth: &Truth) -> f64 {
    let other = &truth.bbox;
    let side = |i: usize| (bbox[i] + bbox[i + 2]).min(other[i] + other[i + 2]) - bbox[i].max(other[i]);
    let (width, height) = (side(0), side(1));
    if width <= 0.0 || height <= 0.0 {
        return 0.0;
    }
    let (shared, own) = (width * height, bbox[2] * bbox[3]);
    shared / if truth.crowd { own } else { own + other[2] * other[3] - shared }
}

/// The mean, over 101 recalls, of the best precision at that recall or beyond.
fn average_precision(verdicts: &[Verdict], threshold: usize, wanted: usize) -> f64 {
    // Precision peaks at hits, so the other points can be left out.
    let ranks = counted(verdicts, threshold).enumerate().filter(|(_, (_, hit))| *hit).map(|(rank, _)| rank + 1);
    let points = ranks.zip(1u32..).map(|(rank, hits)| (f64::from(hits) / wanted as f64, f64::from(hits) / rank as f64));
    let (recall, mut precision): (Vec<f64>, Vec<f64>) = points.unzip();
    keep_best_from_here_on(&mut precision);
    let at = |least: f64| precision.get(recall.partition_point(|&reached| reached < least)).copied().unwrap_or(0.0);
    grid(101).map(at).sum::<f64>() / 101.0
}

#[cfg(test)]
mod tests {
    use super::*;

    const BOX: [f64; 4] = [0.0, 0.0, 20.0, 20.0];
    const TRUTH: Truth = Truth { image: 0, category: 1, bbox: BOX, area: 400.0, crowd: false, id_is_zero: false };
    const FOUND: Prediction = Prediction { image: 0, category: 1, bbox: BOX, score: 0.5 };

    #[test]
    fn sizes_without_annotations_are_minus_one() {
        assert_eq!(figures(&[TRUTH], &[FOUND]), [1.0, 1.0, 1.0, 1.0, -1.0, -1.0, 1.0, 1.0, 1.0, 1.0, -1.0, -1.0]);
    }

    #[test]
    fn a_crowd_excuses_any_number_of_detections_inside_it() {
        let inside = |left| Prediction { bbox: [left, 110.0, 20.0, 20.0], score: 0.9, ..FOUND };
        let predictions = [inside(110.0), inside(150.0), FOUND];
        let crowd = Truth { bbox: [100.0; 4], area: 1e4, crowd: true, ..TRUTH };
        assert_eq!(figures(&[TRUTH, crowd], &predictions)[0], 1.0);
        assert!((figures(&[TRUTH], &predictions)[0] - 1.0 / 3.0).abs() < 1e-12);
    }

    #[test]
    fn the_annotation_with_id_zero_is_never_found() {
        assert_eq!(figures(&[Truth { id_is_zero: true, ..TRUTH }], &[FOUND])[0], 0.0);
    }
}
