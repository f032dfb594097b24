//! The fused network and its decoding as an ONNX graph, with YOLOv5's input, output and metadata.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use prost::Message;

use super::protobuf::{self, Attribute, FLOAT, INT64, OperatorSet, Property, ValueInfo, signed};
use super::scopes;
use crate::error::{Error, Result};
use crate::model::{Summary, fuse};
use crate::net::graph::{Graph, Node, Op};
use crate::net::weights::{HostTensor, Weights};

pub const DEFAULT_OPSET: i64 = 12;
/// The operator sets that the graph can be written in. Earlier ones lack `Range` and the modes of `Resize`.
pub const OPSETS: RangeInclusive<i64> = 11..=20;
/// Protocol buffers end at 2 GiB. This leaves room for the nodes and the names.
const MAX_TENSOR_BYTES: u64 = 2_100_000_000;
const INPUT: &str = "images";
const OUTPUT: &str = "output0";

/// What inputs the graph takes.
#[derive(Clone, Copy, Debug)]
pub enum Sides {
    /// So many images of this height and width, both multiples of [`Graph::size_multiple`].
    Fixed([usize; 3]),
    /// Any number of images of any such size.
    Dynamic,
}

/// The bytes of an ONNX file. `weights` are not fused, and fit `graph`.
pub fn onnx(graph: &Graph, weights: &Weights, names: &[String], sides: Sides, opset: i64) -> Result<Vec<u8>> {
    let (input, output, rows) = match sides {
        Sides::Fixed([batch, height, width]) => {
            let rows = graph.strides().iter().map(|stride| graph.anchors * (height / stride) * (width / stride)).sum();
            ([batch, 3, height, width].map(Into::into), [batch, rows, graph.fields()].map(Into::into), rows)
        }
        Sides::Dynamic => {
            let input = ["batch".into(), 3.into(), "height".into(), "width".into()];
            (input, ["batch".into(), "anchors".into(), graph.fields().into()], 0)
        }
    };
    if 4 * (Summary::of(graph).fused_parameters + 4 * rows as u64) > MAX_TENSOR_BYTES {
        return Err(Error::input("the model's grids would pass ONNX's limit of 2 GiB; lower --imgsz or use --dynamic"));
    }
    let mut writer = Writer {
        graph,
        weights,
        sides,
        opset,
        scope: String::new(),
        uses: HashMap::new(),
        out: protobuf::Graph::default(),
    };
    writer.network();
    let (input, output) = (ValueInfo::floats(INPUT, input.into()), ValueInfo::floats(OUTPUT, output.into()));
    let metadata = [("stride", graph.size_multiple().to_string()), ("names", python_dict(names))];
    let model = protobuf::Model {
        ir_version: ir_version(opset),
        producer_name: env!("CARGO_PKG_NAME").into(),
        producer_version: env!("CARGO_PKG_VERSION").into(),
        graph: protobuf::Graph { name: "yolov5".into(), input, output, ..writer.out },
        opset_import: OperatorSet { version: opset },
        metadata_props: metadata.map(|(key, value)| Property { key: key.into(), value }).into(),
    };
    Ok(model.encode_to_vec())
}

/// The file format that came out with an operator set.
fn ir_version(opset: i64) -> i64 {
    match opset {
        ..=11 => 6,
        12..=14 => 7,
        15..=18 => 8,
        19.. => 9,
    }
}

/// Readers pass this to Python's `eval`, so no name may end its string.
fn python_dict(names: &[String]) -> String {
    let escape = |letter: char| match letter {
        '\'' | '\\' => format!("\\{letter}"),
        _ if letter.is_control() => format!("\\x{:02x}", u32::from(letter)),
        _ => letter.into(),
    };
    let entry =
        |(class, name): (usize, &String)| format!("{class}: '{}'", name.chars().map(escape).collect::<String>());
    format!("{{{}}}", names.iter().enumerate().map(entry).collect::<Vec<_>>().join(", "))
}

/// Values are known by their names, which every method that adds one returns.
struct Writer<'a> {
    graph: &'a Graph,
    weights: &'a Weights,
    sides: Sides,
    opset: i64,
    /// The module being written, for the names, and how often each name has been given.
    scope: String,
    uses: HashMap<String, usize>,
    out: protobuf::Graph,
}

impl Writer<'_> {
    fn network(&mut self) {
        let graph = self.graph;
        let mut values: Vec<String> = Vec::new();
        for (id, node) in graph.nodes.iter().enumerate() {
            self.scope = scopes::of(graph, id);
            let inputs: Vec<&str> = node.inputs.iter().map(|&input| &*values[input]).collect();
            let value = self.layer(node, &inputs);
            values.push(value);
        }
        self.scope = format!("/model.{}", graph.nodes[graph.heads[0]].layer);
        let levels: Vec<_> =
            graph.heads.iter().enumerate().map(|(level, &head)| self.decode(level, &values[head])).collect();
        let levels: Vec<_> = levels.iter().map(String::as_str).collect();
        self.op_with("Concat", &levels, &[Attribute::int("axis", 1)]);
        self.out.node.last_mut().expect("it was just added").output = vec![OUTPUT.into()];
    }

    /// Activations are `[batch, channel, y, x]`.
    fn layer(&mut self, node: &Node, inputs: &[&str]) -> String {
        match &node.op {
            Op::Input => INPUT.into(),
            Op::Conv { name, kernel, stride, pad } => {
                let window = window(*kernel, *stride, *pad);
                let x =
                    self.within("conv", |writer| writer.conv(&node.op, &format!("{name}.conv"), inputs[0], &window));
                self.within("act", |writer| {
                    let gate = writer.op("Sigmoid", &[&x]);
                    writer.op("Mul", &[&x, &gate])
                })
            }
            Op::Head { name } => self.conv(&node.op, name, inputs[0], &window(1, 1, 0)),
            Op::Add => self.op("Add", inputs),
            Op::Concat => self.op_with("Concat", inputs, &[Attribute::int("axis", 1)]),
            Op::Upsample => {
                let (region, scales) = (self.floats(&[0], &[]), self.floats(&[4], &[1.0, 1.0, 2.0, 2.0]));
                let modes =
                    [("coordinate_transformation_mode", "asymmetric"), ("mode", "nearest"), ("nearest_mode", "floor")];
                self.op_with(
                    "Resize",
                    &[inputs[0], &region, &scales],
                    &modes.map(|(key, mode)| Attribute::text(key, mode)),
                )
            }
            Op::MaxPool { kernel } => self.op_with("MaxPool", inputs, &window(*kernel, 1, kernel / 2)),
        }
    }

    fn within(&mut self, module: &str, write: impl FnOnce(&mut Self) -> String) -> String {
        let inner = format!("{}/{module}", self.scope);
        let outer = std::mem::replace(&mut self.scope, inner);
        let value = write(self);
        self.scope = outer;
        value
    }

    fn conv(&mut self, op: &Op, name: &str, x: &str, window: &[Attribute]) -> String {
        let (weight, bias) = fuse(op, self.weights).expect("a convolution has filters");
        let [weight, bias] = [("weight", weight), ("bias", bias)].map(|(field, HostTensor { shape, values })| {
            self.constant(Some(format!("{name}.{field}")), &shape, FLOAT, values.iter().flat_map(|v| v.to_le_bytes()))
        });
        self.op_with("Conv", &[x, &weight, &bias], window)
    }

    /// From a head's logits to `[batch, anchor * y * x, 5 + nc]`.
    fn decode(&mut self, level: usize, logits: &str) -> String {
        let (graph, stride) = (self.graph, self.graph.strides()[level]);
        let (anchors, fields) = (graph.anchors, graph.fields());
        // Fixed graphs spell out their shapes and constants, since small runtimes infer and broadcast little.
        // In a shape, 0 keeps the input's size and -1 takes what is left.
        // `grid` is y and x, as in YOLOv5, or in a dynamic graph the two as one axis.
        let (batch, cells, grid, corners) = match self.sides {
            Sides::Fixed([batch, height, width]) => {
                let (height, width) = (height / stride, width / stride);
                let corner = |cell: usize| [cell % width, cell / width].map(|at| (at as f32 - 0.5) * stride as f32);
                let corners: Vec<_> = (0..height * width).flat_map(corner).collect();
                let corners = self.floats(&[1, anchors, height, width, 2], &corners.repeat(anchors));
                (batch as i64, Some(height * width), vec![height, width], corners)
            }
            Sides::Dynamic => (0, None, vec![1], self.within("grid", |writer| writer.dynamic_corners(logits, stride))),
        };
        let count = |per_cell: usize| cells.map_or(-1, |cells| (cells * per_cell) as i64);
        let sides = if cells.is_some() { signed(&grid) } else { vec![-1] };
        let x = self.reshape(logits, &[&[batch, anchors as i64, fields as i64], &sides[..]].concat());
        // [batch, anchor, y, x, 5 + nc]
        let last = 2 + grid.len();
        let order: Vec<_> = [0, 1].into_iter().chain(3..=last).chain([2]).collect();
        let x = self.op_with("Transpose", &[&x], &[Attribute::ints("perm", &order)]);
        let x = self.op("Sigmoid", &[&x]);
        let (axis, parts) = (Attribute::int("axis", last as i64), [2, 2, fields - 4]);
        let [centre, size, scores] = if self.opset < 13 {
            self.node("Split", &[&x], &[axis.clone(), Attribute::ints("split", &parts)])
        } else {
            let parts = self.ints(&[3], &signed(&parts));
            self.node("Split", &[&x, &parts], std::slice::from_ref(&axis))
        };

        let reach = self.floats(&[], &[2.0 * stride as f32]);
        let centre = self.op("Mul", &[&centre, &reach]);
        let centre = self.op("Add", &[&centre, &corners]);

        let repeats = cells.unwrap_or(1);
        let sizes = self.weights[&graph.anchors_name].values[level * anchors * 2..][..anchors * 2].chunks_exact(2);
        let largest: Vec<_> = sizes.flat_map(|size| size.repeat(repeats)).map(|v| 4.0 * v * stride as f32).collect();
        let largest = self.floats(&[&[1, anchors], &grid[..], &[2]].concat(), &largest);
        let two = self.floats(&[], &[2.0]);
        let size = self.op("Pow", &[&size, &two]);
        let size = self.op("Mul", &[&size, &largest]);

        let rows = self.op_with("Concat", &[&centre, &size, &scores], &[axis]);
        self.reshape(&rows, &[batch, count(anchors), fields as i64])
    }

    /// Each cell's x and y less a half, in pixels, from the shape of `logits`: `[y * x, 2]`.
    fn dynamic_corners(&mut self, logits: &str, stride: usize) -> String {
        let shape = self.op("Shape", &[logits]);
        let [zero, one, y_axis, x_axis] = [0, 1, 2, 3].map(|number| self.ints(&[], &[number]));
        let [height, width] = [y_axis, x_axis].map(|axis| self.op("Gather", &[&shape, &axis]));
        let cells = self.op("Mul", &[&height, &width]);
        let cell = self.op("Range", &[&zero, &cells, &one]);
        let cell = self.reshape(&cell, &[-1, 1]);
        let y = self.op("Div", &[&cell, &width]);
        let row_start = self.op("Mul", &[&y, &width]);
        let x = self.op("Sub", &[&cell, &row_start]);
        let corners = self.op_with("Concat", &[&x, &y], &[Attribute::int("axis", 1)]);
        let corners = self.op_with("Cast", &[&corners], &[Attribute::int("to", FLOAT.into())]);
        let [half, stride] = [0.5, stride as f32].map(|number| self.floats(&[], &[number]));
        let corners = self.op("Sub", &[&corners, &half]);
        self.op("Mul", &[&corners, &stride])
    }

    fn reshape(&mut self, x: &str, shape: &[i64]) -> String {
        let shape = self.ints(&[shape.len()], shape);
        self.op("Reshape", &[x, &shape])
    }

    fn op(&mut self, kind: &str, inputs: &[&str]) -> String {
        self.op_with(kind, inputs, &[])
    }

    fn op_with(&mut self, kind: &str, inputs: &[&str], attributes: &[Attribute]) -> String {
        let [output] = self.node(kind, inputs, attributes);
        output
    }

    fn node<const N: usize>(&mut self, kind: &str, inputs: &[&str], attributes: &[Attribute]) -> [String; N] {
        let name = self.name(kind);
        let outputs: [String; N] = std::array::from_fn(|at| format!("{name}_output_{at}"));
        let (input, output) = (inputs.iter().map(|&input| input.into()).collect(), outputs.to_vec());
        self.out.node.push(protobuf::Node { input, output, name, op_type: kind.into(), attribute: attributes.into() });
        outputs
    }

    /// `Conv`, then `Conv_1` and so on within a scope.
    fn name(&mut self, kind: &str) -> String {
        let name = format!("{}/{kind}", self.scope);
        match *self.uses.entry(name.clone()).and_modify(|uses| *uses += 1).or_default() {
            0 => name,
            earlier => format!("{name}_{earlier}"),
        }
    }

    fn floats(&mut self, shape: &[usize], values: &[f32]) -> String {
        self.constant(None, shape, FLOAT, values.iter().flat_map(|value| value.to_le_bytes()))
    }

    fn ints(&mut self, shape: &[usize], values: &[i64]) -> String {
        self.constant(None, shape, INT64, values.iter().flat_map(|value| value.to_le_bytes()))
    }

    fn constant(
        &mut self,
        name: Option<String>,
        shape: &[usize],
        data_type: i32,
        bytes: impl Iterator<Item = u8>,
    ) -> String {
        let name = name.unwrap_or_else(|| self.name("Constant"));
        let tensor = protobuf::Tensor { dims: signed(shape), data_type, name: name.clone(), raw_data: bytes.collect() };
        self.out.initializer.push(tensor);
        name
    }
}

fn window(kernel: usize, stride: usize, pad: usize) -> [Attribute; 3] {
    [
        Attribute::ints("kernel_shape", &[kernel; 2]),
        Attribute::ints("strides", &[stride; 2]),
        Attribute::ints("pads", &[pad; 4]),
    ]
}
