//! Non-maximum suppression, as YOLOv5 does it but with no time limit.

use super::{Detection, Input, Rect};

/// Only the best candidates are looked at: this many, or more in proportion to a `max_det` above YOLOv5's 300.
const MAX_CANDIDATES: usize = 30_000;
const CANDIDATES_PER_DETECTION: usize = 100;
/// YOLOv5 keeps classes apart by shifting boxes this far per class. The shift rounds float32 coordinates,
/// which decides pairs near the threshold, so it is kept for parity.
const CLASS_SHIFT: f32 = 7680.0;
/// Up to COCO's last class the rounding is to a 16th of a pixel. At class 1,000 it would be to half a pixel, and
/// would change which boxes survive, so later classes are not shifted.
const SHIFTED_CLASSES: usize = 80;

#[derive(Clone, Debug, PartialEq)]
pub struct NmsSettings {
    /// A candidate's score must be above this.
    pub conf: f32,
    /// A box is dropped if its IoU with a kept one is above this.
    pub iou: f32,
    pub max_det: usize,
    /// Every class above `conf` is a candidate (validation), not only the best (detection).
    pub multi_label: bool,
    /// Boxes suppress those of other classes too.
    pub agnostic: bool,
    /// The classes to keep; `None` keeps all.
    pub classes: Option<Vec<u32>>,
}

/// What is left of one image's candidates.
#[derive(Clone, Debug, PartialEq)]
pub struct Kept {
    /// Most confident first.
    pub detections: Vec<Detection<Input>>,
    /// The best score that a cap left out.
    pub cut: Option<f32>,
}

/// `rows` is `[anchor, 5 + nc]`, decoded: centre xywh in input pixels, objectness, class probabilities.
pub fn nms(rows: &[f32], nc: usize, settings: &NmsSettings) -> Kept {
    let mut kept = Vec::new();
    let mut rivals: Vec<Vec<Rect<Input>>> = vec![Vec::new(); nc];
    let (candidates, mut cut) = candidates(rows, nc, settings);
    // A candidate only meets the boxes kept so far, so the work is at most candidates times `max_det`.
    for Candidate { score, row, class } in candidates {
        let rect = Rect::from_xywh(std::array::from_fn(|i| rows[row as usize * (5 + nc) + i]));
        let group = if settings.agnostic { 0 } else { class as usize };
        let shift = |value: f32| if group < SHIFTED_CLASSES { value + group as f32 * CLASS_SHIFT } else { value };
        let shifted: Rect<Input> = rect.map(shift, shift);
        let overlaps = |other: &Rect<Input>| {
            let shared = shifted.intersection(*other);
            shared / (other.area() + shifted.area() - shared) > settings.iou
        };
        if !rivals[group].iter().any(overlaps) {
            if kept.len() >= settings.max_det {
                cut = Some(score);
                break;
            }
            rivals[group].push(shifted);
            kept.push(Detection { rect, score, class });
        }
    }
    Kept { detections: kept, cut }
}

struct Candidate {
    score: f32,
    row: u32,
    class: u32,
}

/// The best candidates, in order, and the score of the best that is left out.
fn candidates(rows: &[f32], nc: usize, settings: &NmsSettings) -> (Vec<Candidate>, Option<f32>) {
    let mut found = Vec::new();
    for (row, values) in rows.chunks_exact(5 + nc).enumerate() {
        let objectness = values[4];
        if objectness <= settings.conf || !values[..5].iter().all(|value| value.is_finite()) {
            continue;
        }
        let scores =
            values[5..].iter().zip(0..).map(|(p, class)| Candidate { score: p * objectness, row: row as u32, class });
        let wanted = |candidate: &Candidate| {
            candidate.score > settings.conf
                && settings.classes.as_ref().is_none_or(|keep| keep.contains(&candidate.class))
        };
        if settings.multi_label {
            found.extend(scores.filter(wanted));
        } else {
            found.extend(scores.reduce(|best, next| if next.score > best.score { next } else { best }).filter(wanted));
        }
    }
    let order =
        |a: &Candidate, b: &Candidate| b.score.total_cmp(&a.score).then((a.row, a.class).cmp(&(b.row, b.class)));
    let limit = MAX_CANDIDATES.max(settings.max_det.saturating_mul(CANDIDATES_PER_DETECTION));
    let cut = (found.len() > limit).then(|| found.select_nth_unstable_by(limit, order).1.score);
    found.truncate(limit);
    found.sort_unstable_by(order);
    (found, cut)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SETTINGS: NmsSettings =
        NmsSettings { conf: 0.25, iou: 0.5, max_det: 300, multi_label: true, agnostic: false, classes: None };
    const ROWS: [[f32; 7]; 4] = [
        [10.0, 10.0, 10.0, 10.0, 1.0, 0.9, 0.3],
        [11.0, 10.0, 10.0, 10.0, 1.0, 0.7, 0.8],
        [50.0, 50.0, 10.0, 10.0, 0.5, 0.5, 0.75],
        [f32::NAN, 90.0, 10.0, 10.0, 1.0, 1.0, 1.0],
    ];

    fn found(settings: NmsSettings) -> Vec<(f32, u32)> {
        nms(ROWS.as_flattened(), 2, &settings)
            .detections
            .iter()
            .map(|detection| (detection.score, detection.class))
            .collect()
    }

    #[test]
    fn boxes_suppress_only_their_own_class_unless_agnostic() {
        assert_eq!(found(SETTINGS), [(0.9, 0), (0.8, 1), (0.375, 1)]);
        assert_eq!(found(NmsSettings { agnostic: true, ..SETTINGS }), [(0.9, 0), (0.375, 1)]);
    }

    #[test]
    fn detection_takes_only_the_best_class_of_a_box_and_filters_afterwards() {
        let loose = NmsSettings { iou: 0.99, classes: Some(vec![0]), ..SETTINGS };
        assert_eq!(found(loose.clone()), [(0.9, 0), (0.7, 0)]);
        assert_eq!(found(NmsSettings { multi_label: false, ..loose }), [(0.9, 0)]);
    }

    #[test]
    fn candidates_and_detections_are_capped() {
        assert_eq!(found(NmsSettings { max_det: 1, ..SETTINGS }), [(0.9, 0)]);
        let mut rows = [10.0, 10.0, 10.0, 10.0, 1.0, 0.9].repeat(MAX_CANDIDATES);
        rows.extend([90.0, 90.0, 10.0, 10.0, 1.0, 0.5]);
        let kept = |rows, settings| {
            let Kept { detections, cut } = nms(rows, 1, &settings);
            (detections.len(), cut)
        };
        assert_eq!(kept(&rows, SETTINGS), (1, Some(0.5)));
        assert_eq!(kept(&rows[6..], SETTINGS), (2, None));
        assert_eq!(kept(&rows, NmsSettings { max_det: 301, ..SETTINGS }), (2, None));
        assert_eq!(kept(&rows[6..], NmsSettings { max_det: 2, ..SETTINGS }), (2, None));
        assert_eq!(kept(&rows[6..], NmsSettings { max_det: 1, ..SETTINGS }), (1, Some(0.5)));
    }

    #[test]
    fn a_high_class_index_keeps_the_same_boxes() {
        let lefts = |class: usize| -> Vec<f32> {
            let row = |step: u8| {
                let mut row = vec![0.0; 6 + class];
                row[..5].copy_from_slice(&[
                    10.0 + 0.7 * f32::from(step),
                    10.0,
                    3.0,
                    3.0,
                    1.0 - f32::from(step) / 100.0,
                ]);
                row[5 + class] = 1.0;
                row
            };
            let rows: Vec<f32> = (0..20).flat_map(row).collect();
            nms(&rows, class + 1, &SETTINGS).detections.iter().map(|found| found.rect.x1).collect()
        };
        assert_eq!(lefts(0).len(), 10);
        for class in [79, 80, 1202, 9999] {
            assert_eq!(lefts(class), lefts(0), "class {class}");
        }
    }
}
