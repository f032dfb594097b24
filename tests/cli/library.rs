//! The library, as another program uses it.

use std::ops::ControlFlow;

use yolotrain::{Detector, DetectorOptions, ErrorKind, Event};

use crate::harness::{Scratch, train};

#[test]
fn a_callback_follows_a_run_and_stops_it_and_the_result_predicts() {
    let scratch = Scratch::with_dataset();
    let [data, project] = ["set/data.yaml", "runs"].map(|path| scratch.path(path).display().to_string());
    let mut batches = Vec::new();
    let stopped = yolotrain::train(train(&["--data", &data, "--project", &project, "--noplots"]), |event| {
        if let Event::BatchEnded { epoch, batch, .. } = event {
            batches.push((epoch, batch));
        }
        if batches.len() < 2 { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    });
    assert_eq!((stopped.unwrap_err().kind(), batches), (ErrorKind::Interrupted, vec![(0, 0), (0, 1)]));

    let mut epochs = Vec::new();
    let resumed = yolotrain::train(["--resume", &project], |event| {
        if let Event::EpochEnded { epoch, metrics, .. } = event {
            epochs.push((epoch, metrics.is_some()));
        }
        ControlFlow::Continue(())
    });
    assert_eq!(epochs, [(0, true), (1, true)]);

    let mut options = DetectorOptions::default();
    (options.device, options.imgsz, options.conf_thres) = ("cpu".into(), 64, 0.001);
    let detector = Detector::load(resumed.unwrap().folder.join("weights/best.mpk"), &options).unwrap();
    assert!(!detector.detect_file(scratch.path("set/images/0.png")).unwrap().is_empty());

    let unknown = yolotrain::train(["--speed", "11"], |_| ControlFlow::Continue(())).unwrap_err();
    assert!(unknown.kind() == ErrorKind::Input && unknown.to_string().contains("--speed"));
}
