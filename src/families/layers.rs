//! Walks a description's rows, and has each row's module add itself to the graph.

use std::sync::Arc;

use super::arguments::{Arguments, count};
use super::spec::{Inputs, Row, Spec};
use super::{Family, Head};
use crate::net::activation::Activation;
use crate::net::builder::{Builder, Built, MAX_CHANNELS, MAX_OPERATIONS, Name, Problem};
use crate::net::chains::Fusions;
use crate::net::graph::{Graph, NodeId};
use crate::net::summary::Summary;

// YOLOv7x has 122 layers, and YOLOv5x6 has 141 million parameters.
const MAX_LAYERS: usize = 512;
const MAX_PARAMETERS: u64 = 500_000_000;
const MAX_CLASSES: usize = 50_000;

/// A module's name in a row, and how it is built.
pub type Maker = (&'static str, Make);

#[derive(Clone, Copy)]
pub enum Make {
    /// It has one input, and a row's repeats are copies of it.
    Single(fn(&mut Layers, &Name, NodeId, &mut Arguments) -> Built),
    /// It has one input, and takes the row's repeats for the blocks inside it.
    Repeating(fn(&mut Layers, &Name, NodeId, usize, &mut Arguments) -> Built),
    /// It has several inputs.
    Joining(fn(&mut Layers, &Name, &[NodeId], &mut Arguments) -> Built),
}

/// A PyTorch module that the rows stand for.
pub struct Expected {
    pub name: String,
    /// The first is the usual one.
    pub classes: &'static [&'static str],
    /// Each on both axes, where it is a pair.
    pub numbers: Vec<(&'static str, f64)>,
}

/// An activation module that the rows stand for.
pub struct ExpectedActivation {
    pub name: String,
    pub activation: Activation,
    /// It is the model's usual one because nothing says otherwise.
    pub is_usual: bool,
}

pub struct Layers<'a> {
    pub spec: &'a Spec,
    pub net: Builder,
    /// A channel count that is not scaled, since the family's own code takes it for its head's.
    pub unscaled_channels: Option<usize>,
    /// The family's own code finds its strides by running zeros through a new model, which moves its statistics.
    pub is_probed: bool,
    pub head: Option<Arc<dyn Head>>,
    pub expected: Vec<Expected>,
    pub activations: Vec<ExpectedActivation>,
    /// Of each finished layer: its last node, and the layers that it reads.
    pub outputs: Vec<NodeId>,
    pub sources: Vec<Vec<i64>>,
}

impl<'a> Layers<'a> {
    pub fn build(spec: &'a Spec, family: &dyn Family) -> Result<Self, Problem> {
        check_totals(spec)?;
        let mut layers = Self {
            spec,
            net: Builder::new(Fusions::allowed().map_err(|error| error.to_string())?),
            unscaled_channels: None,
            is_probed: false,
            head: None,
            expected: Vec::new(),
            activations: Vec::new(),
            outputs: Vec::new(),
            sources: Vec::new(),
        };
        family.prepare(&mut layers)?;
        let makers = family.modules();
        for (layer, row) in spec.rows().enumerate() {
            layers.net.layer = layer;
            let output =
                layers.layer(row, &makers).map_err(|problem| format!("layer {layer} ({}): {problem}", row.2))?;
            layers.outputs.push(output);
        }
        Ok(layers)
    }

    /// People drop an output by editing the head's inputs alone. The layers that fed it are then left out.
    pub fn finish(self) -> Result<(Graph, Arc<dyn Head>), Problem> {
        let head = self.head.ok_or("the last layer is not Detect; end `head` with one")?;
        let graph = self.net.graph.pruned();
        match Summary::of(&graph).parameters {
            ..=MAX_PARAMETERS => Ok((graph, head)),
            found => Err(format!("{found} parameters, over the limit of {MAX_PARAMETERS}; lower `width_multiple`")),
        }
    }

    fn layer(&mut self, Row(inputs, repeats, module, arguments): &Row, makers: &[Maker]) -> Built {
        let Some(&(_, make)) = makers.iter().find(|(known, _)| known == module) else {
            let names: Vec<_> = makers.iter().map(|(name, _)| *name).collect();
            return Err(format!("this module is not supported; use {}", names.join(", ")));
        };
        if self.head.is_some() {
            return Err("it comes after Detect; make Detect the last layer".into());
        }
        let (name, inputs) = (Name::layer(self.net.layer), self.resolve(inputs)?);
        let repeats = match count(&(*repeats).into(), "the repeat count", 1..=MAX_OPERATIONS)? {
            1 => 1,
            many => ((many as f64 * self.spec.depth_multiple).round_ties_even() as usize).max(1),
        };
        let mut read = |build: &dyn Fn(&mut Self, &mut Arguments) -> Built| {
            let mut arguments = Arguments::new(arguments);
            build(self, &mut arguments).and_then(|output| arguments.finish().map(|()| output))
        };
        match (make, &inputs[..]) {
            (Make::Joining(_), _) if repeats > 1 => Err("it cannot be repeated; set its repeats to 1".into()),
            (Make::Joining(make), _) => read(&|layers, arguments| make(layers, &name, &inputs, arguments)),
            (Make::Repeating(make), &[x]) => read(&|layers, arguments| make(layers, &name, x, repeats, arguments)),
            (Make::Single(make), &[x]) => (0..repeats).try_fold(x, |x, at| {
                let name = if repeats == 1 { name.clone() } else { name.member(at) };
                read(&|layers, arguments| make(layers, &name, x, arguments))
            }),
            _ => Err(format!("it has {} inputs; give it one, after a Concat if need be", inputs.len())),
        }
    }

    fn resolve(&mut self, inputs: &Inputs) -> Result<Vec<NodeId>, Problem> {
        let (layer, given) = (self.net.layer as i64, inputs.list());
        let node = |&from: &i64| match if from < 0 { layer + from } else { from } {
            -1 if layer == 0 => Ok(0),
            earlier if (0..layer).contains(&earlier) => Ok(self.outputs[earlier as usize]),
            _ => Err(format!("it reads layer {from}, which does not come before it; layers count from 0")),
        };
        if given.is_empty() {
            return Err("it has no inputs; use -1 for the layer before".into());
        }
        let nodes = given.iter().map(node).collect::<Result<_, _>>()?;
        self.sources.push(given.iter().map(|&from| if from < 0 { layer + from } else { from }).collect());
        Ok(nodes)
    }

    /// Reads a module's first argument.
    pub fn scaled_channels(&self, arguments: &mut Arguments) -> Result<usize, Problem> {
        let channels = arguments.count("the channel count", 1..=MAX_CHANNELS)?;
        let channels = channels.ok_or("it has no channel count; give one as its first argument")?;
        if self.unscaled_channels == Some(channels) {
            return Ok(channels);
        }
        let (capped, multiple) =
            (channels.min(self.spec.max_channels.unwrap_or(channels)), self.spec.channel_multiple.unwrap_or(8));
        Ok((capped as f64 * self.spec.width_multiple / multiple as f64).ceil() as usize * multiple)
    }

    /// Notes what a `.pt` file must hold under this name.
    pub fn expect(&mut self, name: &Name, classes: &'static [&'static str], numbers: &[(&'static str, f64)]) {
        self.expected.push(Expected { name: name.key.clone(), classes, numbers: numbers.into() });
    }

    /// Applies the activation module `name`: the one that is `given`, or the model's usual one.
    pub fn activate(&mut self, name: &Name, x: NodeId, given: Option<Activation>) -> Built {
        let chosen = self.spec.activations.get(&name.key).copied().or(given);
        let activation = chosen.or(self.spec.activation).unwrap_or(Activation::Silu);
        self.activations.push(ExpectedActivation { name: name.key.clone(), activation, is_usual: chosen.is_none() });
        self.net.activate(name, x, activation)
    }
}

impl Inputs {
    fn list(&self) -> &[i64] {
        match self {
            Self::One(from) => std::slice::from_ref(from),
            Self::Many(list) => list,
        }
    }
}

fn check_totals(spec: &Spec) -> Result<(), Problem> {
    let layers = spec.rows().count();
    if layers > MAX_LAYERS {
        return Err(format!("{layers} layers, over the limit of {MAX_LAYERS}; remove some"));
    }
    for (key, multiple) in [("depth_multiple", spec.depth_multiple), ("width_multiple", spec.width_multiple)] {
        if !(multiple > 0.0 && multiple <= 64.0) {
            return Err(format!("`{key}` is {multiple}; use a number above 0 and up to 64"));
        }
    }
    count(&spec.channel_multiple.unwrap_or(8).into(), "`channel_multiple`", 1..=256)?;
    count(&spec.nc.into(), "the class count `nc`", 1..=MAX_CLASSES).map(drop)
}
