//! Samples a canvas bilinearly, one output row at a time.

use super::blend::{Blender, GROUP, Group, Pair, blend_bytes};
use super::canvas::Canvas;
use super::warp::Matrix;
use crate::data::pixels::Pixel;
use crate::data::source::Colour;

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
    blender: Blender,
    path: Path,
    width: usize,
    /// The latest row, filled up to whole groups.
    out: Vec<Group<Pixel>>,
}

enum Path {
    Aligned(Aligned),
    Tilted(Tilted),
}

/// Without rotation, shear or perspective, every output row reads the same columns of two canvas rows.
struct Aligned {
    /// The first of those columns.
    start: isize,
    /// For each output column: the bytes from `start` to its pair, and the weight of the right pixel.
    offsets: Vec<Group<u32>>,
    across: Vec<Group<u32>>,
    /// The even and the odd canvas row that were read last, with their numbers, and the blend of the two.
    rows: [(Option<isize>, Vec<Colour>); 2],
    between: Vec<u8>,
}

/// For each output column: the column and row at which its square starts, its weights, and its two pairs.
struct Tilted {
    corners: [Vec<i32>; 2],
    weights: [Vec<u32>; 2],
    pairs: [Vec<Pair>; 2],
}

impl<'a> Renderer<'a> {
    pub fn new(canvas: &'a Canvas, matrix: Matrix, width: usize) -> Self {
        let padded = width.next_multiple_of(GROUP);
        let path = if matrix.keeps_axes() {
            let (columns, across): (Vec<_>, Vec<_>) =
                (0..padded).map(|x| split(matrix.apply(x as f64, 0.0)[0], canvas.size.width)).unzip();
            let start = columns.iter().copied().min().unwrap_or(0);
            let offsets: Vec<_> = columns.iter().map(|column| 3 * (column - start) as u32).collect();
            // The last pair reaches into a third colour.
            let colours = offsets.iter().max().map_or(0, |&last| last as usize / 3 + 3);
            Path::Aligned(Aligned {
                start: start as isize,
                offsets: offsets.as_chunks().0.into(),
                across: across.as_chunks().0.into(),
                rows: [(); 2].map(|()| (None, vec![[0; 3]; colours])),
                between: vec![0; 3 * colours],
            })
        } else {
            Path::Tilted(Tilted {
                corners: [(); 2].map(|()| vec![0; padded]),
                weights: [(); 2].map(|()| vec![0; padded]),
                pairs: [(); 2].map(|()| vec![[0; 8]; padded]),
            })
        };
        Self { canvas, matrix, blender: Blender::fastest(), path, width, out: vec![[[0; 4]; GROUP]; padded / GROUP] }
    }

    /// Call it within `with_simd`.
    #[inline(always)]
    pub fn row(&mut self, y: usize) -> &mut [Pixel] {
        match &mut self.path {
            Path::Aligned(aligned) => {
                aligned.blend_rows(self.canvas, self.matrix.apply(0.0, y as f64)[1]);
                aligned.blend_columns(self.blender, &mut self.out);
            }
            Path::Tilted(tilted) => {
                tilted.locate(self.canvas, self.matrix, y as f64);
                self.canvas.squares(&tilted.corners, &mut tilted.pairs);
                tilted.blend(self.blender, &mut self.out);
            }
        }
        &mut self.out.as_flattened_mut()[..self.width]
    }
}

impl Aligned {
    #[inline(always)]
    fn blend_rows(&mut self, canvas: &Canvas, at: f64) {
        let (top, weight) = split(at, canvas.size.height);
        let (top, slot) = (top as isize, top as usize % 2);
        for (y, slot) in [(top, slot), (top + 1, 1 - slot)] {
            let (held, row) = &mut self.rows[slot];
            if held.replace(y) != Some(y) {
                canvas.row(y, self.start, row);
            }
        }
        let (upper, lower) = (self.rows[slot].1.as_flattened(), self.rows[1 - slot].1.as_flattened());
        for ((out, &upper), &lower) in self.between.iter_mut().zip(upper).zip(lower) {
            *out = blend_bytes(upper, lower, weight as u16);
        }
    }

    #[inline(always)]
    fn blend_columns(&self, blender: Blender, out: &mut [Group<Pixel>]) {
        // Offsets are limited to what they are anyway, which spares a bounds check for each.
        let (between, last) = (&self.between[..], self.between.len().checked_sub(8).expect("there is a pair"));
        for ((out, offsets), across) in out.iter_mut().zip(&self.offsets).zip(&self.across) {
            let mut pairs = [[0; 8]; GROUP];
            for (pair, &offset) in pairs.iter_mut().zip(offsets) {
                pair.copy_from_slice(&between[last.min(offset as usize)..][..8]);
            }
            *out = blender.pairs(&pairs, across);
        }
    }
}

impl Tilted {
    #[inline(always)]
    fn locate(&mut self, canvas: &Canvas, matrix: Matrix, y: f64) {
        let ([columns, rows], [across, down], size) = (&mut self.corners, &mut self.weights, canvas.size);
        let places = columns.iter_mut().zip(across).zip(rows.iter_mut().zip(down));
        for (x, ((column, across), (row, down))) in places.enumerate() {
            let [u, v] = matrix.apply(f64::from(x as i32), y);
            ((*column, *across), (*row, *down)) = (split(u, size.width), split(v, size.height));
        }
    }

    #[inline(always)]
    fn blend(&self, blender: Blender, out: &mut [Group<Pixel>]) {
        let pairs = self.pairs[0].as_chunks().0.iter().zip(self.pairs[1].as_chunks().0);
        let weights = self.weights[0].as_chunks().0.iter().zip(self.weights[1].as_chunks().0);
        for ((out, (upper, lower)), (across, down)) in out.iter_mut().zip(pairs).zip(weights) {
            *out = blender.squares([upper, lower], across, down);
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::RngExt;

    use super::*;
    use crate::data::pixels::GREY;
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
            let mut renderer = Renderer::new(&canvas, matrix, 43);
            assert_eq!(matches!(renderer.path, Path::Aligned(_)), matrix == aligned);
            for y in 0..40 {
                let row = renderer.row(y);
                for (x, channel) in (0..43).flat_map(|x| [(x, 0), (x, 1), (x, 2)]) {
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
