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
    /// Input pixels per original pixel. One gain serves both axes, which is kept for parity.
    gain: f32,
    /// Boxes follow the pixels exactly, without those two quirks.
    exact: bool,
}

impl Letterbox {
    /// For detection: the image fills `bounds` one way, and the other is padded to a multiple of `stride`.
    pub fn for_detection(original: Size, bounds: Size, stride: usize) -> Self {
        let full = Self::for_training(original, original, bounds);
        let trim = |side: usize, bound: usize| side + (bound - side) % stride;
        Self {
            input: Size::new(trim(full.resized.width, bounds.width), trim(full.resized.height, bounds.height)),
            ..full
        }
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
        Self {
            original,
            resized: Size::new(round(width), round(height)),
            input,
            extent: [(width * ratio) as f32, (height * ratio) as f32],
            gain: (height * ratio / original.height as f64) as f32,
            exact: false,
        }
    }

    /// The same, but boxes shift by the whole pixels that are padded, and each axis has its own gain.
    pub fn by_whole_pixels(self) -> Self {
        Self { extent: [self.resized.width as f32, self.resized.height as f32], exact: true, ..self }
    }

    /// The column and row of the input at which the image's pixels start.
    pub fn offset(&self) -> [usize; 2] {
        [(self.input.width - self.resized.width) / 2, (self.input.height - self.resized.height) / 2]
    }

    /// Boxes shift by the unrounded padding, so up to half a pixel more than the image. That is kept for parity.
    fn padding(&self) -> [f32; 2] {
        if self.exact {
            return self.offset().map(|offset| offset as f32);
        }
        [self.input.width - self.resized.width, self.input.height - self.resized.height].map(|spare| spare as f32 / 2.0)
    }

    pub fn to_input(self, rect: Rect<Normalised>) -> Rect<Input> {
        let [left, top] = self.padding();
        rect.map(|x| x * self.extent[0] + left, |y| y * self.extent[1] + top)
    }

    /// The box in the image on disk, clipped to it.
    pub fn to_original(self, rect: Rect<Input>) -> Rect<Original> {
        let [left, top] = self.padding();
        let [width, height] = [self.original.width as f32, self.original.height as f32];
        let [across, down] =
            if self.exact { [self.extent[0] / width, self.extent[1] / height] } else { [self.gain; 2] };
        rect.map(|x| (x - left) / across, |y| (y - top) / down).clipped(width, height)
    }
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
    }
}
