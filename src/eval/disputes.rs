//! Where a model's detections and an image's labels disagree. The surer the model, the likelier the label is wrong.

use serde::Serialize;

use crate::geometry::{Detection, Label, Original, Rect};

/// The confidence from which a detection counts against a label.
const SURE: f32 = 0.25;
const MATCH_IOU: f32 = 0.5;
/// A detection that overlaps a label less than this is of another object.
const RELATED_IOU: f32 = 0.1;
/// Models miss objects more often than they invent them, so a label that is not found ranks no higher than this.
const UNSEEN_SCORE: f32 = 0.5;

/// The names are part of `check --json`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// The model finds another class in the label's box.
    OtherClass,
    /// It finds the label's class, but in a box that overlaps the label's little.
    OtherBox,
    /// It finds an object that has no label.
    Unlabelled,
    /// It finds nothing there.
    Unseen,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Dispute {
    pub cause: Cause,
    /// From 0 to 1.
    pub score: f32,
    pub label: Option<Label<Original>>,
    pub detection: Option<Detection<Original>>,
}

impl Dispute {
    /// The area that it is about.
    pub fn rect(&self) -> Option<Rect<Original>> {
        let rects = self.label.iter().map(|label| label.rect).chain(self.detection.map(|found| found.rect));
        Rect::around(rects.flat_map(|rect| [[rect.x1, rect.y1], [rect.x2, rect.y2]]))
    }
}

/// The disputes of one image. `found` has the labels' class numbers, and is sorted by falling confidence.
pub fn disputes(labels: &[Label<Original>], found: &[Detection<Original>]) -> Vec<Dispute> {
    let fits = |label: &Label<Original>, found: &Detection<Original>| label.rect.iou(found.rect) >= MATCH_IOU;
    let agrees =
        |label: &Label<Original>, found: &Detection<Original>| label.class == found.class && fits(label, found);
    let mut spare: Vec<_> =
        found.iter().filter(|found| found.score >= SURE && !labels.iter().any(|label| agrees(label, found))).collect();
    let mut disputes = Vec::new();
    for label in labels {
        let support = found.iter().find(|found| agrees(label, found)).map_or(0.0, |found| found.score);
        let cause = |found: &Detection<Original>| match found.class == label.class {
            _ if found.score <= support => None,
            true => (support < SURE && label.rect.iou(found.rect) >= RELATED_IOU).then_some(Cause::OtherBox),
            false => fits(label, found).then_some(Cause::OtherClass),
        };
        let rival = spare.iter().enumerate().find_map(|(at, found)| Some((at, cause(found)?)));
        let (cause, score, detection) = match rival {
            Some((at, cause)) => (cause, spare[at].score - support, Some(*spare.remove(at))),
            None if support < SURE => (Cause::Unseen, UNSEEN_SCORE * (1.0 - support / SURE), None),
            None => continue,
        };
        disputes.push(Dispute { cause, score, label: Some(*label), detection });
    }
    for found in spare.into_iter().filter(|found| !labels.iter().any(|label| fits(label, found))) {
        disputes.push(Dispute { cause: Cause::Unlabelled, score: found.score, label: None, detection: Some(*found) });
    }
    disputes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_mistake_is_told_apart_and_a_good_label_is_left_alone() {
        let at = |x: f32| Rect::new(x, 0.0, x + 10.0, 10.0);
        let labels = [0.0, 20.0, 40.0, 60.0].map(|x| Label { rect: at(x), class: 0 });
        let found =
            [(1.0, 0, 0.9), (20.0, 1, 0.875), (45.0, 0, 0.75), (80.0, 1, 0.625), (0.0, 1, 0.3), (20.0, 0, 0.125)];
        let found = found.map(|(x, class, score)| Detection { rect: at(x), score, class });
        let disputes: Vec<_> =
            disputes(&labels, &found).into_iter().map(|it| (it.cause, it.score, it.rect().unwrap().x1)).collect();
        assert_eq!(
            disputes,
            [
                (Cause::OtherClass, 0.75, 20.0),
                (Cause::OtherBox, 0.75, 40.0),
                (Cause::Unseen, 0.5, 60.0),
                (Cause::Unlabelled, 0.625, 80.0)
            ]
        );
    }
}
