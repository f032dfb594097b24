//! Copy-paste: adds to a mosaic the mirror images of some of its outlined objects.

use rand::RngExt;
use rand::seq::SliceRandom;

use super::canvas::Canvas;
use super::scene::Object;
use crate::geometry::Rect;

/// Nothing is pasted where it would hide this share of any box.
pub const MOST_HIDDEN: f32 = 0.3;

/// The largest share of any of `boxes` that `rect` covers.
pub fn most_hidden<S: Copy>(rect: Rect<S>, boxes: impl Iterator<Item = Rect<S>>) -> f32 {
    boxes.map(|other| rect.intersection(other) / (other.area() + 1e-7)).fold(0.0, f32::max)
}

/// Tries this share of the outlined objects, and pastes those that hide little, earlier copies included.
pub fn at_random(canvas: &mut Canvas, objects: &mut Vec<Object>, share: f64, rng: &mut impl RngExt) {
    let mut outlined: Vec<_> = (0..objects.len()).filter(|&index| !objects[index].outline.is_empty()).collect();
    outlined.shuffle(rng);
    for &index in outlined.iter().take(part(share, outlined.len())) {
        let (hidden, copy) = mirrored(canvas, &objects[index], objects);
        if hidden < MOST_HIDDEN {
            canvas.paste_mirrored(&copy.outline);
            objects.push(copy);
        }
    }
}

/// Of the copies that would hide little, pastes this share: those that hide least.
pub fn least_hiding(canvas: &mut Canvas, objects: &mut Vec<Object>, share: f64) {
    let outlined = objects.iter().filter(|object| share > 0.0 && !object.outline.is_empty());
    let copies = outlined.map(|object| mirrored(canvas, object, objects));
    let mut copies: Vec<_> = copies.filter(|(hidden, _)| *hidden < MOST_HIDDEN).collect();
    copies.sort_by(|a, b| a.0.total_cmp(&b.0));
    copies.truncate(part(share, copies.len()));
    for (_, copy) in copies {
        canvas.paste_mirrored(&copy.outline);
        objects.push(copy);
    }
}

pub fn part(share: f64, count: usize) -> usize {
    (share * count as f64).round_ties_even() as usize
}

/// The mirror image of an object, after the most that it would hide of any of `all`.
fn mirrored(canvas: &Canvas, object: &Object, all: &[Object]) -> (f32, Object) {
    let (width, Object { class, rect, outline }) = (canvas.size.width as f32, object);
    let rect = Rect::new(width - rect.x2, rect.y1, width - rect.x1, rect.y2);
    let outline = outline.iter().map(|&[x, y]| [width - x, y]).collect();
    (most_hidden(rect, all.iter().map(|other| other.rect)), Object { class: *class, rect, outline })
}
