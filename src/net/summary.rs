//! A model's size and cost, counted as the PyTorch trainers count them.

use super::graph::{Graph, Op};
use super::params::Role;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Summary {
    /// Rows of the description.
    pub layers: usize,
    pub parameters: u64,
    /// For one image of 640 x 640 pixels.
    pub gflops: f64,
}

impl Summary {
    pub fn of(graph: &Graph) -> Self {
        let size = |shape: &[usize]| shape.iter().map(|&side| side as u64).product::<u64>();
        let counted = graph.params.iter().filter(|param| param.role.group().is_some() || param.role == Role::Fixed);
        let mut multiply_adds = 0.0;
        for node in &graph.nodes {
            let filters = node.op.params().into_iter().map(|id| &graph.params[id]).filter(|it| it.role == Role::Filter);
            // Their profiler counts 4 for BatchNorm, 1 for upsampling, and nothing for the rest.
            let per_value = 4 * u64::from(matches!(node.op, Op::Norm(_))) + u64::from(node.op == Op::Upsample);
            let per_cell = filters.map(|param| size(&param.shape)).sum::<u64>() + per_value * node.channels as u64;
            multiply_adds += per_cell as f64 * (640.0 / node.stride as f64).powi(2);
        }
        let parameters = counted.map(|param| size(&param.shape)).sum();
        Self { layers: graph.layers(), parameters, gflops: 2e-9 * multiply_adds }
    }

    /// In words, with the cost of a square image of this side.
    pub fn at(&self, imgsz: usize) -> String {
        let (Self { layers, parameters, .. }, gflops) = (self, self.gflops * (imgsz as f64 / 640.0).powi(2));
        let decimals = if gflops < 0.1 { 3 } else { 1 };
        format!("{layers} layers, {parameters} parameters, {gflops:.decimals$} GFLOPs at {imgsz} px")
    }
}
