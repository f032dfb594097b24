//! A 3 x 3 convolution at stride 1 by Winograd's minimal filtering, F(4 x 4, 3 x 3).
//!
//! Each 6 x 6 tile of the input, and each filter, is transformed to 36 points. There the convolution is one product over
//! the channels for each point, and transforming back gives 4 x 4 outputs: 36 multiplications for 144.

use pulp::Simd;

use super::aligned;
use super::product::{Panel, Panels, ROWS, Row, multiply};
use crate::tensor::kernels::conv::Conv;

pub const POINTS: usize = 36;

/// Along each axis, polynomials are evaluated at 0, A, -A, B, -B and infinity. These round less than 1 and 2 do.
const A: f32 = 0.625;
const B: f32 = 1.5;

/// Rows of the output in a piece: enough tiles that a panel's weights are used several times once they are loaded.
pub fn piece_rows(conv: Conv) -> usize {
    4 * (4 * ROWS).div_ceil(conv.width.div_ceil(4))
}

/// `filter` is `[ky][kx]`.
pub fn transform_filter(filter: &[f32]) -> [f32; POINTS] {
    let along = |[first, middle, last]: [f64; 3]| {
        let (a, b) = (f64::from(A), f64::from(B));
        let at = |x: f64, other: f64| (first + x * (middle + x * last)) * (0.5 / (x * x * (x * x - other * other)));
        [first * (a * b).powi(-2), at(a, b), at(-a, b), at(b, a), at(-b, a), last]
    };
    let rows: [[f64; 6]; 3] = std::array::from_fn(|y| along(std::array::from_fn(|x| filter[3 * y + x].into())));
    let columns: [[f64; 6]; 6] = std::array::from_fn(|x| along(rows.map(|row| row[x])));
    std::array::from_fn(|point| columns[point % 6][point / 6] as f32)
}

#[inline(always)]
fn plus<S: Simd>(simd: S, sum: S::f32s, factor: f32, value: S::f32s) -> S::f32s {
    simd.mul_add_e_f32s(simd.splat_f32s(factor), value, sum)
}

#[inline(always)]
fn to_points<S: Simd>(simd: S, d: [S::f32s; 6]) -> [S::f32s; 6] {
    let (both, either) = (A * A * B * B, -A * A - B * B);
    let (even_a, odd_a) = (plus(simd, d[4], -B * B, d[2]), plus(simd, d[3], -B * B, d[1]));
    let (even_b, odd_b) = (plus(simd, d[4], -A * A, d[2]), plus(simd, d[3], -A * A, d[1]));
    [
        plus(simd, plus(simd, d[4], either, d[2]), both, d[0]),
        plus(simd, even_a, A, odd_a),
        plus(simd, even_a, -A, odd_a),
        plus(simd, even_b, B, odd_b),
        plus(simd, even_b, -B, odd_b),
        plus(simd, plus(simd, d[5], either, d[3]), both, d[1]),
    ]
}

#[inline(always)]
fn from_points<S: Simd>(simd: S, m: [S::f32s; 6]) -> [S::f32s; 4] {
    let (even_a, odd_a) = (simd.add_f32s(m[1], m[2]), simd.sub_f32s(m[1], m[2]));
    let (even_b, odd_b) = (simd.add_f32s(m[3], m[4]), simd.sub_f32s(m[3], m[4]));
    [
        simd.add_f32s(m[0], simd.add_f32s(even_a, even_b)),
        plus(simd, simd.mul_f32s(simd.splat_f32s(A), odd_a), B, odd_b),
        plus(simd, simd.mul_f32s(simd.splat_f32s(A * A), even_a), B * B, even_b),
        plus(simd, plus(simd, m[5], A * A * A, odd_a), B * B * B, odd_b),
    ]
}

/// Fills `out` with the output's rows from `first_row` on. Both numbers of channels must be whole vectors.
#[inline(always)]
pub fn forward<S: Simd>(
    simd: S,
    conv: Conv,
    panels: &Panels,
    x: &[f32],
    first_row: usize,
    out: &mut [f32],
    scratch: &mut Vec<f32>,
) {
    let Conv { width, inputs, outputs, .. } = conv;
    let (across, rows) = (width.div_ceil(4), out.len() / (width * outputs));
    let tiles = across * rows.div_ceil(4);
    let corners = || (0..rows).step_by(4).flat_map(|top| (0..width).step_by(4).map(move |left| [top, left]));
    let space = aligned(scratch, tiles * POINTS * (inputs + panels.width));
    // Both lie as `[tile][point][channel]`.
    let (points, products) = space.split_at_mut(tiles * POINTS * inputs);
    for (points, [top, left]) in points.chunks_exact_mut(POINTS * inputs).zip(corners()) {
        transform_tile(simd, conv, S::as_simd_f32s(x).0, [first_row + top, left], S::as_mut_simd_f32s(points).0);
    }
    let mut of_tiles = vec![Row { values: &[], pitch: 0 }; tiles];
    for panel in panels.iter() {
        for (point, values) in panel.values.chunks_exact(inputs * panel.width).enumerate() {
            for (tile, row) in of_tiles.iter_mut().enumerate() {
                row.values = &points[(tile * POINTS + point) * inputs..];
            }
            let products = &mut products[point * panel.width..];
            multiply(simd, &of_tiles, inputs, Panel { values, ..panel }, products, POINTS * panel.width);
        }
        for (products, [top, left]) in products.chunks_exact(POINTS * panel.width).zip(corners()) {
            let (out, _) = S::as_mut_simd_f32s(&mut out[(top * width + left) * outputs + panel.first..]);
            write_tile(simd, conv, S::as_simd_f32s(products).0, [rows - top, width - left], out);
        }
    }
}

/// The corner is that of the tile's outputs.
#[inline(always)]
fn transform_tile<S: Simd>(simd: S, conv: Conv, x: &[S::f32s], [top, left]: [usize; 2], points: &mut [S::f32s]) {
    let (zero, vectors) = (simd.splat_f32s(0.0), conv.inputs / S::F32_LANES);
    for vector in 0..vectors {
        let mut rows = [[zero; 6]; 6];
        for (down, transformed) in rows.iter_mut().enumerate() {
            // Places above or left of the image wrap around to huge numbers.
            let (row, mut values) = ((top + down).wrapping_sub(1), [zero; 6]);
            if row < conv.height {
                let pixels = &x[row * conv.width * vectors + vector..];
                for (across, value) in values.iter_mut().enumerate() {
                    let column = (left + across).wrapping_sub(1);
                    *value = if column < conv.width { pixels[column * vectors] } else { zero };
                }
                *transformed = to_points(simd, values);
            }
        }
        for across in 0..6 {
            for (down, value) in to_points(simd, column(&rows, across)).into_iter().enumerate() {
                points[(6 * down + across) * vectors + vector] = value;
            }
        }
    }
}

#[inline(always)]
fn column<T: Copy, const WIDTH: usize>(rows: &[[T; WIDTH]; 6], at: usize) -> [T; 6] {
    [rows[0][at], rows[1][at], rows[2][at], rows[3][at], rows[4][at], rows[5][at]]
}

/// `out` starts at the tile's corner, and has `room` for so many rows and columns from there.
#[inline(always)]
fn write_tile<S: Simd>(simd: S, conv: Conv, products: &[S::f32s], room: [usize; 2], out: &mut [S::f32s]) {
    let (zero, vectors, pixel) = (simd.splat_f32s(0.0), products.len() / POINTS, conv.outputs / S::F32_LANES);
    for vector in 0..vectors {
        let mut rows = [[zero; 4]; 6];
        for (down, transformed) in rows.iter_mut().enumerate() {
            let mut values = [zero; 6];
            for (across, value) in values.iter_mut().enumerate() {
                *value = products[(6 * down + across) * vectors + vector];
            }
            *transformed = from_points(simd, values);
        }
        for across in 0..room[1].min(4) {
            for (down, value) in from_points(simd, column(&rows, across)).into_iter().enumerate() {
                if down < room[0] {
                    out[(down * conv.width + across) * pixel + vector] = value;
                }
            }
        }
    }
}
