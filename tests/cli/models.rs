//! `val` and `detect`, with a tiny model that the tests train, and with the COCO-trained YOLOv5n.

use serde_json::{Value, json};
use yolotrain::{Detector, DetectorOptions, ErrorKind};

use crate::harness::{Outcome, Scratch};
use crate::support::shared;
use crate::trained::{SIZE, Shape, WEIGHTS, picture};

/// A scratch folder with the model `n.mpk`, and the dataset `data.yaml`: two discs in image 25, a square in image 34.
fn scene() -> Scratch {
    let scratch = Scratch::new();
    scratch.write("n.mpk", &*WEIGHTS);
    std::fs::create_dir(scratch.path("images")).unwrap();
    let discs = [(Shape::Disc, [20, 30, 90]), (Shape::Disc, [160, 70, 100])];
    for (stem, shapes) in [("0025", &discs[..]), ("0034", &[(Shape::Square, [50, 40, 110])])] {
        let (image, rows) = picture(shapes);
        image.save(scratch.path(&format!("images/{stem}.jpg"))).unwrap();
        scratch.write(&format!("labels/{stem}.txt"), rows);
    }
    scratch.write("data.yaml", format!("train: images\nval: images\nnames: {}\n", json!(names())));
    scratch
}

fn names() -> Vec<String> {
    (0..3).map(|class| format!("kind{class}")).collect()
}

fn arguments<'a>(subcommand: &'a str, flags: &'a str) -> Vec<&'a str> {
    let common = [subcommand, "--weights", "n.mpk", "--device", "cpu", "--imgsz", "96", "--project", "out"];
    common.into_iter().chain(flags.split_whitespace()).collect()
}

fn run(scratch: &Scratch, subcommand: &str, flags: &str) -> Outcome {
    scratch.run(&arguments(subcommand, flags))
}

fn parse(text: &str) -> Value {
    serde_json::from_str(text).unwrap_or_else(|error| panic!("{error} in:\n{text}"))
}

#[track_caller]
fn assert_near(value: &Value, expected: f64, tolerance: f64) {
    assert!((value.as_f64().unwrap() - expected).abs() <= tolerance, "{value} is not {expected} +- {tolerance}");
}

#[test]
#[cfg_attr(not(has_shared), ignore = "needs ../shared")]
fn yolov5n_finds_the_zebra_in_a_photo() {
    let (weights, photo) = (shared("weights/yolov5n.pt"), shared("datasets/coco128/images/train2017/000000000034.jpg"));
    let flags = ["--weights", weights.to_str().unwrap(), "--source", photo.to_str().unwrap(), "--imgsz", "192"];
    let outcome = Scratch::new().run(&[&arguments("detect", "--json")[..], &flags].concat()).succeeded();
    let zebra = &parse(&outcome.stdout)["images"][0]["detections"][0];
    assert_eq!((&zebra["name"], &zebra["class"]), (&json!("zebra"), &json!(22)));
    for (side, label) in [1.0, 20.0, 442.0, 399.0].into_iter().enumerate() {
        assert_near(&zebra["xyxy"][side], label, 30.0);
    }
}

#[test]
#[cfg_attr(not(has_shared), ignore = "needs ../shared")]
fn val_of_yolov5n_on_coco128_scores_as_yolov5_does() {
    let (weights, data) = (shared("weights/yolov5n.pt"), shared("datasets/coco128/data.yaml"));
    let scratch = Scratch::new();
    let (weights, data) = (weights.to_str().unwrap(), data.to_str().unwrap());
    let outcome =
        scratch.run(&["val", "--weights", weights, "--data", data, "--device", "cpu", "--noplots"]).succeeded();
    let metrics = parse(&scratch.read("runs/val/exp/metrics.json"));
    assert_near(&metrics["map50"], 0.546, 0.005);
    assert_near(&metrics["map50_95"], 0.349, 0.004);
    assert_eq!((&metrics["instances"], metrics["classes"].as_array().unwrap().len()), (&json!(929), 71));
    assert!((outcome.stdout + &outcome.stderr).contains("teddy bear"));
}

#[test]
fn val_writes_the_same_files_on_any_number_of_threads() {
    let scratch = scene();
    for workers in [1, 2] {
        let flags = format!("--data data.yaml --noplots --save-json --save-txt --save-conf --workers {workers}");
        run(&scratch, "val", &flags).succeeded();
    }
    for file in ["metrics.json", "n_predictions.json", "labels/0034.txt"] {
        assert_eq!(scratch.read(&format!("out/exp/{file}")), scratch.read(&format!("out/exp2/{file}")), "{file}");
    }
    let square = &parse(&scratch.read("out/exp/metrics.json"))["classes"][1];
    assert_eq!((&square["name"], &square["instances"]), (&json!("kind1"), &json!(1)));
    assert_near(&square["map50"], 0.995, 1e-9);
    let rows = scratch.read("out/exp/labels/0034.txt");
    assert!(rows.starts_with("1 ") && rows.lines().all(|row| row.split(' ').count() == 6), "{rows}");
}

#[test]
fn val_on_a_coco_file_uses_its_ids_and_gives_cocos_figures() {
    let scratch = scene();
    let category = |(class, name): (usize, String)| json!({"id": 100 + 2 * class, "name": name});
    let annotations = json!({
        "images": [{"id": 7, "file_name": "0034.jpg", "width": SIZE.0, "height": SIZE.1}],
        "categories": names().into_iter().enumerate().map(category).collect::<Vec<_>>(),
        "annotations": [{"id": 1, "image_id": 7, "category_id": 102, "bbox": [50, 40, 110, 110], "area": 12100, "iscrowd": 0}],
    });
    scratch.write("val.json", annotations.to_string());
    scratch.write("coco-style.yaml", "train: val.json\nval: val.json\n");
    let outcome = run(&scratch, "val", "--data coco-style.yaml --noplots --save-json").succeeded();
    let best = &parse(&scratch.read("out/exp/n_predictions.json"))[0];
    assert_eq!((&best["image_id"], &best["category_id"]), (&json!(7), &json!(102)));
    let coco = &parse(&scratch.read("out/exp/metrics.json"))["coco"];
    assert_eq!((&coco["ap50"], &coco["ap_small"]), (&json!(1.0), &json!(-1.0)));
    assert!((outcome.stdout + &outcome.stderr).contains("Average Recall"));
}

#[test]
fn val_refuses_weights_for_other_classes_unless_they_are_all_one() {
    let scratch = scene();
    scratch.write("few.yaml", format!("train: images\nval: images\nnames: {}\n", json!(names()[..2])));
    run(&scratch, "val", "--data few.yaml").failed(2, &["n.mpk has 3 classes", "few.yaml names 2", "--single-cls"]);
    assert!(!scratch.path("out").exists());
    run(&scratch, "val", "--data few.yaml --single-cls --noplots --device flex").succeeded();
    let classes = &parse(&scratch.read("out/exp/metrics.json"))["classes"];
    assert_eq!((classes.as_array().unwrap().len(), &classes[0]["instances"]), (1, &json!(3)));
    assert!(classes[0]["map50"].as_f64().unwrap() > 0.5);
}

#[test]
fn val_matches_classes_by_name_when_their_counts_differ() {
    let scratch = scene();
    scratch.write("labels/0025.txt", "3 0.5 0.5 0.2 0.2\n");
    scratch.write("labels/0034.txt", scratch.read("labels/0034.txt").replacen('1', "0", 1));
    scratch.write("more.yaml", "train: images\nval: images\nnames: [Square, a, b, ring]\n");
    let outcome = run(&scratch, "val", "--data more.yaml --noplots --json --save-json").succeeded();
    let printed = parse(&outcome.stdout);
    assert_eq!(printed, parse(&scratch.read("out/exp/metrics.json")));
    assert_near(&printed["classes"][0]["map50"], 0.995, 1e-9);
    assert_near(&printed["map50"], 0.995 / 2.0, 1e-9);
    for part in ["matched by name: square", "left out: disc, triangle", "does not know ring", "Instances"] {
        assert!(outcome.stderr.contains(part), "{}", outcome.stderr);
    }
    let rows = parse(&scratch.read("out/exp/n_predictions.json"));
    assert!(rows.as_array().unwrap().iter().all(|row| row["category_id"] == 0));
}

/// Small shapes at the edge, where validation's border changes the confidences most.
#[test]
fn the_command_that_val_prints_finds_what_val_says() {
    let scratch = scene();
    for index in 0..12 {
        let shapes =
            [(Shape::Disc, [0, 10 * index, 30 + 3 * index]), (Shape::Square, [100 + 10 * index, 0, 60 - 3 * index])];
        let (image, rows) = picture(&shapes);
        image.save(scratch.path(&format!("images/{index}.png"))).unwrap();
        scratch.write(&format!("labels/{index}.txt"), rows);
    }
    let stdout = run(&scratch, "val", "--data data.yaml --noplots").succeeded().stdout;
    let promised = &parse(&scratch.read("out/exp/metrics.json"))["detect"];
    let delivered = parse(&scratch.run_printed(&stdout, "yolotrain detect", "--device cpu --json").succeeded().stdout);
    let all = delivered["images"].as_array().unwrap().iter().flat_map(|image| image["detections"].as_array().unwrap());
    for class in promised["classes"].as_array().unwrap() {
        let count = all.clone().filter(|found| found["class"] == class["class"]).count() as u64;
        assert_eq!(count, class["found"].as_u64().unwrap() + class["false_alarms"].as_u64().unwrap(), "{class}");
    }
    let [found, missed] = ["found", "missed"].map(|key| promised[key].as_u64().unwrap());
    assert!(found > 3 && found + missed == 27 && stdout.contains(&format!("finds {found} of 27 objects")), "{stdout}");
}

#[test]
fn val_measures_the_split_and_the_detections_that_its_flags_name() {
    let scratch = scene();
    scratch.write("square.txt", "./images/0034.jpg\n");
    scratch.write("splits.yaml", format!("train: images\nval: images\ntest: square.txt\nnames: {}\n", json!(names())));
    let val = |flags: &str| {
        run(&scratch, "val", &format!("--data splits.yaml --noplots --save-json --exist-ok {flags}")).succeeded();
        parse(&scratch.read("out/exp/n_predictions.json")).as_array().unwrap().clone()
    };
    let all = val("--task test");
    assert!(all.iter().all(|row| row["image_id"] == 34));
    assert_eq!(val("--task test --max-det 2"), all[..2]);
    assert!(val("--task test --iou-thres 0.1").len() < all.len());
    assert_ne!(val("--task test --augment"), all);
    for (flags, least) in [("--task train --conf-thres 0.1", 0.1), ("--task speed", 0.25)] {
        let rows = val(flags);
        assert!(rows.iter().all(|row| row["score"].as_f64().unwrap() >= least), "{flags}");
        assert!(rows.iter().any(|row| row["image_id"] == 25), "{flags}");
    }
    run(&scratch, "val", "--data data.yaml --task test").failed(2, &["data.yaml", "test"]);
}

#[test]
fn detect_draws_less_with_each_flag_that_hides_or_thins() {
    let scratch = scene();
    let photo = image::open(scratch.path("images/0025.jpg")).unwrap().into_rgb8();
    photo.save(scratch.path("discs.bmp")).unwrap();
    let painted = |flags: &str| {
        run(&scratch, "detect", &format!("--source discs.bmp --exist-ok {flags}")).succeeded();
        let drawn = image::open(scratch.path("out/exp/discs.bmp")).unwrap().into_rgb8();
        drawn.pixels().zip(photo.pixels()).filter(|(after, before)| after != before).count()
    };
    let counts = ["", "--hide-conf", "--hide-labels", "--hide-labels --line-thickness 1", "--classes 2"].map(painted);
    assert!(counts.is_sorted_by(|more, less| more > less) && counts[4] == 0, "{counts:?}");
}

#[test]
fn the_librarys_detector_finds_what_detect_does() {
    let scratch = scene();
    let mut options = DetectorOptions::default();
    (options.device, options.imgsz) = ("cpu".into(), 96);
    let detector = Detector::load(scratch.path("n.mpk"), &options).unwrap();
    let file = scratch.path("images/0034.jpg");
    let found = detector.detect_file(&file).unwrap();
    assert_eq!((found[0].name.as_str(), detector.names().len()), ("square", 3));
    let printed = parse(&run(&scratch, "detect", "--source images --json --nosave").succeeded().stdout);
    assert_eq!(printed["images"][1]["detections"], parse(&serde_json::to_string(&found).unwrap()));

    let photo = image::open(file).unwrap().into_rgb8();
    assert_eq!(detector.detect_rgb(SIZE.0, SIZE.1, &photo).unwrap(), found);
    assert_eq!(detector.detect_rgb(SIZE.0, SIZE.1 - 1, &photo).unwrap_err().kind(), ErrorKind::Input);
}

#[test]
fn detect_finds_the_square_and_saves_all_that_is_asked() {
    let scratch = scene();
    scratch.write("images/broken.png", "not a picture");
    let outcome = run(&scratch, "detect", "--source images --json --save-txt --save-crop").succeeded();
    let found = parse(&outcome.stdout);
    assert!(found["skipped"][0].as_str().unwrap().contains("broken.png") && outcome.stderr.contains("broken.png"));
    let square = &found["images"][1]["detections"][0];
    assert_eq!((&square["name"], &square["class"]), (&json!("square"), &json!(1)));
    for (side, label) in [50.0, 40.0, 160.0, 150.0].into_iter().enumerate() {
        assert_near(&square["xyxy"][side], label, 20.0);
    }
    let row = scratch.read("out/exp/labels/0034.txt");
    assert!(row.starts_with("1 0.3") && row.split_whitespace().count() == 5, "{row}");
    let size = |file: &str| image::image_dimensions(scratch.path(file)).unwrap();
    assert_eq!(size("out/exp/0034.jpg"), SIZE);
    assert!(size("out/exp/crops/square/0034.jpg").0 < 160);
}

#[test]
fn detect_filters_by_class_confidence_overlap_and_count() {
    let scratch = scene();
    let detect = |flags: &str| {
        let flags = format!("--source images/*25.jpg --json --nosave --conf-thres 0.0002 {flags}");
        parse(&run(&scratch, "detect", &flags).succeeded().stdout)["images"][0]["detections"]
            .as_array()
            .unwrap()
            .clone()
    };
    let all = detect("");
    let discs: Vec<Value> = all.iter().filter(|found| found["name"] == "disc").cloned().collect();
    assert!(!discs.is_empty() && discs.len() < all.len());
    assert_eq!(detect("--classes disc"), discs);
    assert_eq!(detect("--classes disc 1 2"), all);
    assert_eq!(detect("--max-det 2"), all[..2]);
    assert!(detect("--conf-thres 0.25").len() < all.len());
    assert!(detect("--agnostic-nms").len() < all.len());
    assert!(detect("--iou-thres 0.9").len() > all.len());
    let augmented = detect("--augment");
    assert!(augmented != all && augmented[0]["name"] == "disc");
    assert!(!scratch.path("out").exists());
}

#[test]
fn detect_explains_bad_input() {
    let scratch = scene();
    scratch.write("broken.jpg", "not a picture");
    for (flags, message) in [
        ("--source missing", "missing: no such file"),
        ("--source images 0", "camera 0: live video is read by `detect`, as its only --source"),
        ("--source broken.jpg", "broken.jpg"),
        ("--source images --classes 3", "use 0 to 2"),
        ("--source images --classes unicorn", "no such class"),
        ("--source images --conf-thres 25", "from 0 to 1"),
        ("--source images --imgsz 0", "use 32 to"),
        ("--source images --project . --name images --exist-ok", "saved over it"),
    ] {
        run(&scratch, "detect", flags).failed(2, &[message]);
    }
}

#[test]
fn video_without_ffmpeg_says_how_to_install_it() {
    let scratch = Scratch::new();
    scratch.write("clip.mp4", "");
    let mut command = scratch.command(&arguments("detect", "--source clip.mp4"));
    Outcome::of(command.env("YOLOTRAIN_FFMPEG", scratch.path("absent"))).failed(2, &["clip.mp4", "install ffmpeg"]);
}

/// `scripts/check_video.py` does the like with a real ffmpeg.
#[cfg(unix)]
#[test]
fn video_frames_go_from_one_ffmpeg_to_another_under_any_file_name() {
    let scratch = scene();
    let script = r#"#!/bin/sh
case "$*" in
*yuv4mpegpipe*) echo 'YUV4MPEG2 W2 H2 F30:1' ;;
*image2pipe*) for frame in 1 2 3; do printf 'P6\n2 1\n255\n%s' "frame$frame"; done ;;
*rawvideo*) printf '%s\n' "$@" > arguments; cat > frames ;;
esac"#;
    // Written by a child: a file that this process had open could still be busy in another test's fork.
    let mut install = std::process::Command::new("sh");
    install.args(["-c", r#"printf %s "$1" > "$2" && chmod +x "$2""#, "sh", script]).arg(scratch.path("ffmpeg"));
    Outcome::of(&mut install).succeeded();
    scratch.write("-y $(a) b:c.avi", "");
    let mut command = scratch.command(&arguments("detect", "--json --vid-stride 2 --conf-thres 0.99"));
    command.arg("--source=-y $(a) b:c.avi").env("YOLOTRAIN_FFMPEG", scratch.path("ffmpeg"));
    let found = parse(&Outcome::of(&mut command).succeeded().stdout);
    assert_eq!([&found["images"][0]["frame"], &found["images"][1]["frame"]], [1, 3]);
    assert_eq!(scratch.read("frames"), "frame1frame3");
    let given = scratch.read("arguments");
    let output = given.lines().last().unwrap();
    assert!(given.contains("\n30/2\n") && output.starts_with("file:/") && output.ends_with("/-y $(a) b:c.mp4"));
}
