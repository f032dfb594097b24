//! The whole way from a folder of photos to an exported detector, with no file of the user's but photos and labels.

use image::{Rgb, RgbImage};

use crate::harness::Scratch;
use crate::outputs::json;

const COLOURS: [[u8; 3]; 3] = [[220, 40, 40], [40, 200, 60], [60, 90, 230]];
const TRAINING: &str = "--data photos --hyp demo --optimizer AdamW --imgsz 64 --batch-size 8 --device cpu --noplots";
const FIRST: &str = "runs/train/exp/weights/best.mpk";
const SECOND: &str = "runs/train/exp2/weights/best.mpk";

/// Writes photo `number` with a square of each of the `classes`, side by side, and returns their label rows.
fn photo(scratch: &Scratch, folder: &str, number: u32, classes: [usize; 2]) -> [String; 2] {
    let drawn = |salt: u32, range: u32| {
        ((number * 16 + salt).wrapping_mul(2_654_435_761) >> 12).wrapping_mul(48_271) % 65_521 % range
    };
    // Blotches, so that no photo is taken for a copy of another.
    let mut image = RgbImage::from_fn(128, 128, |x, y| Rgb([40 + drawn(1000 * (x / 16 + 8 * (y / 16)), 110) as u8; 3]));
    let rows = [0, 1].map(|half: u32| {
        let (class, side) = (classes[half as usize], 36 + drawn(half, 24));
        let (left, top) = (64 * half + drawn(2 + half, 64 - side), drawn(4 + half, 128 - side));
        image::imageops::replace(
            &mut image,
            &RgbImage::from_pixel(side, side, Rgb(COLOURS[class])),
            left.into(),
            top.into(),
        );
        let [x, y, side] = [2 * left + side, 2 * top + side, 2 * side].map(|twice| f64::from(twice) / 256.0);
        format!("{class} {x} {y} {side} {side}\n")
    });
    std::fs::create_dir_all(scratch.path(folder)).unwrap();
    image.save(scratch.path(&format!("{folder}/{number}.png"))).unwrap();
    rows
}

#[test]
fn from_a_folder_of_photos_to_an_exported_detector_with_one_more_class() {
    let scratch = Scratch::new();
    let run = |line: &str| scratch.run(&line.split(' ').collect::<Vec<_>>()).succeeded();
    scratch.write("photos/classes.txt", "red\ngreen\n");
    for number in 0..60 {
        let classes = [number as usize % 2, number as usize / 2 % 2];
        scratch.write(&format!("photos/{number}.txt"), photo(&scratch, "photos", number, classes).concat());
    }
    run(&format!("{TRAINING} --weights= --cfg tiny.yaml --epochs 80 --val-period 10"));

    // The model labels new photos, which also show a class that it does not know.
    let truths = (60..90).map(|number| {
        (
            number,
            photo(
                &scratch,
                "new",
                number,
                [[number as usize / 2 % 2, 2], [2, number as usize / 2 % 2]][number as usize % 2],
            ),
        )
    });
    let truths: Vec<_> = truths.collect();
    run(&format!("label --weights {FIRST} --source new --output new --device cpu"));
    let mut corrected = 0;
    for (number, mut rows) in truths {
        let numbers = |row: &str| -> Vec<f64> { row.split_whitespace().map(|cell| cell.parse().unwrap()).collect() };
        let written = std::fs::read_to_string(scratch.path(&format!("new/{number}.txt"))).unwrap_or_default();
        let known = &mut rows[number as usize % 2];
        match written.lines().find(|row| numbers(row).iter().zip(numbers(known)).all(|(a, b)| (a - b).abs() < 0.08)) {
            Some(row) => *known = format!("{row}\n"),
            None => corrected += 1,
        }
        scratch.write(&format!("photos/{number}.txt"), rows.concat());
        std::fs::rename(scratch.path(&format!("new/{number}.png")), scratch.path(&format!("photos/{number}.png")))
            .unwrap();
    }
    assert!(corrected <= 10, "{corrected} of 30 model-labelled boxes were missing or far off");
    scratch.write("photos/classes.txt", scratch.read("new/classes.txt") + "blue\n");

    let second = run(&format!("{TRAINING} --weights {FIRST} --keep-classes --epochs 120 --val-period 10"));
    let compared = json(&run("compare runs/train --json"));
    assert!(compared["settings"]["weights"][1].as_str().unwrap().ends_with("best.mpk"), "{compared}");
    let classes = json(&run(&format!("val --weights {SECOND} --device cpu --noplots --json")))["classes"].clone();
    for (class, name) in ["red", "green", "blue"].into_iter().enumerate() {
        assert!(classes[class]["name"] == name && classes[class]["map50"].as_f64().unwrap() > 0.7, "{classes}");
    }

    let found = json(&scratch.run_printed(&second.stdout, "yolotrain detect", "--device cpu --json").succeeded());
    let counts = found["images"].as_array().unwrap().iter().map(|image| image["detections"].as_array().unwrap().len());
    assert!(counts.filter(|&count| count == 2).count() >= 60, "{found}");
    let remembered =
        json(&run(&format!("detect --weights {SECOND} --source photos --conf-thres best --device cpu --json")));
    let detections = |found: &serde_json::Value| found["images"][0]["detections"].clone();
    assert_eq!(detections(&remembered), detections(&found));

    let exported = run(&format!("export --weights {SECOND} --nms"));
    assert!(exported.stdout.contains("3 classes, input 1x3x640x640") && exported.stderr.contains("--imgsz 64"));
}
