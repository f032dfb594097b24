//! The library's public items, and the example that was released with them.

use std::ffi::OsString;
use std::fmt::Debug;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use yolotrain::{Detection, Detector, DetectorOptions, Error, ErrorKind, Event, Metrics, Outcome};

use super::released;
use crate::harness::{self, Scratch};

mod example {
    include!("../../fixtures/released/train_and_detect.rs");

    pub fn run() {
        main().unwrap();
    }
}

/// The example writes into its working folder and the user's cache, so this test runs itself again in a scratch one.
#[test]
fn the_released_example_trains_and_finds_its_square() {
    const INSIDE: &str = "YOLOTRAIN_TEST_IN_SCRATCH";
    if std::env::var_os(INSIDE).is_some() {
        return example::run();
    }
    let scratch = Scratch::new();
    scratch.run(&["devices", "--use", "cpu"]).succeeded();
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", "promises::library::the_released_example_trains_and_finds_its_square", "--nocapture"]);
    let printed = harness::Outcome::of(scratch.confine(&mut command).env(INSIDE, "1")).succeeded().stdout;
    assert!(printed.contains("epoch 24: mAP50 0.") && printed.contains(r#"name: "square""#), "{printed}");
}

/// Compiling is most of this test: each binding states a type, and each call a bound, that programs may rely on.
#[test]
fn the_public_items_keep_their_types_traits_and_defaults() {
    fn shareable<T: Send + Sync + Unpin + 'static>() {}
    fn value<T: Clone + Debug + Send + Sync + Unpin + 'static>() {}
    fn plain<T: Copy + Debug + PartialEq + Send + Sync + 'static>() {}
    fn error<T: std::error::Error>() {}
    fn key<T: Eq>() {}
    fn record<T: Default + serde::Serialize + serde::de::DeserializeOwned>() {}
    fn printable<T: PartialEq + serde::Serialize>() {}
    let _ = [shareable::<Detector>, value::<DetectorOptions>, value::<Detection>, value::<Outcome>, value::<Error>];
    let _ = [plain::<Event>, plain::<Metrics>, plain::<ErrorKind>, key::<ErrorKind>, error::<Error>];
    let _ = [record::<Metrics>, printable::<Detection>];
    let _: fn() -> ExitCode = yolotrain::run_command_line;
    let _: fn(Outcome) -> (PathBuf, Metrics) = |outcome| (outcome.folder, outcome.metrics);
    let _: fn(Metrics) -> [f64; 5] = |it| [it.precision, it.recall, it.map50, it.map50_95, it.fitness()];
    let _: fn(Detection) -> (usize, String, f32, [f32; 4]) = |it| (it.class, it.name, it.confidence, it.xyxy);
    let _: fn(yolotrain::Result<u8, i8>) -> Result<u8, i8> = |result| result;
    let _ =
        [ErrorKind::Input, ErrorKind::Failed, ErrorKind::OutOfMemory, ErrorKind::DeviceLost, ErrorKind::Interrupted];

    let listener = |event| {
        if let Event::BatchEnded { epoch, batch, batches, .. } = event {
            let _: [usize; 3] = [epoch, batch, batches];
        }
        if let Event::EpochEnded { epoch, losses, metrics, .. } = event {
            let _: (usize, [f32; 3], Option<Metrics>) = (epoch, losses, metrics);
        }
        ControlFlow::Continue(())
    };
    let refused: Result<Outcome, Error> = yolotrain::train(vec![OsString::from("--unknown")], listener);
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::Input);

    let DetectorOptions { device, imgsz, conf_thres, iou_thres, max_det, classes, agnostic_nms, augment, half, .. } =
        DetectorOptions::default();
    assert_eq!((imgsz, conf_thres, iou_thres, max_det), (640_usize, 0.25_f32, 0.45_f32, 1000_usize));
    let _: (&String, &Vec<usize>) = (&device, &classes);
    assert!(device.is_empty() && classes.is_empty() && !agnostic_nms && !augment && !half);

    let (scratch, mut options) = (released(), DetectorOptions::default());
    (options.device, options.imgsz) = ("cpu".into(), 96);
    let detector: Detector = Detector::load(scratch.path("run/weights/best.mpk"), &options).unwrap();
    let names: &[String] = detector.names();
    assert_eq!(names, ["disc", "square", "triangle"]);
    let found: Vec<Detection> = detector.detect_file(scratch.path("images/0.png")).unwrap();
    let pixels = image::open(scratch.path("images/0.png")).unwrap().into_rgb8().into_raw();
    assert!(!found.is_empty() && detector.detect_rgb(96_u32, 96_u32, &pixels).unwrap() == found);
}
