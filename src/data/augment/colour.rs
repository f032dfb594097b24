//! Random hue, saturation and value, through 8-bit HSV with hues from 0 to 179.
//!
//! It is all arithmetic, without tables, branches or casts to integers, so that it vectorises.

use rand::RngExt;

use super::{Augment, spread};
use crate::data::pixels::{GREY, Pixel};

/// Grey is looked for in runs of this many pixels, from both ends of a row.
const RUN: usize = 16;
const CHUNK: usize = 128;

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

    /// The grey around a mosaic's images is recoloured only once.
    #[inline(always)]
    pub fn apply(self, pixels: &mut [Pixel]) {
        let grey = [[GREY[0], GREY[0], GREY[0], 0]; RUN];
        let is_grey = |run: &&[Pixel; RUN]| **run == grey;
        let before = pixels.as_chunks().0.iter().take_while(is_grey).count() * RUN;
        let after = pixels[before..].as_rchunks().1.iter().rev().take_while(is_grey).count() * RUN;
        let (end, grey) = (pixels.len() - after, to_rgb(self.change(to_hsv(GREY))));
        pixels[..before].fill(grey);
        pixels[end..].fill(grey);
        self.apply_to_each(&mut pixels[before..end]);
    }

    /// Three short loops are half again as fast as one long one, whose steps would wait for each other.
    #[inline(always)]
    fn apply_to_each(self, pixels: &mut [Pixel]) {
        let [mut hues, mut saturations, mut values] = [[0.0; CHUNK]; 3];
        for pixels in pixels.chunks_mut(CHUNK) {
            for x in 0..pixels.len() {
                [hues[x], saturations[x], values[x]] = to_hsv(pixels[x]);
            }
            for x in 0..pixels.len() {
                [hues[x], saturations[x], values[x]] = self.change([hues[x], saturations[x], values[x]]);
            }
            for x in 0..pixels.len() {
                pixels[x] = to_rgb([hues[x], saturations[x], values[x]]);
            }
        }
    }

    /// Gives whole numbers, and a hue from 0 to 179.
    #[inline(always)]
    fn change(self, [hue, saturation, value]: [f32; 3]) -> [f32; 3] {
        let hue = round(hue);
        let hue = truncate((hue + if hue < 0.0 { 180.0 } else { 0.0 }) * self.gains[0]) + self.shift;
        [
            hue - if hue >= 180.0 { 180.0 } else { 0.0 },
            truncate(min(round(saturation) * self.gains[1], 255.0)),
            truncate(min(value * self.gains[2], 255.0)),
        ]
    }
}

/// Not yet rounded, and with a hue from -30 to 150.
#[inline(always)]
fn to_hsv(pixel: Pixel) -> [f32; 3] {
    let bits = i32::from_le_bytes(pixel);
    let (red, green, blue) = (bits & 255, bits >> 8 & 255, bits >> 16 & 255);
    let value = red.max(green).max(blue);
    let range = value - red.min(green).min(blue);
    let sixths = 2 * range + if value == green { blue - red } else { red - green + 2 * range };
    let sixths = if value == red { green - blue } else { sixths };
    let (value, range) = (value as f32, range as f32);
    [sixths as f32 * 30.0 / max(range, 1.0), range * 255.0 / max(value, 1.0), value]
}

#[inline(always)]
fn to_rgb([hue, saturation, value]: [f32; 3]) -> Pixel {
    let range = value * saturation * (1.0 / 255.0);
    // A channel is full within 30 of its own hue, and has fallen by the whole range at 60.
    let channel = |distance: f32| {
        let fall = min(max(distance * (1.0 / 30.0) - 1.0, 0.0), 1.0);
        (value - range * fall + ROUNDER).to_bits()
    };
    let (red, green, blue) =
        (channel(min(hue, 180.0 - hue)), channel((hue - 60.0).abs()), channel((hue - 120.0).abs()));
    // Above its byte, each has only bits of `ROUNDER`.
    ((red & 255 | green << 8 | blue << 16) & 0xff_ffff).to_le_bytes()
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

    #[test]
    fn a_shift_turns_every_hue_by_the_same_angle() {
        let mut pixels = [[200, 0, 0, 0], [0, 200, 0, 0], [0, 0, 200, 0], [200, 0, 200, 0]];
        Recolouring { gains: [1.0; 3], shift: 60.0 }.apply(&mut pixels);
        assert_eq!(pixels, [[0, 200, 0, 0], [0, 0, 200, 0], [200, 0, 0, 0], [200, 200, 0, 0]]);
    }

    #[test]
    fn grey_ends_change_as_they_would_one_by_one() {
        let recolouring = Recolouring { gains: [1.01, 1.5, 0.7], shift: 0.0 };
        for coloured in [None, Some(0), Some(40), Some(299)] {
            let mut row = [[114, 114, 114, 0]; 300];
            coloured.inspect(|&x| row[x] = [114, 114, 20, 0]);
            let expected = row.map(|pixel| to_rgb(recolouring.change(to_hsv(pixel))));
            recolouring.apply(&mut row);
            assert_eq!(row, expected);
        }
    }
}
