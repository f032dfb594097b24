//! A generated dataset of discs, squares and triangles, easy enough to learn in minutes on a CPU.

use std::fmt::Write;
use std::path::{Path, PathBuf};

use image::{Rgb, RgbImage};
use rand::RngExt;

use super::{Stream, datasets_dir, random};
use crate::error::{Error, Result};
use crate::geometry::{Input, Rect, Size};

const DESCRIPTION: &str = "train: images/train\nval: images/val\nnames: [disc, square, triangle]\n";
const COLOURS: [[u8; 3]; 3] = [[200, 50, 50], [50, 190, 60], [60, 90, 210]];

/// The description of the demonstration's dataset, which is written on first use.
pub(super) fn demo() -> Result<PathBuf> {
    let (parent, folder) = (datasets_dir(), datasets_dir().join("shapes"));
    let description = folder.join("data.yaml");
    if !description.is_file() {
        // It appears whole or not at all, even if several processes start at once.
        let draft = std::fs::create_dir_all(&parent).and_then(|()| tempfile::tempdir_in(&parent));
        let draft = draft.map_err(|cause| Error::writing(&parent, cause))?;
        write_shapes(&draft.path().join("shapes"), 256, 64, 96)?;
        if let (Err(cause), false) = (std::fs::rename(draft.path().join("shapes"), &folder), description.is_file()) {
            return Err(Error::writing(&folder, cause));
        }
    }
    Ok(description)
}

/// Writes this many training and validation images with sides of `side` pixels, and returns the path of the data.yaml.
pub fn write_shapes(folder: &Path, train: usize, val: usize, side: usize) -> Result<PathBuf> {
    let write = |path: PathBuf, text: &str| std::fs::write(&path, text).map_err(|cause| Error::writing(&path, cause));
    for (number, (split, count)) in [("train", train), ("val", val)].into_iter().enumerate() {
        let [images, labels] = ["images", "labels"].map(|kind| folder.join(kind).join(split));
        for path in [&images, &labels] {
            std::fs::create_dir_all(path).map_err(|cause| Error::writing(path, cause))?;
        }
        for index in 0..count {
            let (image, rows) = picture(side, &mut random(0, Stream::Shapes, number, index));
            let path = images.join(format!("{index:04}.png"));
            image.save(&path).map_err(|cause| Error::writing(&path, cause))?;
            write(labels.join(format!("{index:04}.txt")), &rows)?;
        }
    }
    write(folder.join("data.yaml"), DESCRIPTION)?;
    Ok(folder.join("data.yaml"))
}

/// One to three shapes that do not touch, on a noisy background, and their label rows.
fn picture(side: usize, rng: &mut impl RngExt) -> (RgbImage, String) {
    let shade = rng.random_range(30..200u8);
    let mut image = RgbImage::from_fn(side as u32, side as u32, |_, _| Rgb([shade + rng.random_range(0..24u8); 3]));
    let (mut placed, mut rows) = (Vec::<Rect<Input>>::new(), String::new());
    for _ in 0..3 {
        let (class, length) = (rng.random_range(0..COLOURS.len()), rng.random_range(side / 5..=side / 2));
        let [left, top] = [(); 2].map(|()| rng.random_range(0..=side - length));
        let rect = Rect::new(left as f32, top as f32, (left + length) as f32, (top + length) as f32);
        if placed.iter().any(|other| other.intersection(rect) > 0.0) {
            continue;
        }
        let colour = Rgb(COLOURS[class].map(|channel| channel - 30 + rng.random_range(0..60u8)));
        for (x, y) in (0..length).flat_map(|y| (0..length).map(move |x| (x, y))) {
            // From -1 to 1 across the box.
            let [u, v] = [x, y].map(|offset| (2 * offset + 1) as f32 / length as f32 - 1.0);
            if [u * u + v * v <= 1.0, true, 2.0 * u.abs() <= v + 1.0 + 2.0 / length as f32][class] {
                image.put_pixel((left + x) as u32, (top + y) as u32, colour);
            }
        }
        let [x, y, width, height] = rect.normalised(Size::square(side)).xywh();
        let _ = writeln!(rows, "{class} {x:.6} {y:.6} {width:.6} {height:.6}");
        placed.push(rect);
    }
    (image, rows)
}
