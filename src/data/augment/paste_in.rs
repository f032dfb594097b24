//! Paste-in: outlined objects from other images are resized and painted over a finished sample.

use rand::RngExt;
use rand::seq::{IndexedRandom, SliceRandom};

use super::canvas::{Canvas, OnCanvas, runs_inside};
use super::copy_paste::{MOST_HIDDEN, most_hidden, part};
use super::happens;
use super::layout::{self, Member};
use super::paint::Painter;
use super::scene::{Object, Stage, objects_of};
use super::warp::Matrix;
use crate::geometry::{Input, Label, Rect, Size};

/// Pieces are collected until there are this many.
const STOCK: usize = 30;
/// The longest side of a slot as a share of the frame's, and the number of tries with it.
const TRIES: [(f64, usize); 5] = [(0.75, 2), (0.5, 4), (0.25, 4), (0.125, 4), (0.0625, 6)];
const SKIPPED_TRIES: f64 = 0.2;
/// A slot's sides, a pasted piece's sides and its mask must have more pixels than these.
const SLOT_SIDE: f32 = 20.0;
const PIECE_SIDE: f32 = 10.0;
const MASK_AREA: usize = 20;

/// An object of an unwarped mosaic, with its box in whole pixels. Its image is read only if it is pasted.
struct Piece {
    member: Member,
    object: Object,
}

impl Stage<'_> {
    pub fn paste_in(&mut self, buffer: &mut Vec<u8>, painter: &mut Painter, labels: &mut Vec<Label<Input>>) {
        let pieces = self.collect_pieces();
        for share in TRIES.into_iter().flat_map(|(share, count)| std::iter::repeat_n(share, count)) {
            let Some(piece) = pieces.choose(&mut self.rng) else { return };
            let slot = slot(self.frame, share, &mut self.rng);
            if !happens(&mut self.rng, SKIPPED_TRIES)
                && slot.width().min(slot.height()) > SLOT_SIDE
                && most_hidden(slot, labels.iter().map(|label| label.rect)) < MOST_HIDDEN
            {
                labels.extend(self.paste(piece, slot, buffer, painter));
            }
        }
    }

    /// Half of the outlined objects of one random mosaic after another. None if the first gives none.
    fn collect_pieces(&mut self) -> Vec<Piece> {
        let (source, mut pieces) = (self.source, Vec::new());
        loop {
            let members = layout::four(source, self.random_sample(), false, &mut self.rng);
            let all = members.iter().flat_map(|member| objects_of(source, member).map(|object| (*member, object)));
            let mut outlined: Vec<_> = all.filter(|(_, object)| !object.outline.is_empty()).collect();
            outlined.shuffle(&mut self.rng);
            outlined.truncate(part(0.5, outlined.len()));
            for (member, object) in outlined {
                let rect: Rect<OnCanvas> = object.rect.map(f32::trunc, f32::trunc);
                if rect.area() > 0.0 {
                    pieces.push(Piece { member, object: Object { rect, ..object } });
                }
            }
            if pieces.is_empty() || pieces.len() >= STOCK {
                return pieces;
            }
        }
    }

    /// Paints a piece from the slot's top left corner, as large as fits, unless that is too small.
    fn paste(
        &mut self,
        Piece { member, object }: &Piece,
        slot: Rect<Input>,
        buffer: &mut Vec<u8>,
        painter: &mut Painter,
    ) -> Option<Label<Input>> {
        let from = object.rect;
        let ratio = (slot.width() / from.width()).min(slot.height() / from.height());
        let [width, height] = [from.width(), from.height()].map(|side| (side * ratio).trunc());
        let rect = Rect::new(slot.x1, slot.y1, slot.x1 + width, slot.y1 + height);
        let place = |&[x, y]: &[f32; 2]| {
            let [across, down] = [(x - from.x1) / from.width(), (y - from.y1) / from.height()].map(|at| at.min(1.0));
            [rect.x1 + across * width, rect.y1 + down * height]
        };
        let outline: Vec<_> = object.outline.iter().map(place).collect();
        let mask: usize = runs_inside(&outline, self.frame).iter().map(|(_, run)| run.len()).sum();
        if width.min(height) <= PIECE_SIDE || mask <= MASK_AREA {
            return None;
        }
        let mut canvas = Canvas::new(Size::square(2 * self.source.imgsz));
        canvas.place(self.source.load(member.sample, usize::MAX, self.reader, buffer)?, member.corner);
        painter.patch(&canvas, Matrix::between(rect, from), &outline, None);
        Some(Label { rect, class: object.class })
    }
}

/// A rectangle around a random point, with sides of up to this share of the frame's.
fn slot(frame: Size, share: f64, rng: &mut impl RngExt) -> Rect<Input> {
    let [[x1, x2], [y1, y2]] = [frame.width, frame.height].map(|side| {
        let length = rng.random_range(1..=((share * side as f64) as usize).max(1));
        let start = rng.random_range(0..=side).saturating_sub(length / 2);
        [start as f32, (start + length).min(side) as f32]
    });
    Rect::new(x1, y1, x2, y2)
}
