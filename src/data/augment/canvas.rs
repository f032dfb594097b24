//! The grey surface on which images lie before they are warped. It is never drawn, only looked up.

use std::ops::Range;

use crate::data::pixels::{Bitmap, GREY, Pixel};
use crate::geometry::Size;

/// The space of pixels of the canvas.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OnCanvas {}

/// An image on the canvas. No two overlap.
pub struct Tile<'a> {
    bitmap: &'a Bitmap,
    left: isize,
    top: isize,
    /// The columns and rows of the canvas that it covers.
    columns: Range<isize>,
    rows: Range<isize>,
}

impl Tile<'_> {
    #[inline(always)]
    fn holds_square(&self, x: isize, y: isize) -> bool {
        x >= self.columns.start && x + 1 < self.columns.end && y >= self.rows.start && y + 1 < self.rows.end
    }

    #[inline(always)]
    fn touches_square(&self, x: isize, y: isize) -> bool {
        x + 1 >= self.columns.start && x < self.columns.end && y + 1 >= self.rows.start && y < self.rows.end
    }

    #[inline(always)]
    fn run(&self, y: isize, columns: Range<isize>) -> &[Pixel] {
        &self.bitmap.row((y - self.top) as usize)
            [(columns.start - self.left) as usize..(columns.end - self.left) as usize]
    }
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

    pub fn place(&mut self, bitmap: &'a Bitmap, [left, top]: [isize; 2]) {
        let cover =
            |start: isize, length: usize, limit: usize| start.max(0)..(start + length as isize).min(limit as isize);
        let (columns, rows) =
            (cover(left, bitmap.size.width, self.size.width), cover(top, bitmap.size.height, self.size.height));
        self.tiles.push(Tile { bitmap, left, top, columns, rows });
    }

    /// Makes the inside of `outline` show what lies opposite, across the vertical centre line.
    pub fn paste_mirrored(&mut self, outline: &[[f32; 2]]) {
        self.pasted.resize(self.size.height, Vec::new());
        // Where the edges cross the centre line of each row.
        let mut crossings = Vec::new();
        for (&[x1, y1], &[x2, y2]) in outline.iter().zip(outline.iter().cycle().skip(1)) {
            let row = |y: f32| ((y - 0.5).ceil() as usize).min(self.size.height);
            let column = |y: usize| (x1 + (x2 - x1) * (y as f32 + 0.5 - y1) / (y2 - y1)).round() as isize;
            crossings
                .extend((row(y1.min(y2))..row(y1.max(y2))).map(|y| (y, column(y).clamp(0, self.size.width as isize))));
        }
        crossings.sort_unstable();
        for &[(y, start), (_, end)] in crossings.as_chunks().0 {
            self.pasted[y].push(start..end);
        }
    }

    #[inline(always)]
    fn pasted_in(&self, y: isize) -> &[Range<isize>] {
        self.pasted.get(y as usize).map_or(&[], Vec::as_slice)
    }

    /// Copies row `y`, from column `start` on. Both may lie outside the canvas.
    #[inline(always)]
    pub fn row(&self, y: isize, start: isize, out: &mut [Pixel]) {
        self.unpasted_row(y, start, out);
        for run in self.pasted_in(y) {
            let (from, to) = (run.start.max(start), run.end.min(start + out.len() as isize));
            if from < to {
                let part = &mut out[(from - start) as usize..(to - start) as usize];
                self.unpasted_row(y, self.size.width as isize - to, part);
                part.reverse();
            }
        }
    }

    #[inline(always)]
    fn unpasted_row(&self, y: isize, start: isize, out: &mut [Pixel]) {
        out.fill(GREY);
        for tile in &self.tiles {
            let (from, to) = (tile.columns.start.max(start), tile.columns.end.min(start + out.len() as isize));
            if from < to && tile.rows.contains(&y) {
                out[(from - start) as usize..(to - start) as usize].copy_from_slice(tile.run(y, from..to));
            }
        }
    }

    /// For each column and row in `corners`, the two by two pixels that start there.
    #[inline(always)]
    pub fn squares(&self, corners: &[[i32; 2]], upper: &mut [[Pixel; 2]], lower: &mut [[Pixel; 2]]) {
        let mut done = 0;
        while let Some(&[x, y]) = corners.get(done) {
            let (x, y) = (x as isize, y as isize);
            // Neighbours mostly lie in the same tile, so it is looked for once for all of them.
            if let Some(tile) = self.tiles.iter().find(|tile| tile.holds_square(x, y) && !self.pasted_near(y)) {
                let (pixels, width) = (tile.bitmap.pixels(), tile.bitmap.size.width);
                for ((&[x, y], upper), lower) in corners[done..].iter().zip(&mut upper[done..]).zip(&mut lower[done..])
                {
                    let (x, y) = (x as isize, y as isize);
                    if !tile.holds_square(x, y) || self.pasted_near(y) {
                        break;
                    }
                    let square = &pixels[(y - tile.top) as usize * width + (x - tile.left) as usize..][..width + 2];
                    upper.copy_from_slice(&square[..2]);
                    lower.copy_from_slice(&square[width..][..2]);
                    done += 1;
                }
                continue;
            }
            if self.pasted_near(y) || self.tiles.iter().any(|tile| tile.touches_square(x, y)) {
                self.row(y, x, &mut upper[done]);
                self.row(y + 1, x, &mut lower[done]);
            } else {
                (upper[done], lower[done]) = ([GREY; 2], [GREY; 2]);
            }
            done += 1;
        }
    }

    #[inline(always)]
    fn pasted_near(&self, y: isize) -> bool {
        !self.pasted.is_empty() && (!self.pasted_in(y).is_empty() || !self.pasted_in(y + 1).is_empty())
    }
}
