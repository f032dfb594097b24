//! Named tensors in YOLOv5's layouts, to and from the flat buffers of a [`Layout`].

use super::layout::Layout;
use crate::error::{Error, Result};
use crate::net::graph::{Graph, Op};
use crate::net::weights::{HostTensor, Weights};

/// One named tensor. The value `[output][rest]` lies at `starts[output] + offsets[rest]`.
struct Entry {
    name: String,
    shape: Vec<usize>,
    starts: Vec<usize>,
    offsets: Vec<usize>,
}

pub struct Packing(Vec<Entry>);

impl Packing {
    pub fn new(graph: &Graph, layout: &Layout) -> Self {
        let mut entries = Vec::new();
        for (unit, part) in layout.units.iter().flat_map(|unit| unit.parts.iter().map(move |part| (unit, part))) {
            let node = &graph.nodes[part.node];
            let mut add = |name: String, start: usize, rest: &[usize], offsets: Vec<usize>| {
                let starts = layout.channels[part.node].columns.iter().map(|it| start + part.first + it).collect();
                entries.push(Entry { name, shape: [&[node.channels], rest].concat(), starts, offsets });
            };
            let (name, kernel) = match &node.op {
                Op::Conv { name, kernel, .. } => {
                    let it = unit.affine;
                    let fields = ["weight", "bias", "running_mean", "running_var"];
                    for (field, start) in fields.into_iter().zip([it.gamma, it.beta, it.mean, it.variance]) {
                        add(format!("{name}.bn.{field}"), start, &[], vec![0]);
                    }
                    (format!("{name}.conv.weight"), *kernel)
                }
                Op::Head { name } => {
                    add(format!("{name}.bias"), unit.affine.beta, &[], vec![0]);
                    (format!("{name}.weight"), 1)
                }
                _ => continue,
            };
            let inputs = graph.nodes[unit.input].channels;
            let fold = if unit.input == 0 { layout.fold } else { 1 };
            let offsets = (0..inputs * kernel * kernel).map(|index| {
                let (input, y, x) = (index / (kernel * kernel), index / kernel % kernel, index % kernel);
                let tap = y / fold * unit.filter.kernel + x / fold;
                let column = layout.channels[unit.input].columns[(y % fold * fold + x % fold) * inputs + input];
                (tap * unit.filter.inputs + column) * unit.filter.outputs
            });
            add(name, unit.weights, &[inputs, kernel, kernel], offsets.collect());
        }
        Self(entries)
    }

    /// A whole model.
    pub fn model(&self, weights: &Weights, length: usize) -> Result<Vec<f32>> {
        match self.0.iter().find(|entry| !weights.contains_key(&entry.name)) {
            Some(entry) => Err(Error::input(format!("the model has no {}; use other weights", entry.name))),
            None => self.pack(weights, length, 1.0),
        }
    }

    /// The first `length` values times `factor`, with zeros for missing tensors.
    pub fn pack(&self, weights: &Weights, length: usize, factor: f32) -> Result<Vec<f32>> {
        let mut flat = vec![0.0; length];
        for entry in self.within(length) {
            let Some(HostTensor { shape, values }) = weights.get(&entry.name) else { continue };
            if *shape != entry.shape {
                let (name, needed) = (&entry.name, &entry.shape);
                return Err(Error::input(format!(
                    "{name} is {shape:?}, but the model needs {needed:?}; use other weights"
                )));
            }
            entry.visit(|index, place| flat[place] = values[index] * factor);
        }
        Ok(flat)
    }

    /// The tensors that `flat` holds, times `factor`.
    pub fn unpack(&self, flat: &[f32], factor: f32) -> Weights {
        let tensor = |entry: &Entry| {
            let mut tensor = HostTensor::filled(entry.shape.clone(), 0.0);
            entry.visit(|index, place| tensor.values[index] = flat[place] * factor);
            (entry.name.clone(), tensor)
        };
        self.within(flat.len()).map(tensor).collect()
    }

    /// The tensors that never go to the GPU, such as the anchors.
    pub fn others(&self, weights: &Weights) -> Weights {
        let others = weights.iter().filter(|(name, _)| self.0.iter().all(|entry| entry.name != **name));
        others.map(|(name, tensor)| (name.clone(), tensor.clone())).collect()
    }

    fn within(&self, length: usize) -> impl Iterator<Item = &Entry> {
        self.0.iter().filter(move |entry| entry.starts[0] < length)
    }
}

impl Entry {
    /// Gives each value's index in the tensor and in the buffer. Runs of outputs keep both sides in the cache.
    fn visit(&self, mut each: impl FnMut(usize, usize)) {
        const RUN: usize = 16;
        for (run, starts) in self.starts.chunks(RUN).enumerate() {
            for (rest, offset) in self.offsets.iter().enumerate() {
                for (output, start) in (run * RUN..).zip(starts) {
                    each(output * self.offsets.len() + rest, start + offset);
                }
            }
        }
    }
}
