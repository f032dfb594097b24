//! All that the check before training asks of a GPU's kernels: a step, its replay, an overflow, the optimiser and
//! inference.

use super::{Outcome, SINGLE, Trial, UPDATE, Verdict, relative_error, root_mean_square};
use crate::error::Result;
use crate::families::{LossOptions, Settings};
use crate::gpu::Kernels;
use crate::net::batch::{Batch, Logits};
use crate::net::engine::{Engine, Forward, Optimizer, State};
use crate::net::gate::{Gate, keep};
use crate::tensor::{self, CpuBackend};

const ATTEMPTS: u64 = 4;

/// Makes the engine under test.
pub type Start<'a> = &'a dyn Fn(&State, &Settings) -> Result<Box<dyn Engine>>;

impl Trial<'_> {
    /// What the CPU makes of the trial.
    pub fn expected(&self) -> Result<Outcome> {
        self.run(&mut *self.cpu_engine()?)
    }

    /// The worst of all comparisons.
    pub fn check_training(&self, kernels: &Kernels, optimizers: &[Optimizer]) -> Result<Verdict> {
        let start = |state: &State, settings: &Settings| kernels.trainer(self.graph, state, settings);
        let (training, expected) = self.check_engine(&start, kernels.path().mixed, optimizers)?;
        Ok(training.worse(self.check_inference(kernels, &expected)?))
    }

    /// The results of one step: the engine's, and then the CPU's.
    fn both_steps(&self, start: Start) -> Result<(Outcome, Outcome)> {
        // The CPU takes its step while the kernels compile.
        let (expected, found) = std::thread::scope(|scope| {
            let expected = scope.spawn(|| self.expected());
            let found = start(&self.state, &self.settings).and_then(|mut engine| self.run(&mut *engine));
            (expected.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), found)
        });
        Ok((found?, expected?))
    }

    /// Also returns the engine's outcome and the CPU's. Rounding can tip a near tie in a pool or an assignment, which
    /// no tolerance covers. So a step that fails is tried with other weights, which a real fault spoils too.
    pub fn check_step(&self, start: Start, mixed: bool) -> Result<(Verdict, Outcome, Outcome)> {
        let (found, expected) = self.both_steps(start)?;
        let first = self.compare(&expected, &found, mixed);
        for number in (1..ATTEMPTS).take_while(|_| !first.passed()) {
            let other = Trial::numbered(self.model, number);
            let (other_found, other_expected) = other.both_steps(start)?;
            let verdict = other.compare(&other_expected, &other_found, mixed);
            tracing::debug!("{first}; with other weights, {verdict}");
            if verdict.passed() {
                return Ok((verdict, found, expected));
            }
        }
        Ok((first, found, expected))
    }

    pub fn check_engine(&self, start: Start, mixed: bool, optimizers: &[Optimizer]) -> Result<(Verdict, Outcome)> {
        let (step, found, expected) = self.check_step(start, mixed)?;
        let mut verdict = step.worse(self.check_replay(start, &found)?);
        if mixed {
            verdict = verdict.worse(self.check_overflow(start)?);
        }
        for &optimizer in optimizers {
            verdict = verdict.worse(self.check_optimizer(start, &expected, optimizer)?);
        }
        Ok((verdict, expected))
    }

    pub fn check_inference(&self, kernels: &Kernels, expected: &Outcome) -> Result<Verdict> {
        let weights = self.inference_weights(expected);
        let flat = |all: &[Vec<Logits>]| Vec::from_iter(all.iter().flatten().flat_map(|level| &level.values).copied());
        let expected = tensor::cpu_forward(CpuBackend::Flex, self.graph, &weights)?.forward(&self.batch.images)?;
        let model = kernels.inference(self.graph, &weights)?;
        let found = model.forward(&self.batch.images)?;
        let verdict =
            Verdict::forward("the outputs of inference", &flat(&expected), &flat(&found), kernels.path().mixed);
        Ok(if verdict.passed() { verdict.worse(self.check_gate(&*model, &found)?) } else { verdict })
    }

    /// A gate must keep exactly the cells of the `whole` outputs that its twin does.
    fn check_gate(&self, model: &dyn Forward, whole: &[Vec<Logits>]) -> Result<Verdict> {
        let gates = [Gate { output: 0, first: 0, step: 1, count: 1, least: whole[0][0].values[0], carries: 0..1 }];
        let expected = Vec::from_iter(whole.iter().map(|outputs| keep(&gates, outputs)));
        let error = if model.forward_gated(&self.batch.images, &gates)? == expected { 0.0 } else { 1.0 };
        Ok(Verdict { what: "the cells that inference keeps".into(), error, tolerance: SINGLE.forward })
    }

    /// After another batch of the same shape, the trial's must give what it gave `first`.
    fn check_replay(&self, start: Start, first: &Outcome) -> Result<Verdict> {
        let mut other = Batch { images: self.batch.images.clone(), targets: self.batch.targets[..1].to_vec() };
        other.images.pixels.reverse();
        let mut engine = start(&self.state, &self.settings)?;
        engine.accumulate(&other)?;
        engine.clear_gradients()?;
        engine.accumulate(&self.batch)?;
        let again = engine.state()?.gradients;
        let [first, again] =
            [&first.gradients, &again].map(|it| Vec::from_iter(it.values().flat_map(|it| &it.values).copied()));
        let error = relative_error(&first, &again, None, 0.0);
        Ok(Verdict { what: "the gradients of a replayed step".into(), error, tolerance: 1e-5 })
    }

    /// Gradients far beyond f16's range must skip the update and halve the loss scale, however the GPU rounds them.
    fn check_overflow(&self, start: Start) -> Result<Verdict> {
        let settings = self.settings_with(&LossOptions { factors: [1.0, 1e8, 1.0], ..LossOptions::default() });
        let mut engine = start(&self.state, &settings)?;
        engine.accumulate(&self.batch)?;
        engine.update(&UPDATE)?;
        let state = engine.state()?;
        let noticed = state.steps == self.state.steps && state.loss_scale == self.state.loss_scale / 2.0;
        let what = "an overflowing update, which was not skipped".into();
        Ok(Verdict { what, error: if noticed { 0.0 } else { f64::INFINITY }, tolerance: 1.0 })
    }

    /// One update in mid-run, from the CPU's gradients. Adam would magnify the rounding of the GPU's own.
    fn check_optimizer(&self, start: Start, expected: &Outcome, optimizer: Optimizer) -> Result<Verdict> {
        let changed = |change: fn(f32) -> f32| {
            let mut tensors = expected.gradients.clone();
            tensors.values_mut().flat_map(|it| &mut it.values).for_each(|value| *value = change(*value));
            tensors
        };
        let (first_moment, second_moment) = (changed(|it| 0.5 * it), changed(|it| 0.01 * it * it + 1e-6));
        let state = State {
            gradients: expected.gradients.clone(),
            first_moment,
            second_moment,
            steps: 7,
            ..self.state.clone()
        };
        let settings = Settings { optimizer, ..self.settings.clone() };
        let updated = |mut engine: Box<dyn Engine>| engine.update(&UPDATE).and_then(|()| engine.state());
        let right = updated(crate::tensor::cpu_engine(self.graph, &state, &settings)?)?;
        let found = updated(start(&state, &settings)?)?;
        let verdict = |name: &String| {
            let [before, right] = [&state, &right].map(|state| &state.model[name].values[..]);
            let found = found.model.get(name).map_or(&[][..], |tensor| &tensor.values);
            let error = relative_error(right, found, Some(before), 1e-4 * root_mean_square(before.iter()));
            Verdict { what: format!("{optimizer:?}'s update of {name}"), error, tolerance: SINGLE.backward }
        };
        Ok(expected.gradients.keys().map(verdict).reduce(Verdict::worse).expect("a model has parameters"))
    }
}
