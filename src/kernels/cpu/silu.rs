//! SiLU and its slope in plain arithmetic. The standard `exp` is a call, which would keep loops from vectorising.

use super::vectorised;

/// Within three units in the last place.
#[inline(always)]
fn sigmoid(x: f32) -> f32 {
    // Adding this rounds to a whole number, and leaves that number plus the exponent's bias in the low bits.
    const ROUND: f32 = 12_582_912.0 + 127.0;
    // ln 2 in two parts. The first is short, so its multiples are exact.
    const LN_2: (f32, f32) = (355.0 / 512.0, -2.121_944_4e-4);
    let x = if x < -80.0 { -80.0 } else { x };
    let x = if x > 80.0 { 80.0 } else { x };
    // exp(-x) = 2^n exp(r), with |r| <= ln(2) / 2.
    let rounded = ROUND - x * std::f32::consts::LOG2_E;
    let n = rounded - ROUND;
    let r = -x - n * LN_2.0 - n * LN_2.1;
    let series =
        1.0 + r * (1.0 + r * (0.5 + r * (1.0 / 6.0 + r * (1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0))))));
    1.0 / (1.0 + series * f32::from_bits(rounded.to_bits() << 23))
}

#[inline(always)]
pub fn silu(x: f32) -> f32 {
    x * sigmoid(x)
}

#[inline(always)]
pub fn silu_slope(x: f32) -> f32 {
    let gate = sigmoid(x);
    gate * (1.0 + x * (1.0 - gate))
}

/// Adds `bias`, which covers a whole number of pixels, and applies SiLU if asked.
pub fn add_bias(values: &mut [f32], bias: &[f32], activate: bool) {
    vectorised!({
        for run in values.chunks_mut(bias.len()) {
            for (value, bias) in run.iter_mut().zip(bias) {
                *value = if activate { silu(*value + *bias) } else { *value + *bias };
            }
        }
    })
}
