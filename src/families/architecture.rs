//! A model without its weights.

use std::collections::HashMap;
use std::fmt::Display;
use std::sync::Arc;

use super::head::ClassRows;
use super::layers::Layers;
use super::{Family, Head, Loss, LossOptions, Spec};
use crate::error::{Error, Result};
use crate::net::graph::Graph;
use crate::net::params::Role;
use crate::net::weights::Weights;

#[derive(Clone)]
pub struct Architecture {
    pub spec: Spec,
    pub graph: Graph,
    pub head: Arc<dyn Head>,
}

impl Architecture {
    /// For `spec.nc` classes. Messages begin with `origin`.
    pub fn build(spec: &Spec, origin: impl Display) -> Result<Self> {
        let build = || {
            let (graph, head) = Layers::build(spec, spec.family()?)?.finish()?;
            Ok(Self { spec: spec.clone(), graph, head })
        };
        build().map_err(|problem: String| Error::input(format!("{origin}: {problem}")))
    }

    pub fn family(&self) -> &'static dyn Family {
        self.spec.family().expect("it was built by its family")
    }

    pub fn classes(&self) -> usize {
        self.spec.nc
    }

    pub fn loss(&self, options: &LossOptions, weights: &Weights) -> Arc<dyn Loss> {
        self.head.loss(options, weights)
    }

    /// Without what only training needs. None if `one_to_one` asks for a head that the model lacks.
    pub fn for_inference(&self, one_to_one: bool) -> Option<Self> {
        let Some((outputs, head)) = self.head.for_inference(one_to_one) else {
            return (!one_to_one).then(|| self.clone());
        };
        let outputs = outputs.into_iter().map(|index| self.graph.outputs[index]).collect();
        Some(Self { graph: Graph { outputs, ..self.graph.clone() }.pruned(), head, ..self.clone() })
    }

    /// Copies the entries of equal name and shape, and returns how many there were. Anchors are among the buffers.
    pub fn transfer(&self, from: &Weights, into: &mut Weights, with_buffers: bool) -> usize {
        let mut copied = 0;
        for param in self.graph.params.iter().filter(|param| with_buffers || param.role != Role::Buffer) {
            if let Some(source) = from.get(&param.name).filter(|source| source.shape == param.shape) {
                into.insert(param.name.clone(), source.clone());
                copied += 1;
            }
        }
        self.head.complete_transfer(from, into);
        copied
    }

    /// Gives each class the head's rows of the source's class of the same name, and the others their `fresh` ones.
    /// Returns the classes that were found. If there are none, `into` stays as it is.
    pub fn carry_classes(
        &self,
        (from, from_names): (&Weights, &[String]),
        fresh: &Weights,
        into: &mut Weights,
        names: &[String],
    ) -> Vec<usize> {
        let key = |name: &String| name.trim().to_lowercase();
        let sources: HashMap<_, _> = from_names.iter().map(key).zip(0..from_names.len()).rev().collect();
        let pairs = Vec::from_iter((0..names.len()).filter_map(|own| Some((own, *sources.get(&key(&names[own]))?))));
        let ClassRows { names: params, groups, leading } = self.head.class_rows();
        let [own_rows, source_rows] = [names, from_names].map(|names| leading + names.len());
        let mut has_carried = false;
        for name in params.iter().filter(|_| !pairs.is_empty()) {
            let mut tensor = fresh[name].clone();
            let width = tensor.values.len() / (groups * own_rows);
            let Some(source) = from.get(name).filter(|it| it.values.len() == groups * source_rows * width) else {
                continue;
            };
            let rows = (0..leading)
                .map(|row| (row, row))
                .chain(pairs.iter().map(|&(to, from)| (leading + to, leading + from)));
            for ((to, from), group) in rows.flat_map(|pair| (0..groups).map(move |group| (pair, group))) {
                let row = &source.values[(group * source_rows + from) * width..][..width];
                tensor.values[(group * own_rows + to) * width..][..width].copy_from_slice(row);
            }
            into.insert(name.clone(), tensor);
            has_carried = true;
        }
        pairs.into_iter().filter(|_| has_carried).map(|(own, _)| own).collect()
    }
}

#[cfg(test)]
impl Architecture {
    /// A built-in model, after `change` to its description.
    pub fn named(name: &str, change: impl FnOnce(&mut Spec)) -> Self {
        let mut spec = super::load_spec(name.as_ref()).unwrap();
        change(&mut spec);
        Self::build(&spec, name).unwrap()
    }

    pub fn from_text(text: &str) -> Result<Self> {
        let description = crate::files::text::parse_yaml(text, "my.yaml")?;
        Self::build(&super::read_spec(&description, Some("my.yaml"), "my.yaml")?, "my.yaml")
    }
}
