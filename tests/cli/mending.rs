//! What `check` shows to help mend a dataset: copies, twins, contact sheets, and a model's opinion.

use image::imageops::{FilterType, brighten, resize};
use serde_json::{Value, json};

use crate::folders::{check, kinds, photo, save};
use crate::harness::Scratch;
use crate::support::shared;

/// Four labelled photos in each split, and a background.
fn dataset() -> Scratch {
    let scratch = Scratch::new();
    scratch.write("set/data.yaml", "train: train\nval: val\nnames: [cat, a/b]\n");
    for n in 0..8 {
        let split = if n < 4 { "train" } else { "val" };
        save(&scratch, &format!("set/{split}/{n}.png"), &photo(n));
        scratch.write(&format!("set/{split}/{n}.txt"), format!("{} 0.5 0.5 0.4 0.4\n", n % 2));
    }
    save(&scratch, "set/train/sky.png", &photo(8));
    scratch
}

#[test]
fn backgrounds_copies_twin_boxes_and_twin_names_are_named() {
    let scratch = dataset();
    assert_eq!(kinds(&check(&scratch, "set")), [""; 0]);
    save(&scratch, "set/val/copy.jpg", &brighten(&resize(&photo(2), 72, 60, FilterType::Triangle), 8));
    scratch.write("set/val/copy.txt", "0 0.5 0.5 0.4 0.4\n1 0.5 0.5 0.4 0.39\n");
    scratch.write("set/data.yaml", "train: train\nval: val\nnames: [Raccoon, racoon]\n");
    assert_eq!(kinds(&check(&scratch, "set")), ["similar_box", "similar_names", "near_copy"]);
    let text = scratch.run(&["check", "--data", "set"]).succeeded().stdout.replace('\\', "/");
    let twins = ["copy.txt:2: `racoon` has IoU 0.9", "with `Raccoon` on line 1", "`Raccoon` and `racoon`"];
    for part in twins.into_iter().chain(["training images (1)", "copy.jpg: like ", "train/2.png", "train/sky.png"]) {
        assert!(text.contains(part), "no {part:?} in:\n{text}");
    }
    assert!(!scratch.path("runs").exists());
}

#[test]
fn a_contact_sheet_shows_each_box_of_its_class() {
    let scratch = dataset();
    let green = |x, y| if (28..68).contains(&x) && (24..56).contains(&y) { [0, 255, 0] } else { [0; 3] };
    save(&scratch, "set/train/0.png", &image::RgbImage::from_fn(96, 80, |x, y| green(x, y).into()));
    scratch.run(&["check", "--data", "set", "--plots"]).succeeded();
    // The middle of the first tile.
    let middle = |file| image::open(scratch.path(&format!("runs/check/exp/{file}"))).unwrap().into_rgb8()[(88, 120)].0;
    let is_green = |file| matches!(middle(file), [0..16, 240..=255, 0..16]);
    assert_eq!(["class_0_cat.jpg", "class_1_a_b.jpg", "backgrounds.jpg"].map(is_green), [true, false, false]);
}

#[test]
#[cfg_attr(not(has_shared), ignore = "needs ../shared")]
fn a_model_puts_a_wrong_class_and_a_missing_label_first() {
    let scratch = Scratch::new();
    let zebra = std::fs::read(shared("datasets/coco128/images/train2017/000000000034.jpg")).unwrap();
    for (name, class) in [("right", "1"), ("wrong", "0"), ("missing", "#")] {
        scratch.write(&format!("set/{name}.jpg"), &zebra);
        scratch.write(&format!("set/{name}.txt"), format!("{class} 0.346 0.493 0.689 0.892"));
    }
    scratch.write("set/data.yaml", "train: .\nval: .\nnames: [dog, Zebra]");
    let weights = shared("weights/yolov5n.pt");
    let flags = ["check", "--data", "set", "--imgsz", "320", "--device", "cpu", "--weights", weights.to_str().unwrap()];
    let outcome = scratch.run(&[&flags[..], &["--json", "--plots"]].concat()).succeeded();
    let report: Value = serde_json::from_str(&outcome.stdout).unwrap();
    let brief = |found: &Value| {
        let name = found["image"].as_str().unwrap().rsplit(['/', '\\']).next().unwrap();
        json!([name, found["kind"], found["detection"]["class"]])
    };
    let found: Vec<_> = report["disagreements"].as_array().unwrap().iter().map(brief).collect();
    assert_eq!(found, [json!(["missing.jpg", "unlabelled", 1]), json!(["wrong.jpg", "other_class", 1])]);
    assert!(scratch.path("runs/check/exp/disagreements.jpg").is_file());
    scratch.write("set/data.yaml", "train: .\nval: .\nnames: [a, b]");
    scratch.run(&flags).failed(2, &["none of the dataset's classes"]);
}
