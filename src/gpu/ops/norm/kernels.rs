//! The kernels of a chain's second half: a scale and shift for each channel, then the activation, with f32 statistics.
//!
//! Forward, [`statistics`] turns the sums of the convolution's output `z` into coefficients, and [`activate`] applies
//! them. Backward recomputes the activation from `z`: [`gradient_sums`], [`gradient_means`], and [`input_gradient`],
//! which overwrites `z`.

use cubecl::prelude::*;

use super::sums::GradientSums;
use super::terms::{GradientTerms, Terms};
use crate::gpu::compile::layout::{COEFFICIENTS, Vectors};
use crate::gpu::kernel::reduce::{fold_rows, strided_sum, workgroup_sum};
use crate::gpu::kernel::sweep::{
    STREAMING_WORKGROUPS, SUMMING_WORKGROUPS, Sweep, has_rows, load_rows, rows_at_once, share, share_from_the_end,
    sweep,
};
use crate::gpu::kernel::view::{At, Four, Overflow, Quad, Rows, Runs, THREADS, View, item, load_if, splat, workgroups};
use crate::gpu::runtime::launch::{Stored, launch};
use crate::gpu::runtime::{Buffer, Launcher};
use crate::net::activation::Activation;
use crate::net::graph::{BN_EPSILON, BN_MOMENTUM};

/// Partial sums `[row][channel / 4][2][4]`.
#[derive(Clone, Copy)]
pub struct Totals<'a> {
    pub buffer: &'a Buffer,
    pub rows: usize,
    /// The channels in a row, and those of them that count.
    pub width: usize,
    pub first: usize,
    pub channels: usize,
    /// Pixels that they cover.
    pub pixels: usize,
}

impl Totals<'_> {
    fn layout(self) -> Rows {
        Rows { offset: self.first / 2, pitch: self.width / 2 }
    }
}

/// Sets the coefficients from a batch's totals and moves the running statistics. With no rows of totals, as in
/// inference, sets them from the running statistics.
pub fn statistics(gpu: &Launcher, totals: Totals, parameters: &Buffer, affine: Vectors, coefficients: At) {
    let own = Runs::new(parameters, [affine.gamma, affine.beta, affine.mean, affine.variance], totals.channels);
    // SAFETY: one workgroup per four channels, each within the layer's parameters and coefficients.
    unsafe {
        launch!(gpu, [totals.channels / 4, 1, 1], THREADS, statistics_kernel(
            [totals.buffer], mut [own], mut [coefficients.run(COEFFICIENTS * totals.channels)],
            &totals.layout(),
            coefficients.offset / 4, affine.gamma / 4, affine.beta / 4, affine.mean / 4, affine.variance / 4,
            totals.rows, totals.pixels as f32,
        ));
    }
}

/// Gives thread 0 both totals of this workgroup's four channels.
#[cube]
fn both_totals(totals: &[Quad], layout: &Rows, rows: usize) -> (Quad, Quad) {
    let thread = UNIT_POS as usize;
    let start = layout.offset + 2 * CUBE_POS_X as usize + thread % 2;
    let total = workgroup_sum(strided_sum(totals, start, layout.pitch, thread / 2, THREADS / 2, rows), 2);
    let mut second = Shared::<[Quad]>::new_slice(1usize);
    if thread == 1 {
        second[0] = total;
    }
    sync_cube();
    (total, second[0])
}

#[cube]
#[allow(clippy::too_many_arguments)]
fn statistics_kernel(
    totals: &[Quad],
    parameters: &mut [Quad],
    coefficients: &mut [Quad],
    layout: &Rows,
    offset: usize,
    gamma: usize,
    beta: usize,
    running_mean: usize,
    running_variance: usize,
    rows: usize,
    pixels: f32,
) {
    let column = CUBE_POS_X as usize;
    // Loaded first, so that they arrive while the totals do.
    let gain = parameters[gamma + column];
    let bias = parameters[beta + column];
    let old_mean = parameters[running_mean + column];
    let old_variance = parameters[running_variance + column];
    let (sum, squares) = both_totals(totals, layout, rows);
    if UNIT_POS == 0 {
        let mut mean = old_mean;
        let mut variance = old_variance;
        if rows > 0 {
            mean = sum / splat(pixels);
            variance = max(squares / splat(pixels) - mean * mean, splat(0.0));
            let unbiased = variance * splat(pixels / max(pixels - 1.0, 1.0));
            parameters[running_mean + column] = old_mean + splat(BN_MOMENTUM) * (mean - old_mean);
            parameters[running_variance + column] = old_variance + splat(BN_MOMENTUM) * (unbiased - old_variance);
        }
        let reciprocal = splat(1.0) / (variance + splat(BN_EPSILON)).sqrt();
        let first = offset + column * COEFFICIENTS;
        coefficients[first] = gain * reciprocal;
        coefficients[first + 1] = bias - mean * gain * reciprocal;
        coefficients[first + 2] = mean;
        coefficients[first + 3] = reciprocal;
        coefficients[first + 4] = splat(0.0);
        coefficients[first + 5] = splat(0.0);
    }
}

/// Sets the coefficients of channels that are only scaled and shifted, by the parameters at these offsets.
pub fn plain_coefficients(gpu: &Launcher, channels: usize, parameters: &Buffer, from: [Option<usize>; 2], to: At) {
    let [scale, shift] = from.map(|offset| offset.map_or(NOWHERE, |offset| offset / 4));
    // SAFETY: one thread per four channels, each within the layer's parameters and coefficients.
    unsafe {
        launch!(gpu, workgroups((channels / 4).div_ceil(THREADS)), THREADS, plain_coefficients_kernel(
            [Runs::new(parameters, from.into_iter().flatten(), channels)], mut [to.run(COEFFICIENTS * channels)],
            to.offset / 4, channels / 4, scale, shift,
        ));
    }
}

#[cube]
fn plain_coefficients_kernel(
    parameters: &[Quad],
    coefficients: &mut [Quad],
    offset: usize,
    columns: usize,
    scale: usize,
    shift: usize,
) {
    let (column, first) = (item(), offset + item() * COEFFICIENTS);
    if column < columns {
        let given = load_if(scale != NOWHERE, parameters, scale + column);
        coefficients[first] = given + splat(f32::cast_from(scale == NOWHERE));
        coefficients[first + 1] = load_if(shift != NOWHERE, parameters, shift + column);
        coefficients[first + 2] = splat(0.0);
        coefficients[first + 3] = splat(1.0);
        coefficients[first + 4] = splat(0.0);
        coefficients[first + 5] = splat(0.0);
    }
}

/// What is applied to `z`.
#[derive(Clone, Copy)]
pub struct Applied<'a> {
    pub z: View<'a>,
    pub coefficients: At<'a>,
    pub activation: Activation,
}

/// Values as a kernel finds them.
#[derive(Clone, Copy)]
pub enum Value<'a> {
    Stored(View<'a>),
    /// Whoever reads them must apply this.
    Deferred(Applied<'a>),
}

impl<'a> Value<'a> {
    /// What is read.
    pub fn view(self) -> View<'a> {
        match self {
            Self::Stored(view) | Self::Deferred(Applied { z: view, .. }) => view,
        }
    }

    pub fn applied(self) -> Option<Applied<'a>> {
        if let Self::Deferred(applied) = self { Some(applied) } else { None }
    }
}

/// `y = activation(scale * z + shift) + residual`.
pub fn activate(
    gpu: &Launcher,
    pixels: usize,
    Applied { z, coefficients, activation }: Applied,
    residual: Option<Value>,
    y: View,
) {
    let (count, sweep) = sweep(pixels, z.columns, STREAMING_WORKGROUPS);
    let (added, deferred) = (residual.map_or(z, Value::view), residual.and_then(Value::applied));
    let offsets = [coefficients, deferred.map_or(coefficients, |it| it.coefficients)].map(|it| it.offset);
    // SAFETY: a sweep stays within the pixels and columns.
    unsafe {
        launch!(gpu, count, THREADS, activate_kernel<Stored>(
            [z], [added], mut [y], [Runs::new(coefficients.buffer, offsets, COEFFICIENTS * z.columns)],
            &z.rows(4), &added.rows(4), &y.rows(4), &sweep, &Overflow::of(gpu.format),
            offsets[0] / 4, offsets[1] / 4, u32::from(residual.is_some()),
            const activation, const deferred.map(|it| it.activation),
        ));
    }
}

#[cube]
#[allow(clippy::too_many_arguments)]
fn activate_kernel<F: Float>(
    z: &[Vector<F, Four>],
    residual: &[Vector<F, Four>],
    y: &mut [Vector<F, Four>],
    coefficients: &[Quad],
    z_rows: &Rows,
    residual_rows: &Rows,
    y_rows: &Rows,
    sweep: &Sweep,
    overflow: &Overflow,
    offset: usize,
    residual_offset: usize,
    has_residual: u32,
    #[comptime] activation: Activation,
    #[comptime] deferred: Option<Activation>,
) {
    let share = share_from_the_end(sweep);
    let terms = Terms::new(coefficients, offset + share.column * COEFFICIENTS);
    let residual_terms = Terms::new(coefficients, residual_offset + share.column * COEFFICIENTS);
    let mut first = share.first;
    #[unroll]
    for pass in 0..2usize {
        let count = comptime!(rows_at_once(pass));
        while has_rows(&share, first, count) {
            let values = load_rows(z, z_rows, &share, first, count);
            let mut added = Array::<Vector<F, Four>>::new(count);
            #[unroll]
            for i in 0..count {
                added[i] = load_if(has_residual != 0, residual, residual_rows.at(first + i * share.step, share.column));
            }
            #[unroll]
            for i in 0..count {
                let stored = Quad::cast_from(values[i]);
                let mut shortcut = Quad::cast_from(added[i]);
                let mut largest = stored.abs();
                if comptime!(deferred.is_some()) {
                    largest = max(largest, shortcut.abs());
                    shortcut = residual_terms.apply(shortcut, comptime!(deferred.unwrap_or(activation)));
                }
                let result = terms.apply(stored, activation) + shortcut;
                let result = overflow.mark(result, max(largest, result.abs()));
                y[y_rows.at(first + i * share.step, share.column)] = Vector::cast_from(result);
            }
            first += count * share.step;
        }
    }
}

/// Rows of totals that [`gradient_sums`] writes.
pub fn gradient_sum_rows(pixels: usize, channels: usize) -> usize {
    sweep(pixels, channels, SUMMING_WORKGROUPS).0[1]
}

/// Writes partial totals of the gradient before the activation, and of its product with the normalised value.
/// Every gradient that a kernel stores is read here next, so this is where a saturated one becomes infinite.
/// With nothing `applied`, the totals are those of the values themselves and of their squares.
pub fn gradient_sums(gpu: &Launcher, pixels: usize, gradient: View, applied: Option<Applied>, totals: &Buffer) {
    let (count, sweep) = sweep(pixels, gradient.columns, SUMMING_WORKGROUPS);
    let (unused, activation) = (At { buffer: totals, offset: 0 }, Activation::Identity);
    let Applied { z, coefficients, activation } =
        applied.unwrap_or(Applied { z: gradient, coefficients: unused, activation });
    // SAFETY: a sweep stays within the pixels and columns, and writes `gradient_sum_rows` rows.
    unsafe {
        launch!(gpu, count, THREADS, gradient_sums_kernel<Stored>(
            [gradient], [z], [coefficients.run(COEFFICIENTS * z.columns)], mut [totals],
            &gradient.rows(4), &z.rows(4), &sweep, &Overflow::of(gpu.format),
            coefficients.offset / 4,
            const applied.is_some(), const activation,
        ));
    }
}

#[cube]
#[allow(clippy::too_many_arguments)]
fn gradient_sums_kernel<F: Float>(
    gradient: &[Vector<F, Four>],
    z: &[Vector<F, Four>],
    coefficients: &[Quad],
    totals: &mut [Quad],
    gradient_rows: &Rows,
    z_rows: &Rows,
    sweep: &Sweep,
    overflow: &Overflow,
    offset: usize,
    #[comptime] normalised: bool,
    #[comptime] activation: Activation,
) {
    let share = share(sweep);
    let own = offset + share.column * COEFFICIENTS;
    let mut sums = GradientSums::new(coefficients, own, normalised);
    let mut first = share.first;
    #[unroll]
    for pass in 0..2usize {
        let count = comptime!(rows_at_once(pass));
        while has_rows(&share, first, count) {
            let gradients = load_rows(gradient, gradient_rows, &share, first, count);
            let values = load_rows(z, z_rows, &share, first, comptime!(if normalised { count } else { 1 }));
            #[unroll]
            for i in 0..count {
                let value = if comptime!(normalised) { values[i] } else { gradients[i] };
                sums.add(Quad::cast_from(gradients[i]), Quad::cast_from(value), activation);
            }
            first += count * share.step;
        }
    }

    // `[row of threads][column][2]`.
    let mut shared = Shared::<[Quad]>::new_slice(comptime!(2 * THREADS));
    let thread = UNIT_POS as usize;
    let width = 2 * sweep.group_columns;
    shared[2 * thread] = sums.sum(overflow);
    shared[2 * thread + 1] = sums.moment(coefficients, own, normalised);
    fold_rows(&mut shared, share.step, width, 1usize);
    let column = CUBE_POS_X as usize * width + thread;
    if thread < width && column < 2 * sweep.columns {
        totals[CUBE_POS_Y as usize * 2 * sweep.columns + column] = shared[thread];
    }
}

/// Where [`gradient_means`] puts what it finds. Offsets are in the flat gradient.
#[derive(Clone, Copy)]
pub struct Destinations<'a> {
    pub gradients: &'a Buffer,
    pub beta: Option<usize>,
    pub gamma: Option<usize>,
    /// The part of the totals that goes to this process's gradients.
    pub share: f32,
    pub coefficients: Option<At<'a>>,
}

/// Finishes [`gradient_sums`]: adds to the parameters' gradients and completes the coefficients.
pub fn gradient_means(gpu: &Launcher, totals: Totals, to: Destinations) {
    let offset = |offset: Option<usize>| offset.map_or(NOWHERE, |offset| offset / 4);
    let gradients = Runs::new(to.gradients, to.beta.into_iter().chain(to.gamma), totals.channels);
    let coefficients =
        to.coefficients.map_or(Runs::new(to.gradients, [], 0), |at| at.run(COEFFICIENTS * totals.channels));
    // SAFETY: one workgroup per four channels, each within the layer's gradients and coefficients.
    unsafe {
        launch!(gpu, workgroups(totals.channels / 4), THREADS, gradient_means_kernel(
            [totals.buffer], mut [gradients], mut [coefficients],
            &totals.layout(),
            offset(to.coefficients.map(|at| at.offset)), offset(to.beta), offset(to.gamma), totals.rows,
            totals.pixels as f32, to.share,
        ));
    }
}

const NOWHERE: usize = u32::MAX as usize;

#[cube]
#[allow(clippy::too_many_arguments)]
fn gradient_means_kernel(
    totals: &[Quad],
    gradients: &mut [Quad],
    coefficients: &mut [Quad],
    layout: &Rows,
    offset: usize,
    beta: usize,
    gamma: usize,
    rows: usize,
    pixels: f32,
    share: f32,
) {
    let column = CUBE_POS_X as usize;
    let old_beta = load_if(beta != NOWHERE, &*gradients, beta + column);
    let old_gamma = load_if(gamma != NOWHERE, &*gradients, gamma + column);
    let (sum, moment) = both_totals(totals, layout, rows);
    if UNIT_POS == 0 {
        if beta != NOWHERE {
            gradients[beta + column] = fma(sum, splat(share), old_beta);
        }
        if gamma != NOWHERE {
            gradients[gamma + column] = fma(moment, splat(share), old_gamma);
        }
        if offset != NOWHERE {
            coefficients[offset + column * COEFFICIENTS + 4] = sum / splat(pixels);
            coefficients[offset + column * COEFFICIENTS + 5] = moment / splat(pixels);
        }
    }
}

/// Overwrites `z` with its gradient, given the activation's.
pub fn input_gradient(gpu: &Launcher, pixels: usize, gradient: View, Applied { z, coefficients, activation }: Applied) {
    let (count, sweep) = sweep(pixels, z.columns, STREAMING_WORKGROUPS);
    // SAFETY: a sweep stays within the pixels and columns.
    unsafe {
        launch!(gpu, count, THREADS, input_gradient_kernel<Stored>(
            [gradient], mut [z], [coefficients.run(COEFFICIENTS * z.columns)],
            &gradient.rows(4), &z.rows(4), &sweep, &Overflow::of(gpu.format),
            coefficients.offset / 4,
            const activation,
        ));
    }
}

#[cube]
#[allow(clippy::too_many_arguments)]
fn input_gradient_kernel<F: Float>(
    gradient: &[Vector<F, Four>],
    z: &mut [Vector<F, Four>],
    coefficients: &[Quad],
    gradient_rows: &Rows,
    z_rows: &Rows,
    sweep: &Sweep,
    overflow: &Overflow,
    offset: usize,
    #[comptime] activation: Activation,
) {
    let share = share_from_the_end(sweep);
    let terms = GradientTerms::new(coefficients, offset + share.column * COEFFICIENTS);
    let mut first = share.first;
    #[unroll]
    for pass in 0..2usize {
        let count = comptime!(rows_at_once(pass));
        while has_rows(&share, first, count) {
            let gradients = load_rows(gradient, gradient_rows, &share, first, count);
            let values = load_rows(&*z, z_rows, &share, first, count);
            #[unroll]
            for i in 0..count {
                let result = terms.gradient(Quad::cast_from(gradients[i]), Quad::cast_from(values[i]), activation);
                let result = overflow.mark(result, max(result.abs(), Quad::cast_from(gradients[i]).abs()));
                z[z_rows.at(first + i * share.step, share.column)] = Vector::cast_from(result);
            }
            first += count * share.step;
        }
    }
}
