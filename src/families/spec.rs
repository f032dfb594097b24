//! A model's description, as its YAML file gives it. `layers` checks what the rows mean.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_yaml::Value;

use crate::net::activation::Activation;
use crate::net::builder::Problem;

/// Checkpoints store it under these field names. Format 1 has those up to `channel_multiple`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Spec {
    pub nc: usize,
    pub depth_multiple: f64,
    pub width_multiple: f64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub anchors: Option<Anchors>,
    pub backbone: Vec<Row>,
    pub head: Vec<Row>,
    /// Scaled channel counts are rounded up to a multiple of this, 8 if absent.
    #[serde(default)]
    pub channel_multiple: Option<usize>,
    /// None for YOLOv5.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub family: Option<String>,
    /// Channel counts are limited to this before they are scaled.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_channels: Option<usize>,
    /// None for SiLU.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub activation: Option<Activation>,
    /// The modules that have another than the rows give them, by name: `model.9.cv1.act`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub activations: BTreeMap<String, Activation>,
    /// What only the family knows the meaning of.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub options: BTreeMap<String, Value>,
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

/// The keys of every family's descriptions.
pub const KEYS: [&str; 8] =
    ["nc", "depth_multiple", "width_multiple", "backbone", "head", "channel_multiple", "ch", "activation"];

impl Spec {
    /// Reads [`KEYS`], but for the two multiples.
    pub(super) fn read(yaml: &Value) -> Result<Self, Problem> {
        if yaml.get("backbone").is_none() {
            return Err("no `backbone`, so this is not a model description; start from a copy of yolov5s.yaml".into());
        }
        for key in ["ch", "channels"] {
            if field::<Option<usize>>(yaml, key, "3")?.is_some_and(|channels| channels != 3) {
                return Err(format!("only RGB input is supported; set `{key}: 3` or leave it out"));
            }
        }
        let activation = field::<Option<String>>(yaml, "activation", "nn.SiLU()")?.map(Activation::try_from);
        let backbone = rows(yaml, "backbone", 0)?;
        Ok(Self {
            nc: field(yaml, "nc", "a whole number, such as 80")?,
            head: rows(yaml, "head", backbone.len())?,
            backbone,
            channel_multiple: field(yaml, "channel_multiple", "a whole number, such as 8")?,
            activation: activation.transpose()?.filter(|&it| it != Activation::Silu),
            ..Self::default()
        })
    }

    pub(super) fn read_multiples(&mut self, yaml: &Value) -> Result<(), Problem> {
        self.depth_multiple = field(yaml, "depth_multiple", "a number, such as 0.33")?;
        self.width_multiple = field(yaml, "width_multiple", "a number, such as 0.5")?;
        Ok(())
    }

    pub fn rows(&self) -> impl Iterator<Item = &Row> {
        self.backbone.iter().chain(&self.head)
    }

    /// Whether format 1 has a field for all that it says.
    pub fn fits_first_format(&self) -> bool {
        let Self { family, max_channels, activation, activations, options, .. } = self;
        family.is_none()
            && max_channels.is_none()
            && activation.is_none()
            && activations.is_empty()
            && options.is_empty()
    }
}

/// Whether a row of the description names one of these modules.
pub fn uses_module(yaml: &Value, modules: &[&str]) -> bool {
    let mut rows = ["backbone", "head"].into_iter().filter_map(|key| yaml.get(key)?.as_sequence()).flatten();
    rows.any(|row| row.get(2).and_then(Value::as_str).is_some_and(|module| modules.contains(&module)))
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

pub fn field<T: DeserializeOwned>(yaml: &Value, key: &str, expected: &str) -> Result<T, String> {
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
