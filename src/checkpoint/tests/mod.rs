//! Tests of both formats, on files made here.

mod hostile;
mod mpk;
mod pt;
mod torch;

use super::*;
use crate::net::weights::HostTensor;

/// The smallest network that builds: two convolutions' worth of every kind of entry.
const SPEC: &str = "{nc: 2, depth_multiple: 1.0, width_multiple: 0.5, anchors: [[10, 13.5]], \
    backbone: [[-1, 1, Conv, [8, 1, 2]], [-1, 1, nn.Upsample, [None, 2, nearest]]], \
    head: [[[1], 1, Detect, [nc, anchors]]]}";

fn ramp(shape: &[usize], start: f32) -> HostTensor {
    HostTensor::new(shape, (0..shape.iter().product()).map(|index: usize| start + index as f32 / 8.0).collect())
}

/// Every value is exact in f16 and bf16.
fn weights(start: f32) -> Weights {
    let shapes: [(&str, &[usize]); 9] = [
        ("model.0.conv.weight", &[8, 3, 1, 1]),
        ("model.0.bn.weight", &[8]),
        ("model.0.bn.bias", &[8]),
        ("model.0.bn.running_mean", &[8]),
        ("model.0.bn.running_var", &[8]),
        ("model.0.bn.num_batches_tracked", &[]),
        ("model.2.m.0.weight", &[7, 8, 1, 1]),
        ("model.2.m.0.bias", &[7]),
        ("model.2.anchors", &[1, 1, 2]),
    ];
    (0u8..).zip(shapes).map(|(index, (name, shape))| (name.into(), ramp(shape, start + f32::from(index)))).collect()
}

fn finished() -> Checkpoint {
    let spec = crate::families::read_spec(&serde_yaml::from_str(SPEC).unwrap(), None, "the test's model").unwrap();
    Checkpoint {
        spec,
        names: vec!["cat".into(), "犬".into()],
        weights: weights(1.0),
        usage: Default::default(),
        training: None,
    }
}

fn resumable() -> Checkpoint {
    let only_filters = |start| weights(start).into_iter().filter(|(name, _)| name.ends_with("conv.weight")).collect();
    let state = State {
        model: weights(2.0),
        ema: weights(1.0),
        first_moment: only_filters(3.0),
        second_moment: Weights::new(),
        gradients: only_filters(4.0),
        steps: 1 << 40,
        loss_scale: 0.1,
        clean_steps: 7,
    };
    let progress = serde_json::json!({"epoch": 3, "best": 0.1 + 0.2, "seed": u64::MAX, "rows": [null, -1, "a", 2.0]});
    Checkpoint { training: Some(Training { state, progress }), ..finished() }
}

fn encode(checkpoint: &Checkpoint) -> Vec<u8> {
    let Checkpoint { spec, names, weights, usage, training } = checkpoint;
    let training = training.as_ref().map(|training| (&training.state, &training.progress));
    let mut bytes = Vec::new();
    super::mpk::Contents::new((spec, names, usage), weights, training).unwrap().write(&mut bytes).unwrap();
    bytes
}

/// The message for a file of these bytes, which must be refused as bad input.
#[track_caller]
fn refusal(bytes: &[u8]) -> String {
    let error = explain(Path::new("nowhere/given.pt"), decode(bytes, Prefer::Ema, "nowhere/given.pt").unwrap_err());
    assert_eq!(error.exit_code(), 2);
    assert!(error.to_string().contains("given.pt"), "{error}");
    error.to_string()
}

#[track_caller]
fn assert_refused(bytes: &[u8], reason: &str) {
    let message = refusal(bytes);
    assert!(message.contains(reason), "no {reason:?} in: {message}");
}
