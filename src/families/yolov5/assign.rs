//! Picks the cells and anchors that answer for each label.

use super::criterion::Criterion;
use crate::net::batch::Target;

/// A label, and one prediction that must find it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Match {
    pub image: usize,
    pub anchor: usize,
    pub y: usize,
    pub x: usize,
    pub class: usize,
    /// In cells: the centre's offset from the cell's corner, then width and height.
    pub xywh: [f32; 4],
}

impl Criterion {
    /// The matches on one level's grid in YOLOv5's order: by neighbour, then anchor, then label. The order matters,
    /// since the last match on a prediction sets its objectness target.
    pub fn assign(&self, level: usize, [height, width]: [usize; 2], targets: &[Target]) -> Vec<Match> {
        let grid = [width as f32, height as f32];
        let mut fitting = Vec::new();
        for (anchor, size) in self.anchors[level].iter().enumerate() {
            for target in targets {
                let xywh: [f32; 4] = std::array::from_fn(|field| target.xywh[field] * grid[field % 2]);
                let ratios = [xywh[2] / size[0], xywh[3] / size[1]];
                if ratios.iter().all(|ratio| ratio.max(1.0 / ratio) < self.anchor_t) {
                    fitting.push((anchor, target, xywh));
                }
            }
        }
        // A centre on a cell's edge is near both borders, so it takes its own cell twice. Kept for parity.
        let near = |from_border: f32| from_border % 1.0 < 0.5 && from_border > 1.0;
        let mut matches = Vec::new();
        for (axis, shift) in [(0, 0.0), (0, -0.5), (1, -0.5), (0, 0.5), (1, 0.5)] {
            for &(anchor, target, [cx, cy, w, h]) in &fitting {
                let mut centre = [cx, cy];
                if shift == 0.0 || near(if shift < 0.0 { centre[axis] } else { grid[axis] - centre[axis] }) {
                    centre[axis] += shift;
                    let (x, y) = ((centre[0] as usize).min(width - 1), (centre[1] as usize).min(height - 1));
                    let (image, class) = (target.image as usize, target.class as usize);
                    matches.push(Match { image, anchor, y, x, class, xywh: [cx - x as f32, cy - y as f32, w, h] });
                }
            }
        }
        matches
    }
}
