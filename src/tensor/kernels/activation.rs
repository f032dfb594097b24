//! Each activation on the CPU: in plain arithmetic with its slope, and its twin in Burn's operations.
//!
//! The standard `exp` is a call, which would keep loops from vectorising.

use burn::tensor::Tensor;
use burn::tensor::activation::{relu, silu};

use super::vectorised;
use crate::net::activation::Activation;

/// Evaluates `$body` with the function and its slope as closures, so that each activation gets loops of its own.
macro_rules! with_activation {
    ($activation:expr, |$value:pat_param, $slope:pat_param| $body:expr) => {
        match $activation {
            Activation::Identity => with_activation!(@ $value, $slope, $body, |x| x, 1.0 + 0.0 * x),
            Activation::Silu => with_activation!(@ $value, $slope, $body, |x| x * sigmoid(x), {
                let gate = sigmoid(x);
                gate * (1.0 + x * (1.0 - gate))
            }),
            Activation::Relu => {
                with_activation!(@ $value, $slope, $body, |x| if x < 0.0 { 0.0 } else { x }, f32::from(x > 0.0))
            }
            Activation::Leaky(bits) => {
                let leak = f32::from_bits(bits);
                with_activation!(@ $value, $slope, $body,
                    |x| if x > 0.0 { x } else { leak * x }, if x > 0.0 { 1.0 } else { leak })
            }
            Activation::Hardswish => with_activation!(@ $value, $slope, $body,
                |x| x * (x + 3.0).clamp(0.0, 6.0) / 6.0, if x.abs() < 3.0 { x / 3.0 + 0.5 } else { f32::from(x > 0.0) }),
        }
    };
    (@ $value:pat_param, $slope:pat_param, $body:expr, |$x:ident| $function:expr, $derivative:expr) => {{
        let ($value, $slope) = $crate::tensor::kernels::activation::pair(
            #[inline(always)] move |$x| $function,
            #[inline(always)] move |$x| $derivative,
        );
        $body
    }};
}
pub(super) use with_activation;

/// Gives the closures their types.
#[inline(always)]
pub(super) fn pair<F: Fn(f32) -> f32 + Sync, G: Fn(f32) -> f32 + Sync>(value: F, slope: G) -> (F, G) {
    (value, slope)
}

/// The same in Burn's operations, on any device.
pub fn twin(activation: Activation, x: Tensor<4>) -> Tensor<4> {
    match activation {
        Activation::Identity => x,
        Activation::Silu => silu(x),
        Activation::Relu => relu(x),
        Activation::Leaky(bits) => relu(x.clone()) * (1.0 - f32::from_bits(bits)) + x * f32::from_bits(bits),
        Activation::Hardswish => x.clone() * (relu(x.clone() + 3.0) - relu(x - 3.0)) / 6.0,
    }
}

/// Within three units in the last place.
#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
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

/// Adds `bias`, which covers a whole number of pixels, and applies the activation.
pub fn add_bias(values: &mut [f32], bias: &[f32], activation: Activation) {
    with_activation!(activation, |activate, _| vectorised!({
        for run in values.chunks_mut(bias.len()) {
            run.iter_mut().zip(bias).for_each(|(value, bias)| *value = activate(*value + *bias));
        }
    }))
}
