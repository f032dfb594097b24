//! The model, the loss and CPU training against PyTorch's numbers for a tiny network, and YOLOv5's for YOLOv5n.

use burn::tensor::{Device, Tensor, TensorData};

use super::reference::{Reference, assert_losses, assert_near, largest_error, norm};
use crate::families::Architecture;
use crate::families::yolov5::criterion::Criterion;
use crate::net::batch::{Logits, Target};
use crate::net::fold::fold;
use crate::net::params::fresh_weights;
use crate::net::summary::Summary;
use crate::support;
use crate::tensor::{self, CpuBackend, Exchange, Loss, Sums, cpu_engine};

fn criterion(reference: &Reference) -> Criterion {
    let anchors = &reference.weights[&format!("model.{}.anchors", reference.graph.layers() - 1)];
    Criterion::new(&reference.options, &anchors.values, anchors.shape[1], reference.model.classes())
}

fn check_forward(reference: &Reference) {
    for backend in [CpuBackend::NdArray, CpuBackend::Flex] {
        let forward = tensor::cpu_forward(backend, &reference.graph, &reference.weights).unwrap();
        reference.check_forward(&*forward, reference.single);
    }
}

fn check_assignment(reference: &Reference) {
    for level in 0..3 {
        let Logits { height, width, .. } = reference.logits(0, level);
        let matches = criterion(reference).assign(level, [height, width], &reference.batch.targets);
        let expected = |part| &reference.tensors[&format!("assign.{level}.{part}")].values;
        let index = matches.iter().flat_map(|found| [found.image, found.anchor, found.y, found.x, found.class]);
        assert_eq!(&index.map(|value| value as f32).collect::<Vec<_>>(), expected("index"));
        let boxes: Vec<_> = matches.iter().flat_map(|found| found.xywh).collect();
        assert_eq!(largest_error(&boxes, expected("box")), 0.0);
    }
}

fn check_loss_image_by_image(reference: &Reference) {
    let (criterion, mut sums) = (criterion(reference), Sums::default());
    for image in 0..2 {
        let targets: Vec<_> = reference
            .batch
            .targets
            .iter()
            .filter(|target| target.image == image)
            .map(|&it| Target { image: 0, ..it })
            .collect();
        sums +=
            &criterion.image_sums(&[0, 1, 2].map(|level| reference.logits(image as usize, level)), &targets).unwrap();
    }
    assert_losses(sums.losses(), &reference.step["loss_on_forward_raw"], reference.single.loss, "the logits");
}

fn check_loss_on_tensors(reference: &Reference) {
    let (criterion, expected) = (criterion(reference), &reference.step["loss_on_forward_raw"]);
    let device = Device::flex().autodiff();
    let levels = [0, 1, 2].map(|level| {
        let [first, second] = [0, 1].map(|image| reference.logits(image, level));
        let shape = [2, first.height, first.width, first.values.len() / (first.height * first.width)];
        let data = TensorData::new([first.values, second.values].concat(), shape);
        Tensor::<4>::from_data(data, &device).require_grad()
    });
    let losses = criterion.evaluate(&levels, &reference.batch.targets, 0.0, &Exchange::default()).unwrap().losses;
    let gradients = (losses.clone().sum() * 2.0).backward();
    assert_losses(
        losses.try_into_vec_as::<f32>().unwrap().try_into().unwrap(),
        expected,
        reference.single.loss,
        "the logits",
    );
    for (level, logits) in levels.iter().enumerate() {
        let gradient = logits.grad(&gradients).unwrap().try_into_vec_as().unwrap();
        assert_near(
            norm(&gradient),
            &expected["grad_norm_wrt_raw"][level],
            reference.single.loss,
            "a level's gradient",
        );
    }
}

#[test]
fn the_forward_pass_matches_on_both_cpu_backends() {
    check_forward(&Reference::tiny());
}

#[test]
fn labels_are_assigned_to_the_same_cells_in_the_same_order() {
    check_assignment(&Reference::tiny());
}

#[test]
fn the_loss_image_by_image_matches() {
    [Reference::tiny(), Reference::tiny_focal()].iter().for_each(check_loss_image_by_image);
}

#[test]
fn the_loss_on_tensors_and_its_gradients_match() {
    [Reference::tiny(), Reference::tiny_focal()].iter().for_each(check_loss_on_tensors);
}

#[test]
fn one_training_pass_on_the_cpu_gives_pytorchs_gradients() {
    for reference in [Reference::tiny(), Reference::tiny_focal()] {
        reference.check_gradients(&cpu_engine, reference.single);
    }
}

#[test]
fn each_optimiser_and_the_ema_follow_pytorchs_on_the_cpu() {
    let reference = Reference::tiny();
    reference.check_trajectories(&cpu_engine);
}

#[test]
#[cfg_attr(not(has_shared), ignore = "needs ../shared")]
fn the_five_sizes_have_the_reference_parameters_and_gflops() {
    let path = support::shared("reference/schedule.json");
    let schedule: serde_json::Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    for name in ["yolov5n", "yolov5s", "yolov5m", "yolov5l", "yolov5x"] {
        let expected = &schedule["models"][name];
        let graph = Architecture::named(name, |_| ()).graph;
        let (found, folded) = (Summary::of(&graph), Summary::of(&fold(&graph, &fresh_weights(&graph, 0)).0));
        assert_eq!(found.parameters, expected["parameters"], "{name}");
        assert_eq!(folded.parameters, expected["fused_parameters"], "{name}");
        assert_near(found.gflops, &expected["gflops_640"], 2e-4, name);
        assert_near(folded.gflops, &expected["fused_gflops_640"], 2e-4, name);
    }
}

#[test]
#[cfg_attr(not(has_shared), ignore = "needs ../shared")]
fn yolov5n_gives_the_reference_outputs() {
    check_forward(&Reference::yolov5n());
}

#[test]
#[cfg_attr(not(has_shared), ignore = "needs ../shared")]
fn yolov5n_gives_the_reference_matches_losses_and_gradients() {
    let reference = Reference::yolov5n();
    check_assignment(&reference);
    check_loss_image_by_image(&reference);
    check_loss_on_tensors(&reference);
    reference.check_gradients(&cpu_engine, reference.single);
}

#[test]
#[cfg_attr(not(has_shared), ignore = "needs ../shared")]
fn ten_steps_follow_the_reference_on_the_cpu() {
    let reference = Reference::yolov5n();
    reference.check_trajectories(&cpu_engine);
}
