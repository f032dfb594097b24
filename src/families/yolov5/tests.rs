use burn::tensor::{Device, Tensor, TensorData};
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};

use super::criterion::Criterion;
use crate::families::LossOptions;
use crate::net::batch::{Logits, Target};
use crate::net::engine::Losses;
use crate::tensor::{Exchange, Loss};

const LABELS: [Target; 2] = [
    Target { image: 0, class: 0, xywh: [0.4, 0.6, 0.3, 0.5] },
    Target { image: 0, class: 0, xywh: [0.8, 0.3, 0.2, 0.3] },
];

/// With the anchors of `tiny`.
fn criterion(classes: usize, hyp: &[(&str, f64)]) -> Criterion {
    let cells =
        [1.0, 1.0, 1.5, 2.25, 2.25, 1.5, 1.375, 1.375, 1.625, 2.375, 2.375, 1.625, 1.5, 1.5, 2.0, 3.0, 3.0, 2.0];
    Criterion::new(&LossOptions::default().with(hyp), &cells, 3, classes)
}

/// The levels of one image of 64 x 96 pixels.
fn logits(classes: usize, mut value: impl FnMut() -> f32) -> [Logits; 3] {
    [8, 4, 2].map(|height| {
        let width = height * 3 / 2;
        Logits { height, width, values: (0..height * width * 3 * (5 + classes)).map(|_| value()).collect() }
    })
}

fn validated(criterion: &Criterion, levels: &[Logits]) -> Losses {
    criterion.image_sums(levels, &LABELS).unwrap().losses()
}

/// The losses, and the gradient of their sum on the first level.
fn on_tensors(criterion: &Criterion, levels: &[Logits; 3]) -> (Vec<f32>, Vec<f32>) {
    let levels = levels.clone().map(|Logits { height, width, values }| {
        let shape = [1, height, width, values.len() / height / width];
        Tensor::<4>::from_data(TensorData::new(values, shape), &Device::flex().autodiff()).require_grad()
    });
    let losses = criterion.evaluate(&levels, &LABELS, 0.0, &Exchange::default()).unwrap().losses;
    let gradient = levels[0].grad(&losses.clone().sum().backward()).unwrap();
    (losses.try_into_vec_as().unwrap(), gradient.try_into_vec_as().unwrap())
}

#[test]
fn the_losses_of_training_and_validation_agree_under_every_option() {
    let all = [("obj_pw", 1.3), ("cls_pw", 0.7), ("label_smoothing", 0.1), ("anchor_t", 3.0), ("fl_gamma", 1.5)];
    let mut random = ChaCha8Rng::seed_from_u64(0);
    for (classes, gains) in [(4, &all[..0]), (4, &all), (4, &all[..4]), (1, &all)] {
        let (criterion, levels) = (criterion(classes, gains), logits(classes, || random.random_range(-4.0..4.0)));
        let (found, expected) = (on_tensors(&criterion, &levels).0, validated(&criterion, &levels));
        assert!(found.iter().zip(expected).all(|(a, b)| (a - b).abs() <= 1e-5 * b), "{found:?}, not {expected:?}");
        assert_eq!(expected[2] == 0.0, classes == 1);
    }
}

#[test]
fn smoothing_the_positive_weight_and_focus_follow_their_formulas() {
    let gains = &[("cls", 40.0), ("cls_pw", 2.0), ("fl_gamma", 2.0), ("label_smoothing", 0.2)];
    // Every score is 0.8, and the two classes' targets are 0.9 and 0.1.
    let term = |y: f32| {
        let entropy = -(2.0 * y * 0.8_f32.ln() + (1.0 - y) * 0.2_f32.ln());
        entropy * (0.25 * y + 0.75 * (1.0 - y)) * (1.0 - 0.8 * y - 0.2 * (1.0 - y)).powi(2)
    };
    let [_, _, found] = validated(&criterion(2, gains), &logits(2, || 4.0_f32.ln()));
    assert!((found - 3.0 * (term(0.9) + term(0.1)) / 2.0).abs() < 1e-5, "{found}");
}

#[test]
fn saturated_scores_give_finite_losses_and_gradients() {
    for (fl_gamma, logit) in [(0.0, 120.0), (0.0, -120.0), (0.5, 120.0), (0.5, -120.0)] {
        let criterion = criterion(2, &[("fl_gamma", fl_gamma)]);
        let levels = logits(2, || logit);
        let (losses, gradient) = on_tensors(&criterion, &levels);
        let all = [losses, gradient, validated(&criterion, &levels).into()].concat();
        assert!(all.iter().all(|value| value.is_finite()), "gamma {fl_gamma}, logits {logit}");
    }
}

#[test]
fn a_centre_on_a_cells_edge_takes_its_own_cell_twice() {
    let label = Target { image: 0, class: 0, xywh: [0.5, 0.1, 0.125, 0.125] };
    let matches = criterion(1, &[]).assign(0, [8, 8], &[label]);
    let cells: Vec<_> = matches.iter().filter(|found| found.anchor == 0).map(|found| (found.x, found.y)).collect();
    assert_eq!(cells, [(4, 0), (3, 0), (4, 0), (4, 1)]);
}

#[test]
fn gains_scale_with_the_levels_the_classes_and_the_image_size() {
    let found = Criterion::new(&LossOptions { image_size: 1280, ..LossOptions::default() }, &[1.0; 24], 3, 20);
    assert_eq!([found.box_gain, found.obj_gain, found.cls_gain], [0.05 * 0.75, 3.0, 0.09375]);
    assert_eq!(found.balance, [4.0, 1.0, 0.25, 0.06]);
}
