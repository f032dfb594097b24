//! Compares the modules that are pickled in a `.pt` file with those that the rows of its description stand for.
//!
//! People change the Python code and keep the YAML. The weights of such a model still fit, so only the modules'
//! classes and attributes tell that it computes something else. Channel counts are left to the check of the weights.

use std::collections::{BTreeMap, HashSet};

use super::layers::{Expected, Layers};
use super::{Family, Spec};
use crate::net::activation::Activation;
use crate::net::builder::Problem;

/// One pickled module.
#[derive(Clone, Debug, Default)]
pub struct Module {
    /// Without the file that defines it, since forks and later versions move those.
    pub class: String,
    /// Its attributes that are numbers, booleans or tuples of them, and those that are text.
    pub numbers: BTreeMap<String, Vec<f64>>,
    pub texts: BTreeMap<String, String>,
}

impl Module {
    pub fn number(&self, key: &str) -> Option<f64> {
        self.numbers.get(key)?.first().copied()
    }
}

/// By their names in the state dict.
pub type Modules = BTreeMap<String, Module>;

/// These change nothing, or only hold others.
const TRANSPARENT: [&str; 3] = ["Sequential", "ModuleList", "Identity"];
/// The text attributes that any module must have like this, if it has them.
const TEXTS: [(&str, &str); 2] = [("padding_mode", "zeros"), ("mode", "nearest")];

/// The description that stands for the modules. One that cannot be built is left for its builder to refuse, since
/// some of its weights may still be of use.
pub fn reconcile(mut spec: Spec, family: &dyn Family, modules: &Modules) -> Result<Spec, Problem> {
    family.adopt(&mut spec, modules);
    let Ok(layers) = Layers::build(&spec, family) else { return Ok(spec) };
    // A file without layers has no weights for them either, and is refused for that.
    if !modules.contains_key("model") {
        return Ok(spec);
    }
    let found = compare(&layers, modules).map_err(|difference| {
        format!(
            "{difference}. The model was made with changed code, and would give wrong results here; use weights from \
             the code as it is released, or train anew with --weights '' and --cfg"
        )
    })?;
    let mut counts = BTreeMap::<_, usize>::new();
    layers
        .activations
        .iter()
        .zip(&found)
        .filter(|(it, _)| it.is_usual)
        .for_each(|(_, &it)| *counts.entry(it).or_default() += 1);
    let usual = counts.into_iter().max_by_key(|&(_, count)| count).map_or(Activation::Silu, |(it, _)| it);
    let differing = layers
        .activations
        .iter()
        .zip(found)
        .filter(|(it, found)| *found != if it.is_usual { usual } else { it.activation });
    let activations = differing.map(|(it, found)| (it.name.clone(), found)).collect();
    Ok(Spec { activation: Some(usual).filter(|&it| it != Activation::Silu), activations, ..spec })
}

/// Returns the activation that each of `layers.activations` really is.
fn compare(layers: &Layers, modules: &Modules) -> Result<Vec<Activation>, Problem> {
    let module = |name: &str| {
        let (parent, child) = name.rsplit_once('.').unwrap_or_default();
        modules.get(name).ok_or_else(|| differs(parent, &format!("has no `{child}`"), "has one"))
    };
    for expected in &layers.expected {
        match module(&expected.name) {
            // A fused model has no BatchNorm. The check of the weights says so, and what to do.
            Err(_) if expected.classes[0] == "BatchNorm2d" => {}
            // A pool can be a call of a function.
            Err(_) if expected.classes[0] == "MaxPool2d" => {}
            Ok(_)
                if expected.name.strip_suffix(".conv").is_some_and(|it| !modules.contains_key(&format!("{it}.bn"))) => {
            }
            found => check(expected, found?)?,
        }
    }
    for (layer, wanted) in layers.sources.iter().enumerate() {
        let (name, resolve) =
            (format!("model.{layer}"), |&from: &f64| if from < 0.0 { layer as f64 + from } else { from });
        let wanted: Vec<f64> = wanted.iter().map(|&from| from as f64).collect();
        let found = module(&name)?.numbers.get("f").map(|found| Vec::from_iter(found.iter().map(resolve)));
        if let Some(found) = found.filter(|found| *found != wanted) {
            return Err(differs(&name, &format!("reads the layers {}", listed(&found)), &listed(&wanted)));
        }
    }
    let activations = layers.activations.iter().map(|it| &it.name);
    let known: HashSet<_> = layers.expected.iter().map(|it| &it.name).chain(activations.clone()).collect();
    let is_extra = |(name, module): &(&String, &Module)| {
        name.starts_with("model.") && !known.contains(name) && !TRANSPARENT.contains(&&*module.class)
    };
    if let Some((name, extra)) = modules.iter().find(is_extra) {
        return Err(differs(name, &format!("is {}", extra.class), "absent"));
    }
    let activation = |name: &String| {
        let found = module(name)?;
        let activation = Activation::of_class(&found.class, found.number("negative_slope").map(|slope| slope as f32));
        activation.ok_or_else(|| format!("{name} is {}, but only {} are supported", found.class, Activation::CLASSES))
    };
    activations.map(activation).collect()
}

/// Older PyTorch lacks some attributes, which then have their default.
fn check(Expected { name, classes, numbers }: &Expected, found: &Module) -> Result<(), Problem> {
    if !classes.contains(&&*found.class) {
        return Err(differs(name, &format!("is {}", found.class), classes[0]));
    }
    let has = |key: &str, value: &str, wanted: &str| {
        Err(differs(name, &format!("({}) has {key} {value}", found.class), wanted))
    };
    for &(key, wanted) in numbers {
        let other = found.numbers.get(key).filter(|values| values.iter().any(|&value| value as f32 != wanted as f32));
        if let Some(value) = other.map(|values| listed(values)).or_else(|| found.texts.get(key).cloned()) {
            return has(key, &value, &(wanted as f32).to_string());
        }
    }
    TEXTS.into_iter().try_for_each(|(key, wanted)| match found.texts.get(key) {
        Some(value) if value != wanted => has(key, value, wanted),
        _ => Ok(()),
    })
}

fn differs(name: &str, found: &str, wanted: &str) -> Problem {
    format!("{name} {found}, but {wanted} by the file's description")
}

fn listed(numbers: &[f64]) -> String {
    numbers.iter().take(16).map(f64::to_string).collect::<Vec<_>>().join(", ")
}
