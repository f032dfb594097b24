//! The `check` subcommand: the scan that training runs, and all that it finds.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Serialize;

use super::download::{NetworkArgs, ensure_dataset};
use crate::data::{DataConfig, Dataset, Problem, ScanOptions, Task};
use crate::error::Result;
use crate::report::{Bar, printable};

#[derive(clap::Args)]
pub struct Args {
    /// The dataset: a data.yaml, its folder, or a built-in name
    #[arg(long, value_name = "FILE")]
    data: PathBuf,
    /// The image size of training, at which boxes are judged too small
    #[arg(long, aliases = ["img", "img-size"], value_name = "PIXELS", default_value_t = 640)]
    #[arg(value_parser = clap::value_parser!(u16).range(32..))]
    imgsz: u16,
    /// Treat all classes as one
    #[arg(long)]
    single_cls: bool,
    /// Print only JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    network: NetworkArgs,
}

#[derive(Serialize)]
struct Summary<'a> {
    names: &'a [String],
    splits: BTreeMap<Task, Counts>,
    problems: &'a [Problem],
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
    let dataset = match ensure_dataset(&args.data, &args.network.network()).and_then(|()| DataConfig::open(&args.data))
    {
        Ok(config) => {
            let (bar, options) =
                (Bar::new("scanning"), ScanOptions { single_cls: args.single_cls, ..ScanOptions::default() });
            Dataset::audit(&config, &options, args.imgsz.into(), &|_, done, total| bar.set(done, total))
        }
        Err(error) => {
            Dataset { names: Vec::new(), splits: Vec::new(), problems: vec![Problem::unusable(None, &error)] }
        }
    };
    let splits = dataset.splits.iter().map(|(task, split)| {
        let classes = split.class_counts(dataset.names.len());
        (*task, Counts { images: split.samples.len(), boxes: split.boxes(), backgrounds: split.backgrounds(), classes })
    });
    let summary = Summary { names: &dataset.names, splits: splits.collect(), problems: &dataset.problems };
    if args.json {
        super::stdout::json(&summary)?;
    } else {
        summary.lines().iter().flat_map(|text| text.split('\n')).for_each(|line| super::stdout::text(&printable(line)));
    }
    dataset.verdict()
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
        if self.problems.iter().all(|problem| !problem.fatal) {
            lines.push("\nTraining can start.".into());
        }
        lines
    }
}
