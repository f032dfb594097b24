//! Writes the pixels of one training sample.

use super::blend::blend;
use super::canvas::{Canvas, runs_inside};
use super::colour::Recolouring;
use super::render::Renderer;
use super::scene::Scene;
use super::warp::Matrix;
use crate::data::pixels::{with_simd, write_rgb};
use crate::geometry::Size;

/// A sample's place in a batch. Scenes are given in its frame, and are resized and flipped on the way.
pub struct Painter<'a> {
    pub rgb: &'a mut [u8],
    pub size: Size,
    /// The pixels from the start of one row to that of the next.
    pub pitch: usize,
    pub frame: Size,
    /// Left to right, and top to bottom.
    pub flips: [bool; 2],
}

impl Painter<'_> {
    /// `to_canvas` starts from the frame.
    fn renderer<'a>(&self, canvas: &'a Canvas, to_canvas: Matrix) -> Renderer<'a> {
        Renderer::new(canvas, to_canvas * Matrix::resizing(self.size, self.frame, self.flips), self.size.width)
    }

    /// Paints every pixel: a scene, with this share of a second one mixed in.
    pub fn fill(&mut self, scene: &Scene, mixed: Option<(&Scene, f64)>, recolouring: Option<Recolouring>) {
        let mut first = self.renderer(&scene.canvas, scene.warp.inverse);
        let mut second = mixed.map(|(scene, share)| (self.renderer(&scene.canvas, scene.warp.inverse), share));
        with_simd(
            #[inline(always)]
            || {
                for (y, out) in self.rgb.chunks_mut(self.pitch * 3).take(self.size.height).enumerate() {
                    let row = first.row(y);
                    if let Some((second, share)) = &mut second {
                        blend(row.as_flattened_mut(), second.row(y).as_flattened(), (*share * 256.0) as u16);
                    }
                    if let Some(recolouring) = recolouring {
                        recolouring.apply(row);
                    }
                    write_rgb(row, out);
                }
            },
        );
    }

    /// Paints the inside of an outline in the frame from a canvas.
    pub fn patch(&mut self, canvas: &Canvas, to_canvas: Matrix, outline: &[[f32; 2]], colours: Option<Recolouring>) {
        let mut renderer = self.renderer(canvas, to_canvas);
        let sides = [[self.frame.width, self.size.width], [self.frame.height, self.size.height]];
        let place = |point: &[f32; 2]| {
            [0, 1].map(|axis| {
                let [frame, own] = sides[axis].map(|side| side as f32);
                (if self.flips[axis] { frame - point[axis] } else { point[axis] }) * own / frame
            })
        };
        let runs = runs_inside(&outline.iter().map(place).collect::<Vec<_>>(), self.size);
        with_simd(
            #[inline(always)]
            || {
                for (y, run) in runs {
                    let (start, pixels) = (y * self.pitch + run.start, &mut renderer.row(y)[run]);
                    if let Some(colours) = colours {
                        colours.apply(pixels);
                    }
                    write_rgb(pixels, &mut self.rgb[start * 3..]);
                }
            },
        );
    }

    pub fn swap_red_and_blue(&mut self) {
        for row in self.rgb.chunks_mut(self.pitch * 3).take(self.size.height) {
            row.as_chunks_mut::<3>().0[..self.size.width].iter_mut().for_each(|colour| colour.swap(0, 2));
        }
    }
}
