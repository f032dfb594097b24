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
    let report = outcome.folder.join("report.html");
    let (data, best) = (["--data", "path/to/data.yaml"], best.to_string_lossy());
    tracing::info!(
        "\nOpen {} to see how it went. To go on with your own data, describe it in a data.yaml:\n  \
         train: images/train\n  val: images/val\n  names: [cat, dog]\n\
         Then check it, train on it, and try the result as you can try this one:\n  {}\n  {}\n  {}",
        report.display(),
        command_line(&[&["check"][..], &data].concat()),
        command_line(&[&data[..], &["--weights", "yolov5s.mpk", "--epochs", "100"]].concat()),
        command_line(&["detect", "--weights", &best, "--imgsz", "96", "--source", "path/to/photos"]),
    );
    Ok(())
}
