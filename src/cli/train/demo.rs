//! What the program does without any argument: a small run that needs no download.

use super::{Args, STOP};
use crate::data::DEMO;
use crate::error::Result;
use crate::report::command_line;

const FLAGS: &str = "--weights= --cfg tiny.yaml --hyp demo --optimizer AdamW --imgsz 96 --epochs 40 --name demo";

pub fn run() -> Result<()> {
    let flags: Vec<_> = ["--data", DEMO].into_iter().chain(FLAGS.split(' ')).collect();
    tracing::info!(
        "No arguments, so this is a demonstration: a tiny model learns generated shapes. It is the same as\n  {}",
        command_line(&flags)
    );
    let outcome = super::launch(&Args::parse(flags)?, &STOP, &|_| ())?;
    let best = outcome.folder.join("weights").join("best.mpk");
    let (report, best) = (outcome.folder.join("report.html"), best.to_string_lossy());
    tracing::info!(
        "\nOpen {} to see how it went. This model knows only those shapes; to measure it again:\n  {}\n\
         For your own objects, check a folder of labelled photos or its data.yaml, and train on it:\n  {}\n  {}",
        report.display(),
        command_line(&["val", "--weights", &best, "--data", DEMO, "--imgsz", "96"]),
        command_line(&["check", "--data", "path/to/photos"]),
        command_line(&["--data", "path/to/photos", "--weights", "yolo11n.pt", "--epochs", "100"]),
    );
    Ok(())
}
