//! The arithmetic of bilinear sampling. Weights are 256ths, and each blend is rounded to bytes.
//!
//! Blending neighbours needs shuffles that the compiler does not find, so it has an AVX2 twin with equal results.

use crate::data::pixels::Pixel;

/// Two neighbouring RGB colours, and two bytes of no meaning.
pub type Pair = [u8; 8];

/// Pixels are made this many at a time.
pub const GROUP: usize = 8;

pub type Group<T> = [T; GROUP];

/// Moves `row` towards `other` by `weight`.
#[inline(always)]
pub fn blend(row: &mut [u8], other: &[u8], weight: u16) {
    for (byte, other) in row.iter_mut().zip(other) {
        *byte = blend_bytes(*byte, *other, weight);
    }
}

#[inline(always)]
pub fn blend_bytes(a: u8, b: u8, weight: u16) -> u8 {
    ((u16::from(a) * (256 - weight) + u16::from(b) * weight + 128) >> 8) as u8
}

/// `weight` of `b`, and the rest of `a`. Red and blue share one multiplication.
#[inline(always)]
fn mix(a: u32, b: u32, weight: u32) -> u32 {
    let red_blue = (a & 0xff00ff) * (256 - weight) + (b & 0xff00ff) * weight + 0x800080;
    let green = (a & 0xff00) * (256 - weight) + (b & 0xff00) * weight + 0x8000;
    ((red_blue & 0xff00ff00) | (green & 0xff0000)) >> 8
}

#[inline(always)]
fn halves(pair: Pair) -> [u32; 2] {
    let bits = u64::from_le_bytes(pair);
    [bits as u32, (bits >> 24) as u32]
}

/// Blends with what this CPU has. Call it within `with_simd`.
#[derive(Clone, Copy, Default)]
pub struct Blender {
    #[cfg(target_arch = "x86_64")]
    avx2: Option<pulp::x86::V3>,
}

impl Blender {
    pub fn fastest() -> Self {
        Self {
            #[cfg(target_arch = "x86_64")]
            avx2: pulp::x86::V3::try_new(),
        }
    }

    /// The colour within each pair. The weights, all under 256, are those of its second colour.
    #[inline(always)]
    pub fn pairs(self, pairs: &Group<Pair>, across: &Group<u32>) -> Group<Pixel> {
        #[cfg(target_arch = "x86_64")]
        if let Some(simd) = self.avx2 {
            return avx2::pairs(simd, pairs, across);
        }
        std::array::from_fn(|index| {
            let [left, right] = halves(pairs[index]);
            mix(left, right, across[index]).to_le_bytes()
        })
    }

    /// The colour within each square of an upper and a lower pair. It is blended downwards first.
    #[inline(always)]
    pub fn squares(self, rows: [&Group<Pair>; 2], across: &Group<u32>, down: &Group<u32>) -> Group<Pixel> {
        #[cfg(target_arch = "x86_64")]
        if let Some(simd) = self.avx2 {
            return avx2::squares(simd, rows, across, down);
        }
        std::array::from_fn(|index| {
            let ([a, b], [c, d]) = (halves(rows[0][index]), halves(rows[1][index]));
            mix(mix(a, c, down[index]), mix(b, d, down[index]), across[index]).to_le_bytes()
        })
    }
}

/// A vector holds four pixels of four 16-bit channels. No closures here: they would be compiled without AVX2.
#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::{__m128i, __m256i};

    use pulp::cast;
    use pulp::x86::V3;

    use super::{Group, Pair, Pixel};

    /// Shuffles that widen the first and the second colour of each pair, and that copy a weight to every channel.
    const FIRST: [[i8; 16]; 2] = [[0, -1, 1, -1, 2, -1, -1, -1, 8, -1, 9, -1, 10, -1, -1, -1]; 2];
    const SECOND: [[i8; 16]; 2] = [[3, -1, 4, -1, 5, -1, -1, -1, 11, -1, 12, -1, 13, -1, -1, -1]; 2];
    const SPREAD: [[i8; 16]; 2] = [[0, 1, 0, 1, 0, 1, 0, 1, 8, 9, 8, 9, 8, 9, 8, 9]; 2];

    #[inline(always)]
    fn pick(simd: V3, bytes: __m256i, order: [[i8; 16]; 2]) -> __m256i {
        simd.avx2._mm256_shuffle_epi8(bytes, cast(order))
    }

    /// The multiplication gives `((b - a) * weight + 128) >> 8`.
    #[inline(always)]
    fn mix(simd: V3, a: __m256i, b: __m256i, weights: __m128i) -> __m256i {
        let weights = simd.avx2._mm256_slli_epi16::<7>(pick(simd, simd.avx2._mm256_cvtepu32_epi64(weights), SPREAD));
        simd.avx2._mm256_add_epi16(a, simd.avx2._mm256_mulhrs_epi16(simd.avx2._mm256_sub_epi16(b, a), weights))
    }

    #[inline(always)]
    fn narrow(simd: V3, low: __m256i, high: __m256i) -> Group<Pixel> {
        cast(simd.avx2._mm256_permute4x64_epi64::<0b11_01_10_00>(simd.avx2._mm256_packus_epi16(low, high)))
    }

    #[inline(always)]
    pub fn pairs(simd: V3, pairs: &Group<Pair>, across: &Group<u32>) -> Group<Pixel> {
        let (mut halves, across): ([__m256i; 2], [__m128i; 2]) = (cast(*pairs), cast(*across));
        for (half, across) in halves.iter_mut().zip(across) {
            *half = mix(simd, pick(simd, *half, FIRST), pick(simd, *half, SECOND), across);
        }
        narrow(simd, halves[0], halves[1])
    }

    #[inline(always)]
    pub fn squares(simd: V3, rows: [&Group<Pair>; 2], across: &Group<u32>, down: &Group<u32>) -> Group<Pixel> {
        let (mut halves, lower): ([__m256i; 2], [__m256i; 2]) = (cast(*rows[0]), cast(*rows[1]));
        let (across, down): ([__m128i; 2], [__m128i; 2]) = (cast(*across), cast(*down));
        for (index, half) in halves.iter_mut().enumerate() {
            let left = mix(simd, pick(simd, *half, FIRST), pick(simd, lower[index], FIRST), down[index]);
            let right = mix(simd, pick(simd, *half, SECOND), pick(simd, lower[index], SECOND), down[index]);
            *half = mix(simd, left, right, across[index]);
        }
        narrow(simd, halves[0], halves[1])
    }
}

#[cfg(test)]
mod tests {
    use rand::RngExt;

    use super::*;
    use crate::data::{Stream, random};

    #[test]
    fn every_blender_equals_blending_byte_by_byte() {
        let rng = &mut random(0, Stream::Sample, 0, 0);
        for weight in 0..256 {
            let mut byte = || [0, 255, rng.random(), rng.random()][rng.random_range(0..4)];
            let [upper, lower] = [[[(); 8]; GROUP]; 2].map(|row| row.map(|pair| pair.map(|()| byte())));
            let (across, down) = ([(); GROUP].map(|()| u32::from(byte())), [weight; GROUP]);
            let within = |pairs: Group<Pair>| -> Group<Pixel> {
                std::array::from_fn(|x| {
                    let channel = |at: usize| blend_bytes(pairs[x][at], pairs[x][at + 3], across[x] as u16);
                    [channel(0), channel(1), channel(2), 0]
                })
            };
            let mut between = upper;
            blend(between.as_flattened_mut(), lower.as_flattened(), weight as u16);
            for blender in [Blender::default(), Blender::fastest()] {
                assert_eq!(blender.pairs(&upper, &across), within(upper));
                assert_eq!(blender.squares([&upper, &lower], &across, &down), within(between));
            }
        }
    }
}
