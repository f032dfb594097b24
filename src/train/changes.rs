//! What flags and files ask for. It is kept as changes, since the defaults under it depend on the model's family.

use std::path::Path;

use serde_yaml::{Mapping, Value};

use super::hyp::{HypChanges, place_of};
use super::settings::Settings;
use crate::error::{Error, Result};
use crate::families::Recipe;
use crate::files::text::parse_yaml;

/// The value of `optimizer` that leaves the choice to the length of the run.
pub const AUTO: &str = "auto";

/// What YOLOv5's and YOLOv7's own `opt.yaml` hold besides our settings.
const FOREIGN_KEYS: [&str; 17] = [
    "resume",
    "save_dir",
    "bucket",
    "entity",
    "upload_dataset",
    "bbox_interval",
    "artifact_alias",
    "local_rank",
    "evolve_population",
    "resume_evolve",
    "ndjson_console",
    "ndjson_file",
    "world_size",
    "global_rank",
    "total_batch_size",
    "v5_metric",
    // With it, the new run would replace the one that the file came from.
    "exist_ok",
];
/// Those of them that ask for something when they are not empty or false.
const UNMET_KEYS: [&str; 6] = ["bucket", "entity", "upload_dataset", "resume_evolve", "ndjson_console", "ndjson_file"];

#[derive(Clone, Debug, Default)]
pub struct Changes {
    /// Settings by name, but for the hyperparameters.
    pub entries: Mapping,
    pub hyp: HypChanges,
}

impl Changes {
    /// Reads an `opt.yaml`: ours, YOLOv5's or YOLOv7's.
    pub fn parse(text: &str, origin: &str) -> Result<Self> {
        let Value::Mapping(entries) = parse_yaml(text, origin)? else {
            return Err(Error::input(format!("{origin}: holds no settings; give --config the opt.yaml of a run")));
        };
        let mut changes = Self::default();
        for (key, value) in entries {
            let name = key.as_str().unwrap_or_default();
            let place = place_of(name, text, origin);
            if UNMET_KEYS.contains(&name) && !(value.is_null() || value == false || value == "") {
                tracing::warn!("{place}: `{name}` is ignored, since it has no meaning here");
            }
            match (name, value) {
                (_, Value::Null) => {}
                _ if FOREIGN_KEYS.contains(&name) => {}
                ("hyp", Value::String(file)) => changes.hyp.add(Path::new(&file))?,
                ("hyp", Value::Mapping(values)) => {
                    changes.hyp.restart();
                    for (name, value) in &values {
                        let name = name.as_str().unwrap_or_default();
                        changes.hyp.add_value(name, &plain(value), place_of(name, text, origin))?;
                    }
                }
                (_, value) => {
                    changes.entries.extend(in_our_terms(name, value).map(|(name, value)| (name.into(), value)));
                    changes.provisional().map_err(|error| Error::input(format!("{place}: {error}")))?;
                }
            }
        }
        Ok(changes)
    }

    /// These changes, and `later` ones that win over them.
    pub fn then(mut self, later: Self) -> Self {
        self.entries.extend(later.entries);
        self.hyp.extend(later.hyp);
        self
    }

    /// The settings as far as no family has a say in them: where the data, the model and the device are.
    pub fn provisional(&self) -> Result<Settings> {
        Settings::default().with(&self.concrete())
    }

    /// `settings` with these changes.
    pub fn lay_over(&self, settings: &Settings, recipe: &Recipe) -> Result<Settings> {
        let hyp = self.hyp.lay_over(settings.hyp.clone(), recipe)?;
        Ok(Settings { hyp, ..settings.with(&self.concrete())? })
    }

    /// Whether the optimiser is still to be chosen, once the dataset is known.
    pub fn leaves_optimizer_open(&self, recipe: &Recipe) -> bool {
        self.entries.get("optimizer").map_or(recipe.optimizer.is_none(), |name| name == AUTO)
    }

    /// The entries that settings can hold.
    pub fn concrete(&self) -> Mapping {
        let mut entries = self.entries.clone();
        entries.retain(|name, value| !(name == "optimizer" && value == AUTO));
        entries
    }
}

/// An entry of an `opt.yaml` under our name and type, unless it asks for nothing.
fn in_our_terms(name: &str, value: Value) -> Option<(&str, Value)> {
    Some(match (name, value) {
        ("device" | "name", Value::Number(number)) => (name, number.to_string().into()),
        ("cache", Value::Bool(on)) => (name, if on { "ram" } else { "off" }.into()),
        ("cache_images", Value::Bool(on)) => ("cache", on.then_some("ram")?.into()),
        ("evolve", Value::Bool(on)) => (name, on.then_some(300)?.into()),
        ("adam", Value::Bool(on)) => ("optimizer", on.then_some("Adam")?.into()),
        ("linear_lr", Value::Bool(on)) => ("cos_lr", (!on).into()),
        ("notest", value) => ("noval", value),
        ("img_size", Value::Sequence(sizes)) => ("imgsz", sizes.into_iter().next()?),
        (_, value) => (name, value),
    })
}

/// A value as it would be typed.
fn plain(value: &Value) -> String {
    value.as_str().map_or_else(|| serde_yaml::to_string(value).unwrap_or_default().trim().to_owned(), str::to_owned)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::Cache;
    use crate::families::recipes;
    use crate::net::engine::Optimizer;

    fn load(text: &str, recipe: &Recipe) -> Result<Settings> {
        Changes::parse(text, "opt.yaml")?.lay_over(&Settings::of(recipe), recipe)
    }

    #[test]
    fn yolov5s_own_opt_yaml_loads() {
        let text = "weights: yolov5n.pt\ncfg: ''\nhyp:\n  lr0: 0.02\nresume: false\nevolve: null\nbucket: ''\n\
                    cache: null\ndevice: 0\nfreeze:\n- 10\nlocal_rank: -1\nsave_dir: runs/train/exp\nexist_ok: true\n\
                    evolve_population: data/hyps\nresume_evolve: null\nndjson_console: false\nndjson_file: true\n";
        let [recipe, ..] = recipes();
        let mut expected =
            Settings { weights: "yolov5n.pt".into(), device: "0".into(), freeze: vec![10], ..Settings::of(&recipe) };
        expected.hyp.set("lr0", 0.02);
        assert_eq!(load(text, &recipe).unwrap(), expected);
    }

    #[test]
    fn yolov7s_own_opt_yaml_loads() {
        let text = "hyp: data/hyp.scratch.custom.yaml\nimg_size: [416, 640]\nnotest: true\nevolve: false\nadam: true\n\
                    cache_images: true\nlinear_lr: true\nv5_metric: false\nworld_size: 1\ntotal_batch_size: 16\n";
        let found = load(text, &recipes()[1]).unwrap();
        assert_eq!((found.imgsz, found.noval, found.evolve, found.cos_lr), (416, true, None, false));
        assert_eq!((found.optimizer, found.cache, found.hyp["mixup"]), (Optimizer::Adam, Cache::Ram, 0.0));
    }

    #[test]
    fn what_is_not_given_takes_the_familys_default() {
        let found = recipes().map(|recipe| load("seed: 1\nhyp: {lr0: 0.5}", &recipe).unwrap());
        let found = found.map(|it| (it.epochs, it.cos_lr, it.close_mosaic, it.hyp["box"], it.hyp["lr0"]));
        assert_eq!(found, [(100, false, 0, 0.05, 0.5), (300, true, 0, 0.05, 0.5), (100, false, 10, 7.5, 0.5)]);
        let open = |text| recipes().map(|recipe| Changes::parse(text, "").unwrap().leaves_optimizer_open(&recipe));
        assert_eq!(
            ["seed: 1", "optimizer: auto", "optimizer: SGD"].map(open),
            [[false, false, true], [true; 3], [false; 3]]
        );
    }

    #[test]
    fn a_wrong_entry_is_named_with_its_line() {
        for (entry, part) in [("epoch: 3", "epochs"), ("epochs: many", "many"), ("fraction: 2", "at most 1")] {
            let error = load(&format!("seed: 1\n{entry}\n"), &recipes()[0]).unwrap_err().to_string();
            assert!(error.contains("opt.yaml:2: ") && error.contains(part), "{error}");
        }
    }
}
