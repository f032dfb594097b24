//! Samples a canvas bilinearly, one output row at a time, in loops that the compiler vectorises.

use super::canvas::{Canvas, pair};
use super::warp::Matrix;
use crate::data::pixels::{GREY, Pixel};
use crate::data::source::Colour;

/// `weight` 256ths of `b`, and the rest of `a`. Red and blue share one multiplication.
#[inline(always)]
fn mix(a: Pixel, b: Pixel, weight: u32) -> Pixel {
    let (a, b) = (u32::from_le_bytes(a), u32::from_le_bytes(b));
    let red_blue = (a & 0xff00ff) * (256 - weight) + (b & 0xff00ff) * weight + 0x800080;
    let green = (a & 0xff00) * (256 - weight) + (b & 0xff00) * weight + 0x8000;
    (((red_blue & 0xff00ff00) | (green & 0xff0000)) >> 8).to_le_bytes()
}

/// Moves `row` towards `other` by `weight` 256ths.
#[inline(always)]
pub fn blend(row: &mut [u8], other: &[u8], weight: u16) {
    for (byte, other) in row.iter_mut().zip(other) {
        *byte = ((u16::from(*byte) * (256 - weight) + u16::from(*other) * weight + 128) >> 8) as u8;
    }
}

#[inline(always)]
fn blend_pairs(pairs: &[[Pixel; 2]], weights: &[u32], out: &mut [Pixel]) {
    for ((pixel, pair), weight) in out.iter_mut().zip(pairs).zip(weights) {
        *pixel = mix(pair[0], pair[1], *weight);
    }
}

/// The pixel at or before a coordinate, and the weight of the next. All that is far outside is alike, as is NaN.
#[inline(always)]
fn split(coordinate: f64, limit: usize) -> (i32, u32) {
    let (low, high) = (-2.0, limit as f64);
    let coordinate = if coordinate > low { coordinate } else { low };
    let coordinate = if coordinate < high { coordinate } else { high };
    // This sum has the number of 256ths in its low bits. A cast would not vectorise.
    let fixed = (coordinate + (3u64 << 43) as f64).to_bits() as i32;
    (fixed >> 8, fixed as u32 & 255)
}

pub struct Renderer<'a> {
    canvas: &'a Canvas<'a>,
    /// From output pixels to the canvas.
    matrix: Matrix,
    /// For each output column: the weights of the right and of the lower pixels, and the upper and lower pairs.
    weights: [Vec<u32>; 2],
    pairs: [Vec<[Pixel; 2]>; 2],
    /// The column and row of the canvas at which those pairs start.
    corners: Vec<[i32; 2]>,
    aligned: Option<Aligned>,
}

/// Without rotation, shear or perspective, every output row reads the same columns of two canvas rows.
struct Aligned {
    /// The first of those columns, and the offset from it of each output column.
    start: isize,
    offsets: Vec<usize>,
    rows: [Vec<Colour>; 2],
}

impl<'a> Renderer<'a> {
    pub fn new(canvas: &'a Canvas, matrix: Matrix, width: usize) -> Self {
        let (columns, weights): (Vec<_>, Vec<_>) =
            (0..width).map(|x| split(matrix.apply(x as f64, 0.0)[0], canvas.size.width)).unzip();
        let aligned = matrix.keeps_axes().then(|| {
            let start = columns.iter().copied().min().unwrap_or(0);
            let offsets: Vec<_> = columns.iter().map(|column| (column - start) as usize).collect();
            let row = vec![[0; 3]; offsets.iter().max().unwrap_or(&0) + 2];
            Aligned { start: start as isize, offsets, rows: [row.clone(), row] }
        });
        let pairs = vec![[GREY; 2]; width];
        Self {
            canvas,
            matrix,
            weights: [weights.clone(), weights],
            pairs: [pairs.clone(), pairs],
            corners: vec![[0; 2]; width],
            aligned,
        }
    }

    #[inline(always)]
    pub fn row(&mut self, y: usize, out: &mut [Pixel]) {
        let (size, [across, down], [pairs, lower_pairs]) = (self.canvas.size, &mut self.weights, &mut self.pairs);
        if let Some(Aligned { start, offsets, rows: [upper, lower] }) = &mut self.aligned {
            let (top, weight) = split(self.matrix.apply(0.0, y as f64)[1], size.height);
            self.canvas.row(top as isize, *start, upper);
            self.canvas.row(top as isize + 1, *start, lower);
            blend(upper.as_flattened_mut(), lower.as_flattened(), weight as u16);
            for (out, &offset) in pairs.iter_mut().zip(&*offsets) {
                *out = pair(&upper[offset..]);
            }
        } else {
            for (((corner, across), down), x) in self.corners.iter_mut().zip(&mut *across).zip(&mut *down).zip(0i32..) {
                let [column, row] = self.matrix.apply(x.into(), y as f64);
                ((corner[0], *across), (corner[1], *down)) = (split(column, size.width), split(row, size.height));
            }
            self.canvas.squares(&self.corners, pairs, lower_pairs);
            for ((upper, lower), &weight) in pairs.iter_mut().zip(&*lower_pairs).zip(&*down) {
                *upper = [mix(upper[0], lower[0], weight), mix(upper[1], lower[1], weight)];
            }
        }
        blend_pairs(pairs, across, out);
    }
}

#[cfg(test)]
mod tests {
    use rand::RngExt;

    use super::*;
    use crate::data::source::Picture;
    use crate::data::{Stream, random};
    use crate::geometry::Size;

    #[test]
    fn both_paths_equal_plain_bilinear_sampling_of_a_drawn_canvas() {
        let rng = &mut random(0, Stream::Sample, 0, 0);
        let noise = |size: Size| (size, (0..size.area() * 3).map(|_| rng.random::<u8>()).collect::<Vec<u8>>());
        // The last lies over parts of all the others.
        let images = [Size::new(20, 14), Size::new(30, 9), Size::new(8, 30), Size::new(9, 9)].map(noise);
        let (mut canvas, mut drawn) = (Canvas::new(Size::square(32)), [[[GREY[0]; 3]; 32]; 32]);
        for ((size, rgb), [left, top]) in images.iter().zip([[-5, -2], [15, 3], [7, 12], [9, 7]]) {
            canvas.place(Picture::new(*size, rgb), [left, top]);
            for (index, colour) in rgb.as_chunks().0.iter().enumerate() {
                let (x, y) = (left + (index % size.width) as isize, top + (index / size.width) as isize);
                if (0..32).contains(&x) && (0..32).contains(&y) {
                    drawn[y as usize][x as usize] = *colour;
                }
            }
        }
        canvas.paste_mirrored(&[[18.0, 6.0], [28.0, 6.0], [28.0, 20.0], [18.0, 20.0]]);
        for row in &mut drawn[6..20] {
            (18..28).for_each(|x| row[x] = row[31 - x]);
        }
        let at = |x: f64, y: f64| {
            if x.min(y) >= 0.0 && x.max(y) < 32.0 { drawn[y as usize][x as usize] } else { [GREY[0]; 3] }
        };

        let aligned = Matrix([[-1.3, 0.0, 38.2], [0.0, 0.9, -2.4], [0.0, 0.0, 1.0]]);
        let tilted = Matrix([[1.1, 0.3, -9.0], [-0.2, 0.9, 2.0], [0.002, -0.001, 1.0]]);
        for matrix in [aligned, tilted] {
            let (mut renderer, mut row) = (Renderer::new(&canvas, matrix, 40), [GREY; 40]);
            assert_eq!(renderer.aligned.is_some(), matrix == aligned);
            for y in 0..40 {
                renderer.row(y, &mut row);
                for (x, channel) in (0..40).flat_map(|x| [(x, 0), (x, 1), (x, 2)]) {
                    let [u, v] = matrix.apply(x as f64, y as f64);
                    let term =
                        |[i, j]: [f64; 2]| (1.0 - (u - i).abs()) * (1.0 - (v - j).abs()) * f64::from(at(i, j)[channel]);
                    let corners = [[0.0, 0.0], [1.0, 0.0], [0.0, 1.0], [1.0, 1.0]];
                    let exact: f64 = corners.map(|[i, j]| term([u.floor() + i, v.floor() + j])).iter().sum();
                    // Two roundings to a byte, and two of a weight to 1/256.
                    assert!((f64::from(row[x][channel]) - exact).abs() <= 2.0, "{matrix:?} at {x}, {y}");
                }
            }
        }
    }
}
