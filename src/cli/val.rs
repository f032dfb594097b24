//! The `val` subcommand.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::download::{ensure_dataset, ensure_val_split, lacks_dataset};
use super::ignored::{self, Ignored};
use super::inference::{InferenceFlags, Loaded, Threshold, fraction, positive};
use super::output::OutputArgs;
use super::stdout;
use crate::data::{self, DataConfig, Dataset, ImageSource, ScanOptions, Split, ValSet};
use crate::error::{Error, ErrorKind, Result};
use crate::eval::{self, Findings, Job, MetricsFile, Outputs, Settings, Shard};
use crate::files::atomic;
use crate::metrics::results::{Metrics, Speed};
use crate::predict::fit_image_size;
use crate::report::{self, About, Bar, counted, some_of};

/// With more classes than this, their rows are printed only under `--verbose`.
const SHORT_TABLE: usize = 100;
const DEFAULT_DATA: &str = "coco128.yaml";
const COCO_CLASSES: usize = 80;

#[derive(clap::Args)]
pub struct Args {
    /// The dataset's data.yaml, or coco128.yaml or coco.yaml [default: coco128.yaml for a model of 80 classes, else the
    /// one that it was trained on]
    #[arg(long, value_name = "FILE")]
    data: Option<PathBuf>,
    #[command(flatten)]
    inference: InferenceFlags,
    /// The long side that images are scaled to [default: the model's own, else 640]
    #[arg(long, aliases = ["img", "img-size"], value_name = "PIXELS")]
    imgsz: Option<usize>,
    /// The split to measure, or a benchmark on the val split
    #[arg(long, value_enum, default_value_t = Task::Val)]
    task: Task,
    /// Images of a batch are padded to one shape, so this moves the figures a little [default: 32; 16 for Ultralytics'
    /// models]
    #[arg(long, alias = "batch", value_name = "N", value_parser = positive)]
    batch_size: Option<usize>,
    /// The confidence that a detection must exceed [default: 0.001]
    #[arg(long, alias = "conf", value_name = "0..1|best")]
    conf_thres: Option<Threshold>,
    /// Of two boxes that overlap by more than this, the less confident is dropped [default: 0.6; 0.7 for Ultralytics'
    /// models]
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
    /// Print metrics.json to stdout, and the table to stderr
    #[arg(long)]
    json: bool,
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

/// The flags, with the model and the dataset that they come to.
struct Val {
    args: Args,
    loaded: Loaded,
    data: PathBuf,
    single_cls: bool,
}

pub fn run(args: Args) -> Result<()> {
    args.ignored.warn();
    let task = match args.task {
        Task::Train => data::Task::Train,
        Task::Test => data::Task::Test,
        Task::Val | Task::Speed | Task::Study => data::Task::Val,
    };
    let val = Val::new(args)?;
    let Val { args, loaded, .. } = &val;
    let imgsz = fit_image_size(args.imgsz.unwrap_or_else(|| loaded.imgsz()), &loaded.model)?;
    let conf_thres = args.conf_thres.map(|given| loaded.threshold(given)).transpose()?;
    if lacks_dataset(&val.data) {
        val.vet(task)?;
    }
    let dataset = val.dataset(task)?;
    let split = dataset.split(task);
    let settings = Settings { classes: val.match_classes(&dataset.names)?, ..val.settings(split, conf_thres) };
    let classes = counted(dataset.names.len(), "class");
    let about = About {
        device: loaded.device.clone(),
        dataset: format!("{}: {classes}; {}: {}", val.data.display(), task.key(), split.summary()),
        warnings: dataset.warnings(),
        model: loaded.describe(imgsz),
        command: std::env::args_os().skip(1).map(|argument| argument.to_string_lossy().into_owned()).collect(),
        names: dataset.names.clone(),
    };
    let folder = args.output.create("val")?;
    let replaced = if args.task == Task::Study { &["study.csv"][..] } else { &["metrics.json", "report.html"] };
    folder.announce_replacing(replaced);
    report::log_to(folder.path())?;
    report::introduce(&about);

    let job = Job { model: &loaded.model, set: &val.set(split, imgsz), names: &dataset.names, settings: &settings };
    if args.task == Task::Study {
        val.study(job, &folder.path().join("study.csv"))?;
    } else {
        let plots = !args.noplots && args.task != Task::Speed;
        let stem = args.inference.weights[0].file_stem().unwrap_or_default().to_string_lossy();
        let outputs = Outputs {
            model_flags: loaded.flags(),
            gallery: plots,
            predictions: (args.save_json || split.is_coco).then(|| stem.into_owned()),
            save_txt: args.save_txt || args.save_conf,
            save_conf: args.save_conf,
        };
        let results = job.conclude(&find(job)?, &folder, &outputs)?;
        let show = if args.json { report::log_validation } else { report::print_validation };
        show(&results, args.verbose || results.classes.len() <= SHORT_TABLE);
        report::save_validation(folder.path(), &about, &results, None, plots);
        if args.json {
            stdout::json(&MetricsFile::of(&results))?;
        }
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

impl Val {
    fn new(args: Args) -> Result<Self> {
        let loaded = args.inference.load()?;
        let (weights, classes) = (args.inference.weights[0].display(), loaded.names.len());
        let (data, single_cls) = match (&args.data, &loaded.usage.data) {
            (Some(given), _) => (given.clone(), args.single_cls),
            (None, _) if args.single_cls || classes == COCO_CLASSES => (DEFAULT_DATA.into(), args.single_cls),
            (None, Some(own)) if own.is_absolute() && !own.exists() => {
                let own = own.display();
                return Err(Error::input(format!("{weights} was trained on {own}, which is not there; give --data")));
            }
            (None, Some(own)) => (own.clone(), loaded.usage.single_cls),
            (None, None) => {
                return Err(Error::input(format!(
                    "{weights} has {}, but {DEFAULT_DATA} names {COCO_CLASSES}; give its dataset as --data",
                    counted(classes, "class")
                )));
            }
        };
        Ok(Self { args, loaded, data, single_cls })
    }

    /// Finds what is wrong with the flags before a public dataset is downloaded.
    fn vet(&self, task: data::Task) -> Result<()> {
        let config = DataConfig::open(&self.data)?;
        if !config.has(task) {
            let (data, split) = (self.data.display(), task.key());
            return Err(Error::input(format!("{data}: it has no `{split}` split; use --task val")));
        }
        config.names.map_or(Ok(None), |names| self.classes_by_name(&names))?;
        self.args.output.check("val")
    }

    fn dataset(&self, task: data::Task) -> Result<Dataset> {
        let fetch = if task == data::Task::Train { ensure_dataset } else { ensure_val_split };
        fetch(&self.data, &self.args.inference.network.network())?;
        let bar = Bar::new("scanning");
        let options = ScanOptions { single_cls: self.single_cls, ..ScanOptions::default() };
        Dataset::load(&DataConfig::open(&self.data)?, &[task], &options, &|_, done, total| bar.set(done, total))
    }

    /// The dataset's class for each of the model's. None if they are as many, and so are matched by index.
    fn classes_by_name(&self, names: &[String]) -> Result<Option<Vec<Option<u32>>>> {
        let own = &self.loaded.names;
        if self.single_cls || own.len() == names.len() {
            return Ok(None);
        }
        let classes = eval::match_by_name(own, names);
        if classes.iter().all(Option::is_none) {
            return Err(Error::input(format!(
                "{} has {} ({}), but {} names {} others ({}); use weights trained on this dataset, or --single-cls",
                self.args.inference.weights[0].display(),
                counted(own.len(), "class"),
                some_of(own.iter()),
                self.data.display(),
                names.len(),
                some_of(names.iter())
            )));
        }
        Ok(Some(classes))
    }

    /// The same, with a word on whatever may surprise.
    fn match_classes(&self, names: &[String]) -> Result<Option<Vec<Option<u32>>>> {
        let (weights, data, own) = (self.args.inference.weights[0].display(), self.data.display(), &self.loaded.names);
        let classes = self.classes_by_name(names)?;
        let other_name = own.iter().zip(names).enumerate().find(|(_, (ours, theirs))| ours != theirs);
        if let Some(classes) = &classes {
            let (shared, ignored): (Vec<_>, Vec<_>) = own.iter().zip(classes).partition(|(_, class)| class.is_some());
            let list = |classes: &[(&String, _)]| some_of(classes.iter().map(|(name, _)| name));
            tracing::info!(
                "{weights} and {data} have different classes, so they are matched by name: {}",
                list(&shared)
            );
            if !ignored.is_empty() {
                tracing::info!("Detections of the model's other classes are left out: {}", list(&ignored));
            }
        } else if let Some((class, (ours, theirs))) = other_name.filter(|_| !self.single_cls) {
            tracing::warn!(
                "class {class} is `{ours}` in {weights} but `{theirs}` in {data}; they are matched by index"
            );
        }
        Ok(classes)
    }

    fn settings(&self, split: &Split, conf_thres: Option<f32>) -> Settings {
        let (args, usual, detect) = (&self.args, Settings::by(self.loaded.rules), self.loaded.detector_options());
        let (conf, iou) = match args.task {
            Task::Speed => (detect.conf_thres, detect.iou_thres),
            Task::Val | Task::Train | Task::Test | Task::Study => (usual.conf_thres, usual.iou_thres),
        };
        if conf_thres.is_some_and(|given| given > conf) && args.task != Task::Speed {
            tracing::warn!(
                "--conf-thres above {conf} cuts the curves short, so this mAP is not comparable with others"
            );
        }
        let max_det = args.max_det.unwrap_or_else(|| eval::max_det_for(split));
        if args.max_det.is_none() && max_det > eval::USUAL_MAX_DET {
            tracing::info!("Validating with --max-det {max_det}, to fit the image with the most labels");
        }
        Settings {
            conf_thres: conf_thres.unwrap_or(conf),
            iou_thres: args.iou_thres.unwrap_or(iou),
            max_det,
            single_cls: self.single_cls,
            augment: args.inference.augment,
            threads: args.inference.threads(),
            ..usual
        }
    }

    fn set(&self, split: &Arc<Split>, imgsz: usize) -> ValSet {
        let source = ImageSource::for_validation(split, imgsz, self.loaded.pipeline);
        let batch_size = self.args.batch_size.unwrap_or(self.loaded.rules.batch_size());
        ValSet::new(source, batch_size.min(split.samples.len()), self.loaded.model.size_multiple())
    }

    /// The file is written after each size, since the last ones take the longest.
    fn study(&self, job: Job, path: &Path) -> Result<()> {
        let mut csv = String::from("imgsz,precision,recall,map50,map50_95,load_ms,inference_ms,nms_ms\n");
        let mut rows = Vec::new();
        for imgsz in (256..=1536).step_by(128) {
            let job = Job { set: &self.set(&job.set.source.split, imgsz), ..job };
            let results = job.summarize(&find(job)?);
            let (Metrics { precision, recall, map50, map50_95 }, Speed { load, inference, nms }) =
                (results.metrics, results.speed);
            results.cautions.iter().for_each(|caution| tracing::warn!("{caution}"));
            let time = load + inference + nms;
            tracing::info!("{imgsz:>4} px: mAP50 {map50:.3}, mAP50-95 {map50_95:.3}, {time:.1} ms per image");
            csv += &format!("{imgsz},{precision:.5},{recall:.5},{map50:.5},{map50_95:.5},");
            csv += &format!("{load:.3},{inference:.3},{nms:.3}\n");
            atomic::replace(path, |out| out.write_all(csv.as_bytes()))?;
            rows.push(serde_json::json!({
                "imgsz": imgsz, "precision": precision, "recall": recall, "map50": map50, "map50_95": map50_95,
                "load_ms": load, "inference_ms": inference, "nms_ms": nms,
            }));
        }
        if self.args.json { stdout::json(&rows) } else { Ok(()) }
    }
}
