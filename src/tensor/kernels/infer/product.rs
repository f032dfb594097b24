//! The matrix product that inference spends its time in: a few rows times a panel of columns, summed in registers.

use pulp::{Arch, Simd, WithSimd};

use super::{aligned, first_line};

/// Rows at a time. With four vectors each they take 24 of 32 registers, and with two, 12 of 16.
pub const ROWS: usize = 6;

/// A matrix of weights, cut into panels that each lie as `[term][column]`. The last is padded to whole vectors.
pub struct Panels {
    values: Vec<f32>,
    depth: usize,
    columns: usize,
    lanes: usize,
    /// The columns of every panel but the last.
    pub width: usize,
}

#[derive(Clone, Copy)]
pub struct Panel<'a> {
    pub values: &'a [f32],
    /// Its first column, the columns that count, and those with the padding.
    pub first: usize,
    pub columns: usize,
    pub width: usize,
}

const fn most_vectors<S: Simd>() -> usize {
    if S::REGISTER_COUNT >= 32 { 4 } else { 2 }
}

/// The floats in a vector.
pub fn lanes(arch: Arch) -> usize {
    arch.dispatch(Shape).0
}

/// Asks for the floats in a vector, and the vectors across a panel.
struct Shape;

impl WithSimd for Shape {
    type Output = (usize, usize);

    fn with_simd<S: Simd>(self, _: S) -> Self::Output {
        (S::F32_LANES, most_vectors::<S>())
    }
}

impl Panels {
    /// `fill` writes the terms of one column.
    pub fn new(arch: Arch, depth: usize, columns: usize, fill: impl Fn(usize, &mut [f32])) -> Self {
        let ((lanes, vectors), mut values) = (arch.dispatch(Shape), Vec::new());
        let (width, mut column) = (lanes * vectors, vec![0.0; depth]);
        let all = aligned(&mut values, depth * columns.next_multiple_of(lanes));
        for (index, panel) in all.chunks_mut(depth * width).enumerate() {
            let own_width = panel.len() / depth;
            for at in 0..own_width.min(columns - index * width) {
                fill(index * width + at, &mut column);
                panel[at..].iter_mut().step_by(own_width).zip(&column).for_each(|(to, &value)| *to = value);
            }
        }
        Self { values, depth, columns, lanes, width }
    }

    #[inline(always)]
    pub fn iter(&self) -> impl Iterator<Item = Panel<'_>> {
        let all = &self.values[first_line(&self.values)..][..self.depth * self.columns.next_multiple_of(self.lanes)];
        all.chunks(self.depth * self.width).enumerate().map(|(index, values)| {
            let (first, width) = (index * self.width, values.len() / self.depth);
            Panel { values, first, columns: width.min(self.columns - first), width }
        })
    }
}

/// A row of the left operand: runs of equal length that start `pitch` apart.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    pub values: &'a [f32],
    pub pitch: usize,
}

/// Multiplies `rows`, whose runs have `run` terms, by `panel`. The results' rows start `pitch` apart in `out`.
#[inline(always)]
pub fn multiply<S: Simd>(simd: S, rows: &[Row], run: usize, panel: Panel, out: &mut [f32], pitch: usize) {
    match panel.width / S::F32_LANES {
        4 if most_vectors::<S>() == 4 => in_groups::<S, 4>(simd, rows, run, panel, out, pitch),
        3 if most_vectors::<S>() == 4 => in_groups::<S, 3>(simd, rows, run, panel, out, pitch),
        2 => in_groups::<S, 2>(simd, rows, run, panel, out, pitch),
        _ => in_groups::<S, 1>(simd, rows, run, panel, out, pitch),
    }
}

#[inline(always)]
fn in_groups<S: Simd, const VECTORS: usize>(
    simd: S,
    rows: &[Row],
    run: usize,
    panel: Panel,
    out: &mut [f32],
    pitch: usize,
) {
    let mut done = 0;
    while done < rows.len() {
        let (rows, out) = (&rows[done..], &mut out[done * pitch..]);
        done += match rows.len() {
            ROWS.. => Group::<ROWS, VECTORS> { rows, run, panel, out, pitch }.run(simd),
            3.. => Group::<3, VECTORS> { rows, run, panel, out, pitch }.run(simd),
            _ => Group::<1, VECTORS> { rows, run, panel, out, pitch }.run(simd),
        };
    }
}

/// The product of the first `COUNT` rows.
struct Group<'a, const COUNT: usize, const VECTORS: usize> {
    rows: &'a [Row<'a>],
    run: usize,
    panel: Panel<'a>,
    out: &'a mut [f32],
    pitch: usize,
}

impl<const COUNT: usize, const VECTORS: usize> Group<'_, COUNT, VECTORS> {
    /// As a function of its own, it has all the registers. Returns the rows done.
    #[inline(never)]
    fn run<S: Simd>(self, simd: S) -> usize {
        simd.vectorize(self);
        COUNT
    }
}

impl<const COUNT: usize, const VECTORS: usize> WithSimd for Group<'_, COUNT, VECTORS> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { rows, run, panel, out, pitch } = self;
        let mut sums = [[simd.splat_f32s(0.0); VECTORS]; COUNT];
        let (terms, _) = S::as_simd_f32s(panel.values).0.as_chunks::<VECTORS>();
        for (index, terms) in terms.chunks_exact(run).enumerate() {
            let runs: [&[f32]; COUNT] = std::array::from_fn(|row| &rows[row].values[index * rows[row].pitch..][..run]);
            for (term, weights) in terms.iter().enumerate() {
                for (sums, run) in sums.iter_mut().zip(runs) {
                    // SAFETY: each run is as long as `terms`.
                    let value = simd.splat_f32s(unsafe { *run.get_unchecked(term) });
                    for (sum, &weight) in sums.iter_mut().zip(weights) {
                        *sum = simd.mul_add_e_f32s(value, weight, *sum);
                    }
                }
            }
        }
        if panel.columns == panel.width {
            for (row, sums) in sums.into_iter().enumerate() {
                S::as_mut_simd_f32s(&mut out[row * pitch..][..VECTORS * S::F32_LANES]).0.copy_from_slice(&sums);
            }
        } else {
            // A copy, so that the sums themselves can stay in registers.
            let kept = std::hint::black_box(sums);
            for (row, sums) in kept.iter().enumerate() {
                out[row * pitch..][..panel.columns].copy_from_slice(&bytemuck::cast_slice(sums)[..panel.columns]);
            }
        }
    }
}
