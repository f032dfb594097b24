//! A plan in the making. Each operation adds its steps to it, and so does the loss.

use std::sync::Arc;

use super::layout::{Layout, Offset};
use super::{Columns, Extent, Partial, Place, Step, Tensor};
use crate::gpu::tiling::Tiles;
use crate::net::graph::{Graph, NodeId};

/// One output of the graph, in a tensor of its own.
#[derive(Clone, Copy)]
pub struct Output {
    pub node: NodeId,
    pub logits: Place,
    /// Whoever reads the logits must add this, which saves a pass over them.
    pub bias: Offset,
}

pub struct Plan<'a> {
    pub graph: &'a Graph,
    pub layout: &'a Layout,
    pub tiles: &'a Tiles,
    pub training: bool,
    pub frozen_statistics: bool,
    pub steps: Vec<Step>,
    /// Run once, when the parameters have been uploaded. They touch no tensor.
    pub setup: Vec<Step>,
    pub tensors: Vec<Tensor>,
    pub constants: Vec<Vec<f32>>,
    /// By node: its output, what its backward pass needs, and its gradient so far.
    pub values: Vec<Option<Place>>,
    pub kept: Vec<Option<Place>>,
    pub gradients: Vec<Option<Place>>,
    /// By node, if its output is never written, what its readers compute it from.
    pub deferred: Vec<Option<Columns>>,
    /// By node, whether its gradient would reach a trained parameter.
    pub learns: Vec<bool>,
    /// After so many steps, the gradients of the convolution weights are complete from this offset on.
    pub completions: Vec<(usize, usize)>,
}

impl<'a> Plan<'a> {
    pub fn new(graph: &'a Graph, layout: &'a Layout, tiles: &'a Tiles) -> Self {
        let nothing = vec![None; graph.nodes.len()];
        Self {
            graph,
            layout,
            tiles,
            training: false,
            frozen_statistics: false,
            steps: Vec::new(),
            setup: Vec::new(),
            tensors: Vec::new(),
            constants: Vec::new(),
            values: nothing.clone(),
            kept: nothing.clone(),
            gradients: nothing,
            deferred: vec![None; graph.nodes.len()],
            learns: vec![false; graph.nodes.len()],
            completions: Vec::new(),
        }
    }

    pub fn push(&mut self, step: Step) {
        self.steps.push(step);
    }

    pub fn value(&self, node: NodeId) -> Place {
        self.values[node].expect("every node's value has a place before any step is planned")
    }

    /// A new matrix with a row per cell.
    pub fn cells(&mut self, stride: usize, width: usize, bytes: usize) -> Place {
        self.tensors.push(Tensor::Cells { stride, width, bytes });
        Place { tensor: self.tensors.len() - 1, offset: 0, columns: width }
    }

    /// A new matrix of activations with the node's shape.
    pub fn like(&mut self, node: NodeId) -> Place {
        let stride = if node == 0 { self.layout.gather.stride } else { self.graph.nodes[node].stride };
        self.cells(stride, self.layout.channels[node].width, self.tiles.format.bytes())
    }

    /// New space for so many 32-bit words.
    pub fn scratch(&mut self, words: impl Fn(Extent) -> usize + Send + Sync + 'static) -> Place {
        self.tensors.push(Tensor::Scratch(Arc::new(words)));
        Place { tensor: self.tensors.len() - 1, offset: 0, columns: 0 }
    }

    pub fn partial(&mut self, width: usize, rows: impl Fn(Extent) -> usize + Copy + Send + Sync + 'static) -> Partial {
        Partial { place: self.scratch(move |extent| width * rows(extent)), width, rows: Arc::new(rows) }
    }

    pub fn constant(&mut self, values: Vec<f32>) -> Offset {
        self.constants.push(values);
        Offset::Constant(self.constants.len() - 1)
    }
}
