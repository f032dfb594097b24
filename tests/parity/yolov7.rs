//! YOLOv7 and the older YOLOv5 against the values that their own code gave.
//! Tolerances are ten times what separates its float32 from its float64.

use burn::tensor::{Device, Tensor, TensorData};
use serde_json::Value;

use super::backends::Backend;
use super::recorded::Recorded;
use super::reference::{Reference, assert_losses, assert_near, json, largest_error, norm, with_hyp};
use crate::checkpoint;
use crate::families::yolov5::criterion::Criterion;
use crate::families::yolov7::simota::SimOta;
use crate::families::{Architecture, LossOptions, Settings};
use crate::net::activation::Activation;
use crate::net::batch::Target;
use crate::net::fold::fold;
use crate::net::params::fresh_weights;
use crate::net::summary::Summary;
use crate::net::weights::HostTensor;
use crate::support::{fixture, shared};
use crate::tensor::{Exchange, Loss, read};

const TRAINED: [&str; 3] = ["tiny", "base", "x"];
const ONLY_LOADED: [&str; 3] = ["tiny-stale", "yolov5-v3.1", "yolov5-v5.0"];

fn load(name: &str) -> Recorded {
    let (weights, stem) = (shared(&format!("reference/yolov7/{name}.pt")), shared("reference/yolov7").join(name));
    Recorded::load(&weights, &stem, &shared("reference/step.safetensors"))
}

/// From PyTorch's `[image, anchor, y, x, field]` to our `[image, y, x, anchor, field]`, with only some rows and fields.
fn rearranged(HostTensor { shape, values }: &HostTensor, rows: usize, fields: usize) -> Vec<f32> {
    let [images, anchors, height, width, all] = shape[..] else { panic!("logits have five axes") };
    let row = |at: usize| {
        let (image, cell) = (at / anchors / (rows * width), at / anchors % (rows * width));
        &values[((image * anchors + at % anchors) * height * width + cell) * all..][..fields]
    };
    (0..images * rows * width * anchors).flat_map(row).copied().collect()
}

/// With gains that are already scaled for a size of 640 and so many `classes`.
fn options(gains: &Value, classes: usize) -> LossOptions {
    let options = with_hyp(&LossOptions::default(), gains);
    options.with(&[("cls", gains["cls"].as_f64().unwrap() * 80.0 / classes as f64)])
}

fn check_forward(file: &Recorded, backend: &Backend) {
    let found = backend.forward(&file.model.graph, &file.weights).forward(&file.batch.images).unwrap();
    let of_both_images = |level: usize| [0, 1].map(|image| &found[image][level].values[..]).concat();
    for level in 0..3 {
        let raw = &file.tensors[&format!("raw.{level}")];
        let error = largest_error(&of_both_images(level), &rearranged(raw, raw.shape[2], raw.shape[4]));
        assert!(
            error <= if backend.is_mixed() { 0.25 } else { 5e-4 },
            "{} on {backend}: logits are off by {error}",
            file.name
        );
    }
    let decoder = file.model.head.decoder(&file.weights);
    let rows =
        Vec::from_iter(found.iter().flat_map(|outputs| (0..3).flat_map(|level| decoder.decode(level, outputs, 0.0))));
    let boxes = Vec::from_iter(rows.chunks(5 + file.model.classes()).flat_map(|row| &row[..4]).copied());
    let error = largest_error(&boxes, &file.tensors["boxes"].values);
    assert!(backend.is_mixed() || error <= 0.07, "{} on {backend}: boxes are off by {error}", file.name);
}

fn check_training(file: &Recorded, backend: &Backend) {
    let (what, options) =
        (format!("{} on {backend}", file.name), options(&file.facts["settings"]["gains"], file.model.classes()));
    for (simota, key) in [(0.0, "loss_without_simota"), (1.0, "loss")] {
        let settings = Settings::new(file.model.loss(&options.clone().with(&[("loss_ota", simota)]), &file.weights));
        let mut engine = backend.engine(&file.model.graph, &file.weights, &settings);
        engine.accumulate(&file.batch).unwrap();
        // In f16 a near tie can change a match.
        assert_losses(
            engine.take_losses(true).unwrap()[0],
            &file.facts[key],
            if backend.is_mixed() { 0.1 } else { 1.2e-5 },
            &what,
        );
        if simota == 1.0 && !backend.is_mixed() {
            file.check_gradients(&engine.state().unwrap(), &file.facts["grad_norms"], &Value::Null, 1e-3, &what);
        }
    }
}

fn check(backend: &Backend) {
    TRAINED.iter().chain(&ONLY_LOADED).for_each(|name| check_forward(&load(name), backend));
    TRAINED.iter().for_each(|name| check_training(&load(name), backend));
}

/// The network in `tests/fixtures/yolov7`, whose values `scripts/make_yolov7_reference.py` made.
fn check_narrow(backend: &Backend) {
    let stem = fixture("yolov7/narrow");
    let file = Recorded::load(&stem.with_extension("pt"), &stem, &fixture("yolov5/forward.safetensors"));
    check_forward(&file, backend);
    check_training(&file, backend);
}

#[test]
fn the_cpu_agrees_with_pytorch_on_the_narrow_network() {
    check_narrow(&Backend::CPU);
}

#[test]
#[cfg_attr(not(has_adapter), ignore = "needs a GPU or a software adapter")]
fn every_path_agrees_with_pytorch_on_the_narrow_network() {
    Backend::gpu_paths().iter().for_each(check_narrow);
}

#[test]
#[cfg_attr(not(has_shared), ignore = "needs ../shared")]
fn the_cpu_gives_the_reference_outputs_losses_and_gradients() {
    check(&Backend::CPU);
}

#[test]
#[cfg_attr(not(all(has_shared, has_adapter)), ignore = "needs ../shared, and a GPU or a software adapter")]
fn every_path_gives_the_reference_outputs_losses_and_gradients() {
    Backend::gpu_paths().iter().for_each(check);
}

#[test]
#[cfg_attr(not(has_shared), ignore = "needs ../shared")]
fn the_three_models_have_the_reference_sizes_and_fold_to_the_reference_filters() {
    for (name, expected) in json(&shared("reference/yolov7/facts.json"))["models"].as_object().unwrap() {
        let graph = Architecture::named(name, |_| ()).graph;
        assert_eq!(expected["entries"], graph.params.len(), "{name}");
        assert_eq!(expected["parameters"], Summary::of(&graph).parameters, "{name}");
        if name != "yolov7x" {
            assert_eq!(
                expected["parameters_fused"],
                Summary::of(&fold(&graph, &fresh_weights(&graph, 0)).0).parameters
            );
        }
    }
    let file = load("base");
    let folded = fold(&file.model.graph, &file.weights).1;
    let fused =
        Vec::from_iter(file.tensors.iter().filter_map(|(key, tensor)| Some((key.strip_prefix("fused.")?, tensor))));
    assert_eq!(fused.len(), 4);
    fused.into_iter().for_each(|(name, it)| assert!(largest_error(&folded[name].values, &it.values) < 1e-5, "{name}"));
}

#[test]
#[cfg_attr(not(has_shared), ignore = "needs ../shared")]
fn simota_gives_the_reference_matches_and_losses_in_every_case() {
    let reference = Reference::yolov5n();
    for (name, case) in json(&shared("reference/yolov7/simota.json")).as_object().unwrap() {
        let Some(classes) = case["nc"].as_u64().map(|count| count as usize) else { continue };
        let level = |level: usize| {
            let side = 16 >> level;
            let rows = if name == "wide" { side * 3 / 4 } else { side };
            ([rows, side], rearranged(&reference.tensors[&format!("raw.{level}")], rows, 5 + classes))
        };
        let levels = [0, 1, 2].map(level);
        let rows: Vec<[f32; 6]> = serde_json::from_value(case["targets"].clone()).unwrap();
        let target = |[image, class, x, y, w, h]: [f32; 6]| Target {
            image: image as u32,
            class: class as u32,
            xywh: [x, y, w, h],
        };
        let targets: Vec<_> = rows.into_iter().map(target).collect();
        let options = with_hyp(&options(&case["gains"], classes), case);
        let criterion = Criterion::new(&options, &reference.weights["model.24.anchors"].values, 3, classes);
        let simota = SimOta { criterion, strides: vec![8, 16, 32] };

        let expected: Vec<Vec<[usize; 5]>> = serde_json::from_value(case["matches"].clone()).unwrap();
        for (found, expected) in simota.assign(&levels, &targets).iter().zip(expected) {
            let expected = expected
                .iter()
                .map(|&[image, anchor, y, x, label]| [image, anchor, y, x, targets[label].class as usize]);
            assert_eq!(
                Vec::from_iter(found.iter().map(|it| [it.image, it.anchor, it.y, it.x, it.class])),
                Vec::from_iter(expected),
                "{name}"
            );
        }
        let outputs = levels.map(|([height, width], values)| {
            let data = TensorData::new(values, [2, height, width, 3 * (5 + classes)]);
            Tensor::<4>::from_data(data, &Device::flex().autodiff()).require_grad()
        });
        let evaluation = simota.evaluate(&outputs, &targets, 0.0, &Exchange::default()).unwrap();
        assert_losses(read(evaluation.losses).unwrap().try_into().unwrap(), &case["loss"], 1e-5, name);
        let gradients = evaluation.objective.backward();
        for (level, output) in outputs.iter().enumerate() {
            assert_near(
                norm(&read(output.grad(&gradients).unwrap()).unwrap()),
                &case["grad_norm_wrt_raw"][level],
                1e-5,
                name,
            );
        }
    }
}

#[test]
#[cfg_attr(not(has_shared), ignore = "needs ../shared")]
fn activations_come_from_the_pickled_modules_and_survive_a_checkpoint() {
    let folder = tempfile::tempdir().unwrap();
    let (renamed, saved) = (folder.path().join("relu.pt"), folder.path().join("relu.mpk"));
    let mut source = zip::ZipArchive::new(std::fs::File::open(shared("weights/yolov5n.pt")).unwrap()).unwrap();
    let mut copy = zip::ZipWriter::new(std::fs::File::create(&renamed).unwrap());
    for index in 0..source.len() {
        let (mut member, mut bytes) = (source.by_index(index).unwrap(), Vec::new());
        std::io::copy(&mut member, &mut bytes).unwrap();
        let name = String::from_utf8_lossy(member.name_raw()).into_owned();
        if let Some(at) = bytes.windows(5).position(|it| it == b"SiLU\n").filter(|_| name.ends_with(".pkl")) {
            bytes[at..at + 4].copy_from_slice(b"ReLU");
        }
        copy.start_file(
            name,
            zip::write::SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored),
        )
        .unwrap();
        std::io::Write::write_all(&mut copy, &bytes).unwrap();
    }
    copy.finish().unwrap();
    checkpoint::load(&renamed).unwrap().save(&saved).unwrap();
    let model = checkpoint::load(&saved).unwrap().architecture("relu").unwrap();
    assert_eq!((model.spec.activation, model.spec.fits_first_format()), (Some(Activation::Relu), false));
    assert_eq!(
        model.graph.nodes,
        Architecture::named("yolov5n", |spec| spec.activation = Some(Activation::Relu)).graph.nodes
    );
    let refusal = checkpoint::load(&shared("reference/yolov7/yolov5-v1.0.pt")).unwrap_err().to_string();
    assert!(refusal.contains("PyTorch 1.6"), "{refusal}");
}
