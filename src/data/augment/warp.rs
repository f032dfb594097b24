//! The random map from a canvas to the training image, and what it does to labels.

use rand::RngExt;

use super::{Augment, spread};
use crate::data::pipeline::Rules;
use crate::geometry::{Input, Rect, Size};

/// The points to which an outline is resampled, so that those inside the image bound its visible part.
const OUTLINE_POINTS: usize = 1000;

/// A projective map of the plane.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Matrix(pub [[f64; 3]; 3]);

impl Matrix {
    fn affine(first: [f64; 3], second: [f64; 3]) -> Self {
        Self([first, second, [0.0, 0.0, 1.0]])
    }

    /// From the pixels of one image to those of the same image at another size, flipped on the chosen axes.
    pub fn resizing(from: Size, to: Size, flips: [bool; 2]) -> Self {
        let axis = |from: usize, to: usize, flip: bool| {
            let step = to as f64 / from as f64;
            if flip { (-step, to as f64 - step / 2.0 - 0.5) } else { (step, step / 2.0 - 0.5) }
        };
        let (x, y) = (axis(from.width, to.width, flips[0]), axis(from.height, to.height, flips[1]));
        Self::affine([x.0, 0.0, x.1], [0.0, y.0, y.1])
    }

    /// From the pixels of one rectangle to those of another.
    pub fn between(from: Rect<impl Copy>, to: Rect<impl Copy>) -> Self {
        let axis = |from_start: f32, from_length: f32, to_start: f32, to_length: f32| {
            let step = f64::from(to_length / from_length);
            (step, f64::from(to_start) + (0.5 - f64::from(from_start)) * step - 0.5)
        };
        let (x, y) = (axis(from.x1, from.width(), to.x1, to.width()), axis(from.y1, from.height(), to.y1, to.height()));
        Self::affine([x.0, 0.0, x.1], [0.0, y.0, y.1])
    }

    #[inline(always)]
    pub fn apply(&self, x: f64, y: f64) -> [f64; 2] {
        let [a, b, c] = &self.0;
        let scale = 1.0 / (c[0] * x + c[1] * y + c[2]);
        [(a[0] * x + a[1] * y + a[2]) * scale, (b[0] * x + b[1] * y + b[2]) * scale]
    }

    /// Whether it only scales and moves each axis.
    pub fn keeps_axes(&self) -> bool {
        [self.0[0][1], self.0[1][0], self.0[2][0], self.0[2][1]] == [0.0; 4]
    }

    /// The adjugate, which as a projective map is the inverse.
    fn inverse(&self) -> Self {
        let at = |row: usize, column: usize| self.0[row % 3][column % 3];
        let cofactor = |r: usize, c: usize| at(r + 1, c + 1) * at(r + 2, c + 2) - at(r + 1, c + 2) * at(r + 2, c + 1);
        Self(std::array::from_fn(|row| std::array::from_fn(|column| cofactor(column, row))))
    }
}

impl std::ops::Mul for Matrix {
    type Output = Self;

    fn mul(self, other: Self) -> Self {
        Self(self.0.map(|row| std::array::from_fn(|column| (0..3).map(|k| row[k] * other.0[k][column]).sum())))
    }
}

pub struct Warp {
    forward: Matrix,
    /// From the frame to the canvas.
    pub inverse: Matrix,
    scale: f64,
    frame: Size,
    aspect_limit: f32,
}

impl Warp {
    pub fn draw(canvas: Size, frame: Size, augment: &Augment, rng: &mut impl RngExt) -> Self {
        let Rules { extra_scale, aspect_limit, .. } = augment.pipeline.rules();
        let mut spread = |reach| spread(rng, reach);
        let centre = Matrix::affine([1.0, 0.0, canvas.width as f64 / -2.0], [0.0, 1.0, canvas.height as f64 / -2.0]);
        let tilt =
            Matrix([[1.0, 0.0, 0.0], [0.0, 1.0, 0.0], [spread(augment.perspective), spread(augment.perspective), 1.0]]);
        let (sin, cos) = spread(augment.degrees).to_radians().sin_cos();
        let scale = 1.0 + extra_scale / 2.0 + spread(augment.scale + extra_scale / 2.0);
        let turn = Matrix::affine([cos * scale, sin * scale, 0.0], [-sin * scale, cos * scale, 0.0]);
        let [shear_x, shear_y] = [(); 2].map(|()| spread(augment.shear).to_radians().tan());
        let shear = Matrix::affine([1.0, shear_x, 0.0], [shear_y, 1.0, 0.0]);
        let [x, y] = [frame.width, frame.height].map(|side| (0.5 + spread(augment.translate)) * side as f64);
        let forward = Matrix::affine([1.0, 0.0, x], [0.0, 1.0, y]) * shear * turn * tilt * centre;
        Self { forward, inverse: forward.inverse(), scale, frame, aspect_limit }
    }

    /// The part of the canvas that can show in the frame, at any output size.
    pub fn window<S: Copy>(&self) -> Rect<S> {
        // With perspective the horizon may cross the frame, and then its corners bound nothing.
        if self.inverse.0[2][..2] != [0.0; 2] {
            return Rect::new(-1e9, -1e9, 1e9, 1e9);
        }
        let frame = Rect::<Input>::new(-1.0, -1.0, self.frame.width as f32, self.frame.height as f32);
        let seen: Rect<S> = bounds(&self.inverse, frame);
        Rect::new(seen.x1 - 2.0, seen.y1 - 2.0, seen.x2 + 2.0, seen.y2 + 2.0)
    }

    /// Where a label lands, unless too little of it is left. `outline` is empty for a plain box.
    pub fn label<S: Copy>(&self, rect: Rect<S>, outline: &[[f32; 2]]) -> Option<Rect<Input>> {
        let (width, height) = (self.frame.width as f32, self.frame.height as f32);
        let (moved, least_share) = if outline.is_empty() {
            (bounds(&self.forward, rect).clipped(width, height), 0.1)
        } else {
            let points = resampled(outline).map(|point| moved(&self.forward, point));
            (Rect::around(points.filter(|[x, y]| (0.0..=width).contains(x) && (0.0..=height).contains(y)))?, 0.01)
        };
        let (short, long) = (moved.width().min(moved.height()), moved.width().max(moved.height()));
        let whole = rect.area() * self.scale.powi(2) as f32;
        (short > 2.0 && long < self.aspect_limit * short && moved.area() > least_share * whole).then_some(moved)
    }
}

fn moved(matrix: &Matrix, [x, y]: [f32; 2]) -> [f32; 2] {
    matrix.apply(x.into(), y.into()).map(|value| value as f32)
}

fn bounds<T: Copy>(matrix: &Matrix, rect: Rect<impl Copy>) -> Rect<T> {
    let [x1, y1, x2, y2] = rect.corners();
    Rect::around([[x1, y1], [x2, y1], [x1, y2], [x2, y2]].map(|corner| moved(matrix, corner)))
        .expect("there are four corners")
}

/// Points along the closed outline, as many on each edge.
fn resampled(outline: &[[f32; 2]]) -> impl Iterator<Item = [f32; 2]> {
    let steps = OUTLINE_POINTS.div_ceil(outline.len());
    outline.iter().zip(outline.iter().cycle().skip(1)).flat_map(move |(from, to)| {
        (0..steps).map(move |step| [0, 1].map(|axis| from[axis] + (to[axis] - from[axis]) * step as f32 / steps as f32))
    })
}
