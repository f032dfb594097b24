//! Where a graph's channels and parameters lie on the GPU.
//!
//! Channel counts are padded to whole vectors. Padding has zero weights, so it stays zero and gets no gradient.

use crate::kernels::norm::{Affine, COEFFICIENTS};
use crate::kernels::tile::Filter;
use crate::kernels::update::Sections;
use crate::net::graph::{Graph, NodeId, Op};

/// The columns of one node's output.
#[derive(Clone)]
pub struct Channels {
    /// The column of each channel.
    pub columns: Vec<usize>,
    pub width: usize,
}

/// One matrix product. Convolutions of one layer that read the same input share it, so that the input is read once.
pub struct Unit {
    pub input: NodeId,
    pub filter: Filter,
    /// Image pixels per output cell, along one side.
    pub stride: usize,
    /// The level, if this is a head. Its bias is `affine.beta`.
    pub level: Option<usize>,
    pub trained: bool,
    /// Offsets in the flat parameters.
    pub weights: usize,
    pub affine: Affine,
    /// The offset in the buffer of BatchNorm coefficients.
    pub coefficients: usize,
    pub parts: Vec<Part>,
}

/// One convolution of a [`Unit`].
pub struct Part {
    pub node: NodeId,
    /// The node that the activation writes, and what it adds: the shortcut if one follows, else the convolution.
    pub output: NodeId,
    pub residual: Option<NodeId>,
    /// Its first column in the unit's output.
    pub first: usize,
}

pub struct Layout {
    /// Image pixels along one side that become one pixel of the input.
    pub fold: usize,
    pub channels: Vec<Channels>,
    pub units: Vec<Unit>,
    pub sections: Sections,
    /// The end of the last convolution weights, frozen ones included.
    pub weights_end: usize,
    pub coefficients: usize,
}

impl Layout {
    pub fn new(graph: &Graph, lanes: usize, frozen: &[usize]) -> Self {
        // A 6x6 stem at stride 2 equals a 3x3 one over blocks of 2x2 pixels, whose 12 channels fill vectors better.
        let mut readers = graph.nodes.iter().filter(|node| node.inputs.contains(&0));
        let fold =
            if readers.all(|node| matches!(node.op, Op::Conv { kernel: 6, stride: 2, pad: 2, .. })) { 2 } else { 1 };
        let mut layout =
            Self { fold, channels: vec![], units: vec![], sections: [0; 4], weights_end: 0, coefficients: 0 };
        for (id, node) in graph.nodes.iter().enumerate() {
            let plain = |count: usize| Channels { columns: (0..count).collect(), width: count.next_multiple_of(lanes) };
            let shortcut = graph.nodes.iter().position(|it| it.op == Op::Add && it.inputs[1] == id);
            let residual = shortcut.map(|add| graph.nodes[add].inputs[0]);
            let channels = match (&node.op, residual) {
                (Op::Input, _) => plain(node.channels * fold * fold),
                (Op::Conv { .. }, Some(residual)) => layout.channels[residual].clone(),
                (Op::Conv { .. } | Op::Head { .. }, _) => plain(node.channels),
                (Op::Concat, _) => layout.joined(&node.inputs),
                _ => layout.channels[node.inputs[0]].clone(),
            };
            layout.channels.push(channels);
            if matches!(node.op, Op::Conv { .. } | Op::Head { .. }) {
                layout.add(graph, Part { node: id, output: shortcut.unwrap_or(id), residual, first: 0 }, frozen);
            }
        }
        layout.place_parameters();
        layout
    }

    fn joined(&self, members: &[NodeId]) -> Channels {
        let mut joined = Channels { columns: Vec::new(), width: 0 };
        for member in members.iter().map(|&member| &self.channels[member]) {
            joined.columns.extend(member.columns.iter().map(|column| joined.width + column));
            joined.width += member.width;
        }
        joined
    }

    fn add(&mut self, graph: &Graph, part: Part, frozen: &[usize]) {
        let node = &graph.nodes[part.node];
        let input = node.inputs[0];
        let (kernel, stride, pad) = match node.op {
            Op::Conv { .. } if input == 0 && self.fold == 2 => (3, 1, 1),
            Op::Conv { kernel, stride, pad, .. } => (kernel, stride, pad),
            _ => (1, 1, 0),
        };
        let (inputs, outputs) = (self.channels[input].width, self.channels[part.node].width);
        let filter = Filter { inputs, outputs, kernel, stride, pad };
        let level = graph.heads.iter().position(|&head| head == part.node);
        let is_sibling = |unit: &&mut Unit| {
            let first = &unit.parts[0];
            (unit.input, graph.nodes[first.node].layer, unit.level) == (input, node.layer, level)
                && Filter { outputs, ..unit.filter } == filter
                && first.residual.or(part.residual).is_none()
        };
        if let Some(unit) = self.units.iter_mut().find(is_sibling) {
            unit.parts.push(Part { first: unit.filter.outputs, ..part });
            unit.filter.outputs += outputs;
            return;
        }
        self.units.push(Unit {
            input,
            filter,
            stride: node.stride,
            level,
            trained: !frozen.contains(&node.layer),
            weights: 0,
            affine: Affine::default(),
            coefficients: 0,
            parts: vec![part],
        });
    }

    /// The optimiser's three groups come first, each in one run, so that one launch updates them all.
    fn place_parameters(&mut self) {
        let mut end = 0;
        let mut place = |trained: bool, field: fn(&mut Unit) -> (&mut usize, usize)| {
            for unit in self.units.iter_mut().filter(|unit| unit.trained == trained) {
                let (offset, size) = field(unit);
                *offset = end;
                end += size;
            }
            end
        };
        let betas: fn(&mut Unit) -> (&mut usize, usize) = |unit| (&mut unit.affine.beta, unit.filter.outputs);
        let weights: fn(&mut Unit) -> (&mut usize, usize) = |unit| (&mut unit.weights, unit.filter.weights());
        let gammas: fn(&mut Unit) -> (&mut usize, usize) = |unit| (&mut unit.affine.gamma, unit.filter.outputs);
        let [biases_end, weights_end, trained_end] = [betas, weights, gammas].map(|field| place(true, field));
        let [all_weights_end, ..] = [weights, betas, gammas].map(|field| place(false, field));
        let mut all = 0;
        for trained in [true, false] {
            place(trained, |unit| (&mut unit.affine.mean, unit.filter.outputs));
            all = place(trained, |unit| (&mut unit.affine.variance, unit.filter.outputs));
        }
        self.sections = [biases_end, weights_end, trained_end, all];
        self.weights_end = all_weights_end;
        for unit in &mut self.units {
            unit.coefficients = self.coefficients;
            self.coefficients += COEFFICIENTS * unit.filter.outputs;
        }
    }
}
