//! The keys of each JSON output with their types, the columns of each CSV file, and the names of the files.
//! More may be added; CSV columns only after the old ones.

use serde_json::{Value, json};

use super::{parse, released, run};
use crate::devices::adapter;
use crate::harness::Scratch;

const MODEL: &str = "--weights run/weights/best.mpk --imgsz 96 --device cpu";

/// Asserts that `found` has each key of `example`, with a value of its type. A list must not be empty, and each of
/// its items is held to the example's one item. A null in the example allows any value.
#[track_caller]
fn assert_shaped(found: &Value, example: &Value, place: &str) {
    match (found, example) {
        (Value::Object(found), Value::Object(example)) => {
            for (key, example) in example {
                assert!(found.contains_key(key), "{place}.{key} is gone");
                assert_shaped(&found[key], example, &format!("{place}.{key}"));
            }
        }
        (Value::Array(found), Value::Array(example)) => {
            assert!(!found.is_empty(), "{place} is empty");
            found.iter().for_each(|item| assert_shaped(item, &example[0], &format!("{place}[]")));
        }
        (Value::Number(found), Value::Number(example)) => {
            assert!(example.is_f64() || !found.is_f64(), "{place} is {found}, not a whole number");
        }
        (_, Value::Null) | (Value::String(_), Value::String(_)) | (Value::Bool(_), Value::Bool(_)) => {}
        _ => panic!("{place} is {found}, unlike {example}"),
    }
}

#[track_caller]
fn assert_columns(csv: &str, expected: &str) {
    let [found, expected] =
        [csv, expected].map(|text| text.lines().next().unwrap().split(',').map(str::trim).collect::<Vec<_>>());
    assert!(found.starts_with(&expected), "{found:?} does not begin with {expected:?}");
}

fn metrics() -> Value {
    json!({
        "precision": 0.5, "recall": 0.5, "map50": 0.5, "map50_95": 0.5, "fitness": 0.5, "best_confidence": 0.5,
        "images": 1, "instances": 1,
        "classes": [{
            "class": 0, "name": "", "images": 1, "instances": 1,
            "precision": 0.5, "recall": 0.5, "map50": 0.5, "map50_95": 0.5,
        }],
    })
}

fn predictions() -> Value {
    json!([{"image_id": 1, "category_id": 1, "bbox": [0.5], "score": 0.5}])
}

#[test]
fn a_lost_key_or_another_type_is_noticed() {
    let example = json!({"rows": [{"count": 1}]});
    assert_shaped(&json!({"rows": [{"count": 7, "new": true}]}), &example, "");
    for rows in [json!([]), json!([{"total": 7}]), json!([{"count": 7.5}]), json!([{"count": "7"}]), json!(null)] {
        assert!(std::panic::catch_unwind(|| assert_shaped(&json!({"rows": rows}), &example, "")).is_err(), "{rows}");
    }
}

#[test]
fn train_writes_its_files_columns_and_keys() {
    let scratch = released();
    run(&scratch, &format!("{MODEL} --data data.yaml --epochs 1 --save-json --save-period 1")).succeeded();
    let files = "weights/best.mpk weights/last.mpk weights/epoch0.mpk opt.yaml hyp.yaml report.html results.png \
                 labels.jpg train_batch0.jpg val_batch0_labels.jpg val_batch0_pred.jpg confusion_matrix.png \
                 P_curve.png R_curve.png F1_curve.png PR_curve.png";
    for file in files.split_whitespace() {
        assert!(scratch.path("runs/train/exp").join(file).is_file(), "{file}");
    }
    assert_columns(
        &scratch.read("runs/train/exp/results.csv"),
        "epoch, train/box_loss, train/obj_loss, train/cls_loss, metrics/precision, metrics/recall, metrics/mAP_0.5, \
         metrics/mAP_0.5:0.95, val/box_loss, val/obj_loss, val/cls_loss, x/lr0, x/lr1, x/lr2",
    );
    assert_shaped(&parse(&scratch.read("runs/train/exp/metrics.json")), &metrics(), "metrics.json");
    assert_shaped(&parse(&scratch.read("runs/train/exp/best_predictions.json")), &predictions(), "predictions");
}

#[test]
fn a_search_writes_its_columns() {
    let scratch = released();
    run(&scratch, &format!("{MODEL} --data data.yaml --epochs 1 --evolve 1 --noautoanchor --noplots")).succeeded();
    assert_columns(&scratch.read("runs/evolve/exp/evolve.csv"), &scratch.read("search/evolve.csv"));
    assert!(scratch.path("runs/evolve/exp/hyp_evolve.yaml").is_file());
}

#[test]
fn val_writes_its_keys_and_columns() {
    let scratch = released();
    let annotations = json!({
        "images": [{"id": 7, "file_name": "0.png", "width": 96, "height": 96}],
        "categories": [{"id": 1, "name": "disc"}, {"id": 2, "name": "square"}, {"id": 3, "name": "triangle"}],
        "annotations": [{"id": 1, "image_id": 7, "category_id": 1, "bbox": [9, 9, 40, 40], "area": 1600, "iscrowd": 0}],
    });
    scratch.write("val.json", annotations.to_string());
    scratch.write("coco-style.yaml", "train: val.json\nval: val.json\n");
    run(&scratch, &format!("val {MODEL} --data coco-style.yaml --save-json --noplots")).succeeded();
    let mut example = metrics();
    for key in "ap ap50 ap75 ap_small ap_medium ap_large ar1 ar10 ar100 ar_small ar_medium ar_large".split(' ') {
        example["coco"][key] = json!(0.5);
    }
    assert_shaped(&parse(&scratch.read("runs/val/exp/metrics.json")), &example, "metrics.json");
    assert_shaped(&parse(&scratch.read("runs/val/exp/best_predictions.json")), &predictions(), "predictions");

    run(&scratch, &format!("val {MODEL} --data coco-style.yaml --task study --conf-thres 0.5")).succeeded();
    let columns = "imgsz, precision, recall, map50, map50_95, load_ms, inference_ms, nms_ms";
    assert_columns(&scratch.read("runs/val/exp2/study.csv"), columns);
}

#[test]
fn detect_prints_its_keys_and_writes_its_rows() {
    let scratch = released();
    scratch.write("images/broken.png", "not a picture");
    let printed = run(&scratch, &format!("detect {MODEL} --source images --json --save-txt --save-conf")).succeeded();
    let detection = json!({"class": 0, "name": "", "confidence": 0.5, "xyxy": [0.5]});
    let image = json!({"path": "", "width": 1, "height": 1, "detections": [detection]});
    assert_shaped(&parse(&printed.stdout), &json!({"images": [image], "skipped": [""]}), "detect");
    let rows = scratch.read("runs/detect/exp/labels/0.txt");
    assert!(!rows.is_empty() && rows.lines().all(|row| row.split(' ').count() == 6), "{rows}");
    assert!(scratch.path("runs/detect/exp/0.png").is_file());
}

#[test]
fn check_prints_its_keys() {
    let scratch = released();
    scratch.write("data.yaml", scratch.read("data.yaml") + "test: images\n");
    let printed = parse(&run(&scratch, "check --data data.yaml --json").succeeded().stdout);
    let counts = json!({"images": 1, "boxes": 1, "backgrounds": 1, "classes": [1]});
    let place = json!({"file": "", "line": null, "detail": ""});
    let problem = json!({"kind": "", "split": null, "fatal": false, "count": 1, "message": "", "examples": [place]});
    let splits = json!({"train": counts, "val": counts, "test": counts});
    assert_shaped(&printed, &json!({"names": [""], "splits": splits, "problems": [problem]}), "check");
}

#[test]
fn devices_and_bench_print_their_keys_without_a_gpu() {
    let scratch = released();
    let listing = parse(&run(&scratch, "devices --json").succeeded().stdout);
    assert_shaped(&listing, &json!({"devices": null, "auto": null, "saved": {"name": "", "api": null}}), "devices");
    assert!(listing["devices"].is_array());

    let report = run(&scratch, "bench --cfg tiny --imgsz 64 --batch-size 1 --data data.yaml --device cpu --json");
    let example = json!({
        "model": "", "batch_size": 1, "imgsz": 1, "data": "",
        "device": null, "kernels": null, "step": null, "phases": null, "layers": null, "tuning": null,
        "loader": {"images_per_second": 0.5, "threads": 1},
        "cpu_inference": {"images_per_second": 0.5, "threads": 1, "passed": true, "error": 0.5},
    });
    assert_shaped(&parse(&report.succeeded().stdout), &example, "bench");
}

#[test]
#[cfg_attr(not(has_adapter), ignore = "needs a GPU or a software adapter")]
fn devices_and_bench_print_their_keys_of_an_adapter() {
    let scratch = Scratch::new();
    let adapter = adapter(&scratch, "adapter", |_| true);
    let example = json!({
        "index": 0, "name": "", "vendor": "", "kind": "", "api": "", "driver": "", "shader_language": "",
        "memory_bytes": null, "f16": true, "matrix_units": true, "auto": true, "error": null,
    });
    assert_shaped(&adapter, &example, "devices[]");

    let layers = "backbone: [[-1, 1, Conv, [8, 3, 2]]]\nhead: [[[0], 1, Detect, [nc, anchors]]]";
    scratch.write("one.yaml", format!("nc: 1\ndepth_multiple: 1\nwidth_multiple: 1\nanchors: [[4, 4]]\n{layers}\n"));
    let flags = "--cfg one.yaml --imgsz 64 --batch-size 1 --no-amp --only step,layers --tune --json";
    let report = parse(&run(&scratch, &format!("bench {flags} --device {}", adapter["index"])).succeeded().stdout);
    let line = json!({"name": "", "ms": 0.5, "launches": 1, "tflops": 0.5, "gb_per_second": 0.5, "passed": true, "error": 0.5});
    assert_shaped(&report, &json!({"step": line, "phases": [line], "layers": [line]}), "bench");
    let example = json!({
        "device": "", "kernels": "", "step": {"images_per_second": 0.5, "memory_bytes": 1},
        "layers": [{"count": 1, "tile": ""}], "tuning": [{"name": "", "trials": [[null]]}],
    });
    assert_shaped(&report, &example, "bench");
}
