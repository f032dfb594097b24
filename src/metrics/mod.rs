//! From detections and labels to figures: matching, precision and recall, AP and the confusion matrix by either of two
//! [`Rules`], and COCO's twelve figures by its own.

pub mod coco;
mod delivery;
mod matching;
mod precision;
pub mod results;
mod rules;

pub use delivery::{Counts, Delivery, above};
pub use matching::{pairs, true_positives};
use precision::{ClassCurves, Scored};
use rayon::prelude::*;
pub use rules::Rules;

use crate::geometry::{Detection, Label, Original};
use crate::metrics::results::{CURVE_POINTS, ClassResult, Confusion, Curves, Metrics, Validation};

/// One image's detections and labels.
type Judged<'a> = (&'a [Detection<Original>], &'a [Label<Original>]);

/// The number of IoU thresholds: 0.5, 0.55 ... 0.95.
const THRESHOLDS: usize = 10;
const CONFUSION_CONFIDENCE: f32 = 0.25;

/// Gathers images, then scores them. Their order only matters between detections of equal confidence.
pub struct Tally {
    rules: Rules,
    images: usize,
    classes: Vec<ClassTally>,
    confusion: Confusion,
}

#[derive(Clone, Default)]
struct ClassTally {
    images: usize,
    instances: usize,
    detections: Vec<Scored>,
}

impl Tally {
    pub fn new(classes: usize, rules: Rules) -> Self {
        let confusion = Confusion { classes, confidence: CONFUSION_CONFIDENCE, ..Confusion::default() };
        Self { rules, images: 0, classes: vec![ClassTally::default(); classes], confusion }
    }

    /// With another confidence than 0.25 for the confusion matrix.
    fn confusing_above(mut self, confidence: f32) -> Self {
        self.confusion.confidence = confidence;
        self
    }

    #[cfg(test)]
    pub fn add(&mut self, detections: &[Detection<Original>], labels: &[Label<Original>]) {
        self.add_matched(detections, true_positives(self.rules, detections, labels), labels);
    }

    /// Adds the images in order, and matches them on all cores. Each one's detections come most confident first.
    pub fn add_all(&mut self, images: &[Judged]) {
        let matched: Vec<_> =
            images.par_iter().map(|(found, labels)| true_positives(self.rules, found, labels)).collect();
        images.iter().zip(matched).for_each(|((found, labels), correct)| self.add_matched(found, correct, labels));
    }

    fn add_matched(&mut self, detections: &[Detection<Original>], correct: Vec<u16>, labels: &[Label<Original>]) {
        self.images += 1;
        for (detection, correct) in detections.iter().zip(correct) {
            self.classes[detection.class as usize].detections.push(Scored { confidence: detection.score, correct });
        }
        let mut present: Vec<u32> = labels.iter().map(|label| label.class).collect();
        present.sort_unstable();
        for group in present.chunk_by(|a, b| a == b) {
            let class = &mut self.classes[group[0] as usize];
            class.images += 1;
            class.instances += group.len();
        }
        matching::add_confusions(self.rules, &mut self.confusion, detections, labels);
    }

    /// Fills in all that follows from boxes alone.
    pub fn score(self) -> Validation {
        let labelled = self.classes.into_par_iter().enumerate().filter(|(_, tally)| tally.instances > 0);
        let (counts, curves): (Vec<_>, Vec<_>) = labelled
            .map(|(class, ClassTally { images, instances, detections })| {
                ((class, images, instances), ClassCurves::new(detections, instances, self.rules))
            })
            .unzip();
        let (mean_f1, best) = precision::best_f1(&curves);
        let classes: Vec<ClassResult> = (counts.into_iter().zip(&curves))
            .map(|((class, images, instances), curves)| {
                let (metrics, curves) = read_at(curves, best);
                ClassResult { class, images, instances, metrics, curves }
            })
            .collect();
        let mean = |figure: fn(&Metrics) -> f64| {
            classes.iter().fold(0.0, |sum, class| sum + figure(&class.metrics)) / classes.len().max(1) as f64
        };
        Validation {
            rules: self.rules,
            images: self.images,
            instances: classes.iter().map(|class| class.instances).sum(),
            metrics: Metrics {
                precision: mean(|metrics| metrics.precision),
                recall: mean(|metrics| metrics.recall),
                map50: mean(|metrics| metrics.map50),
                map50_95: mean(|metrics| metrics.map50_95),
            },
            best_confidence: best as f64 / (CURVE_POINTS - 1) as f64,
            mean_f1: narrow(&mean_f1),
            confusion: self.confusion,
            classes,
            ..Validation::default()
        }
    }
}

fn read_at(class: &ClassCurves, point: usize) -> (Metrics, Curves) {
    let (precision, recall) = (class.precision[point], class.recall[point]);
    let curves = Curves {
        precision: narrow(&class.precision),
        recall: narrow(&class.recall),
        f1: narrow(&class.f1),
        precision_by_recall: narrow(&class.precision_by_recall),
    };
    (Metrics { precision, recall, map50: class.ap50, map50_95: class.ap50_95 }, curves)
}

fn narrow(values: &[f64]) -> Vec<f32> {
    values.iter().map(|&value| value as f32).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::geometry::Rect;

    const RECT: Rect<Original> = Rect::new(0.0, 0.0, 10.0, 10.0);

    #[test]
    fn only_classes_with_labels_are_averaged() {
        let mut tally = Tally::new(3, Rules::Yolov5);
        let found = |class| Detection { rect: RECT, score: 0.9, class };
        tally.add(&[found(0), found(1)], &[Label { rect: RECT, class: 1 }, Label { rect: RECT, class: 2 }]);
        let results = tally.score();
        assert_eq!(results.classes.iter().map(|class| class.class).collect::<Vec<_>>(), [1, 2]);
        assert!((results.metrics.map50 - 0.995 / 2.0).abs() < 1e-12);
    }

    #[test]
    fn a_split_without_labels_scores_zero() {
        let mut tally = Tally::new(1, Rules::Yolov5);
        tally.add(&[Detection { rect: RECT, score: 0.9, class: 0 }], &[]);
        assert_eq!(tally.score().metrics, Metrics::default());
    }
}
