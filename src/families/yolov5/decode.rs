//! Turns the head's logits into boxes and scores.

use crate::families::Decoder;
use crate::families::criteria::{least_logit, sigmoid, sigmoid_from};
use crate::net::gate::{Cells, Gate};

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
    fn decode_cells(&self, level: usize, outputs: &[Cells], least: f32) -> Vec<f32> {
        let per_level = self.anchors.len() / self.strides.len();
        let anchors = &self.anchors[level * per_level..][..per_level];
        let (stride, least_objectness) = (self.strides[level] as f32, least_logit(least));
        let mut rows = Vec::new();
        for (anchor, size) in anchors.chunks_exact(2).enumerate() {
            for (corner, values) in outputs[level].rows(per_level / 2 * self.fields) {
                let raw = &values[anchor * self.fields..][..self.fields];
                let objectness = sigmoid_from(least_objectness, raw[4]);
                if objectness >= least {
                    let least_class = least_logit(least / objectness);
                    if self.scores_classes && raw[5..].iter().all(|&logit| logit < least_class) {
                        continue;
                    }
                    rows.extend([0, 1].map(|axis| (2.0 * sigmoid(raw[axis]) - 0.5 + corner[axis] as f32) * stride));
                    rows.extend([0, 1].map(|axis| (2.0 * sigmoid(raw[2 + axis])).powi(2) * size[axis] * stride));
                    rows.push(objectness);
                    let class = |&logit: &f32| if self.scores_classes { sigmoid_from(least_class, logit) } else { 1.0 };
                    rows.extend(raw[5..].iter().map(class));
                }
            }
        }
        rows
    }

    /// No score is over its anchor's objectness.
    fn gate(&self, level: usize, least: f32) -> Gate {
        let count = self.anchors.len() / self.strides.len() / 2;
        Gate { output: level, first: 4, step: self.fields, count, least: least_logit(least), carries: level..level + 1 }
    }
}
