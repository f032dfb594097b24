//! YOLOv5u, YOLOv8, YOLO11 and YOLO26 against the values that Ultralytics 8.4.190 gave.
//! Tolerances are ten times what separates its own float32 from its float64.

use burn::tensor::{Device, Tensor, TensorData};
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::backends::Backend;
use super::recorded::Recorded;
use super::reference::{assert_near, distance, json, largest_error, widened};
use crate::families::ultralytics::Points;
use crate::families::ultralytics::loss::TaskAligned;
use crate::families::{Architecture, LossOptions, Settings};
use crate::net::batch::Logits;
use crate::net::engine::{Losses, Optimizer, State, Update};
use crate::net::fold::fold;
use crate::net::params::{Init, Param, Role, fresh_weights};
use crate::net::summary::Summary;
use crate::net::weights::HostTensor;
use crate::support::{fixture, shared};
use crate::tensor::{Exchange, read};

fn files() -> impl Iterator<Item = Recorded> {
    ["yolo26l-narrow", "yolov5mu-narrow", "yolov8n", "yolo11n-blueberry", "yolo26n-road"].into_iter().map(|name| {
        let (weights, stem) = (shared(&format!("weights/{name}.pt")), shared("reference/ultralytics").join(name));
        Recorded::load(&weights, &stem, &shared("reference/step.safetensors"))
    })
}

/// The narrow networks in `tests/fixtures/ultralytics`, whose values `scripts/make_ultralytics_reference.py` made.
fn tiny_files() -> [Recorded; 2] {
    ["yolov8", "yolo26"].map(|name| {
        let stem = fixture("ultralytics").join(name);
        Recorded::load(&stem.with_extension("pt"), &stem, &fixture("yolov5/forward.safetensors"))
    })
}

/// What the names of each set of towers' values start with.
fn heads(file: &Recorded) -> &'static [&'static str] {
    &["", "one2one."][..file.model.graph.outputs.len() / 6]
}

/// The recorded logits as the graph's outputs, `[image][output]`.
fn logits(file: &Recorded) -> Vec<Vec<Logits>> {
    let of_image = |image: usize| {
        let output = |(index, stride): (usize, usize)| {
            let name = format!("{}raw.{}", heads(file)[index / 6], ["boxes", "scores"][index % 2]);
            let HostTensor { shape, values } = &file.tensors[&name];
            let (height, width) = (file.batch.images.height / stride, file.batch.images.width / stride);
            let first: usize = (0..index % 6 / 2).map(|level| (height * width) << (2 * (level + 1))).sum();
            let value = |at: usize| values[(image * shape[1] + at % shape[1]) * shape[2] + first + at / shape[1]];
            Logits { height, width, values: (0..height * width * shape[1]).map(value).collect() }
        };
        file.model.graph.strides().into_iter().enumerate().map(output).collect()
    };
    (0..file.batch.images.count).map(of_image).collect()
}

fn assert_terms(file: &Recorded, found: Losses, expected: &Value, tolerance: f64, what: &str) {
    for (found, term) in found.into_iter().zip(file.model.head.loss_names()) {
        assert_near(found.into(), &expected[term], tolerance, &format!("{what}: the {term} loss"));
    }
}

fn check_forward(file: &Recorded, backend: &Backend) {
    let (what, expected) = (format!("{} on {backend}", file.name), logits(file));
    let found = backend.forward(&file.model.graph, &file.weights).forward(&file.batch.images).unwrap();
    for (found, expected) in found.iter().flatten().zip(expected.iter().flatten()) {
        let error = largest_error(&found.values, &expected.values);
        assert!(error <= if backend.is_mixed() { 0.25 } else { 5e-4 }, "{what}: logits are off by {error}");
    }
    let (decoder, HostTensor { shape, values }) = (file.model.head.decoder(&file.weights), &file.tensors["decoded"]);
    for (outputs, expected) in found.iter().zip(values.chunks(shape[1] * shape[2])).filter(|_| !backend.is_mixed()) {
        let rows: Vec<f32> = (0..3).flat_map(|level| decoder.decode(level, outputs, 0.0)).collect();
        let field = |at: usize| rows[at % shape[2] * (shape[1] + 1) + at / shape[2] + usize::from(at / shape[2] >= 4)];
        let error = largest_error(&Vec::from_iter((0..expected.len()).map(field)), expected);
        assert!(error <= 1e-2, "{what}: decoded rows are off by {error}");
    }
}

fn settings(file: &Recorded, optimizer: Optimizer) -> Settings {
    Settings { optimizer, ..Settings::new(file.model.loss(&LossOptions::default(), &file.weights)) }
}

fn check_training(file: &Recorded, backend: &Backend) {
    let (what, expected) = (format!("{} on {backend}", file.name), &file.facts["train"]);
    let mut engine = backend.engine(&file.model.graph, &file.weights, &settings(file, Optimizer::Sgd));
    engine.accumulate(&file.batch).unwrap();
    let (losses, logged) = (engine.take_losses(true).unwrap()[0], format!("{}loss", heads(file).last().unwrap()));
    // In f16 a near tie can give a point to another label.
    assert_terms(file, losses, &expected[logged], if backend.is_mixed() { 0.05 } else { 2e-4 }, &what);
    if backend.is_mixed() {
        return;
    }
    file.check_gradients(&engine.state().unwrap(), &expected["grad_norms"], &expected["zero_gradients"], 5e-4, &what);
    for (name, optimizer) in [("adamw", Optimizer::AdamW), ("musgd", Optimizer::MuSgd)] {
        let run = &file.facts["trajectories"][name];
        let lr = [run["lr"].as_f64().unwrap() as f32; 3];
        let mut engine = backend.engine(&file.model.graph, &file.weights, &settings(file, optimizer));
        for _ in 0..4 {
            engine.accumulate(&file.batch).unwrap();
            engine.update(&Update { lr, momentum: 0.9, weight_decay: 5e-4, clip_norm: 10.0, ema_decay: 0.5 }).unwrap();
        }
        // With two heads the log shows only a part of the total.
        for (step, losses) in engine.take_losses(true).unwrap().iter().enumerate().filter(|_| heads(file).len() == 1) {
            assert_near(
                2.0 * f64::from(losses.iter().sum::<f32>()),
                &run["total"][step],
                3e-3,
                &format!("{what}: {name}"),
            );
        }
        let model = engine.state().unwrap().model;
        for (tensor, moved) in run["moved"].as_object().unwrap() {
            assert_near(
                distance(&model[tensor], &file.weights[tensor]),
                moved,
                3e-2,
                &format!("{what}: {name}, {tensor}"),
            );
        }
    }
}

#[test]
fn the_cpu_agrees_with_pytorch_on_tiny_networks() {
    for file in tiny_files() {
        check_forward(&file, &Backend::CPU);
        check_training(&file, &Backend::CPU);
    }
}

#[test]
#[cfg_attr(not(has_adapter), ignore = "needs a GPU or a software adapter")]
fn every_path_agrees_with_pytorch_on_tiny_networks() {
    for file in tiny_files() {
        for backend in Backend::gpu_paths() {
            check_forward(&file, &backend);
            check_training(&file, &backend);
        }
    }
}

#[test]
#[cfg_attr(not(has_shared), ignore = "needs ../shared")]
fn all_twenty_detectors_have_the_reference_layout() {
    let models = json(&shared("reference/ultralytics/models.json"));
    let detectors = Vec::from_iter(models.as_object().unwrap().iter().filter(|(name, _)| !name.ends_with("-seg")));
    assert_eq!(detectors.len(), 20);
    for (name, expected) in detectors {
        let model = Architecture::named(name, |_| ());
        let line =
            |it: &Param| format!("{} {}\n", it.name, Vec::from_iter(it.shape.iter().map(usize::to_string)).join("x"));
        let mut lines: Vec<_> = model.graph.params.iter().map(line).collect();
        lines.sort();
        let hash: String = Sha256::digest(lines.concat()).iter().map(|byte| format!("{byte:02x}")).collect();
        assert_eq!(expected["names_and_shapes_sha256"], hash, "{name}");
        assert_eq!(expected["parameters"], Summary::of(&model.graph).parameters, "{name}");
        if name.contains('n') {
            let graph = model.for_inference(false).unwrap().graph;
            let folded = Summary::of(&fold(&graph, &fresh_weights(&graph, 0)).0).parameters;
            assert_eq!(expected["parameters_fused"], folded + if name.contains("26") { 0 } else { 16 }, "{name}");
        }
    }
}

#[test]
#[cfg_attr(not(has_shared), ignore = "needs ../shared")]
fn the_recorded_logits_get_the_reference_positives_losses_and_gradients() {
    for file in files() {
        let (by_image, expected, device) = (logits(&file), &file.facts["eval"], Device::flex().autodiff());
        let output = |index: usize| {
            let (Logits { height, width, .. }, values) =
                (&by_image[0][index], by_image.iter().flat_map(|it| &it[index].values));
            let data = TensorData::new(
                Vec::from_iter(values.copied()),
                [2, *height, *width, by_image[0][index].values.len() / height / width],
            );
            Tensor::<4>::from_data(data, &device).require_grad()
        };
        let outputs: Vec<_> = (0..by_image[0].len()).map(output).collect();
        let loss = file.model.loss(&LossOptions::default(), &file.weights);
        let whole = loss.evaluate(&outputs, &file.batch.targets, 0.0, &Exchange::default()).unwrap();
        assert_near(read(whole.objective).unwrap()[0].into(), &expected["total"], 2e-4, &file.name);
        for (index, (head, outputs)) in heads(&file).iter().zip(outputs.chunks(6)).enumerate() {
            let (bins, classes) = (outputs[0].dims()[3] / 4, file.model.classes());
            let points = Points { strides: [8, 16, 32], bins, classes, one_to_one: index == 1 };
            let loss = TaskAligned::new(&LossOptions::default(), points, false);
            let positives = loss.positives(outputs, &file.batch.targets, index == 1).unwrap();
            let rows = positives.iter().flat_map(|it| {
                let point = [0, 256, 320][it.level] + it.cell[1] * (16 >> it.level) + it.cell[0];
                [file.batch.targets[it.label].image as f32, point as f32, it.label as f32]
            });
            let recorded = |part| &file.tensors[&format!("eval.{head}assign.{part}")].values;
            assert_eq!(&Vec::from_iter(rows), recorded("index"), "{}", file.name);
            assert!(largest_error(&Vec::from_iter(positives.iter().map(|it| it.score)), recorded("score")) < 2e-4);

            let own =
                crate::tensor::Loss::evaluate(&loss, outputs, &file.batch.targets, 0.0, &Exchange::default()).unwrap();
            let terms = read(own.losses).unwrap().try_into().unwrap();
            assert_terms(&file, terms, &expected[format!("{head}loss")], 2e-4, &file.name);
            let gradients = own.objective.backward();
            for (tower, name) in ["boxes", "scores"].into_iter().enumerate() {
                let all = outputs[tower..].iter().step_by(2).flat_map(|it| read(it.grad(&gradients).unwrap()).unwrap());
                let norm = super::reference::norm(&Vec::from_iter(all));
                assert_near(norm, &expected[format!("{head}logit_grad_norms")][name], 5e-4, &file.name);
            }
        }
        // Validation adds the images up one by one.
        let (loss, mut sums) = (
            file.model.loss(&LossOptions { validating: true, ..Default::default() }, &file.weights),
            crate::tensor::Sums::default(),
        );
        for (outputs, own) in by_image.iter().zip(file.batch.targets.chunk_by(|a, b| a.image == b.image)) {
            sums += &loss
                .image_sums(
                    outputs,
                    &Vec::from_iter(own.iter().map(|&it| crate::net::batch::Target { image: 0, ..it })),
                )
                .unwrap();
        }
        assert_terms(
            &file,
            sums.losses(),
            &expected[format!("{}loss", heads(&file).last().unwrap())],
            2e-4,
            &file.name,
        );
    }
}

#[test]
#[cfg_attr(not(has_shared), ignore = "needs ../shared")]
fn the_cpu_gives_the_reference_outputs_gradients_and_steps() {
    for file in files() {
        check_forward(&file, &Backend::CPU);
        check_training(&file, &Backend::CPU);
    }
}

#[test]
#[cfg_attr(not(all(has_shared, has_adapter)), ignore = "needs ../shared, and a GPU or a software adapter")]
fn every_path_gives_the_reference_outputs_gradients_and_steps() {
    // Software rendering takes minutes over MuSGD on a full-size model.
    let count = if crate::gpu::test_gpu().is_software() { 2 } else { usize::MAX };
    for (index, file) in files().enumerate() {
        for backend in Backend::gpu_paths() {
            check_forward(&file, &backend);
            if index < count {
                check_training(&file, &backend);
            }
        }
    }
}

#[test]
#[cfg_attr(not(has_shared), ignore = "needs ../shared")]
fn musgd_takes_the_reference_steps_on_every_shape() {
    let tensors = widened(&std::fs::read(shared("reference/ultralytics/musgd.safetensors")).unwrap());
    for name in ["wide", "tall", "depthwise", "one_row", "vector"] {
        let [start, gradients, after] = ["start", "grads", "after"].map(|part| &tensors[&format!("{name}.{part}")]);
        let (role, count) = (if name == "vector" { Role::Bias } else { Role::Filter }, start.values.len());
        let param = Param {
            name: name.into(),
            shape: start.shape.clone(),
            role,
            init: Init::Values(vec![]),
            layer: 0,
            boost: 1.0,
        };
        let mut model = Architecture::named("yolov8n", |_| ());
        model.graph.params = vec![param];
        let mut state = State::fresh([(name.into(), start.clone())].into());
        let settings = Settings {
            optimizer: Optimizer::MuSgd,
            ..Settings::new(model.loss(&LossOptions::default(), &state.model))
        };
        for (gradient, after) in gradients.values.chunks(count).zip(after.values.chunks(count)) {
            state.gradients.insert(name.into(), HostTensor::new(&start.shape[..], gradient.into()));
            let mut engine = crate::tensor::cpu_engine(&model.graph, &state, &settings).unwrap();
            engine
                .update(&Update { lr: [0.1; 3], momentum: 0.9, weight_decay: 0.05, clip_norm: 1e9, ema_decay: 0.0 })
                .unwrap();
            state = engine.state().unwrap();
            assert!(largest_error(&state.model[name].values, after) < 1e-6, "{name}");
        }
    }
}
