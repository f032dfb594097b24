//! Turns the head's logits into boxes and scores.

use crate::families::Decoder;
use crate::families::criteria::sigmoid;
use crate::net::batch::Logits;

#[derive(Clone, Debug)]
pub struct AnchorDecoder {
    pub strides: Vec<usize>,
    /// `[level, anchor, 2]`, in cells.
    pub anchors: Vec<f32>,
    pub fields: usize,
    /// Otherwise every class has the probability 1.
    pub scores_classes: bool,
}

impl Decoder for AnchorDecoder {
    fn levels(&self) -> usize {
        self.strides.len()
    }

    /// Rows are ordered by anchor, y and x.
    fn decode(&self, level: usize, outputs: &[Logits], min_objectness: f32) -> Vec<f32> {
        let logits = &outputs[level];
        let per_level = self.anchors.len() / self.strides.len();
        let anchors = &self.anchors[level * per_level..][..per_level];
        let stride = self.strides[level] as f32;
        let mut rows = Vec::new();
        for (anchor, size) in anchors.chunks_exact(2).enumerate() {
            for (cell, values) in logits.values.chunks_exact(per_level / 2 * self.fields).enumerate() {
                let raw = &values[anchor * self.fields..][..self.fields];
                if sigmoid(raw[4]) >= min_objectness {
                    let corner = [cell % logits.width, cell / logits.width];
                    rows.extend([0, 1].map(|axis| (2.0 * sigmoid(raw[axis]) - 0.5 + corner[axis] as f32) * stride));
                    rows.extend([0, 1].map(|axis| (2.0 * sigmoid(raw[2 + axis])).powi(2) * size[axis] * stride));
                    rows.push(sigmoid(raw[4]));
                    rows.extend(raw[5..].iter().map(|&logit| if self.scores_classes { sigmoid(logit) } else { 1.0 }));
                }
            }
        }
        rows
    }
}
