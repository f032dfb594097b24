//! The one rule that takes samples of any depth to 8 bits.
//!
//! Cameras store 10, 12 or 14 bits in 16-bit files and seldom say so. White is therefore the top of the fewest bits
//! (8, 10, 12, ...) that hold the image's brightest sample. For floats it is 1, or the brightest sample if that is more.
//! Negative samples are black.

use image::RgbImage;

use super::Fault;
use crate::geometry::Size;

pub trait Sample: Copy {
    fn level(self) -> f64;

    fn white(brightest: f64) -> f64 {
        let mut tops = (8..=64).step_by(2).map(|bits| 2f64.powi(bits) - 1.0);
        tops.find(|top| *top >= brightest).unwrap_or(brightest)
    }
}

macro_rules! samples {
    ($($type:ty),* => $white:tt) => { $(samples!(@one $type, $white);)* };
    (@one $type:ty, { $($white:item)? }) => {
        impl Sample for $type {
            fn level(self) -> f64 {
                self as f64
            }

            $($white)?
        }
    };
}

samples!(u8, u16, u32, u64, i8, i16, i32, i64 => {});
samples!(f32, f64 => {
    fn white(brightest: f64) -> f64 {
        brightest.max(1.0)
    }
});

/// `samples` has `channels` for each pixel. The first is its grey or, if `coloured`, the first three are its RGB.
pub fn to_rgb<T: Sample>(samples: &[T], size: Size, channels: usize, coloured: bool) -> Result<RgbImage, Fault> {
    let used = if coloured { [0, 1, 2] } else { [0; 3] };
    if channels <= used[2] {
        return Err("it has too few channels for its colours".into());
    }
    let levels = || samples.chunks_exact(channels).map(|pixel| used.map(|channel| pixel[channel].level()));
    let brightest = levels().flatten().filter(|level| level.is_finite()).fold(0.0, f64::max);
    let gain = 255.0 / T::white(brightest);
    let rgb: Vec<[u8; 3]> = levels().map(|pixel| pixel.map(|level| (level * gain + 0.5) as u8)).collect();
    from_rgb(rgb.into_flattened(), size)
}

pub fn from_rgb(rgb: Vec<u8>, size: Size) -> Result<RgbImage, Fault> {
    RgbImage::from_raw(size.width as u32, size.height as u32, rgb).ok_or_else(|| "it has too few pixels".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn greys<T: Sample>(samples: &[T]) -> Vec<u8> {
        to_rgb(samples, Size::new(samples.len(), 1), 1, false).unwrap().pixels().map(|pixel| pixel[0]).collect()
    }

    #[test]
    fn white_is_the_top_of_the_bits_in_use() {
        assert_eq!(greys::<u16>(&[0, 7, 200]), [0, 7, 200]);
        assert_eq!(greys::<u16>(&[0, 512, 1023]), [0, 128, 255]);
        assert_eq!(greys::<u16>(&[0, 2048, 3000]), [0, 128, 187]);
        assert_eq!(greys::<i16>(&[-1000, 2048, 4095]), [0, 128, 255]);
        assert_eq!(greys::<f32>(&[-1.0, 0.25, 0.5, f32::NAN]), [0, 64, 128, 0]);
        assert_eq!(greys::<f32>(&[0.0, 100.0, 400.0]), [0, 64, 255]);
    }

    #[test]
    fn a_picture_that_uses_all_16_bits_is_rounded_to_the_nearest_level() {
        let all: Vec<u16> = (0..=u16::MAX).collect();
        let usual = image::ImageBuffer::<image::Luma<u16>, _>::from_raw(1 << 16, 1, all.clone()).unwrap();
        assert!(greys(&all) == image::DynamicImage::from(usual).into_luma8().into_raw());
    }

    #[test]
    fn transparency_does_not_count_as_brightness() {
        let image = to_rgb::<u16>(&[4095, 0, 2048, 65535], Size::square(1), 4, true).unwrap();
        assert_eq!(image.into_raw(), [255, 0, 128]);
    }
}
