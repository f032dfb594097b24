//! What each of Ultralytics' keys becomes. Hyperparameters are not listed: they go to `--hyp` by name.

use Action::{Convert, If, Lacking, List, Moot, Refused, Tuned, Unless, Value};
use Mode::{Export, Predict, Train, Val};

use super::words::Entry;
use crate::error::Result;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    Train,
    Val,
    Predict,
    Export,
}

impl Mode {
    pub fn named(name: &str) -> Result<Self, String> {
        let found = ALL.iter().copied().find(|mode| mode.name() == name);
        found
            .ok_or_else(|| "there is no such mode here; use train, val, predict or export, or `yolotrain bench`".into())
    }

    pub fn name(self) -> &'static str {
        match self {
            Predict => "predict",
            Train | Val | Export => self.subcommand(),
        }
    }

    pub fn subcommand(self) -> &'static str {
        match self {
            Train => "train",
            Val => "val",
            Predict => "detect",
            Export => "export",
        }
    }

    /// Their defaults where ours differ. Scripts written for Ultralytics look for its folders.
    pub fn defaults(self) -> &'static [&'static str] {
        match self {
            Train => &["--project", "runs/detect", "--name", "train"],
            Val => &["--project", "runs/detect", "--name", "val"],
            Predict => &["--name", "predict", "--max-det", "300"],
            Export => &[],
        }
    }
}

#[derive(Clone, Copy)]
pub enum Action {
    /// This flag, with the value.
    Value(&'static str),
    /// The same, but we fit the flag's default to the machine or the data, so a file's usual value is left out.
    Tuned(&'static str, &'static str),
    /// This flag, with the items of the value.
    List(&'static str),
    /// This switch, if the value is true.
    If(&'static str),
    /// This switch, if the value is false.
    Unless(&'static str),
    Convert(fn(&Entry) -> Result<Vec<String>>),
    /// Whatever its value, it changes nothing that a detector computes here.
    Moot,
    /// We do what this usual value asks. Another draws a warning with this reason.
    Lacking(&'static str, &'static str),
    /// Likewise, but going on would give something else than was asked for.
    Refused(&'static str, &'static str),
}

pub struct Key {
    pub name: &'static str,
    pub modes: &'static [Mode],
    pub action: Action,
}

const fn key(name: &'static str, modes: &'static [Mode], action: Action) -> Key {
    Key { name, modes, action }
}

const ALL: &[Mode] = &[Train, Val, Predict, Export];
const RUNS: &[Mode] = &[Train, Val, Predict];
const DATASET: &[Mode] = &[Train, Val];
const INFERENCE: &[Mode] = &[Val, Predict];
const DEPLOYED: &[Mode] = &[Val, Predict, Export];

/// The keys that are read together, before the others.
pub const SPECIAL: [&str; 5] = ["model", "mode", "cfg", "pretrained", "resume"];

const OWN_THRESHOLD: &str = "training validates at the usual thresholds; run `val` afterwards for others";
const NOT_WRITTEN: &str = "it is for formats that are not written here";

pub const KEYS: &[Key] = &[
    key("task", ALL, Refused("detect", "only detection is supported; use a detection model")),
    key("data", DATASET, Value("--data")),
    key("imgsz", ALL, List("--imgsz")),
    key("batch", &[Train], Convert(training_batch)),
    key("batch", &[Val, Export], Value("--batch-size")),
    key("batch", &[Predict], Moot),
    key("device", RUNS, Convert(device)),
    key("device", &[Export], Moot),
    key("workers", RUNS, Tuned("--workers", "8")),
    key("project", RUNS, Value("--project")),
    key("name", RUNS, Value("--name")),
    key("exist_ok", RUNS, If("--exist-ok")),
    key("verbose", ALL, Moot),
    // Training.
    key("epochs", &[Train], Value("--epochs")),
    key("time", &[Train], Value("--time")),
    key("patience", &[Train], Value("--patience")),
    key("optimizer", &[Train], Value("--optimizer")),
    key("cos_lr", &[Train], If("--cos-lr")),
    key("cls_remap", &[Train], Tuned("--keep-classes", "true")),
    key("freeze", &[Train], Convert(freeze)),
    key("seed", &[Train], Value("--seed")),
    key("deterministic", &[Train], Moot),
    key("cache", &[Train], Convert(cache)),
    key("amp", &[Train], Unless("--no-amp")),
    key("close_mosaic", &[Train], Value("--close-mosaic")),
    key("fraction", &[Train], Value("--fraction")),
    key("label_smoothing", &[Train], Tuned("--label-smoothing", "0")),
    key("multi_scale", &[Train], Convert(multi_scale)),
    key("rect", &[Train], If("--rect")),
    key("single_cls", DATASET, If("--single-cls")),
    key(
        "classes",
        DATASET,
        Refused("none", "a dataset is used whole; remove the other classes from a copy of its labels"),
    ),
    key("save", &[Train, Predict], Unless("--nosave")),
    key("save_period", &[Train], Value("--save-period")),
    key("val", &[Train], Unless("--noval")),
    key("plots", DATASET, Unless("--noplots")),
    key("split", &[Train], Lacking("val", "training validates on `val`; run `val split=test` afterwards")),
    key("conf", &[Train], Lacking("0.001", OWN_THRESHOLD)),
    key("iou", &[Train], Lacking("0.7", OWN_THRESHOLD)),
    key("copy_paste_mode", &[Train], Lacking("flip", "copy-paste always mirrors the image's own objects")),
    key("profile", &[Train], Lacking("false", "`yolotrain bench` times a model")),
    key("compile", RUNS, Moot),
    // Validation and prediction.
    key("split", &[Val], Value("--task")),
    key("rect", INFERENCE, Lacking("true", "images are always padded as little as they can be")),
    key("conf", DEPLOYED, Value("--conf-thres")),
    key("iou", DEPLOYED, Tuned("--iou-thres", "0.7")),
    key("max_det", RUNS, Tuned("--max-det", "300")),
    key("half", DEPLOYED, If("--half")),
    key("quantize", DEPLOYED, Convert(quantize)),
    key("augment", INFERENCE, If("--augment")),
    key("agnostic_nms", &[Predict], If("--agnostic-nms")),
    key("agnostic_nms", &[Val], Lacking("false", "single_cls=True measures without regard to class")),
    key("nms", &[Train], Lacking("true", "training validates with NMS; run `val nms=False` afterwards")),
    key("nms", INFERENCE, Convert(nms)),
    key("end2end", &[Train], Lacking("false", "training validates with NMS; run `val nms=False` afterwards")),
    key("end2end", DEPLOYED, If("--nms-free")),
    key("save_json", DATASET, If("--save-json")),
    key("save_txt", INFERENCE, If("--save-txt")),
    key("save_conf", INFERENCE, If("--save-conf")),
    key("save_hybrid", &[Val], If("--save-hybrid")),
    key("dnn", INFERENCE, If("--dnn")),
    key("source", &[Predict], Value("--source")),
    key("classes", &[Predict], List("--classes")),
    key("vid_stride", &[Predict], Value("--vid-stride")),
    key("line_width", &[Predict], Value("--line-thickness")),
    key("save_crop", &[Predict], If("--save-crop")),
    key("show", &[Predict], If("--view-img")),
    key("show_labels", &[Predict], Unless("--hide-labels")),
    key("show_conf", &[Predict], Unless("--hide-conf")),
    key("show_boxes", &[Predict], Lacking("true", "boxes are always drawn; save=False draws nothing")),
    key("save_frames", &[Predict], Lacking("false", "ffmpeg cuts the saved video into frames")),
    key("stream_buffer", &[Predict], Lacking("false", "a stream's late frames are dropped")),
    key("visualize", &[Predict], If("--visualize")),
    key("embed", &[Predict], Refused("none", "embeddings are not computed; export to ONNX to read a layer")),
    // Export.
    key("format", &[Export], Tuned("--format", "torchscript")),
    key("opset", &[Export], Value("--opset")),
    key("dynamic", &[Export], If("--dynamic")),
    key("nms", &[Export], Convert(exported_nms)),
    key("max_det", &[Export], Tuned("--max-det", "300")),
    key("agnostic_nms", &[Export], If("--agnostic-nms")),
    key("simplify", &[Export], Moot),
    key("int8", &[Export], If("--int8")),
    key("keras", &[Export], Lacking("false", NOT_WRITTEN)),
    key("optimize", &[Export], Lacking("false", NOT_WRITTEN)),
    key("workspace", &[Export], Lacking("none", NOT_WRITTEN)),
    // Those of other tasks, which Ultralytics ignores in detection too.
    key("overlap_mask", ALL, Moot),
    key("mask_ratio", ALL, Moot),
    key("retina_masks", ALL, Moot),
    key("pose", ALL, Moot),
    key("kobj", ALL, Moot),
    key("rle", ALL, Moot),
    key("angle", ALL, Moot),
    key("dropout", ALL, Moot),
    key("auto_augment", ALL, Moot),
    key("erasing", ALL, Moot),
    key("crop_fraction", ALL, Moot),
    key("tracker", ALL, Moot),
];

/// As one word where the value would otherwise be lost or taken for a flag.
pub fn with_value(flag: &str, value: &str) -> Vec<String> {
    match value.is_empty() || value.starts_with('-') {
        true => vec![format!("{flag}={value}")],
        false => vec![flag.to_owned(), value.to_owned()],
    }
}

fn training_batch(entry: &Entry) -> Result<Vec<String>> {
    let size = match entry.value.parse::<f64>() {
        Ok(share) if share > 0.0 && share < 1.0 => {
            tracing::warn!("{entry} is taken as batch=-1, the largest that fits");
            "-1".to_owned()
        }
        Ok(count) => count.to_string(),
        Err(_) => entry.value.clone(),
    };
    Ok(with_value("--batch-size", &size))
}

fn device(entry: &Entry) -> Result<Vec<String>> {
    let ours = |name| match name {
        "cuda" | "mps" | "-1" => "gpu",
        other => str::trim_start_matches(other, "cuda:"),
    };
    Ok(with_value("--device", &entry.items().map(ours).collect::<Vec<_>>().join(",")))
}

fn freeze(entry: &Entry) -> Result<Vec<String>> {
    let mut layers: Vec<_> = entry.items().map(str::to_owned).collect();
    if layers.iter().any(|layer| layer.parse::<usize>().is_err()) {
        return Err(entry.fault("only whole layers can be frozen; use a count such as 10, or a list such as [0,1,2]"));
    }
    // To `--freeze`, one number is a count.
    if entry.is_list() && layers.len() == 1 {
        layers.extend_from_within(..);
    }
    Ok([vec!["--freeze".to_owned()], layers].concat())
}

fn cache(entry: &Entry) -> Result<Vec<String>> {
    // False is their default, and ours is to cache where that helps.
    let place = entry.switch().map_or(&*entry.value, |on| if on { "ram" } else { "off" });
    if place == "off" && entry.is_from_file() {
        return Ok(Vec::new());
    }
    Ok(with_value("--cache", &place.to_lowercase()))
}

fn multi_scale(entry: &Entry) -> Result<Vec<String>> {
    let share = entry.switch().map_or(&*entry.value, |on| if on { "0.5" } else { "0" });
    Ok(if share.parse() == Ok(0.0) { Vec::new() } else { with_value("--multi-scale", share) })
}

/// False asks for the one-to-one head. Earlier versions wrote it into every file, and meant nothing by it.
fn nms(entry: &Entry) -> Result<Vec<String>> {
    let wanted = entry.switch().ok_or_else(|| entry.fault("use True, False or None"))?;
    Ok(Vec::from_iter((!wanted && !entry.is_from_file()).then(|| "--nms-free".to_owned())))
}

fn exported_nms(entry: &Entry) -> Result<Vec<String>> {
    if entry.switch() == Some(true) { Ok(vec!["--nms".to_owned()]) } else { nms(entry) }
}

fn quantize(entry: &Entry) -> Result<Vec<String>> {
    match &*entry.value {
        "16" => Ok(vec!["--half".to_owned()]),
        "32" => Ok(Vec::new()),
        _ => Err(entry.fault("only 16 and 32 bits are supported; quantise an ONNX export with your runtime's tools")),
    }
}
