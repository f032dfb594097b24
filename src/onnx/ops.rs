//! Each operation of a folded graph in ONNX's. Activations are `[batch, channel, y, x]`.

use super::protobuf::{Attribute, FLOAT};
use super::{INPUT, Sides, Writer};
use crate::net::activation::Activation;
use crate::net::graph::{Attention, Graph, Node, Op, ParamId, Pool, Window};
use crate::net::weights::Weights;

/// Returns the graph's outputs.
pub fn network(writer: &mut Writer, graph: &Graph, weights: &Weights) -> Vec<String> {
    let mut values: Vec<String> = Vec::new();
    for (id, node) in graph.nodes.iter().enumerate() {
        writer.scope.clone_from(&node.scope);
        let inputs: Vec<&str> = node.inputs.iter().map(|&input| &*values[input]).collect();
        let param = |writer: &mut Writer, param: ParamId, shape: Option<&[usize]>| {
            let (name, tensor) = (graph.name(param), &weights[graph.name(param)]);
            let bytes = tensor.values.iter().flat_map(|value| value.to_le_bytes());
            writer.constant(Some(name.into()), shape.unwrap_or(&tensor.shape), FLOAT, bytes)
        };
        // In a folded graph the next node is the convolution's bias.
        let conv = |writer: &mut Writer, weight: ParamId, window: Window, groups: Option<usize>| {
            let [weight, bias] = [weight, graph.nodes[id + 1].op.params()[0]].map(|id| param(writer, id, None));
            let groups = groups.map(|groups| Attribute::int("group", groups as i64));
            writer.op_with(
                "Conv",
                &[inputs[0], &weight, &bias],
                &Vec::from_iter(sliding(window).into_iter().chain(groups)),
            )
        };
        let per_channel = |writer: &mut Writer, kind: &str, id: ParamId| {
            let vector = param(writer, id, Some(&[1, node.channels, 1, 1]));
            writer.op(kind, &[inputs[0], &vector])
        };
        let value = match node.op {
            Op::Input { stacked: false } => INPUT.into(),
            Op::Input { stacked: true } => stacked_input(writer),
            Op::Conv { weight, window } => conv(writer, weight, window, None),
            Op::Depthwise { weight, kernel } => conv(writer, weight, Window::new(kernel, 1), Some(node.channels)),
            Op::Bias(bias) if matches!(graph.nodes[id - 1].op, Op::Scale(_)) => per_channel(writer, "Add", bias),
            Op::Bias(_) | Op::Detach => inputs[0].into(),
            Op::Scale(scale) => per_channel(writer, "Mul", scale),
            Op::Norm(_) => unreachable!("a folded graph has no BatchNorm"),
            Op::Act(activation) => activate(writer, activation, inputs[0]),
            Op::Add => writer.op("Add", &inputs),
            Op::Concat => writer.concat(&inputs, 1),
            Op::Slice { start } => writer.slice(inputs[0], 1, start, start + node.channels),
            Op::Upsample => upsample(writer, inputs[0]),
            Op::MaxPool(pool) => max_pool(writer, pool, inputs[0]),
            Op::Attention(sizes) => attend(writer, node, sizes, inputs[0]),
        };
        values.push(value);
    }
    graph.outputs.iter().map(|&output| values[output].clone()).collect()
}

fn sliding(Window { kernel, stride, pad }: Window) -> [Attribute; 3] {
    [
        Attribute::ints("kernel_shape", &[kernel; 2]),
        Attribute::ints("strides", &[stride; 2]),
        Attribute::ints("pads", &[pad; 4]),
    ]
}

fn stacked_input(writer: &mut Writer) -> String {
    let [ends, axes, steps] = [[i64::MAX; 2], [2, 3], [2, 2]].map(|values| writer.ints(&[2], &values));
    let parts = [[0, 0], [1, 0], [0, 1], [1, 1]].map(|corner| {
        let starts = writer.ints(&[2], &corner);
        writer.op("Slice", &[INPUT, &starts, &ends, &axes, &steps])
    });
    writer.concat(&parts, 1)
}

fn activate(writer: &mut Writer, activation: Activation, x: &str) -> String {
    let gate = match activation {
        Activation::Identity => return x.into(),
        Activation::Relu => return writer.op("Relu", &[x]),
        Activation::Leaky(bits) => {
            return writer.op_with("LeakyRelu", &[x], &[Attribute::float("alpha", f32::from_bits(bits))]);
        }
        Activation::Silu => writer.op("Sigmoid", &[x]),
        Activation::Hardswish => writer.op_with("HardSigmoid", &[x], &[Attribute::float("alpha", 1.0 / 6.0)]),
    };
    writer.op("Mul", &[x, &gate])
}

fn upsample(writer: &mut Writer, x: &str) -> String {
    let (region, scales) = (writer.floats(&[0], &[]), writer.floats(&[4], &[1.0, 1.0, 2.0, 2.0]));
    let modes = [("coordinate_transformation_mode", "asymmetric"), ("mode", "nearest"), ("nearest_mode", "floor")];
    writer.op_with("Resize", &[x, &region, &scales], &modes.map(|(key, mode)| Attribute::text(key, mode)))
}

fn max_pool(writer: &mut Writer, pool: Pool, x: &str) -> String {
    let (x, window) = match pool {
        Pool::Centred(kernel) => (x.into(), Window::new(kernel, 1)),
        Pool::Halving => (x.into(), Window::new(2, 2)),
        Pool::ZeroPadded => {
            let pads = writer.ints(&[8], &[0, 0, 0, 0, 0, 0, 1, 1]);
            (writer.op("Pad", &[x, &pads]), Window::new(2, 1))
        }
    };
    writer.op_with("MaxPool", &[&x], &sliding(window))
}

fn attend(writer: &mut Writer, node: &Node, sizes: Attention, x: &str) -> String {
    let Attention { heads, key, value } = sizes;
    // [batch, head, channel, cell]
    let by_head = writer.reshape(x, &[0, heads as i64, (2 * key + value) as i64, -1]);
    let [queries, keys, values] = [(0, key), (key, 2 * key), (2 * key, 2 * key + value)]
        .map(|(start, end)| writer.slice(&by_head, 2, start, end));
    let (queries, scale) = (writer.transpose(&queries, &[0, 1, 3, 2]), writer.floats(&[], &[sizes.scale()]));
    let scores = writer.op("MatMul", &[&queries, &keys]);
    let scores = writer.op("Mul", &[&scores, &scale]);
    let weights = writer.op_with("Softmax", &[&scores], &[Attribute::int("axis", 3)]);
    let weights = writer.transpose(&weights, &[0, 1, 3, 2]);
    let mixed = writer.op("MatMul", &[&values, &weights]);
    match writer.sides {
        Sides::Fixed([batch, height, width]) => writer
            .reshape(&mixed, &[batch, node.channels, height / node.stride, width / node.stride].map(|it| it as i64)),
        Sides::Dynamic => {
            let (front, shape) = (writer.ints(&[2], &[0, node.channels as i64]), writer.op("Shape", &[x]));
            let sides = writer.slice(&shape, 0, 2, 4);
            let shape = writer.concat(&[front, sides], 0);
            writer.op("Reshape", &[&mixed, &shape])
        }
    }
}
