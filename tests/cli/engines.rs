//! `--engine burn`, which trains with Burn's kernels instead of ours.

use crate::devices::adapter;
use crate::harness::Scratch;

/// The demonstration on 16 of its images. With a high rate and no warping, 16 steps are enough to show it learning.
const SHORT_DEMO: &str = "--data shapes.yaml --weights= --cfg tiny.yaml --optimizer AdamW --imgsz 64 --epochs 8 \
                          --batch-size 8 --fraction 0.0625 --noval --noplots \
                          --hyp demo lr0=0.03 lrf=1 mosaic=0 scale=0 translate=0 fliplr=0";

#[test]
#[cfg_attr(not(has_adapter), ignore = "needs a GPU or a software adapter")]
fn burn_trains_the_demonstration_on_an_adapter_as_our_kernels_do_on_the_cpu() {
    let scratch = Scratch::new();
    let adapter = adapter(&scratch, "adapter", |_| true);
    let run = |more: &str| scratch.run(&Vec::from_iter(SHORT_DEMO.split(' ').chain(more.split(' ')))).succeeded();
    let said = run(&format!("--engine burn --device {} --name burn", adapter["index"])).stderr;
    let is_device =
        |line: &str| line.contains(adapter["name"].as_str().unwrap()) && line.contains("Burn's own kernels");
    assert!(said.lines().any(is_device), "{said}");

    let rows = scratch.table("runs/train/burn/results.csv");
    let [boxes, classes] = [1, 3].map(|column| rows[7][column] / rows[0][column]);
    assert!(boxes < 0.95 && classes < 0.8, "{rows:?}");

    run("--device cpu --name own");
    let difference = scratch.loss_difference("burn", "own", 8);
    assert!(difference < 5e-3, "{difference}");
}
