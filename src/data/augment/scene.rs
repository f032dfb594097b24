//! Lays out one warped picture, a mosaic or a single image, and loads only as much of each image as shows.

use rand::RngExt;
use rand::rngs::ChaCha8Rng;

use super::canvas::{Canvas, OnCanvas};
use super::layout::{self, Member};
use super::warp::Warp;
use super::{Augment, copy_paste, happens};
use crate::data::ImageSource;
use crate::data::pipeline::Rules;
use crate::data::source::Reader;
use crate::geometry::{Input, Label, Letterbox, Rect, Size};

/// Room for those of a scene's images that are not in a cache.
pub type Buffers = [Vec<u8>; 9];

/// An image that cannot be read leaves its part of a scene grey.
pub struct Scene<'a> {
    pub canvas: Canvas<'a>,
    pub warp: Warp,
    pub labels: Vec<Label<Input>>,
}

/// A label on a mosaic's canvas.
pub struct Object {
    pub class: u32,
    pub rect: Rect<OnCanvas>,
    /// Empty for a plain box.
    pub outline: Vec<[f32; 2]>,
}

/// What the scenes of one training sample are made from.
pub struct Stage<'a> {
    pub source: &'a ImageSource,
    pub augment: &'a Augment,
    pub rules: Rules,
    /// The size that scenes are warped to.
    pub frame: Size,
    pub reader: &'a mut Reader,
    pub rng: ChaCha8Rng,
}

impl<'a: 'b, 'b> Stage<'a> {
    pub fn scene(&mut self, sample: usize, mosaic: bool, buffers: &'b mut Buffers) -> Scene<'b> {
        if mosaic { self.mosaic(sample, buffers) } else { self.single(sample, &mut buffers[0]) }
    }

    /// The scene of a random sample, to be mixed with one that is a `mosaic` or not.
    pub fn partner(&mut self, mosaic: bool, buffers: &'b mut Buffers) -> Scene<'b> {
        let sample = self.random_sample();
        let mosaic = if self.rules.mixes_single_images { happens(&mut self.rng, self.augment.mosaic) } else { mosaic };
        self.scene(sample, mosaic, buffers)
    }

    pub fn random_sample(&mut self) -> usize {
        self.rng.random_range(0..self.source.split.samples.len())
    }

    fn single(&mut self, sample: usize, buffer: &'b mut Vec<u8>) -> Scene<'b> {
        let (known, loaded) = (&self.source.split.samples[sample], self.source.size(sample));
        let mut canvas = Canvas::new(if self.rules.letterboxes_single_images { self.frame } else { loaded });
        let warp = Warp::draw(canvas.size, self.frame, self.augment, &mut self.rng);
        let (letterbox, mut labels) = (Letterbox::for_training(known.size, loaded, canvas.size), Vec::new());
        if let Some(picture) = self.source.load_at(sample, letterbox.resized, self.reader, buffer) {
            canvas.place(picture, letterbox.offset().map(|offset| offset as isize));
            for &Label { rect, class } in &known.labels {
                labels.extend(warp.label(letterbox.to_input(rect), &[]).map(|rect| Label { rect, class }));
            }
        }
        Scene { canvas, warp, labels }
    }

    pub fn layout(&mut self, sample: usize) -> Vec<Member> {
        match self.rules.mosaics_of_nine > 0.0 && happens(&mut self.rng, self.rules.mosaics_of_nine) {
            true => layout::nine(self.source, sample, &mut self.rng),
            false => layout::four(self.source, sample, self.rules.shuffles_quarters, &mut self.rng),
        }
    }

    fn mosaic(&mut self, sample: usize, buffers: &'b mut Buffers) -> Scene<'b> {
        let mut canvas = Canvas::new(Size::square(2 * self.source.imgsz));
        let warp = Warp::draw(canvas.size, self.frame, self.augment, &mut self.rng);
        let (source, members) = (self.source, self.layout(sample));
        let (window, limit, mut objects) = (warp.window::<OnCanvas>(), canvas.size.height as f32, Vec::new());
        let outlined = |member: &Member| !source.split.samples[member.sample].polygons.is_empty();
        let may_paste = self.augment.copy_paste > 0.0 && members.iter().any(outlined);
        for (member, buffer) in members.iter().zip(buffers) {
            // A pasted copy can bring into view what lies to either side of the window.
            let shows = may_paste || window.intersection(member.rect()) > 0.0;
            let rows = (window.y2.min(limit) - member.rect().y1).ceil().max(1.0) as usize;
            // One that does not show is still read for the cache, which is then full after one epoch.
            if (shows || source.store.awaits(member.sample))
                && let Some(picture) = source.load(member.sample, rows, self.reader, buffer)
                && shows
            {
                canvas.place(picture, member.corner);
                objects.extend(objects_of(source, member));
            }
        }
        match self.rules.pastes_least_hiding {
            true => copy_paste::least_hiding(&mut canvas, &mut objects, self.augment.copy_paste),
            false => copy_paste::at_random(&mut canvas, &mut objects, self.augment.copy_paste, &mut self.rng),
        }
        let label =
            |object: &Object| Some(Label { rect: warp.label(object.rect, &object.outline)?, class: object.class });
        Scene { labels: objects.iter().filter_map(label).collect(), canvas, warp }
    }
}

/// The labels of one image of a mosaic, clipped to the canvas.
pub fn objects_of<'a>(source: &'a ImageSource, member: &Member) -> impl Iterator<Item = Object> + use<'a> {
    let (sample, covered, limit) = (&source.split.samples[member.sample], member.rect(), 2.0 * source.imgsz as f32);
    let to_x = move |x: f32| (covered.x1 + x * covered.width()).clamp(0.0, limit);
    let to_y = move |y: f32| (covered.y1 + y * covered.height()).clamp(0.0, limit);
    sample.labels.iter().enumerate().map(move |(index, label)| {
        let outline = sample.polygons.get(index).into_iter().flatten().map(|&[x, y]| [to_x(x), to_y(y)]);
        Object { class: label.class, rect: label.rect.map(to_x, to_y), outline: outline.collect() }
    })
}
