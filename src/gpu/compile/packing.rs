//! Named tensors in PyTorch's layouts, to and from the flat buffers of a [`Layout`].

use std::collections::HashSet;

use super::layout::{Body, Layout};
use crate::error::{Error, Result};
use crate::net::chains::{Affine, Filters};
use crate::net::graph::{Graph, ParamId};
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
        for (bundle, part) in layout.bundles.iter().flat_map(|it| it.parts.iter().map(move |part| (it, part))) {
            let mut add = |param: ParamId, start: usize, offsets: Vec<usize>| {
                let starts = layout.channels[part.chain.output].columns.iter().map(|it| start + part.first + it);
                let (name, shape) = (graph.name(param).to_owned(), graph.params[param].shape.clone());
                entries.push(Entry { name, shape, starts: starts.collect(), offsets });
            };
            let vectors = bundle.vectors;
            match part.chain.affine {
                Some(Affine::Norm(norm)) => {
                    let starts = [vectors.gamma, vectors.beta, vectors.mean, vectors.variance];
                    let params = [norm.gain, norm.bias, norm.mean, norm.variance];
                    params.into_iter().zip(starts).for_each(|(param, start)| add(param, start, vec![0]));
                }
                Some(Affine::Bias(param) | Affine::Scale(param)) => {
                    add(param, vectors.of(graph.params[param].role), vec![0])
                }
                None => {}
            }
            match (part.chain.filters, bundle.body) {
                (Some(Filters::Dense { weight, window }), Body::Dense(filter)) => {
                    let (inputs, kernel) = (graph.nodes[bundle.input].channels, window.kernel);
                    let fold = if bundle.input == 0 { layout.fold } else { 1 };
                    let offsets = (0..inputs * kernel * kernel).map(|index| {
                        let (input, y, x) = (index / (kernel * kernel), index / kernel % kernel, index % kernel);
                        let tap = y / fold * filter.kernel + x / fold;
                        let column =
                            layout.channels[bundle.input].columns[(y % fold * fold + x % fold) * inputs + input];
                        (tap * filter.inputs + column) * bundle.width
                    });
                    add(weight, bundle.weights, offsets.collect());
                }
                (Some(Filters::Depthwise { weight, kernel }), _) => {
                    add(weight, bundle.weights, (0..kernel * kernel).map(|tap| tap * bundle.width).collect());
                }
                (Some(Filters::Dense { .. }) | None, _) => {}
            }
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
        let packed: HashSet<_> = self.0.iter().map(|entry| &entry.name).collect();
        let others = weights.iter().filter(|(name, _)| !packed.contains(name));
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
