//! Rectangular batches, and the images of a validation.

use super::ImageSource;
use super::pixels::GREY;
use super::source::Reader;
use crate::geometry::{Input, Label, Letterbox, Size};
use crate::net::batch::Target;

/// Images of similar shape, and the input size that holds them all.
#[derive(Clone, Debug, PartialEq)]
pub struct ValBatch {
    pub size: Size,
    /// Indices in the split.
    pub samples: Vec<usize>,
}

/// Sorts by shape, ties by path, and cuts into batches. `pad` is added to each side, in strides, before rounding up.
pub(super) fn rect_batches(source: &ImageSource, batch_size: usize, stride: usize, pad: f64) -> Vec<ValBatch> {
    let samples = &source.split.samples;
    let aspect = |index: usize| samples[index].size.height as f64 / samples[index].size.width as f64;
    let mut order: Vec<usize> = (0..samples.len()).collect();
    order.sort_by(|&a, &b| aspect(a).total_cmp(&aspect(b)));
    let pixels = |share: f64| (share.min(1.0) * source.imgsz as f64 / stride as f64 + pad).ceil() as usize * stride;
    let batch = |members: &[usize]| {
        let (widest, tallest) = (aspect(members[0]), aspect(members[members.len() - 1]));
        ValBatch { size: Size::new(pixels(1.0 / widest), pixels(tallest)), samples: members.to_vec() }
    };
    order.chunks(batch_size.max(1)).map(batch).collect()
}

/// A split, ready to be validated by any number of threads.
pub struct ValSet {
    pub source: ImageSource,
    pub batches: Vec<ValBatch>,
}

/// One letterboxed image.
pub struct ValImage {
    /// Its index in the split.
    pub sample: usize,
    /// RGB bytes of the whole input.
    pub pixels: Vec<u8>,
    pub letterbox: Letterbox,
    pub labels: Vec<Label<Input>>,
}

impl ValSet {
    pub fn new(source: ImageSource, batch_size: usize, stride: usize) -> Self {
        Self { batches: rect_batches(&source, batch_size, stride, 0.5), source }
    }

    /// A sample in an input of its batch's `size`. `None` if it cannot be read, which is logged once.
    pub fn load(&self, sample: usize, size: Size) -> Option<ValImage> {
        let (known, rules) = (&self.source.split.samples[sample], self.source.rules);
        let letterbox = Letterbox::for_validation(known.size, self.source.size(sample), size);
        let letterbox = if rules.pads_labels_by_pixels { letterbox.by_whole_pixels() } else { letterbox };
        let mut buffer = Vec::new();
        let picture = self.source.load_at(sample, letterbox.resized, &mut Reader::default(), &mut buffer)?;
        let ([left, top], mut pixels) = (letterbox.offset(), vec![GREY[0]; size.area() * 3]);
        for (y, row) in pixels.chunks_exact_mut(size.width * 3).skip(top).take(picture.size.height).enumerate() {
            row.as_chunks_mut().0[left..][..picture.size.width].copy_from_slice(picture.row(y));
        }
        let labels = known.labels.iter().map(|label| {
            let rect = letterbox.to_input(label.rect);
            Label { rect: if rules.insets_labels { rect.inside(size) } else { rect }, class: label.class }
        });
        Some(ValImage { sample, pixels, letterbox, labels: labels.collect() })
    }
}

impl ValImage {
    /// Its labels as those of the image at this position in a batch.
    pub fn targets(&self, image: u32) -> Vec<Target> {
        let target = |label: &Label<Input>| Target {
            image,
            class: label.class,
            xywh: label.rect.normalised(self.letterbox.input).xywh(),
        };
        self.labels.iter().map(target).collect()
    }
}
