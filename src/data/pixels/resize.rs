//! The two ways to resize that YOLOv5 takes from OpenCV.

use fast_image_resize::images::{Image, ImageRef};
use fast_image_resize::{FilterType, PixelType, ResizeAlg, ResizeOptions};

use super::{Bitmap, with_simd};
use crate::geometry::Size;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Filter {
    /// Half-pixel centres, no antialiasing.
    Bilinear,
    /// The mean of the area that a pixel covers. Enlarging is bilinear.
    Area,
}

/// Keeps its buffers from one image to the next.
#[derive(Default)]
pub struct Resizer(fast_image_resize::Resizer);

impl Resizer {
    pub fn resize(&mut self, image: &Bitmap, size: Size, filter: Filter, out: &mut Bitmap) {
        if filter == Filter::Area && size.width <= image.size.width && size.height <= image.size.height {
            return shrink_by_area(image, size, out);
        }
        let (from, kind) = (image.size, PixelType::U8x4);
        let source = ImageRef::new(from.width as u32, from.height as u32, image.pixels().as_flattened(), kind);
        let target = Image::from_slice_u8(size.width as u32, size.height as u32, out.reshape(size), kind);
        let (source, mut target) = source.ok().zip(target.ok()).expect("a bitmap's buffer fits its size");
        let options = ResizeOptions::new().resize_alg(ResizeAlg::Interpolation(FilterType::Bilinear)).use_alpha(false);
        self.0.resize(&source, &mut target, &options).expect("both have the same kind of pixel");
    }
}

/// For each of `to` pixels, the first of the `from` pixels that it covers, and the share of each.
fn coverage(from: usize, to: usize) -> Vec<(usize, Vec<f32>)> {
    // In units of 1/to of a source pixel, all edges are whole numbers.
    let cover = |index: usize| {
        let (start, end) = (index * from, (index + 1) * from);
        let share = |source: usize| (end.min((source + 1) * to) - start.max(source * to)) as f32 / from as f32;
        (start / to, (start / to..end.div_ceil(to)).map(share).collect())
    };
    (0..to).map(cover).collect()
}

fn shrink_by_area(image: &Bitmap, size: Size, out: &mut Bitmap) {
    let (columns, rows) = (coverage(image.size.width, size.width), coverage(image.size.height, size.height));
    let mut sums = vec![[0.0f32; 4]; image.size.width];
    let pixels = out.reshape(size).as_chunks_mut::<4>().0;
    with_simd(
        #[inline(always)]
        || {
            for (row, (top, shares)) in pixels.chunks_exact_mut(size.width).zip(&rows) {
                sums.fill([0.0; 4]);
                for (y, share) in (*top..).zip(shares) {
                    for (sum, &value) in sums.as_flattened_mut().iter_mut().zip(image.row(y).as_flattened()) {
                        *sum += f32::from(value) * share;
                    }
                }
                for (pixel, (left, shares)) in row.iter_mut().zip(&columns) {
                    let mut mean = [0.5f32; 4];
                    for (sum, share) in sums[*left..].iter().zip(shares) {
                        mean = std::array::from_fn(|channel| mean[channel] + sum[channel] * share);
                    }
                    *pixel = mean.map(|value| value as u8);
                }
            }
        },
    );
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resized(greys: &[u8], width: usize, filter: Filter) -> Vec<u8> {
        let rgb: Vec<u8> = greys.iter().flat_map(|&grey| [grey; 3]).collect();
        let mut out = Bitmap::default();
        Resizer::default().resize(
            &Bitmap::from_rgb(&rgb, Size::new(greys.len(), 1)),
            Size::new(width, 1),
            filter,
            &mut out,
        );
        out.pixels().iter().map(|pixel| pixel[1]).collect()
    }

    #[test]
    fn bilinear_has_half_pixel_centres_and_no_antialiasing() {
        assert_eq!(resized(&[0, 100], 4, Filter::Bilinear), [0, 25, 75, 100]);
        assert_eq!(resized(&[255, 10, 20, 255], 1, Filter::Bilinear), [15]);
    }

    #[test]
    fn area_weighs_pixels_by_how_much_of_them_is_covered() {
        assert_eq!(resized(&[0, 90, 240], 2, Filter::Area), [30, 190]);
        assert_eq!(resized(&[0, 100], 4, Filter::Area), [0, 25, 75, 100]);
    }
}
