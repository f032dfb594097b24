//! Precision, recall and average precision of one class, and the confidence at which all classes are read.

use super::Rules;
use crate::metrics::results::CURVE_POINTS;

/// A detection, reduced to what its class's curves need.
#[derive(Clone, Copy)]
pub struct Scored {
    pub confidence: f32,
    /// Bit `i` is set if it is a true positive at the `i`th IoU threshold.
    pub correct: u16,
}

/// One class's results. The curves are at IoU 0.5; see [`Curves`](crate::metrics::results::Curves).
pub struct ClassCurves {
    pub ap50: f64,
    pub ap50_95: f64,
    pub precision: Vec<f64>,
    pub recall: Vec<f64>,
    pub f1: Vec<f64>,
    pub precision_by_recall: Vec<f64>,
}

impl ClassCurves {
    /// `labels` is not zero. Tied confidences keep their order.
    pub fn new(mut detections: Vec<Scored>, labels: usize, rules: Rules) -> Self {
        if detections.is_empty() {
            let zeros = || vec![0.0; CURVE_POINTS];
            let (precision, recall, f1, precision_by_recall) = (zeros(), zeros(), zeros(), zeros());
            return Self { ap50: 0.0, ap50_95: 0.0, precision, recall, f1, precision_by_recall };
        }
        detections.sort_by(|a, b| b.confidence.total_cmp(&a.confidence));
        let at = |threshold| Staircase::new(&detections, labels, threshold);
        let loosest = at(0);

        // Interpolation wants a rising axis, so it runs over minus the confidence.
        let axis: Vec<f64> = detections.iter().map(|detection| -f64::from(detection.confidence)).collect();
        let over_confidence = |values: &[f64], above_top: f64| -> Vec<f64> {
            grid(CURVE_POINTS).map(|confidence| interpolate(-confidence, &axis, values).unwrap_or(above_top)).collect()
        };
        let precision = over_confidence(&loosest.precision, 1.0);
        let recall = over_confidence(&loosest.recall, 0.0);
        let f1 = precision.iter().zip(&recall).map(|(p, r)| 2.0 * p * r / (p + r + 1e-16)).collect();

        let envelope = loosest.envelope(rules);
        let ap50 = envelope.area();
        let stricter: f64 = (1..super::THRESHOLDS).map(|threshold| at(threshold).envelope(rules).area()).sum();
        let ap50_95 = (ap50 + stricter) / super::THRESHOLDS as f64;
        Self { ap50, ap50_95, precision, recall, f1, precision_by_recall: envelope.sample(CURVE_POINTS) }
    }
}

/// Recall and precision after each detection, most confident first.
struct Staircase {
    recall: Vec<f64>,
    precision: Vec<f64>,
}

impl Staircase {
    fn new(detections: &[Scored], labels: usize, threshold: usize) -> Self {
        let mut hits = 0.0;
        let points = detections.iter().enumerate().map(|(rank, detection)| {
            hits += f64::from(detection.correct >> threshold & 1);
            (hits / labels as f64, hits / (rank + 1) as f64)
        });
        let (recall, precision) = points.unzip();
        Self { recall, precision }
    }

    /// Adds the ends, and gives each point the best precision from there on. A perfect class scores 0.995.
    fn envelope(mut self, rules: Rules) -> Self {
        match rules {
            Rules::Yolov5 => {}
            Rules::Ultralytics => {
                self.recall.extend(self.recall.last().copied());
                self.precision.push(0.0);
            }
        }
        self.recall.insert(0, 0.0);
        self.recall.push(1.0);
        self.precision.insert(0, 1.0);
        self.precision.push(0.0);
        keep_best_from_here_on(&mut self.precision);
        self
    }

    fn sample(&self, points: usize) -> Vec<f64> {
        grid(points).map(|recall| interpolate(recall, &self.recall, &self.precision).unwrap_or(1.0)).collect()
    }

    fn area(&self) -> f64 {
        self.sample(101).windows(2).map(|pair| (pair[0] + pair[1]) / 2.0).sum::<f64>() / 100.0
    }
}

/// Replaces each value with the largest at or after it.
pub fn keep_best_from_here_on(values: &mut [f64]) {
    let mut best = 0.0;
    for value in values.iter_mut().rev() {
        best = value.max(best);
        *value = best;
    }
}

/// Even steps from 0 to 1, rounded as NumPy rounds them: a recall such as 7/20 must fall on the same side of a point.
pub fn grid(points: usize) -> impl Iterator<Item = f64> {
    let step = 1.0 / (points - 1) as f64;
    (0..points).map(move |point| if point + 1 == points { 1.0 } else { point as f64 * step })
}

/// Linear interpolation on a rising axis. Where the axis repeats, the last point counts; past its end the last value
/// holds; before its start there is none.
fn interpolate(x: f64, axis: &[f64], values: &[f64]) -> Option<f64> {
    let below = axis.partition_point(|&point| point <= x).checked_sub(1)?;
    Some(match axis.get(below + 1) {
        Some(next) => (values[below + 1] - values[below]) / (next - axis[below]) * (x - axis[below]) + values[below],
        None => values[below],
    })
}

/// The [`smoothed_peak`] of the class-mean F1.
pub fn best_f1(classes: &[ClassCurves]) -> (Vec<f64>, usize) {
    let mean = |point: usize| classes.iter().map(|class| class.f1[point]).sum::<f64>() / classes.len().max(1) as f64;
    smoothed_peak(&(0..CURVE_POINTS).map(mean).collect::<Vec<_>>())
}

/// A curve smoothed by a 101-wide box with repeated edges, and the index of its first maximum.
pub fn smoothed_peak(curve: &[f64]) -> (Vec<f64>, usize) {
    const REACH: usize = 50;
    let smooth = |point: usize| {
        let window = (point..=point + 2 * REACH).map(|at| curve[at.saturating_sub(REACH).min(CURVE_POINTS - 1)]);
        window.sum::<f64>() / (2 * REACH + 1) as f64
    };
    let smooth: Vec<f64> = (0..CURVE_POINTS).map(smooth).collect();
    let best = (0..CURVE_POINTS).fold(0, |best, point| if smooth[point] > smooth[best] { point } else { best });
    (smooth, best)
}

#[cfg(test)]
mod tests {
    use super::*;

    const HIT: Scored = Scored { confidence: 0.8, correct: 0x3ff };

    #[test]
    fn a_perfect_class_scores_0_995() {
        let curves = ClassCurves::new(vec![HIT; 3], 3, Rules::Yolov5);
        assert!((curves.ap50 - 0.995).abs() < 1e-12 && (curves.ap50_95 - 0.995).abs() < 1e-12);
    }

    #[test]
    fn the_slope_after_the_last_recall_is_credited_only_by_yolov5s_rules() {
        assert!((ClassCurves::new(vec![HIT], 2, Rules::Yolov5).ap50 - 0.75).abs() < 1e-12);
        assert!((ClassCurves::new(vec![HIT], 2, Rules::Ultralytics).ap50 - 0.495).abs() < 1e-12);
    }

    #[test]
    fn a_class_without_detections_or_without_hits_scores_zero() {
        let none = ClassCurves::new(vec![], 2, Rules::Yolov5);
        assert_eq!((none.ap50, none.precision[999]), (0.0, 0.0));
        assert_eq!(ClassCurves::new(vec![Scored { correct: 0, ..HIT }], 2, Rules::Yolov5).ap50_95, 0.0);
    }

    #[test]
    fn above_the_top_confidence_precision_is_one_and_recall_zero() {
        let curves = ClassCurves::new(vec![Scored { confidence: 0.2, correct: 0 }, HIT], 2, Rules::Yolov5);
        assert_eq!((curves.precision[900], curves.recall[900]), (1.0, 0.0));
        assert_eq!((curves.precision[0], curves.recall[0]), (0.5, 0.5));
    }
}
