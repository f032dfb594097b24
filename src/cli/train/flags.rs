//! The flags of `train`. They hold only what was given, so that they can be laid over the defaults, a `--config`
//! file or the settings of a resumed run.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::Parser;
use clap::builder::{BoolishValueParser, PossibleValuesParser, TypedValueParser};
use serde::Serialize;
use serde_yaml::Value;

use crate::cli::download::NetworkArgs;
use crate::cli::inference::{positive, whole};
use crate::data::Cache;
use crate::device::Api;
use crate::error::{Error, Result};
use crate::net::engine::Optimizer;
use crate::train::{AUTO, Changes, ValDevice, optimizer_name, to_value};

const MAIN: &str = "Training";
const OPTIMISER: &str = "Optimiser";
const DATA: &str = "Data";
const DEVICE: &str = "Device";
const OUTPUT: &str = "Validation and output";

/// A serialised field is the setting of the same name.
#[derive(clap::Args, Debug, Default, Serialize)]
#[command(infer_long_args = true, args_override_self = true)]
pub struct Args {
    /// The dataset's data.yaml, or coco128.yaml or coco.yaml [default: coco128.yaml]
    #[arg(long, value_name = "FILE", help_heading = MAIN)]
    data: Option<PathBuf>,
    /// A .mpk or .pt file or a release name to start from; '' trains from scratch [default: yolov5s.mpk, or from
    /// scratch beside a --cfg of another family]
    #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = "", value_parser = maybe_empty)]
    #[arg(help_heading = MAIN)]
    weights: Option<String>,
    /// The model's graph: a YAML file, a name such as yolo11s or yolov5s, or a file of weights [default: that of --weights]
    #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = "", value_parser = maybe_empty)]
    #[arg(help_heading = MAIN)]
    cfg: Option<String>,
    /// Changes to the family's hyperparameters: a YAML file or a preset (YOLOv5: low, med, high; YOLOv7: tiny, p5,
    /// custom), then any NAME=VALUE, such as lr0=0.005
    #[arg(long, value_name = "FILE", num_args = 1.., action = clap::ArgAction::Set, help_heading = MAIN)]
    #[serde(skip)]
    hyp: Vec<PathBuf>,
    /// Passes over the training images [default: 100; YOLOv7: 300]
    #[arg(long, value_name = "N", value_parser = positive, help_heading = MAIN)]
    epochs: Option<usize>,
    /// Images per batch, over all GPUs; -1 finds the largest that fits [default: 16]
    #[arg(long, visible_alias = "batch", value_name = "N", allow_negative_numbers = true, help_heading = MAIN)]
    batch_size: Option<i64>,
    /// The long side of the images, in pixels [default: 640]
    #[arg(long, visible_aliases = ["img", "img-size"], value_name = "N", num_args = 1..=2, help_heading = MAIN)]
    #[arg(action = clap::ArgAction::Set)]
    #[serde(skip)]
    imgsz: Vec<usize>,
    /// Go on from a checkpoint or a run folder, or else from the newest run
    #[arg(long, value_name = "PATH", help_heading = MAIN)]
    #[serde(skip)]
    pub resume: Option<Option<PathBuf>>,
    /// Take the settings from a run's opt.yaml, or from Ultralytics' args.yaml; other flags win over it
    #[arg(long, value_name = "FILE", conflicts_with = "resume", help_heading = MAIN)]
    #[serde(skip)]
    pub config: Option<PathBuf>,
    /// Train for this long instead of --epochs, fitting the schedule to it
    #[arg(long, value_name = "HOURS", help_heading = MAIN)]
    time: Option<f64>,
    /// Stop after this many epochs without a better model; 0 never does [default: 100; YOLOv7: 0]
    #[arg(long, value_name = "N", value_parser = whole::<usize>, help_heading = MAIN)]
    patience: Option<usize>,
    /// Seeds the first weights, the order of the images and their augmentation [default: 0]
    #[arg(long, value_name = "N", value_parser = whole::<u64>, help_heading = MAIN)]
    seed: Option<u64>,
    /// Search for better hyperparameters, training once per generation [without N: 300]
    #[arg(long, value_name = "N", num_args = 0..=1, default_missing_value = "300", help_heading = MAIN)]
    evolve: Option<usize>,

    /// auto chooses AdamW or MuSGD, and lr0, by the run's length [default: SGD for YOLOv5 and YOLOv7, else auto]
    #[arg(long, value_name = "NAME", value_parser = optimizers(), ignore_case = true, help_heading = OPTIMISER)]
    optimizer: Option<String>,
    /// YOLOv7's spelling of --optimizer Adam
    #[arg(long, hide = true, overrides_with = "optimizer")]
    #[serde(skip)]
    adam: bool,
    /// Lower the learning rate along a cosine [the default of YOLOv7]
    #[arg(long, help_heading = OPTIMISER)]
    cos_lr: bool,
    /// Lower it along a line [the default of all others]
    #[arg(long, overrides_with = "cos_lr", help_heading = OPTIMISER)]
    #[serde(skip)]
    linear_lr: bool,
    /// Move the class targets this far from 0 and 1, in all; YOLOv5 and YOLOv7 only [default: 0]
    #[arg(long, value_name = "SHARE", help_heading = OPTIMISER)]
    label_smoothing: Option<f64>,
    /// Keep the first N layers as they are, such as the backbone's, or a list of layers
    #[arg(long, value_name = "N", num_args = 1.., help_heading = OPTIMISER)]
    freeze: Option<Vec<usize>>,

    /// Start each class from what --weights knows of the class of that name [default: false for YOLOv5 and YOLOv7,
    /// else true]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true", help_heading = DATA)]
    #[arg(value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    keep_classes: Option<bool>,
    /// Treat all classes as one
    #[arg(long, help_heading = DATA)]
    single_cls: bool,
    /// Batch images of like shape with little padding; no shuffling or mosaic
    #[arg(long, help_heading = DATA)]
    rect: bool,
    /// Vary each batch's size by up to this share [without SHARE: 0.5]
    #[arg(long, value_name = "SHARE", num_args = 0..=1, default_missing_value = "0.5", help_heading = DATA)]
    multi_scale: Option<f64>,
    /// Draw images of rare and badly detected classes more often
    #[arg(long, help_heading = DATA)]
    image_weights: bool,
    /// Make one image of twice the side from every four
    #[arg(long, help_heading = DATA)]
    quad: bool,
    /// No mosaic in the last N epochs [default: 0 for YOLOv5 and YOLOv7, else 10]
    #[arg(long, value_name = "N", value_parser = whole::<usize>, help_heading = DATA)]
    close_mosaic: Option<usize>,
    /// Train on this share of the images [default: 1]
    #[arg(long, value_name = "SHARE", help_heading = DATA)]
    fraction: Option<f64>,
    /// Keep the anchors of YOLOv5 or YOLOv7 even if they fit the labels badly
    #[arg(long, help_heading = DATA)]
    noautoanchor: bool,
    /// Keep decoded images [default: in memory as they are read, as far as it allows; without WHERE: ram]
    #[arg(long, value_name = "WHERE", num_args = 0..=1, default_missing_value = "ram", help_heading = DATA)]
    #[arg(alias = "cache-images")]
    cache: Option<Cache>,
    /// Threads that load images; results do not depend on it [default: nearly all cores]
    #[arg(long, value_name = "N", value_parser = whole::<usize>, help_heading = DATA)]
    workers: Option<usize>,

    /// auto, gpu, cpu, an index or part of a name from `yolotrain devices`, or a list such as 0,1 [default: auto]
    #[arg(long, num_args = 0..=1, default_missing_value = "", value_parser = maybe_empty, help_heading = DEVICE)]
    pub device: Option<String>,
    /// The graphics API [default: the best on offer]
    #[arg(long, help_heading = DEVICE)]
    api: Option<Api>,
    /// Compute in f32 instead of mixed precision
    #[arg(long, help_heading = DEVICE)]
    no_amp: bool,
    /// Do not use the GPU's matrix units
    #[arg(long, help_heading = DEVICE)]
    no_matrix: bool,
    /// Train with our own kernels, or slowly with Burn's as a second opinion [default: own]
    #[arg(long, value_name = "WHOSE", help_heading = DEVICE)]
    engine: Option<crate::compute::EngineKind>,
    /// Share BatchNorm statistics among the ranks of an MPI job
    #[arg(long, help_heading = DEVICE)]
    sync_bn: bool,

    /// Where validation runs; the first two are the CPU, beside the next epoch [default: ndarray]
    #[arg(long, value_name = "WHERE", help_heading = OUTPUT)]
    val_device: Option<ValDevice>,
    /// Validate every Nth epoch, and the last [default: 1]
    #[arg(long, value_name = "N", value_parser = positive, help_heading = OUTPUT)]
    val_period: Option<usize>,
    /// Validate only the last epoch
    #[arg(long, alias = "notest", help_heading = OUTPUT)]
    noval: bool,
    /// The most detections per validation image [default: 300, or twice the most labels in one if that has more]
    #[arg(long, value_name = "N", value_parser = positive, help_heading = OUTPUT)]
    max_det: Option<usize>,
    /// Also keep every Nth epoch as weights/epochN.mpk [default: -1, none]
    #[arg(long, alias = "save_period", value_name = "N", allow_negative_numbers = true, help_heading = OUTPUT)]
    save_period: Option<i64>,
    /// Save within an epoch once this long has passed since the last save [default: 3]
    #[arg(long, value_name = "MINUTES", help_heading = OUTPUT)]
    save_minutes: Option<f64>,
    /// Save only at the end, and on Ctrl-C
    #[arg(long, help_heading = OUTPUT)]
    nosave: bool,
    /// Draw no pictures
    #[arg(long, help_heading = OUTPUT)]
    noplots: bool,
    /// Write the best model's detections as COCO JSON
    #[arg(long, help_heading = OUTPUT)]
    save_json: bool,
    /// Results go to PROJECT/NAME [default: runs/train]
    #[arg(long, value_name = "FOLDER", help_heading = OUTPUT)]
    project: Option<PathBuf>,
    /// The run's name; a number is added if it is taken [default: exp]
    #[arg(long, help_heading = OUTPUT)]
    name: Option<String>,
    /// Write into PROJECT/NAME even if it exists
    #[arg(long, help_heading = OUTPUT)]
    exist_ok: bool,

    #[command(flatten)]
    #[serde(skip)]
    pub network: NetworkArgs,
    #[command(flatten)]
    #[serde(skip)]
    ignored: IgnoredArgs,
}

/// Flags of YOLOv5 and YOLOv7 that mean nothing here. They are accepted so that an old command line still runs.
#[derive(clap::Args, Debug, Default)]
struct IgnoredArgs {
    #[arg(long, hide = true)]
    bucket: Option<String>,
    // `--en` meant this before there was an `--engine`.
    #[arg(long, alias = "en", hide = true)]
    entity: Option<String>,
    #[arg(long = "upload_dataset", hide = true, num_args = 0..=1, default_missing_value = "")]
    upload_dataset: Option<String>,
    #[arg(long = "bbox_interval", hide = true, allow_negative_numbers = true)]
    bbox_interval: Option<String>,
    #[arg(long = "artifact_alias", hide = true)]
    artifact_alias: Option<String>,
    #[arg(long = "local_rank", hide = true, allow_negative_numbers = true)]
    local_rank: Option<String>,
    #[arg(long, hide = true, num_args = 0, default_missing_value = "")]
    v5_metric: Option<String>,
}

/// Takes a name in any case, and gives it as settings spell it.
fn optimizers() -> impl TypedValueParser<Value = String> {
    let names = [AUTO, "SGD", "Adam", "AdamW", "MuSGD"];
    let spelt =
        move |given: String| names.iter().find(|name| name.eq_ignore_ascii_case(&given)).map(|&name| name.into());
    PossibleValuesParser::new(names).map(move |given| spelt(given).unwrap_or_default())
}

/// `cmd.exe` hands over `''` as it is, and Windows PowerShell drops it, which is why these values are optional.
fn maybe_empty(text: &str) -> Result<String, std::convert::Infallible> {
    Ok(if text == "''" { String::new() } else { text.to_owned() })
}

#[derive(Parser)]
#[command(name = "yolotrain", no_binary_name = true)]
struct Flags {
    #[command(flatten)]
    args: Args,
}

impl Args {
    /// Flags that do not come from this process's command line.
    pub fn parse(flags: impl IntoIterator<Item = impl Into<OsString>>) -> Result<Self> {
        match Flags::try_parse_from(flags.into_iter().map(Into::<OsString>::into)) {
            Ok(Flags { args }) => Ok(args),
            Err(error) => Err(Error::input(error.to_string().trim_start_matches("error: "))),
        }
    }

    /// The settings that these flags change.
    pub fn changes(&self) -> Result<Changes> {
        let mut changes = to_value(self)?.as_mapping().cloned().unwrap_or_default();
        // A switch that is off was not given.
        changes.retain(|name, value| !value.is_null() && (*value != Value::Bool(false) || name == "keep_classes"));
        if self.linear_lr {
            changes.insert("cos_lr".into(), false.into());
        }
        if self.adam {
            changes.insert("optimizer".into(), optimizer_name(Optimizer::Adam).into());
        }
        // Older YOLOv5 and YOLOv7 take a size for training and one for validation.
        if let Some((&training, rest)) = self.imgsz.split_first() {
            changes.insert("imgsz".into(), training.into());
            if let Some(other) = rest.first().filter(|&&other| other != training) {
                tracing::warn!(
                    "--imgsz takes one size, so the run validates at {training} too; for {other}, use `yolotrain val` afterwards"
                );
            }
        }
        let mut changes = Changes { entries: changes, ..Changes::default() };
        self.hyp.iter().try_for_each(|word| changes.hyp.add(word))?;
        Ok(changes)
    }

    pub fn warn_of_ignored_flags(&self) {
        let given = &self.ignored;
        let advice = [
            ("bucket", &given.bucket, "give --project a mounted folder, or copy the run folder afterwards"),
            ("entity", &given.entity, "follow the run in TensorBoard or results.csv, and read report.html"),
            ("upload_dataset", &given.upload_dataset, "nothing is uploaded; `yolotrain check` describes a dataset"),
            ("bbox_interval", &given.bbox_interval, "val_batch0_pred.jpg and report.html show the predictions"),
            ("artifact_alias", &given.artifact_alias, "give --data and --weights local files"),
            ("local_rank", &given.local_rank, "for several GPUs use --device 0,1 or `mpirun -n 2 yolotrain ...`"),
            ("v5-metric", &given.v5_metric, "YOLOv7 is always scored by YOLOv5's definition of mAP"),
        ];
        for (flag, _, instead) in advice.iter().filter(|(_, value, _)| value.is_some()) {
            tracing::warn!("--{flag} is ignored: {instead}");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::families::{Recipe, recipes};
    use crate::train::Settings;

    fn settings_for(recipe: &Recipe, words: impl IntoIterator<Item = impl Into<OsString>>) -> Settings {
        Args::parse(words).unwrap().changes().unwrap().lay_over(&Settings::of(recipe), recipe).unwrap()
    }

    fn settings(words: impl IntoIterator<Item = impl Into<OsString>>) -> Settings {
        settings_for(&recipes()[0], words)
    }

    #[test]
    fn every_setting_has_a_flag_and_the_reported_command_gives_it_back() {
        let line = "--data d.yaml --weights= --cfg m.yaml --hyp high --epochs 3 --batch-size -1 --imgsz 320 --time 0.5 \
                    --patience 0 --seed 7 --evolve --optimizer AdamW --cos-lr --label-smoothing 0.1 --freeze 1 3 \
                    --single-cls --rect --multi-scale --image-weights --quad --close-mosaic 2 --fraction 0.5 \
                    --noautoanchor --cache --workers 2 --device 0,1 --api dx12 --no-amp --no-matrix --sync-bn \
                    --val-device gpu --val-period 2 --noval --save-period 5 --save-minutes 1 --nosave --noplots \
                    --max-det 9 --keep-classes --save-json --project p --name 007 --exist-ok";
        let given = settings(line.split(' '));
        let defaults = Settings::default().entries().unwrap();
        for (name, value) in given.entries().unwrap() {
            assert_ne!(defaults.get(&name), Some(&value), "no flag set {name:?}");
        }
        let folder = tempfile::tempdir().unwrap();
        given.save(folder.path()).unwrap();
        let saved = Changes::parse(&std::fs::read_to_string(folder.path().join("opt.yaml")).unwrap(), "").unwrap();
        let loaded = saved.lay_over(&Settings::default(), &recipes()[0]).unwrap();
        assert_eq!(loaded, Settings { exist_ok: false, ..given.clone() });
        let arguments = given.arguments(&recipes()[0], &folder.path().join("hyp.yaml")).unwrap();
        assert_eq!(settings(arguments), Settings { exist_ok: false, ..given });
    }

    #[test]
    fn the_reported_command_undoes_each_familys_defaults() {
        for recipe in recipes() {
            let line = "--optimizer sgd --linear-lr --keep-classes false --close-mosaic 0 --epochs 100 --patience 100";
            let given = settings_for(&recipe, line.split(' '));
            let arguments = given.arguments(&recipe, "unused".as_ref()).unwrap();
            assert!(!Args::parse(&arguments).unwrap().changes().unwrap().leaves_optimizer_open(&recipe));
            assert_eq!(settings_for(&recipe, arguments), given);
        }
    }

    #[test]
    fn yolov7s_spellings_work() {
        let [theirs, ours] = [
            "--hyp data/hyp.scratch.custom.yaml --notest --cache-images --adam --save_period 5 --v5-metric",
            "--hyp custom --noval --cache --optimizer Adam --save-period 5",
        ];
        assert_eq!(settings_for(&recipes()[1], theirs.split(' ')), settings_for(&recipes()[1], ours.split(' ')));
    }

    #[test]
    fn yolov5s_spellings_work() {
        let expected = Settings { imgsz: 416, batch_size: 8, epochs: 5, weights: "".into(), ..Settings::default() };
        for size in ["--img", "--img-size", "--imgsz"] {
            assert_eq!(settings([size, "9", size, "416", "416"]).imgsz, 416);
            assert_eq!(settings([size, "416", "--batch", "8", "--epoch", "5", "--weights", "''"]), expected);
        }
    }
}
