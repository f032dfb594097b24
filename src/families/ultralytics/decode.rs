//! Turns the head's logits into boxes and scores.

use crate::families::Decoder;
use crate::families::criteria::{least_logit, sigmoid_from};
use crate::net::gate::{Cells, Gate};

/// How one set of towers predicts.
#[derive(Clone, Copy, Debug)]
pub struct Points {
    pub strides: [usize; 3],
    /// Logits for each side of a box. With several, the side's distance is the mean of their softmax.
    pub bins: usize,
    pub classes: usize,
    pub one_to_one: bool,
}

impl Points {
    /// The box that a cell's logits stand for: centre and size, in pixels.
    pub fn predicted(&self, level: usize, [x, y]: [usize; 2], logits: &[f32]) -> [f32; 4] {
        let [left, top, right, bottom] = std::array::from_fn(|side| match logits[side * self.bins..][..self.bins] {
            [distance] => distance,
            ref bins => {
                let largest = bins.iter().copied().fold(f32::MIN, f32::max);
                let weights = bins.iter().map(|logit| (logit - largest).exp()).enumerate();
                let (moment, total) =
                    weights.fold((0.0, 0.0), |(moment, total), (bin, it)| (moment + bin as f32 * it, total + it));
                moment / total
            }
        });
        let cells =
            [x as f32 + 0.5 + (right - left) / 2.0, y as f32 + 0.5 + (bottom - top) / 2.0, left + right, top + bottom];
        cells.map(|value| value * self.strides[level] as f32)
    }
}

impl Decoder for Points {
    fn levels(&self) -> usize {
        self.strides.len()
    }

    /// Rows are ordered by y and x. Their objectness is 1.
    fn decode_cells(&self, level: usize, outputs: &[Cells], least: f32) -> Vec<f32> {
        let (boxes, scores) = (outputs[2 * level].rows(4 * self.bins), outputs[2 * level + 1].rows(self.classes));
        let (least, mut rows) = (least_logit(least), Vec::new());
        for ((cell, sides), (_, logits)) in boxes.zip(scores) {
            if logits.iter().any(|&logit| logit >= least) {
                rows.extend(self.predicted(level, cell, sides));
                rows.push(1.0);
                rows.extend(logits.iter().map(|&logit| sigmoid_from(least, logit)));
            }
        }
        rows
    }

    fn gate(&self, level: usize, least: f32) -> Gate {
        let (output, carries) = (2 * level + 1, 2 * level..2 * level + 2);
        Gate { output, first: 0, step: 1, count: self.classes, least: least_logit(least), carries }
    }

    fn needs_nms(&self) -> bool {
        !self.one_to_one
    }
}
