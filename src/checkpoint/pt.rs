//! YOLOv5's `.pt` checkpoints: the graph, class names and state dict of the model that is pickled in one.

use serde_yaml::Value;

use super::pickle::{Node, Pickle, Scalar};
use super::storage::Archive;
use super::{Checkpoint, Fault, MAX_NAME_BYTES, MAX_TENSORS, Prefer};
use crate::families::Spec;
use crate::net::weights::Weights;

/// For modules within modules, and for lists within the model's description.
const MAX_DEPTH: usize = 16;
const MAX_DESCRIPTION_VALUES: usize = 100_000;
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
            "it holds no YOLOv5 model with its description, perhaps only a state dict; use the best.pt or last.pt \
             that YOLOv5's training wrote"
                .into(),
        ));
    };
    let description = to_yaml(description, 0, &mut { MAX_DESCRIPTION_VALUES })
        .ok_or("the model's description is not plain data, or is over the limits of size and nesting")?;
    let spec = Spec::from_yaml(&description, origin).map_err(Fault::Reported)?;
    if spec.nc > MAX_CLASSES {
        return Err(format!("{} classes are over the limit of {MAX_CLASSES}", spec.nc).into());
    }
    let mut weights = Weights::new();
    collect(model, "", 0, archive, &mut weights)?;
    super::modules::compare(model, &spec).map_err(Fault::Unsuitable)?;
    // A variance can overflow when YOLOv5 saves in half precision. Infinity there only means very large.
    for (_, variance) in weights.iter_mut().filter(|(name, _)| name.ends_with(".running_var")) {
        let overflowed = variance.values.iter_mut().filter(|value| **value == f32::INFINITY);
        overflowed.for_each(|value| *value = half::f16::MAX.to_f32());
    }
    Ok(Checkpoint { names: class_names(model.get("names"), spec.nc), spec, weights, training: None })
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

/// Adds the entries of `module` as `state_dict` would.
fn collect(module: Node, prefix: &str, depth: usize, archive: &mut Archive, into: &mut Weights) -> Result<(), Fault> {
    if depth > MAX_DEPTH {
        return Err(format!("its modules nest deeper than the limit of {MAX_DEPTH}").into());
    }
    for group in ["_parameters", "_buffers", "_modules"] {
        let members = module.get(group).and_then(Node::entries).into_iter().flatten();
        for (key, member) in members.filter(|(_, member)| !member.is_none()) {
            let key = key.text().filter(|key| prefix.len() + key.len() < MAX_NAME_BYTES);
            let name = format!("{prefix}{}", key.ok_or("a member of the model has no usable name")?);
            if group == "_modules" {
                collect(member, &(name + "."), depth + 1, archive, into)?;
            } else if into.len() < MAX_TENSORS {
                let tensor = archive.tensor(member, &name)?;
                into.insert(name, tensor);
            } else {
                return Err(format!("it is over the limit of {MAX_TENSORS} tensors").into());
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
