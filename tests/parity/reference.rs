//! A network's recorded forward pass and training steps, as checks that any backend can be put through.

use std::path::{Path, PathBuf};

use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;
use serde_json::Value;

use crate::checkpoint;
use crate::families::{Architecture, LossOptions, Settings as EngineSettings};
use crate::net::batch::{Batch, Images, Logits, Target};
use crate::net::engine::{Engine, Forward, Losses, Optimizer, State, Update};
use crate::net::graph::Graph;
use crate::net::weights::{HostTensor, Weights};
use crate::support::{fixture, largest, shared};

/// The largest errors allowed: absolute for the first two, relative for the rest.
#[derive(Clone, Copy, Deserialize)]
pub struct Tolerance {
    pub logits: f64,
    pub decoded: f64,
    pub loss: f64,
    /// Of each tensor. In f16 a few are far off, where rounding changes a pool's winner or the side of a box's edge.
    pub gradient: f64,
    pub median_gradient: f64,
    pub statistics: f64,
}

pub struct Reference {
    pub model: Architecture,
    pub graph: Graph,
    /// Not fused.
    pub weights: Weights,
    pub batch: Batch,
    pub options: LossOptions,
    /// The entries of `forward.safetensors` and `step.safetensors`.
    pub tensors: Weights,
    /// `step.json`.
    pub step: Value,
    /// Runs of the optimisers on the batch.
    pub trajectories: Vec<Value>,
    /// For f32, and for mixed precision.
    pub single: Tolerance,
    pub mixed: Tolerance,
}

impl Reference {
    /// The narrow network in `tests/fixtures/yolov5`, whose values and tolerances `scripts/make_reference.py` made.
    pub fn tiny() -> Self {
        let folder = fixture("yolov5");
        let step = json(&folder.join("step.json"));
        let tolerances = ["f32", "mixed"].map(|name| Tolerance::deserialize(&step[name]["tolerance"]).unwrap());
        let reference = Self::load(&folder.join("weights.pt"), folder, &["sgd", "adam", "adamw"], tolerances);
        Self { options: with_hyp(&reference.options, &step["hyp"]), ..reference }
    }

    /// The same under focal loss, label smoothing and other weights. It has only the losses and the gradients' norms.
    pub fn tiny_focal() -> Self {
        let mut tiny = Self::tiny();
        tiny.tensors.retain(|name, _| !name.starts_with("grad."));
        Self { options: with_hyp(&tiny.options, &tiny.step["focal"]["hyp"]), step: tiny.step["focal"].take(), ..tiny }
    }

    /// The released YOLOv5n, with the values that YOLOv5 v7.0 gave.
    pub fn yolov5n() -> Self {
        // Ten times what separates the reference's own float32 from its float64.
        let (loss, gradient) = (7e-6, 1.6e-4);
        let single = Tolerance {
            logits: 1.1e-4,
            decoded: 1.2e-3,
            loss,
            gradient,
            median_gradient: gradient,
            statistics: gradient,
        };
        // f16 keeps 11 bits where f32 keeps 24. Only the forward pass has been given limits for that.
        let mixed = Tolerance { logits: 0.09, decoded: 1.0, ..single };
        Self::load(&shared("weights/yolov5n.pt"), shared("reference"), &["trajectory"], [single, mixed])
    }

    fn load(weights: &Path, folder: PathBuf, trajectories: &[&str], [single, mixed]: [Tolerance; 2]) -> Self {
        let checkpoint = checkpoint::load(weights).unwrap();
        let read = |name: &str| widened(&std::fs::read(folder.join(name)).unwrap());
        let mut tensors = read("forward.safetensors");
        tensors.extend(read("step.safetensors"));

        let (model, batch) =
            (checkpoint.architecture(weights.display()).unwrap(), batch(&tensors["images"], &tensors["targets"]));
        Self {
            graph: model.graph.clone(),
            model,
            weights: checkpoint.weights,
            options: LossOptions { image_size: batch.images.height, ..LossOptions::default() },
            batch,
            tensors,
            step: json(&folder.join("step.json")),
            trajectories: trajectories.iter().map(|name| json(&folder.join(format!("{name}.json")))).collect(),
            single,
            mixed,
        }
    }

    pub fn state(&self) -> State {
        // The usual first loss scale may overflow, by design.
        State { loss_scale: 1024.0, ..State::fresh(self.weights.clone()) }
    }

    pub fn settings(&self) -> EngineSettings {
        EngineSettings::new(self.model.loss(&self.options, &self.weights))
    }

    /// The reference's logits in our layout.
    pub fn logits(&self, image: usize, level: usize) -> Logits {
        let HostTensor { shape, values } = &self.tensors[&format!("raw.{level}")];
        let [_, anchors, height, width, fields] = shape[..] else { panic!("logits have five axes") };
        let cells = height * width;
        let row = |at: usize| &values[((image * anchors + at % anchors) * cells + at / anchors) * fields..][..fields];
        Logits { height, width, values: (0..cells * anchors).flat_map(row).copied().collect() }
    }

    /// Logits and decoded boxes. `forward` runs `self.graph` with `self.weights`.
    pub fn check_forward(&self, forward: &dyn Forward, tolerance: Tolerance) {
        let (decoder, mut decoded) = (self.model.head.decoder(&self.weights), Vec::new());
        for (image, levels) in forward.forward(&self.batch.images).unwrap().iter().enumerate() {
            for (level, logits) in levels.iter().enumerate() {
                let error = largest_error(&logits.values, &self.logits(image, level).values);
                assert!(error <= tolerance.logits, "the logits of image {image}, level {level} are off by {error}");
                decoded.extend(decoder.decode(level, levels, 0.0));
            }
        }
        let error = largest_error(&decoded, &self.tensors["decoded"].values);
        assert!(error <= tolerance.decoded, "the decoded rows are off by {error}");
    }

    /// One pass's losses, gradients and running statistics.
    pub fn check_gradients(&self, start: Start, tolerance: Tolerance) {
        let mut engine = start(&self.graph, &self.state(), &self.settings()).unwrap();
        engine.accumulate(&self.batch).unwrap();
        assert_losses(engine.take_losses(true).unwrap()[0], &self.step["loss"], tolerance.loss, "the first pass");
        let state = engine.state().unwrap();
        let parameters = self.weights.keys().filter(|name| name.ends_with(".weight") || name.ends_with(".bias"));
        for name in parameters {
            assert_near(norm(&state.gradients[name].values), &self.step["grad_norms"][name], tolerance.gradient, name);
        }
        let mut errors = Vec::new();
        for (key, expected) in &self.tensors {
            let (found, limit) = match key.split_once('.') {
                Some(("grad", name)) => (&state.gradients[name], tolerance.gradient),
                Some(("after_forward", name)) => (&state.model[name], tolerance.statistics),
                _ => continue,
            };
            let error = distance(found, expected) / norm(&expected.values);
            assert!(error <= limit, "{key} is off by {error} of its norm");
            errors.extend(key.starts_with("grad.").then_some(error));
        }
        errors.sort_by(f64::total_cmp);
        if let Some(&median) = errors.get(errors.len() / 2) {
            assert!(median <= tolerance.median_gradient, "half of the gradients are off by {median} or more");
        }
    }

    /// Each run's losses at every step, and how far the model and its EMA have moved in the end. All in f32.
    pub fn check_trajectories(&self, start: Start) {
        for run in &self.trajectories {
            let Recipe { optimizer: name, lr, momentum, weight_decay, clip_norm, ema_decay } =
                Recipe::deserialize(&run["settings"]).unwrap();
            let optimizer: Optimizer = serde_json::from_value(name.split(' ').next().into()).unwrap();
            let [loss_limit, moved_limit] = ["loss", "moved"].map(|key| run["tolerance"][key].as_f64().unwrap());
            let mut engine =
                start(&self.graph, &self.state(), &EngineSettings { optimizer, ..self.settings() }).unwrap();
            for &ema_decay in &ema_decay {
                engine.accumulate(&self.batch).unwrap();
                engine.update(&Update { lr, momentum, weight_decay, clip_norm, ema_decay }).unwrap();
            }
            let losses = engine.take_losses(true).unwrap();
            assert_eq!(losses.len(), ema_decay.len());
            for (step, terms) in losses.into_iter().enumerate() {
                let (expected, what) = (&run["trajectory"][step], format!("step {step} of {name}"));
                assert_losses(terms, expected, loss_limit, &what);
                let total = f64::from(terms.iter().sum::<f32>()) * self.batch.images.count as f64;
                assert_near(total, &expected["total"], loss_limit, &what);
            }
            let State { model, ema, .. } = engine.state().unwrap();
            for (tensor, distances) in run[format!("after_{}_steps", ema_decay.len())].as_object().unwrap() {
                for (key, expected) in distances.as_object().unwrap() {
                    let found = if key == "ema_minus_start_norm" { &ema[tensor] } else { &model[tensor] };
                    let what = format!("{key} of {tensor} under {name}");
                    assert_near(distance(found, &self.weights[tensor]), expected, moved_limit, &what);
                }
            }
        }
    }
}

/// The settings of a trajectory.
#[derive(Deserialize)]
struct Recipe {
    optimizer: String,
    lr: [f32; 3],
    momentum: f32,
    weight_decay: f32,
    clip_norm: f32,
    /// One for each step.
    ema_decay: Vec<f32>,
}

pub fn json(path: &Path) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

pub fn with_hyp(options: &LossOptions, hyp: &Value) -> LossOptions {
    let numbers = hyp.as_object().unwrap().iter().filter_map(|(name, value)| Some((name.as_str(), value.as_f64()?)));
    options.clone().with(&Vec::from_iter(numbers))
}

pub fn widened(file: &[u8]) -> Weights {
    let widen = |(name, view): (String, safetensors::tensor::TensorView)| {
        let words = view.data().as_chunks().0.iter();
        let values = match view.dtype() {
            Dtype::U8 => view.data().iter().map(|&byte| byte.into()).collect(),
            Dtype::I32 => words.map(|&word| i32::from_le_bytes(word) as f32).collect(),
            Dtype::F32 => words.map(|&word| f32::from_le_bytes(word)).collect(),
            other => panic!("{name} is {other:?}"),
        };
        (name, HostTensor::new(view.shape(), values))
    };
    SafeTensors::deserialize(file).unwrap().tensors().into_iter().map(widen).collect()
}

pub fn norm(values: &[f32]) -> f64 {
    values.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt()
}

pub fn distance(a: &HostTensor, b: &HostTensor) -> f64 {
    assert_eq!(a.shape, b.shape);
    norm(&a.values.iter().zip(&b.values).map(|(a, b)| a - b).collect::<Vec<_>>())
}

/// NaN if any value is.
pub fn largest_error(found: &[f32], expected: &[f32]) -> f64 {
    assert_eq!(found.len(), expected.len());
    largest(found.iter().zip(expected).map(|(a, b)| f64::from(a - b).abs()))
}

#[track_caller]
pub fn assert_near(found: f64, expected: &Value, tolerance: f64, what: &str) {
    let expected = expected.as_f64().unwrap();
    assert!((found - expected).abs() <= tolerance * expected.abs(), "{what}: {found}, not {expected}");
}

#[track_caller]
pub fn assert_losses(found: Losses, expected: &Value, tolerance: f64, what: &str) {
    for (found, term) in found.into_iter().zip(["box", "obj", "cls"]) {
        assert_near(found.into(), &expected[term], tolerance, &format!("the {term} loss of {what}"));
    }
}

/// Makes the engine under test.
pub type Start<'a> = &'a dyn Fn(&Graph, &State, &EngineSettings) -> crate::error::Result<Box<dyn Engine>>;

/// From PyTorch's `[image, colour, y, x]` and rows of image, class and box.
pub fn batch(images: &HostTensor, targets: &HostTensor) -> Batch {
    let HostTensor { shape, values } = images;
    let (count, height, width, area) = (shape[0], shape[2], shape[3], shape[2] * shape[3]);
    let planar = |at: usize| (at / (3 * area) * 3 + at % 3) * area + at / 3 % area;
    let pixels = (0..values.len()).map(|at| values[planar(at)] as u8).collect();
    let target = |&[image, class, x, y, w, h]: &[f32; 6]| Target {
        image: image as u32,
        class: class as u32,
        xywh: [x, y, w, h],
    };
    let targets = targets.values.as_chunks().0.iter().map(target).collect();
    Batch { images: Images { count, height, width, pixels }, targets }
}
