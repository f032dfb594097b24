//! Adds nodes and constants to an ONNX graph.

use std::collections::HashMap;

use super::protobuf::{self, Attribute, FLOAT, INT64, signed};
use super::{Options, Sides};

/// Values are known by their names, which every method that adds one returns.
pub struct Writer {
    pub sides: Sides,
    pub opset: i64,
    pub usual_size: [usize; 2],
    pub has_nms: bool,
    /// The module being written, for the names, and how often each name has been given.
    pub(super) scope: String,
    uses: HashMap<String, usize>,
    pub(super) out: protobuf::Graph,
}

impl Writer {
    pub(super) fn new(Options { sides, opset, usual_size, nms, .. }: Options) -> Self {
        Self {
            sides,
            opset,
            usual_size,
            has_nms: nms.is_some(),
            scope: String::new(),
            uses: HashMap::new(),
            out: protobuf::Graph::default(),
        }
    }

    pub fn within(&mut self, module: &str, write: impl FnOnce(&mut Self) -> String) -> String {
        let inner = format!("{}/{module}", self.scope);
        let outer = std::mem::replace(&mut self.scope, inner);
        let value = write(self);
        self.scope = outer;
        value
    }

    /// Each cell's x and y plus `shift`, times `scale`, from the shape of `map`: `[y * x, 2]`.
    pub fn dynamic_grid(&mut self, map: &str, shift: f32, scale: f32) -> String {
        let shape = self.op("Shape", &[map]);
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
        let [shift, scale] = [-shift, scale].map(|number| self.floats(&[], &[number]));
        let corners = self.op("Sub", &[&corners, &shift]);
        self.op("Mul", &[&corners, &scale])
    }

    /// The part of `x` from `start` up to `end` along one axis.
    pub fn slice(&mut self, x: &str, axis: usize, start: usize, end: usize) -> String {
        let [start, end, axis] = [start, end, axis].map(|value| self.ints(&[1], &[value as i64]));
        self.op("Slice", &[x, &start, &end, &axis])
    }

    pub fn concat(&mut self, parts: &[impl AsRef<str>], axis: i64) -> String {
        self.op_with("Concat", &Vec::from_iter(parts.iter().map(AsRef::as_ref)), &[Attribute::int("axis", axis)])
    }

    pub fn transpose(&mut self, x: &str, order: &[usize]) -> String {
        self.op_with("Transpose", &[x], &[Attribute::ints("perm", order)])
    }

    /// In a shape, 0 keeps the input's size and -1 takes what is left.
    pub fn reshape(&mut self, x: &str, shape: &[i64]) -> String {
        let shape = self.ints(&[shape.len()], shape);
        self.op("Reshape", &[x, &shape])
    }

    pub fn op(&mut self, kind: &str, inputs: &[&str]) -> String {
        self.op_with(kind, inputs, &[])
    }

    pub fn op_with(&mut self, kind: &str, inputs: &[&str], attributes: &[Attribute]) -> String {
        let [output] = self.node(kind, inputs, attributes);
        output
    }

    pub fn node<const N: usize>(&mut self, kind: &str, inputs: &[&str], attributes: &[Attribute]) -> [String; N] {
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

    pub fn floats(&mut self, shape: &[usize], values: &[f32]) -> String {
        self.constant(None, shape, FLOAT, values.iter().flat_map(|value| value.to_le_bytes()))
    }

    pub fn ints(&mut self, shape: &[usize], values: &[i64]) -> String {
        self.constant(None, shape, INT64, values.iter().flat_map(|value| value.to_le_bytes()))
    }

    pub fn constant(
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
