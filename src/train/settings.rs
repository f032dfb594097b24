//! Everything the user chose about a run. `opt.yaml` and `last.mpk` store it under YOLOv5's names.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_yaml::{Mapping, Value};

use super::hyp::{Hyp, place_of};
use crate::data::Cache;
use crate::device::Api;
use crate::error::{Error, Result};
use crate::files::atomic;
use crate::files::text::{YAML_LIMIT, parse_yaml, read_text};
use crate::net::engine::Optimizer;

const MAX_IMGSZ: usize = 8192;
const MAX_BATCH: i64 = 16384;
const MAX_WORKERS: usize = 1024;
pub const MAX_EPOCHS: usize = 1_000_000;

/// Where each epoch's validation runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum ValDevice {
    #[default]
    Ndarray,
    Flex,
    Gpu,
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
    pub patience: usize,
    pub time: Option<f64>,
    pub seed: u64,
    pub single_cls: bool,
    pub rect: bool,
    pub multi_scale: bool,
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

impl Default for Settings {
    fn default() -> Self {
        Self {
            data: "coco128.yaml".into(),
            weights: "yolov5s.mpk".into(),
            cfg: PathBuf::new(),
            epochs: 100,
            batch_size: 16,
            imgsz: 640,
            optimizer: Optimizer::Sgd,
            cos_lr: false,
            label_smoothing: 0.0,
            freeze: vec![0],
            patience: 100,
            time: None,
            seed: 0,
            single_cls: false,
            rect: false,
            multi_scale: false,
            image_weights: false,
            quad: false,
            close_mosaic: 0,
            fraction: 1.0,
            noautoanchor: false,
            cache: Cache::Auto,
            workers: None,
            device: String::new(),
            api: None,
            no_amp: false,
            no_matrix: false,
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
            hyp: Hyp::default(),
        }
    }
}

/// What YOLOv5's own `opt.yaml` holds besides our settings.
const FOREIGN_KEYS: [&str; 12] = [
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
];
/// Those of them that ask for something when they are not empty or false.
const UNMET_KEYS: [&str; 6] = ["bucket", "entity", "upload_dataset", "resume_evolve", "ndjson_console", "ndjson_file"];
/// Where a run goes says nothing about what it computes.
const PLACE_KEYS: [&str; 3] = ["project", "name", "exist_ok"];

impl Settings {
    /// Reads an `opt.yaml`, ours or YOLOv5's. What it leaves out keeps its default, and so does `exist_ok`,
    /// with which the new run would replace the one that the file came from.
    pub fn load(path: &Path) -> Result<Self> {
        let origin = path.display().to_string();
        let text = read_text(path, YAML_LIMIT)?;
        let Value::Mapping(entries) = parse_yaml(&text, &origin)? else {
            return Err(Error::input(format!("{origin}: holds no settings; give --config the opt.yaml of a run")));
        };
        let mut settings = Self::default();
        for (key, mut value) in entries {
            let name = key.as_str().unwrap_or_default().to_owned();
            if UNMET_KEYS.contains(&name.as_str()) && !(value.is_null() || value == false || value == "") {
                tracing::warn!(
                    "{}: `{name}` is ignored, since it has no meaning here",
                    place_of(&name, &text, &origin)
                );
            }
            if value.is_null() || name == "exist_ok" || FOREIGN_KEYS.contains(&name.as_str()) {
                continue;
            }
            match (name.as_str(), &value) {
                ("hyp", Value::String(file)) => value = to_value(&Hyp::load(Path::new(file))?)?,
                ("device" | "name", Value::Number(number)) => value = number.to_string().into(),
                ("cache", Value::Bool(on)) => value = if *on { "ram" } else { "off" }.into(),
                _ => {}
            }
            let changed = settings.with(&Mapping::from_iter([(key, value)]));
            settings =
                changed.map_err(|error| Error::input(format!("{}: {error}", place_of(&name, &text, &origin))))?;
        }
        Ok(settings)
    }

    /// These settings with some entries replaced.
    pub fn with(&self, changes: &Mapping) -> Result<Self> {
        let mut entries = self.entries()?;
        entries.extend(changes.clone());
        let changed: Self = serde_yaml::from_value(entries.into())
            .map_err(|cause| Error::input(format!("{cause}; correct that entry, or remove it")))?;
        changed.check()?;
        Ok(changed)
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
        let side = if self.multi_scale { self.imgsz * 3 / 2 } else { self.imgsz };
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
            .map_or(Path::new("yolov5s.yaml"), |path| path)
    }

    /// The arguments that start the same run again, given a file with its hyperparameters.
    pub fn arguments(&self, hyp_file: &Path) -> Result<Vec<String>> {
        self.differences(&Self { data: PathBuf::new(), exist_ok: self.exist_ok, ..Self::default() }, hyp_file, &[])
    }

    /// The arguments that give these settings to a run that is resumed with those `before`.
    pub fn arguments_after(&self, before: &Self, hyp_file: &Path) -> Result<Vec<String>> {
        self.differences(before, hyp_file, &PLACE_KEYS)
    }

    fn differences(&self, base: &Self, hyp_file: &Path, left_out: &[&str]) -> Result<Vec<String>> {
        let base = base.entries()?;
        let mut arguments = Vec::new();
        for (key, value) in self.entries()? {
            let name = key.as_str().unwrap_or_default();
            if left_out.contains(&name) || value.is_null() || base.get(name) == Some(&value) {
                continue;
            }
            arguments.push(flag(name));
            match value {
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

    fn load(text: &str) -> Result<Settings> {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("opt.yaml"), text).unwrap();
        Settings::load(&folder.path().join("opt.yaml"))
    }

    #[test]
    fn yolov5s_own_opt_yaml_loads() {
        let text = "weights: yolov5n.pt\ncfg: ''\nhyp:\n  lr0: 0.02\nresume: false\nevolve: null\nbucket: ''\n\
                    cache: null\ndevice: 0\nfreeze:\n- 10\nlocal_rank: -1\nsave_dir: runs/train/exp\nexist_ok: true\n\
                    evolve_population: data/hyps\nresume_evolve: null\nndjson_console: false\nndjson_file: true\n";
        let hyp = Hyp { lr0: 0.02, ..Hyp::default() };
        let expected =
            Settings { weights: "yolov5n.pt".into(), device: "0".into(), freeze: vec![10], hyp, ..Settings::default() };
        assert_eq!(load(text).unwrap(), expected);
    }

    #[test]
    fn a_wrong_entry_is_named_with_its_line() {
        for (entry, part) in [("epoch: 3", "epochs"), ("epochs: many", "many"), ("fraction: 2", "at most 1")] {
            let error = load(&format!("seed: 1\n{entry}\n")).unwrap_err().to_string();
            assert!(error.contains("opt.yaml:2: ") && error.contains(part), "{error}");
        }
    }

    #[test]
    fn freeze_takes_a_count_or_a_list() {
        let frozen = |freeze: &[usize]| Settings { freeze: freeze.into(), ..Settings::default() }.frozen_layers(25);
        assert_eq!([frozen(&[0]), frozen(&[3]), frozen(&[3, 5])], [vec![], vec![0, 1, 2], vec![3, 5]]);
    }
}
