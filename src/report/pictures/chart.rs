//! One pair of axes with its series. `plotters` chooses the ticks and draws the data; the text is ours, so that it
//! has the same fonts as the names.

use std::ops::Range;

use image::RgbImage;
use plotters::coord::ranged1d::Ranged;
use plotters::coord::types::RangedCoordf64;
use plotters::prelude::*;

use super::Drawn;
use super::canvas::{Align, Canvas, Colour, Pen, Rect, blank};
use crate::report::words;

/// The bitmap backend does not smooth wide lines, so the data is drawn this much larger and then shrunk.
const OVERSAMPLE: u32 = 2;
const GRID: RGBColor = RGBColor(228, 232, 238);
pub const FRAME: Colour = [150, 158, 172];

pub enum Series {
    /// Points, colour and width in pixels.
    Line(Vec<(f64, f64)>, Colour, f32),
    /// Points, colour and radius in pixels.
    Dots(Vec<(f64, f64)>, Colour, f32),
    /// Rectangles by two corners, filled or not.
    Boxes(Vec<([(f64, f64); 2], Colour)>, bool),
}

pub struct Axis<'a> {
    pub label: &'a str,
    pub range: Range<f64>,
    /// The most ticks. A range that runs backwards turns the axis round.
    pub ticks: usize,
    pub whole_numbers: bool,
}

impl<'a> Axis<'a> {
    pub fn new(label: &'a str, range: Range<f64>) -> Self {
        Self { label, range, ticks: 7, whole_numbers: false }
    }

    /// An axis that holds all the finite `values`, with a little room.
    pub fn around(label: &'a str, values: impl Iterator<Item = f64>) -> Self {
        let bounds = values.filter(|value| value.is_finite()).map(|value| (value, value));
        let (low, high) = bounds.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))).unwrap_or((0.0, 1.0));
        let room = match high.abs().max(low.abs()) {
            0.0 => 0.05,
            largest if high - low < largest * 1e-3 => largest * 0.1,
            _ => (high - low) * 0.05,
        };
        Self::new(label, low - room..high + room)
    }

    fn tick_values(&self) -> Vec<f64> {
        let ticks = RangedCoordf64::from(self.range.clone()).key_points(self.ticks).into_iter();
        // Steps that add up to zero leave rounding noise.
        let ticks =
            ticks.map(|tick| if tick.abs() < (self.range.end - self.range.start).abs() * 1e-9 { 0.0 } else { tick });
        ticks.filter(|tick| !self.whole_numbers || (tick - tick.round()).abs() < 1e-6).collect()
    }

    /// The pixel of `value`, on an axis drawn from pixel `from` to pixel `to`.
    pub fn pixel(&self, value: f64, from: i32, to: i32) -> i32 {
        from + ((value - self.range.start) / (self.range.end - self.range.start) * f64::from(to - from)).round() as i32
    }
}

pub struct Chart<'a> {
    pub title: &'a str,
    pub x: Axis<'a>,
    pub y: Axis<'a>,
    pub series: Vec<Series>,
    /// The em of the axes' labels, in pixels.
    pub text_size: f32,
}

impl Chart<'_> {
    /// Draws the data inside `area`, and the ticks, labels and title around it.
    pub fn draw(&self, image: &mut RgbImage, area: Rect) -> Result<(), String> {
        let [left, top, right, bottom] = area;
        image.paste(&self.data((right - left) as u32, (bottom - top) as u32)?, (left, top));
        image.outline(area, 1, FRAME);

        let (em, small) = (self.text_size as i32, self.text_size * 0.85);
        let number = |value| words::significant(value, 7);
        let ticks = self.x.tick_values();
        let needed = ticks.iter().map(|&tick| super::font::width(&number(tick), small) + em).sum::<i32>();
        for &tick in ticks.iter().step_by(if needed > right - left + em { 2 } else { 1 }) {
            image.write(&number(tick), (self.x.pixel(tick, left, right), bottom + em), Pen::new(small, Align::Centre));
        }
        let mut widest = 0;
        for tick in self.y.tick_values() {
            widest = widest.max(super::font::width(&number(tick), small));
            image.write(&number(tick), (left - em / 2, self.y.pixel(tick, bottom, top)), Pen::new(small, Align::End));
        }
        let (centre, pen) = (((left + right) / 2, (top + bottom) / 2), Pen::new(self.text_size, Align::Centre));
        image.write(self.x.label, (centre.0, bottom + em * 5 / 2), pen);
        image.write(self.y.label, (left - widest - em * 3 / 2, centre.1), pen.upright());
        image.write(self.title, (centre.0, top - em * 5 / 4), Pen::new(self.text_size * 1.15, Align::Centre));
        Ok(())
    }

    fn data(&self, width: u32, height: u32) -> Drawn {
        let size = (width * OVERSAMPLE, height * OVERSAMPLE);
        let mut large = blank(size.0 as i32, size.1 as i32);
        self.plot(BitMapBackend::with_buffer(&mut large, size)).map_err(|error| error.to_string())?;
        Ok(image::DynamicImage::from(large).thumbnail_exact(width, height).into_rgb8())
    }

    fn plot(&self, backend: BitMapBackend) -> Result<(), Box<dyn std::error::Error>> {
        let (root, x, y) = (backend.into_drawing_area(), self.x.range.clone(), self.y.range.clone());
        let chart = ChartBuilder::on(&root).build_cartesian_2d(x.clone(), y.clone())?;
        let area = chart.plotting_area();
        let columns = self.x.tick_values().into_iter().map(|at| vec![(at, y.start), (at, y.end)]);
        for line in columns.chain(self.y.tick_values().into_iter().map(|at| vec![(x.start, at), (x.end, at)])) {
            area.draw(&PathElement::new(line, GRID.stroke_width(OVERSAMPLE)))?;
        }
        let rgb = |&[r, g, b]: &Colour| RGBColor(r, g, b);
        let finite = |point: &&(f64, f64)| point.0.is_finite() && point.1.is_finite();
        let pixels = |points: &[(f64, f64)]| points.iter().filter(finite).map(|at| area.map_coordinate(at)).collect();
        for series in &self.series {
            match series {
                Series::Line(points, colour, width) => {
                    let width = (width * OVERSAMPLE as f32) as u32;
                    // Segment by segment: a whole path grows spikes at its sharp turns.
                    for segment in thinned(pixels(points)).windows(2) {
                        root.draw(&PathElement::new(segment, rgb(colour).stroke_width(width)))?;
                        root.draw(&Circle::new(segment[1], (width - 1) / 2, rgb(colour).filled()))?;
                    }
                }
                Series::Dots(points, colour, radius) => {
                    for at in pixels(points) as Vec<_> {
                        root.draw(&Circle::new(at, (radius * OVERSAMPLE as f32) as u32, rgb(colour).filled()))?;
                    }
                }
                Series::Boxes(boxes, filled) => {
                    for (corners, colour) in boxes {
                        let style = ShapeStyle { color: rgb(colour).into(), filled: *filled, stroke_width: 1 };
                        area.draw(&Rectangle::new(*corners, style))?;
                    }
                }
            }
        }
        Ok(root.present()?)
    }
}

/// Drops points within a few pixels of the one before, which would only draw the rounding of their positions.
fn thinned(mut points: Vec<(i32, i32)>) -> Vec<(i32, i32)> {
    let last = points.last().copied();
    points.dedup_by(|next, kept| (next.0 - kept.0).abs().max((next.1 - kept.1).abs()) < 8);
    points.extend(last.filter(|last| points.last() != Some(last)));
    points
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_passes_through_its_points_and_skips_those_that_are_not_numbers() {
        let line = Series::Line(vec![(0.0, 8.0), (0.5, f64::NAN), (1.0, 8.0)], [200, 0, 0], 4.0);
        let (x, y) = (Axis::new("", 0.0..1.0), Axis::new("", 0.0..10.0));
        let mut image = blank(100, 100);
        Chart { title: "", x, y, series: vec![line], text_size: 10.0 }.draw(&mut image, [0, 0, 100, 100]).unwrap();
        assert_eq!(image.get_pixel(50, 20).0, [200, 0, 0]);
        assert_eq!(image.get_pixel(50, 70).0, [255; 3]);
    }

    #[test]
    fn an_axis_has_ticks_whatever_its_values() {
        for values in [&[][..], &[0.0], &[3.0, 3.0], &[f64::NAN], &[1e-30, 2e-30], &[1.0, 1.0 + 1e-15], &[-1e30, 1e30]]
        {
            assert!(!Axis::around("", values.iter().copied()).tick_values().is_empty(), "{values:?}");
        }
    }
}
