//! What a model records of its training, and the commands that default to it.

use yolotrain::DetectorOptions;

use crate::harness::{Outcome, Scratch, train};
use crate::outputs::{BEST, json};
use crate::trained::{Shape, WEIGHTS, picture, with_released_model};

fn run(scratch: &Scratch, line: &str) -> Outcome {
    scratch.run(&format!("{line} --device cpu").split(' ').collect::<Vec<_>>())
}

#[test]
fn a_model_is_used_at_its_own_size_on_its_own_dataset_and_at_its_best_threshold() {
    let scratch = Scratch::new();
    let weights = scratch.write("n.mpk", &*WEIGHTS);
    assert_eq!(DetectorOptions::for_weights(weights).unwrap().imgsz, 96);
    let val = run(&scratch, "val --weights n.mpk --noplots --json").succeeded();
    assert!(val.stderr.contains("shapes.yaml: 3 classes") && val.stderr.contains("GFLOPs at 96 px"), "{}", val.stderr);
    let best = json(&val)["detect"]["conf_thres"].clone();

    picture(&[(Shape::Square, [50, 40, 110])]).0.save(scratch.path("a.png")).unwrap();
    let detect = |flags: &str| {
        json(&run(&scratch, &format!("detect --weights n.mpk --source a.png --json {flags}")).succeeded())
    };
    assert_eq!(detect("--conf-thres best"), detect(&format!("--imgsz 96 --conf-thres {best}")));
    assert_ne!(detect("--conf-thres 0.01"), detect("--imgsz 640 --conf-thres 0.01"));
    let export = run(&scratch, "export --weights n.mpk --nms --conf-thres best").succeeded();
    assert!(export.stdout.contains(&format!("1x3x640x640, NMS at confidence {best} ")), "{}", export.stdout);
    assert!(export.stderr.contains("export it with --imgsz 96"), "{}", export.stderr);
}

#[test]
fn a_model_of_one_class_finds_its_dataset_from_another_folder_until_that_is_gone() {
    let scratch = Scratch::with_dataset();
    scratch.run(&train(&["--noplots", "--epochs", "1", "--single-cls"])).succeeded();
    let val = || {
        let mut command =
            scratch.command(&["val", "--weights", &BEST["runs/".len()..], "--device", "cpu", "--noplots"]);
        Outcome::of(command.current_dir(scratch.path("runs")))
    };
    let stderr = val().succeeded().stderr;
    assert!(stderr.contains("data.yaml: 1 class; val: 6 images"), "{stderr}");
    std::fs::rename(scratch.path("set"), scratch.path("moved")).unwrap();
    val().failed(2, &["data.yaml, which is not there; give --data"]);
}

#[test]
fn a_model_that_records_nothing_keeps_the_old_defaults() {
    let scratch = with_released_model();
    assert_eq!(DetectorOptions::for_weights(scratch.path("n.mpk")).unwrap().imgsz, 640);
    picture(&[]).0.save(scratch.path("a.png")).unwrap();
    run(&scratch, "detect --weights n.mpk --source a.png --conf-thres best")
        .failed(2, &["at 640 px", "none for n.mpk"]);
    run(&scratch, "val --weights n.mpk").failed(2, &["has 3 classes, but coco128.yaml names 80", "--data"]);
}
