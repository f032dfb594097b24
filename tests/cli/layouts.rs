//! Which labels each image gets: the path rule, the `images` and `labels` keys, and names from other machines.

use std::io::Cursor;

use serde_json::{Value, json};

use crate::harness::{Scratch, train};

const ROW: &str = "0 0.5 0.5 0.2 0.2\n";
const CSV: &str = "filename,width,height,class,xmin,ymin,xmax,ymax\n1.png,40,20,cat,4,4,20,15\n";
const LABELME: &str = r#"{"shapes": [{"label": "cat", "shape_type": "rectangle", "points": [[4, 4], [20, 15]]}]}"#;
const VOC: &str = "<annotation><object><name>cat</name><bndbox><xmin>4</xmin><ymin>4</ymin><xmax>20</xmax><ymax>15</ymax></bndbox></object></annotation>";

/// A dataset in `set`. Each of the space-separated `files` is a 40x20 image of its own, or a label file with one cat.
fn dataset(yaml: &str, files: &str) -> Scratch {
    let scratch = Scratch::new();
    scratch.write("set/data.yaml", yaml);
    for (index, name) in files.split_whitespace().enumerate() {
        let mut image = Cursor::new(Vec::new());
        image::GrayImage::from_pixel(40, 20, [index as u8].into())
            .write_to(&mut image, image::ImageFormat::Png)
            .unwrap();
        let bytes = match name.rsplit('.').next().unwrap() {
            "txt" => ROW.as_bytes(),
            "xml" => VOC.as_bytes(),
            "json" => LABELME.as_bytes(),
            "csv" => CSV.as_bytes(),
            _ => image.get_ref(),
        };
        scratch.write(&format!("set/{name}"), bytes);
    }
    scratch
}

/// The description of a dataset of cats that validates on its training split.
fn both(split: &str) -> String {
    format!("train: {split}\nval: {split}\nnames: [cat]\n")
}

/// A COCO file with one cat in each of the space-separated images.
fn coco(names: &str) -> Value {
    let names = || names.split_whitespace().enumerate();
    let cat = |(id, _)| json!({"image_id": id, "category_id": 1, "bbox": [4, 4, 16, 11]});
    json!({
        "images": names().map(|(id, name)| json!({"id": id, "file_name": name})).collect::<Vec<_>>(),
        "annotations": names().map(cat).collect::<Vec<_>>(),
        "categories": [{"id": 1, "name": "cat"}],
    })
}

fn check(scratch: &Scratch) -> Value {
    serde_json::from_str(&scratch.run(&["check", "--data", "set", "--json"]).stdout).unwrap()
}

/// Asserts the training split's images and boxes, and the kinds of problem other than a shared validation split.
#[track_caller]
fn assert_reads(scratch: &Scratch, images: usize, boxes: usize, kinds: &[&str]) {
    let report = check(scratch);
    let found = report["problems"].as_array().unwrap().iter().map(|problem| problem["kind"].as_str().unwrap());
    let found: Vec<_> = found.filter(|kind| *kind != "shared_image").collect();
    let train = &report["splits"]["train"];
    assert_eq!((&train["images"], &train["boxes"], &found[..]), (&json!(images), &json!(boxes), kinds), "{report:#}");
}

#[track_caller]
fn assert_refused(scratch: &Scratch, parts: &[&str]) {
    scratch.run(&["check", "--data", "set"]).failed(2, parts);
}

#[test]
fn a_label_file_belongs_to_the_image_whose_path_it_mirrors() {
    assert_reads(&dataset(&both("images"), "images/1.png labels/1.txt images/backgrounds/1.png"), 2, 1, &[]);
    let stale = "images/a/1.png labels/a/1.txt images/a/2.png images/b/2.png labels/2.txt";
    assert_reads(&dataset(&both("images"), stale), 3, 1, &["unused_label_file"]);
    assert_reads(&dataset(&both("images"), "images/a/1.png labels/a/1.txt voc/1.xml"), 1, 1, &[]);
    assert_reads(&dataset(&both("[images, empty]"), "images/1.png labels/1.txt empty/1.png"), 2, 1, &[]);
    // The owner is in a split that is not being read.
    let scratch = dataset(
        "train: images/a\nval: images/a\ntest: images/b\nnames: [cat]",
        "images/a/1.png images/b/1.png labels/1.txt",
    );
    scratch.run(&train(&[])).failed(2, &["the same label file as another image"]);
}

#[test]
fn flat_labels_are_paired_by_name_unless_two_images_have_it() {
    let files = "images/a/1.png images/b/2.png labels/1.txt labels/2.txt";
    assert_reads(&dataset(&both("images"), files), 2, 2, &["paired_by_name"]);
    assert_reads(&dataset(&(both("images") + "labels: labels"), files), 2, 2, &[]);
    let twins = "a/1.png a/1.jpg a/1.txt a/2.png a/2.txt a/3.png a/3.txt";
    assert_reads(&dataset(&both("a"), twins), 2, 2, &["shared_label_file"]);
    assert_reads(&dataset(&both("a"), "a/1.png a/1.jpg a/1.png.txt a/1.jpg.txt"), 2, 2, &[]);
}

#[test]
fn a_label_file_that_hides_another_is_reported() {
    assert_reads(&dataset(&both("a"), "a/1.png a/1.txt a/1.xml"), 1, 1, &["hidden_label_file"]);
}

#[test]
fn ids_are_never_matched_to_names_from_other_files() {
    let (yaml, mixed) = ("train: a\nval: a", "a/1.png a/1.txt a/2.png a/2.xml");
    assert_refused(&dataset(yaml, mixed), &["class ids that nothing names", "1.txt:1"]);
    assert_reads(&dataset(&both("a"), mixed), 2, 2, &[]);
    let scratch = dataset("train: a\nval: b", "a/1.png a/1.txt b/2.png b/2.txt");
    scratch.write("set/a/classes.txt", "cat\ndog");
    scratch.write("set/b/classes.txt", "dog\ncat");
    assert_refused(&scratch, &["number the classes differently"]);
}

#[test]
fn a_missing_image_is_never_replaced_by_a_namesake() {
    for (names, files, images, kinds) in [
        ("1.png cam1/2.png cam2/1.png", "images/1.png images/cam1/2.png", 2, &["missing_image"][..]),
        ("cam1/2.png cam2/1.png", "images/1.png images/cam1/2.png", 1, &["missing_image"]),
        ("1.png 2.png", "images/1.png train/2.png", 1, &["missing_image"]),
        ("/old/cam1/2.png /old/cam2/1.png", "images/cam1/2.png 1.png", 1, &["relocated", "missing_image"]),
        ("/x/1.png /y/1.png /x/2.png /x/3.png", "1.png 2.png 3.png", 2, &["relocated", "repeated_image"]),
        ("1.png 1.png 2.png 3.png", "1.png 2.png 3.png", 2, &["repeated_image"]),
    ] {
        let scratch = dataset(&both("a.json"), files);
        scratch.write("set/a.json", coco(names).to_string());
        assert_reads(&scratch, images, images, kinds);
    }
    let scratch = dataset(&both("l.txt"), "cam1/2.png cam1/2.txt 1.png 1.txt");
    scratch.write("set/l.txt", "/old/cam1/2.png\n/old/cam2/1.png");
    assert_reads(&scratch, 1, 1, &["relocated", "missing_image"]);
}

#[test]
fn paths_from_another_machine_are_found_in_any_case() {
    let scratch = dataset(&both("a.json"), "images/cam1/1.png images/cam2/1.png");
    scratch.write("set/a.json", coco(r"D:\set\images\cam1\1.png D:\set\Images\Cam2\1.PNG").to_string());
    assert_reads(&scratch, 2, 2, &["relocated"]);
    assert_reads(
        &dataset(&both("/Users/me/MySet/images"), "Myset/images/1.png Myset/labels/1.txt"),
        1,
        1,
        &["relocated"],
    );
}

#[test]
fn a_coco_files_images_are_found_in_the_one_folder_named_for_its_split() {
    let with = |more: &str, files| {
        let scratch = dataset(&(both("annotations/custom_train.json") + more), files);
        scratch.write("set/annotations/custom_train.json", coco("1.png").to_string());
        scratch
    };
    assert_reads(&with("", "train2017/1.png val2017/1.png"), 1, 1, &["relocated"]);
    let two = "train2014/1.png train2017/1.png";
    assert_refused(&with("", two), &["`images: {train: train2014}`", "`images: {train: train2017}`"]);
    assert_reads(&with("images: train2017", two), 1, 1, &[]);
}

#[test]
fn the_images_and_labels_keys_name_each_splits_folders() {
    let files = "photos/t/1.png photos/t/empty/1.png notes/t/1.xml photos/v/1.png notes/v/1.xml";
    for yaml in [
        "images: {train: photos/t, val: photos/v}\nlabels: {train: notes/t, valid: notes/v}",
        "train: {images: photos/t, labels: notes/t}\nval: {images: photos/v, labels: notes/v}",
        "train: photos/t\nval: photos/v\nlabels: notes",
        "train: photos/t\nval: photos/v\nimages: photos\nlabels: notes",
    ] {
        assert_reads(&dataset(yaml, files), 2, 1, &[]);
    }
    let scratch = dataset(
        &(both("l.txt") + "images: photos\nlabels: notes"),
        "photos/1.bmp photos/2.PNG notes/1.xml notes/2.xml",
    );
    scratch.write("set/l.txt", "1\n2.PNG\n");
    assert_reads(&scratch, 2, 2, &[]);
    let scratch = dataset("train: t\nval: v\nlabels: all.json", "t/1.png v/2.png v/3.png v/4.png");
    scratch.write("set/all.json", coco("1.png 2.png 3.png 4.png").to_string());
    assert_reads(&scratch, 1, 1, &[]);
    assert_reads(&dataset(&(both("a") + "labels: [cat]"), "a/1.png a/1.txt"), 1, 1, &["ignored_key"]);
}

#[test]
fn labelme_and_csv_give_boxes_names_and_backgrounds() {
    for (yaml, files) in [
        ("train: a\nval: a", "a/1.png a/1.json a/2.png"),
        ("train: a\nval: a", "a/1.png a/_annotations.csv a/2.png"),
        ("train: a\nval: a\nlabels: boxes.csv", "a/1.png boxes.csv a/2.png"),
    ] {
        let scratch = dataset(yaml, files);
        assert_reads(&scratch, 2, 1, &[]);
        assert_eq!(check(&scratch)["names"], json!(["cat"]));
    }
    assert_reads(&dataset(&both("boxes.csv"), "images/1.png boxes.csv images/2.png"), 1, 1, &[]);
}

#[test]
fn when_nothing_is_found_the_error_names_what_is_there_and_the_key() {
    let elsewhere = "images/1.png annots/1.xml";
    assert_refused(
        &dataset("train: images\nval: images", elsewhere),
        &["no labels found", "`labels: {train: annots}`"],
    );
    assert_refused(&dataset(&both("pictures"), elsewhere), &["was not found", "`train: images`"]);
    let scratch =
        dataset("train: ImageSets/Main/l.txt\nval: ImageSets/Main/l.txt", "JPEGImages/1.png Annotations/1.xml");
    scratch.write("set/ImageSets/Main/l.txt", "absent\n");
    let outcome = scratch.run(&["check", "--data", "set"]).failed(2, &["no images found"]);
    assert!(
        outcome.stdout.contains("absent is not in") && !outcome.stderr.contains("no `names`"),
        "{}",
        outcome.stdout
    );
}

#[test]
fn a_split_that_has_lost_most_of_its_images_cannot_start() {
    let scratch = dataset(&both("l.txt"), "1.png 1.txt 2.png");
    scratch.write("set/l.txt", "1.png\n2.png\n3.png\n4.png\n");
    assert_reads(&scratch, 2, 1, &["missing_image"]);
    scratch.write("set/l.txt", "1.png\n2.png\n3.png\n4.png\n5.png\n");
    scratch.run(&train(&[])).failed(2, &["3 of 5 images are missing"]);
}

#[test]
fn what_a_coco_file_declares_is_followed() {
    let scratch = dataset("train: a.json\nval: a.json", "1.png");
    let mut file = coco("1.png");
    file["categories"] =
        json!([{"id": 0, "name": "pets", "supercategory": "none"}, {"id": 1, "name": "cat", "supercategory": "pets"}]);
    file["annotations"][0]["bbox"] = json!([0.1, 0.2, 0.4, 0.55]);
    scratch.write("set/a.json", file.to_string());
    // Read as pixels, it would be a small box.
    assert_reads(&scratch, 1, 1, &["fractional_box"]);
    assert_eq!(check(&scratch)["names"], json!(["cat"]));
    file["annotations"][0] =
        json!({"image_id": 0, "category_id": 1, "segmentation": [[4, 4, 20, 4, 9, 15]], "score": "?"});
    scratch.write("set/a.json", file.to_string().replace("\"?\"", "[NaN, -Infinity]"));
    assert_reads(&scratch, 1, 1, &["polygon"]);
}

#[test]
fn kpt_shape_and_a_declared_encoding_are_followed() {
    let scratch = dataset(&(both("a") + "kpt_shape: [2, 2]"), "a/1.png");
    scratch.write("set/a/1.txt", "0 0.7 0.7 0.2 0.2 0.65 0.65 0.75 0.75");
    assert_reads(&scratch, 1, 1, &["keypoints"]);
    let scratch = dataset("train: a\nval: a", "a/1.png");
    let (before, after) = VOC.split_once("cat").unwrap();
    let gbk = [b"<?xml version='1.0' encoding='GB2312'?>", before.as_bytes(), b"\xc3\xa8", after.as_bytes()];
    scratch.write("set/a/1.xml", gbk.concat());
    assert_reads(&scratch, 1, 1, &[]);
    assert_eq!(check(&scratch)["names"], json!(["猫"]));
}

#[test]
fn repeated_keys_and_names_are_warnings() {
    let scratch = dataset(&format!("train: old\n{}names: [cat, cat]", both("a")), "a/1.png a/1.txt");
    assert_reads(&scratch, 1, 1, &["repeated_name", "empty_class"]);
    let stderr = scratch.run(&["check", "--data", "set"]).stderr;
    assert_eq!(stderr.matches("a key is repeated (`names`, `train`)").count(), 1, "{stderr}");
}

#[cfg(unix)]
#[test]
fn named_pipes_do_not_block_the_scan() {
    let scratch = dataset(&both("a"), "a/1.png a/1.txt a/2.png");
    let pipe = |name| assert!(std::process::Command::new("mkfifo").arg(scratch.path(name)).status().unwrap().success());
    ["set/a/3.png", "set/a/classes.txt", "set/a/_annotations.csv", "set/l.txt"].into_iter().for_each(pipe);
    assert_reads(&scratch, 2, 1, &["unreadable_image"]);
    pipe("set/a/2.txt");
    assert_refused(&scratch, &["2.txt: it is not a regular file"]);
    scratch.write("set/data.yaml", both("l.txt"));
    assert_refused(&scratch, &["l.txt: not a folder or a regular file"]);
}

#[test]
fn training_and_its_report_say_what_check_knows() {
    let scratch = dataset(&both("a"), "a/1.png a/1.txt a/2.png a/3.png a/other.txt");
    let outcome = scratch.run(&train(&["--epochs", "1", "--noplots"])).succeeded();
    for text in [outcome.stderr, scratch.read("runs/train/exp/report.html")] {
        for part in ["train: 3 images, 1 box, 2 backgrounds; val: 3", "no image uses (1)", "between train and val (3)"]
        {
            assert!(text.contains(part), "no {part:?} in:\n{text}");
        }
    }
}

#[test]
fn accents_match_however_they_are_composed() {
    let scratch = dataset("train: a\nval: a", "a/e\u{301}.png a/2.png");
    scratch.write("set/a/\u{e9}.xml", VOC.replace("cat", "caf\u{e9}"));
    scratch.write("set/a/2.xml", VOC.replace("cat", "cafe\u{301}"));
    assert_reads(&scratch, 2, 2, &[]);
    assert_eq!(check(&scratch)["names"], json!(["caf\u{e9}"]));
}
