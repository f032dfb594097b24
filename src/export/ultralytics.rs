//! What Ultralytics needs besides the weights to build one of its models again.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::families::Architecture;
use crate::net::activation::Activation;
use crate::net::graph::Op;

/// The first line of the YAML file, by which it is told from one of the user's.
pub const HEADER: &str = "# Written by `yolotrain export`, for the safetensors file of this name.\n";

/// The model in Ultralytics' schema. That has no key for the class towers' width, which the weights' shapes give.
pub fn description(model: &Architecture) -> Value {
    let spec = &model.spec;
    let mut description = json!({"nc": spec.nc, "backbone": spec.backbone, "head": spec.head});
    for (key, value) in spec.options.iter().filter(|(key, _)| model.family().keys().contains(&key.as_str())) {
        description[key] = json!(value);
    }
    match (description["scale"].as_str().map(String::from), spec.max_channels) {
        (Some(letter), Some(most)) => {
            description["scales"] = json!({letter: [spec.depth_multiple, spec.width_multiple, most]});
        }
        _ => {
            description["depth_multiple"] = spec.depth_multiple.into();
            description["width_multiple"] = spec.width_multiple.into();
        }
    }
    if let Some(activation) = spec.activation {
        description["activation"] = activation.to_string().into();
    }
    description
}

/// The same as a file, with a row to a line.
pub fn yaml(model: &Architecture) -> String {
    let entry = |(key, value): (&String, &Value)| match value.as_array() {
        Some(rows) => rows.iter().fold(format!("{key}:\n"), |text, row| format!("{text}  - {row}\n")),
        None => format!("{key}: {value}\n"),
    };
    let description = description(model);
    let mut entries: Vec<_> = description.as_object().into_iter().flatten().collect();
    entries.sort_by_key(|(_, value)| value.is_array());
    entries.into_iter().map(entry).fold(HEADER.into(), |text, entry| text + &entry)
}

/// The modules whose activation the description does not settle, each with a class of `torch.nn` and its arguments.
/// Whether SPPF's first convolution has one depends on the version of Ultralytics that builds it.
pub fn activations(model: &Architecture) -> BTreeMap<String, Value> {
    let built = |layer: usize| {
        let scope = format!("/model.{layer}/cv1/act");
        let act = |op: &Op| if let Op::Act(activation) = op { Some(*activation) } else { None };
        model.graph.nodes.iter().filter(|node| node.scope == scope).find_map(|node| act(&node.op))
    };
    let pools = model.spec.rows().enumerate().filter(|(_, row)| row.2 == "SPPF");
    let pools =
        pools.map(|(layer, _)| (format!("model.{layer}.cv1.act"), built(layer).unwrap_or(Activation::Identity)));
    let call = |activation| match activation {
        Activation::Identity => json!(["Identity"]),
        Activation::Silu => json!(["SiLU"]),
        Activation::Relu => json!(["ReLU"]),
        Activation::Leaky(slope) => json!(["LeakyReLU", f32::from_bits(slope)]),
        Activation::Hardswish => json!(["Hardswish"]),
    };
    pools.chain(model.spec.activations.clone()).map(|(module, activation)| (module, call(activation))).collect()
}
