//! `export`, as a user runs it.

use crate::harness::Scratch;
use crate::trained::WEIGHTS;

fn with_weights() -> Scratch {
    let scratch = Scratch::new();
    scratch.write("my run/best.mpk", &*WEIGHTS);
    scratch
}

fn holds(scratch: &Scratch, file: &str, text: &str) -> bool {
    std::fs::read(scratch.path(file)).unwrap().windows(text.len()).any(|window| window == text.as_bytes())
}

#[test]
fn onnx_lands_beside_the_weights_with_its_sides_rounded_up() {
    let scratch = with_weights();
    let outcome = scratch.run(&["export", "--weights", "my run/best.mpk", "--img", "100", "160"]).succeeded();
    assert!(outcome.stdout.contains("3 classes, input 1x3x128x160"), "{}", outcome.stdout);
    assert!(outcome.stderr.contains("multiple of 32"), "{}", outcome.stderr);
    assert!(holds(&scratch, "my run/best.onnx", "{0: 'disc', 1: 'square', 2: 'triangle'}"));
}

#[test]
fn the_output_may_be_a_new_folder_or_a_name_that_implies_the_format() {
    let scratch = with_weights();
    scratch.run(&["export", "--weights", "my run/best.mpk", "--dynamic", "--output", "out/"]).succeeded();
    assert!(holds(&scratch, "out/best.onnx", "height"));
    let outcome = scratch.run(&["export", "--weights", "my run/best.mpk", "--output", "a/b.safetensors"]).succeeded();
    assert!(outcome.stdout.contains("115 tensors") && holds(&scratch, "a/b.safetensors", "model.14.anchors"));
}

#[test]
fn half_halves_the_file_and_nms_takes_its_thresholds() {
    let scratch = with_weights();
    let export = |flags: &str| {
        let flags: Vec<_> = flags.split(' ').collect();
        let outcome = scratch.run(&[&["export", "--weights", "my run/best.mpk", "--imgsz", "96"], &flags[..]].concat());
        (outcome.succeeded().stdout, scratch.path("my run/best.onnx").metadata().unwrap().len())
    };
    let ((stdout, whole), (_, half)) = (export("--nms --topk-all 7 --conf 0.5"), export("--nms --half"));
    assert!(stdout.contains("NMS at confidence 0.5 and IoU 0.45, for up to 7 detections"), "{stdout}");
    assert!(10 * half < 6 * whole && holds(&scratch, "my run/best.onnx", "NonMaxSuppression"), "{half} of {whole}");
}

#[test]
fn an_exported_file_is_not_called_damaged() {
    let scratch = with_weights();
    for (file, what) in [("a.onnx", "this is an ONNX file"), ("a.safetensors", "this is a safetensors file")] {
        scratch.run(&["export", "--weights", "my run/best.mpk", "--output", file]).succeeded();
        scratch.run(&["val", "--weights", file, "--device", "cpu"]).failed(2, &[what]);
    }
}

#[test]
#[cfg_attr(not(has_shared), ignore = "needs ../shared")]
fn ultralytics_models_keep_their_size_and_their_description_replaces_no_file_of_the_users() {
    let scratch = Scratch::new();
    let weights = crate::support::shared("weights/yolo26l-narrow.pt");
    let export = |flags: &[&str]| scratch.run(&[&["export", "--weights", weights.to_str().unwrap()], flags].concat());
    let stdout = export(&["--output", "a.onnx", "--nms-free"]).succeeded().stdout;
    assert!(stdout.contains("input 1x3x160x160, the one-to-one head"), "{stdout}");
    for _ in 0..2 {
        export(&["--output", "a.safetensors"]).succeeded();
    }
    assert!(scratch.read("a.yaml").contains("end2end: true"));
    scratch.write("data.yaml", "kept");
    export(&["--output", "data.safetensors"]).failed(2, &["data.yaml", "would replace"]);
    assert_eq!(scratch.read("data.yaml"), "kept");
}

#[test]
fn slips_are_refused_and_replace_nothing() {
    let scratch = Scratch::new();
    for name in ["best.mpk", "model.bin"] {
        scratch.write(name, "kept");
    }
    let export = |args: &[&str]| scratch.run(&[&["export", "--weights", "model.bin"], args].concat());
    export(&["--output", "best.mpk"]).failed(2, &["best.mpk", "end it in .onnx"]);
    export(&["--output", "./model.bin"]).failed(2, &["the weights file itself"]);
    export(&["--format", "safetensors", "--output", "a.onnx"]).failed(2, &["end it in .safetensors"]);
    export(&["--format", "safetensors", "--dynamic"]).failed(2, &["only to ONNX"]);
    export(&["--format", "tflite"]).failed(2, &["onnx, safetensors"]);
    export(&["--imgsz", "0"]).failed(2, &["--imgsz"]);
    export(&[]).failed(2, &["model.bin", "not a checkpoint"]);
    assert_eq!([scratch.read("best.mpk"), scratch.read("model.bin")], ["kept"; 2]);
    assert!(!scratch.path("model.onnx").exists());
}
