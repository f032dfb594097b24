//! What a run shows and leaves in its folder.

use std::process::Stdio;

use crate::harness::{Outcome, Scratch, train};

const RUN: &str = "runs/train/exp";
const PICTURES: [&str; 14] = [
    "F1_curve.png",
    "PR_curve.png",
    "P_curve.png",
    "R_curve.png",
    "confusion_matrix.png",
    "labels.jpg",
    "results.png",
    "train_batch0.jpg",
    "train_batch1.jpg",
    "train_batch2.jpg",
    "val_batch0_labels.jpg",
    "val_batch0_pred.jpg",
    "val_batch1_labels.jpg",
    "val_batch1_pred.jpg",
];

fn pictures(scratch: &Scratch, run: &str) -> Vec<String> {
    let names = scratch.path(run).read_dir().unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let mut pictures: Vec<_> = names.filter(|name| name.ends_with(".png") || name.ends_with(".jpg")).collect();
    pictures.sort();
    pictures
}

fn epochs(csv: &str) -> Vec<&str> {
    csv.lines().skip(1).map(|line| line.split(',').next().unwrap().trim()).collect()
}

#[test]
fn a_run_reports_on_the_console_and_in_its_folder() {
    let scratch = Scratch::with_dataset();
    let Outcome { stdout, stderr, .. } = scratch.run(&train(&[])).succeeded();
    for part in ["Device:  CPU", "Dataset: ", "Model:   ", "Epoch 1/2  box ", " img/s", "Epoch 2/2  P "] {
        assert!(stderr.contains(part), "no {part:?} in:\n{stderr}");
    }
    assert!(!stderr.contains(['\r', '\x1b']), "without a terminal the lines are plain:\n{stderr}");
    let table: Vec<Vec<_>> =
        stdout.trim().lines().take(5).map(|line| line.split_whitespace().take(3).collect()).collect();
    assert_eq!(table[1..], [["all", "6", "6"], ["<b>cat</b>", "3", "3"], ["собака", "3", "3"], ["unused", "0", "0"]]);

    let read = |name: &str| scratch.read(&format!("{RUN}/{name}"));
    let log = read("log.txt");
    assert!(stderr.lines().chain(stdout.lines()).all(|line| log.contains(line)), "{log}");
    assert_eq!(epochs(&read("results.csv")), ["0", "1"]);
    let metrics: serde_json::Value = serde_json::from_str(&read("metrics.json")).unwrap();
    assert_eq!(metrics["classes"][1]["name"], "собака");

    assert_eq!(pictures(&scratch, RUN), PICTURES);
    for name in PICTURES {
        let picture = image::open(scratch.path(RUN).join(name)).unwrap().into_rgb8();
        assert!(picture.iter().any(|&value| value < 100), "{name} is blank");
    }
    let page = read("report.html");
    assert!(page.contains("&lt;b&gt;cat") && !page.contains("<b>cat") && page.contains("--epochs 2"));
    assert_eq!(page.matches("src=\"data:image/png").count(), 6);
    assert_eq!(page.matches("src=").count(), page.matches("src=\"data:").count());
}

#[test]
fn runs_that_start_together_get_a_folder_each_and_noplots_draws_nothing() {
    let scratch = Scratch::with_dataset();
    std::thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| scratch.run(&train(&["--noplots"])).succeeded());
        }
    });
    for run in [RUN, "runs/train/exp2"] {
        assert_eq!(epochs(&scratch.read(&format!("{run}/results.csv"))), ["0", "1"]);
        assert_eq!(pictures(&scratch, run), [""; 0]);
        assert!(!scratch.read(&format!("{run}/report.html")).contains("<img"));
    }
}

/// A folder in a file's place refuses its replacement on every system, as an open file does on Windows.
#[test]
fn files_that_are_held_open_cost_a_warning_each_and_no_row() {
    let scratch = Scratch::with_dataset();
    let held = ["results.csv", "labels.jpg"].map(|name| scratch.path(RUN).join(name));
    held.iter().for_each(|path| std::fs::create_dir_all(path).unwrap());
    let stderr = scratch.run(&train(&["--exist-ok"])).succeeded().stderr;
    for warning in ["results.csv: cannot update it", "labels.jpg: cannot replace it"] {
        assert_eq!(stderr.matches(warning).count(), 1, "{stderr}");
    }
    let complete = scratch.read(&format!("{RUN}/results-complete.csv"));
    assert_eq!(epochs(&complete), ["0", "1"]);

    std::fs::remove_dir(&held[0]).unwrap();
    scratch.run(&["--resume", "--epochs", "3"]).succeeded();
    let resumed = scratch.read(&format!("{RUN}/results.csv"));
    assert!(resumed.starts_with(&complete) && epochs(&resumed) == ["0", "1", "2"], "{resumed}");
    assert!(!scratch.path(RUN).join("results-complete.csv").exists());
}

#[test]
fn a_run_outlives_the_pipe_that_it_prints_to() {
    let scratch = Scratch::with_dataset();
    let mut child =
        scratch.command(&train(&["--noplots"])).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    drop((child.stdout.take(), child.stderr.take()));
    assert!(child.wait().unwrap().success());
    assert!(scratch.read(&format!("{RUN}/log.txt")).contains("Instances"));
}
