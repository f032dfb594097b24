//! The `val` subcommand.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::download::{ensure_dataset, ensure_val_split, lacks_dataset};
use super::ignored::{self, Ignored};
use super::inference::{InferenceFlags, Loaded, fraction, positive};
use super::output::OutputArgs;
use crate::data::{self, DataConfig, Dataset, ImageSource, Pipeline, ScanOptions, Split, ValSet};
use crate::error::{Error, ErrorKind, Result};
use crate::eval::{self, Findings, Job, Outputs, Settings, Shard};
use crate::files::atomic;
use crate::metrics::results::{Metrics, Speed};
use crate::predict::{Model, fit_image_size};
use crate::report::{self, About, Bar};

/// With more classes than this, their rows are printed only under `--verbose`.
const SHORT_TABLE: usize = 100;
const COCO_CLASSES: usize = 80;

#[derive(clap::Args)]
pub struct Args {
    /// The dataset's data.yaml, or coco128.yaml or coco.yaml
    #[arg(long, value_name = "FILE", default_value = "coco128.yaml")]
    data: PathBuf,
    #[command(flatten)]
    inference: InferenceFlags,
    /// The long side that images are scaled to; use the size that the model was trained at
    #[arg(long, aliases = ["img", "img-size"], value_name = "PIXELS", default_value_t = 640)]
    imgsz: usize,
    /// The split to measure, or a benchmark on the val split
    #[arg(long, value_enum, default_value_t = Task::Val)]
    task: Task,
    /// Images of a batch are padded to one shape, so this moves the figures a little
    #[arg(long, alias = "batch", value_name = "N", default_value_t = 32, value_parser = positive)]
    batch_size: usize,
    /// The confidence that a detection must exceed [default: 0.001]
    #[arg(long, alias = "conf", value_name = "0..1", value_parser = fraction)]
    conf_thres: Option<f32>,
    /// Of two boxes that overlap by more than this, the less confident is dropped [default: 0.6]
    #[arg(long, alias = "iou", value_name = "0..1", value_parser = fraction)]
    iou_thres: Option<f32>,
    /// The most detections per image [default: 300, or twice the most labels in an image if that has more]
    #[arg(long, value_name = "N", value_parser = positive)]
    max_det: Option<usize>,
    /// Treat all classes as one
    #[arg(long)]
    single_cls: bool,
    /// Print a row per class even if there are over 100
    #[arg(long)]
    verbose: bool,
    /// Write labels/STEM.txt, as YOLO label rows
    #[arg(long)]
    save_txt: bool,
    /// End each of those rows with the confidence
    #[arg(long)]
    save_conf: bool,
    /// Write the detections in COCO's format (always on for COCO)
    #[arg(long)]
    save_json: bool,
    /// Draw no pictures
    #[arg(long)]
    noplots: bool,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    ignored: Ignored<ignored::Val>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Task {
    Val,
    Train,
    Test,
    /// Time it at detection's thresholds, without pictures
    Speed,
    /// Accuracy and time at sizes from 256 to 1536, in study.csv
    Study,
}

pub fn run(args: Args) -> Result<()> {
    args.ignored.warn();
    let task = match args.task {
        Task::Train => data::Task::Train,
        Task::Test => data::Task::Test,
        Task::Val | Task::Speed | Task::Study => data::Task::Val,
    };
    let loaded = args.inference.load()?;
    let imgsz = fit_image_size(args.imgsz, &loaded.model)?;
    if lacks_dataset(&args.data) {
        args.vet(&loaded, task)?;
    }
    let dataset = args.dataset(task)?;
    args.check_classes(&loaded, &dataset.names)?;
    let split = dataset.split(task);
    let classes = dataset.names.len();
    let about = About {
        device: loaded.device,
        dataset: format!("{}: {classes} classes; {}: {}", args.data.display(), task.key(), split.summary()),
        warnings: dataset.warnings(),
        model: loaded.description,
        command: std::env::args_os().skip(1).map(|argument| argument.to_string_lossy().into_owned()).collect(),
        names: dataset.names.clone(),
    };
    let folder = args.output.create("val")?;
    let replaced = if args.task == Task::Study { &["study.csv"][..] } else { &["metrics.json", "report.html"] };
    folder.announce_replacing(replaced);
    report::log_to(folder.path())?;
    report::introduce(&about);

    let set = args.set(split, imgsz, &loaded.model);
    let job = Job { model: &loaded.model, set: &set, names: &dataset.names, settings: &args.settings(split) };
    if args.task == Task::Study {
        args.study(job, &folder.path().join("study.csv"))?;
    } else {
        let plots = !args.noplots && args.task != Task::Speed;
        let stem = args.inference.weights[0].file_stem().unwrap_or_default().to_string_lossy();
        let outputs = Outputs {
            gallery: plots,
            predictions: (args.save_json || split.is_coco).then(|| stem.into_owned()),
            save_txt: args.save_txt || args.save_conf,
            save_conf: args.save_conf,
        };
        let results = job.conclude(&find(job)?, &folder, &outputs)?;
        report::print_validation(&results, args.verbose || results.classes.len() <= SHORT_TABLE);
        report::save_validation(folder.path(), &about, &results, None, plots);
    }
    tracing::info!("Results are in {}", folder.path().display());
    Ok(())
}

fn find(job: Job) -> Result<Findings> {
    let bar = Bar::new("validating");
    job.warm_up()
        .and_then(|()| job.run(Shard::ALL, &AtomicBool::new(false), &|done, total| bar.set(done, total)))
        .and_then(|findings| job.check(&findings).map(|()| findings))
        .map_err(|error| match error.kind() {
            ErrorKind::OutOfMemory => Error::new(error.kind(), format!("{error}; lower --batch-size or --imgsz")),
            _ => error,
        })
}

impl Args {
    /// Finds what is wrong with the flags before a public dataset is downloaded. Both are COCO's.
    fn vet(&self, loaded: &Loaded, task: data::Task) -> Result<()> {
        if !DataConfig::open(&self.data)?.has(task) {
            return Err(Error::input(format!(
                "{}: it has no `{}` split; use --task val",
                self.data.display(),
                task.key()
            )));
        }
        self.check_class_count(loaded, COCO_CLASSES).and_then(|()| self.output.check("val"))
    }

    fn dataset(&self, task: data::Task) -> Result<Dataset> {
        let fetch = if task == data::Task::Train { ensure_dataset } else { ensure_val_split };
        fetch(&self.data, &self.inference.network.network())?;
        let bar = Bar::new("scanning");
        let options = ScanOptions { single_cls: self.single_cls, ..ScanOptions::default() };
        Dataset::load(&DataConfig::open(&self.data)?, &[task], &options, &|_, done, total| bar.set(done, total))
    }

    /// Classes are compared by index, so a model made for other classes would be scored wrongly in silence.
    fn check_class_count(&self, loaded: &Loaded, count: usize) -> Result<()> {
        if self.single_cls || loaded.model.classes() == count {
            return Ok(());
        }
        Err(Error::input(format!(
            "{} has {} classes, but {} names {count}; use weights trained on this dataset, or --single-cls",
            self.inference.weights[0].display(),
            loaded.model.classes(),
            self.data.display()
        )))
    }

    fn check_classes(&self, loaded: &Loaded, names: &[String]) -> Result<()> {
        let (weights, data) = (self.inference.weights[0].display(), self.data.display());
        if self.single_cls {
            return Ok(());
        }
        self.check_class_count(loaded, names.len())?;
        if let Some((class, (ours, theirs))) = loaded.names.iter().zip(names).enumerate().find(|(_, (a, b))| a != b) {
            tracing::warn!(
                "class {class} is `{ours}` in {weights} but `{theirs}` in {data}; they are matched by index"
            );
        }
        Ok(())
    }

    fn settings(&self, split: &Split) -> Settings {
        let usual = Settings::default();
        let (conf, iou) = if self.task == Task::Speed { (0.25, 0.45) } else { (usual.conf_thres, usual.iou_thres) };
        if self.conf_thres.is_some_and(|given| given > conf) && self.task != Task::Speed {
            tracing::warn!(
                "--conf-thres above {conf} cuts the curves short, so this mAP is not comparable with others"
            );
        }
        let max_det = self.max_det.unwrap_or_else(|| eval::max_det_for(split));
        if self.max_det.is_none() && max_det > eval::USUAL_MAX_DET {
            tracing::info!("Validating with --max-det {max_det}, to fit the image with the most labels");
        }
        Settings {
            conf_thres: self.conf_thres.unwrap_or(conf),
            iou_thres: self.iou_thres.unwrap_or(iou),
            max_det,
            single_cls: self.single_cls,
            augment: self.inference.augment,
            threads: self.inference.threads(),
            ..usual
        }
    }

    fn set(&self, split: &Arc<Split>, imgsz: usize, model: &Model) -> ValSet {
        let source = ImageSource::for_validation(split, imgsz, Pipeline::default());
        ValSet::new(source, self.batch_size.min(split.samples.len()), model.size_multiple())
    }

    /// The file is written after each size, since the last ones take the longest.
    fn study(&self, job: Job, path: &Path) -> Result<()> {
        let mut csv = String::from("imgsz,precision,recall,map50,map50_95,load_ms,inference_ms,nms_ms\n");
        for imgsz in (256..=1536).step_by(128) {
            let job = Job { set: &self.set(&job.set.source.split, imgsz, job.model), ..job };
            let results = job.summarize(&find(job)?);
            let (Metrics { precision, recall, map50, map50_95 }, Speed { load, inference, nms }) =
                (results.metrics, results.speed);
            results.cautions.iter().for_each(|caution| tracing::warn!("{caution}"));
            let time = load + inference + nms;
            tracing::info!("{imgsz:>4} px: mAP50 {map50:.3}, mAP50-95 {map50_95:.3}, {time:.1} ms per image");
            csv += &format!("{imgsz},{precision:.5},{recall:.5},{map50:.5},{map50_95:.5},");
            csv += &format!("{load:.3},{inference:.3},{nms:.3}\n");
            atomic::replace(path, |out| out.write_all(csv.as_bytes()))?;
        }
        Ok(())
    }
}
