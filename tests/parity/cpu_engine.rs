//! The CPU engine against its own definitions.

use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender, unbounded};
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};

use crate::error::{Error, Result};
use crate::families::{Architecture, LossOptions, Settings};
use crate::net::batch::{Batch, Images, Target};
use crate::net::engine::{Collective, Engine, Losses, Optimizer, State, Update};
use crate::net::graph::Graph;
use crate::net::params::fresh_weights;
use crate::net::weights::HostTensor;
use crate::tensor::cpu_engine as engine;

const SIDE: usize = 64;
const UPDATE: Update =
    Update { lr: [0.03, 0.02, 0.01], momentum: 0.9, weight_decay: 0.1, clip_norm: 1e9, ema_decay: 0.75 };

struct Setup {
    graph: Graph,
    state: State,
    settings: Settings,
}

impl Setup {
    fn new() -> Self {
        Self::of("tiny", 640)
    }

    fn of(name: &str, image_size: usize) -> Self {
        let model = Architecture::named(name, |spec| (spec.nc, spec.width_multiple) = (3, spec.width_multiple / 4.0));
        let state = State::fresh(fresh_weights(&model.graph, 0));
        let settings = Settings::new(model.loss(&LossOptions { image_size, ..LossOptions::default() }, &state.model));
        Self { state, graph: model.graph, settings }
    }

    fn engine(&self) -> Box<dyn Engine> {
        engine(&self.graph, &self.state, &self.settings).unwrap()
    }

    /// The state and the losses after one update on each batch.
    fn train(&self, batches: &[Batch]) -> (State, Vec<Losses>) {
        let mut engine = self.engine();
        for batch in batches {
            engine.accumulate(batch).unwrap();
            engine.update(&UPDATE).unwrap();
        }
        (engine.state().unwrap(), engine.take_losses(true).unwrap())
    }

    /// The state after one update for each of `gradients`, which every element of `name` gets.
    fn step(&self, name: &str, gradients: &[f32], update: &Update) -> State {
        gradients.iter().fold(self.state.clone(), |mut state, &gradient| {
            state.gradients.insert(name.into(), HostTensor::filled(&state.model[name].shape[..], gradient));
            let mut engine = engine(&self.graph, &state, &self.settings).unwrap();
            engine.update(update).unwrap();
            engine.state().unwrap()
        })
    }
}

/// One image of noise for each seed. Those of even seeds have two labels, the others none.
fn batch(seeds: &[u64]) -> Batch {
    let images = Images { count: seeds.len(), height: SIDE, width: SIDE, pixels: Vec::new() };
    let mut batch = Batch { images, targets: Vec::new() };
    for (&seed, image) in seeds.iter().zip(0..) {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        batch.images.pixels.extend((0..SIDE * SIDE * 3).map(|_| random.random::<u8>()));
        let mut label = |class| Target { image, class, xywh: [(); 4].map(|()| random.random_range(0.2..0.6)) };
        batch.targets.extend([0, 2].map(&mut label).into_iter().filter(|_| seed % 2 == 0));
    }
    batch
}

#[track_caller]
fn assert_close(found: &[f32], expected: &[f32], what: &str) {
    assert_eq!(found.len(), expected.len(), "{what}");
    let scale = expected.iter().fold(0.0, |most: f32, value| most.max(value.abs()));
    for (found, expected) in found.iter().zip(expected) {
        assert!((found - expected).abs() <= 2e-4 * scale + 1e-7, "{what}: {found}, not {expected}");
    }
}

#[test]
fn the_loss_falls_on_a_repeated_batch() {
    let mut setup = Setup::of("tiny", SIDE);
    setup.settings.optimizer = Optimizer::AdamW;
    let (_, losses) = setup.train(&vec![batch(&[0, 2]); 12]);
    assert!(losses[11].iter().sum::<f32>() < 0.9 * losses[0].iter().sum::<f32>(), "{losses:?}");
}

#[test]
fn an_engine_continues_from_a_saved_state_to_the_same_bits_on_any_number_of_threads() {
    let batches = [batch(&[0, 1, 2]), batch(&[3, 4, 6]), batch(&[8])];
    for (name, optimizer) in [("tiny", Optimizer::Sgd), ("tiny", Optimizer::Adam), ("yolo26n", Optimizer::MuSgd)] {
        let run = |threads, interrupted: bool| {
            rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap().install(|| {
                let mut setup = Setup::of(name, 640);
                setup.settings.optimizer = optimizer;
                setup.state = setup.train(&batches[..1]).0;
                let mut engine = setup.engine();
                engine.accumulate(&batches[1]).unwrap();
                if interrupted {
                    setup.state = engine.state().unwrap();
                    engine = setup.engine();
                }
                engine.accumulate(&batches[2]).unwrap();
                engine.update(&UPDATE).unwrap();
                engine.state().unwrap()
            })
        };
        assert!(run(1, false) == run(3, true), "{optimizer:?}");
    }
}

#[test]
fn gradients_add_up_over_batches_until_they_are_cleared() {
    let mut engine = Setup::new().engine();
    let mut gradient_after = |batches, clear| {
        if clear {
            engine.clear_gradients().unwrap();
        }
        (0..batches).for_each(|_| engine.accumulate(&batch(&[0])).unwrap());
        engine.state().unwrap().gradients["model.0.conv.weight"].values.clone()
    };
    let once = gradient_after(1, false);
    assert!(once.iter().any(|&value| value != 0.0));
    assert_eq!(gradient_after(1, false), once.iter().map(|value| 2.0 * value).collect::<Vec<_>>());
    assert_eq!(gradient_after(1, true), once);
}

#[test]
fn a_batch_of_one_background_trains_with_only_an_objectness_loss() {
    let (state, losses) = Setup::new().train(&[batch(&[1])]);
    assert!(matches!(losses[0], [0.0, 0.01..1.0, 0.0]), "{losses:?}");
    assert_eq!(state.steps, 1);
}

#[test]
fn frozen_layers_keep_their_parameters_and_move_their_statistics() {
    let mut setup = Setup::new();
    let (free, _) = setup.train(&[batch(&[0])]);
    setup.settings.frozen = vec![0, 1, 5];
    let (state, _) = setup.train(&[batch(&[0])]);
    for (name, tensor) in &state.model {
        let frozen = ["model.0.", "model.1.", "model.5."].iter().any(|layer| name.starts_with(layer));
        let expected = if frozen && !name.contains("running") { &setup.state.model } else { &free.model };
        assert!(*tensor == expected[name], "{name}");
    }
    assert!(
        ["model.0.bn.running_mean", "model.0.conv.weight"]
            .iter()
            .all(|&name| free.model[name] != setup.state.model[name])
    );

    setup.settings.frozen = (0..15).collect();
    assert!(setup.train(&[batch(&[0])]).0.model["model.14.m.0.bias"] == setup.state.model["model.14.m.0.bias"]);
}

#[test]
fn each_optimiser_follows_its_formula_with_each_groups_rate_and_decay() {
    let groups = [("model.0.bn.bias", 0.03, 0.0), ("model.0.conv.weight", 0.02, 0.1), ("model.0.bn.weight", 0.01, 0.0)];
    for optimizer in [Optimizer::Sgd, Optimizer::Adam, Optimizer::AdamW] {
        let mut setup = Setup::new();
        setup.settings.optimizer = optimizer;
        for (name, lr, decay) in groups {
            let mut value = f64::from(setup.state.model[name].values[0]);
            let (mut first, mut second, mut ema) = (0.0, 0.0, value);
            for (mut gradient, step) in [(0.02, 1), (-0.01, 2)] {
                match optimizer {
                    Optimizer::AdamW => value *= 1.0 - lr * decay,
                    _ => gradient += decay * value,
                }
                if optimizer == Optimizer::Sgd {
                    first = 0.9 * first + gradient;
                    value -= lr * (gradient + 0.9 * first);
                } else {
                    (first, second) = (0.9 * first + 0.1 * gradient, 0.999 * second + 0.001 * gradient * gradient);
                    let root = (second / (1.0 - 0.999_f64.powi(step))).sqrt();
                    value -= lr * first / (1.0 - 0.9_f64.powi(step)) / (root + 1e-8);
                }
                ema = 0.75 * ema + 0.25 * value;
            }
            let state = setup.step(name, &[0.02, -0.01], &UPDATE);
            for (found, expected) in [(&state.model, value), (&state.ema, ema)] {
                assert!((f64::from(found[name].values[0]) - expected).abs() < 3e-7, "{optimizer:?}, {name}");
            }
        }
    }
}

#[test]
fn gradients_that_are_not_finite_skip_the_optimiser() {
    let setup = Setup::new();
    for gradient in [f32::NAN, f32::INFINITY] {
        assert!(setup.step("model.0.bn.bias", &[gradient], &UPDATE) == setup.state);
    }
}

/// One of two ranks, each on a thread.
struct Partner(Sender<Vec<f32>>, Receiver<Vec<f32>>);

impl Collective for Partner {
    fn sum(&self, values: &mut [f32]) -> Result<()> {
        let _ = self.0.send(values.to_vec());
        let theirs =
            self.1.recv_timeout(Duration::from_secs(120)).map_err(|_| Error::failed("the other rank is gone"))?;
        assert_eq!(theirs.len(), values.len());
        values.iter_mut().zip(theirs).for_each(|(value, theirs)| *value += theirs);
        Ok(())
    }

    fn sum_into(&self, _: usize, _: &[f32], _: &mut [f32]) -> Result<()> {
        unreachable!("the CPU engine uses no lanes")
    }
}

fn rank(partner: Partner, sync_bn: bool) -> Setup {
    let mut setup = Setup::new();
    setup.settings.ranks = Some(Arc::new(partner));
    setup.settings.sync_bn = sync_bn;
    setup
}

fn train_two_ranks(batches: [&[Batch]; 2], sync_bn: bool) -> [(State, Vec<Losses>); 2] {
    let ((to_first, first_inbox), (to_second, second_inbox)) = (unbounded(), unbounded());
    std::thread::scope(|scope| {
        [(Partner(to_second, first_inbox), batches[0]), (Partner(to_first, second_inbox), batches[1])]
            .map(|(partner, batches)| scope.spawn(move || rank(partner, sync_bn).train(batches)))
            .map(|thread| thread.join().unwrap())
    })
}

#[test]
fn two_ranks_with_shared_statistics_compute_what_one_does_on_the_joined_batch() {
    let (alone, losses) = Setup::new().train(&[batch(&[0, 2, 1]), batch(&[4, 3, 6])]);
    // The second rank has fewer images, and at first no labels.
    let [first, second] = train_two_ranks([&[batch(&[0, 2]), batch(&[4, 3])], &[batch(&[1]), batch(&[6])]], true);
    assert!(first.0 == second.0);
    alone.model.iter().for_each(|(name, tensor)| assert_close(&first.0.model[name].values, &tensor.values, name));
    for (step, expected) in losses.iter().enumerate() {
        assert_close(&[0, 1, 2].map(|term| first.1[step][term] + second.1[step][term]), expected, "the losses");
    }
}

#[test]
fn two_ranks_with_their_own_statistics_step_as_one_that_accumulates_both_batches() {
    let mut alone = Setup::new().engine();
    [0, 2].iter().for_each(|&seed| alone.accumulate(&batch(&[seed])).unwrap());
    alone.update(&UPDATE).unwrap();
    let expected = alone.state().unwrap();
    for (state, _) in train_two_ranks([&[batch(&[0])], &[batch(&[2])]], false) {
        assert!(state.first_moment == expected.first_moment);
    }
}

#[test]
fn a_lost_rank_is_an_error_and_not_a_panic() {
    let mut engine = rank(Partner(unbounded().0, unbounded().1), true).engine();
    for result in [engine.accumulate(&batch(&[0])), engine.update(&UPDATE)] {
        assert_eq!(result.unwrap_err().to_string(), "the other rank is gone");
    }
}
