//! What gives a graph's outputs their meaning: the loss, the decoding, and the end of an ONNX file.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::data::Split;
use crate::net::batch::Logits;
use crate::net::engine::EngineSettings;
use crate::net::gate::{Cells, Gate};
use crate::net::weights::Weights;
use crate::{gpu, onnx, tensor};

/// A loss in both of its forms.
pub trait Loss: tensor::Loss + gpu::Loss {}

impl<L: tensor::Loss + gpu::Loss> Loss for L {}

/// Settings that suit every engine.
pub type Settings = EngineSettings<dyn Loss>;

#[derive(Clone, Debug)]
pub struct LossOptions {
    /// By their names in a hyperparameter file. Those that are missing have the family's usual values.
    pub hyp: BTreeMap<String, f64>,
    pub image_size: usize,
    /// What each term is multiplied by, besides its gain.
    pub factors: [f32; 3],
    /// The training labels of each class, or nothing.
    pub class_counts: Vec<usize>,
    /// The loss is only for the log of a validation.
    pub validating: bool,
}

impl Default for LossOptions {
    fn default() -> Self {
        Self { hyp: BTreeMap::new(), image_size: 640, factors: [1.0; 3], class_counts: Vec::new(), validating: false }
    }
}

impl LossOptions {
    pub fn get(&self, name: &str, usual: f32) -> f32 {
        self.hyp.get(name).map_or(usual, |&value| value as f32)
    }

    /// With these hyperparameters changed.
    pub fn with(mut self, changes: &[(&str, f64)]) -> Self {
        self.hyp.extend(changes.iter().map(|&(name, value)| (name.to_owned(), value)));
        self
    }
}

/// Parameters whose rows lie in `groups`, each of `leading` rows and then one for every class.
pub struct ClassRows {
    pub names: Vec<String>,
    pub groups: usize,
    pub leading: usize,
}

pub trait Head: Send + Sync {
    /// Of each level.
    fn strides(&self) -> &[usize];

    /// What logs call the three terms.
    fn loss_names(&self) -> [&'static str; 3];

    fn loss(&self, options: &LossOptions, weights: &Weights) -> Arc<dyn Loss>;

    fn decoder(&self, weights: &Weights) -> Box<dyn Decoder>;

    /// Adds the decoding of the graph's `outputs` to an ONNX file.
    fn onnx(&self, writer: &mut onnx::Writer, outputs: &[String], weights: &Weights) -> onnx::Interface;

    fn class_rows(&self) -> ClassRows;

    /// Fits what the weights hold about the labels, such as anchors, to a training split.
    fn fit(&self, _split: &Split, _options: &LossOptions, _seed: u64, _weights: &mut Weights) {}

    /// Makes what `into` did not get from `from` suit what it did.
    fn complete_transfer(&self, _from: &Weights, _into: &mut Weights) {}

    /// Changes fresh weights so that they predict boxes about two cells wide, as the check before training needs.
    fn aim(&self, _weights: &mut Weights) {}

    /// The outputs that inference needs, and the head that reads them. None if it has no such choice.
    fn for_inference(&self, _one_to_one: bool) -> Option<(Vec<usize>, Arc<dyn Head>)> {
        None
    }
}

/// Turns logits into boxes and scores.
pub trait Decoder: Send + Sync {
    fn levels(&self) -> usize;

    /// One level's rows of centre x, centre y, width and height in pixels, objectness, and class probabilities.
    /// A class's score is its probability times the objectness. A score that is not over `least` may become 0, and
    /// rows with no other may be left out.
    fn decode_cells(&self, level: usize, outputs: &[Cells], least: f32) -> Vec<f32>;

    /// Keeps at least the level's cells that have a score over `least`.
    fn gate(&self, level: usize, least: f32) -> Gate;

    /// The same rows from whole outputs.
    fn decode(&self, level: usize, outputs: &[Logits], least: f32) -> Vec<f32> {
        self.decode_cells(level, &Vec::from_iter(outputs.iter().map(Cells::from)), least)
    }

    /// False if the model has learnt to give each object one box.
    fn needs_nms(&self) -> bool {
        true
    }
}
