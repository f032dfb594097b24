//! Each activation and its slope, for kernels.

use cubecl::prelude::*;

use crate::gpu::kernel::view::{Quad, splat};
use crate::net::activation::Activation;

#[cube]
fn sigmoid(value: Quad) -> Quad {
    splat(1.0) / (splat(1.0) + min(-value, splat(80.0)).exp())
}

/// 1 above zero, and `below` elsewhere.
#[cube]
fn step(value: Quad, below: f32) -> Quad {
    select_many(value.greater_than(&splat(0.0)), splat(1.0), splat(below))
}

/// Each is the value times a gate, which keeps a NaN.
#[cube]
pub fn activated(value: Quad, #[comptime] activation: Activation) -> Quad {
    let gate = match activation {
        Activation::Identity => splat(1.0),
        Activation::Silu => sigmoid(value),
        Activation::Relu => step(value, 0.0),
        Activation::Leaky(bits) => step(value, comptime!(f32::from_bits(bits))),
        Activation::Hardswish => min(max(value + splat(3.0), splat(0.0)), splat(6.0)) / splat(6.0),
    };
    value * gate
}

#[cube]
pub fn slope(value: Quad, #[comptime] activation: Activation) -> Quad {
    match activation {
        Activation::Identity => splat(1.0),
        Activation::Silu => {
            let gate = sigmoid(value);
            gate * fma(value, splat(1.0) - gate, splat(1.0))
        }
        Activation::Relu => step(value, 0.0),
        Activation::Leaky(bits) => step(value, comptime!(f32::from_bits(bits))),
        Activation::Hardswish => {
            select_many(value.abs().less_than(&splat(3.0)), value / splat(3.0) + splat(0.5), step(value, 0.0))
        }
    }
}
