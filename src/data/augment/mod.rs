//! Turns samples into training images.
//!
//! Mosaic, copy-paste, warp, flips and multi-scale only decide where each output pixel comes from. The pixels are
//! then made in one pass, a row at a time: sampled from the loaded images, mixed up, recoloured and written as RGB.
//! Cutmix and paste-in paint over parts of the result.

mod blend;
mod canvas;
mod colour;
mod copy_paste;
mod cutmix;
mod layout;
mod paint;
mod paste_in;
mod render;
mod scene;
#[cfg(test)]
mod tests;
mod warp;

use std::sync::Arc;

use colour::Recolouring;
use paint::Painter;
use rand::RngExt;
use rand_distr::Beta;
use scene::{Buffers, Stage};

use super::pixels::GREY;
use super::plan::Draw;
use super::source::Reader;
use super::{ImageSource, Pipeline, Stream, random};
use crate::geometry::{Label, Normalised, Rect, Size};

/// The hyperparameters of augmentation, under their usual names. The default is `hyp.scratch-low`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Augment {
    pub pipeline: Pipeline,
    pub hsv_h: f64,
    pub hsv_s: f64,
    pub hsv_v: f64,
    pub degrees: f64,
    pub translate: f64,
    pub scale: f64,
    pub shear: f64,
    pub perspective: f64,
    pub flipud: f64,
    pub fliplr: f64,
    pub mosaic: f64,
    pub mixup: f64,
    pub copy_paste: f64,
    pub cutmix: f64,
    pub paste_in: f64,
    pub bgr: f64,
}

impl Augment {
    pub(super) const NONE: Self = Self {
        pipeline: Pipeline::Yolov5,
        hsv_h: 0.0,
        hsv_s: 0.0,
        hsv_v: 0.0,
        degrees: 0.0,
        translate: 0.0,
        scale: 0.0,
        shear: 0.0,
        perspective: 0.0,
        flipud: 0.0,
        fliplr: 0.0,
        mosaic: 0.0,
        mixup: 0.0,
        copy_paste: 0.0,
        cutmix: 0.0,
        paste_in: 0.0,
        bgr: 0.0,
    };
}

impl Default for Augment {
    fn default() -> Self {
        Self {
            hsv_h: 0.015,
            hsv_s: 0.7,
            hsv_v: 0.4,
            translate: 0.1,
            scale: 0.5,
            fliplr: 0.5,
            mosaic: 1.0,
            ..Self::NONE
        }
    }
}

/// Uniform between `-reach` and `reach`.
fn spread(rng: &mut impl RngExt, reach: f64) -> f64 {
    (rng.random::<f64>() * 2.0 - 1.0) * reach
}

fn happens(rng: &mut impl RngExt, chance: f64) -> bool {
    rng.random::<f64>() < chance
}

/// One thread's augmentation, with the buffers that it reuses.
pub struct Augmenter {
    source: Arc<ImageSource>,
    augment: Augment,
    seed: u64,
    reader: Reader,
    /// For the two scenes that mixup blends.
    buffers: [Buffers; 2],
}

impl Augmenter {
    pub fn new(source: Arc<ImageSource>, augment: Augment, seed: u64) -> Self {
        Self { source, augment, seed, reader: Reader::default(), buffers: Default::default() }
    }

    /// Fills `rgb`, an image of `size`, with one sample, or its quarters with several.
    pub fn compose(&mut self, draws: &[Draw], size: Size, rgb: &mut [u8]) -> Vec<Label<Normalised>> {
        if let [draw] = draws {
            return self.sample(draw, size, rgb, size.width);
        }
        rgb.fill(GREY[0]);
        let (quarter, mut labels) = (Size::new(size.width / 2, size.height / 2), Vec::new());
        for (draw, [column, row]) in draws.iter().zip([[0, 0], [0, 1], [1, 0], [1, 1]]) {
            let start = (row * quarter.height * size.width + column * quarter.width) * 3;
            let place = |Label { rect, class }: Label<Normalised>| Label {
                rect: rect.map(|x| (x + column as f32) / 2.0, |y| (y + row as f32) / 2.0),
                class,
            };
            labels.extend(self.sample(draw, quarter, &mut rgb[start..], size.width).into_iter().map(place));
        }
        labels
    }

    /// Draws one sample at `size`, into rows that start `pitch` pixels apart.
    fn sample(&mut self, draw: &Draw, size: Size, rgb: &mut [u8], pitch: usize) -> Vec<Label<Normalised>> {
        let (augment, rules, frame) = (&self.augment, self.augment.pipeline.rules(), draw.frame);
        let mut rng = random(self.seed, Stream::Sample, draw.epoch, draw.position);
        let [mosaic, mixup, fliplr, flipud] =
            [augment.mosaic, augment.mixup, augment.fliplr, augment.flipud].map(|chance| happens(&mut rng, chance));
        let recolouring = Recolouring::draw(augment, &mut rng);
        let mut stage = Stage { source: &self.source, augment, rules, frame, reader: &mut self.reader, rng };
        let mut painter = Painter { rgb, size, pitch, frame, flips: [fliplr, flipud] };
        let [own, other] = &mut self.buffers;

        let mosaic = mosaic && draw.may_mix;
        let first = stage.scene(draw.sample, mosaic, own);
        let mixup = mixup && draw.may_mix && (mosaic || rules.mixes_single_images);
        let second = mixup.then(|| stage.partner(mosaic, other));
        let share = stage.rng.sample(Beta::new(rules.mixup_shape, rules.mixup_shape).expect("the shapes are positive"));
        painter.fill(&first, second.as_ref().map(|second| (second, share)), recolouring);
        let mut labels = first.labels;
        labels.extend(second.into_iter().flat_map(|second| second.labels));

        let [cutmix, paste_in, bgr] =
            [augment.cutmix, augment.paste_in, augment.bgr].map(|chance| happens(&mut stage.rng, chance));
        if cutmix && draw.may_mix {
            stage.cutmix(mosaic, recolouring, other, &mut painter, &mut labels);
        }
        if paste_in {
            stage.paste_in(&mut other[0], &mut painter, &mut labels);
        }
        if bgr {
            painter.swap_red_and_blue();
        }

        let finish = labels.iter().map(|label| {
            let rect = if rules.insets_labels { label.rect.inside(frame) } else { label.rect };
            let [x1, y1, x2, y2] = rect.normalised(frame).corners();
            let [x1, x2] = if fliplr { [1.0 - x2, 1.0 - x1] } else { [x1, x2] };
            let [y1, y2] = if flipud { [1.0 - y2, 1.0 - y1] } else { [y1, y2] };
            Label { rect: Rect::new(x1, y1, x2, y2), class: label.class }
        });
        finish.collect()
    }
}
