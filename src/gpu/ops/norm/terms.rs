//! What a kernel needs of four channels' coefficients to apply BatchNorm and the activation, or to go back through them.

use cubecl::prelude::*;

use super::activation::{activated, slope};
use crate::gpu::kernel::view::Quad;
use crate::net::activation::Activation;

#[derive(CubeType)]
pub struct Terms {
    scale: Quad,
    shift: Quad,
}

#[cube]
impl Terms {
    /// The channels' coefficients start at `own`.
    pub fn new(coefficients: &[Quad], own: usize) -> Terms {
        Terms { scale: coefficients[own], shift: coefficients[own + 1] }
    }

    pub fn apply(&self, z: Quad, #[comptime] activation: Activation) -> Quad {
        activated(fma(z, self.scale, self.shift), activation)
    }
}

#[derive(CubeType)]
pub struct GradientTerms {
    scale: Quad,
    shift: Quad,
    /// What the batch's statistics take from the gradient is a line in `z`.
    tilt: Quad,
    level: Quad,
}

#[cube]
impl GradientTerms {
    pub fn new(coefficients: &[Quad], own: usize) -> GradientTerms {
        let tilt = coefficients[own + 3] * coefficients[own + 5];
        let level = coefficients[own + 4] - coefficients[own + 2] * tilt;
        GradientTerms { scale: coefficients[own], shift: coefficients[own + 1], tilt, level }
    }

    /// The gradient of `z`, from that of the activation's `output`.
    pub fn gradient(&self, output: Quad, z: Quad, #[comptime] activation: Activation) -> Quad {
        self.scale * (output * slope(fma(z, self.scale, self.shift), activation) - fma(z, self.tilt, self.level))
    }
}
