//! A model description, as its YAML file gives it. `model::graph` checks what the rows mean.

use std::fmt::Display;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_yaml::Value;

use crate::error::{Error, Result};

/// A network in YOLOv5's schema. Checkpoints store it under these field names.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Spec {
    pub nc: usize,
    pub depth_multiple: f64,
    pub width_multiple: f64,
    pub anchors: Anchors,
    pub backbone: Vec<Row>,
    pub head: Vec<Row>,
    /// Scaled channel counts are rounded up to a multiple of this, 8 if absent.
    #[serde(default)]
    pub channel_multiple: Option<usize>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Anchors {
    /// This many placeholders on each level, for autoanchor to replace.
    Count(usize),
    /// Per level: width, height, width, height and so on.
    Pixels(Vec<Vec<f32>>),
}

/// One layer: its inputs, repeats, module and the module's arguments.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Row(pub Inputs, pub usize, pub String, pub Vec<Value>);

/// Layer numbers. Negative ones count back from the layer that reads them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Inputs {
    One(i64),
    Many(Vec<i64>),
}

const KEYS: [&str; 9] =
    ["nc", "depth_multiple", "width_multiple", "anchors", "backbone", "head", "channel_multiple", "ch", "activation"];

impl Spec {
    /// Reads a parsed model file, or the `yaml` dict of a `.pt` file. Messages begin with `origin`.
    pub fn from_yaml(yaml: &Value, origin: impl Display) -> Result<Self> {
        let spec = Self::read(yaml).map_err(|problem| Error::input(format!("{origin}: {problem}")))?;
        for key in yaml.as_mapping().into_iter().flat_map(|keys| keys.keys()).filter_map(Value::as_str) {
            if !KEYS.contains(&key) {
                tracing::warn!("{origin}: ignoring `{key}`; a model's keys are {}", KEYS.join(", "));
            }
        }
        Ok(spec)
    }

    fn read(yaml: &Value) -> Result<Self, String> {
        if yaml.get("backbone").is_none() {
            return Err("no `backbone`, so this is not a model description; start from a copy of yolov5s.yaml".into());
        }
        if yaml.get("scales").is_some() || yaml.get("anchors").is_none() {
            return Err("no `anchors`, or `scales` as in YOLOv8 and YOLOv5u; use an anchor-based YOLOv5 model".into());
        }
        if field::<Option<usize>>(yaml, "ch", "3")?.is_some_and(|channels| channels != 3) {
            return Err("only RGB input is supported; set `ch: 3` or leave it out".into());
        }
        let activation: Option<String> = field(yaml, "activation", "nn.SiLU()")?;
        if let Some(other) = activation.filter(|name| !name.starts_with("nn.SiLU(")) {
            return Err(format!("the activation {other} is not supported; leave `activation` out to use SiLU"));
        }
        let backbone = rows(yaml, "backbone", 0)?;
        Ok(Self {
            nc: field(yaml, "nc", "a whole number, such as 80")?,
            depth_multiple: field(yaml, "depth_multiple", "a number, such as 0.33")?,
            width_multiple: field(yaml, "width_multiple", "a number, such as 0.5")?,
            anchors: field(yaml, "anchors", "a count such as 3, or a list per output such as [10, 13, 16, 30]")?,
            head: rows(yaml, "head", backbone.len())?,
            backbone,
            channel_multiple: field(yaml, "channel_multiple", "a whole number, such as 8")?,
        })
    }
}

/// Numbers as people type them: `"80"` and `80.0` both mean 80.
fn plain_numbers(value: &Value) -> Value {
    let number = match value {
        Value::Sequence(items) => return items.iter().map(plain_numbers).collect(),
        Value::String(text) => text.trim().parse::<f64>().ok().filter(|number| number.is_finite()),
        other => other.as_f64(),
    };
    match number {
        Some(number) if number.fract() == 0.0 && number.abs() < 1e15 => Value::from(number as i64),
        Some(number) => Value::from(number),
        None => value.clone(),
    }
}

fn field<T: DeserializeOwned>(yaml: &Value, key: &str, expected: &str) -> Result<T, String> {
    let value = yaml.get(key).map_or(Value::Null, plain_numbers);
    let fault = if value.is_null() { "is missing" } else { "cannot be read" };
    serde_yaml::from_value(value).map_err(|_| format!("`{key}` {fault}; set it to {expected}"))
}

fn rows(yaml: &Value, key: &str, first_layer: usize) -> Result<Vec<Row>, String> {
    let rows: Vec<Value> = field(yaml, key, "a list of layers")?;
    let read = |(row, layer)| {
        serde_yaml::from_value(row).map_err(|_| {
            format!(
                "layer {layer}, in `{key}`, cannot be read; write it as [inputs, repeats, module, arguments], \
                 such as [-1, 1, Conv, [64, 3, 2]]"
            )
        })
    };
    rows.into_iter().zip(first_layer..).map(read).collect()
}
