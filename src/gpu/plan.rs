//! A graph turned into a fixed list of steps, forward and then backward.

use super::layout::{Layout, Unit};
use super::slots::{Slots, Tensor};
use super::steps::{Place, Step};
use crate::gpu::runtime::Format;
use crate::kernels::spatial::Source;
use crate::net::graph::{Graph, NodeId, Op};

pub struct Plan {
    pub steps: Vec<Step>,
    pub tensors: Vec<Tensor>,
    pub slots: Slots,
    /// Each level's logits, without their bias. Only a plan for inference keeps them to its end.
    pub logits: Vec<Place>,
}

impl Plan {
    pub fn new(graph: &Graph, layout: &Layout, format: Format, training: bool) -> Self {
        let nothing = vec![None; graph.nodes.len()];
        let mut builder = Builder {
            graph,
            layout,
            bytes: format.bytes(),
            steps: Vec::new(),
            tensors: Vec::new(),
            values: Vec::new(),
            kept: nothing.clone(),
            gradients: nothing,
            learns: vec![false; graph.nodes.len()],
        };
        builder.place_values();
        (0..graph.nodes.len()).for_each(|node| builder.forward(node, training));
        let logits: Vec<Place> = graph.heads.iter().filter_map(|&head| builder.kept[head]).collect();
        if training {
            builder.loss();
            (0..graph.nodes.len()).rev().for_each(|node| builder.backward(node));
        }
        let Builder { steps, tensors, .. } = builder;
        let slots = Slots::assign(&steps, &tensors, if training { &[] } else { &logits });
        Self { steps, tensors, slots, logits }
    }
}

struct Builder<'a> {
    graph: &'a Graph,
    layout: &'a Layout,
    bytes: usize,
    steps: Vec<Step>,
    tensors: Vec<Tensor>,
    /// By node: its output, what its backward pass needs (a unit's product, a pool's choices), and its gradient so far.
    values: Vec<Place>,
    kept: Vec<Option<Place>>,
    gradients: Vec<Option<Place>>,
    /// Whether a trained parameter lies at or before the node.
    learns: Vec<bool>,
}

impl<'a> Builder<'a> {
    fn tensor(&mut self, node: NodeId, width: usize, bytes: usize) -> Place {
        let stride = if node == 0 { self.layout.fold } else { self.graph.nodes[node].stride };
        self.tensors.push(Tensor { stride, width, bytes });
        Place { tensor: self.tensors.len() - 1, offset: 0, columns: width }
    }

    fn like(&mut self, node: NodeId) -> Place {
        self.tensor(node, self.layout.channels[node].width, self.bytes)
    }

    /// A concat's inputs, each with its columns of `whole`.
    fn members(&self, concat: NodeId, whole: Place) -> Vec<(NodeId, Place)> {
        let mut end = 0;
        let member = |&member: &NodeId| {
            let width = self.layout.channels[member].width;
            end += width;
            (member, whole.part(end - width, width))
        };
        self.graph.nodes[concat].inputs.iter().map(member).collect()
    }

    /// The unit that runs in this node's turn.
    fn unit(&self, node: NodeId) -> Option<(usize, &'a Unit)> {
        self.layout.units.iter().enumerate().find(|(_, unit)| unit.parts[0].node == node)
    }

    /// A concat's inputs are written straight into it. One that two concats read is copied into the other.
    fn place_values(&mut self) {
        let mut values = vec![None; self.graph.nodes.len()];
        for node in (0..values.len()).rev() {
            let place = *values[node].get_or_insert_with(|| self.like(node));
            if self.graph.nodes[node].op == Op::Concat {
                for (member, part) in self.members(node, place) {
                    values[member].get_or_insert(part);
                }
            }
        }
        self.values = values.into_iter().flatten().collect();
    }

    fn resample(&mut self, source: Source, from: Place, to: Place, choices: Option<Place>) {
        self.steps.push(Step::Resample { source, from, to, choices, add: false });
    }

    fn forward(&mut self, id: NodeId, training: bool) {
        let (node, to) = (&self.graph.nodes[id], self.values[id]);
        self.learns[id] |= node.inputs.iter().any(|&input| self.learns[input]);
        match node.op {
            Op::Input => self.steps.push(Step::ReadImages { to }),
            Op::Conv { .. } | Op::Head { .. } => self.convolve(id, training),
            Op::Add => {}
            Op::Upsample => self.resample(Source::Coarser, self.values[node.inputs[0]], to, None),
            Op::MaxPool { kernel } => {
                self.kept[id] = Some(self.tensor(id, to.columns, size_of::<u32>()));
                self.resample(Source::Largest(kernel), self.values[node.inputs[0]], to, self.kept[id]);
            }
            Op::Concat => {
                for (member, part) in self.members(id, to) {
                    if self.values[member] != part {
                        self.resample(Source::Same, self.values[member], part, None);
                    }
                }
            }
        }
    }

    fn convolve(&mut self, node: NodeId, training: bool) {
        let Some((index, unit)) = self.unit(node) else { return };
        let z = self.tensor(node, unit.filter.outputs, self.bytes);
        self.kept[node] = Some(z);
        let sum = training && unit.level.is_none();
        self.steps.push(Step::Convolve { unit: index, from: self.values[unit.input], z, sum });
        if sum {
            self.steps.push(Step::Statistics { unit: index });
        }
        for part in &unit.parts {
            self.learns[part.node] |= unit.trained;
            if unit.level.is_none() {
                let (to, residual) = (self.values[part.output], part.residual.map(|node| self.values[node]));
                self.steps.push(Step::Activate { unit: index, z: z.part(part.first, to.columns), residual, to });
            }
        }
    }

    fn loss(&mut self) {
        let heads = self.graph.heads.iter().filter_map(|&head| Some((head, self.unit(head)?.0, self.kept[head]?)));
        let heads: Vec<_> = heads.collect();
        self.steps.extend(heads.iter().map(|&(_, unit, _)| Step::CountMatches { unit }));
        for (head, unit, logits) in heads {
            let gradient = self.like(head);
            self.gradients[head] = Some(gradient);
            self.steps.push(Step::Loss { unit, logits, gradient });
        }
        self.steps.push(Step::TotalLoss);
    }

    /// Where to put a share of the node's gradient, and whether an earlier share is there.
    fn gradient(&mut self, node: NodeId) -> (Place, bool) {
        let earlier = self.gradients[node];
        let place = earlier.unwrap_or_else(|| self.like(node));
        self.gradients[node] = Some(place);
        (place, earlier.is_some())
    }

    /// Hands a gradient on to `node`. The first unchanged one is not copied: later shares are added where it lies.
    fn pass_back(&mut self, source: Source, from: Place, node: NodeId, choices: Option<Place>) {
        if !self.learns[node] {
            return;
        }
        if source == Source::Same && self.gradients[node].is_none() {
            self.gradients[node] = Some(from);
        } else {
            let (to, add) = self.gradient(node);
            self.steps.push(Step::Resample { source, from, to, choices, add });
        }
    }

    fn backward(&mut self, id: NodeId) {
        let node = &self.graph.nodes[id];
        match (&node.op, self.gradients[id]) {
            (Op::Conv { .. } | Op::Head { .. }, _) => self.convolve_backward(id),
            (Op::Upsample, Some(gradient)) => self.pass_back(Source::Finer, gradient, node.inputs[0], None),
            (&Op::MaxPool { kernel }, Some(gradient)) => {
                self.pass_back(Source::Choosers(kernel), gradient, node.inputs[0], self.kept[id]);
            }
            (Op::Concat, Some(gradient)) => {
                for (member, part) in self.members(id, gradient) {
                    self.pass_back(Source::Same, part, member, None);
                }
            }
            _ => {}
        }
    }

    fn convolve_backward(&mut self, node: NodeId) {
        let (Some((index, unit)), Some(mut z), true) = (self.unit(node), self.kept[node], self.learns[node]) else {
            return;
        };
        for part in &unit.parts {
            let Some(gradient) = self.gradients[part.output] else { continue };
            let own = unit.level.is_none().then(|| z.part(part.first, gradient.columns));
            self.steps.push(Step::GradientSums { unit: index, gradient, z: own });
            self.steps.push(Step::GradientMeans { unit: index, first: part.first, columns: gradient.columns });
            match own {
                Some(z) => self.steps.push(Step::InputGradient { unit: index, gradient, z }),
                None => z = gradient,
            }
            if let Some(residual) = part.residual {
                self.pass_back(Source::Same, gradient, residual, None);
            }
        }
        if unit.trained {
            self.steps.push(Step::WeightGradient { unit: index, input: self.values[unit.input], z });
        }
        if self.learns[unit.input] {
            let (to, add) = self.gradient(unit.input);
            self.steps.push(Step::DataGradient { unit: index, z, to, add });
        }
    }
}
