//! BatchNorm and SiLU as one operation, forward and backward, with f32 statistics.
//!
//! Forward, the convolution has already summed its output `z`: [`statistics`] turns the sums into coefficients, and
//! [`activate`] applies them. Backward recomputes the activation from `z`: [`gradient_sums`], [`gradient_means`], and
//! [`input_gradient`], which overwrites `z`.

use cubecl::prelude::*;
use cubecl::server::Handle;

use super::gemm::load_if;
use super::queue::Launcher;
use super::reduce::{cube_sum, strided_sum};
use super::view::{At, Four, Quad, Rows, UNITS, View, arg, cubes, serial, splat, units};
use crate::types::graph::{BN_EPSILON, BN_MOMENTUM};

/// Coefficients per channel. They lie as `[channel / 4][6][4]`: the scale and shift that give the activation's input,
/// the mean and reciprocal deviation, and the means of the gradient and of its product with the normalised value.
pub const COEFFICIENTS: usize = 6;

/// Rows that a unit has in flight.
const UNROLL: usize = 4;

/// One layer's parameters in the flat buffer, as offsets.
#[derive(Clone, Copy, Debug, Default)]
pub struct Affine {
    pub gamma: usize,
    pub beta: usize,
    pub mean: usize,
    pub variance: usize,
}

/// Partial sums `[row][channel / 4][2][4]`.
#[derive(Clone, Copy)]
pub struct Totals<'a> {
    pub buffer: &'a Handle,
    pub rows: usize,
    pub channels: usize,
    /// Pixels that they cover.
    pub pixels: usize,
}

/// Sets the coefficients from a batch's totals and moves the running statistics. With no rows of totals, as in
/// inference, sets them from the running statistics.
pub fn statistics(gpu: &Launcher, totals: Totals, parameters: &Handle, affine: Affine, coefficients: At) {
    // SAFETY: one cube per four channels, each within the layer's parameters and coefficients.
    unsafe {
        statistics_kernel::launch_unchecked(
            gpu.next(),
            CubeCount::Static(totals.channels as u32 / 4, 1, 1),
            units(UNITS),
            serial(),
            arg(totals.buffer),
            arg(parameters),
            arg(coefficients.buffer),
            coefficients.offset / 4,
            affine.gamma / 4,
            affine.beta / 4,
            affine.mean / 4,
            affine.variance / 4,
            totals.rows,
            totals.pixels as f32,
        );
    }
}

/// Gives unit 0 both totals of this cube's four channels.
#[cube]
fn both_totals(totals: &[Quad], rows: usize) -> (Quad, Quad) {
    let unit = UNIT_POS as usize;
    let start = 2 * CUBE_POS_X as usize + unit % 2;
    let total = cube_sum(strided_sum(totals, start, 2 * CUBE_COUNT_X as usize, unit / 2, UNITS / 2, rows), 2);
    let mut second = Shared::<[Quad]>::new_slice(1usize);
    if unit == 1 {
        second[0] = total;
    }
    sync_cube();
    (total, second[0])
}

#[cube(launch_unchecked)]
fn statistics_kernel(
    _serial: u32,
    totals: &[Quad],
    parameters: &mut [Quad],
    coefficients: &mut [Quad],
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
    let (sum, squares) = both_totals(totals, rows);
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
    }
}

/// How cubes cover a matrix so that each unit stays in one column and keeps its coefficients in registers.
#[derive(CubeLaunch, CubeType)]
struct Sweep {
    rows: usize,
    /// In vectors, like `cube_columns`.
    columns: usize,
    cube_columns: usize,
    cube_rows: usize,
}

/// A sweep with at most about `most` cubes, and the cubes down the rows.
fn sweep(rows: usize, channels: usize, most: usize) -> (CubeCount, SweepLaunch, usize) {
    let columns = channels / 4;
    let across = columns.div_ceil(32);
    let cube_columns = columns.div_ceil(across);
    let cube_rows = rows.div_ceil((most / across).max(1)).max(1).next_multiple_of(UNROLL * (UNITS / cube_columns));
    let down = rows.div_ceil(cube_rows);
    (CubeCount::Static(across as u32, down as u32, 1), SweepLaunch::new(rows, columns, cube_columns, cube_rows), down)
}

/// Cubes for a pass that only streams, and for one that leaves a row of totals per cube.
const STREAMING_CUBES: usize = 4096;
const SUMMING_CUBES: usize = 1024;

/// A unit's share of a [`Sweep`]: rows `first`, `first + step` and so on, before `end`.
#[derive(CubeType)]
struct Share {
    column: usize,
    first: usize,
    step: usize,
    end: usize,
}

#[cube]
fn share(sweep: &Sweep) -> Share {
    let step = UNITS / sweep.cube_columns;
    let row = UNIT_POS as usize / sweep.cube_columns;
    let column = CUBE_POS_X as usize * sweep.cube_columns + UNIT_POS as usize - row * sweep.cube_columns;
    let first = CUBE_POS_Y as usize * sweep.cube_rows;
    let working = row < step && column < sweep.columns;
    let end = select(working, min(first + sweep.cube_rows, sweep.rows), 0);
    Share { column: min(column, sweep.columns - 1), first: first + row, step, end }
}

/// Loads a unit's next rows.
#[cube]
fn load_rows<F: Float>(
    buffer: &[Vector<F, Four>],
    rows: &Rows,
    share: &Share,
    first: usize,
    end: usize,
) -> Array<Vector<F, Four>> {
    let mut values = Array::<Vector<F, Four>>::new(UNROLL);
    #[unroll]
    for i in 0..UNROLL {
        let row = first + i * share.step;
        values[i] = load_if(row < end, buffer, rows.at(row, share.column));
    }
    values
}

#[cube]
fn sigmoid(value: Quad) -> Quad {
    splat(1.0) / (splat(1.0) + min(-value, splat(80.0)).exp())
}

#[cube]
fn silu_slope(value: Quad) -> Quad {
    let gate = sigmoid(value);
    gate * fma(value, splat(1.0) - gate, splat(1.0))
}

/// `y = silu(normalised z) + residual`.
pub fn activate(gpu: &Launcher, pixels: usize, z: View, coefficients: At, residual: Option<View>, y: View) {
    let (count, sweep, _) = sweep(pixels, z.columns, STREAMING_CUBES);
    let added = residual.unwrap_or(z);
    // SAFETY: a sweep stays within the pixels and columns.
    unsafe {
        activate_kernel::launch_unchecked(
            gpu.next(),
            count,
            units(UNITS),
            serial(),
            arg(z.buffer),
            arg(added.buffer),
            arg(y.buffer),
            arg(coefficients.buffer),
            z.rows(4),
            added.rows(4),
            y.rows(4),
            sweep,
            coefficients.offset / 4,
            if residual.is_some() { pixels } else { 0 },
            gpu.format.float(),
        );
    }
}

#[cube(launch_unchecked)]
fn activate_kernel<F: Float>(
    _serial: u32,
    z: &[Vector<F, Four>],
    residual: &[Vector<F, Four>],
    y: &mut [Vector<F, Four>],
    coefficients: &[Quad],
    z_rows: &Rows,
    residual_rows: &Rows,
    y_rows: &Rows,
    sweep: &Sweep,
    offset: usize,
    residual_end: usize,
    #[define(F)] _float: ElemType,
) {
    let share = share(sweep);
    let scale = coefficients[offset + share.column * COEFFICIENTS];
    let shift = coefficients[offset + share.column * COEFFICIENTS + 1];
    for first in range_stepped(share.first, share.end, UNROLL * share.step) {
        let values = load_rows(z, z_rows, &share, first, share.end);
        let added = load_rows(residual, residual_rows, &share, first, min(share.end, residual_end));
        #[unroll]
        for i in 0..UNROLL {
            let row = first + i * share.step;
            let value = fma(Quad::cast_from(values[i]), scale, shift);
            let result = fma(value, sigmoid(value), Quad::cast_from(added[i]));
            if row < share.end {
                y[y_rows.at(row, share.column)] = Vector::cast_from(result);
            }
        }
    }
}

/// Rows of totals that [`gradient_sums`] writes.
pub fn gradient_sum_rows(pixels: usize, channels: usize) -> usize {
    sweep(pixels, channels, SUMMING_CUBES).2
}

/// Writes partial totals of the gradient before the activation, and of its product with the normalised value.
/// Without `normalised`, as for a bias, the first total is that of `gradient` itself.
pub fn gradient_sums(gpu: &Launcher, pixels: usize, gradient: View, normalised: Option<(View, At)>, totals: &Handle) {
    let (count, sweep, _) = sweep(pixels, gradient.columns, SUMMING_CUBES);
    let (z, coefficients) = normalised.unwrap_or((gradient, At { buffer: totals, offset: 0 }));
    // SAFETY: a sweep stays within the pixels and columns, and writes `gradient_sum_rows` rows.
    unsafe {
        gradient_sums_kernel::launch_unchecked(
            gpu.next(),
            count,
            units(UNITS),
            serial(),
            arg(gradient.buffer),
            arg(z.buffer),
            arg(coefficients.buffer),
            arg(totals),
            gradient.rows(4),
            z.rows(4),
            sweep,
            coefficients.offset / 4,
            normalised.is_some(),
            gpu.format.float(),
        );
    }
}

#[cube(launch_unchecked)]
fn gradient_sums_kernel<F: Float>(
    _serial: u32,
    gradient: &[Vector<F, Four>],
    z: &[Vector<F, Four>],
    coefficients: &[Quad],
    totals: &mut [Quad],
    gradient_rows: &Rows,
    z_rows: &Rows,
    sweep: &Sweep,
    offset: usize,
    #[comptime] normalised: bool,
    #[define(F)] _float: ElemType,
) {
    let share = share(sweep);
    let mut sum = splat(0.0);
    let mut moment = splat(0.0);
    if comptime!(normalised) {
        let own = offset + share.column * COEFFICIENTS;
        let scale = coefficients[own];
        let shift = coefficients[own + 1];
        let mean = coefficients[own + 2];
        let reciprocal = coefficients[own + 3];
        for first in range_stepped(share.first, share.end, UNROLL * share.step) {
            let gradients = load_rows(gradient, gradient_rows, &share, first, share.end);
            let values = load_rows(z, z_rows, &share, first, share.end);
            #[unroll]
            for i in 0..UNROLL {
                let value = Quad::cast_from(values[i]);
                let inner = Quad::cast_from(gradients[i]) * silu_slope(fma(value, scale, shift));
                sum += inner;
                moment = fma(inner, value - mean, moment);
            }
        }
        moment *= reciprocal;
    } else {
        for first in range_stepped(share.first, share.end, UNROLL * share.step) {
            let gradients = load_rows(gradient, gradient_rows, &share, first, share.end);
            #[unroll]
            for i in 0..UNROLL {
                sum += Quad::cast_from(gradients[i]);
            }
        }
    }

    // `[row of units][column][2]`, folded in halves until one row is left.
    let mut shared = Shared::<[Quad]>::new_slice(comptime!(2 * UNITS));
    let unit = UNIT_POS as usize;
    let width = 2 * sweep.cube_columns;
    shared[2 * unit] = sum;
    shared[2 * unit + 1] = moment;
    let mut rows = share.step;
    while rows > 1 {
        sync_cube();
        let kept = rows - rows / 2;
        if unit < (rows - kept) * width {
            let other = shared[unit + kept * width];
            shared[unit] += other;
        }
        rows = kept;
    }
    let column = CUBE_POS_X as usize * width + unit;
    if unit < width && column < 2 * sweep.columns {
        totals[CUBE_POS_Y as usize * 2 * sweep.columns + column] = shared[unit];
    }
}

/// Where [`gradient_means`] puts what it finds. Offsets are in the flat gradient.
#[derive(Clone, Copy)]
pub struct Destinations<'a> {
    pub gradients: &'a Handle,
    pub beta: Option<usize>,
    pub gamma: Option<usize>,
    /// The part of the totals that goes to this process's gradients.
    pub share: f32,
    pub coefficients: Option<At<'a>>,
}

/// Finishes [`gradient_sums`]: adds to the parameters' gradients and completes the coefficients.
pub fn gradient_means(gpu: &Launcher, totals: Totals, to: Destinations) {
    let offset = |offset: Option<usize>| offset.map_or(NOWHERE, |offset| offset / 4);
    // SAFETY: one cube per four channels, each within the layer's gradients and coefficients.
    unsafe {
        gradient_means_kernel::launch_unchecked(
            gpu.next(),
            cubes(totals.channels / 4),
            units(UNITS),
            serial(),
            arg(totals.buffer),
            arg(to.gradients),
            arg(to.coefficients.map_or(to.gradients, |at| at.buffer)),
            offset(to.coefficients.map(|at| at.offset)),
            offset(to.beta),
            offset(to.gamma),
            totals.rows,
            totals.pixels as f32,
            to.share,
        );
    }
}

const NOWHERE: usize = u32::MAX as usize;

#[cube(launch_unchecked)]
fn gradient_means_kernel(
    _serial: u32,
    totals: &[Quad],
    gradients: &mut [Quad],
    coefficients: &mut [Quad],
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
    let (sum, moment) = both_totals(totals, rows);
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
pub fn input_gradient(gpu: &Launcher, pixels: usize, gradient: View, z: View, coefficients: At) {
    let (count, sweep, _) = sweep(pixels, z.columns, STREAMING_CUBES);
    // SAFETY: a sweep stays within the pixels and columns.
    unsafe {
        input_gradient_kernel::launch_unchecked(
            gpu.next(),
            count,
            units(UNITS),
            serial(),
            arg(gradient.buffer),
            arg(z.buffer),
            arg(coefficients.buffer),
            gradient.rows(4),
            z.rows(4),
            sweep,
            coefficients.offset / 4,
            gpu.format.float(),
        );
    }
}

#[cube(launch_unchecked)]
fn input_gradient_kernel<F: Float>(
    _serial: u32,
    gradient: &[Vector<F, Four>],
    z: &mut [Vector<F, Four>],
    coefficients: &[Quad],
    gradient_rows: &Rows,
    z_rows: &Rows,
    sweep: &Sweep,
    offset: usize,
    #[define(F)] _float: ElemType,
) {
    let share = share(sweep);
    let own = offset + share.column * COEFFICIENTS;
    let scale = coefficients[own];
    let shift = coefficients[own + 1];
    let mean = coefficients[own + 2];
    let mean_gradient = coefficients[own + 4];
    let tilt = coefficients[own + 3] * coefficients[own + 5];
    for first in range_stepped(share.first, share.end, UNROLL * share.step) {
        let gradients = load_rows(gradient, gradient_rows, &share, first, share.end);
        let values = load_rows(&*z, z_rows, &share, first, share.end);
        #[unroll]
        for i in 0..UNROLL {
            let row = first + i * share.step;
            let value = Quad::cast_from(values[i]);
            let inner = Quad::cast_from(gradients[i]) * silu_slope(fma(value, scale, shift));
            let result = scale * (inner - fma(value - mean, tilt, mean_gradient));
            if row < share.end {
                z[z_rows.at(row, share.column)] = Vector::cast_from(result);
            }
        }
    }
}
