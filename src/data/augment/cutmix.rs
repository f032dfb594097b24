//! Cutmix: a rectangle in which a sample has no label shows a second sample.

use rand::RngExt;
use rand::seq::IndexedRandom;

use super::colour::Recolouring;
use super::paint::Painter;
use super::scene::{Buffers, Stage};
use crate::geometry::{Input, Label, Rect, Size};

const TRIES: usize = 3;
/// A label of the second sample stays if this share of it is in the rectangle.
const LEAST_INSIDE: f32 = 0.1;

impl Stage<'_> {
    /// Does nothing if no rectangle is free, or if the second sample has no label there.
    pub fn cutmix(
        &mut self,
        mosaic: bool,
        recolouring: Option<Recolouring>,
        buffers: &mut Buffers,
        painter: &mut Painter,
        labels: &mut Vec<Label<Input>>,
    ) {
        let areas = [(); TRIES].map(|()| area(self.frame, &mut self.rng));
        let is_free = |area: &Rect<Input>| labels.iter().all(|label| label.rect.intersection(*area) == 0.0);
        let free: Vec<_> = areas.into_iter().filter(is_free).collect();
        let Some(&area) = free.choose(&mut self.rng) else { return };
        let (second, before) = (self.partner(mosaic, buffers), labels.len());
        let inside = |label: &&Label<Input>| label.rect.intersection(area) >= LEAST_INSIDE * label.rect.area();
        let [x1, y1, x2, y2] = area.corners();
        labels.extend(
            second.labels.iter().filter(inside).map(|label| Label {
                rect: label.rect.map(|x| x.clamp(x1, x2), |y| y.clamp(y1, y2)),
                class: label.class,
            }),
        );
        if labels.len() > before {
            painter.patch(&second.canvas, second.warp.inverse, &[[x1, y1], [x2, y1], [x2, y2], [x1, y2]], recolouring);
        }
    }
}

/// Around a random pixel, a random share of the frame's area in the frame's shape, clipped to it.
fn area(frame: Size, rng: &mut impl RngExt) -> Rect<Input> {
    let share = rng.random::<f64>().sqrt();
    let [[x1, x2], [y1, y2]] = [frame.width, frame.height].map(|side| {
        let (centre, half) = (rng.random_range(0..side), (side as f64 * share) as usize / 2);
        [centre.saturating_sub(half) as f32, (centre + half).min(side) as f32]
    });
    Rect::new(x1, y1, x2, y2)
}
