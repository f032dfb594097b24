//! Where a graph's channels and parameters lie on the GPU, and which of its chains run together.

use std::collections::HashMap;

use super::channels::{Channels, arrange};
use crate::gpu::tiling::Filter;
use crate::net::chains::{Affine, Chain, Filters, Turn, turns};
use crate::net::graph::{Graph, NodeId, Op, Window};
use crate::net::params::Role;

/// Coefficients per channel. They lie as `[channel / 4][6][4]`: the scale and shift that give the activation's input,
/// the mean and reciprocal deviation, and the means of the gradient and of its product with the normalised value.
pub const COEFFICIENTS: usize = 6;

/// The ends of the flat parameters' sections: biases, convolution weights, gains, then all that only the EMA follows.
/// The gradients and moments end with the third.
pub type Sections = [usize; 4];

/// Where some floats start that no batch changes.
#[derive(Clone, Copy, Debug)]
pub enum Offset {
    Parameters(usize),
    /// One of the plan's constants.
    Constant(usize),
}

/// A bundle's vectors in the flat parameters, as offsets. Those that it does not have stay zero.
#[derive(Clone, Copy, Debug, Default)]
pub struct Vectors {
    pub gamma: usize,
    pub beta: usize,
    pub mean: usize,
    pub variance: usize,
}

impl Vectors {
    /// Of the trained vector with this role.
    pub fn of(self, role: Role) -> usize {
        if role == Role::Bias { self.beta } else { self.gamma }
    }
}

/// A bundle's convolution. Its weights lie as `[ky, kx, input][output]`, or `[ky, kx][channel]`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Body {
    Dense(Filter),
    Depthwise { kernel: usize },
    None,
}

/// Chains that run as one. Convolutions of one input share a matrix product, so that the input is read once.
pub struct Bundle {
    pub input: NodeId,
    pub body: Body,
    /// The columns of all its parts.
    pub width: usize,
    /// Image pixels per output cell, along one side.
    pub stride: usize,
    pub trained: bool,
    /// The offset in the flat parameters.
    pub weights: usize,
    pub vectors: Vectors,
    /// The offset in the buffer of coefficients.
    pub coefficients: usize,
    pub parts: Vec<Part>,
}

impl Bundle {
    /// Rows of its weights.
    pub fn depth(&self) -> usize {
        match self.body {
            Body::Dense(filter) => filter.depth(),
            Body::Depthwise { kernel } => kernel * kernel,
            Body::None => 0,
        }
    }
}

/// One chain of a [`Bundle`].
pub struct Part {
    pub chain: Chain,
    /// Its columns in the bundle's.
    pub first: usize,
    pub width: usize,
}

/// What the GPU does in a node's turn.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Task {
    Bundle(usize),
    /// An earlier bundle has done it.
    Done,
    Alone,
}

pub struct Layout {
    /// The image pixels that become one cell of the input.
    pub gather: Window,
    /// The side of that window, if the first convolution's weights are rearranged for it. Otherwise 1.
    pub fold: usize,
    pub channels: Vec<Channels>,
    pub tasks: Vec<Task>,
    pub bundles: Vec<Bundle>,
    pub sections: Sections,
    /// The end of the last convolution weights, frozen ones included.
    pub weights_end: usize,
    pub coefficients: usize,
}

impl Layout {
    pub fn new(graph: &Graph, lanes: usize, frozen: &[usize]) -> Self {
        let (stem, mut channels) = (Stem::of(graph), arrange(graph, lanes));
        let fold = stem.map_or(1, |stem| stem.gather.kernel);
        if stem.is_some() {
            channels[0] = Channels::new([3 * fold * fold], lanes);
        }
        let side = graph.nodes[0].stride;
        let gather = stem.map_or(Window { kernel: side, stride: side, pad: 0 }, |stem| stem.gather);
        let (tasks, bundles) = (Vec::new(), Vec::new());
        let mut layout =
            Self { gather, fold, channels, tasks, bundles, sections: [0; 4], weights_end: 0, coefficients: 0 };
        let mut open = HashMap::new();
        for (node, turn) in graph.nodes.iter().zip(turns(graph)) {
            let task = match turn {
                Turn::Chain(chain) => layout.add(graph, chain, stem, !frozen.contains(&node.layer), &mut open),
                Turn::Fused => Task::Done,
                Turn::Alone => Task::Alone,
            };
            layout.tasks.push(task);
        }
        layout.place_parameters();
        layout
    }

    /// `open` has the bundles that may get siblings, by input, kernel, stride and whether they are trained.
    fn add(
        &mut self,
        graph: &Graph,
        chain: Chain,
        stem: Option<Stem>,
        trained: bool,
        open: &mut HashMap<(NodeId, usize, usize, bool), usize>,
    ) -> Task {
        let (input, width) = (chain.input, self.channels[chain.output].width);
        let body = match chain.filters {
            Some(Filters::Dense { window, .. }) => {
                let Window { kernel, stride, pad } = stem.filter(|_| input == 0).map_or(window, |stem| stem.rest);
                Body::Dense(Filter { inputs: self.channels[input].width, outputs: width, kernel, stride, pad })
            }
            Some(Filters::Depthwise { kernel, .. }) => Body::Depthwise { kernel },
            None => Body::None,
        };
        if let (Body::Dense(filter), Some(Affine::Norm(_)), None) = (body, chain.affine, chain.residual)
            && graph.fusions.siblings
        {
            let index = *open.entry((input, filter.kernel, filter.stride, trained)).or_insert(self.bundles.len());
            if let Some(sibling) = self.bundles.get_mut(index) {
                sibling.parts.push(Part { chain, first: sibling.width, width });
                sibling.width += width;
                sibling.body = Body::Dense(Filter { outputs: sibling.width, ..filter });
                return Task::Done;
            }
        }
        let (stride, parts) = (graph.nodes[chain.output].stride, vec![Part { chain, first: 0, width }]);
        let vectors = Vectors::default();
        self.bundles.push(Bundle { input, body, width, stride, trained, weights: 0, vectors, coefficients: 0, parts });
        Task::Bundle(self.bundles.len() - 1)
    }

    /// The optimiser's three groups come first, each in one run, so that one launch updates them all.
    fn place_parameters(&mut self) {
        type Field = fn(&mut Bundle) -> (usize, &mut usize);
        let mut end = 0;
        let mut place = |trained: bool, field: Field| {
            for bundle in self.bundles.iter_mut().filter(|bundle| bundle.trained == trained) {
                let (size, offset) = field(bundle);
                *offset = end;
                end += size;
            }
            end
        };
        let betas: Field = |it| (it.width, &mut it.vectors.beta);
        let weights: Field = |it| (it.depth() * it.width, &mut it.weights);
        let gammas: Field = |it| (it.width, &mut it.vectors.gamma);
        let [biases_end, weights_end, trained_end] = [betas, weights, gammas].map(|field| place(true, field));
        let [all_weights_end, ..] = [weights, betas, gammas].map(|field| place(false, field));
        let mut all = 0;
        for trained in [true, false] {
            place(trained, |it| (it.width, &mut it.vectors.mean));
            all = place(trained, |it| (it.width, &mut it.vectors.variance));
        }
        self.sections = [biases_end, weights_end, trained_end, all];
        self.weights_end = all_weights_end;
        for bundle in &mut self.bundles {
            bundle.coefficients = self.coefficients;
            self.coefficients += COEFFICIENTS * bundle.width;
        }
    }
}

/// A first convolution at stride 2 as two windows, of which reading the image does the first. Three channels would
/// leave most of each vector empty.
#[derive(Clone, Copy, PartialEq)]
struct Stem {
    gather: Window,
    rest: Window,
}

impl Stem {
    fn of(graph: &Graph) -> Option<Self> {
        let split = |op: Op| {
            let Op::Conv { window, .. } = op else { return None };
            match (window.kernel, window.stride) {
                (6, 2) => Some(Self { gather: Window::new(2, 2), rest: Window::new(3, 1) }),
                (3, 2) => Some(Self { gather: window, rest: Window::new(1, 1) }),
                _ => None,
            }
        };
        let mut stems = graph.nodes.iter().filter(|node| node.inputs.contains(&0)).map(|node| split(node.op));
        let first = stems.next()?.filter(|_| graph.fusions.stem && graph.nodes[0].channels == 3)?;
        stems.all(|stem| stem == Some(first)).then_some(first)
    }
}
