//! YOLOv5's command lines for `val`, `detect` and `export`, and flags that are checked before a download.

use crate::harness::{Outcome, Scratch, train};
use crate::outputs::{BEST, detect, json, with_model};

fn run(scratch: &Scratch, line: &str) -> Outcome {
    scratch.run(&line.split_whitespace().collect::<Vec<_>>())
}

#[test]
fn each_flag_without_a_meaning_here_says_why() {
    let scratch = with_model();
    let cases = [
        ("val --data set/data.yaml --device cpu --noplots", "--dnn --save-hybrid"),
        ("detect --source set/images --device cpu --nosave", "--data d.yaml --visualize --update --dnn"),
        (
            "export",
            "--data d.yaml --device 0 --inplace --keras --optimize --int8 --simplify --verbose --workspace 4 \
             --agnostic-nms --topk-per-class 9 --max-det 9 --iou-thres 0.4 --conf-thres 0.2",
        ),
    ];
    for (command, flags) in cases {
        let stderr = run(&scratch, &format!("{command} --weights {BEST} --imgsz 64 {flags}")).succeeded().stderr;
        for flag in flags.split(' ').filter(|word| word.starts_with("--")) {
            assert!(stderr.contains(&format!("warning: {flag} is ignored: ")), "{flag} in:\n{stderr}");
        }
    }
}

#[test]
fn export_takes_a_batch_and_writes_those_formats_that_it_can() {
    let scratch = with_model();
    let flags = "--imgsz 64 --batch-size 3 --opset 17 --include torchscript onnx safetensors";
    let Outcome { stdout, stderr, .. } = run(&scratch, &format!("export --weights {BEST} {flags}")).succeeded();
    assert!(stdout.contains("input 3x3x64x64") && stdout.contains("best.safetensors"), "{stdout}");
    assert!(stderr.contains("torchscript is not written"), "{stderr}");
}

#[test]
fn two_weights_are_an_ensemble_and_two_sizes_are_a_height_and_a_width() {
    let scratch = with_model();
    scratch.run(&train(&["--noplots", "--epochs", "1", "--seed", "1", "--name", "other"])).succeeded();
    let count = |flags: &str| {
        let flags = format!("--source set/images/0.png --nosave --json --iou-thres 1 --max-det 9999 {flags}");
        json(&detect(&scratch, &flags).succeeded())["images"][0]["detections"].as_array().unwrap().len()
    };
    // Without NMS, every anchor of every cell is a detection.
    assert_eq!(count(""), 3 * (64 + 16 + 4));
    assert_eq!(count(&format!("--weights {BEST} runs/train/other/weights/best.mpk")), 2 * 252);
    assert_eq!(count("--imgsz 32 128"), 252 / 4);
}

#[test]
fn wrong_flags_are_found_before_a_dataset_is_asked_for() {
    let scratch = with_model();
    let cases: [(&[&str], &str); 5] = [
        (&["--weights", "nowhere.pt"], "no such weights file"),
        (&["--cfg", "nowhere.yaml"], "no such file or built-in model"),
        (&["--device", "no such adapter"], "no such adapter"),
        (&["--freeze", "3", "99"], "--freeze"),
        (&["--project", "set/data.yaml"], "--project"),
    ];
    for (flags, part) in cases {
        scratch.run(&train(&[&["--data", "coco.yaml"], flags].concat())).failed(2, &[part]);
    }
    run(&scratch, &format!("val --weights {BEST} --data coco.yaml --device cpu")).failed(2, &["has 3 classes"]);
}

#[test]
fn tasks_of_srun_that_cannot_meet_are_refused() {
    let scratch = Scratch::with_dataset();
    let mut task = scratch.command(&train(&[]));
    Outcome::of(task.env("SLURM_PROCID", "1").env("SLURM_STEP_NUM_TASKS", "2")).failed(2, &["srun --mpi=pmix"]);
}
