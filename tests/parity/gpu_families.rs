//! Each family's kernels against the CPU engine, with seeded weights.

use super::gpu::{SINGLE, UPDATE, assert_same_course, trainer};
use super::reference::{distance, norm};
use crate::compute::{Trial, synthetic_batch};
use crate::device::Profile;
use crate::families::{Architecture, LossOptions, Settings};
use crate::gpu::runtime::Format;
use crate::gpu::tiling::{Class, Size};
use crate::gpu::{self, Kernels, Selection, test_gpu};
use crate::net::batch::{Batch, Target};
use crate::net::chains::Fusions;
use crate::net::engine::{Engine, Optimizer};
use crate::net::weights::{HostTensor, Weights};
use crate::tensor::plain_engine;

/// What no stock model has. Its channels fill no vector, so every slice and every head needs padding.
const ODD_YOLO26: &str = "
nc: 3
channel_multiple: 1
end2end: true
reg_max: 4
activation: nn.Hardswish()
backbone:
  - [-1, 1, Conv, [5, 3, 2]]
  - [-1, 1, Conv, [9, 3, 2]]
  - [-1, 1, Conv, [10, 3, 2]]
  - [-1, 2, C2f, [10, True]]
  - [-1, 1, Conv, [14, 3, 2]]
  - [-1, 1, C3k2, [28, True, 0.5, True]]
  - [-1, 1, Conv, [18, 3, 2]]
  - [-1, 1, C2PSA, [18]]
head:
  - [[3, 5, 7], 1, Detect, [nc]]
";

const ODD_YOLOV5: &str = "
nc: 2
depth_multiple: 1
width_multiple: 1
channel_multiple: 1
anchors: [[10, 13, 16, 30], [30, 61, 62, 45]]
backbone:
  - [-1, 1, Focus, [6, 3]]
  - [-1, 1, GhostConv, [10, 3, 2]]
  - [-1, 1, nn.MaxPool2d, [2, 2, 0]]
  - [-1, 1, BottleneckCSP, [14]]
  - [-1, 1, Conv, [24, 3, 2, None, 1, nn.ReLU()]]
  - [-1, 1, nn.ZeroPad2d, [[0, 1, 0, 1]]]
  - [-1, 1, nn.MaxPool2d, [2, 1, 0]]
  - [-1, 1, C3Ghost, [24]]
head:
  - [[3, 7], 1, Detect, [nc, anchors]]
";

const ODD_YOLOV7: &str = "
nc: 3
depth_multiple: 1
width_multiple: 1
channel_multiple: 1
anchors: [[10, 13, 16, 30], [30, 61, 62, 45]]
backbone:
  - [-1, 1, Conv, [6, 3, 2]]
  - [-1, 1, RepConv, [10, 3, 2]]
  - [-1, 1, MP, []]
  - [-1, 1, RepConv, [10, 3, 1]]
  - [-1, 1, Conv, [14, 3, 2, None, 1, nn.LeakyReLU(0.1)]]
  - [-1, 1, SPPCSPC, [14]]
head:
  - [[3, 5], 1, IDetect, [nc, anchors]]
";

fn odd_models() -> [Architecture; 3] {
    [ODD_YOLO26, ODD_YOLOV5, ODD_YOLOV7].map(|text| Architecture::from_text(text).unwrap())
}

fn assert_passes_the_check(model: &Architecture, kernels: &Kernels, optimizers: &[Optimizer]) {
    let verdict = Trial::new(model).check_training(kernels, optimizers).unwrap();
    println!("{} layers, {}: {verdict}", model.graph.layers(), kernels.path());
    assert!(verdict.passed(), "{} layers, {}: {verdict}", model.graph.layers(), kernels.path());
}

#[test]
#[cfg_attr(not(has_adapter), ignore = "needs a GPU or a software adapter")]
fn odd_models_pass_the_check_on_every_path_and_with_the_most_and_the_least_fusion() {
    let gpu = test_gpu();
    for mut model in odd_models() {
        for path in gpu::paths(&gpu.profile, true, true) {
            assert_passes_the_check(&model, &Kernels::by_rule(&gpu, path).unwrap(), &[Optimizer::MuSgd]);
        }
        let eager = Selection { repeats: Some(100), ..Selection::by_rule(SINGLE) };
        assert_passes_the_check(&model, &Kernels::new(&gpu, &eager, None).unwrap(), &[]);
        model.graph.fusions = Fusions::NONE;
        assert_passes_the_check(&model, &Kernels::by_rule(&gpu, SINGLE).unwrap(), &[]);
    }
}

#[test]
#[cfg_attr(not(has_adapter), ignore = "needs a GPU or a software adapter")]
fn odd_models_pass_the_check_in_packed_f16() {
    let gpu = test_gpu();
    let profile = Profile { packed_f16: Some(true), ..gpu.profile };
    let classes = [false, true].into_iter().flat_map(|weights| Size::ALL.map(|size| Class { weights, size }));
    let measured = classes.map(|class| (class, class.tiles(Format::Half, &profile)[0])).collect();
    let selection = Selection { measured, ..Selection::by_rule(gpu::paths(&profile, true, false)[0]) };
    let kernels = Kernels::new(&gpu, &selection, None).unwrap();
    assert_eq!(kernels.packs(), profile.f16);
    for model in odd_models() {
        assert_passes_the_check(&model, &kernels, &[]);
    }
}

#[test]
#[cfg_attr(not(has_adapter), ignore = "needs a GPU or a software adapter")]
fn stock_models_pass_the_check_in_mixed_precision() {
    let gpu = test_gpu();
    let kernels = Kernels::by_rule(&gpu, gpu::paths(&gpu.profile, true, !gpu.is_software())[0]).unwrap();
    let names = [
        "yolov8n",
        "yolo26n",
        "yolov7-tiny",
        "yolov7",
        "yolo11m",
        "yolo26l",
        "yolov5su",
        "yolov5s-ghost",
        "yolov3-tiny",
        "yolov7x",
    ];
    // Software rendering is too slow for all of them, or for their full width.
    let (count, narrowing) = if gpu.is_software() { (4, 0.125) } else { (names.len(), 1.0) };
    for name in &names[..count] {
        let model = Architecture::named(name, |spec| spec.width_multiple = spec.width_multiple.min(narrowing));
        assert_passes_the_check(&model, &kernels, &[]);
    }
}

#[test]
#[cfg_attr(not(has_adapter), ignore = "needs a GPU or a software adapter")]
fn ranking_losses_equal_the_cpus_on_crowds_and_backgrounds_as_the_run_goes_on() {
    let gpu = test_gpu();
    let [with_bins, _, yolov7] = odd_models();
    let without_bins = Architecture::from_text(&ODD_YOLO26.replace("reg_max: 4", "reg_max: 1")).unwrap();
    // More labels than there is room for at first, from a pixel to the whole image.
    let target = |index: usize| {
        let spread = |step: f32| (index as f32 * step).fract();
        let xywh = [spread(0.618), spread(0.414), 0.01 + spread(0.303).powi(3), 0.01 + spread(0.732).powi(3)];
        Target { image: if index < 40 { 0 } else { 2 }, class: (index % 3) as u32, xywh }
    };
    for model in [with_bins, without_bins, yolov7] {
        let mut trial = Trial::new(&model);
        let options = LossOptions { class_counts: vec![1, 9, 4], ..LossOptions::default() }.with(&[("cls_pw", 0.5)]);
        trial.settings = trial.settings_with(&options);
        let (mut on_gpu, mut on_cpu) = (trainer(&gpu, SINGLE, &trial), trial.cpu_engine().unwrap());
        for (count, progress) in [(60, 0.0), (0, 0.5), (1100, 0.5), (60, 1.0)] {
            let batch = Batch { targets: (0..count).map(target).collect(), ..synthetic_batch(&model, 3, 64, 96) };
            for engine in [&mut on_gpu, &mut on_cpu] {
                engine.set_progress(progress).and_then(|()| engine.clear_gradients()).unwrap();
                engine.accumulate(&batch).unwrap();
            }
            assert_same_course(&mut *on_gpu, &mut *on_cpu, 2e-3);
        }
    }
}

#[test]
#[cfg_attr(not(has_adapter), ignore = "needs a GPU or a software adapter")]
fn frozen_layers_can_keep_their_statistics_too() {
    let (gpu, [model, ..]) = (test_gpu(), odd_models());
    let mut trial = Trial::new(&model);
    let fresh = crate::net::params::fresh_weights(&model.graph, 0);
    trial.state.model.extend(fresh.into_iter().filter(|(name, _)| name.ends_with("running_var")));
    trial.settings = Settings { frozen: vec![0, 3], frozen_statistics: true, ..trial.settings };
    let (mut on_gpu, mut on_cpu) = (trainer(&gpu, SINGLE, &trial), trial.cpu_engine().unwrap());
    for engine in [&mut on_gpu, &mut on_cpu] {
        engine.accumulate(&trial.batch).and_then(|()| engine.update(&UPDATE)).unwrap();
        let after = engine.state().unwrap().model;
        let is_unchanged = |name: &str| after[name] == trial.state.model[name];
        assert_eq!(["model.3.cv1.bn.running_mean", "model.2.bn.running_mean"].map(is_unchanged), [true, false]);
    }
    assert_same_course(&mut *on_gpu, &mut *on_cpu, 2e-3);
}

/// The median and the largest error of a parameter's gradient, each over that gradient's norm.
fn gradient_errors(found: &Weights, expected: &Weights) -> [f64; 2] {
    let error = |(name, it): (&String, &HostTensor)| distance(&found[name], it) / norm(&it.values).max(1e-12);
    let mut errors: Vec<_> = expected.iter().map(error).collect();
    errors.sort_by(f64::total_cmp);
    [errors[errors.len() / 2], errors[errors.len() - 1]]
}

#[test]
#[cfg_attr(not(has_adapter), ignore = "needs a GPU or a software adapter")]
fn burns_own_kernels_give_the_gradients_that_ours_do() {
    let gpu = test_gpu();
    let (name, images, side) = if gpu.is_software() { ("tiny", 2, 64) } else { ("yolov5s", 8, 640) };
    let model = Architecture::named(name, |_| ());
    let (trial, batch) = (Trial::new(&model), synthetic_batch(&model, images, side, side));
    let gradients =
        |mut engine: Box<dyn Engine>| engine.accumulate(&batch).and_then(|()| engine.state()).unwrap().gradients;
    let expected =
        gradients(plain_engine(gpu.burn_device().unwrap(), &model.graph, &trial.state, &trial.settings).unwrap());
    for path in gpu::paths(&gpu.profile, true, true) {
        let [median, largest] = gradient_errors(&gradients(trainer(&gpu, path, &trial)), &expected);
        println!("{name}, {path}: median error {median:.1e}, largest {largest:.1e}");
        // On an H200, rounding to f16 gives a median of 0.026 to 0.039, and at most 0.053.
        let limits = if path.mixed { [0.06, 0.1] } else { [1e-3, 1e-2] };
        assert!(median <= limits[0] && largest <= limits[1], "{path}: {median}, {largest}");
    }
}
