//! What a user of the model gets: detections kept at one threshold, counted against the labels.

use super::results::{CURVE_POINTS, Validation};
use super::{Rules, Tally, pairs, precision};
use crate::geometry::{Detection, Label, Original};

/// Detections and labels, paired at IoU 0.5.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Counts {
    pub found: usize,
    pub missed: usize,
    pub false_alarms: usize,
}

impl Counts {
    pub fn labels(&self) -> usize {
        self.found + self.missed
    }

    /// None without a detection.
    pub fn precision(&self) -> Option<f64> {
        share(self.found, self.found + self.false_alarms)
    }

    /// None without a label.
    pub fn recall(&self) -> Option<f64> {
        share(self.found, self.labels())
    }
}

fn share(part: usize, whole: usize) -> Option<f64> {
    (whole > 0).then(|| part as f64 / whole as f64)
}

/// One class at the common threshold.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ClassDelivery {
    pub counts: Counts,
    /// Where its own F1 is best, if any of its labels is ever found.
    pub best_confidence: Option<f64>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Delivery {
    /// The threshold of all the counts, with three decimals, so that it is the same when it is typed in.
    pub confidence: f64,
    /// Whether F1 is best there. It is not if no threshold finds anything.
    pub is_best: bool,
    pub counts: Counts,
    /// Of every class, by index.
    pub classes: Vec<ClassDelivery>,
    /// The curves over confidence, and the confusion matrix at the threshold.
    pub scored: Box<Validation>,
    /// The arguments of the `detect` that gives these detections.
    pub command: Vec<String>,
}

/// One image's detections, most confident first, and its labels.
pub type Image<'a> = (&'a [Detection<Original>], &'a [Label<Original>]);

/// The detections that `detect` keeps at a threshold.
pub fn above(detections: &[Detection<Original>], confidence: f64) -> &[Detection<Original>] {
    &detections[..detections.partition_point(|detection| detection.score > confidence as f32)]
}

impl Delivery {
    /// `images` hold the detections down to a confidence near 0. `usual` is the threshold if none is best.
    pub fn of(rules: Rules, names: &[String], images: &[Image], usual: f64) -> Self {
        let score = |confusion_confidence| {
            let mut tally = Tally::new(names.len(), rules).confusing_above(confusion_confidence);
            tally.add_all(images);
            tally.score()
        };
        let first = score(1.0);
        let best = first.mean_f1.iter().any(|&f1| f1 > 0.0).then(|| typeable(first.best_confidence));
        let confidence = best.unwrap_or(usual);
        let scored = Validation { names: names.to_vec(), best_confidence: confidence, ..score(confidence as f32) };

        let mut classes = vec![ClassDelivery::default(); names.len()];
        for &(detections, labels) in images {
            let kept = above(detections, confidence);
            labels.iter().for_each(|label| classes[label.class as usize].counts.missed += 1);
            for (detection, pair) in kept.iter().zip(pairs(rules, kept, labels)) {
                let counts = &mut classes[detection.class as usize].counts;
                match pair {
                    Some(_) => (counts.found, counts.missed) = (counts.found + 1, counts.missed - 1),
                    None => counts.false_alarms += 1,
                }
            }
        }
        for class in scored.classes.iter().filter(|class| class.curves.f1.iter().any(|&f1| f1 > 0.0)) {
            let (_, peak) = precision::smoothed_peak(&class.curves.f1.iter().map(|&f1| f1.into()).collect::<Vec<_>>());
            classes[class.class].best_confidence = Some(typeable(peak as f64 / (CURVE_POINTS - 1) as f64));
        }
        let sum = |part: fn(&Counts) -> usize| classes.iter().map(|class| part(&class.counts)).sum();
        let counts =
            Counts { found: sum(|it| it.found), missed: sum(|it| it.missed), false_alarms: sum(|it| it.false_alarms) };
        Self { confidence, is_best: best.is_some(), counts, classes, scored: scored.into(), command: Vec::new() }
    }
}

fn typeable(confidence: f64) -> f64 {
    (confidence * 1000.0).round().max(1.0) / 1000.0
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::geometry::Rect;

    fn label(left: f32, class: u32) -> Label<Original> {
        Label { rect: Rect::new(left, 0.0, left + 10.0, 10.0), class }
    }

    fn found(left: f32, class: u32, score: f32) -> Detection<Original> {
        Detection { rect: label(left, class).rect, score, class }
    }

    fn deliver(detections: &[Detection<Original>], labels: &[Label<Original>]) -> Delivery {
        Delivery::of(Rules::Yolov5, &["a", "b", "c"].map(String::from), &[(detections, labels)], 0.25)
    }

    #[test]
    fn every_figure_is_at_the_one_threshold_and_each_class_has_a_best_of_its_own() {
        let mut detections = vec![found(0.0, 0, 0.9), found(90.0, 2, 0.85), found(20.0, 1, 0.8)];
        detections.extend([found(50.0, 1, 0.7), found(60.0, 1, 0.69), found(70.0, 0, 0.3), found(80.0, 0, 0.29)]);
        let delivery = deliver(&detections, &[label(0.0, 0), label(20.0, 1), label(30.0, 1)]);
        assert!(delivery.is_best && (0.7..0.8).contains(&delivery.confidence), "{}", delivery.confidence);
        assert_eq!(delivery.counts, Counts { found: 2, missed: 1, false_alarms: 1 });
        let confusions: Vec<_> = delivery.scored.confusion.counts.iter().map(|(&cell, &count)| (cell, count)).collect();
        assert_eq!(confusions, [((0, 0), 1), ((1, 1), 1), ((2, 3), 1), ((3, 1), 1)]);
        let own: Vec<_> = delivery.classes.iter().map(|class| class.best_confidence).collect();
        assert!(matches!(own[..], [Some(a), Some(b), None] if a > b), "{own:?}");
    }

    #[test]
    fn a_model_that_finds_nothing_has_no_best_threshold() {
        let delivery = deliver(&[found(50.0, 0, 0.1)], &[label(0.0, 0)]);
        assert_eq!((delivery.is_best, delivery.confidence), (false, 0.25));
        assert_eq!((delivery.counts.precision(), delivery.counts.recall()), (None, Some(0.0)));
    }
}
