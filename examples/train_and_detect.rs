//! Trains a small model on the built-in dataset, and finds shapes in a picture with it.
//!
//! `cargo run --release --example train_and_detect`

use std::ops::ControlFlow;

use yolotrain::{Detector, DetectorOptions, Event};

const SIDE: u32 = 96;

fn main() -> yolotrain::Result<()> {
    let flags = ["--data", "shapes.yaml", "--weights", "", "--cfg", "tiny.yaml", "--imgsz", "96", "--epochs", "15"];
    let outcome = yolotrain::train(flags, |event| {
        if let Event::EpochEnded { epoch, metrics: Some(metrics), .. } = event {
            println!("epoch {epoch}: mAP50 {:.3}", metrics.map50);
        }
        ControlFlow::Continue(())
    })?;

    let mut options = DetectorOptions::default();
    options.imgsz = SIDE as usize;
    let detector = Detector::load(outcome.folder.join("weights/best.mpk"), &options)?;
    let in_square = |at: u32| (30..60).contains(&(at % SIDE)) && (30..60).contains(&(at / SIDE));
    let pixels: Vec<u8> = (0..SIDE * SIDE).flat_map(|at| if in_square(at) { [220, 40, 40] } else { [90; 3] }).collect();
    for detection in detector.detect_rgb(SIDE, SIDE, &pixels)? {
        println!("{detection:?}");
    }
    Ok(())
}
