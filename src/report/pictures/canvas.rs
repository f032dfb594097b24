//! Colours, rectangles and text on an image. Whatever falls outside it is cut off.

use image::RgbImage;

use super::font;

pub type Colour = [u8; 3];

pub const WHITE: Colour = [255; 3];
pub const INK: Colour = [28, 35, 48];
pub const BLUE: Colour = [31, 104, 200];

/// Twenty colours that differ most from their neighbours in the list.
pub fn class_colour(class: usize) -> Colour {
    const COLOURS: [u32; 20] = [
        0xe5383b, 0x1f78e0, 0x21a849, 0xf59300, 0x9b4dde, 0x00b4c6, 0xf055b4, 0x9bb500, 0x9c5a28, 0x4a47b8, 0xff8a75,
        0x0b7a68, 0xd9b800, 0xa3125a, 0x6fb3ff, 0x5f7515, 0xc69bf5, 0x4fd6a0, 0xc24e00, 0x5d7390,
    ];
    let [_, colour @ ..] = COLOURS[class % COLOURS.len()].to_be_bytes();
    colour
}

/// From white at 0 to a deep blue at 1.
pub fn heat(share: f32) -> Colour {
    if share < 0.6 {
        mix(WHITE, [66, 146, 214], share / 0.6)
    } else {
        mix([66, 146, 214], [8, 48, 107], (share - 0.6) / 0.4)
    }
}

/// Black or white, whichever reads better on `background`.
pub fn ink_on(background: Colour) -> Colour {
    let [r, g, b] = background.map(f32::from);
    if 0.299 * r + 0.587 * g + 0.114 * b > 145.0 { [0; 3] } else { WHITE }
}

fn mix(from: Colour, to: Colour, share: f32) -> Colour {
    let channel = |c: usize| (f32::from(from[c]) * (1.0 - share) + f32::from(to[c]) * share + 0.5) as u8;
    [channel(0), channel(1), channel(2)]
}

pub fn blank(width: i32, height: i32) -> RgbImage {
    let (width, height) = (width.max(1) as u32, height.max(1) as u32);
    RgbImage::from_raw(width, height, vec![255; width as usize * height as usize * 3]).unwrap_or_default()
}

/// Left, top, right and bottom, the last two exclusive.
pub type Rect = [i32; 4];

/// Where a line of text lies from its anchor. It is always centred across its direction.
#[derive(Clone, Copy)]
pub enum Align {
    Start,
    Centre,
    End,
}

#[derive(Clone, Copy)]
pub struct Pen {
    /// The em, in pixels.
    pub size: f32,
    pub colour: Colour,
    pub align: Align,
    /// Reads from the bottom up.
    pub upright: bool,
}

impl Pen {
    pub fn new(size: f32, align: Align) -> Self {
        Self { size, colour: INK, align, upright: false }
    }

    pub fn upright(self) -> Self {
        Self { upright: true, ..self }
    }

    pub fn on(self, background: Colour) -> Self {
        Self { colour: ink_on(background), ..self }
    }
}

pub trait Canvas {
    fn fill_rect(&mut self, rect: Rect, colour: Colour);

    /// A line of `thickness` along the inside of `rect`.
    fn outline(&mut self, [left, top, right, bottom]: Rect, thickness: i32, colour: Colour) {
        self.fill_rect([left, top, right, top + thickness], colour);
        self.fill_rect([left, bottom - thickness, right, bottom], colour);
        self.fill_rect([left, top, left + thickness, bottom], colour);
        self.fill_rect([right - thickness, top, right, bottom], colour);
    }

    fn write(&mut self, text: &str, at: (i32, i32), pen: Pen);

    /// Copies `other`, which must fit, with its top left corner `at`.
    fn paste(&mut self, other: &RgbImage, at: (i32, i32));
}

impl Canvas for RgbImage {
    fn fill_rect(&mut self, [left, top, right, bottom]: Rect, colour: Colour) {
        let (width, height) = (self.width() as usize, self.height() as usize);
        let [left, right] = [left, right].map(|x| (x.max(0) as usize).min(width));
        let [top, bottom] = [top, bottom].map(|y| (y.max(0) as usize).min(height));
        let (line, pixels): (_, &mut [u8]) = (colour.repeat(right.saturating_sub(left)), self);
        for y in top..bottom {
            pixels[(y * width + left) * 3..][..line.len()].copy_from_slice(&line);
        }
    }

    fn write(&mut self, text: &str, (x, y): (i32, i32), pen: Pen) {
        let start = match pen.align {
            Align::Start => 0,
            Align::Centre => -font::width(text, pen.size) / 2,
            Align::End => -font::width(text, pen.size),
        };
        font::rasterize(text, pen.size, &mut |along, across, coverage| {
            let (x, y) = if pen.upright { (x + across, y - start - along) } else { (x + start + along, y + across) };
            if let Some(pixel) = self.get_pixel_mut_checked(x as u32, y as u32) {
                pixel.0 = mix(pixel.0, pen.colour, coverage.min(1.0));
            }
        });
    }

    fn paste(&mut self, other: &RgbImage, (x, y): (i32, i32)) {
        let width = self.width() as usize;
        let pixels: &mut [u8] = self;
        for (row, line) in other.chunks_exact(other.width() as usize * 3).enumerate() {
            pixels[((y as usize + row) * width + x as usize) * 3..][..line.len()].copy_from_slice(line);
        }
    }
}
