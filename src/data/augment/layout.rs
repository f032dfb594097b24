//! Which images make up a mosaic, and where they lie on its canvas of twice the image size.

use rand::RngExt;
use rand::seq::SliceRandom;

use super::canvas::OnCanvas;
use crate::data::ImageSource;
use crate::geometry::{Rect, Size};

/// An image of a mosaic. It may reach over the canvas's edge.
#[derive(Clone, Copy)]
pub struct Member {
    pub sample: usize,
    pub size: Size,
    /// Its left and top.
    pub corner: [isize; 2],
}

impl Member {
    pub fn rect(&self) -> Rect<OnCanvas> {
        let ([left, top], [width, height]) = (self.corner, sides(self.size));
        Rect::new(left as f32, top as f32, (left + width) as f32, (top + height) as f32)
    }
}

fn sides(size: Size) -> [isize; 2] {
    [size.width as isize, size.height as isize]
}

/// The sample and random others.
fn company<const N: usize>(source: &ImageSource, sample: usize, rng: &mut impl RngExt) -> [usize; N] {
    let mut samples = [sample; N];
    samples[1..].fill_with(|| rng.random_range(0..source.split.samples.len()));
    samples
}

/// Four images around a random point. Unless they are `shuffled`, the sample is top left.
pub fn four(source: &ImageSource, sample: usize, shuffled: bool, rng: &mut impl RngExt) -> Vec<Member> {
    let [x, y] = [(); 2].map(|()| rng.random_range(source.imgsz / 2..source.imgsz * 3 / 2) as isize);
    let mut samples = company::<4>(source, sample, rng);
    if shuffled {
        samples.shuffle(rng);
    }
    let place = |(quarter, sample)| {
        let size = source.size(sample);
        let [width, height] = sides(size);
        let corner = [if quarter % 2 == 0 { x - width } else { x }, if quarter < 2 { y - height } else { y }];
        Member { sample, size, corner }
    };
    samples.into_iter().enumerate().map(place).collect()
}

/// The sample with eight images around it, clockwise from the top. Later ones cover earlier ones.
pub fn nine(source: &ImageSource, sample: usize, rng: &mut impl RngExt) -> Vec<Member> {
    let samples = company::<9>(source, sample, rng);
    let sizes = samples.map(|sample| source.size(sample));
    let first = [(); 2].map(|()| (source.imgsz - rng.random_range(0..source.imgsz)) as isize);
    let corners = ring(sizes, first);
    (0..9).map(|index| Member { sample: samples[index], size: sizes[index], corner: corners[index] }).collect()
}

/// The corners of nine images of these sizes, given that of the first.
pub fn ring(sizes: [Size; 9], [left, top]: [isize; 2]) -> [[isize; 2]; 9] {
    let [w, h] = [0, 1].map(|axis| sizes.map(|size| sides(size)[axis]));
    let offsets = [
        [0, 0],
        [0, -h[1]],
        [w[1], -h[2]],
        [w[0], 0],
        [w[0], h[3]],
        [w[0] - w[5], h[0]],
        [w[0] - w[5] - w[6], h[0]],
        [-w[7], h[0] - h[7]],
        [-w[8], h[0] - h[7] - h[8]],
    ];
    offsets.map(|[x, y]| [left + x, top + y])
}
