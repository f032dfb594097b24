//! Boxes, IoU, letterboxing and NMS. A box carries its space in its type.

mod letterbox;
mod nms;

use std::marker::PhantomData;

pub use letterbox::Letterbox;
pub use nms::{Kept, NmsSettings, nms};

/// The space of fractions of an image's width and height.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Normalised {}

/// The space of pixels of the upright image, at the size it has on disk.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Original {}

/// The space of pixels of the network's input.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Input {}

/// The size of an image, in pixels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Size {
    pub width: usize,
    pub height: usize,
}

impl Size {
    pub const fn new(width: usize, height: usize) -> Self {
        Self { width, height }
    }

    pub const fn square(side: usize) -> Self {
        Self::new(side, side)
    }

    pub const fn area(self) -> usize {
        self.width * self.height
    }

    /// The size at which the loader holds this image: its long side scaled to `imgsz`.
    /// Truncation can give `imgsz - 1`, which is kept for parity.
    pub fn with_long_side(self, imgsz: usize) -> Self {
        let ratio = imgsz as f64 / self.width.max(self.height) as f64;
        let scale = |side: usize| ((side as f64 * ratio) as usize).max(1);
        Self::new(scale(self.width), scale(self.height))
    }
}

/// A box by its corners, in the space `S`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rect<S> {
    pub x1: f32,
    pub y1: f32,
    pub x2: f32,
    pub y2: f32,
    space: PhantomData<S>,
}

impl<S: Copy> Rect<S> {
    pub const fn new(x1: f32, y1: f32, x2: f32, y2: f32) -> Self {
        Self { x1, y1, x2, y2, space: PhantomData }
    }

    /// From centre x, centre y, width and height.
    pub fn from_xywh([x, y, width, height]: [f32; 4]) -> Self {
        Self::new(x - width / 2.0, y - height / 2.0, x + width / 2.0, y + height / 2.0)
    }

    /// The bounds of some points, if there are any.
    pub fn around(points: impl IntoIterator<Item = [f32; 2]>) -> Option<Self> {
        let join = |a: Self, b: Self| Self::new(a.x1.min(b.x1), a.y1.min(b.y1), a.x2.max(b.x2), a.y2.max(b.y2));
        points.into_iter().map(|[x, y]| Self::new(x, y, x, y)).reduce(join)
    }

    /// Centre x, centre y, width and height.
    pub fn xywh(self) -> [f32; 4] {
        [(self.x1 + self.x2) / 2.0, (self.y1 + self.y2) / 2.0, self.width(), self.height()]
    }

    pub fn corners(self) -> [f32; 4] {
        [self.x1, self.y1, self.x2, self.y2]
    }

    pub fn width(self) -> f32 {
        self.x2 - self.x1
    }

    pub fn height(self) -> f32 {
        self.y2 - self.y1
    }

    pub fn area(self) -> f32 {
        self.width() * self.height()
    }

    /// The area that both boxes cover.
    pub fn intersection(self, other: Self) -> f32 {
        let width = self.x2.min(other.x2) - self.x1.max(other.x1);
        let height = self.y2.min(other.y2) - self.y1.max(other.y1);
        width.max(0.0) * height.max(0.0)
    }

    /// Intersection over union, with 1e-7 added to the union as in YOLOv5's matching.
    pub fn iou(self, other: Self) -> f32 {
        let shared = self.intersection(other);
        shared / (self.area() + other.area() - shared + 1e-7)
    }

    /// Limited to `0..=width` and `0..=height`.
    pub fn clipped(self, width: f32, height: f32) -> Self {
        self.map(|x| x.clamp(0.0, width), |y| y.clamp(0.0, height))
    }

    /// Limited to an image of `size`.
    pub fn within(self, size: Size) -> Self {
        self.clipped(size.width as f32, size.height as f32)
    }

    /// Kept just inside an image of `size`, so that its centre falls in a cell of every grid.
    pub fn inside(self, size: Size) -> Self {
        self.clipped(size.width as f32 - 0.001, size.height as f32 - 0.001)
    }

    /// The same box in another space, given an increasing map for each axis.
    pub fn map<T: Copy>(self, x: impl Fn(f32) -> f32, y: impl Fn(f32) -> f32) -> Rect<T> {
        Rect::new(x(self.x1), y(self.y1), x(self.x2), y(self.y2))
    }

    /// As fractions of an image of `size`.
    pub fn normalised(self, size: Size) -> Rect<Normalised> {
        self.map(|x| x / size.width as f32, |y| y / size.height as f32)
    }
}

/// A true box.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Label<S> {
    pub rect: Rect<S>,
    pub class: u32,
}

/// A predicted box.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Detection<S> {
    pub rect: Rect<S>,
    /// Objectness times class probability.
    pub score: f32,
    pub class: u32,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn iou_is_shared_area_over_joint_area() {
        let a = Rect::<Input>::new(0.0, 0.0, 4.0, 2.0);
        assert_eq!(a.iou(Rect::new(2.0, 0.0, 6.0, 2.0)), 1.0 / 3.0);
        assert_eq!(a.iou(Rect::new(5.0, 3.0, 6.0, 4.0)), 0.0);
    }

    #[test]
    fn the_loaded_size_is_truncated_even_on_the_long_side() {
        assert_eq!(Size::new(500, 333).with_long_side(640), Size::new(640, 426));
        assert_eq!(Size::new(77, 77).with_long_side(640), Size::square(639));
    }
}
