//! `label`: what it writes, and what it leaves alone.

use std::io::Read;

use crate::harness::{Outcome, Scratch};
use crate::trained::{Shape, picture, with_released_model};

/// With a square in `new/a.png`, a disc in `new/b.png` and nothing in `new/blank.png`.
fn photos() -> Scratch {
    let scratch = with_released_model();
    std::fs::create_dir(scratch.path("new")).unwrap();
    let (square, disc) = ([(Shape::Square, [50, 40, 110])], [(Shape::Disc, [160, 70, 100])]);
    for (stem, shapes) in [("a", &square[..]), ("b", &disc), ("blank", &[])] {
        picture(shapes).0.save(scratch.path(&format!("new/{stem}.png"))).unwrap();
    }
    scratch
}

fn label(scratch: &Scratch, flags: &str) -> Outcome {
    let line = format!("label --weights n.mpk --device cpu --imgsz 96 --source new {flags}");
    scratch.run(&line.split(' ').collect::<Vec<_>>())
}

#[test]
fn photos_get_labels_and_those_without_are_listed() {
    let scratch = photos();
    let stdout = label(&scratch, "--output out").succeeded().stdout;
    assert_eq!(scratch.read("out/classes.txt"), "disc\nsquare\ntriangle\n");
    let rows = scratch.read("out/a.txt");
    let ours: Vec<f64> = rows.lines().next().unwrap().split(' ').map(|cell| cell.parse().unwrap()).collect();
    let truth = [1.0, 105.0 / 288.0, 95.0 / 192.0, 110.0 / 288.0, 110.0 / 192.0];
    assert!(ours.len() == 5 && ours.iter().zip(truth).all(|(a, b)| (a - b).abs() < 0.15), "{rows}");
    assert!(!scratch.path("out/blank.txt").exists());
    for text in [stdout, scratch.read("out/review.log")] {
        let (empty, unsure) = text.split_once("Least sure").unwrap();
        assert!(empty.contains("Nothing was found in 1 photo.") && empty.contains("blank.png"), "{text}");
        assert!(unsure.contains("a.png") && unsure.contains("b.png"), "{text}");
    }

    let mut archive = zip::ZipArchive::new(std::fs::File::open(scratch.path("out/cvat.zip")).unwrap()).unwrap();
    let mut packed = |name: &str| {
        let mut text = String::new();
        archive.by_name(name).unwrap().read_to_string(&mut text).unwrap();
        text
    };
    assert_eq!([packed("obj_train_data/a.txt"), packed("obj_train_data/blank.txt")], [rows, String::new()]);
    assert!(
        packed("train.txt").starts_with("data/obj_train_data/a.png\n") && packed("obj.data").contains("classes = 3")
    );
}

#[test]
fn labels_and_a_list_of_classes_that_are_there_stay_as_they_are() {
    let scratch = photos();
    let theirs =
        [("b.txt", "corrected"), ("blank.xml", "<annotation/>"), ("classes.txt", "square\r\ncat\r\ntriangle\r\ndisc")];
    theirs.iter().for_each(|(file, text)| _ = scratch.write(&format!("new/{file}"), text));
    for name in ["c.png", "c.bmp", "classes.png"] {
        std::fs::copy(scratch.path("new/a.png"), scratch.path(&format!("new/{name}"))).unwrap();
    }
    let Outcome { stdout, stderr, .. } = label(&scratch, "--output new").succeeded();
    assert!(stdout.contains("Model-labelled 1 photo ") && stdout.contains("there for 2 photos"), "{stdout}");
    assert!(
        stderr.contains("c.bmp") && stderr.contains("classes.png") && !scratch.path("new/c.txt").exists(),
        "{stderr}"
    );
    assert!(scratch.read("new/a.txt").starts_with("0 "));
    theirs.iter().for_each(|(file, text)| assert_eq!(scratch.read(&format!("new/{file}")), *text));

    scratch.write("other/classes.txt", "disc\n");
    label(&scratch, "--output other").failed(2, &["classes.txt: it lacks the model's square, triangle"]);
    assert_eq!(scratch.path("other").read_dir().unwrap().count(), 1);
}
