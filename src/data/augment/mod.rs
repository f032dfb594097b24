//! Turns samples into training images.
//!
//! Mosaic, copy-paste, warp, flips and multi-scale only decide where each output pixel comes from. The pixels are
//! then made in one pass, a row at a time: sampled from the loaded images, mixed up, recoloured and written as RGB.

mod canvas;
mod colour;
mod render;
mod scene;
mod warp;

use std::sync::Arc;

use colour::Gains;
use rand::RngExt;
use rand_distr::Beta;
use render::{Renderer, blend};
use scene::Scene;
use warp::Matrix;

use super::pixels::{Bitmap, Decoder, GREY, with_simd, write_rgb};
use super::plan::Draw;
use super::{ImageSource, Stream, random};
use crate::geometry::{Label, Normalised, Rect, Size};

/// The hyperparameters of augmentation, under YOLOv5's names. The default is `hyp.scratch-low`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Augment {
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
}

impl Augment {
    pub(super) const NONE: Self = Self {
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

/// One thread's augmentation, with the buffers that it reuses.
pub struct Augmenter {
    source: Arc<ImageSource>,
    augment: Augment,
    seed: u64,
    decoder: Decoder,
    /// The images of two mosaics.
    bitmaps: [[Bitmap; 4]; 2],
}

impl Augmenter {
    pub fn new(source: Arc<ImageSource>, augment: Augment, seed: u64) -> Self {
        Self { source, augment, seed, decoder: Decoder::default(), bitmaps: Default::default() }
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
        let (source, augment) = (&*self.source, &self.augment);
        let rng = &mut random(self.seed, Stream::Sample, draw.epoch, draw.position);
        let [mosaic, mixup, fliplr, flipud] =
            [augment.mosaic, augment.mixup, augment.fliplr, augment.flipud].map(|chance| rng.random::<f64>() < chance);
        let gains = Gains::draw(augment, rng);
        let [own, other] = &mut self.bitmaps;
        let mosaic = mosaic && draw.may_mosaic;
        let first = match mosaic {
            true => Scene::mosaic(source, draw.sample, augment, rng, &mut self.decoder, own),
            false => Scene::single(source, draw.sample, draw.frame, augment, rng, &mut self.decoder, own),
        };
        let second = (mosaic && mixup).then(|| {
            let sample = rng.random_range(0..source.split.samples.len());
            Scene::mosaic(source, sample, augment, rng, &mut self.decoder, other)
        });
        let share: f64 = rng.sample(Beta::new(32.0, 32.0).expect("both shapes are positive"));

        let to_frame = Matrix::resizing(size, draw.frame, [fliplr, flipud]);
        let mut renderers = [Some(&first), second.as_ref()]
            .map(|scene| scene.map(|scene| Renderer::new(&scene.canvas, scene.warp.inverse * to_frame, size.width)));
        let (mut row, mut other_row) = (vec![GREY; size.width], vec![GREY; size.width]);
        with_simd(
            #[inline(always)]
            || {
                for (y, out) in rgb.chunks_mut(pitch * 3).take(size.height).enumerate() {
                    for (renderer, row) in renderers.iter_mut().flatten().zip([&mut row, &mut other_row]) {
                        renderer.row(y, row);
                    }
                    if second.is_some() {
                        blend(&mut row, &other_row, (share * 256.0) as u32);
                    }
                    if let Some(gains) = gains {
                        gains.apply(&mut row);
                    }
                    write_rgb(&row, out);
                }
            },
        );

        let labels = first.labels.iter().chain(second.iter().flat_map(|scene| &scene.labels));
        let finish = labels.map(|label| {
            let [x1, y1, x2, y2] = label.rect.inside(draw.frame).normalised(draw.frame).corners();
            let [x1, x2] = if fliplr { [1.0 - x2, 1.0 - x1] } else { [x1, x2] };
            let [y1, y2] = if flipud { [1.0 - y2, 1.0 - y1] } else { [y1, y2] };
            Label { rect: Rect::new(x1, y1, x2, y2), class: label.class }
        });
        finish.collect()
    }
}
