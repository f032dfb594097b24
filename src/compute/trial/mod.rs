//! One small training step that any engine can take, and the comparison of two engines' results, layer by layer.

mod checks;
#[cfg(test)]
mod tests;

use std::fmt;

use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};

use crate::error::{Error, Result};
use crate::families::{Anchors, Spec};
use crate::net::batch::{Batch, Images, Target};
use crate::net::engine::{Engine, EngineSettings, Losses, Optimizer, State, Update};
use crate::net::graph::{BN_MOMENTUM, Graph, Op};
use crate::net::weights::Weights;
use crate::{loss, model};

/// Relative errors that rounding alone stays well under.
#[derive(Clone, Copy)]
struct Tolerances {
    forward: f64,
    backward: f64,
    /// Rounding can change which pixel wins a max pool, which moves that pixel's whole gradient.
    backward_through_pools: f64,
}

const SINGLE: Tolerances = Tolerances { forward: 2e-3, backward: 5e-3, backward_through_pools: 0.05 };
const MIXED: Tolerances = Tolerances { forward: 0.03, backward: 0.15, backward_through_pools: 0.25 };

const POOLED_SCALE: f32 = 0.125;

/// The large rate makes each step far larger than the rounding of its weight.
const UPDATE: Update = Update { lr: [1.0; 3], momentum: 0.9, weight_decay: 1e-3, clip_norm: 1.0, ema_decay: 0.5 };

pub struct Trial<'a> {
    pub graph: &'a Graph,
    pub state: State,
    pub settings: EngineSettings,
    pub batch: Batch,
}

/// What an engine made of a [`Trial`].
#[derive(Clone)]
pub struct Outcome {
    pub losses: Losses,
    pub gradients: Weights,
    /// After the update.
    pub model: Weights,
    pub ema: Weights,
}

impl<'a> Trial<'a> {
    pub fn new(graph: &'a Graph) -> Self {
        let mut random = ChaCha8Rng::seed_from_u64(0);
        // Fresh weights take only their anchors from a description, and those are replaced below.
        let spec = Spec {
            nc: graph.classes,
            depth_multiple: 1.0,
            width_multiple: 1.0,
            anchors: Anchors::Count(graph.anchors),
            backbone: Vec::new(),
            head: Vec::new(),
            channel_multiple: None,
        };
        let mut weights = model::fresh_weights(&spec, graph, 0);
        // A fresh network multiplies any rounding error layer after layer. Small BatchNorm scales keep SiLU nearly
        // linear, so that errors only add up. All values differ, so that a mixed-up channel shows.
        for (name, tensor) in &mut weights {
            let range = match name {
                _ if name.ends_with(".bn.weight") => 0.3..0.6,
                _ if name.ends_with(".bn.bias") => 0.2..0.6,
                _ if name.contains(".bn.running_") => 0.0..1e-4,
                _ if *name == graph.anchors_name => 1.0..3.0,
                _ => continue,
            };
            tensor.values.fill_with(|| random.random_range(range.clone()));
        }
        damp_pooled_channels(graph, &mut weights);
        let height = 96usize.next_multiple_of(graph.size_multiple());
        // A box's gradient jumps where its edge crosses the label's, and rounding can decide that, so it counts less.
        let gains = loss::Gains { box_gain: 0.01, ..Default::default() };
        let settings = EngineSettings {
            loss: loss::settings(&gains, graph, 640),
            optimizer: Optimizer::Sgd,
            frozen: Vec::new(),
            ranks: None,
            sync_bn: false,
        };
        // The usual first loss scale may overflow, by design.
        let state = State { loss_scale: 256.0, ..State::fresh(weights) };
        Self { graph, state, settings, batch: synthetic_batch(graph, 2, height, height + graph.size_multiple()) }
    }

    pub fn cpu_engine(&self) -> Result<Box<dyn Engine>> {
        crate::train::cpu::engine(self.graph, &self.state, &self.settings)
    }

    pub fn run(&self, engine: &mut dyn Engine) -> Result<Outcome> {
        engine.accumulate(&self.batch)?;
        let losses = engine.take_losses(true)?.pop().ok_or_else(|| Error::failed("it gave no loss"))?;
        let gradients = engine.state()?.gradients;
        engine.update(&UPDATE)?;
        let State { model, ema, .. } = engine.state()?;
        Ok(Outcome { losses, gradients, model, ema })
    }

    /// Weights with which inference on the trial's batch repeats the forward pass of `outcome`.
    pub fn inference_weights(&self, outcome: &Outcome) -> Weights {
        let mut weights = self.state.model.clone();
        for (name, tensor) in &mut weights {
            if name.contains(".bn.running_") {
                tensor.values = outcome.model[name].values.iter().map(|moved| moved / BN_MOMENTUM).collect();
            } else if name.ends_with(".bias") && !name.ends_with(".bn.bias") {
                // The head's priors are large enough to hide an error in all that comes before.
                tensor.values.iter_mut().for_each(|bias| *bias /= 64.0);
            }
        }
        weights
    }

    pub fn compare(&self, expected: &Outcome, found: &Outcome, mixed: bool) -> Verdict {
        self.differences(expected, found, mixed).into_iter().reduce(Verdict::worse).expect("the losses are compared")
    }

    fn differences(&self, expected: &Outcome, found: &Outcome, mixed: bool) -> Vec<Verdict> {
        let tolerances = if mixed { MIXED } else { SINGLE };
        let mut all = vec![Verdict::forward("the losses", &expected.losses, &found.losses, mixed)];
        let last_pool = self.graph.nodes.iter().rposition(|node| matches!(node.op, Op::MaxPool { .. }));
        // A gradient that is all but zero is all rounding, so measure it against a thousandth of the typical one.
        let floor = 1e-3 * root_mean_square(expected.gradients.values().flat_map(|tensor| &tensor.values));
        for (id, node) in self.graph.nodes.iter().enumerate() {
            let (Op::Conv { name, .. } | Op::Head { name }) = &node.op else { continue };
            let backward = if Some(id) < last_pool { tolerances.backward_through_pools } else { tolerances.backward };
            let prefix = format!("{name}.");
            let entries = self.state.model.range(prefix.clone()..).take_while(|(name, _)| name.starts_with(&prefix));
            for (name, start) in entries.filter(|(name, _)| !name.ends_with("num_batches_tracked")) {
                let mut add = |what: &str, part: fn(&Outcome) -> &Weights, origin: Option<&[f32]>, floor, tolerance| {
                    let found = part(found).get(name).map_or(&[][..], |tensor| &tensor.values[..]);
                    let error = relative_error(&part(expected)[name].values, found, origin, floor);
                    all.push(Verdict { what: format!("{what} of {name}"), error, tolerance });
                };
                let start = Some(&start.values[..]);
                if name.contains(".bn.running_") {
                    // The batch's statistics show each convolution's output.
                    add("the change", |it| &it.model, start, 0.0, tolerances.forward);
                } else {
                    // A step cannot be finer than the rounding of its weight.
                    let finest = 1e-4 * root_mean_square(start.into_iter().flatten());
                    add("the gradient", |it| &it.gradients, None, floor, backward);
                    add("the update", |it| &it.model, start, finest, backward);
                    add("the EMA's update", |it| &it.ema, start, finest, backward);
                }
            }
        }
        all
    }
}

/// Lets little of the gradient pass through max pools, so that their change of winners blurs the layers before less.
fn damp_pooled_channels(graph: &Graph, weights: &mut Weights) {
    for node in &graph.nodes {
        let Op::Conv { name, kernel, .. } = &node.op else { continue };
        let joined = &graph.nodes[node.inputs[0]];
        let parts = joined.inputs.iter().map(|&part| &graph.nodes[part]).filter(|_| joined.op == Op::Concat);
        let scales = parts.flat_map(|part| {
            let scale = if matches!(part.op, Op::MaxPool { .. }) { POOLED_SCALE } else { 1.0 };
            std::iter::repeat_n(scale, part.channels * kernel * kernel)
        });
        let filters = weights.get_mut(&format!("{name}.conv.weight")).expect("fresh weights have every entry");
        filters.values.iter_mut().zip(scales.cycle()).for_each(|(value, scale)| *value *= scale);
    }
}

/// Noise under coloured blocks, with boxes of a size for every level.
pub fn synthetic_batch(graph: &Graph, count: usize, height: usize, width: usize) -> Batch {
    let mut random = ChaCha8Rng::seed_from_u64(1);
    let palette: Vec<u8> = (0..251).map(|_| random.random_range(0..192)).collect();
    let mut pixels = Vec::with_capacity(count * height * width * 3);
    for row in 0..count * height {
        for value in 0..width * 3 {
            let block = (row / 13 * 31 + value / 3 / 11) * 3 + value % 3;
            pixels.push(palette[block % palette.len()] + random.random_range(0..64));
        }
    }
    let mut targets = Vec::new();
    for image in 0..count as u32 {
        for stride in graph.strides().repeat(3) {
            let mut side = |limit: usize| (stride as f32 * random.random_range(0.8..2.5) / limit as f32).min(0.9);
            let (w, h) = (side(width), side(height));
            let xywh = [random.random_range(0.1..0.9), random.random_range(0.1..0.9), w, h];
            targets.push(Target { image, class: random.random_range(0..graph.classes as u32), xywh });
        }
    }
    Batch { images: Images { count, height, width, pixels }, targets }
}

fn root_mean_square<'a>(values: impl Iterator<Item = &'a f32>) -> f64 {
    let (sum, count) = values.fold((0.0, 0), |(sum, count), &value| (sum + f64::from(value).powi(2), count + 1));
    (sum / f64::from(count.max(1))).sqrt()
}

/// The L2 distance between the two, over the distance of `expected` from `origin` but at least `floor` per value.
/// Anything missing or not finite is infinitely wrong.
fn relative_error(expected: &[f32], found: &[f32], origin: Option<&[f32]>, floor: f64) -> f64 {
    let (mut wrong, mut size) = (0.0, 0.0);
    for (index, (&expected, &found)) in expected.iter().zip(found).enumerate() {
        wrong += f64::from(expected - found).powi(2);
        size += f64::from(expected - origin.map_or(0.0, |origin| origin[index])).powi(2);
    }
    let error = (wrong / f64::max(size, floor * floor * expected.len() as f64).max(f64::MIN_POSITIVE)).sqrt();
    if error.is_nan() || expected.len() != found.len() { f64::INFINITY } else { error }
}

/// The comparison that came nearest to its tolerance, or went furthest past it.
#[derive(Debug)]
pub struct Verdict {
    pub what: String,
    pub error: f64,
    pub tolerance: f64,
}

impl Verdict {
    /// Of the results of a forward pass.
    pub fn forward(what: &str, expected: &[f32], found: &[f32], mixed: bool) -> Self {
        let tolerance = if mixed { MIXED } else { SINGLE }.forward;
        Self { what: what.into(), error: relative_error(expected, found, None, 0.0), tolerance }
    }

    pub fn passed(&self) -> bool {
        self.error <= self.tolerance
    }

    /// The one that is nearer to failing.
    fn worse(self, other: Self) -> Self {
        if self.error / self.tolerance >= other.error / other.tolerance { self } else { other }
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "largest error {:.1e} (limit {:.1e}) in {}", self.error, self.tolerance, self.what)
    }
}
