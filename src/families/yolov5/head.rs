//! The head with anchors: each cell of each level predicts a box, an objectness and class scores for each anchor.

use std::sync::Arc;

use super::autoanchor::{autoanchor, label_extents};
use super::criterion::Criterion;
pub use super::decode::AnchorDecoder;
use crate::data::Split;
use crate::families::arguments::{Arguments, count};
use crate::families::head::{ClassRows, Decoder, Head, Loss, LossOptions};
use crate::families::layers::Layers;
use crate::families::spec::{Anchors, Spec};
use crate::net::builder::{Built, Name, Problem};
use crate::net::graph::{NodeId, Window};
use crate::net::params::{Init, Role};
use crate::net::weights::Weights;
use crate::onnx::{Interface, Writer};

const MAX_ANCHORS: usize = 32;
const MAX_LEVELS: usize = 8;

/// A level's output is `[y, x, anchor, 5 + nc]`.
#[derive(Clone, Debug)]
pub struct AnchorHead {
    /// In the state dict: `model.24`.
    pub name: String,
    pub strides: Vec<usize>,
    /// Per level.
    pub anchors: usize,
    pub classes: usize,
}

pub fn anchors_per_level(spec: &Spec) -> Result<usize, Problem> {
    let per_level = match spec.anchors.as_ref().ok_or("`anchors` is missing; set it to a count such as 3")? {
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

impl AnchorHead {
    /// Reads the row's arguments, and adds the anchors to the parameters.
    pub fn begin(
        layers: &mut Layers,
        name: &Name,
        inputs: &[NodeId],
        arguments: &mut Arguments,
    ) -> Result<Self, Problem> {
        let classes = layers.spec.nc;
        let has_classes = arguments.take().is_some_and(|value| value == "nc" || value.as_u64() == Some(classes as u64));
        if !has_classes || arguments.take().is_none_or(|value| value != "anchors") {
            return Err("its arguments must be [nc, anchors]; set both at the top of the file".into());
        }
        count(&inputs.len().into(), "the number of its inputs", 1..=MAX_LEVELS)?;
        let strides = inputs.iter().map(|&input| layers.net.stride(input)).collect();
        let head = Self { name: name.key.clone(), strides, anchors: anchors_per_level(layers.spec)?, classes };
        let cells = head.scaled(&head.first_anchors(layers.spec)?, |size, stride| size / stride);
        layers.net.param(name, "anchors", &[inputs.len(), head.anchors, 2], Role::Buffer, Init::Values(cells));
        Ok(head)
    }

    /// In pixels.
    pub fn first_anchors(&self, spec: &Spec) -> Result<Vec<f32>, Problem> {
        let (strides, last) = (&self.strides, self.strides.len() - 1);
        let mut levels = match &spec.anchors {
            Some(Anchors::Pixels(levels)) => levels.clone(),
            Some(Anchors::Count(_)) | None => vec![(0..2 * self.anchors).map(|size| size as f32).collect(); last + 1],
        };
        if levels.len() != strides.len() {
            return Err(format!(
                "it has {} inputs, but `anchors` has {} lists; give one for each",
                last + 1,
                levels.len()
            ));
        }
        // Large anchors belong on coarse levels, in whichever order the file lists either.
        let area = |level: &[f32]| level.chunks_exact(2).map(|size| size[0] * size[1]).sum::<f32>();
        if (area(&levels[last]) - area(&levels[0])) * (strides[last] as f32 - strides[0] as f32) < 0.0 {
            levels.reverse();
        }
        Ok(levels.concat())
    }

    /// A level's convolution. It starts off expecting 8 objects in an image of 640 pixels, of any class alike.
    pub fn logits(&self, layers: &mut Layers, name: &Name, level: usize, x: NodeId, almost_one: f64) -> Built {
        let object = (8.0 / (640.0 / self.strides[level] as f64).powi(2)).ln() as f32;
        let class = (0.6 / (self.classes as f64 - almost_one)).ln() as f32;
        let priors = [vec![0.0, 0.0, 0.0, 0.0, object], vec![class; self.classes]].concat();
        let name = name.child(&format!("m.{level}"));
        layers.expect_conv2d(&name, Window::new(1, 1), 1, true);
        layers.net.logits(&name, x, self.anchors * self.fields(), |fan_in| Init::Uniform { fan_in, priors })
    }

    /// Numbers per anchor: the box, objectness and the classes.
    pub fn fields(&self) -> usize {
        5 + self.classes
    }

    /// Changes each of `[level, anchor, 2]` sizes by its level's stride.
    fn scaled(&self, sizes: &[f32], change: fn(f32, f32) -> f32) -> Vec<f32> {
        let stride = |at: usize| self.strides[at / (2 * self.anchors)] as f32;
        sizes.iter().enumerate().map(|(at, &size)| change(size, stride(at))).collect()
    }

    /// `[level, anchor, 2]`, in cells, as the loss reads them.
    pub fn cells<'a>(&self, weights: &'a Weights) -> &'a [f32] {
        &weights[&format!("{}.anchors", self.name)].values
    }

    /// The same as decoding reads them. Files up to v5.0, and YOLOv7's, hold those apart, in pixels.
    pub fn decoded_cells(&self, weights: &Weights) -> Vec<f32> {
        let (cells, grid) = (self.cells(weights), weights.get(&format!("{}.anchor_grid", self.name)));
        let pixels = grid.filter(|grid| grid.values.len() == cells.len());
        pixels.map_or_else(|| cells.to_vec(), |pixels| self.scaled(&pixels.values, |size, stride| size / stride))
    }

    /// Brings the copy in pixels up to date, if there is one.
    fn refresh_grid(&self, weights: &mut Weights) {
        let pixels = self.scaled(self.cells(weights), |size, stride| size * stride);
        weights.entry(format!("{}.anchor_grid", self.name)).and_modify(|grid| grid.values = pixels);
    }

    pub fn anchor_decoder(&self, weights: &Weights) -> AnchorDecoder {
        let (strides, anchors) = (self.strides.clone(), self.decoded_cells(weights));
        AnchorDecoder { strides, anchors, fields: self.fields(), scores_classes: true }
    }

    pub fn criterion(&self, options: &LossOptions, weights: &Weights) -> Criterion {
        Criterion::new(options, self.cells(weights), self.anchors, self.classes)
    }
}

impl Head for AnchorHead {
    fn strides(&self) -> &[usize] {
        &self.strides
    }

    fn loss_names(&self) -> [&'static str; 3] {
        ["box", "obj", "cls"]
    }

    fn loss(&self, options: &LossOptions, weights: &Weights) -> Arc<dyn Loss> {
        Arc::new(self.criterion(options, weights))
    }

    fn decoder(&self, weights: &Weights) -> Box<dyn Decoder> {
        Box::new(self.anchor_decoder(weights))
    }

    fn onnx(&self, writer: &mut Writer, outputs: &[String], weights: &Weights) -> Interface {
        super::onnx::decode(&self.anchor_decoder(weights), writer, outputs)
    }

    fn class_rows(&self) -> ClassRows {
        let of_level = |level| ["weight", "bias"].map(|field| format!("{}.m.{level}.{field}", self.name));
        ClassRows { names: (0..self.strides.len()).flat_map(of_level).collect(), groups: self.anchors, leading: 5 }
    }

    /// Replaces the anchors if they fit the labels badly.
    fn fit(&self, split: &Split, options: &LossOptions, seed: u64, weights: &mut Weights) {
        let mut pixels = self.scaled(self.cells(weights), |size, stride| size * stride);
        let sizes = pixels.as_chunks_mut::<2>().0;
        let Some(fitted) =
            autoanchor(&label_extents(split, options.image_size), sizes, options.get("anchor_t", 4.0), seed)
        else {
            return;
        };
        // The smallest go to the finest level, wherever the head lists it.
        let mut places: Vec<_> = (0..sizes.len()).collect();
        places.sort_by_key(|&anchor| self.strides[anchor / self.anchors]);
        places.into_iter().zip(fitted).for_each(|(anchor, sides)| sizes[anchor] = sides);
        let cells = self.scaled(&pixels, |size, stride| size / stride);
        weights.entry(format!("{}.anchors", self.name)).and_modify(|anchors| anchors.values = cells);
        self.refresh_grid(weights);
    }

    fn complete_transfer(&self, _: &Weights, into: &mut Weights) {
        self.refresh_grid(into);
    }
}
