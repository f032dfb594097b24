//! `val` and `detect` on Ultralytics' models, with no flag but the files, against its own results.

use serde_json::Value;
use yolotrain::{Detector, DetectorOptions};

use crate::harness::Scratch;
use crate::outputs::json;
use crate::support::shared;

fn reference(name: &str) -> Value {
    serde_json::from_slice(&std::fs::read(shared(&format!("reference/ultralytics/{name}.json"))).unwrap()).unwrap()
}

#[track_caller]
fn assert_scores(model: &str, dataset: &str, flags: &[&str], expected: &Value) {
    let [weights, data] =
        [format!("weights/{model}.pt"), format!("datasets/{dataset}/data.yaml")].map(|it| shared(&it));
    let files = ["val", "--weights", weights.to_str().unwrap(), "--data", data.to_str().unwrap()];
    let outcome =
        Scratch::new().run(&[&files, &["--device", "cpu", "--noplots", "--json"][..], flags].concat()).succeeded();
    assert!(outcome.stderr.contains("mAP is by the definition of Ultralytics"), "{}", outcome.stderr);
    let found = json(&outcome);
    for (ours, theirs) in [("map50", "mAP50"), ("map50_95", "mAP50-95"), ("fitness", "mAP50-95")] {
        let (ours, theirs) = (found[ours].as_f64().unwrap(), expected["overall"][theirs].as_f64().unwrap());
        assert!((ours - theirs).abs() <= 0.004, "{model} {flags:?}: {ours}, not {theirs}");
    }
}

#[test]
#[cfg_attr(not(has_shared), ignore = "needs ../shared")]
fn yolov8n_scores_on_coco128_as_in_ultralytics() {
    assert_scores("yolov8n", "coco128", &[], &reference("coco128_val"));
}

#[test]
#[cfg_attr(not(has_shared), ignore = "needs ../shared")]
fn the_narrow_models_score_at_their_own_size_as_in_ultralytics_with_either_head() {
    let expected = reference("bccd_val");
    assert_scores("yolov5mu-narrow", "bccd", &[], &expected["yolov5mu-narrow"]);
    assert_scores("yolo26l-narrow", "bccd", &[], &expected["yolo26l-narrow"]);
    assert_scores("yolo26l-narrow", "bccd", &["--nms-free"], &expected["yolo26l-narrow, one-to-one"]);
}

#[test]
#[cfg_attr(not(has_shared), ignore = "needs ../shared")]
fn the_library_finds_in_a_photo_what_ultralytics_predicts() {
    let weights = shared("weights/yolov8n.pt");
    let mut options = DetectorOptions::for_weights(&weights).unwrap();
    options.device = "cpu".into();
    let detector = Detector::load(weights, &options).unwrap();
    for (photo, rows) in reference("coco128_val")["predict"].as_object().unwrap() {
        let found = detector.detect_file(shared(&format!("datasets/coco128/images/train2017/{photo}"))).unwrap();
        let rows: Vec<[f32; 6]> = serde_json::from_value(rows.clone()).unwrap();
        assert_eq!(found.len(), rows.len(), "{photo}");
        for [left, top, right, bottom, confidence, class] in rows {
            let is_same = |ours: &yolotrain::Detection| {
                let is_near = ours.xyxy.iter().zip([left, top, right, bottom]).all(|(a, b)| (a - b).abs() < 1.0);
                is_near && (ours.confidence - confidence).abs() < 0.01 && ours.class == class as usize
            };
            assert!(found.iter().any(is_same), "{photo}: no class {class} at {confidence} in {found:?}");
        }
    }
}
