//! YOLOv5n's reference forward pass and training steps, as checks that any backend can be put through.

use safetensors::{Dtype, SafeTensors};
use serde_json::Value;

use crate::loss::{self, Gains};
use crate::model::{self, Decoder};
use crate::types::batch::{Batch, Images, Logits, Target};
use crate::types::engine::{Engine, EngineSettings, Forward, Losses, Optimizer, State, Update};
use crate::types::graph::Graph;
use crate::types::weights::{HostTensor, Weights};
use crate::{checkpoint, support};

/// The largest errors allowed: absolute for the first two, relative for the rest.
#[derive(Clone, Copy)]
pub struct Tolerance {
    pub logits: f64,
    pub decoded: f64,
    pub loss: f64,
    pub gradient: f64,
    pub trajectory: f64,
    pub ema: f64,
}

impl Tolerance {
    /// Ten times what separates the reference's own float32 from its float64.
    pub const F32: Self =
        Self { logits: 1.1e-4, decoded: 1.2e-3, loss: 7e-6, gradient: 1.6e-4, trajectory: 5e-4, ema: 4e-3 };
}

pub struct Reference {
    pub graph: Graph,
    /// Not fused.
    pub weights: Weights,
    pub batch: Batch,
    /// The entries of `forward.safetensors` and `step.safetensors`.
    pub tensors: Weights,
    /// `step.json`.
    pub step: Value,
}

impl Reference {
    /// `None`, with the test marked as skipped, if the files are missing.
    pub fn load() -> Option<Self> {
        let checkpoint = checkpoint::load(&support::shared("weights/yolov5n.pt")?).unwrap();
        let read = |name: &str| Some(std::fs::read(support::shared(&format!("reference/{name}"))?).unwrap());
        let mut tensors = widened(&read("forward.safetensors")?);
        tensors.extend(widened(&read("step.safetensors")?));

        let HostTensor { shape, values } = &tensors["images"];
        let (count, height, width, area) = (shape[0], shape[2], shape[3], shape[2] * shape[3]);
        let planar = |at: usize| (at / (3 * area) * 3 + at % 3) * area + at / 3 % area;
        let pixels = (0..values.len()).map(|at| values[planar(at)] as u8).collect();
        let target = |&[image, class, x, y, w, h]: &[f32; 6]| Target {
            image: image as u32,
            class: class as u32,
            xywh: [x, y, w, h],
        };
        let targets = tensors["targets"].values.as_chunks().0.iter().map(target).collect();
        Some(Self {
            graph: model::graph(&checkpoint.spec, "yolov5n.pt").unwrap(),
            weights: checkpoint.weights,
            batch: Batch { images: Images { count, height, width, pixels }, targets },
            tensors,
            step: serde_json::from_slice(&read("step.json")?).unwrap(),
        })
    }

    pub fn state(&self) -> State {
        State::fresh(self.weights.clone())
    }

    pub fn settings(&self) -> EngineSettings {
        let loss = loss::settings(&Gains::default(), &self.graph, self.batch.images.height);
        EngineSettings { loss, optimizer: Optimizer::Sgd, frozen: Vec::new(), ranks: None, sync_bn: false }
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
        let (decoder, mut decoded) = (Decoder::new(&self.graph, &self.weights), Vec::new());
        for (image, levels) in forward.forward(&self.batch.images).unwrap().iter().enumerate() {
            for (level, logits) in levels.iter().enumerate() {
                let error = largest_error(&logits.values, &self.logits(image, level).values);
                assert!(error <= tolerance.logits, "the logits of image {image}, level {level} are off by {error}");
                decoded.extend(decoder.decode(level, logits, 0.0));
            }
        }
        let error = largest_error(&decoded, &self.tensors["decoded"].values);
        assert!(error <= tolerance.decoded, "the decoded rows are off by {error}");
    }

    /// One pass's losses, gradients and running statistics. `engine` is any engine of `self.graph`.
    pub fn check_gradients(&self, engine: &mut dyn Engine, tolerance: Tolerance) {
        engine.restore(&self.state(), &self.settings()).unwrap();
        engine.accumulate(&self.batch).unwrap();
        assert_losses(engine.take_losses(true).unwrap()[0], &self.step["loss"], tolerance.loss, "the first pass");
        let state = engine.state().unwrap();
        let norms = self.step["grad_norms"].as_object().unwrap();
        assert_eq!(norms.len(), 177);
        for (name, expected) in norms {
            assert_near(norm(&state.gradients[name].values), expected, tolerance.gradient, name);
        }
        for (key, expected) in &self.tensors {
            let found = match key.split_once('.') {
                Some(("grad", name)) => &state.gradients[name],
                Some(("after_forward", name)) => &state.model[name],
                _ => continue,
            };
            let error = distance(found, expected) / norm(&expected.values);
            assert!(error <= tolerance.gradient, "{key} is off by {error} of its norm");
        }
    }

    /// Ten steps of SGD and the EMA after them: as in training, then with a clip and a decay strong enough to matter.
    pub fn check_trajectories(&self, engine: &mut dyn Engine, tolerance: Tolerance) {
        for (run, clip_norm, weight_decay) in
            [(&self.step, 10.0, 5e-4), (&self.step["strong_clip_and_decay"], 1.0, 0.05)]
        {
            engine.restore(&self.state(), &self.settings()).unwrap();
            for step in 1..=10 {
                let ema_decay = (0.9999 * (1.0 - (f64::from(-step) / 2000.0).exp())) as f32;
                engine.accumulate(&self.batch).unwrap();
                engine.update(&Update { lr: [0.01; 3], momentum: 0.937, weight_decay, clip_norm, ema_decay }).unwrap();
            }
            let losses = engine.take_losses(true).unwrap();
            assert_eq!(losses.len(), 10);
            for (step, [boxes, objects, classes]) in losses.into_iter().enumerate() {
                let total = f64::from(boxes + objects + classes) * self.batch.images.count as f64;
                let what = format!("the loss at step {step} with the clip at {clip_norm}");
                assert_near(total, &run["trajectory"][step]["total"], tolerance.trajectory, &what);
            }
            let State { model, ema, .. } = engine.state().unwrap();
            for (name, expected) in run["after_10_steps"].as_object().unwrap() {
                assert_near(norm(&model[name].values), &expected["model_norm"], tolerance.trajectory, name);
                assert_near(norm(&ema[name].values), &expected["ema_norm"], tolerance.trajectory, name);
                let moved = distance(&ema[name], &self.weights[name]);
                assert_near(moved, &expected["ema_minus_start_norm"], tolerance.ema, &format!("the EMA of {name}"));
            }
        }
    }
}

fn widened(file: &[u8]) -> Weights {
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

fn distance(a: &HostTensor, b: &HostTensor) -> f64 {
    assert_eq!(a.shape, b.shape);
    norm(&a.values.iter().zip(&b.values).map(|(a, b)| a - b).collect::<Vec<_>>())
}

/// NaN if any value is.
pub fn largest_error(found: &[f32], expected: &[f32]) -> f64 {
    assert_eq!(found.len(), expected.len());
    found.iter().zip(expected).map(|(a, b)| f64::from(a - b).abs()).max_by(f64::total_cmp).unwrap()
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
