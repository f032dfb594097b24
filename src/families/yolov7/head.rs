//! YOLOv7's head: YOLOv5's, in training with a learnt vector added before each convolution and one multiplied after.

use std::sync::Arc;

use super::simota::SimOta;
use crate::data::Split;
use crate::families::arguments::Arguments;
use crate::families::head::{ClassRows, Decoder, Head, Loss, LossOptions};
use crate::families::layers::{Layers, Make, Maker};
use crate::families::yolov5::head::{AnchorDecoder, AnchorHead};
use crate::net::builder::{Built, Name};
use crate::net::graph::{NodeId, Op, ParamId};
use crate::net::params::{Init, Role};
use crate::net::weights::Weights;
use crate::onnx::{Interface, Writer};

pub const MODULES: [Maker; 2] = [
    ("IDetect", Make::Joining(|layers, name, inputs, arguments| detect(layers, name, inputs, arguments, true))),
    ("Detect", Make::Joining(|layers, name, inputs, arguments| detect(layers, name, inputs, arguments, false))),
];

struct Yolov7Head {
    anchored: AnchorHead,
    is_implicit: bool,
}

fn detect(layers: &mut Layers, name: &Name, inputs: &[NodeId], arguments: &mut Arguments, is_implicit: bool) -> Built {
    layers.expect(name, if is_implicit { &["IDetect"] } else { &["Detect"] }, &[]);
    let anchored = AnchorHead::begin(layers, name, inputs, arguments)?;
    let pixels = Init::Values(anchored.first_anchors(layers.spec)?);
    layers.net.param(name, "anchor_grid", &[inputs.len(), 1, anchored.anchors, 1, 1, 2], Role::Buffer, pixels);
    for (level, &x) in inputs.iter().enumerate() {
        let implicit = |layers: &mut Layers, x, list: &str, class, mean, op: fn(ParamId) -> Op| {
            if !is_implicit {
                return Ok(x);
            }
            let (name, shape) = (name.child(&format!("{list}.{level}")), [1, layers.net.channels(x), 1, 1]);
            layers.expect(&name, class, &[]);
            let vector =
                layers.net.param(&name, "implicit", &shape, Role::Gain, Init::Normal { mean, deviation: 0.02 });
            layers.net.apply(&name, op(vector), x)
        };
        let shifted = implicit(layers, x, "ia", &["ImplicitA"][..], 0.0, Op::Bias)?;
        let logits = anchored.logits(layers, name, level, shifted, 0.99)?;
        let scaled = implicit(layers, logits, "im", &["ImplicitM"][..], 1.0, Op::Scale)?;
        layers.net.graph.outputs.push(scaled);
    }
    layers.head = Some(Arc::new(Yolov7Head { anchored, is_implicit }));
    Ok(inputs[0])
}

impl Yolov7Head {
    /// Each level's vector in the list `ia` or `im`, if the head has them.
    fn implicit(&self, list: &str) -> Vec<String> {
        let levels = if self.is_implicit { self.anchored.strides.len() } else { 0 };
        (0..levels).map(|level| format!("{}.{list}.{level}.implicit", self.anchored.name)).collect()
    }
}

impl Head for Yolov7Head {
    fn strides(&self) -> &[usize] {
        self.anchored.strides()
    }

    fn loss_names(&self) -> [&'static str; 3] {
        self.anchored.loss_names()
    }

    fn loss(&self, options: &LossOptions, weights: &Weights) -> Arc<dyn Loss> {
        let criterion = self.anchored.criterion(options, weights);
        match options.validating || options.get("loss_ota", 1.0) == 0.0 {
            true => Arc::new(criterion),
            false => Arc::new(SimOta { criterion, strides: self.anchored.strides.clone() }),
        }
    }

    /// Nothing trains the score of a lone class, and here it starts visibly under 1.
    fn decoder(&self, weights: &Weights) -> Box<dyn Decoder> {
        Box::new(AnchorDecoder { scores_classes: self.anchored.classes > 1, ..self.anchored.anchor_decoder(weights) })
    }

    fn onnx(&self, writer: &mut Writer, outputs: &[String], weights: &Weights) -> Interface {
        Interface { title: "yolov7", output: "output", ..self.anchored.onnx(writer, outputs, weights) }
    }

    fn class_rows(&self) -> ClassRows {
        let mut rows = self.anchored.class_rows();
        rows.names.extend(self.implicit("im"));
        rows
    }

    fn fit(&self, split: &Split, options: &LossOptions, seed: u64, weights: &mut Weights) {
        self.anchored.fit(split, options, seed, weights);
    }

    /// Weights of a head without the vectors then compute what they did.
    fn complete_transfer(&self, from: &Weights, into: &mut Weights) {
        self.anchored.complete_transfer(from, into);
        for (list, neutral) in [("ia", 0.0), ("im", 1.0)] {
            for name in self.implicit(list).into_iter().filter(|name| !from.contains_key(name)) {
                into.entry(name).and_modify(|vector| vector.values.fill(neutral));
            }
        }
    }
}
