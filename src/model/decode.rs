//! Turns the head's logits into boxes and scores.

use crate::net::batch::Logits;
use crate::net::graph::Graph;
use crate::net::weights::Weights;

#[derive(Clone, Debug)]
pub struct Decoder {
    strides: Vec<usize>,
    /// `[level, anchor, 2]`, in cells.
    anchors: Vec<f32>,
    fields: usize,
}

impl Decoder {
    pub fn new(graph: &Graph, weights: &Weights) -> Self {
        Self { strides: graph.strides(), anchors: weights[&graph.anchors_name].values.clone(), fields: graph.fields() }
    }

    /// One level's rows of centre x, centre y, width and height in pixels, objectness and class scores, ordered by
    /// anchor, y and x. Rows with objectness under `min_objectness` are left out: most are, and no score can exceed it.
    pub fn decode(&self, level: usize, logits: &Logits, min_objectness: f32) -> Vec<f32> {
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
                    rows.extend(raw[4..].iter().map(|&logit| sigmoid(logit)));
                }
            }
        }
        rows
    }
}

fn sigmoid(logit: f32) -> f32 {
    1.0 / (1.0 + (-logit).exp())
}
