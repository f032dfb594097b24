//! Finds a model's description and its family: in a file, among those compiled in, or in a `.pt` file.

use std::fmt::Display;
use std::path::Path;

use serde_yaml::Value;

use super::pickled::{self, Modules};
use super::spec::{KEYS, Spec};
use super::{FAMILIES, Family};
use crate::error::{Error, Result};
use crate::files::text::{YAML_LIMIT, parse_yaml, read_text};
use crate::net::builder::Problem;

/// The family of a description that names none.
const FIRST_FAMILY: &str = "yolov5";

impl Spec {
    pub fn family(&self) -> Result<&'static dyn Family, Problem> {
        let name = self.family.as_deref().unwrap_or(FIRST_FAMILY);
        let found = FAMILIES.into_iter().find(|family| family.name() == name);
        found.ok_or_else(|| format!("its model is of the family `{name}`, which is unknown here; update yolotrain"))
    }
}

/// Reads the file at `path` or, if there is none, the built-in model of that name.
pub fn load_spec(path: &Path) -> Result<Spec> {
    let text = if path.is_file() { read_text(path, YAML_LIMIT)? } else { built_in(path)? };
    let file = path.file_name().unwrap_or_default().to_string_lossy();
    read_spec(&parse_yaml(&text, &path.display().to_string())?, Some(&file), path.display())
}

/// Reads a parsed description. `file` is the name of its own file, if it has one. Messages begin with `origin`.
pub fn read_spec(description: &Value, file: Option<&str>, origin: impl Display) -> Result<Spec> {
    let family = FAMILIES.into_iter().find(|family| family.recognises(description)).expect("the last takes any");
    let read = || {
        let mut spec = Spec::read(description)?;
        spec.family = Some(family.name().to_owned()).filter(|name| name != FIRST_FAMILY);
        family.read(description, file, &mut spec).map(|()| spec)
    };
    let spec = read().map_err(|problem| Error::input(format!("{origin}: {problem}")))?;
    let known = [&KEYS[..], family.keys()].concat();
    let keys = description.as_mapping().into_iter().flat_map(|keys| keys.keys()).filter_map(Value::as_str);
    for key in keys.filter(|key| !known.contains(key)) {
        tracing::warn!("{origin}: ignoring `{key}`; this model's keys are {}", known.join(", "));
    }
    Ok(spec)
}

/// The model that a `.pt` file holds. Its pickled `modules` are trusted over its `description`, and refused by name
/// where no description could stand for them.
pub fn describe(description: &Value, modules: &Modules, origin: impl Display) -> Result<Spec> {
    let spec = read_spec(description, None, &origin)?;
    let reconciled = spec.family().and_then(|family| pickled::reconcile(spec, family, modules));
    reconciled.map_err(|problem| Error::input(format!("{origin}: {problem}")))
}

/// Takes the paths of the PyTorch trainers' own checkouts too, so that their command lines work. A missing file in any
/// other folder is an error, since it may be the user's own variant under a stock name.
fn built_in(path: &Path) -> Result<String> {
    const STOCK_FOLDERS: [&str; 6] = ["", ".", "models", "models/hub", "configs/models", "cfg/training"];
    let written = path.to_string_lossy().replace('\\', "/").to_lowercase();
    let (folder, file) = written.rsplit_once('/').unwrap_or(("", &written));
    let name = file.trim_end_matches(".yaml").trim_end_matches(".yml");
    let is_stock = STOCK_FOLDERS.contains(&folder.trim_start_matches("./"));
    let all: Vec<_> = FAMILIES.iter().rev().flat_map(|family| family.built_in()).collect();
    match all.iter().find(|(known, _)| is_stock && known.to_lowercase() == name) {
        Some((_, text)) => Ok(text.clone()),
        None => {
            let names: Vec<_> = all.iter().map(|(name, _)| name.as_str()).collect();
            let cure = format!("give a model's YAML file, or one of {}", names.join(", "));
            Err(Error::input(format!("{}: no such file or built-in model; {cure}", path.display())))
        }
    }
}
