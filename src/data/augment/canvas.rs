//! The grey surface on which images lie before they are warped. It is never drawn, only looked up.

use std::ops::Range;

use super::blend::Pair;
use crate::data::pixels::GREY;
use crate::data::source::{Colour, Picture};
use crate::geometry::Size;

/// The space of pixels of the canvas.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OnCanvas {}

/// A rectangle of the canvas that shows one image. No two overlap.
struct Tile<'a> {
    picture: Picture<'a>,
    /// Where the image starts.
    left: isize,
    top: isize,
    /// The columns and rows of the canvas that it covers.
    columns: Range<isize>,
    rows: Range<isize>,
}

impl Tile<'_> {
    /// Also the third column, into which a pair reaches.
    #[inline(always)]
    fn holds_square(&self, x: isize, y: isize) -> bool {
        x >= self.columns.start && x + 2 < self.columns.end && y >= self.rows.start && y + 1 < self.rows.end
    }

    /// Copies the squares at these corners for as long as it holds them, and returns their number.
    #[inline(never)]
    fn squares(&self, [columns, rows]: [&[i32]; 2], [upper, lower]: [&mut [Pair]; 2]) -> usize {
        let (bytes, pitch) = (self.picture.pixels.as_flattened(), 3 * self.picture.size.width);
        let first = (self.rows.start - self.top) as usize * pitch + 3 * (self.columns.start - self.left) as usize;
        let (upper_bytes, lower_bytes) = (&bytes[first..bytes.len() - pitch], &bytes[first + pitch..]);
        let (left, top, width, height) =
            (self.columns.start, self.rows.start, self.columns.len() - 2, self.rows.len() - 1);
        for (done, (((&x, &y), upper), lower)) in columns.iter().zip(rows).zip(upper).zip(lower).enumerate() {
            // What lies before the tile wraps to a large number.
            let (x, y) = ((x as isize - left) as usize, (y as isize - top) as usize);
            if x >= width || y >= height {
                return done;
            }
            let at = y * pitch + 3 * x;
            upper.copy_from_slice(&upper_bytes[at..at + 8]);
            lower.copy_from_slice(&lower_bytes[at..at + 8]);
        }
        columns.len()
    }

    #[inline(always)]
    fn touches_square(&self, x: isize, y: isize) -> bool {
        x + 1 >= self.columns.start && x < self.columns.end && y + 1 >= self.rows.start && y < self.rows.end
    }

    #[inline(always)]
    fn run(&self, y: isize, columns: Range<isize>) -> &[Colour] {
        &self.picture.row((y - self.top) as usize)
            [(columns.start - self.left) as usize..(columns.end - self.left) as usize]
    }

    /// The parts of it that `cover` leaves. Some may be empty.
    fn beside(self, cover: &Tile) -> Vec<Self> {
        let (columns, rows) = (shared(&self.columns, &cover.columns), shared(&self.rows, &cover.rows));
        if columns.is_empty() || rows.is_empty() {
            return vec![self];
        }
        let parts = [
            (self.columns.clone(), self.rows.start..rows.start),
            (self.columns.clone(), rows.end..self.rows.end),
            (self.columns.start..columns.start, rows.clone()),
            (columns.end..self.columns.end, rows),
        ];
        parts.map(|(columns, rows)| Self { columns, rows, ..self }).into()
    }
}

#[inline(always)]
fn shared(a: &Range<isize>, b: &Range<isize>) -> Range<isize> {
    a.start.max(b.start)..a.end.min(b.end)
}

/// The rows and columns of the pixels, in an image of `size`, whose centres lie inside an outline.
pub fn runs_inside(outline: &[[f32; 2]], size: Size) -> Vec<(usize, Range<usize>)> {
    // Where the edges cross the centre line of each row.
    let mut crossings = Vec::new();
    for (&[x1, y1], &[x2, y2]) in outline.iter().zip(outline.iter().cycle().skip(1)) {
        let row = |y: f32| ((y - 0.5).ceil() as usize).min(size.height);
        let column = |y: usize| (x1 + (x2 - x1) * (y as f32 + 0.5 - y1) / (y2 - y1)).round() as usize;
        crossings.extend((row(y1.min(y2))..row(y1.max(y2))).map(|y| (y, column(y).min(size.width))));
    }
    crossings.sort_unstable();
    crossings.as_chunks().0.iter().map(|&[(y, start), (_, end)]| (y, start..end)).collect()
}

pub struct Canvas<'a> {
    pub size: Size,
    tiles: Vec<Tile<'a>>,
    /// For each row, the runs that show their mirror image. Empty if nothing was pasted.
    pasted: Vec<Vec<Range<isize>>>,
}

impl<'a> Canvas<'a> {
    pub fn new(size: Size) -> Self {
        Self { size, tiles: Vec::new(), pasted: Vec::new() }
    }

    /// Lays an image over whatever is there.
    pub fn place(&mut self, picture: Picture<'a>, [left, top]: [isize; 2]) {
        let cover = |start: isize, length, limit| shared(&(start..start + length as isize), &(0..limit as isize));
        let (columns, rows) =
            (cover(left, picture.size.width, self.size.width), cover(top, picture.size.height, self.size.height));
        let new = Tile { picture, left, top, columns, rows };
        self.tiles = self.tiles.drain(..).flat_map(|tile| tile.beside(&new)).collect();
        self.tiles.push(new);
        self.tiles.retain(|tile| !tile.columns.is_empty() && !tile.rows.is_empty());
    }

    /// Makes the inside of `outline` show what lies opposite, across the vertical centre line.
    pub fn paste_mirrored(&mut self, outline: &[[f32; 2]]) {
        self.pasted.resize(self.size.height, Vec::new());
        for (y, run) in runs_inside(outline, self.size) {
            self.pasted[y].push(run.start as isize..run.end as isize);
        }
    }

    #[inline(always)]
    fn pasted_in(&self, y: isize) -> &[Range<isize>] {
        self.pasted.get(y as usize).map_or(&[], Vec::as_slice)
    }

    /// Copies row `y`, from column `start` on. Both may lie outside the canvas.
    #[inline(always)]
    pub fn row(&self, y: isize, start: isize, out: &mut [Colour]) {
        self.unpasted_row(y, start, out);
        for run in self.pasted_in(y) {
            let Range { start: from, end: to } = shared(run, &(start..start + out.len() as isize));
            if from < to {
                let part = &mut out[(from - start) as usize..(to - start) as usize];
                self.unpasted_row(y, self.size.width as isize - to, part);
                part.reverse();
            }
        }
    }

    #[inline(always)]
    fn unpasted_row(&self, y: isize, start: isize, out: &mut [Colour]) {
        out.as_flattened_mut().fill(GREY[0]);
        for tile in &self.tiles {
            let Range { start: from, end: to } = shared(&tile.columns, &(start..start + out.len() as isize));
            if from < to && tile.rows.contains(&y) {
                out[(from - start) as usize..(to - start) as usize].copy_from_slice(tile.run(y, from..to));
            }
        }
    }

    /// For each column and row, the two by two pixels that start there.
    #[inline(always)]
    pub fn squares(&self, [columns, rows]: &[Vec<i32>; 2], [upper, lower]: &mut [Vec<Pair>; 2]) {
        let corner = |index: usize| (columns[index] as isize, rows[index] as isize);
        let mut done = 0;
        while done < columns.len() {
            let (x, y) = corner(done);
            // Neighbours mostly lie in the same tile, so it is looked for once for all of them.
            if let Some(tile) = self.tiles.iter().find(|tile| tile.holds_square(x, y)) {
                done += tile.squares([&columns[done..], &rows[done..]], [&mut upper[done..], &mut lower[done..]]);
                continue;
            }
            [upper[done], lower[done]] = match self.tiles.iter().any(|tile| tile.touches_square(x, y)) {
                true => self.square(x, y),
                false => [[GREY[0]; 8]; 2],
            };
            done += 1;
        }
        if !self.pasted.is_empty() {
            for index in 0..columns.len() {
                let (x, y) = corner(index);
                if self.pasted_near(x, y) || self.pasted_near(x, y + 1) {
                    [upper[index], lower[index]] = self.square(x, y);
                }
            }
        }
    }

    fn square(&self, x: isize, y: isize) -> [Pair; 2] {
        [y, y + 1].map(|y| {
            let mut pair = [0; 8];
            self.row(y, x, pair.as_chunks_mut().0);
            pair
        })
    }

    #[inline(always)]
    fn pasted_near(&self, x: isize, y: isize) -> bool {
        self.pasted_in(y).iter().any(|run| x + 1 >= run.start && x < run.end)
    }
}
