//! Any convolution, as a product whose rows are the windows where they lie in the input.

use pulp::Simd;

use super::product::{Panels, ROWS, Row, multiply};
use crate::net::graph::Window;
use crate::tensor::kernels::conv::Conv;

/// Output pixels whose windows stay in the cache while every panel passes over them.
pub const PIECE: usize = 36 * ROWS;

/// Fills `out` with the output's pixels from `first` on.
#[inline(always)]
pub fn forward<S: Simd>(
    simd: S,
    conv: Conv,
    panels: &Panels,
    x: &[f32],
    first: usize,
    out: &mut [f32],
    scratch: &mut Vec<f32>,
) {
    let rows = windows(conv, x, first..first + out.len() / conv.outputs, scratch);
    for panel in panels.iter() {
        multiply(simd, &rows, conv.window.kernel * conv.inputs, panel, &mut out[panel.first..], conv.outputs);
    }
}

/// A window that hangs over the image's edge is copied to `scratch`, with its padding.
fn windows<'a>(conv: Conv, x: &'a [f32], pixels: std::ops::Range<usize>, scratch: &'a mut Vec<f32>) -> Vec<Row<'a>> {
    let Conv { window: Window { kernel, stride, pad }, height, width, inputs, .. } = conv;
    let (across, run) = (width / stride, kernel * inputs);
    if (kernel, stride) == (1, 1) {
        return pixels.map(|pixel| Row { values: &x[pixel * inputs..], pitch: 0 }).collect();
    }
    // Places above or left of the image wrap around to huge numbers.
    let corner = |pixel: usize| [pixel / across, pixel % across].map(|at| (at * stride).wrapping_sub(pad));
    let is_inside =
        |[top, left]: [usize; 2]| top.saturating_add(kernel) <= height && left.saturating_add(kernel) <= width;
    scratch.clear();
    for [top, left] in pixels.clone().map(corner).filter(|&corner| !is_inside(corner)) {
        for (row, column) in
            (0..kernel * kernel).map(|tap| (top.wrapping_add(tap / kernel), left.wrapping_add(tap % kernel)))
        {
            match row < height && column < width {
                true => scratch.extend_from_slice(&x[(row * width + column) * inputs..][..inputs]),
                false => scratch.resize(scratch.len() + inputs, 0.0),
            }
        }
    }
    let mut copies = scratch.chunks_exact(kernel * run);
    let window = |corner @ [top, left]: [usize; 2]| match is_inside(corner) {
        true => Row { values: &x[(top * width + left) * inputs..], pitch: width * inputs },
        false => Row { values: copies.next().expect("each of these was copied"), pitch: run },
    };
    pixels.map(corner).map(window).collect()
}
