//! The GPU engine against the CPU engine, in what the reference values do not cover.

use std::collections::BTreeSet;
use std::sync::{Arc, Barrier, Mutex};

use super::reference::largest_error;
use crate::compute::{Trial, synthetic_batch};
use crate::error::{ErrorKind, Result};
use crate::families::{Architecture, LossOptions, Settings};
use crate::gpu;
use crate::gpu::{Gpu, Kernels, test_gpu};
use crate::net::batch::{Batch, Images, Target};
use crate::net::engine::{Collective, Engine, LANES, Optimizer, State, Update};
use crate::net::weights::Weights;

pub const SINGLE: gpu::Path = gpu::Path { mixed: false, matrix: false };
pub const UPDATE: Update =
    Update { lr: [0.02, 0.01, 0.03], momentum: 0.9, weight_decay: 0.05, clip_norm: 1.0, ema_decay: 0.5 };

/// Channel counts that fill no vector, a 3x3 stem, a shortcut around a concat, and a layer that two concats read.
const ODD_MODEL: &str = "
nc: 3
depth_multiple: 1
width_multiple: 1
channel_multiple: 1
anchors: [[10, 13, 16, 30], [30, 61, 62, 45]]
backbone:
  - [-1, 1, Conv, [5, 3, 2]]
  - [-1, 1, Conv, [10, 3, 2]]
  - [-1, 1, C3, [10]]
  - [[1, 2, 1], 1, Concat, [1]]
  - [-1, 1, Bottleneck, [30]]
  - [-1, 1, Conv, [14, 3, 2]]
  - [-1, 1, Conv, [18, 3, 2]]
  - [-1, 1, SPPF, [18, 3]]
head:
  - [-1, 1, nn.Upsample, [None, 2, nearest]]
  - [[8, 5], 1, Concat, [1]]
  - [[5, 9], 1, Concat, [1]]
  - [-1, 1, C3, [22, False]]
  - [[11, 7], 1, Detect, [nc, anchors]]
";

fn odd_model(classes: usize) -> Architecture {
    Architecture::from_text(&ODD_MODEL.replace("nc: 3", &format!("nc: {classes}"))).unwrap()
}

pub fn trainer(gpu: &Gpu, path: gpu::Path, trial: &Trial) -> Box<dyn Engine> {
    Kernels::by_rule(gpu, path).unwrap().trainer(trial.graph, &trial.state, &trial.settings).unwrap()
}

/// Each tensor within `tolerance` of its largest value. A missing one counts as zeros.
#[track_caller]
fn assert_close(found: &Weights, expected: &Weights, tolerance: f64, what: &str) {
    for name in found.keys().chain(expected.keys()).collect::<BTreeSet<_>>() {
        let zeros = vec![0.0; found.get(name).or(expected.get(name)).unwrap().values.len()];
        let [found, expected] = [found, expected].map(|it| it.get(name).map_or(&zeros, |tensor| &tensor.values));
        let (error, size) = (largest_error(found, expected), largest_error(&zeros, expected));
        assert!(error <= tolerance * size + 1e-7, "{what} of {name}: off by {error} of {size}");
    }
}

#[track_caller]
pub fn assert_same_course(found: &mut dyn Engine, expected: &mut dyn Engine, tolerance: f64) {
    let [found_losses, expected_losses] = [found.take_losses(true), expected.take_losses(true)].map(Result::unwrap);
    assert!(largest_error(found_losses.as_flattened(), expected_losses.as_flattened()) < 1e-5, "{found_losses:?}");
    let (found, expected) = (found.state().unwrap(), expected.state().unwrap());
    assert_eq!(found.steps, expected.steps);
    assert_close(&found.gradients, &expected.gradients, tolerance, "the gradient");
    assert_close(&found.first_moment, &expected.first_moment, tolerance, "the first moment");
    assert_close(&found.second_moment, &expected.second_moment, tolerance, "the second moment");
    assert_close(&found.model, &expected.model, tolerance, "the value");
    assert_close(&found.ema, &expected.ema, tolerance, "the EMA");
}

#[test]
#[cfg_attr(not(has_adapter), ignore = "needs a GPU or a software adapter")]
fn every_path_trains_odd_and_p6_models_as_the_cpu_does() {
    let gpu = test_gpu();
    for model in [odd_model(3), Architecture::named("yolov5n6", |spec| spec.width_multiple = 0.0625)] {
        let trial = Trial::new(&model);
        let expected = trial.run(&mut *trial.cpu_engine().unwrap()).unwrap();
        for path in gpu::paths(&gpu.profile, true, true) {
            let verdict = trial.compare(&expected, &trial.run(&mut *trainer(&gpu, path, &trial)).unwrap(), path.mixed);
            assert!(verdict.passed(), "{path}: {verdict}");
        }
    }
}

#[test]
#[cfg_attr(not(has_adapter), ignore = "needs a GPU or a software adapter")]
fn optimisers_freezing_and_changing_shapes_follow_the_cpu() {
    let gpu = test_gpu();
    let model = odd_model(3);
    let [small, large] = [(1, 32), (3, 64)].map(|(count, height)| synthetic_batch(&model, count, height, 64));
    for (optimizer, frozen) in
        [(Optimizer::Sgd, vec![0, 1, 2, 6]), (Optimizer::Adam, vec![]), (Optimizer::AdamW, vec![12])]
    {
        let mut trial = Trial::new(&model);
        trial.settings = Settings { optimizer, frozen, ..trial.settings };
        let (mut on_gpu, mut on_cpu) = (trainer(&gpu, SINGLE, &trial), trial.cpu_engine().unwrap());
        // Adam's steps are as large for a gradient that is all rounding as for any, so keep them small.
        let update = if optimizer == Optimizer::Sgd { UPDATE } else { Update { lr: [2e-5, 1e-5, 3e-5], ..UPDATE } };
        for engine in [&mut *on_gpu, &mut *on_cpu] {
            // The buffers grow under a recording, and both shapes come back to be replayed.
            for (index, batch) in [&small, &small, &large, &small, &large, &small, &large].into_iter().enumerate() {
                engine.accumulate(batch).unwrap();
                match index {
                    1 | 4 => engine.update(&update).unwrap(),
                    2 => engine.clear_gradients().unwrap(),
                    _ => {}
                }
            }
        }
        assert_same_course(&mut *on_gpu, &mut *on_cpu, 2e-3);
    }
}

#[test]
#[cfg_attr(not(has_adapter), ignore = "needs a GPU or a software adapter")]
fn the_loss_equals_the_cpus_on_crowds_cell_edges_and_backgrounds() {
    let gpu = test_gpu();
    // Centres on the corners and middles of cells, at the border, and many classes in one cell.
    let spots = [0.0, 0.125, 0.25, 0.3125, 0.33, 0.5, 0.51, 0.99, 1.0];
    for (classes, fl_gamma, label_smoothing, count) in
        [(3, 0.0, 0.0, 300), (3, 1.5, 0.1, 300), (1, 0.0, 0.0, 20), (3, 0.0, 0.0, 0)]
    {
        let model = odd_model(classes);
        let mut trial = Trial::new(&model);
        let hyp = [
            ("fl_gamma", fl_gamma),
            ("label_smoothing", label_smoothing),
            ("obj_pw", 1.3),
            ("cls_pw", 0.7),
            ("box", 0.01),
        ];
        trial.settings = trial.settings_with(&LossOptions::default().with(&hyp));
        let target = |index: usize| Target {
            image: 1,
            class: (index / 7 % classes) as u32,
            xywh: [
                spots[index % 9],
                spots[index / 9 % 9],
                0.1 + 0.03 * (index % 11) as f32,
                0.1 + 0.05 * (index % 5) as f32,
            ],
        };
        let batch = Batch { targets: (0..count).map(target).collect(), ..synthetic_batch(&model, 3, 64, 64) };
        let (mut on_gpu, mut on_cpu) = (trainer(&gpu, SINGLE, &trial), trial.cpu_engine().unwrap());
        on_gpu.accumulate(&batch).and_then(|()| on_cpu.accumulate(&batch)).unwrap();
        assert_same_course(&mut *on_gpu, &mut *on_cpu, 5e-4);
    }
}

#[test]
#[cfg_attr(not(has_adapter), ignore = "needs a GPU or a software adapter")]
fn a_restored_state_continues_to_the_same_bits() {
    let gpu = test_gpu();
    let model = odd_model(3);
    let (mut trial, batch) = (Trial::new(&model), synthetic_batch(&model, 2, 32, 64));
    trial.settings.optimizer = Optimizer::Adam;
    let path = gpu::paths(&gpu.profile, true, true)[0];
    let finish = |interrupted: bool| {
        let mut engine = trainer(&gpu, path, &trial);
        for step in 0..4 {
            engine.accumulate(&batch).unwrap();
            if interrupted {
                let state = engine.state().unwrap();
                engine = Kernels::by_rule(&gpu, path).unwrap().trainer(&model.graph, &state, &trial.settings).unwrap();
            }
            if step % 2 == 1 {
                engine.update(&UPDATE).unwrap();
            }
        }
        engine.state().unwrap()
    };
    let unbroken = finish(false);
    assert_eq!(unbroken.steps, 2);
    assert!(finish(true) == unbroken);
}

#[test]
#[cfg_attr(not(has_adapter), ignore = "needs a GPU or a software adapter")]
fn a_short_last_batch_after_a_recorded_shape_gives_a_fresh_engines_bits() {
    let gpu = test_gpu();
    let model = Architecture::named("yolov5n", |spec| spec.width_multiple = 0.0625);
    let (trial, [full, short]) = (Trial::new(&model), [3, 2].map(|count| synthetic_batch(&model, count, 32, 64)));
    let gradients = |before: usize| {
        let mut engine = trainer(&gpu, SINGLE, &trial);
        (0..before).for_each(|_| engine.accumulate(&full).unwrap());
        engine.clear_gradients().and_then(|()| engine.accumulate(&short)).unwrap();
        engine.state().unwrap().gradients
    };
    assert!(gradients(3) == gradients(0));
}

#[test]
#[cfg_attr(not(has_adapter), ignore = "needs a GPU or a software adapter")]
fn an_overflow_skips_the_step_and_halves_the_scale_and_clean_steps_double_it() {
    let gpu = test_gpu();
    let model = odd_model(3);
    let (trial, batch) = (Trial::new(&model), synthetic_batch(&model, 2, 32, 64));
    let step = |path, loss_scale: f32, gain: f32| {
        let state = State { loss_scale, clean_steps: 1999, ..trial.state.clone() };
        let settings =
            trial.settings_with(&LossOptions { factors: [0.2 * gain, gain, gain], ..LossOptions::default() });
        let mut engine = Kernels::by_rule(&gpu, path).unwrap().trainer(&model.graph, &state, &settings).unwrap();
        engine.accumulate(&batch).and_then(|()| engine.update(&UPDATE)).unwrap();
        let after = engine.state().unwrap();
        let moved = |name: &str| after.model[name] != state.model[name];
        (after.loss_scale / loss_scale, after.steps, after.clean_steps, moved("model.0.conv.weight"))
    };
    for path in gpu::paths(&gpu.profile, true, true).into_iter().filter(|path| path.mixed) {
        assert_eq!(step(path, 65536.0, 1e7), (0.5, 0, 0, false));
        assert_eq!(step(path, 256.0, 1.0), (2.0, 1, 0, true));
        // The scale stays within its limits, and one that an earlier version let grow comes back to them.
        assert_eq!(step(path, 2f32.powi(26), 1e-6), (0.25, 1, 0, true));
        assert_eq!(step(path, 2f32.powi(-16), 1e16), (1.0, 0, 0, false));
    }
}

/// Two threads as two ranks, with a meeting place for each lane and one more.
struct Pair([(Barrier, Mutex<Vec<Vec<f32>>>); LANES + 1]);

impl Collective for Pair {
    fn sum(&self, values: &mut [f32]) -> Result<()> {
        self.sum_into(LANES, &Vec::from(&*values), values)
    }

    fn sum_into(&self, lane: usize, values: &[f32], sums: &mut [f32]) -> Result<()> {
        let (barrier, offered) = &self.0[lane];
        offered.lock().unwrap().push(values.to_vec());
        barrier.wait();
        let both = offered.lock().unwrap().clone();
        sums.iter_mut().enumerate().for_each(|(index, sum)| *sum = both[0][index] + both[1][index]);
        if barrier.wait().is_leader() {
            offered.lock().unwrap().clear();
        }
        barrier.wait();
        Ok(())
    }
}

/// The state in which both ranks end, given which one is the first.
fn on_two_ranks(settings: &Settings, train: impl Fn(&Settings, bool) -> State + Sync) -> [State; 2] {
    let pair = Pair(std::array::from_fn(|_| (Barrier::new(2), Mutex::default())));
    let shared = Settings { ranks: Some(Arc::new(pair)), ..settings.clone() };
    std::thread::scope(|scope| {
        let other = scope.spawn(|| train(&shared, false));
        [train(&shared, true), other.join().unwrap()]
    })
}

fn part_of(batch: &Batch, images: std::ops::Range<u32>) -> Batch {
    let size = batch.images.pixels.len() / batch.images.count;
    let pixels = batch.images.pixels[images.start as usize * size..images.end as usize * size].to_vec();
    let own = batch.targets.iter().filter(|target| images.contains(&target.image));
    let targets = own.map(|target| Target { image: target.image - images.start, ..*target }).collect();
    Batch { images: Images { count: images.len(), pixels, ..batch.images }, targets }
}

#[test]
#[cfg_attr(not(has_adapter), ignore = "needs a GPU or a software adapter")]
fn two_ranks_with_shared_statistics_take_the_step_of_one() {
    let gpu = test_gpu();
    let model = odd_model(3);
    let (trial, batch) = (Trial::new(&model), synthetic_batch(&model, 3, 32, 64));
    let step = |settings: &Settings, images: std::ops::Range<u32>| {
        let mut engine = Kernels::by_rule(&gpu, SINGLE).unwrap().trainer(&model.graph, &trial.state, settings).unwrap();
        engine.accumulate(&part_of(&batch, images)).and_then(|()| engine.update(&UPDATE)).unwrap();
        engine.state().unwrap()
    };
    let synced = Settings { sync_bn: true, ..trial.settings.clone() };
    let [first, second] = on_two_ranks(&synced, |settings, leads| step(settings, if leads { 0..1 } else { 1..3 }));
    assert!(first == second);
    let alone = step(&trial.settings, 0..3);
    assert_close(&first.first_moment, &alone.first_moment, 5e-4, "the step");
    assert_close(&first.model, &alone.model, 5e-4, "the value");
}

#[test]
#[cfg_attr(not(has_adapter), ignore = "needs a GPU or a software adapter")]
fn gradients_that_ranks_exchange_during_the_backward_pass_are_those_that_one_would_accumulate() {
    let gpu = test_gpu();
    let model = odd_model(3);
    let (trial, batch) = (Trial::new(&model), synthetic_batch(&model, 4, 32, 64));
    let train = |settings: &Settings, parts: &[std::ops::Range<u32>]| {
        let mut engine = Kernels::by_rule(&gpu, SINGLE).unwrap().trainer(&model.graph, &trial.state, settings).unwrap();
        // An update that is expected and does not come must leave no trace.
        engine.expect_update();
        engine.accumulate(&batch).and_then(|()| engine.clear_gradients()).unwrap();
        for _ in 0..2 {
            for part in parts {
                engine.expect_update();
                engine.accumulate(&part_of(&batch, part.clone())).unwrap();
            }
            engine.update(&UPDATE).unwrap();
        }
        engine.state().unwrap()
    };
    for frozen in [vec![], vec![0, 1, 5]] {
        let (settings, halves) = (Settings { frozen, ..trial.settings.clone() }, [0..2, 2..4]);
        let [first, second] =
            on_two_ranks(&settings, |settings, leads| train(settings, &halves[usize::from(leads)..][..1]));
        assert!(first.first_moment == second.first_moment);
        assert_close(&first.first_moment, &train(&settings, &halves).first_moment, 1e-5, "the step");
    }
}

#[test]
#[cfg_attr(not(has_adapter), ignore = "needs a GPU or a software adapter")]
fn a_tensor_over_the_limit_is_out_of_memory_and_a_smaller_batch_then_trains() {
    let gpu = test_gpu();
    let limit = gpu.profile.largest_buffer as usize;
    // The head's logits are the largest tensor by far.
    let model = odd_model(10_000);
    let trial = Trial::new(&model);
    let count = limit / (32 * 32 * 2 * 10_005 * 4) + 1;
    let images = Images { count, height: 256, width: 256, pixels: vec![0; count * 256 * 256 * 3] };
    let predicted = |count| {
        Kernels::by_rule(&gpu, SINGLE).unwrap().training_bytes(&model.graph, &trial.settings, [count, 256, 256])
    };
    assert!(predicted(count).is_none() && predicted(1).is_some());
    let mut engine = trainer(&gpu, SINGLE, &trial);
    let error = engine.accumulate(&Batch { images, targets: Vec::new() }).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}");
    engine.accumulate(&synthetic_batch(&model, 1, 32, 32)).unwrap();
    assert!(engine.take_losses(true).unwrap()[0].iter().all(|loss| loss.is_finite() && *loss > 0.0));
}

#[test]
#[cfg_attr(not(has_adapter), ignore = "needs a GPU or a software adapter")]
fn every_convolution_of_every_model_size_equals_its_twin() {
    let gpu = test_gpu();
    let model = |name| Architecture::named(name, |_| ());
    let programs = ["yolov5n", "yolov5s", "yolov5m", "yolov5l", "yolov5x"].map(model).map(|model| {
        let settings = Settings::new(model.loss(&LossOptions::default(), &crate::net::params::buffers(&model.graph)));
        (model.graph, settings)
    });
    assert!(gpu::tests::check_convolutions(&gpu, &programs) > 300);
}
