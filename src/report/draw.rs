//! Boxes and captions on photos.

use image::RgbImage;

/// A box to draw, in the picture's pixels.
#[derive(Clone, Debug)]
pub struct BoxMark {
    /// Left, top, right, bottom.
    pub xyxy: [f32; 4],
    /// Picks the colour.
    pub class: usize,
    pub caption: Option<String>,
}

/// Draws `marks`, the first on top, with lines `thickness` pixels wide.
pub fn draw_boxes(_image: &mut RgbImage, _marks: &[BoxMark], _thickness: u32) {}
