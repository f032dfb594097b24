//! Picks the images that a report shows, and reads them again.

use std::cmp::Reverse;

use rayon::prelude::*;

use super::findings::{Findings, Found};
use crate::data::{ValSet, resize_bilinear};
use crate::geometry::{Normalised, Original, Rect, Size};
use crate::metrics::results::{Gallery, Mark, Picture};
use crate::metrics::{Rules, pairs};

const BATCHES: usize = 3;
const PER_BATCH: usize = 16;
const BATCH_CONFIDENCE: f32 = 0.25;
const WORST: usize = 6;
const LONG_SIDE: usize = 640;

/// Misses and false alarms are judged at `confidence`.
pub fn gather(set: &ValSet, findings: &Findings, rules: Rules, confidence: f32) -> Gallery {
    let pictures = |chosen: Vec<Judged>| chosen.par_iter().filter_map(|image| image.picture(set)).collect();
    let batch = |images: &[Found]| {
        pictures(images.iter().take(PER_BATCH).map(|image| Judged::new(image, rules, BATCH_CONFIDENCE)).collect())
    };
    let worst = |faults: fn(&Judged) -> usize| {
        let all = findings.images.iter().map(|image| (faults(&Judged::new(image, rules, confidence)), image));
        let mut faulty: Vec<_> = all.filter(|&(faults, _)| faults > 0).collect();
        faulty.sort_by_key(|&(faults, _)| Reverse(faults));
        pictures(faulty.iter().take(WORST).map(|(_, image)| Judged::new(image, rules, confidence)).collect())
    };
    Gallery {
        batches: findings.batches().take(BATCHES).map(batch).collect(),
        misses: worst(|judged| judged.image.labels.len() - judged.hits()),
        false_alarms: worst(|judged| judged.pairs.len() - judged.hits()),
    }
}

/// An image, with the label that each of its confident detections finds.
struct Judged<'a> {
    image: &'a Found,
    pairs: Vec<Option<usize>>,
}

impl<'a> Judged<'a> {
    fn new(image: &'a Found, rules: Rules, confidence: f32) -> Self {
        let confident = image.detections.partition_point(|detection| detection.score >= confidence);
        Self { image, pairs: pairs(rules, &image.detections[..confident], &image.labels) }
    }

    fn hits(&self) -> usize {
        self.pairs.iter().flatten().count()
    }

    fn picture(&self, set: &ValSet) -> Option<Picture> {
        let loaded = set.load(self.image.sample, set.batches[self.image.batch].size)?;
        let (letterbox, [left, top]) = (loaded.letterbox, loaded.letterbox.offset());
        let rows = loaded.pixels.chunks_exact(letterbox.input.width * 3).skip(top).take(letterbox.resized.height);
        let rows: Vec<&[u8]> = rows.map(|row| &row[left * 3..][..letterbox.resized.width * 3]).collect();
        let size = letterbox.resized.with_long_side(LONG_SIDE);

        let mark = |rect: Rect<Original>, class: u32, confidence, matched| Mark {
            xyxy: corners_in(rect.normalised(letterbox.original), size),
            class: class as usize,
            confidence,
            matched,
        };
        let labels = (self.image.labels.iter().enumerate())
            .map(|(index, label)| mark(label.rect, label.class, None, self.pairs.contains(&Some(index))));
        let detections = (self.image.detections.iter().zip(&self.pairs))
            .map(|(found, pair)| mark(found.rect, found.class, Some(found.score), pair.is_some()));
        Some(Picture {
            path: set.source.split.samples[self.image.sample].path.clone(),
            width: size.width,
            height: size.height,
            pixels: resize_bilinear(&rows.concat(), letterbox.resized, size),
            labels: labels.collect(),
            detections: detections.collect(),
        })
    }
}

fn corners_in(rect: Rect<Normalised>, size: Size) -> [f32; 4] {
    let (width, height) = (size.width as f32, size.height as f32);
    [rect.x1 * width, rect.y1 * height, rect.x2 * width, rect.y2 * height]
}
