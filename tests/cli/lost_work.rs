//! What may befall a run from outside: a hang-up, a renamed folder, images that vanish or hang, too little memory.

use std::process::Command;

use crate::harness::{Scratch, train};
use crate::running::{Running, signal};

const RESULTS: &str = "runs/train/exp/results.csv";

/// A run that would go on for ever, validating on the one image in `set/other/images`.
fn endless(scratch: &Scratch, launcher: &[&str]) -> Running {
    scratch.write("set/data.yaml", "train: images\nval: other/images\nnames: [a, b]\n");
    scratch.write("set/other/images/0.png", std::fs::read(scratch.path("set/images/0.png")).unwrap());
    scratch.write("set/other/labels/0.txt", scratch.read("set/labels/0.txt"));
    let flags = train(&["--noplots", "--epochs", "100000", "--patience", "0"]);
    Running::until(scratch, scratch.command_under(launcher, &flags), RESULTS, 1)
}

#[test]
fn a_signal_that_was_ignored_stays_so() {
    let scratch = Scratch::with_dataset();
    let running = endless(&scratch, &["nohup"]);
    signal("HUP", running.id());
    let rows = scratch.table(RESULTS).len() + 3;
    while scratch.table(RESULTS).len() < rows {
        assert!(!scratch.read("stderr.txt").contains("Saving the run"));
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    signal("TERM", running.id());
    running.wait().failed(130, &["--resume"]);
}

#[test]
fn a_renamed_run_is_saved_in_its_own_folder_and_not_in_the_one_that_took_its_name() {
    let scratch = Scratch::with_dataset();
    let running = endless(&scratch, &[]);
    signal("STOP", running.id());
    std::fs::rename(scratch.path("runs/train/exp"), scratch.path("runs/train/old")).unwrap();
    let theirs = ["weights/last.mpk", "weights/best.mpk"].map(|file| format!("runs/train/exp/{file}"));
    theirs.iter().for_each(|file| _ = scratch.write(file, "theirs"));
    signal("CONT", running.id());
    running.wait().failed(1, &["--resume runs/train/old/weights/last.mpk"]);
    assert_eq!(theirs.map(|file| scratch.read(&file)), ["theirs"; 2]);
}

#[test]
fn validation_images_that_vanish_stop_the_run() {
    let scratch = Scratch::with_dataset();
    let running = endless(&scratch, &[]);
    std::fs::remove_dir_all(scratch.path("set/other/images")).unwrap();
    running.wait().failed(1, &["1 of 1 validation images can no longer be read", "--resume"]);
}

#[test]
fn a_validation_image_that_never_comes_does_not_block_a_stop() {
    let scratch = Scratch::with_dataset();
    let running = endless(&scratch, &[]);
    let (pipe, image) = (scratch.path("pipe"), scratch.path("set/other/images/0.png"));
    assert!(Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    std::fs::rename(pipe, &image).unwrap();
    let _other_end = std::fs::File::create(image).unwrap();
    signal("TERM", running.id());
    running.wait().failed(130, &["--resume"]);
}

#[test]
#[cfg(target_os = "linux")]
fn a_batch_that_the_memory_cannot_hold_is_refused() {
    let scratch = Scratch::with_dataset();
    let limited = ["sh", "-c", r#"ulimit -v 4000000; exec "$0" "$@""#];
    let mut command = scratch.command_under(&limited, &train(&["--imgsz", "8192", "--batch-size", "6"]));
    crate::harness::Outcome::of(command.env("RAYON_NUM_THREADS", "2")).failed(2, &["--batch-size", "--imgsz"]);
}
