//! What these families' descriptions say besides their rows, and what a `.pt` file's modules say better.

use std::collections::BTreeMap;

use serde_yaml::Value;

use crate::families::pickled::Modules;
use crate::families::spec::{Spec, field};
use crate::net::builder::Problem;

pub const SIZES: [&str; 5] = ["n", "s", "m", "l", "x"];

// The keys of `Spec::options`. Each may be absent.
/// The size letter.
pub const SCALE: &str = "scale";
/// Bins for each side of a box, 16 if absent.
pub const BINS: &str = "reg_max";
/// Whether there is a one-to-one head too.
pub const END_TO_END: &str = "end2end";
/// The class towers' width, if not the formula's.
pub const CLASS_WIDTH: &str = "class_width";
/// Whether the class towers are separable. If absent, they are in models that have a C3k2.
pub const SEPARABLE: &str = "separable";

pub fn read(description: &Value, file: Option<&str>, spec: &mut Spec) -> Result<(), Problem> {
    let expected = "depth, width and the most channels for each size, such as `n: [0.33, 0.25, 1024]`";
    match field::<Option<BTreeMap<String, (f64, f64, usize)>>>(description, "scales", expected)? {
        None if description.get("width_multiple").is_some() => spec.read_multiples(description)?,
        None => (spec.depth_multiple, spec.width_multiple) = (1.0, 1.0),
        Some(scales) => {
            let first = description["scales"].as_mapping().and_then(|it| it.keys().next()?.as_str());
            // A trained model without a letter was built with the first.
            let fallback = first.filter(|_| file.is_none() || scales.len() == 1);
            let given = description.get(SCALE).and_then(Value::as_str).filter(|letter| !letter.is_empty());
            let letter = given.or_else(|| size_in_name(file?)).or(fallback).unwrap_or_default();
            let Some(&(depth, width, most)) = scales.get(letter) else {
                let known = Vec::from_iter(scales.into_keys()).join(", ");
                return Err(format!(
                    "it does not say which of its sizes is meant; add a line `scale: LETTER`, with one of {known}"
                ));
            };
            (spec.depth_multiple, spec.width_multiple, spec.max_channels) = (depth, width, Some(most));
            spec.options.insert(SCALE.into(), letter.into());
        }
    }
    spec.options.extend(field::<Option<usize>>(description, BINS, "16, or 1")?.map(|it| (BINS.into(), it.into())));
    spec.options.extend(
        field::<Option<bool>>(description, END_TO_END, "True or False")?.map(|it| (END_TO_END.into(), it.into())),
    );
    Ok(())
}

/// The `s` of `my-yolov8s.yaml`.
fn size_in_name(file: &str) -> Option<&'static str> {
    let file = file.to_lowercase();
    let version = file.split_once("yolo")?.1.trim_start_matches('v');
    let rest = version.trim_start_matches(|letter: char| letter.is_ascii_digit());
    SIZES.into_iter().find(|size| rest.len() < version.len() && rest.starts_with(size))
}

/// Versions build different modules from the same rows, and fine-tuning keeps its source's class width.
pub fn adopt(spec: &mut Spec, modules: &Modules) {
    let last = spec.rows().count().saturating_sub(1);
    let member = |layer: usize, name: &str| modules.get(format!("model.{layer}.{name}").trim_end_matches('.'));
    let whole = |layer, name, key| member(layer, name)?.number(key).map(|number| Value::from(number as u64));
    if let Some(tower) = member(last, "cv3.0.0") {
        spec.options.insert(SEPARABLE.into(), (tower.class == "Sequential").into());
        spec.options.insert(END_TO_END.into(), member(last, "one2one_cv2").is_some().into());
        spec.options.extend(whole(last, "", "reg_max").map(|bins| (BINS.into(), bins)));
        spec.options.extend(whole(last, "cv3.0.2", "in_channels").map(|width| (CLASS_WIDTH.into(), width)));
    }
    for (layer, row) in spec.backbone.iter_mut().chain(&mut spec.head).enumerate() {
        let mut set = |position: usize, value: Value| {
            row.3.resize(row.3.len().max(position + 1), Value::Null);
            row.3[position] = value;
        };
        match member(layer, "").map(|module| (&*module.class, module)) {
            Some(("C3k2", _)) if member(layer, "m.0").is_some_and(|unit| unit.class == "C3k") => set(1, true.into()),
            Some(("SPPF", module)) if module.number("add").is_some_and(|adds| adds != 0.0) => {
                set(2, whole(layer, "", "n").unwrap_or(3.into()));
                set(3, true.into());
            }
            _ => {}
        }
    }
}
