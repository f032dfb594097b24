//! Property tests: a mutated file gives an error or sound labels, never a panic.
//!
//! They are seeded and quick. `PROPTEST_CASES=1000000 PROPTEST_RNG_SEED=7` makes a fuzzer of them.

use std::path::Path;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, contextualize_config};

use super::DataConfig;
use super::labels::{Rows, coco, csv, labelme, voc, yolo};
use crate::files::text::{decode_text, parse_yaml};
use crate::geometry::Size;

const SIZE: Size = Size::new(200, 100);
const YOLO: &str = "0 0.5 0.5 0.2 0.2\n1,0.25,0.25,0.1,1e-1,0.9\n2 0,1 0,1 0,6 0,2 0,4 0,9 # note\n";
const YAML: &str = "path: &p \"C:\\data\\x41\"\ntrain: [a, *p]\nvalid: 'b'\nnc:2\nbase: &b {x: 1}\nmore: {<<: *b}\nnames:\n  0:cat\n  1: !!str “dog”\n";
const JSON: &str = r#"{"images":[{"id":1,"file_name":"a\\b.jpg","width":200,"height":"100"}],"categories":[{"id":3,"name":"x"}],
"annotations":[{"id":0,"image_id":1,"category_id":3,"bbox":[1,2.5,30,"40"],"iscrowd":0,"segmentation":[[1,2]]}]}"#;
const XML: &str = "<?xml version='1.0'?><annotation><size><width>200</width><height>100</height></size><object>
<name>a&amp;<![CDATA[b]]></name><bndbox><xmin>1</xmin><ymin>2</ymin><xmax>30</xmax><ymax>40</ymax></bndbox></object></annotation>";
const LABELME: &str = r#"{"imageWidth":200,"imageHeight":100,"score":NaN,"shapes":[{"label":"a","points":[[1,2],[30,4.5],[9,40]],
"group_id":1},{"label":"b","shape_type":"circle","points":[[50,50],[60,50]]}]}"#;
const CSV: &str = "filename,width,height,class,xmin,ymin,xmax,ymax\na.jpg,200,100,\"c,t\",1,2,30,40.5\nb.jpg,,,,,,,\n";

/// What tends to upset a reader.
#[rustfmt::skip]
const PIECES: &[&str] = &[
    "", " ", "\n", "\r", "\t", "\0", ",", ".", "-", "%", "#", ":", ": ", "- ", "? ", "|", "\"", "'", "\\", "\\u", "[", "]", "{", "}",
    "<", ">", "</", "/>", "&", "&#x", ";", "*p", "&p ", "!", "---\n", "<!--", "<!DOCTYPE a [", "<object>", "null", "nan", "inf", "0",
    "1e38", "-1e308", "1e-320", "4294967296", "99999999999999999999", "é", "：", "０", "🐈", "\u{feff}", "\u{85}", "\u{2028}",
];

fn mutated(original: &'static str) -> impl Strategy<Value = String> {
    let piece = prop_oneof![
        4 => select(PIECES).prop_map(|piece| piece.as_bytes().to_vec()),
        1 => (select(PIECES), 0..100usize).prop_map(|(piece, times)| piece.repeat(times).into_bytes()),
        1 => (any::<Index>(), 0..60usize).prop_map(move |(at, length)| original.bytes().skip(at.index(original.len())).take(length).collect()),
        1 => proptest::collection::vec(any::<u8>(), 0..3),
    ];
    proptest::collection::vec((any::<Index>(), 0..6usize, piece), 1..5).prop_map(move |edits| {
        let mut bytes = original.as_bytes().to_vec();
        for (at, removed, piece) in edits {
            let start = at.index(bytes.len() + 1);
            bytes.splice(start..(start + removed).min(bytes.len()), piece);
        }
        decode_text(&bytes, None).0
    })
}

fn is_sound(found: &Rows) -> bool {
    found.rows.iter().all(|row| {
        let [x1, y1, x2, y2] = row.corners;
        x1 < x2
            && y1 < y2
            && row.corners.iter().chain(row.polygon.as_flattened()).all(|value| (0.0..=1.0).contains(value))
    })
}

fn coco_rows(text: &str) -> crate::Result<Vec<Rows>> {
    let file = coco::File::parse(text, Path::new("a.json"))?;
    let annotations: Vec<_> = file.annotations.iter().collect();
    Ok(file.images.iter().map(|image| file.rows(image, &annotations, SIZE, |_| Some(0))).collect())
}

fn csv_rows(text: &str) -> crate::Result<Vec<Rows>> {
    let file = csv::File::parse(text, Path::new("a.csv"))?;
    Ok((0..file.images.len()).map(|image| file.rows(image, SIZE)).collect())
}

fn description(text: &str) -> crate::Result<DataConfig> {
    DataConfig::parse(text, "data.yaml".into(), Path::new("nowhere"))
}

#[test]
fn the_originals_are_read() {
    assert_eq!(
        [yolo::parse(YOLO, None), voc::parse(XML, SIZE), coco_rows(JSON).unwrap().remove(0)]
            .map(|found| found.rows.len()),
        [3, 1, 1]
    );
    assert_eq!([labelme::parse(LABELME, SIZE), csv_rows(CSV).unwrap().remove(0)].map(|found| found.rows.len()), [2, 1]);
    assert_eq!(description(YAML).unwrap().names.unwrap().len(), 2);
}

proptest! {
    #![proptest_config(contextualize_config(Config { cases: 500, rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Config::default() }))]

    #[test]
    fn yolo_text(text in mutated(YOLO)) {
        prop_assert!(is_sound(&yolo::parse(&text, None)) && is_sound(&yolo::parse(&text, Some(2))));
    }

    #[test]
    fn labelme_json(text in mutated(LABELME)) {
        prop_assert!(is_sound(&labelme::parse(&text, SIZE)));
    }

    #[test]
    fn csv_table(text in mutated(CSV)) {
        match csv_rows(&text) {
            Ok(images) => prop_assert!(images.iter().all(is_sound)),
            Err(error) => prop_assert!(error.to_string().starts_with("a.csv:")),
        }
    }

    #[test]
    fn voc_xml(text in mutated(XML)) {
        prop_assert!(is_sound(&voc::parse(&text, SIZE)));
    }

    #[test]
    fn coco_json(text in mutated(JSON)) {
        match coco_rows(&text) {
            Ok(images) => prop_assert!(images.iter().all(is_sound)),
            Err(error) => prop_assert!(error.to_string().starts_with("a.json:")),
        }
    }

    #[test]
    fn data_yaml(text in mutated(YAML)) {
        for error in [description(&text).err(), parse_yaml(&text, "data.yaml").err()].into_iter().flatten() {
            prop_assert!(error.to_string().starts_with("data.yaml:"));
        }
    }
}
