//! Lays out one warped picture, a mosaic or a single image, and loads only as much of each image as shows.

use rand::RngExt;
use rand::seq::SliceRandom;

use super::Augment;
use super::canvas::{Canvas, OnCanvas};
use super::warp::Warp;
use crate::data::ImageSource;
use crate::data::pixels::{Bitmap, Decoder, Filter};
use crate::geometry::{Input, Label, Letterbox, Rect, Size};

/// A copy is not pasted if it would hide this share of any box.
const MOST_HIDDEN: f32 = 0.3;

pub struct Scene<'a> {
    pub canvas: Canvas<'a>,
    pub warp: Warp,
    pub labels: Vec<Label<Input>>,
}

/// A label on a mosaic's canvas.
struct Object {
    class: u32,
    rect: Rect<OnCanvas>,
    /// Empty for a plain box.
    outline: Vec<[f32; 2]>,
}

impl<'a> Scene<'a> {
    /// One letterboxed image. If it cannot be read, the scene is a grey background.
    pub fn single(
        source: &ImageSource,
        sample: usize,
        frame: Size,
        augment: &Augment,
        rng: &mut impl RngExt,
        decoder: &mut Decoder,
        [loaded, resized, ..]: &'a mut [Bitmap; 4],
    ) -> Self {
        let mut scene =
            Self { canvas: Canvas::new(frame), warp: Warp::draw(frame, frame, augment, rng), labels: Vec::new() };
        if source.load(sample, usize::MAX, decoder, loaded) {
            let sample = &source.split.samples[sample];
            let letterbox = Letterbox::for_training(sample.size, loaded.size, frame);
            if letterbox.resized != loaded.size {
                decoder.resizer.resize(loaded, letterbox.resized, Filter::Bilinear, resized);
                std::mem::swap(loaded, resized);
            }
            scene.canvas.place(loaded, letterbox.offset().map(|offset| offset as isize));
            for &Label { rect, class } in &sample.labels {
                scene.labels.extend(scene.warp.label(letterbox.to_input(rect), &[]).map(|rect| Label { rect, class }));
            }
        }
        scene
    }

    /// The sample and three others around a random point. An image that cannot be read leaves its quarter grey.
    pub fn mosaic(
        source: &ImageSource,
        sample: usize,
        augment: &Augment,
        rng: &mut impl RngExt,
        decoder: &mut Decoder,
        bitmaps: &'a mut [Bitmap; 4],
    ) -> Self {
        let side = source.imgsz;
        let mut canvas = Canvas::new(Size::square(2 * side));
        let warp = Warp::draw(canvas.size, Size::square(side), augment, rng);
        let [x, y] = [(); 2].map(|()| rng.random_range(side / 2..side * 3 / 2) as isize);
        let mut members = [sample; 4];
        members[1..].fill_with(|| rng.random_range(0..source.split.samples.len()));
        members.shuffle(rng);

        let (window, limit, mut objects) = (warp.window::<OnCanvas>(), 2.0 * side as f32, Vec::new());
        let may_paste =
            augment.copy_paste > 0.0 && members.iter().any(|&member| !source.split.samples[member].polygons.is_empty());
        for (quarter, (member, bitmap)) in members.into_iter().zip(bitmaps).enumerate() {
            let size = source.size(member);
            let left = if quarter % 2 == 0 { x - size.width as isize } else { x };
            let top = if quarter < 2 { y - size.height as isize } else { y };
            let covered = Rect::new(
                left as f32,
                top as f32,
                (left + size.width as isize) as f32,
                (top + size.height as isize) as f32,
            );
            // A pasted copy can bring into view what lies to either side of the window.
            let shows = may_paste || window.intersection(covered) > 0.0;
            let rows = (window.y2.min(limit) - covered.y1).ceil().max(1.0) as usize;
            if !shows || !source.load(member, rows, decoder, bitmap) {
                continue;
            }
            canvas.place(bitmap, [left, top]);
            let to_x = |x: f32| (covered.x1 + x * covered.width()).clamp(0.0, limit);
            let to_y = |y: f32| (covered.y1 + y * covered.height()).clamp(0.0, limit);
            let sample = &source.split.samples[member];
            objects.extend(sample.labels.iter().enumerate().map(|(index, label)| {
                let outline = sample.polygons.get(index).into_iter().flatten().map(|&[x, y]| [to_x(x), to_y(y)]);
                Object { class: label.class, rect: label.rect.map(to_x, to_y), outline: outline.collect() }
            }));
        }
        copy_paste(&mut canvas, &mut objects, augment.copy_paste, rng);
        let label =
            |object: &Object| Some(Label { rect: warp.label(object.rect, &object.outline)?, class: object.class });
        Self { labels: objects.iter().filter_map(label).collect(), canvas, warp }
    }
}

/// Tries this share of the outlined objects, and adds the mirror image of those that hide little.
fn copy_paste(canvas: &mut Canvas, objects: &mut Vec<Object>, share: f64, rng: &mut impl RngExt) {
    let mut outlined: Vec<_> = (0..objects.len()).filter(|&index| !objects[index].outline.is_empty()).collect();
    outlined.shuffle(rng);
    let width = canvas.size.width as f32;
    for &index in outlined.iter().take((share * outlined.len() as f64).round_ties_even() as usize) {
        let Object { class, rect, ref outline } = objects[index];
        let rect = Rect::new(width - rect.x2, rect.y1, width - rect.x1, rect.y2);
        if objects.iter().all(|other| rect.intersection(other.rect) / (other.rect.area() + 1e-7) < MOST_HIDDEN) {
            let outline: Vec<_> = outline.iter().map(|&[x, y]| [width - x, y]).collect();
            canvas.paste_mirrored(&outline);
            objects.push(Object { class, rect, outline });
        }
    }
}
