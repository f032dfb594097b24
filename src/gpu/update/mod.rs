//! The optimiser step over the flat parameters.
#![warn(clippy::wildcard_enum_match_arm)]

mod muon;

use cubecl::prelude::*;
pub use muon::Muon;

use super::compile::layout::Sections;
use super::kernel::reduce::workgroup_sum;
use super::kernel::view::{Quad, THREADS, item, lane_sum, splat, workgroups};
use super::runtime::launch::{launch, numbers};
use super::runtime::{Buffer, Launcher};
use crate::net::engine::{self, Update};

/// An optimiser, with what it needs on the device.
#[derive(Clone, Copy)]
pub enum Rule<'a> {
    Sgd,
    Adam,
    AdamW,
    MuSgd(&'a Muon),
}

/// What the kernel is compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Variant {
    adam: bool,
    /// The decay bypasses the moments.
    decoupled: bool,
    muon: bool,
}

/// The step's state on the device, so that the host never waits to learn of an overflow.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
pub struct Control {
    pub loss_scale: f32,
    pub clean_steps: u32,
    pub steps: u32,
    /// What unscales and clips this step's gradients. 0 skips the step.
    pub factor: f32,
}

/// Clean steps after which the loss scale doubles.
const GROWTH_INTERVAL: u32 = 2000;
/// The loss scale's range. f16 has no use for more, and without limits a long run could take it to 0 or infinity.
pub const SMALLEST_SCALE: f32 = 1.0 / 65536.0;
pub const LARGEST_SCALE: f32 = 16_777_216.0;
/// A workgroup's sum of squares counts as an overflow from here on, so that the total of all cannot overflow.
const LARGEST_SQUARES: f32 = 1e35;
/// Workgroups that sum the squared gradients. One workgroup then adds their results.
const NORM_WORKGROUPS: usize = 4 * THREADS;
/// Floats of scratch space that [`step`] needs.
pub const SCRATCH_FLOATS: usize = NORM_WORKGROUPS;

pub struct Buffers<'a> {
    pub parameters: &'a Buffer,
    pub ema: &'a Buffer,
    pub gradients: &'a Buffer,
    pub first_moment: &'a Buffer,
    /// Unused by SGD.
    pub second_moment: &'a Buffer,
    pub control: &'a Buffer,
    pub scratch: &'a Buffer,
}

/// Unscales and clips the gradients, applies and clears them, and moves the EMA. With `dynamic_scale` it also
/// adapts the loss scale.
pub fn step(gpu: &Launcher, on: &Buffers, ends: Sections, rule: Rule, update: &Update, dynamic_scale: bool) {
    let [biases, weights, trained, all] = ends.map(|end| end / 4);
    // SAFETY: each kernel stays below the section ends, which the buffers cover.
    unsafe {
        let (gradients, control, scratch) = (on.gradients, on.control, on.scratch);
        launch!(gpu, workgroups(NORM_WORKGROUPS), THREADS, squares_kernel(
            [gradients], [control], mut [scratch],
            trained,
        ));
        launch!(gpu, workgroups(1), THREADS, control_kernel(
            [scratch], mut [control],
            update.clip_norm, u32::from(dynamic_scale),
        ));
        let plain = Variant { adam: false, decoupled: false, muon: false };
        let (variant, [directions, boosts]) = match rule {
            Rule::Sgd => (plain, [scratch; 2]),
            Rule::Adam => (Variant { adam: true, ..plain }, [scratch; 2]),
            Rule::AdamW => (Variant { adam: true, decoupled: true, ..plain }, [scratch; 2]),
            Rule::MuSgd(muon) => {
                let directions = muon.directions(gpu, gradients, on.second_moment, control, update.momentum);
                (Variant { muon: true, ..plain }, [directions, &muon.boosts])
            }
        };
        launch!(gpu, workgroups(all.div_ceil(THREADS)), THREADS, step_kernel(
            mut [on.parameters], mut [on.ema], mut [gradients], mut [on.first_moment], mut [on.second_moment],
            [control], [directions], [boosts],
            &Groups { biases_end: biases, weights_end: weights, trained_end: trained, end: all, bias_lr: update.lr[0], weight_lr: update.lr[1], gamma_lr: update.lr[2] },
            update.momentum, update.weight_decay, update.ema_decay,
            const variant,
        ));
    }
}

#[cube]
fn squares_kernel(gradients: &[Quad], control: &[f32], squares: &mut [f32], count: usize) {
    let unscale = splat(1.0 / control[0]);
    let mut sum = splat(0.0);
    for index in range_stepped(item(), count, comptime!(NORM_WORKGROUPS * THREADS)) {
        let gradient = gradients[index] * unscale;
        sum = fma(gradient, gradient, sum);
    }
    let total = workgroup_sum(sum, 1);
    if UNIT_POS == 0 {
        squares[CUBE_POS] = lane_sum(total);
    }
}

#[cube]
fn control_kernel(squares: &[u32], control: &mut [u32], clip_norm: f32, dynamic_scale: u32) {
    // Shader compilers may assume that floats are finite, and see through a test on a float's bits. These words come
    // from memory as integers, and an overflow is counted apart from the sum.
    let mut part = splat(0.0);
    #[unroll]
    for i in 0..4usize {
        let bits = squares[4 * UNIT_POS as usize + i] & 0x7fff_ffff;
        let overflowed = bits >= comptime!(LARGEST_SQUARES.to_bits());
        part.insert(0usize, part.extract(0usize) + f32::reinterpret(select(overflowed, 0u32, bits)));
        part.insert(1usize, part.extract(1usize) + f32::cast_from(overflowed));
    }
    let totals = workgroup_sum(part, 1);
    if UNIT_POS == 0 {
        let finite = totals.extract(1usize) == 0.0;
        let mut scale = f32::reinterpret(control[0]);
        let mut factor = 0.0f32;
        if finite {
            factor = min(clip_norm / (totals.extract(0usize).sqrt() + 1e-6), 1.0) / scale;
            control[2] += 1;
        }
        control[3] = u32::reinterpret(factor);
        if dynamic_scale != 0 {
            let mut clean = control[1] + 1;
            if !finite {
                scale = max(scale * 0.5, SMALLEST_SCALE);
                clean = 0;
            } else if clean >= GROWTH_INTERVAL {
                scale = min(scale * 2.0, LARGEST_SCALE);
                clean = 0;
            }
            control[0] = u32::reinterpret(scale);
            control[1] = clean;
        }
    }
}

numbers! {
    struct Groups {
        biases_end: usize,
        weights_end: usize,
        trained_end: usize,
        end: usize,
        bias_lr: f32,
        weight_lr: f32,
        gamma_lr: f32,
    }
}

/// `1 - beta^steps`, without the cancellation that spoils the first steps.
#[cube]
fn bias_correction(log_beta: f32, steps: f32) -> f32 {
    let x = log_beta * steps;
    let series = -x * (1.0f32 + x * (0.5f32 + x * (1.0f32 + x * 0.25f32) / 6.0f32));
    select(x > -0.03f32, series, 1.0f32 - x.exp())
}

#[cube]
#[allow(clippy::too_many_arguments)]
fn step_kernel(
    parameters: &mut [Quad],
    ema: &mut [Quad],
    gradients: &mut [Quad],
    first_moment: &mut [Quad],
    second_moment: &mut [Quad],
    control: &[u32],
    directions: &[Quad],
    boosts: &[f32],
    groups: &Groups,
    momentum: f32,
    weight_decay: f32,
    ema_decay: f32,
    #[comptime] variant: Variant,
) {
    let index = item();
    if index < groups.end {
        let mut value = parameters[index];
        let average = ema[index];
        let factor = f32::reinterpret(control[3]);
        if index < groups.trained_end {
            if factor > 0.0 {
                let is_bias = index < groups.biases_end;
                let is_gamma = index >= groups.weights_end;
                let mut lr = select(is_bias, groups.bias_lr, select(is_gamma, groups.gamma_lr, groups.weight_lr));
                let decay = select(is_bias || is_gamma, 0.0, weight_decay);
                let mut gradient = gradients[index] * splat(factor);
                if comptime!(variant.muon) {
                    lr += (boosts[index] - 1.0) * groups.weight_lr;
                    if !is_bias && !is_gamma {
                        value -= splat(lr * comptime!(engine::muon::RATE)) * directions[index - groups.biases_end];
                    }
                }
                if comptime!(variant.decoupled) {
                    value *= splat(1.0 - lr * decay);
                } else {
                    gradient = fma(value, splat(decay), gradient);
                }
                if comptime!(variant.adam) {
                    let steps = f32::cast_from(control[2]);
                    let first = first_moment[index] * splat(momentum) + gradient * splat(1.0 - momentum);
                    let second = second_moment[index] * splat(0.999) + gradient * gradient * splat(0.001);
                    first_moment[index] = first;
                    second_moment[index] = second;
                    let spread = (second / splat(bias_correction(comptime!(0.999f64.ln() as f32), steps))).sqrt();
                    let rate = lr / bias_correction(max(momentum, 1e-30).ln(), steps);
                    value -= splat(rate) * first / (spread + splat(1e-8));
                } else {
                    let velocity = fma(first_moment[index], splat(momentum), gradient);
                    first_moment[index] = velocity;
                    value -= splat(lr) * fma(velocity, splat(momentum), gradient);
                }
                parameters[index] = value;
            }
            gradients[index] = splat(0.0);
        }
        ema[index] = average * splat(ema_decay) + value * splat(1.0 - ema_decay);
    }
}
