//! Where an image lies in the network's input, and the way back.

use super::{Input, Normalised, Original, Rect, Size};

/// An image scaled to fit an input and centred in it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Letterbox {
    /// The image on disk.
    pub original: Size,
    /// The image inside the input.
    pub resized: Size,
    /// The whole input.
    pub input: Size,
    /// The size that labels are scaled to, which is `resized` before rounding.
    extent: [f32; 2],
    /// Input pixels per original pixel, across and down. In YOLOv5 both are equal.
    gain: [f32; 2],
    /// How far boxes shift. In YOLOv5 that is up to half a pixel more than the image.
    padding: [f32; 2],
}

impl Letterbox {
    /// For detection: the image fills `bounds` one way, and the other is padded to a multiple of `stride`.
    pub fn for_detection(original: Size, bounds: Size, stride: usize) -> Self {
        let full = Self::for_training(original, original, bounds);
        let trim = |side: usize, bound: usize| side + (bound - side) % stride;
        let input = Size::new(trim(full.resized.width, bounds.width), trim(full.resized.height, bounds.height));
        Self { input, padding: half_spare(input, full.resized), ..full }
    }

    /// For validation, of an image held at the size `loaded`. It is never enlarged further.
    pub fn for_validation(original: Size, loaded: Size, input: Size) -> Self {
        Self::fit(original, loaded, input, 1.0)
    }

    /// For training, of an image held at the size `loaded`.
    pub fn for_training(original: Size, loaded: Size, input: Size) -> Self {
        Self::fit(original, loaded, input, f64::INFINITY)
    }

    fn fit(original: Size, loaded: Size, input: Size, max_ratio: f64) -> Self {
        let (width, height) = (loaded.width as f64, loaded.height as f64);
        let ratio = (input.width as f64 / width).min(input.height as f64 / height).min(max_ratio);
        let round = |side: f64| ((side * ratio).round_ties_even() as usize).max(1);
        let resized = Size::new(round(width), round(height));
        Self {
            original,
            resized,
            input,
            extent: [(width * ratio) as f32, (height * ratio) as f32],
            gain: [(height * ratio / original.height as f64) as f32; 2],
            padding: half_spare(input, resized),
        }
    }

    /// With boxes that move just as the pixels do, as in Ultralytics: by whole pixels, and each axis by its own ratio.
    pub fn by_whole_pixels(self) -> Self {
        let extent = [self.resized.width, self.resized.height].map(|side| side as f32);
        let gain = [extent[0] / self.original.width as f32, extent[1] / self.original.height as f32];
        Self { extent, gain, padding: self.offset().map(|pixels| pixels as f32), ..self }
    }

    /// The column and row of the input at which the image's pixels start.
    pub fn offset(&self) -> [usize; 2] {
        [(self.input.width - self.resized.width) / 2, (self.input.height - self.resized.height) / 2]
    }

    pub fn to_input(self, rect: Rect<Normalised>) -> Rect<Input> {
        let [left, top] = self.padding;
        rect.map(|x| x * self.extent[0] + left, |y| y * self.extent[1] + top)
    }

    /// The box in the image on disk, clipped to it.
    pub fn to_original(self, rect: Rect<Input>) -> Rect<Original> {
        self.to_original_unclipped(rect).within(self.original)
    }

    /// Boxes that are moved like this overlap just as they do in the input.
    pub fn to_original_unclipped(self, rect: Rect<Input>) -> Rect<Original> {
        let ([left, top], [across, down]) = (self.padding, self.gain);
        rect.map(|x| (x - left) / across, |y| (y - top) / down)
    }
}

fn half_spare(input: Size, resized: Size) -> [f32; 2] {
    [input.width - resized.width, input.height - resized.height].map(|spare| spare as f32 / 2.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn detection_pads_only_up_to_the_stride() {
        let letterbox = Letterbox::for_detection(Size::new(1280, 720), Size::square(640), 32);
        assert_eq!((letterbox.resized, letterbox.input), (Size::new(640, 360), Size::new(640, 384)));
        assert_eq!(letterbox.to_original(Rect::new(10.0, 12.0, 700.0, 112.0)), Rect::new(20.0, 0.0, 1280.0, 200.0));
    }

    #[test]
    fn labels_shift_half_a_pixel_more_than_pixels_when_the_padding_is_odd() {
        let size = Size::new(640, 427);
        let letterbox = Letterbox::for_validation(size, size, Size::new(672, 448));
        assert_eq!(letterbox.offset(), [16, 10]);
        assert_eq!(letterbox.to_input(Rect::new(0.0, 0.0, 1.0, 1.0)), Rect::new(16.0, 10.5, 656.0, 437.5));
        assert_eq!(
            letterbox.by_whole_pixels().to_input(Rect::new(0.0, 0.0, 1.0, 1.0)),
            Rect::new(16.0, 10.0, 656.0, 437.0)
        );
    }
}
