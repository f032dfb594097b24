//! `labels.jpg`: how many labels each class has, and their shapes, places and sizes.

use image::RgbImage;

use super::canvas::{Align, Canvas, Pen, blank, class_colour, heat};
use super::chart::{Axis, Chart, Series};
use super::{Drawn, font};

/// Class, and normalised centre x, centre y, width and height.
type Label = (u32, [f32; 4]);

const BINS: usize = 40;
const SHAPES: usize = 500;

pub fn labels(labels: &[Label], names: &[String]) -> Drawn {
    let mut image = blank(1860, 1260);
    counts(&mut image, labels, names)?;
    let unit = |label| Axis::new(label, 0.0..1.0);
    let bare = || Axis { ticks: 0, ..unit("") };
    let charts = [
        ("Shapes", bare(), bare(), shapes(labels)),
        ("Centres", unit("x"), Axis::new("y", 1.0..0.0), density(labels, 0)),
        ("Sizes", unit("width"), unit("height"), density(labels, 2)),
    ];
    for (index, (title, x, y, series)) in charts.into_iter().enumerate() {
        let left = 120 + 610 * index as i32;
        Chart { title, x, y, series: vec![series], text_size: 22.0 }.draw(&mut image, [left, 690, left + 490, 1180])?;
    }
    Ok(image)
}

fn counts(image: &mut RgbImage, labels: &[Label], names: &[String]) -> Result<(), String> {
    let mut counts = vec![0_usize; names.len()];
    for (class, _) in labels {
        if let Some(count) = counts.get_mut(*class as usize) {
            *count += 1;
        }
    }
    // A few classes stand in the middle instead of growing bars as wide as the picture.
    let (classes, area @ [left, top, right, bottom]) = (counts.len() as f64, [120, 60, 1830, 460]);
    let (middle, span) = ((classes - 1.0) / 2.0, classes.max(6.0));
    let slot = (f64::from(right - left) / span) as i32;
    let named = slot >= 14;
    let range = middle - span / 2.0..middle + span / 2.0;
    let x = Axis {
        ticks: if named { 0 } else { 20 },
        whole_numbers: true,
        ..Axis::new(if named { "" } else { "class" }, range)
    };
    let highest = counts.iter().copied().max().unwrap_or(0).max(1) as f64;
    let y = Axis { whole_numbers: true, ..Axis::new("", 0.0..highest * 1.1) };
    let bar = |(class, &count): (usize, &usize)| {
        ([(class as f64 - 0.4, 0.0), (class as f64 + 0.4, count as f64)], class_colour(class))
    };
    let series = vec![Series::Boxes(counts.iter().enumerate().map(bar).collect(), true)];
    let chart = Chart { title: &format!("{} labels, by class", labels.len()), x, y, series, text_size: 22.0 };
    chart.draw(image, area)?;

    let size = (slot as f32 * 0.8).min(22.0);
    for (class, &count) in counts.iter().enumerate().filter(|_| named) {
        let (x, name) = (chart.x.pixel(class as f64, left, right), font::name_in(names, class));
        match slot >= 160 {
            true => image.write(&font::fit(&name, size, slot - 10), (x, bottom + 24), Pen::new(size, Align::Centre)),
            false => image.write(&font::fit(&name, size, 165), (x, bottom + 8), Pen::new(size, Align::End).upright()),
        }
        if slot >= 70 {
            let y = chart.y.pixel(count as f64, bottom, top) - 16;
            image.write(&count.to_string(), (x, y), Pen::new(18.0, Align::Centre));
        }
    }
    Ok(())
}

/// An even sample of the boxes, all on one centre.
fn shapes(labels: &[Label]) -> Series {
    let shape = |&(class, [.., width, height]): &Label| {
        let (x, y) = (f64::from(width) / 2.0, f64::from(height) / 2.0);
        ([(0.5 - x, 0.5 - y), (0.5 + x, 0.5 + y)], class_colour(class as usize))
    };
    Series::Boxes(labels.iter().step_by(labels.len().div_ceil(SHAPES).max(1)).map(shape).collect(), false)
}

/// A histogram over the two coordinates from `first` on.
fn density(labels: &[Label], first: usize) -> Series {
    let mut bins = vec![0_u32; BINS * BINS];
    let bin = |value: f32| ((value * BINS as f32) as usize).min(BINS - 1);
    for (_, xywh) in labels {
        bins[bin(xywh[first + 1]) * BINS + bin(xywh[first])] += 1;
    }
    let fullest = bins.iter().copied().max().unwrap_or(1) as f32;
    let cell = |(at, &count): (usize, &u32)| {
        let corner = |step: usize| ((at % BINS + step) as f64 / BINS as f64, (at / BINS + step) as f64 / BINS as f64);
        // The root and the floor keep a lone label visible beside a crowd.
        ([corner(0), corner(1)], heat(0.12 + 0.88 * (count as f32 / fullest).sqrt()))
    };
    Series::Boxes(bins.iter().enumerate().filter(|&(_, &count)| count > 0).map(cell).collect(), true)
}
