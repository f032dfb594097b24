//! Turns a description's rows into a [`Graph`], refusing what the graph cannot express and what is over the limits.

use std::fmt::Display;

use serde_yaml::Value;

use super::arguments::{Arguments, Problem, count, show};
use super::summary::Summary;
use crate::error::{Error, Result};
use crate::families::{Anchors, Inputs, Row, Spec};
use crate::net::graph::{Graph, Node, NodeId, Op};

// YOLOv5x6, the largest stock model, has 34 layers, 243 operations, up to 2560 channels and 141 million parameters.
const MAX_LAYERS: usize = 512;
const MAX_OPERATIONS: usize = 4096;
const MAX_CHANNELS: usize = 16_384;
const MAX_PARAMETERS: u64 = 500_000_000;
const MAX_CLASSES: usize = 50_000;
const MAX_ANCHORS: usize = 32;
const MAX_LEVELS: usize = 8;
const MAX_KERNEL: usize = 15;
const MAX_POOL: usize = 31;
const MAX_STRIDE: usize = 256;

const MODULES: &str = "Conv, C3, Bottleneck, SPP, SPPF, Concat, nn.Upsample and Detect";

/// Builds the graph for `spec.nc` classes. Messages begin with `origin`.
pub fn graph(spec: &Spec, origin: impl Display) -> Result<Graph> {
    build(spec).map_err(|problem| Error::input(format!("{origin}: {problem}")))
}

fn build(spec: &Spec) -> Result<Graph, Problem> {
    check_totals(spec)?;
    let input = Node { op: Op::Input, inputs: Vec::new(), channels: 3, stride: 1, layer: 0 };
    let anchors = anchors_per_level(&spec.anchors)?;
    let mut builder = Builder { spec, anchors, nodes: vec![input], outputs: Vec::new(), heads: Vec::new() };
    for (layer, row) in spec.backbone.iter().chain(&spec.head).enumerate() {
        let output = builder.layer(row).map_err(|problem| format!("layer {layer} ({}): {problem}", row.2))?;
        builder.outputs.push(output);
    }
    if builder.heads.is_empty() {
        return Err("the last layer is not Detect; end `head` with one".into());
    }
    let anchors_name = format!("model.{}.anchors", builder.outputs.len() - 1);
    let graph = Graph { nodes: builder.nodes, heads: builder.heads, classes: spec.nc, anchors, anchors_name };
    let graph = without_unread_nodes(graph);
    match Summary::of(&graph).parameters {
        ..=MAX_PARAMETERS => Ok(graph),
        found => Err(format!("{found} parameters, over the limit of {MAX_PARAMETERS}; lower `width_multiple`")),
    }
}

fn check_totals(spec: &Spec) -> Result<(), Problem> {
    let layers = spec.backbone.len() + spec.head.len();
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

fn anchors_per_level(anchors: &Anchors) -> Result<usize, Problem> {
    let per_level = match anchors {
        Anchors::Count(count) => *count,
        Anchors::Pixels(levels) => {
            let numbers = levels.first().map_or(0, Vec::len);
            if numbers % 2 == 1 || levels.iter().any(|level| level.len() != numbers) {
                return Err("`anchors` is uneven; give each output the same number of width, height pairs".into());
            }
            if let Some(size) = levels.iter().flatten().find(|size| !(size.is_finite() && **size > 0.0)) {
                return Err(format!("`anchors` has the size {size}; use sizes in pixels, above 0"));
            }
            numbers / 2
        }
    };
    count(&per_level.into(), "the number of `anchors` per output", 1..=MAX_ANCHORS)
}

/// People drop an output by editing Detect's inputs alone. The layers that fed it then do nothing.
fn without_unread_nodes(mut graph: Graph) -> Graph {
    let mut read = vec![false; graph.nodes.len()];
    for (id, node) in graph.nodes.iter().enumerate().rev() {
        if read[id] || graph.heads.contains(&id) {
            node.inputs.iter().chain([&id]).for_each(|&id| read[id] = true);
        }
    }
    let renumber = |id: &mut NodeId| *id = read[..*id].iter().filter(|&&kept| kept).count();
    graph.nodes = graph.nodes.into_iter().zip(&read).filter_map(|(node, kept)| kept.then_some(node)).collect();
    graph.nodes.iter_mut().flat_map(|node| &mut node.inputs).chain(&mut graph.heads).for_each(renumber);
    graph
}

struct Builder<'a> {
    spec: &'a Spec,
    anchors: usize,
    nodes: Vec<Node>,
    /// The last node of each finished layer.
    outputs: Vec<NodeId>,
    heads: Vec<NodeId>,
}

type Built = Result<NodeId, Problem>;

/// The modules, which read their arguments.
impl Builder<'_> {
    fn layer(&mut self, Row(inputs, repeats, module, arguments): &Row) -> Built {
        if !MODULES.replace(" and", ",").split(", ").any(|known| known == module) {
            return Err(format!("this module is not supported; use {MODULES}"));
        }
        if !self.heads.is_empty() {
            return Err("it comes after Detect; make Detect the last layer".into());
        }
        let name = format!("model.{}", self.outputs.len());
        let inputs = self.resolve(inputs)?;
        let repeats = match count(&(*repeats).into(), "the repeat count", 1..=MAX_OPERATIONS)? {
            1 => 1,
            many => ((many as f64 * self.spec.depth_multiple).round_ties_even() as usize).max(1),
        };
        match (module.as_str(), inputs.as_slice()) {
            ("Concat" | "Detect", _) if repeats > 1 => Err("it cannot be repeated; set its repeats to 1".into()),
            ("Concat", _) => self.concat_layer(inputs, Arguments::new(arguments)),
            ("Detect", _) => self.detect(&name, &inputs, Arguments::new(arguments)),
            ("C3", &[x]) => self.c3(&name, x, repeats, Arguments::new(arguments)),
            (_, &[x]) if repeats == 1 => self.single(module, &name, x, arguments),
            (_, &[x]) => (0..repeats).try_fold(x, |x, at| self.single(module, &format!("{name}.{at}"), x, arguments)),
            _ => Err(format!("it has {} inputs; give it one, after a Concat if need be", inputs.len())),
        }
    }

    fn resolve(&self, inputs: &Inputs) -> Result<Vec<NodeId>, Problem> {
        let layer = self.outputs.len() as i64;
        let node = |&from: &i64| match if from < 0 { layer + from } else { from } {
            -1 if layer == 0 => Ok(0),
            earlier if (0..layer).contains(&earlier) => Ok(self.outputs[earlier as usize]),
            _ => Err(format!("it reads layer {from}, which does not come before it; layers count from 0")),
        };
        match inputs {
            Inputs::One(from) => Ok(vec![node(from)?]),
            Inputs::Many(list) if list.is_empty() => Err("it has no inputs; use -1 for the layer before".into()),
            Inputs::Many(list) => list.iter().map(node).collect(),
        }
    }

    fn single(&mut self, module: &str, name: &str, x: NodeId, arguments: &[Value]) -> Built {
        let mut arguments = Arguments::new(arguments);
        let output = match module {
            "Conv" => self.conv_layer(name, x, &mut arguments),
            "Bottleneck" => {
                let (channels, shortcut, hidden) = self.block_arguments(&mut arguments)?;
                self.bottleneck(name, x, hidden, channels, shortcut)
            }
            "nn.Upsample" => self.upsample(x, &mut arguments),
            _ => self.pyramid(name, x, module == "SPPF", &mut arguments),
        }?;
        arguments.finish().map(|()| output)
    }

    fn scaled_channels(&self, arguments: &mut Arguments) -> Result<usize, Problem> {
        let channels = arguments.count("the channel count", 1..=MAX_CHANNELS)?;
        let channels = channels.ok_or("it has no channel count; give one as its first argument")?;
        // YOLOv5 leaves a count unscaled if it equals the head's. Its checkpoints have those shapes.
        if channels == self.head_channels() {
            return Ok(channels);
        }
        let multiple = self.spec.channel_multiple.unwrap_or(8);
        Ok((channels as f64 * self.spec.width_multiple / multiple as f64).ceil() as usize * multiple)
    }

    fn head_channels(&self) -> usize {
        self.anchors * (5 + self.spec.nc)
    }

    fn conv_layer(&mut self, name: &str, x: NodeId, arguments: &mut Arguments) -> Built {
        let channels = self.scaled_channels(arguments)?;
        let kernel = arguments.square("the kernel size", 1..=MAX_KERNEL)?.unwrap_or(1);
        let stride = arguments.square("the stride", 1..=2)?.unwrap_or(1);
        let pad = arguments.square("the padding", 0..=MAX_KERNEL)?.unwrap_or(kernel / 2);
        arguments.one("a group count of")?;
        arguments.one("a dilation of")?;
        if arguments.switch("the activation") != Ok(true) {
            return Err("only the default activation, SiLU, is supported; remove the last argument".into());
        }
        if stride == 1 && kernel % 2 == 0 {
            return Err(format!("the even kernel size {kernel} changes the image's size at stride 1; use an odd one"));
        }
        if pad != (kernel - 1) / 2 {
            return Err(format!("the padding {pad} changes the image's size; use {}", (kernel - 1) / 2));
        }
        self.conv(name.to_owned(), x, channels, kernel, stride)
    }

    /// What Bottleneck and C3 share: output channels, the shortcut, and the channels inside.
    fn block_arguments(&self, arguments: &mut Arguments) -> Result<(usize, bool, usize), Problem> {
        let channels = self.scaled_channels(arguments)?;
        let shortcut = arguments.switch("the shortcut")?;
        arguments.one("a group count of")?;
        Ok((channels, shortcut, (channels as f64 * arguments.expansion()?) as usize))
    }

    fn c3(&mut self, name: &str, x: NodeId, repeats: usize, mut arguments: Arguments) -> Built {
        let (channels, shortcut, hidden) = self.block_arguments(&mut arguments)?;
        arguments.finish()?;
        let mut deep = self.conv(format!("{name}.cv1"), x, hidden, 1, 1)?;
        for at in 0..repeats {
            deep = self.bottleneck(&format!("{name}.m.{at}"), deep, hidden, hidden, shortcut)?;
        }
        let shallow = self.conv(format!("{name}.cv2"), x, hidden, 1, 1)?;
        let joined = self.concat(vec![deep, shallow])?;
        self.conv(format!("{name}.cv3"), joined, channels, 1, 1)
    }

    /// SPP pools one input with several windows. SPPF chains one window three times.
    fn pyramid(&mut self, name: &str, x: NodeId, chained: bool, arguments: &mut Arguments) -> Built {
        let channels = self.scaled_channels(arguments)?;
        let window = |value| count(value, "the pool size", 1..=MAX_POOL);
        let windows = match (chained, arguments.take()) {
            (true, size) => vec![size.map_or(Ok(5), window)?; 3],
            (false, None) => vec![5, 9, 13],
            (false, Some(Value::Sequence(sizes))) => sizes.iter().map(window).collect::<Result<_, _>>()?,
            (false, Some(other)) => return Err(format!("the pool sizes are {}; use a list: [5, 9, 13]", show(other))),
        };
        let hidden = self.nodes[x].channels / 2;
        let mut parts = vec![self.conv(format!("{name}.cv1"), x, hidden, 1, 1)?];
        for kernel in windows {
            if kernel % 2 == 0 {
                return Err(format!("the pool size {kernel} is even; use an odd one"));
            }
            let source = parts[if chained { parts.len() - 1 } else { 0 }];
            parts.push(self.push(Op::MaxPool { kernel }, vec![source], hidden)?);
        }
        let joined = self.concat(parts)?;
        self.conv(format!("{name}.cv2"), joined, channels, 1, 1)
    }

    fn upsample(&mut self, x: NodeId, arguments: &mut Arguments) -> Built {
        let (size, factor) = (arguments.take(), arguments.take().and_then(Value::as_u64));
        let nearest = arguments.take().is_none_or(|mode| show(mode).trim_matches(['\'', '"']) == "nearest");
        match factor {
            Some(factor @ (2 | 4 | 8)) if size.is_none() && nearest => {
                (0..factor.ilog2()).try_fold(x, |x, _| self.push(Op::Upsample, vec![x], self.nodes[x].channels))
            }
            _ => Err("only nearest-neighbour by 2, 4 or 8 is supported; use [None, 2, nearest]".into()),
        }
    }

    fn concat_layer(&mut self, inputs: Vec<NodeId>, mut arguments: Arguments) -> Built {
        arguments.one("joining along dimension")?;
        arguments.finish()?;
        let strides: Vec<_> = inputs.iter().map(|&id| self.nodes[id].stride).collect();
        if strides.iter().any(|&stride| stride != strides[0]) {
            return Err(format!("its inputs have the strides {strides:?}; join layers of one stride"));
        }
        self.concat(inputs)
    }

    fn detect(&mut self, name: &str, inputs: &[NodeId], mut arguments: Arguments) -> Built {
        let classes =
            arguments.take().is_some_and(|value| value == "nc" || value.as_u64() == Some(self.spec.nc as u64));
        if !classes || arguments.take().is_none_or(|value| value != "anchors") {
            return Err("its arguments must be [nc, anchors]; set both at the top of the file".into());
        }
        arguments.finish()?;
        let levels = count(&inputs.len().into(), "the number of its inputs", 1..=MAX_LEVELS)?;
        if let Anchors::Pixels(given) = &self.spec.anchors
            && given.len() != levels
        {
            return Err(format!("it has {levels} inputs, but `anchors` has {} lists; give one for each", given.len()));
        }
        for (level, &x) in inputs.iter().enumerate() {
            let head = self.push(Op::Head { name: format!("{name}.m.{level}") }, vec![x], self.head_channels())?;
            self.heads.push(head);
        }
        Ok(self.heads[0])
    }
}

/// The pieces that modules are made of.
impl Builder<'_> {
    fn bottleneck(&mut self, name: &str, x: NodeId, hidden: usize, channels: usize, shortcut: bool) -> Built {
        let narrow = self.conv(format!("{name}.cv1"), x, hidden, 1, 1)?;
        let wide = self.conv(format!("{name}.cv2"), narrow, channels, 3, 1)?;
        if shortcut && self.nodes[x].channels == channels {
            self.push(Op::Add, vec![x, wide], channels)
        } else {
            Ok(wide)
        }
    }

    fn conv(&mut self, name: String, x: NodeId, channels: usize, kernel: usize, stride: usize) -> Built {
        self.push(Op::Conv { name, kernel, stride, pad: (kernel - 1) / 2 }, vec![x], channels)
    }

    fn concat(&mut self, inputs: Vec<NodeId>) -> Built {
        match inputs[..] {
            [only] => Ok(only),
            _ => {
                let channels = inputs.iter().map(|&id| self.nodes[id].channels).sum();
                self.push(Op::Concat, inputs, channels)
            }
        }
    }

    fn push(&mut self, op: Op, inputs: Vec<NodeId>, channels: usize) -> Built {
        let before = self.nodes[inputs[0]].stride;
        let stride = match op {
            Op::Conv { stride, .. } => before * stride,
            Op::Upsample => before / 2,
            _ => before,
        };
        if !(1..=MAX_STRIDE).contains(&stride) {
            return Err(format!("it takes the stride outside 1 to {MAX_STRIDE}; remove a layer that resizes"));
        }
        if !(1..=MAX_CHANNELS).contains(&channels) && !matches!(op, Op::Head { .. }) {
            return Err(format!(
                "it has {channels} channels, outside the limits of 1 to {MAX_CHANNELS}; change its width"
            ));
        }
        if self.nodes.len() == MAX_OPERATIONS {
            return Err(format!("the model passes the limit of {MAX_OPERATIONS} operations here; use fewer repeats"));
        }
        self.nodes.push(Node { op, inputs, channels, stride, layer: self.outputs.len() });
        Ok(self.nodes.len() - 1)
    }
}
