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
