//! Contact sheets: parts of many images in a grid, each with its boxes and a caption.

use image::RgbImage;
use image::imageops::{crop_imm, thumbnail};

use super::canvas::{Align, Canvas, Pen, blank, class_colour};
use super::font;

/// The most tiles on a sheet.
pub const SHEET_TILES: usize = COLUMNS * 6;
const COLUMNS: usize = 8;
const SIDE: i32 = 160;
const GAP: i32 = 8;
/// The height of a caption's line.
const LINE: i32 = 15;
const TITLE: i32 = 40;
/// How much of its surroundings a box is shown with, as a share of its longer side.
const MARGIN: f32 = 0.2;

/// The part of `image` around `area` (left, top, right, bottom), with these boxes in their classes' colours.
pub fn tile(image: &RgbImage, area: [f32; 4], boxes: &[([f32; 4], usize)]) -> RgbImage {
    let margin = (MARGIN * (area[2] - area[0]).max(area[3] - area[1])).max(4.0);
    let span = |from: f32, to: f32, length: u32| {
        let start = ((from - margin) as u32).min(length - 1);
        (start, ((to + margin).ceil() as u32).clamp(start + 1, length) - start)
    };
    let ((left, width), (top, height)) =
        (span(area[0], area[2], image.width()), span(area[1], area[3], image.height()));
    let scale = SIDE as f32 / width.max(height) as f32;
    let [across, down] = [width, height].map(|side| ((side as f32 * scale) as u32).clamp(1, SIDE as u32));
    let mut tile = thumbnail(&*crop_imm(image, left, top, width, height), across, down);
    for &([x1, y1, x2, y2], class) in boxes {
        let place = |value: f32, start: u32| ((value - start as f32) * scale).round() as i32;
        tile.outline([place(x1, left), place(y1, top), place(x2, left), place(y2, top)], 2, class_colour(class));
    }
    tile
}

/// Tiles from [`tile`], each with two lines of caption.
pub fn contact_sheet(title: &str, tiles: &[(RgbImage, [String; 2])]) -> RgbImage {
    let (across, down) = (SIDE + GAP, SIDE + 2 * LINE + GAP);
    let width = GAP + across * tiles.len().clamp(4, COLUMNS) as i32;
    let mut sheet = blank(width, TITLE + down * tiles.len().div_ceil(COLUMNS) as i32);
    sheet.write(&font::fit(title, 18.0, width - 2 * GAP), (GAP, TITLE / 2), Pen::new(18.0, Align::Start));
    for (index, (tile, caption)) in tiles.iter().enumerate() {
        let (x, y) = (GAP + across * (index % COLUMNS) as i32, TITLE + down * (index / COLUMNS) as i32);
        sheet.paste(tile, (x + (SIDE - tile.width() as i32) / 2, y + (SIDE - tile.height() as i32) / 2));
        for (line, text) in (0..).zip(caption) {
            sheet.write(
                &ending(text),
                (x + SIDE / 2, y + SIDE + LINE * line + LINE / 2),
                Pen::new(11.0, Align::Centre),
            );
        }
    }
    sheet
}

/// As much of a caption's end as fits: file names differ there.
fn ending(caption: &str) -> String {
    let mut cuts =
        caption.char_indices().map(|(start, _)| format!("{}{}", if start > 0 { "…" } else { "" }, &caption[start..]));
    cuts.find(|cut| font::width(cut, 11.0) <= SIDE).unwrap_or_default()
}
