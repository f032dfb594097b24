//! MuSGD's orthogonalised directions. Each launch takes one stage of the Newton-Schulz iteration for all filters.
//!
//! A filter's matrix `X` stays where the flat parameters have it, and is read with its shorter side as the rows.

use cubecl::prelude::*;

use crate::error::Result;
use crate::gpu::compile::layout::Layout;
use crate::gpu::kernel::matmul::{Operand, SIDE, corner, multiply};
use crate::gpu::kernel::reduce::workgroup_sum;
use crate::gpu::kernel::view::{Quad, THREADS, item, splat, workgroups};
use crate::gpu::runtime::launch::launch;
use crate::gpu::runtime::{Buffer, Launcher, Queue};
use crate::net::chains::{Affine, Filters};
use crate::net::engine::muon::{COEFFICIENTS, EPSILON, ITERATIONS};
use crate::net::graph::Graph;

/// One workgroup's square of one matrix: the matrix's index, rows, columns, offset, row step and column step, the
/// offset of its Gram matrix, and the square's first row and column.
type Square = [u32; 9];
const WORDS: usize = 9;

/// A list of [`Square`]s on the device.
struct Squares(Buffer, usize);

pub struct Muon {
    /// What each vector of trained parameters multiplies its learning rate by.
    pub boosts: Buffer,
    /// One square for each matrix, those of the Gram matrices, and those of the matrices themselves.
    matrices: Squares,
    grams: Squares,
    whole: Squares,
    /// The most rows, and the most columns.
    most: [usize; 2],
    /// The convolution weights' part of the flat parameters, in vectors.
    section: [usize; 2],
    x: [Buffer; 2],
    gram: Buffer,
    factor: Buffer,
    /// One over each matrix's norm.
    scales: Buffer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Stage {
    /// `G = X X^T`.
    Gram,
    /// `F = b G + c G G`.
    Factor,
    /// `X = a X + F X`.
    Next,
}

impl Muon {
    pub fn new(queue: &Queue, graph: &Graph, layout: &Layout) -> Result<Self> {
        let [start, end, trained, _] = layout.sections;
        let (mut boosts, mut lists) = (vec![1.0_f32; trained / 4], [const { Vec::<Square>::new() }; 3]);
        let (mut most, mut gram_floats) = ([0; 2], 0);
        for bundle in layout.bundles.iter().filter(|bundle| bundle.trained) {
            for part in &bundle.parts {
                let mut boost = |param: usize, offset: usize| {
                    boosts[(offset + part.first) / 4..][..part.width / 4].fill(graph.params[param].boost);
                };
                let vectors = match part.chain.affine {
                    Some(Affine::Norm(norm)) => vec![norm.gain, norm.bias],
                    Some(Affine::Bias(param) | Affine::Scale(param)) => vec![param],
                    None => Vec::new(),
                };
                vectors.into_iter().for_each(|param| boost(param, bundle.vectors.of(graph.params[param].role)));
                let Some(Filters::Dense { weight, .. } | Filters::Depthwise { weight, .. }) = part.chain.filters else {
                    continue;
                };
                (0..bundle.depth()).for_each(|row| boost(weight, bundle.weights + row * bundle.width));

                let mut sides = [(part.width, 1), (bundle.depth(), bundle.width)];
                sides.sort_unstable();
                let ([(rows, row_step), (columns, column_step)], index) = (sides, lists[0].len());
                let offset = bundle.weights + part.first - start;
                for (list, [down, across]) in lists.iter_mut().zip([[1, 1], [rows, rows], [rows, columns]]) {
                    for row in (0..down).step_by(SIDE) {
                        let square =
                            |column| [index, rows, columns, offset, row_step, column_step, gram_floats, row, column];
                        list.extend((0..across).step_by(SIDE).map(|column| square(column).map(|it| it as u32)));
                    }
                }
                (most, gram_floats) = ([most[0].max(rows), most[1].max(columns)], gram_floats + rows * rows);
            }
        }
        let [matrices, grams, whole] =
            lists.map(|list| queue.upload(list.as_flattened()).map(|it| Squares(it, list.len())));
        let (matrices, floats) = (matrices?, |count: usize| queue.allocate(4 * count));
        Ok(Self {
            boosts: queue.upload(&boosts)?,
            scales: floats(matrices.1)?,
            matrices,
            grams: grams?,
            whole: whole?,
            most,
            section: [start / 4, end / 4],
            x: [floats(end - start)?, floats(end - start)?],
            gram: floats(gram_floats)?,
            factor: floats(gram_floats)?,
        })
    }

    pub fn bytes(&self) -> usize {
        [&self.boosts, &self.x[0], &self.x[1], &self.gram, &self.factor].map(Buffer::size).iter().sum()
    }

    /// Moves the `momenta`, and returns the buffer that then holds each weight's direction, from the first weight on.
    pub fn directions(
        &self,
        gpu: &Launcher,
        gradients: &Buffer,
        momenta: &Buffer,
        control: &Buffer,
        momentum: f32,
    ) -> &Buffer {
        let ([start, end], [most_rows, most_columns]) = (self.section, self.most);
        let product = |stage, Squares(list, count): &Squares, [left, right, to]: [&Buffer; 3], terms: usize, first| {
            // SAFETY: every square lies within its matrix or is masked, and the buffers cover all matrices.
            unsafe {
                launch!(gpu, workgroups(*count), THREADS, iterate_kernel(
                    [list], [left], [right], mut [to], [&self.scales],
                    *count, terms, u32::from(first),
                    const stage,
                ));
            }
            gpu.count_flops(2 * count * SIDE * SIDE * terms);
        };
        // SAFETY: one thread per vector of the weights.
        unsafe {
            launch!(gpu, workgroups((end - start).div_ceil(THREADS)), THREADS, look_ahead_kernel(
                [gradients], mut [momenta], mut [&self.x[0]], [control],
                start, end, momentum,
            ));
        }
        for iteration in 0..ITERATIONS {
            let (x, next, is_first) = (&self.x[iteration % 2], &self.x[1 - iteration % 2], iteration == 0);
            product(Stage::Gram, &self.grams, [x, x, &self.gram], most_columns, false);
            if is_first {
                // SAFETY: one workgroup per matrix, along the diagonal of its Gram matrix.
                unsafe {
                    launch!(gpu, [self.matrices.1, 1, 1], THREADS, scales_kernel(
                        [&self.matrices.0], [&self.gram], mut [&self.scales],
                    ));
                }
            }
            product(Stage::Factor, &self.grams, [&self.gram, &self.gram, &self.factor], most_rows, is_first);
            product(Stage::Next, &self.whole, [&self.factor, x, next], most_rows, is_first);
        }
        &self.x[ITERATIONS % 2]
    }
}

#[cube]
fn look_ahead_kernel(
    gradients: &[Quad],
    momenta: &mut [Quad],
    x: &mut [Quad],
    control: &[f32],
    start: usize,
    end: usize,
    momentum: f32,
) {
    let index = start + item();
    if index < end && control[3] > 0.0 {
        let fresh = gradients[index] * splat(control[3] * (1.0 - momentum));
        let moved = fma(momenta[index], splat(momentum), fresh);
        momenta[index] = moved;
        x[item()] = fma(moved, splat(momentum), fresh);
    }
}

/// A matrix's squared norm is the trace of its Gram matrix.
#[cube]
fn scales_kernel(matrices: &[u32], gram: &[f32], scales: &mut [f32]) {
    let own = CUBE_POS_X as usize * WORDS;
    let rows = matrices[own + 1] as usize;
    let mut sum = 0.0f32;
    for row in range_stepped(UNIT_POS as usize, rows, THREADS) {
        sum += gram[matrices[own + 6] as usize + row * (rows + 1)];
    }
    let total = workgroup_sum(splat(sum), 1);
    if UNIT_POS == 0 {
        scales[CUBE_POS_X as usize] = 1.0 / (total.extract(0usize).sqrt() + EPSILON);
    }
}

/// The first iteration also divides by the norm.
#[cube]
#[allow(clippy::too_many_arguments)]
fn iterate_kernel(
    squares: &[u32],
    left_values: &[f32],
    right_values: &[f32],
    to: &mut [f32],
    scales: &[f32],
    count: usize,
    most_terms: usize,
    is_first: u32,
    #[comptime] stage: Stage,
) {
    let own = min(CUBE_POS, count - 1) * WORDS;
    let (rows, columns) = (squares[own + 1] as usize, squares[own + 2] as usize);
    let (offset, gram) = (squares[own + 3] as usize, squares[own + 6] as usize);
    let (row_step, column_step) = (squares[own + 4] as usize, squares[own + 5] as usize);
    let (first_row, first_column) = (squares[own + 7] as usize, squares[own + 8] as usize);
    let one = min(count, 1);
    let is_gram = comptime!(stage == Stage::Gram);
    let is_next = comptime!(stage == Stage::Next);
    let left = if is_gram {
        Operand { offset, outer_step: row_step, term_step: column_step, first: first_row, end: rows }
    } else {
        Operand { offset: gram, outer_step: rows, term_step: one, first: first_row, end: rows }
    };
    let right = if is_gram {
        Operand { offset, outer_step: row_step, term_step: column_step, first: first_column, end: rows }
    } else if is_next {
        Operand { offset, outer_step: column_step, term_step: row_step, first: first_column, end: columns }
    } else {
        Operand { offset: gram, outer_step: one, term_step: rows, first: first_column, end: rows }
    };
    let terms = if is_gram { columns } else { rows };
    let sums = multiply::<f32, f32>(left_values, &left, right_values, &right, terms, most_terms);

    let mut scale = 1.0f32;
    if is_first != 0 {
        scale = scales[squares[own] as usize];
    }
    let (down, across) = corner();
    #[unroll]
    for i in 0..16usize {
        let (row, column) = (first_row + down + comptime!(i / 4), first_column + across + comptime!(i % 4));
        let sum = sums[comptime!(i / 4)].extract(comptime!(i % 4));
        if CUBE_POS < count && row < rows && column < right.end {
            let (in_gram, in_x) = (gram + row * rows + column, offset + row * row_step + column * column_step);
            if is_gram {
                to[in_gram] = sum;
            } else if is_next {
                to[in_x] = scale * (comptime!(COEFFICIENTS[0]) * right_values[in_x] + sum);
            } else {
                let square = comptime!(COEFFICIENTS[2]) * (scale * scale * sum);
                to[in_gram] = scale * scale * (comptime!(COEFFICIENTS[1]) * right_values[in_gram] + square);
            }
        }
    }
}
