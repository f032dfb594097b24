//! A folder with no description, and the validation split that is held out of it.

use std::collections::BTreeSet;

use image::RgbImage;
use image::imageops::{FilterType, resize};
use serde_json::{Value, json};

use crate::harness::{Scratch, train};

const ROW: &str = "0 0.5 0.5 0.4 0.4\n";
const VOC: &str = "<annotation><object><name>cat</name><bndbox><xmin>4</xmin><ymin>4</ymin><xmax>20</xmax><ymax>15</ymax></bndbox></object></annotation>";
const LABELME: &str = r#"{"shapes": [{"label": "cat", "shape_type": "rectangle", "points": [[4, 4], [20, 15]]}]}"#;

/// Smooth blotches, different for each seed.
pub fn photo(seed: usize) -> RgbImage {
    let colour = |x, y| xxhash_rust::xxh3::xxh3_64(format!("{seed} {x} {y}").as_bytes()).to_le_bytes();
    let blotches = RgbImage::from_fn(6, 5, |x, y| image::Rgb(*colour(x, y).first_chunk().unwrap()));
    resize(&blotches, 96, 80, FilterType::Triangle)
}

pub fn save(scratch: &Scratch, name: &str, image: &RgbImage) {
    image.save(scratch.write(name, "")).unwrap();
}

pub fn check(scratch: &Scratch, data: &str) -> Value {
    serde_json::from_str(&scratch.run(&["check", "--data", data, "--json"]).succeeded().stdout).unwrap()
}

pub fn kinds(report: &Value) -> Vec<&str> {
    report["problems"].as_array().unwrap().iter().map(|problem| problem["kind"].as_str().unwrap()).collect()
}

/// Twelve photos of a cat in `set`. In the patterns, `N` is a photo's number, and `S` is `val` for the last three and
/// else `train`. `labels` is a file for each image, or one that several share.
fn dataset(images: &str, labels: &str) -> Scratch {
    let scratch = Scratch::new();
    let place = |pattern: &str, n: usize| {
        format!("set/{}", pattern.replace("{N}", &n.to_string()).replace("{S}", if n < 9 { "train" } else { "val" }))
    };
    for n in 0..12 {
        save(&scratch, &place(images, n), &photo(n));
        let sharing = || (0..12).filter(|other| place(labels, *other) == place(labels, n));
        let text = match labels.rsplit('.').next().unwrap() {
            "txt" => ROW.into(),
            "xml" => VOC.into(),
            "csv" => sharing().map(|n| format!("{n}.png,4,4,20,15,cat\n")).collect(),
            _ if labels.contains("{N}") => LABELME.into(),
            _ => json!({
                "images": sharing().map(|n| json!({"id": n, "file_name": format!("{n}.png")})).collect::<Vec<_>>(),
                "annotations": sharing().map(|n| json!({"image_id": n, "category_id": 7, "bbox": [4, 4, 16, 11]})).collect::<Vec<_>>(),
                "categories": [{"id": 7, "name": "cat"}],
            })
            .to_string(),
        };
        scratch.write(&place(labels, n), text);
    }
    if labels.ends_with(".txt") {
        scratch.write("set/classes.txt", "cat\n");
    }
    scratch
}

fn boxes(report: &Value) -> [u64; 2] {
    ["train", "val"].map(|split| report["splits"][split]["boxes"].as_u64().unwrap())
}

fn run(scratch: &Scratch, data: &str, name: &str) -> String {
    scratch
        .run(&train(&["--data", data, "--name", name, "--epochs", "1", "--batch-size", "16", "--noplots"]))
        .succeeded()
        .stderr
}

/// The file names in a run's lists of train and val.
fn sides(scratch: &Scratch, run: &str) -> [BTreeSet<String>; 2] {
    let list = |split| scratch.read(&format!("runs/train/{run}/{split}.txt"));
    ["train", "val"].map(|split| list(split).lines().map(|row| row.rsplit('/').next().unwrap().to_owned()).collect())
}

#[test]
fn a_folder_in_any_format_is_enough() {
    for (images, labels) in [
        ("{N}.png", "{N}.txt"),
        ("images/{N}.png", "labels/{N}.txt"),
        ("JPEGImages/{N}.png", "Annotations/{N}.xml"),
        ("pictures/{N}.png", "annots/{N}.xml"),
        ("{N}.png", "{N}.json"),
        ("pictures/{N}.png", "annotations/instances_default.json"),
        ("images/{N}.png", "boxes.csv"),
    ] {
        let report = check(&dataset(images, labels), "set");
        let [train, val] = boxes(&report);
        assert!(train + val == 12 && (1..=6).contains(&val), "{labels}: {report}");
        assert_eq!((&report["names"], kinds(&report)), (&json!(["cat"]), vec![]), "{labels}: {report}");
    }
}

#[test]
fn a_folders_own_split_is_used() {
    for (images, labels) in [
        ("images/{S}/{N}.png", "labels/{S}/{N}.txt"),
        ("{S}/images/{N}.png", "{S}/labels/{N}.txt"),
        ("{S}/{N}.png", "{S}/_annotations.coco.json"),
        ("{S}/{N}.png", "{S}/_annotations.csv"),
        ("{S}2017/{N}.png", "annotations/instances_{S}2017.json"),
        ("{S}/{N}.png", "all.json"),
    ] {
        let report = check(&dataset(images, labels), "set");
        assert_eq!((boxes(&report), kinds(&report)), ([9, 3], vec![]), "{labels}: {report}");
    }
}

#[test]
fn classes_that_nothing_names_are_numbered_and_one_image_is_too_few() {
    let scratch = dataset("{N}.png", "{N}.txt");
    std::fs::remove_file(scratch.path("set/classes.txt")).unwrap();
    scratch.write("set/3.txt", ROW.replacen('0', "1", 1));
    let report = check(&scratch, "set");
    assert_eq!((&report["names"], kinds(&report)), (&json!(["0", "1"]), vec!["numbered_classes", "one_sided_class"]));
    assert_eq!(report["splits"]["train"]["classes"][1], 1);

    save(&scratch, "one/a.png", &photo(0));
    scratch.run(&["check", "--data", "one"]).failed(2, &["no labels found"]);
    scratch.write("one/a.txt", ROW);
    scratch.run(&["check", "--data", "one"]).failed(2, &["none can be held out", "label more images"]);
    scratch.write("none/a.txt", ROW);
    scratch.run(&["check", "--data", "none"]).failed(2, &["no data.yaml and no images"]);
}

#[test]
fn copies_stay_together_rare_classes_are_on_both_sides_and_images_keep_their_side() {
    let scratch = dataset("{N}.png", "{N}.txt");
    scratch.write("set/classes.txt", "cat\nrare\n");
    let add = |name: &str, image: &RgbImage, class: &str| {
        save(&scratch, &format!("set/{name}"), image);
        scratch.write(&format!("set/{name}.txt"), ROW.replacen('0', class, 1));
    };
    (0..12).for_each(|n| add(&format!("small{n}.jpg"), &resize(&photo(n), 60, 50, FilterType::Triangle), "0"));
    (12..14).for_each(|n| add(&format!("{n}.png"), &photo(n), "1"));
    let files = || walkdir::WalkDir::new(scratch.path("set")).into_iter().count();
    let before = files();
    run(&scratch, "set", "first");
    let [train, val] = sides(&scratch, "first");
    assert_eq!((train.len() + val.len(), files()), (26, before));
    assert!((0..12).all(|n| val.contains(&format!("{n}.png")) == val.contains(&format!("small{n}.jpg"))), "{val:?}");
    assert_ne!(val.contains("12.png"), val.contains("13.png"));

    (14..40).for_each(|n| add(&format!("{n}.png"), &photo(n), "1"));
    (0..14).for_each(|n| add(&format!("large{n}.jpg"), &resize(&photo(n), 120, 100, FilterType::Triangle), "0"));
    run(&scratch, "set", "second");
    let [more_train, more_val] = sides(&scratch, "second");
    assert!(train.is_subset(&more_train) && val.is_subset(&more_val) && more_train.len() + more_val.len() == 66);
    assert!((0..14).all(|n| val.contains(&format!("{n}.png")) == more_val.contains(&format!("large{n}.jpg"))));
}

#[test]
fn a_saved_split_serves_check_val_and_a_resume_after_the_folder_has_grown() {
    let scratch = dataset("pictures/{N}.png", "notes/all.json");
    scratch.write("set/data.yaml", "train: pictures\nlabels: notes/all.json\nval: 0.3\n");
    let whole = check(&scratch, "set/data.yaml");
    run(&scratch, "set/data.yaml", "exp");
    let held = sides(&scratch, "exp");
    assert_eq!(held.each_ref().map(|side| side.len() as u64), boxes(&whole));

    let mut notes: Value = serde_json::from_str(&scratch.read("set/notes/all.json")).unwrap();
    let new = [
        ("images", json!({"id": 12, "file_name": "12.png"})),
        ("categories", json!({"id": 8, "name": "dog"})),
        ("annotations", json!({"image_id": 12, "category_id": 8, "bbox": [4, 4, 16, 11]})),
    ];
    new.into_iter().for_each(|(key, item)| notes[key].as_array_mut().unwrap().push(item));
    scratch.write("set/notes/all.json", notes.to_string());
    save(&scratch, "set/pictures/12.png", &photo(12));
    std::fs::rename(scratch.path("runs/train/exp"), scratch.path("runs/train/kept")).unwrap();

    assert_eq!(check(&scratch, "runs/train/kept"), whole);
    let val = "val --weights runs/train/kept/weights/best.mpk --data runs/train/kept/data.yaml --imgsz 64 --device cpu --noplots";
    let said = scratch.run(&val.split(' ').collect::<Vec<_>>()).succeeded().stderr;
    assert!(said.contains(&format!("val: {} image", held[1].len())), "{said}");
    let said = scratch.run(&["--resume", "runs/train/kept", "--epochs", "2"]).succeeded().stderr;
    assert!(
        said.contains("in neither list of this saved split are not used (1)") && !said.contains("changed"),
        "{said}"
    );
    assert_eq!(sides(&scratch, "kept"), held);
}

#[test]
fn a_run_inside_the_folder_is_not_taken_for_photos_and_replaces_no_list_of_the_users() {
    let scratch = dataset("{N}.png", "{N}.txt");
    scratch.write("set/runs/train/exp/.lock", "");
    save(&scratch, "set/runs/train/exp/train_batch0.jpg", &photo(99));
    assert_eq!(check(&scratch, "set")["backgrounds"], json!([]));
    scratch.write("runs/train/exp/val.txt", "mine");
    scratch.run(&train(&["--data", "set", "--exist-ok"])).failed(2, &["val.txt: the run's split would replace"]);
    assert_eq!(scratch.read("runs/train/exp/val.txt"), "mine");
}

#[test]
fn photos_that_all_look_alike_are_split_with_a_warning() {
    let scratch = dataset("{N}.png", "{N}.txt");
    for n in 0..12 {
        let mut image = photo(0);
        image.put_pixel(n, 0, [0; 3].into());
        save(&scratch, &format!("set/{n}.png"), &image);
    }
    let report = check(&scratch, "set");
    assert_eq!(kinds(&report), ["near_copy", "uneven_split"]);
}

#[test]
fn lists_and_partial_descriptions_in_a_folder_are_followed() {
    let scratch = dataset("JPEGImages/{N}.png", "Annotations/{N}.xml");
    save(&scratch, "set/SegmentationClass/0.png", &photo(99));
    assert_eq!(boxes(&check(&scratch, "set")).iter().sum::<u64>(), 12);
    scratch.write("set/ImageSets/Main/train.txt", "0\n1\n2\n");
    scratch.write("set/ImageSets/Main/val.txt", "3\n");
    assert_eq!(boxes(&check(&scratch, "set")), [3, 1]);

    let scratch = dataset("{N}.png", "{N}.txt");
    std::fs::remove_file(scratch.path("set/classes.txt")).unwrap();
    for yaml in ["names: [lynx]", "train: .\nnames: [lynx]"] {
        scratch.write("set/data.yaml", yaml);
        let report = check(&scratch, "set");
        assert_eq!(
            (boxes(&report).iter().sum::<u64>(), &report["names"], kinds(&report)),
            (12, &json!(["lynx"]), vec![])
        );
    }
    scratch.run(&["check", "--data", "set/data.yaml"]).failed(2, &["no `val` entry", "`val: 0.2`"]);
}

#[test]
fn a_subfolder_of_new_photos_may_add_a_class() {
    let scratch = dataset("{N}.png", "{N}.txt");
    scratch.write("set/new/classes.txt", "cat\ndog\n");
    for n in 12..14 {
        save(&scratch, &format!("set/new/{n}.png"), &photo(n));
        scratch.write(&format!("set/new/{n}.txt"), ROW.replacen('0', "1", 1));
    }
    let report = check(&scratch, "set");
    assert_eq!((&report["names"], kinds(&report)), (&json!(["cat", "dog"]), vec![]));
    scratch.write("set/new/classes.txt", "dog\ncat\n");
    scratch.run(&["check", "--data", "set"]).failed(2, &["number the classes differently"]);
}
