//! Label files. Each format's reader gives the same [`Rows`], with boxes clipped to the image.

pub mod coco;
pub mod csv;
mod json;
pub mod labelme;
pub mod voc;
pub mod yolo;

use std::collections::HashSet;

use serde::{Deserialize, Serialize};

use super::problems::Kind;
use crate::geometry::Size;

/// The largest YOLO or VOC label file, in bytes.
pub const FILE_LIMIT: u64 = 32 << 20;
/// The most labels of one image.
pub const MAX_BOXES: usize = 20_000;
/// Overhang up to this share of the image comes from rounding, and is not reported.
const ROUNDING: f32 = 1e-4;
/// A box whose corners are all within this is no box in pixels.
const FRACTIONS_UP_TO: f64 = 1.5;

/// A class as the file gives it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Class {
    Index(u32),
    Name(Box<str>),
    /// An index in the split's COCO categories.
    Category(u32),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Row {
    pub class: Class,
    pub line: Option<u32>,
    /// Left, top, right and bottom, normalised.
    pub corners: [f32; 4],
    /// Empty for a plain box.
    pub polygon: Box<[[f32; 2]]>,
}

/// Something to tell the user about a label.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Note {
    pub kind: Kind,
    pub line: Option<u32>,
    pub detail: String,
}

/// The labels of one image.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Rows {
    pub rows: Vec<Row>,
    pub notes: Vec<Note>,
}

impl Rows {
    /// A file that cannot be used at all.
    pub fn refused(line: Option<u32>, detail: impl Into<String>) -> Self {
        Self { rows: Vec::new(), notes: vec![Note { kind: Kind::BadLabelFile, line, detail: detail.into() }] }
    }

    fn too_many() -> Self {
        Self::refused(None, format!("more than the limit of {MAX_BOXES} boxes in one image; cut the image into tiles"))
    }

    /// The same, in a file of many images.
    fn too_many_in(image: &str) -> Self {
        let mut refusal = Self::too_many();
        refusal.notes[0].detail.insert_str(0, &format!("{image}: "));
        refusal
    }
}

/// A label of a format that counts in pixels.
#[derive(Clone)]
struct Object {
    class: Class,
    line: Option<u32>,
    corners: [f64; 4],
    polygon: Vec<[f64; 2]>,
}

/// What the coordinates of one image's [`Object`]s mean.
#[derive(Clone, Copy)]
struct Frame {
    /// The width and height that pixels are counted in.
    size: [f64; 2],
    /// The file gives fractions of the image instead.
    fractions: bool,
}

/// The corners of the box around these points.
fn bounds(points: &[[f64; 2]]) -> [f64; 4] {
    let boxes = points.iter().map(|&[x, y]| [x, y, x, y]);
    boxes.reduce(|a, b| [a[0].min(b[0]), a[1].min(b[1]), a[2].max(b[2]), a[3].max(b[3])]).unwrap_or_default()
}

fn is_fraction(corners: [f64; 4]) -> bool {
    corners.iter().all(|value| value.abs() <= FRACTIONS_UP_TO)
}

/// Whether most of a file's boxes are fractions. Zeros and ones alone may be placeholders, and prove nothing.
fn are_fractions(boxes: impl Iterator<Item = [f64; 4]>) -> bool {
    let vote = |corners: [f64; 4]| match is_fraction(corners) {
        true => i64::from(corners.iter().any(|value| value.fract() != 0.0)),
        false => -1,
    };
    boxes.map(vote).sum::<i64>() > 0
}

/// Gathers one image's rows, clipping or dropping the faulty ones.
#[derive(Default)]
struct Gatherer {
    found: Rows,
    seen: HashSet<(Class, [u32; 4])>,
}

impl Gatherer {
    fn note(&mut self, kind: Kind, line: Option<u32>, detail: String) {
        self.found.notes.push(Note { kind, line, detail });
    }

    /// `shown` is how messages refer to the row.
    fn add(&mut self, mut row: Row, shown: impl Fn() -> String) {
        let given = row.corners;
        let has_area = |[x1, y1, x2, y2]: [f32; 4]| x2 > x1 && y2 > y1;
        // Adding zero turns -0 into 0, whose bits differ.
        row.corners = given.map(|value| value.clamp(0.0, 1.0) + 0.0);
        row.polygon.as_flattened_mut().iter_mut().for_each(|value| *value = value.clamp(0.0, 1.0));
        if !has_area(given) {
            self.note(Kind::EmptyBox, row.line, shown());
        } else if !has_area(row.corners) {
            self.note(Kind::OutsideBox, row.line, shown());
        } else if !self.seen.insert((row.class.clone(), row.corners.map(f32::to_bits))) {
            self.note(Kind::RepeatedBox, row.line, shown());
        } else {
            if given.iter().zip(row.corners).any(|(before, after)| (before - after).abs() > ROUNDING) {
                self.note(Kind::ClippedBox, row.line, shown());
            }
            self.found.rows.push(row);
        }
    }

    /// Like [`Self::add`], for a label that is not normalised yet.
    fn add_object(
        &mut self,
        Object { class, line, corners, polygon }: Object,
        frame: Frame,
        shown: impl Fn() -> String,
    ) {
        let [width, height] = if frame.fractions && is_fraction(corners) {
            self.note(Kind::FractionalBox, line, shown());
            [1.0; 2]
        } else if are_fractions([corners].into_iter()) {
            return self.note(Kind::EmptyBox, line, shown() + " (in fractions of the image?)");
        } else {
            frame.size
        };
        let normalised = |[x, y]: [f64; 2]| [(x / width) as f32, (y / height) as f32];
        let ([x1, y1], [x2, y2]) = (normalised([corners[0], corners[1]]), normalised([corners[2], corners[3]]));
        let polygon = polygon.into_iter().map(normalised).collect();
        self.add(Row { class, line, corners: [x1, y1, x2, y2], polygon }, shown);
    }

    fn frame(&mut self, stated: [Option<f64>; 2], actual: Size, name: &str, fractions: bool) -> Frame {
        Frame { size: self.frame_size(stated, actual, name), fractions }
    }

    /// What pixel coordinates are divided by: the size that the annotation states, since images are often
    /// resized after labelling, else the image's own.
    fn frame_size(&mut self, stated: [Option<f64>; 2], actual: Size, name: &str) -> [f64; 2] {
        let own = [actual.width as f64, actual.height as f64];
        let [Some(width), Some(height)] = stated.map(|side| side.filter(|side| *side >= 1.0)) else { return own };
        if [width, height] == own {
            return own;
        }
        let sizes = format!("{name} is {}x{} upright, but is annotated as {width}x{height}", own[0], own[1]);
        // Some tools state the size before EXIF rotation, but draw on the upright image.
        if [height, width] == own {
            self.note(Kind::SizeMismatch, None, format!("{sizes}; its own size is used, so look at its boxes"));
            return own;
        }
        self.note(Kind::SizeMismatch, None, sizes);
        [width, height]
    }
}

/// A finite number in any notation: with a decimal comma, a typographic minus, full-width digits or a percent sign.
pub fn number(text: &str) -> Option<f64> {
    let plain = |c: char| match c {
        ',' => '.',
        '−' | '–' => '-',
        '！'..='～' => char::from((c as u32 - 0xfee0) as u8),
        _ => c,
    };
    let value = text.parse().ok().or_else(|| {
        let text: String = text.trim().chars().map(plain).collect();
        match text.strip_suffix('%') {
            Some(percent) => percent.parse().ok().map(|percent: f64| percent / 100.0),
            None => text.parse().ok(),
        }
    });
    value.filter(|value: &f64| (*value as f32).is_finite())
}
