//! One thread's share of the two sums that BatchNorm's backward pass needs, for four channels.

use cubecl::prelude::*;

use super::activation::slope;
use crate::gpu::kernel::view::{Overflow, Quad, splat};
use crate::net::activation::Activation;

#[derive(CubeType)]
pub struct GradientSums {
    scale: Quad,
    shift: Quad,
    /// Of the gradient before the activation, and of its product with `z`.
    total: Quad,
    products: Quad,
    largest: Quad,
}

#[cube]
impl GradientSums {
    /// The channels' coefficients start at `own`. Unless `normalised`, there are none.
    pub fn new(coefficients: &[Quad], own: usize, #[comptime] normalised: bool) -> GradientSums {
        let scale = if comptime!(normalised) { coefficients[own] } else { splat(1.0) };
        let shift = if comptime!(normalised) { coefficients[own + 1] } else { splat(0.0) };
        GradientSums { scale, shift, total: splat(0.0), products: splat(0.0), largest: splat(0.0) }
    }

    /// `gradient` is that of the activation's output.
    pub fn add(&mut self, gradient: Quad, z: Quad, #[comptime] activation: Activation) {
        let inner = gradient * slope(fma(z, self.scale, self.shift), activation);
        self.largest = max(self.largest, gradient.abs());
        self.total += inner;
        self.products = fma(inner, z, self.products);
    }

    /// Infinite if a gradient was saturated.
    pub fn sum(&self, overflow: &Overflow) -> Quad {
        overflow.mark(self.total, self.largest)
    }

    /// The sum of the products with the normalised value.
    pub fn moment(&self, coefficients: &[Quad], own: usize, #[comptime] normalised: bool) -> Quad {
        let mut moment = self.products;
        if comptime!(normalised) {
            moment = (moment - coefficients[own + 2] * self.total) * coefficients[own + 3];
        }
        moment
    }
}
