//! Signals and a full disk, in the middle of a run.

use std::time::Duration;

use crate::harness::{Outcome, Scratch, train};
use crate::running::{Running, signal};

const RESULTS: &str = "runs/train/exp/results.csv";

#[test]
fn a_run_that_is_stopped_or_killed_resumes_to_the_same_results() {
    let scratch = Scratch::with_dataset();
    let flags = train(&["--noplots", "--epochs", "30"]);
    let mut command = scratch.command(&flags);
    for (name, rows) in [("INT", 1), ("KILL", 3), ("TERM", 5)] {
        let rows = rows.max(scratch.table(RESULTS).len() + 1);
        let running = Running::until(&scratch, command, RESULTS, rows);
        if name == "INT" {
            signal("STOP", running.id());
            scratch.run(&["--resume"]).failed(2, &["another run is using this folder"]);
            signal("CONT", running.id());
        }
        signal(name, running.id());
        let outcome = running.wait();
        if name != "KILL" {
            outcome.failed(130, &["yolotrain --resume runs/train/exp/weights/last.mpk"]);
        }
        command = scratch.command(&["--resume"]);
    }
    Outcome::of(&mut command).succeeded();
    scratch.run(&flags).succeeded();
    assert_eq!(scratch.read(RESULTS), scratch.read("runs/train/exp2/results.csv"));
}

#[test]
fn a_full_disk_is_reported_by_name_and_the_checkpoint_stays_whole() {
    let scratch = Scratch::with_dataset();
    scratch.run(&train(&["--noplots"])).succeeded();
    let last = || std::fs::read(scratch.path("runs/train/exp/weights/last.mpk")).unwrap();
    let (before, more) = (last(), ["--resume", "--epochs", "3"]);
    let small_files = ["sh", "-c", r#"trap '' XFSZ; ulimit -f 200; exec "$0" "$@""#];
    let outcome =
        Outcome::of(&mut scratch.command_under(&small_files, &more)).failed(1, &["last.mpk: cannot write it"]);
    assert!(last() == before && !outcome.stderr.contains("Finished"));
    scratch.run(&more).succeeded();
}

/// A run that is stuck reading a file of `folder`, for as long as the returned end of that pipe stays open.
fn stuck(scratch: &Scratch, folder: &str) -> (Running, std::fs::File) {
    scratch.write("set/data.yaml", "train: images\nval: other/images\nnames: [a, b]\n");
    scratch.write("set/other/images/0.png", std::fs::read(scratch.path("set/images/0.png")).unwrap());
    scratch.write("set/other/labels/0.txt", scratch.read("set/labels/0.txt"));
    let flags = train(&["--noplots", "--epochs", "1000", "--cache", "off"]);
    let running = Running::until(scratch, scratch.command(&flags), RESULTS, 1);
    let (pipe, image) = (scratch.path("pipe"), scratch.path(folder).join("0.png"));
    assert!(std::process::Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    std::fs::rename(pipe, &image).unwrap();
    (running, std::fs::File::create(image).unwrap())
}

#[test]
fn ctrl_c_does_not_wait_for_a_batch_that_never_comes() {
    let scratch = Scratch::with_dataset();
    let (running, _pipe) = stuck(&scratch, "set/images");
    signal("INT", running.id());
    running.wait().failed(130, &["yolotrain --resume"]);
}

#[test]
fn a_second_ctrl_c_ends_a_run_that_cannot_save() {
    let scratch = Scratch::with_dataset();
    let (running, _pipe) = stuck(&scratch, "set/other/images");
    signal("INT", running.id());
    while !scratch.read("stderr.txt").contains("A second Ctrl-C") {
        std::thread::sleep(Duration::from_millis(10));
    }
    // Two signals in one instant count as one.
    std::thread::sleep(Duration::from_millis(100));
    signal("INT", running.id());
    running.wait().failed(130, &[]);
}
