//! The model, the loss and CPU training against YOLOv5's numbers.

use std::path::Path;

use burn::tensor::{Device, Tensor, TensorData};

use super::reference::{Reference, Tolerance, assert_losses, assert_near, largest_error, norm};
use crate::loss::{Criterion, Sums};
use crate::model::{self, CpuBackend, Summary};
use crate::support;
use crate::train::cpu;

fn criterion(reference: &Reference) -> Criterion {
    Criterion::new(&reference.settings().loss, &reference.graph, &reference.weights)
}

#[test]
fn the_five_sizes_have_the_reference_parameters_and_gflops() {
    let Some(path) = support::shared("reference/schedule.json") else { return };
    let schedule: serde_json::Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    for name in ["yolov5n", "yolov5s", "yolov5m", "yolov5l", "yolov5x"] {
        let expected = &schedule["models"][name];
        let found = Summary::of(&model::graph(&model::load_spec(Path::new(name)).unwrap(), name).unwrap());
        assert_eq!(found.parameters, expected["parameters"], "{name}");
        assert_eq!(found.fused_parameters, expected["fused_parameters"], "{name}");
        assert_near(found.gflops, &expected["gflops_640"], 2e-4, name);
        assert_near(found.fused_gflops, &expected["fused_gflops_640"], 2e-4, name);
    }
}

#[test]
fn the_forward_pass_matches_on_both_cpu_backends() {
    let Some(reference) = Reference::load() else { return };
    for backend in [CpuBackend::NdArray, CpuBackend::Flex] {
        let forward = model::cpu_forward(backend, &reference.graph, &reference.weights).unwrap();
        reference.check_forward(&*forward, Tolerance::F32);
    }
}

#[test]
fn labels_are_assigned_to_the_same_cells_in_the_same_order() {
    let Some(reference) = Reference::load() else { return };
    for (level, side) in [16, 8, 4].into_iter().enumerate() {
        let matches = criterion(&reference).assign(level, [side; 2], &reference.batch.targets);
        let expected = |part| &reference.tensors[&format!("assign.{level}.{part}")].values;
        let index = matches.iter().flat_map(|found| [found.image, found.anchor, found.y, found.x, found.class]);
        assert_eq!(&index.map(|value| value as f32).collect::<Vec<_>>(), expected("index"));
        let boxes: Vec<_> = matches.iter().flat_map(|found| found.xywh).collect();
        assert_eq!(largest_error(&boxes, expected("box")), 0.0);
    }
}

#[test]
fn the_loss_in_plain_numbers_matches() {
    let Some(reference) = Reference::load() else { return };
    let (criterion, mut sums) = (criterion(&reference), Sums::default());
    for image in 0..2 {
        let targets: Vec<_> = reference.batch.targets.iter().filter(|target| target.image == image).copied().collect();
        sums += &criterion.image_sums(&[0, 1, 2].map(|level| reference.logits(image as usize, level)), &targets);
    }
    assert_losses(
        criterion.batch_losses(&sums),
        &reference.step["loss_on_forward_raw"],
        Tolerance::F32.loss,
        "the logits",
    );
}

#[test]
fn the_loss_on_tensors_and_its_gradients_match() {
    let Some(reference) = Reference::load() else { return };
    let (criterion, expected) = (criterion(&reference), &reference.step["loss_on_forward_raw"]);
    let device = Device::flex().autodiff();
    let levels = [0, 1, 2].map(|level| {
        let [first, second] = [0, 1].map(|image| reference.logits(image, level));
        let data = TensorData::new([first.values, second.values].concat(), [2, first.height, first.width, 255]);
        Tensor::<4>::from_data(data, &device).require_grad()
    });
    let losses = criterion.tensor_losses(&levels, &criterion.assign_batch(&levels, &reference.batch.targets));
    let gradients = (losses.clone().sum() * 2.0).backward();
    assert_losses(
        losses.try_into_vec_as::<f32>().unwrap().try_into().unwrap(),
        expected,
        Tolerance::F32.loss,
        "the logits",
    );
    for (level, logits) in levels.iter().enumerate() {
        let gradient = logits.grad(&gradients).unwrap().try_into_vec_as().unwrap();
        assert_near(norm(&gradient), &expected["grad_norm_wrt_raw"][level], Tolerance::F32.loss, "a level's gradient");
    }
}

#[test]
fn one_training_pass_on_the_cpu_gives_the_reference_gradients() {
    let Some(reference) = Reference::load() else { return };
    let mut engine = cpu::engine(&reference.graph, &reference.state(), &reference.settings()).unwrap();
    reference.check_gradients(&mut *engine, Tolerance::F32);
}

#[test]
fn ten_steps_on_the_cpu_follow_the_reference_trajectories_and_ema() {
    let Some(reference) = Reference::load() else { return };
    let mut engine = cpu::engine(&reference.graph, &reference.state(), &reference.settings()).unwrap();
    reference.check_trajectories(&mut *engine, Tolerance::F32);
}
