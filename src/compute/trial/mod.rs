//! One small training step that any engine can take, and the comparison of two engines' results, layer by layer.

mod checks;
mod inputs;
#[cfg(test)]
mod tests;

use std::fmt;

pub use inputs::synthetic_batch;
use inputs::trial_weights;

use crate::error::{Error, Result};
use crate::families::{Architecture, LossOptions, Settings};
use crate::net::batch::Batch;
use crate::net::engine::{Engine, Losses, State, Update};
use crate::net::graph::{BN_MOMENTUM, Graph, Op};
use crate::net::params::Role;
use crate::net::weights::Weights;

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

/// The large rate makes each step far larger than the rounding of its weight.
const UPDATE: Update = Update { lr: [1.0; 3], momentum: 0.9, weight_decay: 1e-3, clip_norm: 1.0, ema_decay: 0.5 };

pub struct Trial<'a> {
    pub model: &'a Architecture,
    pub graph: &'a Graph,
    pub state: State,
    pub settings: Settings,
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
    pub fn new(model: &'a Architecture) -> Self {
        Self::numbered(model, 0)
    }

    /// Each number has other weights.
    fn numbered(model: &'a Architecture, number: u64) -> Self {
        let (graph, weights) = (&model.graph, trial_weights(model, number));
        let height = 96usize.next_multiple_of(graph.size_multiple());
        // A box's gradient jumps where its edge crosses the label's, and rounding can decide that, so it counts less.
        let settings =
            Settings::new(model.loss(&LossOptions { factors: [0.2, 1.0, 1.0], ..LossOptions::default() }, &weights));
        // The usual first loss scale may overflow, by design.
        let state = State { loss_scale: 256.0, ..State::fresh(weights) };
        Self { model, graph, state, settings, batch: synthetic_batch(model, 2, height, height + graph.size_multiple()) }
    }

    /// With another loss.
    pub fn settings_with(&self, options: &LossOptions) -> Settings {
        Settings { loss: self.model.loss(options, &self.state.model), ..self.settings.clone() }
    }

    pub fn cpu_engine(&self) -> Result<Box<dyn Engine>> {
        crate::tensor::cpu_engine(self.graph, &self.state, &self.settings)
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
        for param in self.graph.params.iter().filter(|param| param.role == Role::Statistic) {
            let moved = &outcome.model[&param.name].values;
            weights
                .entry(param.name.clone())
                .and_modify(|it| it.values = moved.iter().map(|it| it / BN_MOMENTUM).collect());
        }
        // The head's priors are large enough to hide an error in all that comes before.
        for node in &self.graph.nodes {
            if let Op::Bias(bias) = node.op {
                weights
                    .entry(self.graph.name(bias).into())
                    .and_modify(|it| it.values.iter_mut().for_each(|it| *it /= 64.0));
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
        let last_pool = self.graph.nodes.iter().rposition(|node| matches!(node.op, Op::MaxPool(_)));
        // A gradient that is all but zero is all rounding, so measure it against a thousandth of the typical one.
        let floor = 1e-3 * root_mean_square(expected.gradients.values().flat_map(|tensor| &tensor.values));
        for (id, node) in self.graph.nodes.iter().enumerate() {
            let backward = if Some(id) < last_pool { tolerances.backward_through_pools } else { tolerances.backward };
            let params = Vec::from_iter(node.op.params().into_iter().map(|param| &self.graph.params[param]));
            // A later BatchNorm may cancel one of a BatchNorm's two gradients, so each is measured against both.
            let spread = |part: fn(&Outcome) -> &Weights, from_start: bool| {
                let trained = params.iter().filter(|it| it.role.group().is_some()).map(|param| &param.name);
                let pairs =
                    trained.flat_map(|name| part(expected)[name].values.iter().zip(&self.state.model[name].values));
                root_mean_square(
                    Vec::from_iter(pairs.map(|(now, start)| if from_start { now - start } else { *now })).iter(),
                )
            };
            let (floor, step) = (floor.max(spread(|it| &it.gradients, false)), spread(|it| &it.model, true));
            for param in params.iter().filter(|param| param.role != Role::Counter) {
                let (name, start) = (&param.name, &self.state.model[&param.name]);
                let mut add = |what: &str, part: fn(&Outcome) -> &Weights, origin: Option<&[f32]>, floor, tolerance| {
                    let found = part(found).get(name).map_or(&[][..], |tensor| &tensor.values[..]);
                    let error = relative_error(&part(expected)[name].values, found, origin, floor);
                    all.push(Verdict { what: format!("{what} of {name}"), error, tolerance });
                };
                let start = Some(&start.values[..]);
                if param.role == Role::Statistic {
                    // The batch's statistics show each convolution's output.
                    add("the change", |it| &it.model, start, 0.0, tolerances.forward);
                } else {
                    // A step cannot be finer than the rounding of its weight.
                    let finest = 1e-4 * root_mean_square(start.into_iter().flatten());
                    add("the gradient", |it| &it.gradients, None, floor, backward);
                    add("the update", |it| &it.model, start, finest.max(step), backward);
                    add("the EMA's update", |it| &it.ema, start, finest.max(step / 2.0), backward);
                }
            }
        }
        all
    }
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
