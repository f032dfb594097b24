//! A model's size and cost, counted as YOLOv5 counts them.

use crate::net::graph::{Graph, Op};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Summary {
    /// Rows of the description.
    pub layers: usize,
    pub parameters: u64,
    /// With each BatchNorm folded into its convolution.
    pub fused_parameters: u64,
    /// For one image of 640 x 640 pixels.
    pub gflops: f64,
    pub fused_gflops: f64,
}

impl Summary {
    pub fn of(graph: &Graph) -> Self {
        let mut summary = Self::default();
        for node in &graph.nodes {
            let channels = node.channels as u64;
            let fan_in = |kernel: usize| (graph.nodes[node.inputs[0]].channels * kernel * kernel) as u64;
            // Per channel: parameters, fused parameters, multiply-adds, fused multiply-adds. The profiler that YOLOv5
            // uses counts 4 for BatchNorm, 1 for upsampling and nothing for the rest.
            let [parameters, fused_parameters, work, fused_work] = match node.op {
                Op::Conv { kernel, .. } => [2, 1, 4, 0].map(|extra| fan_in(kernel) + extra),
                Op::Head { .. } => [1, 1, 0, 0].map(|extra| fan_in(1) + extra),
                Op::Upsample => [0, 0, 1, 1],
                _ => [0; 4],
            };
            let gflops = |work: u64| 2e-9 * (work * channels) as f64 * (640.0 / node.stride as f64).powi(2);
            summary.layers = node.layer + 1;
            summary.parameters += parameters * channels;
            summary.fused_parameters += fused_parameters * channels;
            summary.gflops += gflops(work);
            summary.fused_gflops += gflops(fused_work);
        }
        summary
    }
}

impl std::fmt::Display for Summary {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Self { layers, parameters, gflops, .. } = self;
        write!(formatter, "{layers} layers, {parameters} parameters, {gflops:.1} GFLOPs at 640 px")
    }
}
