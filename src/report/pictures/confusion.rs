//! `confusion_matrix.png`.

use image::RgbImage;

use super::canvas::{Align, Canvas, Pen, blank, heat};
use super::chart::FRAME;
use super::font;
use crate::metrics::results::Confusion;

/// The matrix's longest side, in pixels. With more classes than that, neighbours share a pixel.
const MAX_EXTENT: i32 = 2400;

/// Each column, a true class, as shares of its sum. The largest come last, so that they are drawn on top.
fn shares(confusion: &Confusion) -> Vec<(usize, usize, u32, f32)> {
    let mut sums = vec![0; confusion.classes + 1];
    confusion.counts.iter().for_each(|(&(_, truth), count)| sums[truth] += count);
    let cells = confusion.counts.iter().filter(|&(_, &count)| count > 0);
    let mut shares: Vec<_> = cells
        .map(|(&(predicted, truth), &count)| (predicted, truth, count, count as f32 / sums[truth] as f32))
        .collect();
    shares.sort_by(|a, b| a.3.total_cmp(&b.3));
    shares
}

pub fn confusion(confusion: &Confusion, names: &[String]) -> RgbImage {
    let side = confusion.classes as i32 + 1;
    // Cells shrink to the height of legible text, and below it only when the picture would be too large.
    let cell = (720 / side).max(if side <= 30 { 44 } else { 20 }).min(MAX_EXTENT / side).max(1);
    let per_cell = (side + MAX_EXTENT - 1) / MAX_EXTENT;
    let offset = |class: i32| class / per_cell * cell;
    let text_size = (cell as f32 * 0.75).clamp(14.0, 22.0);
    let labelled_every = (16 + cell - 1) / cell * per_cell;
    let label = |class: i32| match class + 1 < side {
        true => font::fit(&font::name_in(names, class as usize), text_size, 240),
        false => "background".to_owned(),
    };
    let labels: Vec<_> = (0..side).rev().step_by(labelled_every as usize).map(|class| (class, label(class))).collect();
    let widest = labels.iter().map(|(_, text)| font::width(text, text_size)).max().unwrap_or(0);
    let upright = widest > cell - 8;

    let (left, top) = (widest + 80, 70);
    let (right, bottom) = (left + offset(side - 1) + cell, top + offset(side - 1) + cell);
    let mut image = blank(right + 130, bottom + 80 + if upright { widest } else { 24 });
    for (predicted, truth, count, share) in shares(confusion) {
        let (x, y, colour) = (left + offset(truth as i32), top + offset(predicted as i32), heat(share));
        image.fill_rect([x, y, x + cell, y + cell], colour);
        let (x, y) = (x + cell / 2, y + cell / 2);
        let pen = Pen::new((cell as f32 / 3.0).min(26.0), Align::Centre).on(colour);
        if cell >= 80 {
            image.write(&format!("{share:.2}"), (x, y - 12), pen);
            image.write(&format!("({count})"), (x, y + 18), Pen { size: 18.0, ..pen });
        } else if cell >= 44 && share >= 0.005 {
            image.write(&format!("{share:.2}"), (x, y), pen);
        }
    }
    // Rules lead the eye from a cell to its labels.
    for line in (0..=side).filter(|_| cell >= 10) {
        let (x, y, rule) = (left + line * cell, top + line * cell, [228, 232, 238]);
        image.fill_rect([x, top, x + 1, bottom], rule);
        image.fill_rect([left, y, right, y + 1], rule);
    }
    image.outline([left, top, right + 1, bottom + 1], 1, FRAME);

    for (class, text) in &labels {
        let (middle, pen) = (offset(*class) + cell / 2, Pen::new(text_size, Align::End));
        image.write(text, (left - 10, top + middle), pen);
        match upright {
            true => image.write(text, (left + middle, bottom + 10), pen.upright()),
            false => image.write(text, (left + middle, bottom + 24), Pen::new(text_size, Align::Centre)),
        }
    }
    let pen = Pen::new(26.0, Align::Centre);
    image.write(
        &format!("Shares of each true class, at confidence {}", confusion.confidence),
        ((left + right) / 2, 36),
        pen,
    );
    image.write("True", ((left + right) / 2, image.height() as i32 - 32), pen);
    image.write("Predicted", (30, (top + bottom) / 2), pen.upright());
    scale(&mut image, right + 30, top, bottom);
    image
}

fn scale(image: &mut RgbImage, left: i32, top: i32, bottom: i32) {
    for y in top..bottom {
        image.fill_rect([left, y, left + 28, y + 1], heat((bottom - y) as f32 / (bottom - top) as f32));
    }
    image.outline([left, top, left + 28, bottom + 1], 1, FRAME);
    for step in 0..=5 {
        let y = bottom - (bottom - top) * step / 5;
        image.write(&format!("{:.1}", step as f32 / 5.0), (left + 38, y), Pen::new(20.0, Align::Start));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_are_of_the_true_class() {
        // Three found, one missed and two false alarms.
        let confusion =
            Confusion { classes: 1, confidence: 0.25, counts: [((0, 0), 3), ((0, 1), 2), ((1, 0), 1)].into() };
        assert_eq!(shares(&confusion), [(1, 0, 1, 0.25), (0, 0, 3, 0.75), (0, 1, 2, 1.0)]);
    }

    #[test]
    fn any_number_of_classes_fits_in_a_picture_of_ordinary_size() {
        for classes in [1000, 50_000] {
            let image =
                confusion(&Confusion { classes, confidence: 0.25, counts: [((classes, classes - 1), 1)].into() }, &[]);
            assert!(image.width() < 2800 && image.height() < 2800);
        }
    }
}
