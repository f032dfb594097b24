//! Matching, AP and COCO's figures, from YOLOv5's own detections.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::geometry::{Detection, Label, Original, Rect};
use crate::metrics::coco::{self, Prediction, Truth};
use crate::metrics::results::{COCO_FIGURES, Metrics, Validation};
use crate::metrics::{Rules, Tally, true_positives};
use crate::support::shared;

#[derive(Default)]
struct Image {
    detections: Vec<Detection<Original>>,
    labels: Vec<Label<Original>>,
}

/// From x1, y1, x2, y2, confidence, class.
fn detection(row: &[f32]) -> Detection<Original> {
    Detection { rect: Rect::new(row[0], row[1], row[2], row[3]), score: row[4], class: row[5] as u32 }
}

/// From class, x1, y1, x2, y2.
fn label(row: &[f32]) -> Label<Original> {
    Label { rect: Rect::new(row[1], row[2], row[3], row[4]), class: row[0] as u32 }
}

fn reference(name: &str) -> Value {
    serde_json::from_slice(&std::fs::read(shared(&format!("reference/{name}"))).unwrap()).unwrap()
}

fn case_images(case: &Value) -> Vec<Image> {
    let rows = |value: &Value| serde_json::from_value::<Vec<Vec<f32>>>(value.clone()).unwrap();
    let image = |image: &Value| Image {
        detections: rows(&image["detections"]).iter().map(|row| detection(row)).collect(),
        labels: rows(&image["labels"]).iter().map(|row| label(row)).collect(),
    };
    case["images"].as_array().unwrap().iter().map(image).collect()
}

/// In the order of their ids.
fn coco128_images() -> Vec<Image> {
    let bytes = std::fs::read(shared("reference/coco128_detections.safetensors")).unwrap();
    let file = safetensors::SafeTensors::deserialize(&bytes).unwrap();
    let values = |name| bytemuck::pod_collect_to_vec::<u8, f32>(file.tensor(name).unwrap().data());
    let mut images: BTreeMap<u32, Image> = BTreeMap::new();
    for row in values("detections").chunks(7) {
        images.entry(row[0] as u32).or_default().detections.push(detection(&row[1..]));
    }
    for row in values("labels").chunks(6) {
        images.entry(row[0] as u32).or_default().labels.push(label(&row[1..]));
    }
    images.into_values().collect()
}

#[track_caller]
fn assert_close(ours: f64, theirs: &Value, what: &str) {
    assert!((ours - theirs.as_f64().unwrap()).abs() < 1e-6, "{what}: {ours}, not {theirs}");
}

fn score(images: &[Image], rules: Rules) -> Validation {
    let mut tally = Tally::new(80, rules);
    images.iter().for_each(|image| tally.add(&image.detections, &image.labels));
    tally.score()
}

fn assert_metrics(images: &[Image], expected: &Value) {
    let results = score(images, Rules::Yolov5);
    let compare = |ours: Metrics, theirs: &Value, keys: [&str; 4]| {
        for (value, key) in [ours.precision, ours.recall, ours.map50, ours.map50_95].into_iter().zip(keys) {
            assert_close(value, &theirs[key], &format!("{key} of {}", theirs["name"].as_str().unwrap_or("all")));
        }
    };
    let overall = &expected["overall"];
    assert_close(results.best_confidence * 999.0, &overall["best_f1_index"], "the best F1's index");
    assert_eq!(results.instances, overall["instances"]);
    compare(results.metrics, overall, ["P", "R", "mAP50", "mAP50-95"]);
    let classes = expected["per_class"].as_array().unwrap();
    assert_eq!(results.classes.len(), classes.len());
    for (ours, theirs) in results.classes.iter().zip(classes) {
        assert!(ours.class == theirs["class"] && ours.instances == theirs["instances"]);
        compare(ours.metrics, theirs, ["P", "R", "AP50", "AP50-95"]);
    }
}

fn assert_coco_figures(images: &[Image], expected: &Value) {
    let bbox = |rect: Rect<Original>| {
        let [x1, y1, x2, y2] = rect.corners().map(f64::from);
        [x1, y1, x2 - x1, y2 - y1]
    };
    let (mut truths, mut predictions) = (Vec::new(), Vec::new());
    for (image, Image { detections, labels }) in images.iter().enumerate() {
        truths.extend(labels.iter().map(|label| {
            let (category, bbox) = (label.class.into(), bbox(label.rect));
            Truth { image, category, bbox, area: bbox[2] * bbox[3], crowd: false, id_is_zero: false }
        }));
        predictions.extend(detections.iter().map(|found| Prediction {
            image,
            category: found.class.into(),
            bbox: bbox(found.rect),
            score: found.score.into(),
        }));
    }
    for (ours, (key, _)) in coco::figures(&truths, &predictions).into_iter().zip(COCO_FIGURES) {
        assert_close(ours, &expected["pycocotools"][key[..2].to_uppercase() + &key[2..]], key);
    }
}

#[test]
#[cfg_attr(not(has_shared), ignore = "needs ../shared")]
fn every_detection_gets_the_reference_true_positive_bits() {
    let case = reference("metrics_case.json");
    for (image, theirs) in case_images(&case).iter().zip(case["images"].as_array().unwrap()) {
        let ours = Value::from(true_positives(Rules::Yolov5, &image.detections, &image.labels));
        assert_eq!(ours, theirs["correct"], "{}", theirs["file"]);
    }
}

#[test]
#[cfg_attr(not(has_shared), ignore = "needs ../shared")]
fn the_small_case_scores_as_in_yolov5_and_pycocotools() {
    let case = reference("metrics_case.json");
    assert_metrics(&case_images(&case), &case["expected"]);
    assert_coco_figures(&case_images(&case), &case["expected"]);
}

#[test]
#[cfg_attr(not(has_shared), ignore = "needs ../shared")]
fn coco128_detections_score_as_in_yolov5_and_pycocotools() {
    let (images, expected) = (coco128_images(), reference("coco128_val.json"));
    assert_metrics(&images, &expected);
    assert_coco_figures(&images, &expected);
}

#[test]
#[cfg_attr(not(has_shared), ignore = "needs ../shared")]
fn the_same_detections_score_as_in_ultralytics_by_its_rules() {
    let (expected, case) = (reference("ultralytics/metrics.json"), case_images(&reference("metrics_case.json")));
    let mut changed = Vec::new();
    for (index, Image { detections, labels }) in case.iter().enumerate() {
        let [old, new] = [Rules::Yolov5, Rules::Ultralytics].map(|rules| true_positives(rules, detections, labels));
        changed.extend((0..new.len()).filter(|&at| old[at] != new[at]).map(|at| vec![index, at, new[at].into()]));
    }
    assert_eq!(Value::from(changed), expected["metrics_case"]["changed_correct"]);

    let [small, whole] = [case, coco128_images()].map(|images| score(&images, Rules::Ultralytics));
    for (results, key) in [(&small, "metrics_case"), (&whole, "coco128_detections")] {
        let Metrics { precision, recall, map50, map50_95 } = results.metrics;
        let ours = [precision, recall, map50, map50_95, results.best_confidence * 999.0];
        for (value, figure) in ours.into_iter().zip(["P", "R", "mAP50", "mAP50-95", "best_f1_index"]) {
            assert_close(value, &expected[key]["overall"][figure], figure);
        }
    }
    let classes = expected["metrics_case"]["per_class"].as_array().unwrap();
    assert_eq!(small.classes.len(), classes.len());
    for (ours, theirs) in small.classes.iter().zip(classes) {
        assert_close(ours.metrics.map50, &theirs["AP50"], "a class's AP50");
        assert_close(ours.metrics.map50_95, &theirs["AP50-95"], "a class's AP50-95");
    }
}
