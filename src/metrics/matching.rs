//! Which detection of an image belongs to which label. Detections come most confident first.

use super::{Rules, THRESHOLDS};
use crate::geometry::{Detection, Label, Original};
use crate::metrics::results::Confusion;

const IOU_THRESHOLDS: [f32; THRESHOLDS] = [0.5, 0.55, 0.6, 0.65, 0.7, 0.75, 0.8, 0.85, 0.9, 0.95];
/// Both trainers pair at 0.45 here. The matrix would then disagree with the precision and recall beside it.
const CONFUSION_IOU: f32 = IOU_THRESHOLDS[0];

/// The index of the label that a detection overlaps most, and their IoU.
fn closest(detection: &Detection<Original>, labels: &[Label<Original>], any_class: bool) -> Option<(usize, f32)> {
    let eligible = labels.iter().enumerate().filter(|(_, label)| any_class || label.class == detection.class);
    eligible.map(|(index, label)| (index, label.rect.iou(detection.rect))).max_by(|a, b| a.1.total_cmp(&b.1))
}

/// Each detection's label, and a bit for each threshold at which it is the first to claim it. As in YOLOv5, and
/// unlike in COCO's evaluation, one that comes too late gets no second choice.
fn claims(detections: &[Detection<Original>], labels: &[Label<Original>]) -> Vec<(usize, u16)> {
    let mut claimed = vec![0u16; labels.len()];
    let claim = |detection| {
        let Some((label, iou)) = closest(detection, labels, false) else { return (0, 0) };
        let reached = (1 << IOU_THRESHOLDS.partition_point(|&threshold| iou >= threshold)) - 1;
        let won = reached & !claimed[label];
        claimed[label] |= reached;
        (label, won)
    };
    detections.iter().map(claim).collect()
}

/// For each detection, the labels that it overlaps by `least` or more, the closest first.
fn choices(
    detections: &[Detection<Original>],
    labels: &[Label<Original>],
    any_class: bool,
    least: f32,
) -> Vec<Vec<(usize, f32)>> {
    let of = |detection: &Detection<Original>| {
        let eligible = labels.iter().enumerate().filter(|(_, label)| any_class || label.class == detection.class);
        let overlaps = eligible.map(|(index, label)| (index, label.rect.iou(detection.rect)));
        let mut near: Vec<_> = overlaps.filter(|&(_, iou)| iou >= least).collect();
        near.sort_by(|a, b| b.1.total_cmp(&a.1));
        near
    };
    detections.iter().map(of).collect()
}

/// Each detection in turn takes the closest of its `choices` that is still free and overlaps it by `least`.
fn take_free(choices: &[Vec<(usize, f32)>], labels: usize, least: f32) -> Vec<Option<usize>> {
    let mut free = vec![true; labels];
    let take = |choices: &Vec<(usize, f32)>| {
        let &(label, _) = choices.iter().find(|&&(label, iou)| iou >= least && free[label])?;
        free[label] = false;
        Some(label)
    };
    choices.iter().map(take).collect()
}

/// For each detection, bit `i` is set if it is a true positive at IoU `0.5 + 0.05 i`.
pub fn true_positives(rules: Rules, detections: &[Detection<Original>], labels: &[Label<Original>]) -> Vec<u16> {
    match rules {
        Rules::Yolov5 => claims(detections, labels).into_iter().map(|(_, won)| won).collect(),
        Rules::Ultralytics => {
            let choices = choices(detections, labels, false, IOU_THRESHOLDS[0]);
            let mut bits = vec![0; detections.len()];
            for (bit, threshold) in IOU_THRESHOLDS.into_iter().enumerate() {
                for (bits, label) in bits.iter_mut().zip(take_free(&choices, labels.len(), threshold)) {
                    *bits |= u16::from(label.is_some()) << bit;
                }
            }
            bits
        }
    }
}

/// For each detection, the index of the label that it finds at IoU 0.5.
pub fn pairs(rules: Rules, detections: &[Detection<Original>], labels: &[Label<Original>]) -> Vec<Option<usize>> {
    let least = IOU_THRESHOLDS[0];
    match rules {
        Rules::Yolov5 => {
            claims(detections, labels).into_iter().map(|(label, won)| (won & 1 == 1).then_some(label)).collect()
        }
        Rules::Ultralytics => take_free(&choices(detections, labels, false, least), labels.len(), least),
    }
}

/// For each label, the detection of any class that stands for it in the confusion matrix.
fn partners(rules: Rules, detections: &[Detection<Original>], labels: &[Label<Original>]) -> Vec<Option<usize>> {
    let mut partners = vec![None; labels.len()];
    match rules {
        // Each detection keeps its closest label, then each label its closest detection.
        Rules::Yolov5 => {
            let mut best = vec![CONFUSION_IOU.next_down(); labels.len()];
            for (index, detection) in detections.iter().enumerate() {
                if let Some((label, iou)) = closest(detection, labels, true).filter(|&(label, iou)| iou > best[label]) {
                    (partners[label], best[label]) = (Some(index), iou);
                }
            }
        }
        Rules::Ultralytics => {
            let taken = take_free(&choices(detections, labels, true, CONFUSION_IOU), labels.len(), CONFUSION_IOU);
            for (index, label) in taken.into_iter().enumerate() {
                label.into_iter().for_each(|label| partners[label] = Some(index));
            }
        }
    }
    partners
}

/// Pairs the confident detections with labels of any class. The rest count against the background.
pub fn add_confusions(
    rules: Rules,
    confusion: &mut Confusion,
    detections: &[Detection<Original>],
    labels: &[Label<Original>],
) {
    let detections = &detections[..detections.partition_point(|detection| detection.score > confusion.confidence)];
    let background = confusion.classes;
    let mut count = |predicted: usize, actual: usize| *confusion.counts.entry((predicted, actual)).or_default() += 1;
    let mut spare = vec![true; detections.len()];
    for (label, partner) in labels.iter().zip(partners(rules, detections, labels)) {
        let predicted = partner.map_or(background, |index| {
            spare[index] = false;
            detections[index].class as usize
        });
        count(predicted, label.class as usize);
    }
    for (detection, _) in detections.iter().zip(spare).filter(|&(_, spare)| spare) {
        count(detection.class as usize, background);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::geometry::Rect;

    fn label(left: f32, right: f32, class: u32) -> Label<Original> {
        Label { rect: Rect::new(left, 0.0, right, 10.0), class }
    }

    fn found(left: f32, right: f32, class: u32, score: f32) -> Detection<Original> {
        Detection { rect: label(left, right, class).rect, score, class }
    }

    fn confusions(rules: Rules, detections: &[Detection<Original>], labels: &[Label<Original>]) -> Vec<u32> {
        let mut confusion = Confusion { classes: 2, confidence: 0.25, ..Confusion::default() };
        add_confusions(rules, &mut confusion, detections, labels);
        (0..9).map(|at| confusion.counts.get(&(at / 3, at % 3)).copied().unwrap_or(0)).collect()
    }

    #[test]
    fn a_tighter_but_less_confident_box_wins_only_the_stricter_thresholds() {
        let detections = [found(0.0, 62.0, 0, 0.9), found(0.0, 100.0, 0, 0.8)];
        for rules in [Rules::Yolov5, Rules::Ultralytics] {
            assert_eq!(true_positives(rules, &detections, &[label(0.0, 100.0, 0)]), [0b111, 0b11_1111_1000]);
        }
    }

    #[test]
    fn a_detection_gets_a_second_choice_only_by_ultralytics_rules() {
        let labels = [label(0.0, 100.0, 0), label(10.0, 110.0, 0)];
        let detections = [found(0.0, 100.0, 0, 0.9), found(1.0, 101.0, 0, 0.8)];
        assert_eq!(pairs(Rules::Yolov5, &detections, &labels), [Some(0), None]);
        assert_eq!(pairs(Rules::Ultralytics, &detections, &labels), [Some(0), Some(1)]);
    }

    #[test]
    fn confusion_pairs_by_overlap_or_by_confidence_across_classes() {
        let detections = [found(0.0, 70.0, 0, 0.9), found(0.0, 100.0, 1, 0.5), found(200.0, 300.0, 1, 0.2)];
        let labels = [label(0.0, 100.0, 0), label(200.0, 300.0, 1)];
        assert_eq!(confusions(Rules::Yolov5, &detections, &labels), [0, 0, 1, 1, 0, 0, 0, 1, 0]);
        assert_eq!(confusions(Rules::Ultralytics, &detections, &labels), [1, 0, 0, 0, 0, 1, 0, 1, 0]);
    }

    #[test]
    fn false_alarms_count_even_in_an_image_without_a_match() {
        assert_eq!(confusions(Rules::Yolov5, &[found(0.0, 10.0, 1, 0.9)], &[]), [0, 0, 0, 0, 0, 1, 0, 0, 0]);
    }
}
