//! The head without anchors: at the centre of each cell, a *point*, one tower predicts a box and one the classes.

use std::sync::Arc;

use serde_yaml::Value;

use super::decode::Points;
use super::loss::TaskAligned;
use super::options::{BINS, CLASS_WIDTH, END_TO_END, SEPARABLE};
use crate::families::arguments::{Arguments, count};
use crate::families::head::{ClassRows, Decoder, Head, Loss, LossOptions};
use crate::families::layers::{Layers, Make, Maker};
use crate::net::builder::{Built, MAX_CHANNELS, Name};
use crate::net::graph::{NodeId, Op, Window};
use crate::net::params::{Init, Role};
use crate::net::weights::Weights;
use crate::onnx::{Interface, Writer};

pub const MODULES: [Maker; 1] = [("Detect", Make::Joining(detect))];

/// MuSGD trains the class towers at this many times the rate.
const CLASS_BOOST: f32 = 3.0;
/// What the one-to-one towers' names have before those of the others.
const ONE_TO_ONE: &str = "one2one_";

/// The graph's outputs are each level's box and class logits, and then the same of the one-to-one towers.
#[derive(Clone)]
struct PointHead {
    /// In the state dict: `model.22`.
    name: String,
    points: Points,
    has_both: bool,
}

fn detect(layers: &mut Layers, name: &Name, inputs: &[NodeId], arguments: &mut Arguments) -> Built {
    let (options, classes) = (&layers.spec.options, layers.spec.nc);
    // A description that was saved with a model may hold the class count that it first had.
    if arguments.take().is_none_or(|value| value != "nc" && !value.is_u64()) {
        return Err("its argument must be [nc]; set that at the top of the file".into());
    }
    let Ok(strides) = <[usize; 3]>::try_from(Vec::from_iter(inputs.iter().map(|&input| layers.net.stride(input))))
    else {
        return Err(format!(
            "it has {} levels, but the P2 and P6 variants are not supported; give it three",
            inputs.len()
        ));
    };
    let bins = options.get(BINS).map_or(Ok(16), |bins| count(bins, "`reg_max`", 1..=64))?;
    if bins != 1 && bins % 4 != 0 {
        return Err(format!("`reg_max` is {bins}; use 1, or a multiple of 4 such as 16"));
    }
    let first_width = layers.net.channels(inputs[0]);
    let class_width = options.get(CLASS_WIDTH).map(|width| count(width, "the class towers' width", 1..=MAX_CHANNELS));
    let towers = Towers {
        box_width: (first_width / 4).max(16).max(4 * bins),
        class_width: class_width.unwrap_or(Ok(first_width.max(classes.min(100))))?,
        is_separable: options
            .get(SEPARABLE)
            .and_then(Value::as_bool)
            .unwrap_or(layers.spec.rows().any(|row| row.2 == "C3k2")),
        points: Points { strides, bins, classes, one_to_one: false },
    };
    let has_both = options.get(END_TO_END).and_then(Value::as_bool).unwrap_or(false);
    layers.expect(name, &["Detect"], &[]);
    let first_param = layers.net.graph.params.len();
    towers.build(layers, name, "", inputs)?;
    if has_both {
        let copies = layers.net.graph.params.len();
        let detached = inputs.iter().map(|&x| layers.net.apply(name, Op::Detach, x)).collect::<Result<Vec<_>, _>>()?;
        towers.build(layers, name, ONE_TO_ONE, &detached)?;
        let (originals, copies) = layers.net.graph.params[first_param..].split_at_mut(copies - first_param);
        copies.iter_mut().zip(originals).for_each(|(copy, original)| copy.init = Init::CopyOf(original.name.clone()));
    }
    if bins > 1 {
        let (dfl, indices) = (name.child("dfl"), Init::Values((0..bins).map(|bin| bin as f32).collect()));
        layers.expect(&dfl, &["DFL"], &[]);
        layers.expect_conv2d(&dfl.child("conv"), Window::new(1, 1), 1, false);
        layers.net.param(&dfl.child("conv"), "weight", &[1, bins, 1, 1], Role::Fixed, indices);
    }
    layers.head = Some(Arc::new(PointHead { name: name.key.clone(), points: towers.points, has_both }));
    Ok(inputs[0])
}

struct Towers {
    box_width: usize,
    class_width: usize,
    is_separable: bool,
    points: Points,
}

impl Towers {
    fn build(&self, layers: &mut Layers, head: &Name, prefix: &str, inputs: &[NodeId]) -> Result<(), String> {
        let Points { strides, bins, classes, .. } = self.points;
        for (level, &x) in inputs.iter().enumerate() {
            // It starts off expecting 5 objects in an image of 640 pixels, of any class alike.
            let prior = (5.0 / classes as f64 / (640.0 / strides[level] as f64).powi(2)).ln() as f32;
            let boxes = ("cv2", self.box_width, false, 4 * bins, 2.0, 1.0);
            let scores = ("cv3", self.class_width, self.is_separable, classes, prior, CLASS_BOOST);
            for (list, width, is_separable, channels, bias, boost) in [boxes, scores] {
                let name = head.child(&format!("{prefix}{list}.{level}"));
                layers.net.boost = boost;
                let x = layers.sequence(&name, x, 2, &|layers, stage, x| {
                    if !is_separable {
                        return layers.conv(stage, x, width, 3);
                    }
                    let x = layers.depthwise(&stage.member(0), x, 3, None)?;
                    layers.conv(&stage.member(1), x, width, 1)
                })?;
                layers.expect_conv2d(&name.member(2), Window::new(1, 1), 1, true);
                let logits = layers.net.logits(&name.member(2), x, channels, |_| Init::Values(vec![bias]))?;
                layers.net.graph.outputs.push(logits);
            }
        }
        layers.net.boost = 1.0;
        Ok(())
    }
}

impl PointHead {
    /// The last convolution's `field` in each tower of the list `cv2` or `cv3`.
    fn last(&self, list: &str, field: &str) -> Vec<String> {
        let prefixes = &["", ONE_TO_ONE][..1 + usize::from(self.has_both)];
        let of_head = |prefix| [0, 1, 2].map(|level| format!("{}.{prefix}{list}.{level}.2.{field}", self.name));
        prefixes.iter().flat_map(of_head).collect()
    }
}

impl Head for PointHead {
    fn strides(&self) -> &[usize] {
        &self.points.strides
    }

    fn loss_names(&self) -> [&'static str; 3] {
        ["box", "cls", if self.points.bins > 1 { "dfl" } else { "l1" }]
    }

    fn loss(&self, options: &LossOptions, _: &Weights) -> Arc<dyn Loss> {
        Arc::new(TaskAligned::new(options, self.points, self.has_both))
    }

    fn decoder(&self, _: &Weights) -> Box<dyn Decoder> {
        Box::new(self.points)
    }

    fn onnx(&self, writer: &mut Writer, outputs: &[String], _: &Weights) -> Interface {
        super::onnx::decode(self.points, writer, outputs)
    }

    fn class_rows(&self) -> ClassRows {
        ClassRows { names: [self.last("cv3", "weight"), self.last("cv3", "bias")].concat(), groups: 1, leading: 0 }
    }

    fn aim(&self, weights: &mut Weights) {
        let bins = self.points.bins;
        let bias = |at: usize| if bins == 1 { 1.0 } else { -2.0 * ((at % bins) as f32 - 1.0).abs() };
        for name in self.last("cv2", "bias") {
            weights.entry(name).and_modify(|tensor| tensor.values = (0..4 * bins).map(bias).collect());
        }
    }

    fn for_inference(&self, one_to_one: bool) -> Option<(Vec<usize>, Arc<dyn Head>)> {
        let head = Self { points: Points { one_to_one, ..self.points }, has_both: false, name: self.name.clone() };
        let first = 6 * usize::from(one_to_one);
        self.has_both.then(|| ((first..first + 6).collect(), Arc::new(head) as _))
    }
}
