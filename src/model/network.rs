//! The network on Burn tensors. All activations are `[batch, y, x, channel]`.

use burn::tensor::module::max_pool2d;
use burn::tensor::ops::MaxPoolOptions;
use burn::tensor::{Device, Tensor, TensorData};

use crate::kernels::cpu::Window;
use crate::net::batch::Images;
use crate::net::graph::{Graph, Op};

/// The parameters, and the two operations that differ between training and plain inference.
pub trait Layers {
    /// The entry's values in one row.
    fn parameter(&self, name: &str) -> Tensor<1>;

    /// `weight` is `[out, in, ky, kx]`.
    fn conv(&self, x: Tensor<4>, weight: Tensor<4>, window: Window) -> Tensor<4>;

    /// The BatchNorm whose entries begin with `name`, then SiLU.
    fn norm_silu(&mut self, name: &str, x: Tensor<4>) -> Tensor<4>;
}

/// Returns each level's logits, `[batch, y, x, anchor * (5 + nc)]`.
pub fn tensor_forward(graph: &Graph, layers: &mut dyn Layers, images: &Images, device: &Device) -> Vec<Tensor<4>> {
    let mut outputs: Vec<Tensor<4>> = Vec::with_capacity(graph.nodes.len());
    for node in &graph.nodes {
        let input = |at: usize| outputs[node.inputs[at]].clone();
        let convolve = |name: String| {
            let window = Window::of(&node.op);
            let shape = [node.channels, graph.nodes[node.inputs[0]].channels, window.kernel, window.kernel];
            layers.conv(input(0), layers.parameter(&name).reshape(shape), window)
        };
        let output = match &node.op {
            Op::Input => {
                let values: Vec<f32> = images.pixels.iter().map(|&byte| f32::from(byte) / 255.0).collect();
                Tensor::from_data(TensorData::new(values, [images.count, images.height, images.width, 3]), device)
            }
            Op::Conv { name, .. } => {
                let x = convolve(format!("{name}.conv.weight"));
                layers.norm_silu(&format!("{name}.bn"), x)
            }
            Op::Head { name } => {
                convolve(format!("{name}.weight")) + layers.parameter(&format!("{name}.bias")).unsqueeze()
            }
            Op::Add => input(0) + input(1),
            Op::Concat => Tensor::cat((0..node.inputs.len()).map(input).collect(), 3),
            Op::Upsample => upsample(input(0)),
            Op::MaxPool { kernel } => max_pool(input(0), *kernel),
        };
        outputs.push(output);
    }
    graph.heads.iter().map(|&head| outputs[head].clone()).collect()
}

fn upsample(x: Tensor<4>) -> Tensor<4> {
    let [batch, height, width, channels] = x.dims();
    // Each pixel twice along a row, then each row twice.
    let rows = Tensor::cat(vec![x.clone(), x], 3).reshape([batch, height, 2 * width, channels]);
    Tensor::cat(vec![rows.clone(), rows], 2).reshape([batch, 2 * height, 2 * width, channels])
}

fn max_pool(x: Tensor<4>, kernel: usize) -> Tensor<4> {
    let options = MaxPoolOptions::new([kernel; 2]).with_stride([1; 2]).with_padding([kernel / 2; 2]);
    max_pool2d(x.permute([0, 3, 1, 2]), options).permute([0, 2, 3, 1])
}
