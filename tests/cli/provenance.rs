//! A run's folder and report say what the run really was, across `--config`, `--nosave` and resumes.

use crate::harness::{Outcome, Scratch, train};
use crate::outputs::{BEST, with_model};

const REPORT: &str = "runs/train/exp/report.html";

#[test]
fn config_starts_a_new_folder_from_anywhere_and_exist_ok_says_what_it_replaces() {
    let scratch = with_model();
    std::fs::copy(scratch.path(BEST), scratch.path("start.mpk")).unwrap();
    let flags = ["--noplots", "--epochs", "1", "--exist-ok", "--weights", "start.pt"];
    let stderr = scratch.run(&train(&flags)).succeeded().stderr;
    assert!(stderr.contains("--exist-ok replaces its weights/best.mpk, weights/last.mpk"), "{stderr}");

    let before = std::fs::read(scratch.path(BEST)).unwrap();
    let mut again = scratch.command(&["--config", "../runs/train/exp/opt.yaml", "--project", "../runs/train"]);
    Outcome::of(again.args(["--seed", "5"]).current_dir(scratch.path("set"))).succeeded();
    assert!(std::fs::read(scratch.path(BEST)).unwrap() == before && scratch.path("runs/train/exp2/opt.yaml").exists());

    let stderr = scratch
        .run(&train(&[&flags[..], &["--resume", "runs/train/exp", "--epochs", "2"]].concat()))
        .succeeded()
        .stderr;
    assert!(!stderr.contains("is ignored"), "{stderr}");
}

#[test]
fn a_resumed_run_reports_its_own_model_and_every_command() {
    let scratch = with_model();
    scratch.run(&["--resume", "--epochs", "2", "--hyp", "med"]).succeeded();
    let page = scratch.read(REPORT);
    let (first, then) = page.split_once("After 1 epochs it was resumed").unwrap();
    assert!(first.contains("<bdi>tiny.yaml: ") && first.contains("--epochs 1 ") && !first.contains("--hyp"), "{first}");
    assert!(then.contains("--resume") && then.contains("--epochs 2 --hyp"), "{then}");
}

#[test]
fn a_resume_notices_other_labels_but_not_another_place() {
    let scratch = with_model();
    let resume =
        |epochs| scratch.run(&["--resume", "--data", "moved/data.yaml", "--epochs", epochs]).succeeded().stderr;
    std::fs::rename(scratch.path("set"), scratch.path("moved")).unwrap();
    assert!(!resume("2").contains("changed"));

    let before = std::fs::read(scratch.path(BEST)).unwrap();
    // No model finds these, so every epoch from here on is less fit than those before.
    (0..6).for_each(|index| _ = scratch.write(&format!("moved/labels/{index}.txt"), "0 0.5 0.5 0.04 0.9\n"));
    let stderr = resume("3");
    for part in ["training images or labels have changed", "best.mpk and --patience start afresh"] {
        assert!(stderr.contains(part), "{stderr}");
    }
    assert!(scratch.read(REPORT).contains("<dd>3 of 3</dd>"));
    assert!(std::fs::read(scratch.path("runs/train/exp/weights/best-of-2-epochs.mpk")).unwrap() == before);
    assert!(!resume("4").contains("changed"));
}

#[test]
fn nosave_still_keeps_the_epochs_of_save_period() {
    let scratch = Scratch::with_dataset();
    scratch.run(&train(&["--noplots", "--nosave", "--save-period", "1"])).succeeded();
    assert!(scratch.path("runs/train/exp/weights/epoch0.mpk").exists());
}

#[test]
fn the_cap_on_detections_fits_a_crowd_and_a_smaller_one_is_warned_of() {
    let scratch = Scratch::with_dataset();
    let dot = |index: u16| {
        format!("0 {} {} 0.04 0.04\n", 0.03 + f32::from(index % 20) / 21.0, 0.03 + f32::from(index / 20) / 21.0)
    };
    scratch.write("set/labels/0.txt", (0..400).map(dot).collect::<String>());
    let stderr = scratch.run(&train(&["--noplots", "--epochs", "1"])).succeeded().stderr;
    assert!(stderr.contains("Validating with --max-det 800") && !stderr.contains("cuts off"), "{stderr}");
    let stderr =
        scratch.run(&train(&["--noplots", "--epochs", "1", "--exist-ok", "--max-det", "5"])).succeeded().stderr;
    assert!([stderr, scratch.read(REPORT)].iter().all(|text| text.contains("--max-det 5 cuts off detections")));
}
