//! A model compiled for one format: its layout, plan and tiles, and the memory that a batch needs. Nothing here
//! touches a device.

use super::layout::{Layout, Unit};
use super::plan::Plan;
use super::steps::Step;
use super::tuning::{Shape, Tiles};
use crate::kernels::conv::sum_rows;
use crate::kernels::loss::loss_parts;
use crate::kernels::norm::gradient_sum_rows;
use crate::kernels::tile::{Pass, Product, Tile};
use crate::kernels::view::Grid;
use crate::kernels::weight_gradient::scratch_floats;
use crate::net::graph::Graph;

/// The working buffers. The plan's slots follow them.
pub const IMAGES: usize = 0;
pub const LABELS: usize = 1;
pub const TOTALS: usize = 2;
pub const SCRATCH: usize = 3;
pub const FIRST_SLOT: usize = 4;

pub struct Program {
    pub layout: Layout,
    pub plan: Plan,
    pub tiles: Tiles,
    pub anchors: usize,
    pub classes: usize,
}

impl Program {
    /// For training with these layers `frozen`, else for inference.
    pub fn new(graph: &Graph, tiles: Tiles, frozen: Option<&[usize]>) -> Self {
        let layout = Layout::new(graph, tiles.format.lanes(), frozen.unwrap_or_default());
        let plan = Plan::new(graph, &layout, tiles.format, frozen.is_some());
        Self { layout, plan, tiles, anchors: graph.anchors, classes: graph.classes }
    }

    pub fn shape(&self, unit: usize, pass: Pass) -> Shape {
        let Unit { filter, stride, .. } = self.layout.units[unit];
        Shape { pass, filter, stride }
    }

    pub fn product(&self, unit: usize, pass: Pass, images: Grid) -> (Product, Tile) {
        let shape = self.shape(unit, pass);
        (shape.on(images), self.tiles.of(shape))
    }

    /// Cells of the unit's output.
    pub fn grid(&self, unit: usize, images: Grid) -> Grid {
        images.over(self.layout.units[unit].stride)
    }

    /// Partial losses of the levels before `level`.
    pub fn loss_parts(&self, level: usize, images: Grid) -> usize {
        let earlier = self.layout.units.iter().filter(|unit| unit.level.is_some_and(|it| it < level));
        earlier.map(|unit| loss_parts(images.over(unit.stride), self.anchors)).sum()
    }

    /// The rows and channels of the totals that a step reads, if it does.
    pub fn totals(&self, step: Step, images: Grid) -> Option<(usize, usize)> {
        match step {
            Step::Statistics { unit } => {
                let (product, tile) = self.product(unit, Pass::Forward, images);
                Some((sum_rows(product, tile), product.filter.outputs))
            }
            Step::GradientMeans { unit, columns, .. } => {
                Some((gradient_sum_rows(self.grid(unit, images).pixels(), columns), columns))
            }
            _ => None,
        }
    }

    /// Bytes of each working buffer.
    pub fn working_bytes(&self, images: Grid, label_words: usize) -> Vec<usize> {
        let mut floats = [0, label_words, 0, 4 * self.loss_parts(usize::MAX, images)];
        for &step in &self.plan.steps {
            if let Some((rows, channels)) = self.totals(step, images) {
                floats[TOTALS] = floats[TOTALS].max(2 * rows * channels);
            } else if let Step::WeightGradient { unit, .. } = step {
                let (product, tile) = self.product(unit, Pass::WeightGradient, images);
                floats[SCRATCH] = floats[SCRATCH].max(scratch_floats(product, tile));
            }
        }
        let mut bytes = floats.map(|floats| 4 * floats).to_vec();
        bytes[IMAGES] = 3 * images.pixels();
        bytes.extend(self.plan.slots.largest.iter().map(|tensor| tensor.size(images)));
        bytes
    }

    /// Bytes of the parameters, their copies, and the optimiser's state with `moments` moments.
    pub fn state_bytes(&self, moments: usize) -> usize {
        let [.., trained, all] = self.layout.sections;
        4 * (2 * all + (1 + moments) * trained) + 2 * self.layout.weights_end * self.tiles.format.bytes()
    }
}
