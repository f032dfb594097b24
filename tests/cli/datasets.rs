//! `check` on datasets as labelling tools export them, and as people break them.

use std::io::Cursor;

use serde_json::{Value, json};

use crate::harness::{Outcome, Scratch};

const ROW: &str = "0 0.5 0.5 0.2 0.2\n";
const PLAIN: &str = "train: images/train\nval: images/val\nnames: [cat, dog]\n";

/// Names and contents.
type Files<'a> = &'a [(&'a str, &'a str)];

/// Writes files. A name that ends in `.png`, in any case, becomes a 40x20 image that differs from the others.
fn dataset(files: Files) -> Scratch {
    let scratch = Scratch::new();
    for (index, (name, text)) in files.iter().enumerate() {
        let mut bytes = Cursor::new(text.as_bytes().to_vec());
        if name.to_lowercase().ends_with(".png") && text.is_empty() {
            let image = image::GrayImage::from_pixel(40, 20, [index as u8].into());
            image.write_to(&mut bytes, image::ImageFormat::Png).unwrap();
        }
        scratch.write(&format!("set/{name}"), bytes.into_inner());
    }
    scratch
}

/// One training and one validation image in the usual layout, and then `more`.
fn plain(more: Files) -> Scratch {
    let both = "0 0.5 0.5 0.2 0.2\n1 0.3 0.3 0.2 0.2\n";
    let images = [("data.yaml", PLAIN), ("images/train/a.png", ""), ("images/val/v.png", "")];
    dataset(&[&images[..], &[("labels/train/a.txt", both), ("labels/val/v.txt", ROW)], more].concat())
}

fn check(scratch: &Scratch) -> Outcome {
    scratch.run(&["check", "--data", "set", "--json"])
}

fn report(outcome: &Outcome) -> Value {
    serde_json::from_str(&outcome.stdout).unwrap()
}

/// Images and boxes of train, then of val.
fn counts(report: &Value) -> [u64; 4] {
    let count = |(split, what): (&str, &str)| report["splits"][split][what].as_u64().unwrap();
    [("train", "images"), ("train", "boxes"), ("val", "images"), ("val", "boxes")].map(count)
}

fn problems(report: &Value) -> Vec<(&str, u64)> {
    let all = report["problems"].as_array().unwrap().iter();
    all.map(|problem| (problem["kind"].as_str().unwrap(), problem["count"].as_u64().unwrap())).collect()
}

#[test]
fn a_clean_dataset_is_counted_in_text_and_in_json() {
    let scratch =
        plain(&[("images/train/no label.PNG", ""), ("images/train/空.png", ""), ("labels/train/空.txt", "\n")]);
    let splits = json!({
        "train": {"images": 3, "boxes": 2, "backgrounds": 2, "classes": [1, 1]},
        "val": {"images": 1, "boxes": 1, "backgrounds": 0, "classes": [1, 0]},
    });
    let mut found = report(&check(&scratch).succeeded());
    let backgrounds: Vec<std::path::PathBuf> = serde_json::from_value(found["backgrounds"].take()).unwrap();
    assert_eq!(found, json!({"names": ["cat", "dog"], "splits": splits, "problems": [], "backgrounds": null}));
    assert_eq!(
        backgrounds.iter().map(|path| path.file_name().unwrap()).collect::<Vec<_>>(),
        ["no label.PNG", "空.png"]
    );
    let text = scratch.run(&["check", "--data", "set/data.yaml"]).succeeded().stdout;
    assert!(text.contains("3        1  images") && text.contains("1        0    1: dog"), "{text}");
}

#[test]
fn the_layouts_of_labelling_tools_need_no_change() {
    let voc = "<annotation><object><name>cat</name><bndbox><xmin>4</xmin><ymin>4</ymin><xmax>20</xmax><ymax>15</ymax></bndbox></object></annotation>";
    let layouts: [(&str, Files); 8] = [
        (
            "Roboflow",
            &[
                (
                    "data.yaml",
                    "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnc: 1\nnames: ['cat']\nroboflow:\n  version: 1",
                ),
                ("train/images/a_jpg.rf.1.png", ""),
                ("train/labels/a_jpg.rf.1.txt", ROW),
                ("valid/images/b.png", ""),
                ("valid/labels/b.txt", ROW),
            ],
        ),
        (
            "labelImg",
            &[
                ("data.yaml", "train: t\nvalid: v"),
                ("t/a.png", ""),
                ("t/a.txt", ROW),
                ("t/classes.txt", "cat\n"),
                ("v/b.png", ""),
                ("v/b.txt", ROW),
            ],
        ),
        (
            "CVAT",
            &[
                (
                    "obj.data",
                    "classes = 1\ntrain = data/train.txt\nvalid = data/valid.txt\nnames = data/obj.names\nbackup = backup/",
                ),
                ("obj.names", "cat"),
                ("train.txt", "data/obj_train_data/a.png"),
                ("valid.txt", "data/obj_valid_data/b.png"),
                ("obj_train_data/a.png", ""),
                ("obj_train_data/a.txt", ROW),
                ("obj_valid_data/b.png", ""),
                ("obj_valid_data/b.txt", ROW),
            ],
        ),
        (
            "Label Studio",
            &[
                ("data.yaml", "train: images\nval: images"),
                ("classes.txt", "cat\n"),
                ("notes.json", "{}"),
                ("images/a.png", ""),
                ("labels/a.txt", ROW),
            ],
        ),
        (
            "LabelMe on another machine",
            &[
                (
                    "dataset.yaml",
                    "train: C:\\Users\\me\\YOLODataset\\images\\train\\\r\nval: \"/home/me/YOLODataset/images/val/\"\r\nnames: [cat]",
                ),
                ("images/train/a.png", ""),
                ("labels/train/a.txt", ROW),
                ("images/val/b.png", ""),
                ("labels/val/b.txt", ROW),
            ],
        ),
        (
            "lists",
            &[
                ("data.yaml", "path: sub\ntrain: [t.txt]\nval: v.txt\nnames: {0: cat}"),
                ("sub/t.txt", "./images/a.png\n\n"),
                ("sub/v.txt", "images\\b.png"),
                ("sub/images/a.png", ""),
                ("sub/labels/a.txt", ROW),
                ("sub/images/b.png", ""),
                ("sub/labels/b.TXT", ROW),
            ],
        ),
        (
            "VOC beside the images",
            &[("data.yaml", "train: t\nval: v"), ("t/a.png", ""), ("t/a.xml", voc), ("v/b.png", ""), ("v/b.xml", voc)],
        ),
        (
            "VOCdevkit",
            &[
                ("data.yaml", "train: ImageSets/Main/train.txt\nval: ImageSets/Main/val.txt\nnames: [cat]"),
                ("ImageSets/Main/train.txt", "a\n"),
                ("ImageSets/Main/val.txt", "b\n"),
                ("JPEGImages/a.png", ""),
                ("Annotations/a.xml", voc),
                ("JPEGImages/b.png", ""),
                ("Annotations/b.xml", voc),
            ],
        ),
    ];
    for (tool, files) in layouts {
        let report = report(&check(&dataset(files)).succeeded());
        assert_eq!((counts(&report), &report["names"]), ([1; 4], &json!(["cat"])), "{tool}: {report}");
    }
}

#[test]
fn coco_json_gives_names_and_boxes_without_crowds() {
    let file = json!({
        "images": [{"id": 7, "file_name": "a.png", "width": 40, "height": 20}, {"id": 8, "file_name": "b.png"}],
        "categories": [{"id": 18, "name": "dog"}, {"id": 5, "name": "cat"}],
        "annotations": [
            {"id": 1, "image_id": 7, "category_id": 18, "bbox": [2, 2, 10, 10]},
            {"id": 2, "image_id": 7, "category_id": 5, "bbox": [2, 2, 30, 10], "iscrowd": 1},
        ],
    })
    .to_string();
    for (split, json, images) in [
        ("annotations/instances_train2017.json", "annotations/instances_train2017.json", "train2017"),
        ("annotations/train.json", "annotations/train.json", "images/train"),
        ("result.json", "result.json", "images"),
        ("train", "train/_annotations.coco.json", "train"),
    ] {
        let (yaml, a, b) =
            (format!("train: {split}\nval: {split}"), format!("{images}/a.png"), format!("{images}/b.png"));
        let report = report(&check(&dataset(&[("data.yaml", &yaml), (json, &file), (&a, ""), (&b, "")])).succeeded());
        assert_eq!(report["names"], json!(["cat", "dog"]));
        assert_eq!(
            report["splits"]["train"],
            json!({"images": 2, "boxes": 1, "backgrounds": 1, "classes": [0, 1]}),
            "{split}"
        );
        assert!(problems(&report).contains(&("crowd_region", 1)));
    }
}

#[test]
fn faults_that_can_be_mended_are_counted_with_file_and_line() {
    let rows = "0 0.78 0.5 0.41 1.0025\n0 .5 .5 0 .2\n0 .2 .2 .1 .1\n0 .2 .2 .1 .1\n0 .6 .6 .1 .1 0.9\n0 .1 .1 .5 .1 .3 .6\n0 .5 .5 .002 .5\n";
    let scratch = plain(&[
        ("data.yaml", &format!("{PLAIN}nc: 3")),
        ("labels/train/a.txt", rows),
        ("labels/train/classes.txt", "dog\ncat\n"),
        ("labels/train/orphan.txt", ROW),
        ("images/train/broken.png", "<html>"),
    ]);
    std::fs::copy(scratch.path("set/images/train/a.png"), scratch.path("set/images/val/copy.png")).unwrap();
    let report = report(&check(&scratch).succeeded());
    assert_eq!(counts(&report), [1, 5, 2, 1]);
    let once = ["unreadable_image", "confidence_column", "clipped_box", "empty_box", "repeated_box", "small_box"];
    let overall =
        [("names_disagree", 2), ("polygon", 1), ("shared_image", 1), ("unused_label_file", 1), ("empty_class", 1)];
    assert_eq!(problems(&report), [&once.map(|kind| (kind, 1))[..], &overall].concat());
    let example = &report["problems"][4]["examples"][0];
    assert!(example["file"].as_str().unwrap().ends_with("a.txt") && example["line"] == 4, "{example}");
}

#[test]
fn faults_that_stop_training_exit_2_with_place_and_cure() {
    let cases: [(Files, &[&str]); 8] = [
        (&[("labels/train/a.txt", "1 .5 .5 .2 .2\n2 .4 .4 .2 .2")], &["a.txt:2: class 2", "use 0 to 1", "start at 1"]),
        (&[("labels/val/v.txt", "\n0.5 .5 .5 .2 .2")], &["v.txt:2", "whole number"]),
        (&[("labels/train/a.txt", "0 120 80 200 150\n1 12 8 20 15")], &["look like pixels", "a.txt:1"]),
        (&[("data.yaml", &PLAIN.replace("images/val", "labels/val/v.txt"))], &["v.txt: not a list of images"]),
        (&[("labels/train/a.txt", "")], &["no labels found", "looked here"]),
        (&[("data.yaml", "names: [cat]\ntrain: nowhere\nval: images/val")], &["data.yaml:2", "Tried:", "nowhere"]),
        (&[("data.yaml", "train: images/train\nnames: [cat, dog]")], &["no `val` entry"]),
        (&[("data.yaml", "train: a\nval: b: c")], &["data.yaml:2", "indentation"]),
    ];
    for (files, parts) in cases {
        let report = report(&check(&plain(files)).failed(2, parts));
        let fatal = report["problems"].as_array().unwrap().iter().filter(|problem| problem["fatal"] == true);
        assert_eq!(fatal.count(), 1, "{report}");
    }
}

#[test]
fn a_download_script_is_never_run() {
    let scratch = plain(&[("data.yaml", "train: missing\nval: missing\nnames: [cat]\ndownload: bash -c 'mkdir ran'")]);
    check(&scratch).failed(2, &["was not found"]);
    assert!(!scratch.path("ran").exists() && !scratch.path("set/ran").exists());
}

#[test]
fn the_scan_is_cached_outside_the_dataset_and_notices_a_change() {
    let scratch = plain(&[]);
    let files = |folder: &str| {
        walkdir::WalkDir::new(scratch.path(folder)).into_iter().flatten().filter(|entry| entry.path().is_file())
    };
    // Files younger than two seconds are not cached.
    let settle = || std::thread::sleep(std::time::Duration::from_millis(2100));
    let classes = || report(&check(&scratch).succeeded())["splits"]["val"]["classes"].clone();
    settle();
    assert_eq!([classes(), classes()], [json!([1, 0]), json!([1, 0])]);
    // Each split has a file of labels and one of thumbnails.
    assert_eq!((files("set").count(), files("cache").count()), (5, 4));

    scratch.write("set/labels/val/v.txt", ROW.replacen('0', "1", 1));
    settle();
    assert_eq!(classes(), json!([0, 1]));
    files("cache").for_each(|entry| std::fs::write(entry.path(), "a damaged cache").unwrap());
    assert_eq!(classes(), json!([0, 1]));
}

#[test]
fn the_generated_dataset_is_found_by_name_and_is_clean() {
    let report =
        report(&Scratch::new().run(&["check", "--data", "shapes.yaml", "--imgsz", "96", "--json"]).succeeded());
    assert!(matches!(counts(&report), [256, 257..=768, 64, 65..=192]) && problems(&report).is_empty(), "{report}");
}

#[test]
fn ultralytics_descriptions_load_from_any_working_folder() {
    for (classes, names) in [("nc: 2", ["0", "1"]), ("names:\n  0: cat\n  1: dog", ["cat", "dog"])] {
        let yaml = format!("path:\ntrain: images/train\nvalidation: images/val\ntest:\nchannels: 3\n{classes}");
        let scratch = plain(&[("data.yaml", &yaml)]);
        scratch.write("images/train/other.txt", "");
        let report = report(&check(&scratch).succeeded());
        assert_eq!((counts(&report), &report["names"], problems(&report)), ([1, 2, 1, 1], &json!(names), vec![]));
    }
}
