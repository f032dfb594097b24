//! Turns the head's logits into boxes and scores.

use crate::families::Decoder;
use crate::families::criteria::sigmoid;
use crate::net::batch::Logits;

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
    fn decode(&self, level: usize, outputs: &[Logits], least: f32) -> Vec<f32> {
        let (boxes, scores, mut rows) = (&outputs[2 * level], &outputs[2 * level + 1], Vec::new());
        let cells = boxes.values.chunks_exact(4 * self.bins).zip(scores.values.chunks_exact(self.classes));
        for (cell, (sides, logits)) in cells.enumerate() {
            if sigmoid(logits.iter().copied().fold(f32::MIN, f32::max)) >= least {
                rows.extend(self.predicted(level, [cell % boxes.width, cell / boxes.width], sides));
                rows.push(1.0);
                rows.extend(logits.iter().map(|&logit| sigmoid(logit)));
            }
        }
        rows
    }

    fn needs_nms(&self) -> bool {
        !self.one_to_one
    }
}
