//! Random hue, saturation and value, through 8-bit HSV with hues from 0 to 179.
//!
//! It is all arithmetic on floats, without tables, branches or casts to integers, so that it vectorises.

use rand::RngExt;

use super::{Augment, spread};
use crate::data::pixels::Pixel;

/// Adding this leaves a small number rounded, in the low bits of the sum.
const ROUNDER: f32 = 12_582_912.0;

#[inline(always)]
fn round(value: f32) -> f32 {
    value + ROUNDER - ROUNDER
}

#[inline(always)]
fn truncate(value: f32) -> f32 {
    round(value - 0.4999)
}

// Unlike `f32::min` and `f32::max`, these ignore NaN and are one instruction each.
#[inline(always)]
fn min(a: f32, b: f32) -> f32 {
    if a < b { a } else { b }
}

#[inline(always)]
fn max(a: f32, b: f32) -> f32 {
    if a > b { a } else { b }
}

#[derive(Clone, Copy)]
pub struct Recolouring {
    /// The factors of hue, saturation and value.
    gains: [f32; 3],
    /// Added to the hue: a whole number under 180.
    shift: f32,
}

impl Recolouring {
    /// `None` if colours are to stay: even gains of 1 would round them.
    pub fn draw(augment: &Augment, rng: &mut impl RngExt) -> Option<Self> {
        let reaches = [augment.hsv_h, augment.hsv_s, augment.hsv_v];
        let changes = reaches.map(|reach| spread(rng, reach));
        let gains = changes.map(|change| (1.0 + change) as f32);
        (reaches != [0.0; 3]).then_some(match augment.pipeline.rules().shifts_hue {
            true => {
                Self { gains: [1.0, gains[1], gains[2]], shift: (changes[0] * 180.0).floor().rem_euclid(180.0) as f32 }
            }
            false => Self { gains, shift: 0.0 },
        })
    }

    #[inline(always)]
    pub fn apply(self, pixels: &mut [Pixel]) {
        for pixel in pixels {
            let bits = i32::from_le_bytes(*pixel);
            let (red, green, blue) = ((bits & 255) as f32, (bits >> 8 & 255) as f32, (bits >> 16 & 255) as f32);
            let value = max(max(red, green), blue);
            let range = value - min(min(red, green), blue);
            let sixths = if value == green { blue - red + 2.0 * range } else { red - green + 4.0 * range };
            let sixths = if value == red { green - blue } else { sixths };
            let hue = round(sixths * 30.0 / max(range, 1.0));
            let saturation = round(range * 255.0 / max(value, 1.0));

            let hue = truncate((hue + if hue < 0.0 { 180.0 } else { 0.0 }) * self.gains[0] + self.shift);
            let hue = hue - if hue >= 180.0 { 180.0 } else { 0.0 };
            let value = truncate(min(value * self.gains[2], 255.0));
            let range = value * truncate(min(saturation * self.gains[1], 255.0)) * (1.0 / 255.0);

            // A channel is full within 30 of its own hue, and has fallen by the whole range at 60.
            let channel = |distance: f32| {
                let fall = min(max(distance * (1.0 / 30.0) - 1.0, 0.0), 1.0);
                (value - range * fall + ROUNDER).to_bits() & 255
            };
            let (red, green, blue) =
                (channel(min(hue, 180.0 - hue)), channel((hue - 60.0).abs()), channel((hue - 120.0).abs()));
            *pixel = (red | green << 8 | blue << 16).to_le_bytes();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The expected colours are OpenCV 5.1's: `cvtColor` to HSV, a table for each channel, and back.
    #[test]
    #[rustfmt::skip]
    fn colours_change_as_in_opencv() {
        let colours = [[200, 50, 50], [50, 190, 60], [60, 90, 210], [114, 114, 114], [255, 0, 3], [0, 0, 0], [250, 240, 10], [17, 3, 29]];
        let darker = [[140, 0, 0], [0, 133, 9], [0, 24, 147], [79, 79, 79], [178, 0, 0], [0, 0, 0], [175, 169, 0], [12, 0, 20]];
        let paler = [[255, 179, 179], [192, 255, 180], [183, 226, 255], [153, 153, 153], [255, 153, 153], [0, 0, 0], [255, 242, 157], [26, 25, 39]];
        for (gains, expected) in [([1.015, 1.6, 0.7], darker), ([0.9, 0.4, 1.35], paler)] {
            let mut pixels = colours.map(|[red, green, blue]| [red, green, blue, 0]);
            Recolouring { gains, shift: 0.0 }.apply(&mut pixels);
            assert_eq!(pixels.map(|[red, green, blue, _]| [red, green, blue]), expected);
        }
    }
}
