//! A tiny model that finds discs, squares and triangles, trained once for all the tests that need a model.

use std::sync::LazyLock;

use crate::harness::Scratch;

/// The bytes of its `best.mpk`. It was trained at 96 pixels.
pub static WEIGHTS: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let scratch = Scratch::new();
    let flags = "--data shapes.yaml --weights= --cfg tiny.yaml --hyp demo --optimizer AdamW --imgsz 96 --epochs 20 \
                 --device cpu --noval --noplots";
    scratch.run(&flags.split(' ').collect::<Vec<_>>()).succeeded();
    std::fs::read(scratch.path("runs/train/exp/weights/best.mpk")).unwrap()
});

/// A scratch folder with `n.mpk`: a like model that the first release trained, which remembers nothing of that.
pub fn with_released_model() -> Scratch {
    let scratch = Scratch::new();
    scratch.write("n.mpk", include_bytes!("../fixtures/released/run/weights/best.mpk"));
    scratch
}

/// The width and height of a [`picture`], which is neither square nor of the size that the model was trained at.
pub const SIZE: (u32, u32) = (288, 192);

#[derive(Clone, Copy)]
pub enum Shape {
    Disc = 0,
    Square = 1,
}

/// Shapes in the colours that the model knows, each with its left, top and side. Also returns their label rows.
pub fn picture(shapes: &[(Shape, [u32; 3])]) -> (image::RgbImage, String) {
    let (mut image, mut rows) = (image::RgbImage::from_pixel(SIZE.0, SIZE.1, image::Rgb([100; 3])), String::new());
    for &(shape, place) in shapes {
        let [left, top, side] = place.map(f64::from);
        let centre = [left + side / 2.0, top + side / 2.0];
        for (x, y, pixel) in image.enumerate_pixels_mut() {
            let [across, down] = [f64::from(x) + 0.5 - centre[0], f64::from(y) + 0.5 - centre[1]].map(f64::abs);
            let (distance, colour) = match shape {
                Shape::Disc => (across.hypot(down), [200, 50, 50]),
                Shape::Square => (across.max(down), [50, 190, 60]),
            };
            if distance <= side / 2.0 {
                *pixel = image::Rgb(colour);
            }
        }
        let [width, height] = [SIZE.0, SIZE.1].map(f64::from);
        rows += &format!(
            "{} {} {} {} {}\n",
            shape as u8,
            centre[0] / width,
            centre[1] / height,
            side / width,
            side / height
        );
    }
    (image, rows)
}
