//! Picks the images that a report shows, and reads them again.

use std::cmp::Reverse;

use image::{GenericImageView, imageops};
use rayon::prelude::*;

use super::findings::{Findings, Found};
use crate::data::{ValSet, load_image, resize_bilinear};
use crate::geometry::{Original, Rect, Size};
use crate::metrics::results::{Gallery, Mark, Picture};
use crate::metrics::{Rules, above, pairs};

const BATCHES: usize = 3;
const PER_BATCH: usize = 16;
const BATCH_CONFIDENCE: f64 = 0.25;
const WORST: usize = 6;
const LONG_SIDE: usize = 640;

/// The batches are those of `findings`. The worst images are among the `rehearsed`, judged at `confidence`.
pub fn gather(set: &ValSet, rules: Rules, findings: &Findings, rehearsed: &[Found], confidence: f64) -> Gallery {
    let batch = |images: &[Found]| {
        let shown = images.par_iter().take(PER_BATCH);
        shown.filter_map(|image| Judged::new(image, rules, BATCH_CONFIDENCE).as_input(set)).collect()
    };
    let worst = |faults: fn(&Judged) -> usize| {
        let judged = rehearsed.iter().map(|image| Judged::new(image, rules, confidence));
        let mut faulty: Vec<_> = judged.filter(|image| faults(image) > 0).collect();
        faulty.sort_by_key(|image| Reverse(faults(image)));
        faulty.par_iter().take(WORST).filter_map(|image| image.cut_from_photo(set)).collect()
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
    fn new(image: &'a Found, rules: Rules, confidence: f64) -> Self {
        Self { image, pairs: pairs(rules, above(&image.detections, confidence), &image.labels) }
    }

    fn hits(&self) -> usize {
        self.pairs.iter().flatten().count()
    }

    fn is_found(&self, label: usize) -> bool {
        self.pairs.contains(&Some(label))
    }

    /// The whole image, with no more detail than the network saw.
    fn as_input(&self, set: &ValSet) -> Option<Picture> {
        let loaded = set.load(self.image.sample, set.batches[self.image.batch].size)?;
        let (letterbox, [left, top]) = (loaded.letterbox, loaded.letterbox.offset());
        let rows = loaded.pixels.chunks_exact(letterbox.input.width * 3).skip(top).take(letterbox.resized.height);
        let rows: Vec<&[u8]> = rows.map(|row| &row[left * 3..][..letterbox.resized.width * 3]).collect();
        let size = letterbox.resized.with_long_side(LONG_SIDE);
        let whole = Rect::new(0.0, 0.0, letterbox.original.width as f32, letterbox.original.height as f32);
        Some(self.picture(set, whole, size, resize_bilinear(&rows.concat(), letterbox.resized, size)))
    }

    /// The part of the photo around its mistakes.
    fn cut_from_photo(&self, set: &ValSet) -> Option<Picture> {
        let photo = load_image(&set.source.split.samples[self.image.sample].path).ok()?;
        let missed = self.image.labels.iter().enumerate().filter(|&(index, _)| !self.is_found(index));
        let false_alarms = self.image.detections.iter().zip(&self.pairs).filter(|(_, pair)| pair.is_none());
        let mistakes = missed.map(|(_, label)| label.rect).chain(false_alarms.map(|(found, _)| found.rect));
        let around = Rect::<Original>::around(mistakes.flat_map(|rect| [[rect.x1, rect.y1], [rect.x2, rect.y2]]))?;
        let [left, top, width, height] = window(around, photo.dimensions());
        let size = Size::new(width as usize, height as usize).with_long_side(LONG_SIDE);
        let part = photo.view(left, top, width, height).to_image();
        let pixels = imageops::resize(&part, size.width as u32, size.height as u32, imageops::Triangle).into_raw();
        let window = Rect::new(left as f32, top as f32, (left + width) as f32, (top + height) as f32);
        Some(self.picture(set, window, size, pixels))
    }

    /// `pixels` show the `window` of the image, at `size`.
    fn picture(&self, set: &ValSet, window: Rect<Original>, size: Size, pixels: Vec<u8>) -> Picture {
        let (across, down) = (size.width as f32 / window.width(), size.height as f32 / window.height());
        let mark = |rect: Rect<Original>, class: u32, confidence, matched| Mark {
            xyxy: rect.map::<Original>(|x| (x - window.x1) * across, |y| (y - window.y1) * down).corners(),
            class: class as usize,
            confidence,
            matched,
        };
        let labels = (self.image.labels.iter().enumerate())
            .map(|(index, label)| mark(label.rect, label.class, None, self.is_found(index)));
        let detections = (self.image.detections.iter().zip(&self.pairs))
            .filter(|(found, pair)| pair.is_none() || found.rect.intersection(window) > 0.0)
            .map(|(found, pair)| mark(found.rect, found.class, Some(found.score), pair.is_some()));
        Picture {
            path: set.source.split.samples[self.image.sample].path.clone(),
            width: size.width,
            height: size.height,
            pixels,
            labels: labels.collect(),
            detections: detections.collect(),
        }
    }
}

/// Left, top, width and height of a part of the photo, of its shape, with room `around` the mistakes. It is never so
/// small that it would be enlarged.
fn window(around: Rect<Original>, (width, height): (u32, u32)) -> [u32; 4] {
    let needed = 2.0 * (around.width() / width as f32).max(around.height() / height as f32);
    let share = needed.max(LONG_SIDE as f32 / width.max(height) as f32).min(1.0);
    let span = |centre: f32, side: u32| {
        let length = ((side as f32 * share) as u32).clamp(1, side);
        (((centre - length as f32 / 2.0) as u32).min(side - length), length)
    };
    let [x, y, ..] = around.xywh();
    let ((left, width), (top, height)) = (span(x, width), span(y, height));
    [left, top, width, height]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_small_mistake_in_a_large_photo_is_shown_close_up() {
        let speck = Rect::new(3950.0, 1000.0, 3990.0, 1040.0);
        assert_eq!(window(speck, (4000, 3000)), [3360, 780, 640, 480]);
        assert_eq!(window(Rect::new(100.0, 100.0, 3000.0, 200.0), (4000, 3000)), [0, 0, 4000, 3000]);
        assert_eq!(window(Rect::new(1.0, 1.0, 9.0, 9.0), (300, 200)), [0, 0, 300, 200]);
    }
}
