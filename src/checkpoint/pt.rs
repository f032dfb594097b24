//! The PyTorch trainers' `.pt` checkpoints: the description, modules, class names and state dict of the model that is pickled in one.

use serde_yaml::Value;

use super::pickle::{Node, Pickle, Scalar};
use super::storage::Archive;
use super::{Checkpoint, Fault, MAX_NAME_BYTES, MAX_TENSORS, Prefer, Usage};
use crate::families::{self, Module, Modules};
use crate::net::weights::Weights;

/// For modules within modules, and for lists within the model's description.
const MAX_DEPTH: usize = 16;
const MAX_DESCRIPTION_VALUES: usize = 100_000;
/// Of a module, and numbers in one of those.
const MAX_ATTRIBUTES: usize = 64;
const MAX_CLASSES: usize = 100_000;

pub fn read(bytes: &[u8], prefer: Prefer, origin: &str) -> Result<Checkpoint, Fault> {
    let mut archive = Archive::open(bytes)?;
    let pickle = archive.pickle()?;
    let pickle = Pickle::parse(&pickle)?;
    let checkpoint = read_model(pickle.root(), &mut archive, prefer, origin);
    if pickle.is_exhausted() {
        return Err("its pickle refers to itself beyond the limit".into());
    }
    checkpoint
}

fn read_model(root: Node, archive: &mut Archive, prefer: Prefer, origin: &str) -> Result<Checkpoint, Fault> {
    let keys = if prefer == Prefer::Ema { ["ema", "model"] } else { ["model", "ema"] };
    let candidates = keys.into_iter().filter_map(|key| root.get(key)).chain([root]);
    let Some((model, description)) = candidates.filter_map(unwrap_model).next() else {
        return Err(Fault::Unsuitable(
            "it holds no model with its description, perhaps only a state dict or YOLOv5 v1.0; use the best.pt or \
             last.pt that training wrote"
                .into(),
        ));
    };
    let description = to_yaml(description, 0, &mut { MAX_DESCRIPTION_VALUES })
        .ok_or("the model's description is not plain data, or is over the limits of size and nesting")?;
    let mut contents = Contents::default();
    collect(model, "", 0, archive, &mut contents)?;
    let Contents { mut weights, modules } = contents;
    let spec = families::describe(&description, &modules, origin).map_err(Fault::Reported)?;
    if spec.nc > MAX_CLASSES {
        return Err(format!("{} classes are over the limit of {MAX_CLASSES}", spec.nc).into());
    }
    // A variance can overflow when YOLOv5 saves in half precision. Infinity there only means very large.
    for (_, variance) in weights.iter_mut().filter(|(name, _)| name.ends_with(".running_var")) {
        let overflowed = variance.values.iter_mut().filter(|value| **value == f32::INFINITY);
        overflowed.for_each(|value| *value = half::f16::MAX.to_f32());
    }
    Ok(Checkpoint {
        names: class_names(model.get("names"), spec.nc),
        spec,
        weights,
        usage: usage(root),
        training: None,
    })
}

/// Ultralytics records the size as one side or as two. Its `data` is a path on another machine.
fn usage(root: Node) -> Usage {
    let size = root.get("train_args").and_then(|arguments| arguments.get("imgsz"));
    let sides = size.map(|size| size.items().unwrap_or_else(|| vec![size])).unwrap_or_default();
    Usage { imgsz: sides.into_iter().filter_map(Node::count).max(), ..Usage::default() }.plausible()
}

/// The module that carries the description, with it. `DataParallel` and the hub's `AutoShape` wrap that module.
fn unwrap_model(outer: Node) -> Option<(Node, Node)> {
    let inner = |module: &Node<'_>| module.get("_modules").is_some();
    let layers = std::iter::successors(Some(outer), |module| {
        let children = module.get("_modules")?;
        children.get("module").or_else(|| children.get("model"))
    });
    layers.take(4).take_while(inner).find_map(|module| Some((module, module.get("yaml")?)))
}

fn to_yaml(node: Node, depth: usize, values_left: &mut usize) -> Option<Value> {
    *values_left = values_left.checked_sub(1).filter(|_| depth <= MAX_DEPTH)?;
    let mut child = |node| to_yaml(node, depth + 1, values_left);
    Some(match node.scalar() {
        Some(Scalar::None) => Value::Null,
        Some(Scalar::Bool(value)) => value.into(),
        Some(Scalar::Int(value)) => value.into(),
        Some(Scalar::Float(value)) => value.into(),
        Some(Scalar::Text(value)) => value.into(),
        None => match node.items() {
            Some(items) => Value::Sequence(items.into_iter().map(child).collect::<Option<_>>()?),
            None => {
                let entries = node.entries()?.map(|(key, value)| Some((key.text()?.into(), child(value)?)));
                Value::Mapping(entries.collect::<Option<_>>()?)
            }
        },
    })
}

#[derive(Default)]
struct Contents {
    weights: Weights,
    modules: Modules,
}

/// The class and the plain attributes. Whether it has a bias counts as one of those.
fn outline(node: Node) -> Module {
    let class = node.call().and_then(|(class, _)| class.global()).map_or("something unknown", |(_, name)| name);
    let mut module = Module { class: class.chars().take(MAX_NAME_BYTES).collect(), ..Module::default() };
    let number = |node: Node| match node.scalar()? {
        Scalar::Bool(value) => Some(value.into()),
        Scalar::Int(value) => Some(value as f64),
        Scalar::Float(value) => Some(value),
        Scalar::None | Scalar::Text(_) => None,
    };
    let attributes = node.entries().into_iter().flatten().take(MAX_ATTRIBUTES);
    for (key, value) in attributes.filter_map(|(key, value)| Some((key.text().filter(|it| it.len() < 32)?, value))) {
        if let Some(text) = value.text() {
            module.texts.insert(key.into(), text.chars().take(32).collect());
        } else if let Some(numbers) =
            value.items().unwrap_or_else(|| vec![value]).into_iter().take(MAX_ATTRIBUTES).map(number).collect()
        {
            module.numbers.insert(key.into(), numbers);
        }
    }
    let has_bias = node.get("_parameters").and_then(|parameters| parameters.get("bias")).is_some();
    module.numbers.insert("bias".into(), vec![has_bias.into()]);
    module
}

/// Adds the entries of `module` as `state_dict` would, and its children.
fn collect(module: Node, prefix: &str, depth: usize, archive: &mut Archive, into: &mut Contents) -> Result<(), Fault> {
    if depth > MAX_DEPTH {
        return Err(format!("its modules nest deeper than the limit of {MAX_DEPTH}").into());
    }
    for group in ["_parameters", "_buffers", "_modules"] {
        let members = module.get(group).and_then(Node::entries).into_iter().flatten();
        for (key, member) in members.filter(|(_, member)| !member.is_none()) {
            let key = key.text().filter(|key| prefix.len() + key.len() < MAX_NAME_BYTES);
            let name = format!("{prefix}{}", key.ok_or("a member of the model has no usable name")?);
            if into.weights.len().max(into.modules.len()) == MAX_TENSORS {
                return Err(format!("it is over the limit of {MAX_TENSORS} tensors or modules").into());
            } else if group == "_modules" {
                into.modules.insert(name.clone(), outline(member));
                collect(member, &(name + "."), depth + 1, archive, into)?;
            } else {
                let tensor = archive.tensor(member, &name)?;
                into.weights.insert(name, tensor);
            }
        }
    }
    Ok(())
}

/// `names` is a list, or a dict by index. A class that it leaves out gets YOLOv5's placeholder.
fn class_names(names: Option<Node>, classes: usize) -> Vec<String> {
    let mut all: Vec<String> = (0..classes).map(|class| format!("class{class}")).collect();
    let listed = names.and_then(Node::items).into_iter().flatten().enumerate();
    let by_index = names.and_then(Node::entries).into_iter().flatten();
    let by_index = by_index.filter_map(|(key, name)| Some((key.count().or_else(|| key.text()?.parse().ok())?, name)));
    for (class, name) in listed.chain(by_index).filter(|&(class, _)| class < classes) {
        // Python's YAML reader turns names such as `1` and `no` into numbers and booleans. Show them as it would.
        all[class] = match name.scalar() {
            Some(Scalar::Text(text)) => text.into(),
            Some(Scalar::Int(number)) => number.to_string(),
            Some(Scalar::Float(number)) => format!("{number:?}"),
            Some(Scalar::Bool(truth)) => if truth { "True" } else { "False" }.into(),
            Some(Scalar::None) | None => continue,
        };
    }
    all
}
