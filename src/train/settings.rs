//! Everything the user chose about a run. `opt.yaml` and `last.mpk` store it under YOLOv5's names.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_yaml::{Mapping, Value};

use super::hyp::Hyp;
use crate::data::Cache;
use crate::device::Api;
use crate::error::{Error, Result};
use crate::families::{self, Recipe};
use crate::files::atomic;
use crate::net::engine::Optimizer;

const MAX_IMGSZ: usize = 8192;
const MAX_BATCH: i64 = 16384;
const MAX_WORKERS: usize = 1024;
pub const MAX_EPOCHS: usize = 1_000_000;
/// The graph of a run that names neither a graph nor weights.
pub const DEFAULT_GRAPH: &str = "yolov5s.yaml";

/// Where each epoch's validation runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum ValDevice {
    #[default]
    Ndarray,
    Flex,
    Gpu,
}

/// The share by which a batch's size may differ from `--imgsz`. Files give 0 and 0.5 as YOLOv5's `false` and `true`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "WrittenSpread", into = "WrittenSpread")]
pub struct Spread(pub f64);

#[derive(Serialize, Deserialize)]
#[serde(untagged, expecting = "multi_scale is neither true, false nor a number")]
enum WrittenSpread {
    Switch(bool),
    Share(f64),
}

impl From<WrittenSpread> for Spread {
    fn from(written: WrittenSpread) -> Self {
        match written {
            WrittenSpread::Switch(on) => Self(if on { 0.5 } else { 0.0 }),
            WrittenSpread::Share(share) => Self(share),
        }
    }
}

impl From<Spread> for WrittenSpread {
    fn from(Spread(share): Spread) -> Self {
        if [0.0, 0.5].contains(&share) { Self::Switch(share > 0.0) } else { Self::Share(share) }
    }
}

/// Each field is the flag of the same name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub data: PathBuf,
    /// Empty for a model trained from scratch.
    pub weights: PathBuf,
    /// Empty for the graph that `weights` holds.
    pub cfg: PathBuf,
    pub epochs: usize,
    /// Over all ranks. -1 stands for the largest that fits, until that is known.
    pub batch_size: i64,
    pub imgsz: usize,
    pub optimizer: Optimizer,
    pub cos_lr: bool,
    pub label_smoothing: f64,
    pub freeze: Vec<usize>,
    /// None for the family's habit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub keep_classes: Option<bool>,
    pub patience: usize,
    pub time: Option<f64>,
    pub seed: u64,
    pub single_cls: bool,
    pub rect: bool,
    pub multi_scale: Spread,
    pub image_weights: bool,
    pub quad: bool,
    pub close_mosaic: usize,
    pub fraction: f64,
    pub noautoanchor: bool,
    pub cache: Cache,
    pub workers: Option<usize>,
    /// Empty for the saved choice, or else `auto`.
    pub device: String,
    pub api: Option<Api>,
    pub no_amp: bool,
    pub no_matrix: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub engine: Option<crate::compute::EngineKind>,
    pub sync_bn: bool,
    pub val_device: ValDevice,
    pub val_period: usize,
    pub noval: bool,
    /// None for a cap that fits the validation labels.
    pub max_det: Option<usize>,
    pub save_period: i64,
    pub save_minutes: f64,
    pub nosave: bool,
    pub noplots: bool,
    pub save_json: bool,
    pub evolve: Option<usize>,
    pub project: Option<PathBuf>,
    pub name: String,
    pub exist_ok: bool,
    pub hyp: Hyp,
}

/// Those of the default model. They also fill in what an older checkpoint lacks.
impl Default for Settings {
    fn default() -> Self {
        Self::of(&families::recipes()[0])
    }
}

/// Where a run goes says nothing about what it computes.
const PLACE_KEYS: [&str; 3] = ["project", "name", "exist_ok"];

impl Settings {
    /// The defaults for a family.
    pub fn of(recipe: &Recipe) -> Self {
        Self {
            data: "coco128.yaml".into(),
            weights: recipe.weights.into(),
            cfg: PathBuf::new(),
            epochs: recipe.epochs,
            batch_size: 16,
            imgsz: 640,
            optimizer: recipe.optimizer.unwrap_or(Optimizer::Sgd),
            cos_lr: recipe.cos_lr,
            label_smoothing: 0.0,
            freeze: vec![0],
            keep_classes: None,
            patience: recipe.patience,
            time: None,
            seed: 0,
            single_cls: false,
            rect: false,
            multi_scale: Spread(0.0),
            image_weights: false,
            quad: false,
            close_mosaic: recipe.close_mosaic,
            fraction: 1.0,
            noautoanchor: false,
            cache: Cache::Auto,
            workers: None,
            device: String::new(),
            api: None,
            no_amp: false,
            no_matrix: false,
            engine: None,
            sync_bn: false,
            val_device: ValDevice::Ndarray,
            val_period: 1,
            noval: false,
            max_det: None,
            save_period: -1,
            save_minutes: 3.0,
            nosave: false,
            noplots: false,
            save_json: false,
            evolve: None,
            project: None,
            name: "exp".into(),
            exist_ok: false,
            hyp: Hyp::of(recipe),
        }
    }

    /// These settings with some entries replaced. The hyperparameters stay.
    pub fn with(&self, changes: &Mapping) -> Result<Self> {
        let mut entries = self.entries()?;
        entries.extend(changes.clone());
        let changed: Self = serde_yaml::from_value(entries.into())
            .map_err(|cause| Error::input(format!("{cause}; correct that entry, or remove it")))?;
        changed.check()?;
        Ok(Self { hyp: self.hyp.clone(), ..changed })
    }

    /// Each setting by name.
    pub fn entries(&self) -> Result<Mapping> {
        Ok(to_value(self)?.as_mapping().cloned().unwrap_or_default())
    }

    fn check(&self) -> Result<()> {
        let rules = [
            ((1..=MAX_EPOCHS).contains(&self.epochs), "--epochs", format!("from 1 to {MAX_EPOCHS}")),
            (
                self.batch_size == -1 || (1..=MAX_BATCH).contains(&self.batch_size),
                "--batch-size",
                format!("from 1 to {MAX_BATCH}, or -1 for the largest that fits"),
            ),
            ((1..=MAX_IMGSZ).contains(&self.imgsz), "--imgsz", format!("of pixels up to {MAX_IMGSZ}")),
            (self.workers.unwrap_or(0) <= MAX_WORKERS, "--workers", format!("up to {MAX_WORKERS}")),
            ((0.0..=1.0).contains(&self.label_smoothing), "--label-smoothing", "from 0 to 1".into()),
            ((0.0..1.0).contains(&self.multi_scale.0), "--multi-scale", "from 0 to below 1".into()),
            (self.fraction > 0.0 && self.fraction <= 1.0, "--fraction", "above 0 and at most 1".into()),
            (self.time.is_none_or(|hours| hours > 0.0 && hours.is_finite()), "--time", "of hours above 0".into()),
            (self.val_period > 0, "--val-period", "from 1 up, or --noval".into()),
            (self.save_minutes >= 0.0 && self.save_minutes.is_finite(), "--save-minutes", "from 0 up".into()),
            (self.max_det != Some(0), "--max-det", "from 1 up".into()),
            (self.evolve != Some(0), "--evolve", "of generations from 1 up".into()),
        ];
        match rules.into_iter().find(|(holds, ..)| !holds) {
            Some((_, flag, range)) => Err(Error::input(format!("{flag} is out of range; use a number {range}"))),
            None => Ok(()),
        }
    }

    /// The largest images that the loader makes.
    pub fn largest_size(&self, graph: &crate::net::graph::Graph) -> crate::geometry::Size {
        let side = (self.imgsz as f64 * (1.0 + self.multi_scale.0)) as usize;
        crate::geometry::Size::square(side.next_multiple_of(graph.size_multiple()))
    }

    /// The batch size, once it is known.
    pub fn batch(&self) -> usize {
        self.batch_size.max(1) as usize
    }

    /// One number N means layers 0 to N - 1; several are the layers themselves.
    pub fn frozen_layers(&self, layers: usize) -> Vec<usize> {
        match self.freeze[..] {
            [count] => (0..count.min(layers)).collect(),
            _ => self.freeze.clone(),
        }
    }

    /// The first epoch without mosaic in a run of `epochs`, if there is one.
    pub fn mosaic_ends(&self, epochs: usize) -> Option<usize> {
        (self.close_mosaic > 0).then(|| epochs.saturating_sub(self.close_mosaic))
    }

    pub fn project(&self) -> PathBuf {
        let kind = if self.evolve.is_some() { "evolve" } else { "train" };
        self.project.clone().unwrap_or_else(|| Path::new("runs").join(kind))
    }

    /// Writes `opt.yaml` and `hyp.yaml`.
    pub fn save(&self, folder: &Path) -> Result<()> {
        write_yaml(&folder.join("opt.yaml"), "", self)?;
        write_yaml(&folder.join("hyp.yaml"), "", &self.hyp)
    }

    /// The file or the built-in model that the graph comes from.
    pub fn model_origin(&self) -> &Path {
        [&self.cfg, &self.weights]
            .into_iter()
            .find(|path| !path.as_os_str().is_empty())
            .map_or(Path::new(DEFAULT_GRAPH), |path| path)
    }

    /// The arguments that start the same run again, given a file with its hyperparameters.
    pub fn arguments(&self, recipe: &Recipe, hyp_file: &Path) -> Result<Vec<String>> {
        let mut base = Self { data: PathBuf::new(), exist_ok: self.exist_ok, ..Self::of(recipe) }.entries()?;
        if recipe.optimizer.is_none() {
            base.remove("optimizer");
        }
        self.differences(&base, hyp_file, &[])
    }

    /// The arguments that give these settings to a run that is resumed with those `before`.
    pub fn arguments_after(&self, before: &Self, hyp_file: &Path) -> Result<Vec<String>> {
        self.differences(&before.entries()?, hyp_file, &PLACE_KEYS)
    }

    fn differences(&self, base: &Mapping, hyp_file: &Path, left_out: &[&str]) -> Result<Vec<String>> {
        let mut arguments = Vec::new();
        for (key, value) in self.entries()? {
            let name = key.as_str().unwrap_or_default();
            if left_out.contains(&name) || value.is_null() || base.get(name) == Some(&value) {
                continue;
            }
            arguments.push(if name == "cos_lr" && value == false { "--linear-lr".into() } else { flag(name) });
            match value {
                Value::Bool(false) if name == "keep_classes" => arguments.push("false".into()),
                Value::Mapping(_) => arguments.push(hyp_file.display().to_string()),
                Value::Sequence(items) => arguments.extend(items.iter().filter_map(word)),
                other => arguments.extend(word(&other)),
            }
        }
        Ok(arguments)
    }
}

/// The flag that sets the setting `name`.
pub fn flag(name: &str) -> String {
    format!("--{}", name.replace('_', "-"))
}

/// As `--optimizer` spells it.
pub fn optimizer_name(optimizer: Optimizer) -> String {
    to_value(&optimizer).ok().as_ref().and_then(word).unwrap_or_default()
}

fn word(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(number) => Some(number.to_string()),
        _ => None,
    }
}

pub fn to_value(settings: &impl Serialize) -> Result<Value> {
    // Only a path that is not Unicode can fail.
    serde_yaml::to_value(settings).map_err(|cause| Error::input(format!("{cause}; rename the file or folder")))
}

pub fn write_yaml(path: &Path, heading: &str, value: &impl Serialize) -> Result<()> {
    let text = serde_yaml::to_string(value).map_err(|cause| Error::writing(path, cause))?;
    atomic::replace(path, |out| write!(out, "{heading}{text}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn freeze_takes_a_count_or_a_list() {
        let frozen = |freeze: &[usize]| Settings { freeze: freeze.into(), ..Settings::default() }.frozen_layers(25);
        assert_eq!([frozen(&[0]), frozen(&[3]), frozen(&[3, 5])], [vec![], vec![0, 1, 2], vec![3, 5]]);
    }
}
