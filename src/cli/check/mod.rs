//! The `check` subcommand: the scan that training runs, and all that it finds.

mod review;
mod sheets;

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::download::{NetworkArgs, ensure_dataset};
use super::output::OutputArgs;
use crate::data::{Audit, DataConfig, Dataset, Problem, Sample, ScanOptions, Task};
use crate::error::Result;
use crate::predict::{Detector, DetectorOptions};
use crate::report::{Bar, printable};

/// The most backgrounds, and the most disagreements, that the text names.
const MAX_LISTED: usize = 20;

#[derive(clap::Args)]
pub struct Args {
    /// The dataset: a folder, a data.yaml, or a built-in name
    #[arg(long, alias = "d", value_name = "FILE")]
    data: PathBuf,
    /// The image size of training, at which boxes are judged too small and the model is run
    /// [default: the model's, else 640]
    #[arg(long, aliases = ["img", "img-size"], value_name = "PIXELS")]
    #[arg(value_parser = clap::value_parser!(u16).range(32..))]
    imgsz: Option<u16>,
    /// Treat all classes as one
    #[arg(long)]
    single_cls: bool,
    /// Print only JSON
    #[arg(long)]
    json: bool,
    /// Rank the labels that this model most disagrees with
    #[arg(long, value_name = "FILE")]
    weights: Option<PathBuf>,
    /// Where the model runs: auto, gpu, cpu, or an index or part of a name from `yolotrain devices`
    #[arg(long, requires = "weights")]
    device: Option<String>,
    /// Draw a contact sheet of each class, of the backgrounds and of the disagreements
    #[arg(long)]
    plots: bool,
    /// Look for near copies even among over 20,000 images
    #[arg(long)]
    near_copies: bool,
    #[command(flatten)]
    network: NetworkArgs,
    #[command(flatten)]
    output: OutputArgs,
}

#[derive(Serialize)]
struct Summary<'a> {
    names: &'a [String],
    splits: BTreeMap<Task, Counts>,
    problems: &'a [Problem],
    backgrounds: Vec<String>,
    /// Only with `--weights`.
    #[serde(skip_serializing_if = "Option::is_none")]
    disagreements: Option<Vec<serde_json::Value>>,
}

#[derive(Serialize)]
struct Counts {
    images: usize,
    boxes: usize,
    backgrounds: usize,
    /// The boxes of each class.
    classes: Vec<usize>,
}

pub fn run(args: Args) -> Result<()> {
    // Wrong weights are found before a download or a long scan.
    let detector = args.weights.as_deref().map(|weights| args.detector(weights)).transpose();
    let audited = detector.and_then(|loaded| {
        let (detector, imgsz) = loaded.unzip();
        Ok((args.audit(imgsz.unwrap_or(args.imgsz_or(DetectorOptions::default().imgsz)))?, detector))
    });
    let (dataset, detector) = audited.unwrap_or_else(|error| {
        (Dataset { problems: vec![Problem::unusable(None, &error)], ..Dataset::default() }, None)
    });
    let ranked = detector.filter(|_| dataset.verdict().is_ok());
    let ranked = ranked.map(|detector| review::rank(&dataset, &detector, args.single_cls)).transpose();
    let findings = ranked.as_ref().ok().and_then(Option::as_deref);
    let splits = dataset.splits.iter().map(|(task, split)| {
        let classes = split.class_counts(dataset.names.len());
        (*task, Counts { images: split.samples.len(), boxes: split.boxes(), backgrounds: split.backgrounds(), classes })
    });
    let backgrounds = samples(&dataset).into_iter().filter(|(_, sample)| sample.labels.is_empty());
    let summary = Summary {
        names: &dataset.names,
        splits: splits.collect(),
        problems: &dataset.problems,
        backgrounds: backgrounds.map(|(_, sample)| sample.path.display().to_string()).collect(),
        disagreements: findings.map(|findings| findings.iter().map(review::Finding::json).collect()),
    };
    if args.json {
        super::stdout::json(&summary)?;
    } else {
        let mut lines = summary.lines();
        if let Some(findings) = findings {
            let heading = format!("Labels that the model disagrees with, surest first ({})", findings.len());
            lines.extend(listed(&heading, findings.iter().map(|finding| finding.line(&dataset.names))));
        }
        if dataset.verdict().is_ok() {
            let more = if args.plots { "" } else { " To see the labels of each class, add --plots." };
            lines.push(format!("\nTraining can start.{more}"));
        }
        lines.iter().flat_map(|text| text.split('\n')).for_each(|line| super::stdout::text(&printable(line)));
    }
    if args.plots && !dataset.splits.is_empty() {
        let folder = args.output.create("check")?;
        sheets::draw(folder.path(), &dataset, findings.unwrap_or_default());
        tracing::info!("The contact sheets are in {}", folder.path().display());
    }
    dataset.verdict().and(ranked.map(drop))
}

impl Args {
    fn imgsz_or(&self, usual: usize) -> usize {
        self.imgsz.map_or(usual, usize::from)
    }

    fn audit(&self, imgsz: usize) -> Result<Dataset> {
        ensure_dataset(&self.data, &self.network.network())?;
        let (config, bar) = (DataConfig::open(&self.data)?, Bar::new("scanning"));
        let options = ScanOptions { single_cls: self.single_cls, ..ScanOptions::default() };
        let audit = Audit { imgsz, all_copies: self.near_copies };
        Ok(Dataset::audit(&config, &options, audit, &|_, done, total| bar.set(done, total)))
    }

    /// The model, and the size at which it runs.
    fn detector(&self, weights: &Path) -> Result<(Detector, usize)> {
        let file = super::weights::find(weights, &self.network.network())?;
        let usual = DetectorOptions::for_weights(&file)?;
        let options = DetectorOptions {
            device: self.device.clone().unwrap_or_default(),
            imgsz: self.imgsz_or(usual.imgsz),
            conf_thres: review::CONF_THRES,
            agnostic_nms: self.single_cls,
            ..usual
        };
        Ok((Detector::load(&file, &options)?, options.imgsz))
    }
}

/// Each image once, with the first split that has it.
fn samples(dataset: &Dataset) -> Vec<(Task, &Sample)> {
    let mut seen = HashSet::new();
    let all = dataset.splits.iter().flat_map(|(task, split)| split.samples.iter().map(|sample| (*task, sample)));
    all.filter(|(_, sample)| seen.insert(&sample.path)).collect()
}

fn listed(heading: &str, lines: impl ExactSizeIterator<Item = String>) -> Vec<String> {
    let more = lines.len().saturating_sub(MAX_LISTED);
    let rest = (more > 0).then(|| format!("  and {more} more, which --json lists"));
    [format!("\n{heading}")].into_iter().chain(lines.take(MAX_LISTED)).chain(rest).collect()
}

impl Summary<'_> {
    /// All but the fatal problems, which become the error.
    fn lines(&self) -> Vec<String> {
        let row = |cell: &dyn Fn(&Counts) -> usize, label: &str| {
            self.splits.values().map(|counts| format!("{:>9}", cell(counts))).collect::<String>() + "  " + label
        };
        let mut lines = Vec::new();
        if !self.splits.is_empty() {
            lines.push(self.splits.keys().map(|task| format!("{:>9}", task.key())).collect());
            lines.push(row(&|counts| counts.images, "images"));
            lines.push(row(&|counts| counts.backgrounds, "backgrounds (images without boxes)"));
            lines.push(row(&|counts| counts.boxes, "boxes"));
            let classes = self.names.iter().enumerate();
            lines.extend(
                classes.map(|(class, name)| row(&|counts| counts.classes[class], &format!("  {class}: {name}"))),
            );
        }
        let warnings = self.problems.iter().filter(|problem| !problem.fatal);
        lines.extend(warnings.map(|problem| format!("\nwarning: {problem}")));
        if !self.backgrounds.is_empty() && self.problems.iter().all(|problem| !problem.fatal) {
            let heading = format!("Backgrounds, which must show none of the classes ({})", self.backgrounds.len());
            lines.extend(listed(&heading, self.backgrounds.iter().map(|path| format!("  {path}"))));
        }
        lines
    }
}
