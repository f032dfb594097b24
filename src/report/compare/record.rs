//! What a run left in its folder: settings, figures by epoch and final figures. Any of them may be missing.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_yaml::Value;

use crate::error::{Error, Result};
use crate::files::text::{parse_yaml, read_text};
use crate::metrics::Rules;
use crate::metrics::results::Metrics;

const LIMIT: u64 = 256 << 20;
const HISTORY: &str = "results.csv";
const FINAL: &str = "metrics.json";
/// Ours, YOLOv5's and Ultralytics'.
const SETTINGS: [&str; 2] = ["opt.yaml", "args.yaml"];
/// Our name for each of the four figures, YOLOv5's and Ultralytics'.
pub const FIGURES: [[&str; 3]; 4] = [
    ["mAP50", "metrics/mAP_0.5", "metrics/mAP50(B)"],
    ["mAP50-95", "metrics/mAP_0.5:0.95", "metrics/mAP50-95(B)"],
    ["Precision", "metrics/precision", "metrics/precision(B)"],
    ["Recall", "metrics/recall", "metrics/recall(B)"],
];

#[derive(Debug, Default, Serialize)]
pub struct RunRecord {
    /// The folder, as it was named.
    pub run: String,
    pub epochs: usize,
    /// Counted from 1.
    pub best_epoch: Option<usize>,
    /// Whether the figures are those of a final validation, and not of the best epoch so far.
    pub finished: bool,
    pub definition: Rules,
    #[serde(flatten)]
    pub metrics: Option<Metrics>,
    /// Each class's name and mAP50-95.
    #[serde(skip)]
    pub classes: Vec<(String, f64)>,
    /// The images and labels of the final validation.
    #[serde(skip)]
    pub split: Option<(usize, usize)>,
    /// Nested keys are joined by dots.
    #[serde(skip)]
    pub settings: BTreeMap<String, String>,
    /// Each column's name and its values by epoch.
    #[serde(skip)]
    pub columns: Vec<(String, Vec<f64>)>,
}

#[derive(Deserialize)]
struct Final {
    #[serde(flatten)]
    metrics: Metrics,
    #[serde(default)]
    definition: Rules,
    images: usize,
    instances: usize,
    classes: Vec<FinalClass>,
}

#[derive(Deserialize)]
struct FinalClass {
    name: String,
    map50_95: f64,
}

impl RunRecord {
    /// `path` if it is a run's folder, and else the runs in it, in the order of their numbers.
    pub fn folders_at(path: &Path) -> Result<Vec<PathBuf>> {
        let is_run = |folder: &Path| [HISTORY, FINAL].iter().any(|file| folder.join(file).is_file());
        if is_run(path) {
            return Ok(vec![path.into()]);
        }
        let inside = std::fs::read_dir(path).into_iter().flatten().flatten().map(|entry| entry.path());
        let mut runs: Vec<_> = inside.filter(|folder| is_run(folder)).collect();
        runs.sort_by_key(|run| (run.as_os_str().len(), run.clone()));
        if runs.is_empty() {
            let what = if path.is_dir() { format!("it has no {HISTORY} or {FINAL}") } else { "no such folder".into() };
            return Err(Error::input(format!("{}: {what}; name a run, such as runs/train/exp", path.display())));
        }
        Ok(runs)
    }

    pub fn read(folder: &Path) -> Result<Self> {
        let present = |name: &str| Some(folder.join(name)).filter(|path| path.is_file());
        let mut record = Self { run: folder.display().to_string(), ..Self::default() };
        if let Some(path) = SETTINGS.into_iter().find_map(present) {
            let settings = parse_yaml(&read_text(&path, LIMIT)?, &path.display().to_string())?;
            flatten("", &settings, &mut record.settings);
        }
        if let Some(path) = present(HISTORY) {
            record.read_history(&path)?;
        }
        if let Some(path) = present(FINAL) {
            let file: Final = serde_json::from_str(&read_text(&path, LIMIT)?)
                .map_err(|cause| Error::input(format!("{}: {cause}; make it again with `val`", path.display())))?;
            (record.finished, record.definition, record.metrics) = (true, file.definition, Some(file.metrics));
            record.classes = file.classes.into_iter().map(|class| (class.name, class.map50_95)).collect();
            record.split = Some((file.images, file.instances));
        }
        Ok(record)
    }

    fn read_history(&mut self, path: &Path) -> Result<()> {
        let wrong = |what: &dyn std::fmt::Display| {
            Error::input(format!("{}: {what}; use the file as training wrote it", path.display()))
        };
        let text = read_text(path, LIMIT)?;
        let mut reader = csv::ReaderBuilder::new().trim(csv::Trim::All).from_reader(text.as_bytes());
        let headers = reader.headers().map_err(|cause| wrong(&cause))?;
        if headers.iter().any(|header| header == FIGURES[0][2]) {
            self.definition = Rules::Ultralytics;
        }
        let ours = |header| FIGURES.iter().find(|names| names.contains(&header)).map_or(header, |names| names[0]);
        self.columns = headers.iter().map(|header| (ours(header).to_owned(), Vec::new())).collect();
        for row in reader.deserialize::<Vec<f64>>() {
            let row = row.map_err(|cause| wrong(&cause))?;
            self.columns.iter_mut().zip(row).for_each(|((_, values), value)| values.push(value));
        }
        let [Some(map50), Some(map50_95), Some(precision), Some(recall)] = FIGURES.map(|names| self.column(names[0]))
        else {
            return Err(wrong(&"it lacks the columns of precision, recall and mAP"));
        };
        let at = |row: usize| Metrics {
            precision: precision[row],
            recall: recall[row],
            map50: map50[row],
            map50_95: map50_95[row],
        };
        // An epoch without validation repeats the one before.
        let measured = (0..map50.len()).filter(|&row| row == 0 || at(row) != at(row - 1));
        let fitness = |row: &usize| self.definition.fitness(&at(*row));
        let best = measured.max_by(|a, b| fitness(a).total_cmp(&fitness(b)));
        (self.epochs, self.best_epoch, self.metrics) = (map50.len(), best.map(|row| row + 1), best.map(at));
        Ok(())
    }

    pub fn column(&self, name: &str) -> Option<&[f64]> {
        self.columns.iter().find(|(own, _)| own == name).map(|(_, values)| &values[..])
    }
}

fn flatten(prefix: &str, value: &Value, into: &mut BTreeMap<String, String>) {
    for (key, value) in value.as_mapping().into_iter().flatten() {
        let key = format!("{prefix}{}", key.as_str().unwrap_or("?"));
        match value {
            Value::Mapping(_) => flatten(&format!("{key}."), value, into),
            Value::Null => {}
            Value::String(text) if !text.is_empty() => drop(into.insert(key, text.clone())),
            other => drop(into.insert(key, serde_json::to_string(other).unwrap_or_default())),
        }
    }
}
