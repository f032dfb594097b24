//! Image files and their pixels: checking, decoding and resizing. Training, validation and detection share all three.

mod decode;
mod depth;
mod fault;
mod probe;
mod rare_jpeg;
mod resize;
mod tiff;

use std::path::Path;
use std::sync::Once;

pub use decode::Decoder;
pub use fault::Fault;
use image::RgbImage;
pub use probe::{Probe, probe};
pub use resize::{Filter, Resizer};

use super::config::has_extension;
use crate::error::{Error, Result};
use crate::geometry::{Letterbox, Size};

/// Red, green, blue and an unused byte, so that a pixel fills a 32-bit SIMD lane.
pub type Pixel = [u8; 4];

/// What lies outside an image.
pub const GREY: Pixel = [114; 4];

/// An image in memory. Its buffer is kept when it is given a new size.
#[derive(Clone, Debug, Default)]
pub struct Bitmap {
    pub size: Size,
    /// May be longer than the image.
    bytes: Vec<u8>,
}

impl Bitmap {
    pub fn from_rgb(rgb: &[u8], size: Size) -> Self {
        let mut bitmap = Self::default();
        bitmap.fill_from_rgb(rgb, size);
        bitmap
    }

    /// `rgb` may stop before the last row.
    pub fn fill_from_rgb(&mut self, rgb: &[u8], size: Size) {
        let pixels = self.reshape(size).as_chunks_mut().0;
        with_simd(
            #[inline(always)]
            || {
                for (pixel, &[red, green, blue]) in pixels.iter_mut().zip(rgb.as_chunks().0) {
                    *pixel = [red, green, blue, 0];
                }
            },
        );
    }

    /// The bytes of an image of `size`, with any content.
    fn reshape(&mut self, size: Size) -> &mut [u8] {
        self.size = size;
        if self.bytes.len() < size.area() * 4 {
            self.bytes = vec![0; size.area() * 4];
        }
        &mut self.bytes[..size.area() * 4]
    }

    #[inline(always)]
    pub fn pixels(&self) -> &[Pixel] {
        &self.bytes.as_chunks().0[..self.size.area()]
    }

    #[inline(always)]
    pub fn row(&self, y: usize) -> &[Pixel] {
        &self.pixels()[y * self.size.width..][..self.size.width]
    }

    pub fn to_rgb(&self) -> Vec<u8> {
        let mut rgb = vec![0; self.size.area() * 3];
        write_rgb(self.pixels(), &mut rgb);
        rgb
    }

    /// The RGB bytes of the network's input.
    pub fn letterboxed(&self, letterbox: &Letterbox) -> Vec<u8> {
        let mut resized = Self::default();
        let image = if self.size == letterbox.resized {
            self
        } else {
            Resizer::default().resize(self, letterbox.resized, Filter::Bilinear, &mut resized);
            &resized
        };
        let [left, top] = letterbox.offset();
        let mut input = vec![GREY[0]; letterbox.input.area() * 3];
        for (y, row) in input.chunks_exact_mut(letterbox.input.width * 3).skip(top).take(image.size.height).enumerate()
        {
            write_rgb(image.row(y), &mut row[left * 3..]);
        }
        input
    }
}

#[inline(always)]
pub fn write_rgb(pixels: &[Pixel], rgb: &mut [u8]) {
    for (out, &[red, green, blue, _]) in rgb.as_chunks_mut().0.iter_mut().zip(pixels) {
        *out = [red, green, blue];
    }
}

/// Runs `work` compiled for the widest vectors of this CPU. That reaches only code which is inlined into it.
pub fn with_simd<T>(work: impl FnOnce() -> T) -> T {
    struct Work<F>(F);
    impl<T, F: FnOnce() -> T> pulp::WithSimd for Work<F> {
        type Output = T;

        #[inline(always)]
        fn with_simd<S: pulp::Simd>(self, _: S) -> T {
            self.0()
        }
    }
    pulp::Arch::new().dispatch(Work(work))
}

/// Whether a file's name is that of an image that can be read.
pub fn is_image(path: &Path) -> bool {
    has_extension(path, &["jpg", "jpeg", "jpe", "jfif", "mpo", "png", "bmp", "tif", "tiff", "webp"])
}

/// Reads an image of any supported kind as upright 8-bit RGB. The first deep one gets a notice.
pub fn load_image(path: &Path) -> Result<RgbImage> {
    let unusable =
        |cause| Error::input(format!("{}: {cause}; use a whole JPEG, PNG, BMP, TIFF or WebP file", path.display()));
    let picture = decode::upright(path).map_err(unusable)?;
    if picture.deep {
        static NOTICE: Once = Once::new();
        let rule = "each is scaled to 8 bits from the range that it uses, as in training";
        NOTICE.call_once(|| tracing::warn!("{}: a 16-bit or other deep image; {rule}", path.display()));
    }
    Ok(picture.image)
}

/// The RGB bytes of the network's input for this image.
pub fn letterbox_image(image: &RgbImage, letterbox: &Letterbox) -> Vec<u8> {
    Bitmap::from_rgb(image, letterbox.original).letterboxed(letterbox)
}

/// Resizes RGB bytes with half-pixel centres and no antialiasing.
pub fn resize_bilinear(rgb: &[u8], from: Size, to: Size) -> Vec<u8> {
    let mut resized = Bitmap::default();
    Resizer::default().resize(&Bitmap::from_rgb(rgb, from), to, Filter::Bilinear, &mut resized);
    resized.to_rgb()
}

#[cfg(test)]
mod tests;
