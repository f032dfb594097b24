//! Boxes and captions on photos, alone or in a grid.

use image::imageops::FilterType;
use image::{DynamicImage, RgbImage};

use super::canvas::{Align, Canvas, Colour, Pen, Rect, blank, class_colour};
use super::font;
use crate::metrics::results::{Mark, Picture};
use crate::net::batch::Batch;
use crate::report::words;

const GRID_IMAGES: usize = 16;
const GRID_SIDE: usize = 1920;
/// Smaller images are enlarged to this, so that captions do not hide them.
const SMALLEST_SIDE: usize = 320;

/// A box to draw, in the picture's pixels.
#[derive(Clone, Copy, Debug)]
pub struct BoxMark<'a> {
    /// Left, top, right, bottom.
    pub xyxy: [f32; 4],
    /// Picks the colour.
    pub class: usize,
    /// The caption has whichever of these two are given.
    pub name: Option<&'a str>,
    pub confidence: Option<f32>,
}

/// Draws `marks`, the first on top, with lines `thickness` pixels wide and captions in proportion.
pub fn draw_boxes(image: &mut RgbImage, marks: &[BoxMark], thickness: u32) {
    let thickness = thickness.clamp(1, 200) as i32;
    let styled: Vec<_> = marks.iter().map(|mark| (*mark, class_colour(mark.class), thickness)).collect();
    draw_styled(image, &styled, (thickness as f32 * 6.0).max(12.0), Crowded::Stack);
}

/// What becomes of a caption that an earlier one would partly cover.
#[derive(PartialEq)]
enum Crowded {
    Stack,
    LeaveOut,
}

/// Takes each mark with its colour and thickness.
fn draw_styled(image: &mut RgbImage, marks: &[(BoxMark, Colour, i32)], text_size: f32, crowded: Crowded) {
    let (width, height) = (image.width() as i32, image.height() as i32);
    let rect = |mark: &BoxMark, thickness: i32| -> Rect {
        let [left, top, right, bottom] = mark.xyxy.map(|value| value.round() as i32);
        let x = |value: i32, shift: i32| value.saturating_add(shift).clamp(0, width);
        let y = |value: i32, shift: i32| value.saturating_add(shift).clamp(0, height);
        let out = thickness / 2;
        [x(left, -out), y(top, -out), x(right, out), y(bottom, out)]
    };
    for (mark, colour, thickness) in marks.iter().rev() {
        image.outline(rect(mark, *thickness), *thickness, *colour);
    }
    let (margin, mut captions) = ((text_size / 5.0) as i32, Vec::<(Rect, String, Colour)>::new());
    for (mark, colour, thickness) in marks {
        let name =
            mark.name.map(|name| font::fit(&font::class_name(name, mark.class), text_size, text_size as i32 * 16));
        let parts: Vec<_> = name.into_iter().chain(mark.confidence.map(|value| format!("{value:.2}"))).collect();
        let text = parts.join(" ");
        let size = (font::width(&text, text_size) + 2 * margin, (text_size * 1.3) as i32);
        let tag = tag(rect(mark, *thickness), size, width);
        let touches = |other: &Rect| (0..2).all(|axis| tag[axis] < other[axis + 2] && other[axis] < tag[axis + 2]);
        if !text.is_empty() && (crowded == Crowded::Stack || !captions.iter().any(|(other, ..)| touches(other))) {
            captions.push((tag, text, *colour));
        }
    }
    // Captions come after all boxes, so that no line crosses one.
    for (tag @ [left, top, _, bottom], text, colour) in captions.into_iter().rev() {
        image.fill_rect(tag, colour);
        image.write(&text, (left + margin, (top + bottom) / 2 - 1), Pen::new(text_size, Align::Start).on(colour));
    }
}

/// A caption's place: above the box's corner, or below it where there is no room.
fn tag([left, top, ..]: Rect, (width, height): (i32, i32), image_width: i32) -> Rect {
    let (left, top) = (left.min(image_width - width).max(0), if top >= height { top - height } else { top });
    [left, top, left + width, top + height]
}

/// An image resized for display, and the factor that takes its boxes along.
fn resized(pixels: &[u8], width: usize, height: usize, largest_side: usize) -> (RgbImage, f32) {
    let image = RgbImage::from_raw(width as u32, height as u32, pixels.to_vec()).unwrap_or_default();
    let side = width.max(height).max(1);
    let scale = side.max(SMALLEST_SIDE).min(largest_side) as f32 / side as f32;
    let [width, height] = [width, height].map(|side| ((side as f32 * scale).round() as u32).max(1));
    (DynamicImage::from(image).resize_exact(width, height, FilterType::Triangle).into_rgb8(), scale)
}

fn scaled<'a>(mark: &Mark, scale: f32, names: &'a [String]) -> BoxMark<'a> {
    let name = Some(names.get(mark.class).map_or("", String::as_str));
    BoxMark { xyxy: mark.xyxy.map(|value| value * scale), class: mark.class, name, confidence: mark.confidence }
}

fn columns(count: usize) -> usize {
    (count as f32).sqrt().ceil().max(1.0) as usize
}

fn grid(tiles: &[RgbImage]) -> RgbImage {
    const GAP: i32 = 4;
    let columns = columns(tiles.len());
    let largest = |side: fn(&RgbImage) -> u32| tiles.iter().map(side).max().unwrap_or(0) as i32 + GAP;
    let (width, height) = (largest(RgbImage::width), largest(RgbImage::height));
    let mut image = blank(columns as i32 * width - GAP, tiles.len().div_ceil(columns) as i32 * height - GAP);
    for (index, tile) in tiles.iter().enumerate() {
        image.paste(tile, ((index % columns) as i32 * width, (index / columns) as i32 * height));
    }
    image
}

/// `train_batchN.jpg`: a batch as the network sees it.
pub fn training_batch(batch: &Batch, names: &[String]) -> RgbImage {
    let (width, height, count) = (batch.images.width, batch.images.height, batch.images.count.min(GRID_IMAGES));
    let tile = |(index, pixels): (usize, &[u8])| {
        let (mut tile, scale) = resized(pixels, width, height, GRID_SIDE / columns(count));
        let marks = batch.targets.iter().filter(|target| target.image as usize == index).map(|target| {
            let ([x, y, w, h], width, height) = (target.xywh, width as f32, height as f32);
            let xyxy = [(x - w / 2.0) * width, (y - h / 2.0) * height, (x + w / 2.0) * width, (y + h / 2.0) * height];
            scaled(&Mark { xyxy, class: target.class as usize, confidence: None, matched: true }, scale, names)
        });
        draw_boxes(&mut tile, &marks.collect::<Vec<_>>(), 2);
        tile
    };
    grid(&batch.images.pixels.chunks_exact(width * height * 3).take(count).enumerate().map(tile).collect::<Vec<_>>())
}

/// `val_batchN_labels.jpg`, or with `detections` `val_batchN_pred.jpg`.
pub fn validation_batch(pictures: &[Picture], detections: bool, names: &[String]) -> RgbImage {
    let pictures = &pictures[..pictures.len().min(GRID_IMAGES)];
    let tile = |picture: &Picture| {
        const STRIP: i32 = 20;
        let largest_side = GRID_SIDE / columns(pictures.len());
        let (mut photo, scale) = resized(&picture.pixels, picture.width, picture.height, largest_side);
        let marks = if detections { &picture.detections } else { &picture.labels };
        draw_boxes(&mut photo, &marks.iter().map(|mark| scaled(mark, scale, names)).collect::<Vec<_>>(), 2);

        let width = photo.width() as i32;
        let mut tile = blank(width, photo.height() as i32 + STRIP);
        tile.paste(&photo, (0, STRIP));
        let name = words::printable(&picture.path.file_name().unwrap_or_default().to_string_lossy());
        tile.write(&font::fit(&name, 13.0, width - 4), (2, STRIP / 2), Pen::new(13.0, Align::Start));
        tile
    };
    grid(&pictures.iter().map(tile).collect::<Vec<_>>())
}

/// Missed labels in yellow and false alarms in red, over the right detections in thin blue.
pub fn mistakes(picture: &Picture, names: &[String]) -> RgbImage {
    let (mut image, scale) = resized(&picture.pixels, picture.width, picture.height, 640);
    let wrong = |mark: &Mark, colour| (!mark.matched).then(|| (scaled(mark, scale, names), colour, 2));
    let missed = picture.labels.iter().filter_map(|mark| wrong(mark, [255, 214, 0]));
    let false_alarms = picture.detections.iter().filter_map(|mark| wrong(mark, [220, 30, 40]));
    let right = picture.detections.iter().filter(|mark| mark.matched);
    let right =
        right.map(|mark| (BoxMark { name: None, confidence: None, ..scaled(mark, scale, names) }, [0, 150, 255], 1));
    // The worst images are the crowded ones, where a caption for every box would hide the photo.
    draw_styled(&mut image, &false_alarms.chain(missed).chain(right).collect::<Vec<_>>(), 13.0, Crowded::LeaveOut);
    image
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::net::batch::{Images, Target};

    fn mark(xyxy: [f32; 4], name: Option<&str>) -> BoxMark<'_> {
        BoxMark { xyxy, class: 1, name, confidence: None }
    }

    #[test]
    fn a_box_is_drawn_on_its_edges_with_its_caption_above() {
        let drawn = |name| {
            let mut image = RgbImage::new(80, 80);
            draw_boxes(&mut image, &[mark([10.0, 30.0, 60.0, 70.0], name)], 2);
            [(10, 50), (60, 50), (35, 70), (35, 50), (12, 50), (10, 20)]
                .map(|(x, y)| image.get_pixel(x, y).0 == class_colour(1))
        };
        assert_eq!(drawn(None), [true, true, true, false, false, false]);
        assert_eq!(drawn(Some("cat")), [true, true, true, false, false, true]);
    }

    #[test]
    fn a_caption_in_the_way_of_an_earlier_one_can_be_left_out() {
        let second_is_shown = |left: f32, crowded| {
            let marks = [(10.0, [9, 0, 0]), (left, [0, 9, 0])];
            let marks = marks.map(|(left, colour)| (mark([left, 30.0, 150.0, 70.0], Some("kitten")), colour, 1));
            let mut image = RgbImage::new(160, 80);
            draw_styled(&mut image, &marks, 12.0, crowded);
            (0..160).any(|x| image.get_pixel(x, 29).0 == [0, 9, 0])
        };
        assert!(second_is_shown(20.0, Crowded::Stack) && second_is_shown(90.0, Crowded::LeaveOut));
        assert!(!second_is_shown(20.0, Crowded::LeaveOut));
    }

    #[test]
    fn boxes_beyond_the_picture_are_cut_to_it() {
        let mut image = RgbImage::new(20, 20);
        let marks = [mark([f32::NAN; 4], None), mark([-1e30, -1e30, f32::INFINITY, 1e30], Some("far too wide a name"))];
        draw_boxes(&mut image, &marks, 3);
        assert_eq!(image.get_pixel(19, 19).0, class_colour(1));
    }

    #[test]
    fn each_label_lands_on_its_own_image() {
        let images = Images { count: 2, height: 160, width: 320, pixels: vec![0; 2 * 160 * 320 * 3] };
        let batch = Batch { images, targets: vec![Target { image: 1, class: 2, xywh: [0.5, 0.5, 0.5, 0.5] }] };
        let image = training_batch(&batch, &[]);
        assert_eq!(image.dimensions(), (644, 160));
        assert_eq!([80, 404].map(|x| image.get_pixel(x, 80).0), [[0; 3], class_colour(2)]);
    }
}
