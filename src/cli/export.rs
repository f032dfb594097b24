//! The `export` subcommand.

use std::path::{Path, PathBuf};

use super::download::NetworkArgs;
use super::ignored::{self, Ignored};
use super::inference::{Threshold, fraction};
use super::stdout::say;
use crate::checkpoint::{self, Checkpoint};
use crate::error::{Error, Result};
use crate::export::{self, Nms, Options, Sides, Target, ultralytics};
use crate::families;
use crate::files::atomic;
use crate::metrics::Rules;
use crate::predict::{self, Deployed, DetectorOptions};
use crate::report::counted;

#[derive(clap::Args)]
pub struct Args {
    /// .mpk files, .pt files, or release names
    #[arg(long, value_name = "FILE", num_args = 1.., action = clap::ArgAction::Set, default_value = "yolov5s.pt")]
    weights: Vec<PathBuf>,
    /// What to write: onnx, safetensors or both [default: by the ending of --output, else onnx]
    #[arg(long, alias = "include", num_args = 1.., action = clap::ArgAction::Set)]
    format: Vec<String>,
    /// The ONNX input's side, or its height and width [default: 640 for YOLOv5, else the model's own]
    #[arg(long, aliases = ["img", "img-size"], value_name = "PIXELS", num_args = 1..=2)]
    #[arg(action = clap::ArgAction::Set, value_parser = clap::value_parser!(u16).range(1..=16384))]
    imgsz: Vec<u16>,
    /// The images in the ONNX input
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    batch_size: u16,
    /// The ONNX operator set, from 11 to 20
    #[arg(long, value_name = "N", default_value_t = export::DEFAULT_OPSET)]
    #[arg(value_parser = clap::value_parser!(i64).range(export::OPSETS))]
    opset: i64,
    /// Leave the ONNX input's batch, height and width open
    #[arg(long)]
    dynamic: bool,
    /// The ONNX network in float16; its input and output stay float32
    #[arg(long)]
    half: bool,
    /// Put NMS into the ONNX graph, which then gives rows of x1, y1, x2, y2, confidence and class
    #[arg(long)]
    nms: bool,
    /// Take YOLO26's one-to-one head, which gives such rows without NMS
    #[arg(long, conflicts_with = "nms")]
    nms_free: bool,
    /// With --nms: the confidence that a detection must exceed [default: 0.25]
    #[arg(long, alias = "conf", value_name = "0..1|best")]
    conf_thres: Option<Threshold>,
    /// With --nms: the overlap at which the less confident box is dropped [default: as in `detect`]
    #[arg(long, alias = "iou", value_name = "0..1", value_parser = fraction)]
    iou_thres: Option<f32>,
    /// With --nms: the rows for each image [default: 300]
    #[arg(long, alias = "topk-all", value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    max_det: Option<u16>,
    /// With --nms: drop overlapping boxes across classes too
    #[arg(long)]
    agnostic_nms: bool,
    /// The file to write [default: the weights' name with the format's ending]
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    network: NetworkArgs,
    #[command(flatten)]
    ignored: Ignored<ignored::Export>,
}

const USUAL_MAX_DET: u16 = 300;

/// YOLOv5's other formats. Each is made by another framework, which reads the ONNX file.
const FOREIGN_FORMATS: [&str; 10] =
    ["torchscript", "openvino", "engine", "coreml", "saved_model", "pb", "tflite", "edgetpu", "tfjs", "paddle"];

#[derive(Clone, Copy, PartialEq)]
enum Format {
    Onnx,
    Safetensors,
}

impl Format {
    fn named(name: &str) -> Option<Self> {
        [Self::Onnx, Self::Safetensors].into_iter().find(|format| name.eq_ignore_ascii_case(format.ending()))
    }

    fn ending(self) -> &'static str {
        match self {
            Self::Onnx => "onnx",
            Self::Safetensors => "safetensors",
        }
    }
}

pub fn run(args: Args) -> Result<()> {
    args.ignored.warn();
    args.warn_of_unused();
    let formats = args.formats()?;
    let mut jobs: Vec<(PathBuf, Format, PathBuf)> = Vec::new();
    for argument in &args.weights {
        let input = super::weights::find(argument, &args.network.network())?;
        for &format in &formats {
            let output = args.output(format, argument, &input)?;
            if jobs.iter().any(|(.., taken)| *taken == output) {
                let cure = "export one at a time, each with its own --output";
                return Err(Error::input(format!("{}: two exports would have this name; {cure}", output.display())));
            }
            jobs.push((input.clone(), format, output));
        }
    }
    jobs.iter().try_for_each(|(input, format, output)| write(&args, input, *format, output))
}

fn write(args: &Args, input: &Path, format: Format, output: &Path) -> Result<()> {
    let checkpoint = checkpoint::load(input)?;
    let (bytes, contents) = match format {
        Format::Onnx => onnx(args, &checkpoint, input)?,
        Format::Safetensors => safetensors(&checkpoint, input, output)?,
    };
    save(output, &bytes)?;
    let classes = counted(checkpoint.names.len(), "class");
    say!("Wrote {}: {:.1} MB, {classes}, {contents}", output.display(), bytes.len() as f64 / 1e6);
    Ok(())
}

fn save(path: &Path, bytes: &[u8]) -> Result<()> {
    path.parent().map_or(Ok(()), std::fs::create_dir_all).map_err(|cause| Error::writing(path, cause))?;
    atomic::replace(path, |out| out.write_all(bytes))
}

/// The file's bytes, and its interface in words.
fn onnx(args: &Args, checkpoint: &Checkpoint, input: &Path) -> Result<(Vec<u8>, String)> {
    let model = predict::for_inference(checkpoint, input, args.nms_free)?;
    let usual = DetectorOptions::suiting(families::recipe(&checkpoint.spec).rules, &model.usage);
    let nms = args.nms.then(|| {
        Ok::<_, Error>(Nms {
            conf: args.conf_thres.map_or(Ok(usual.conf_thres), |given| given.of(&model.usage, input))?,
            iou: args.iou_thres.unwrap_or(usual.iou_thres),
            max_det: args.max_det.unwrap_or(USUAL_MAX_DET).into(),
            agnostic: args.agnostic_nms,
        })
    });
    let (nms, usual_size @ [height, width]) = (nms.transpose()?, args.size(&model, usual.imgsz));
    let (sides, mut contents) = match usize::from(args.batch_size) {
        _ if args.dynamic => {
            (Sides::Dynamic, format!("input sides in multiples of {}", model.architecture.graph.size_multiple()))
        }
        batch => (Sides::Fixed([batch, height, width]), format!("input {batch}x3x{height}x{width}")),
    };
    if let Some(Nms { conf, iou, max_det, .. }) = nms {
        contents += &format!(", NMS at confidence {conf} and IoU {iou}, for up to {}", counted(max_det, "detection"));
    }
    contents += if model.nms_free { ", the one-to-one head" } else { "" };
    contents += if args.half { ", float16" } else { "" };
    let options = Options { sides, usual_size, opset: args.opset, half: args.half, nms };
    Ok((export::onnx(&model.architecture, &checkpoint.weights, &checkpoint.names, options)?, contents))
}

/// The file's bytes, and what it holds in words. A description for Ultralytics is saved beside `output`.
fn safetensors(checkpoint: &Checkpoint, input: &Path, output: &Path) -> Result<(Vec<u8>, String)> {
    let (model, rules) = (checkpoint.architecture(input.display())?, families::recipe(&checkpoint.spec).rules);
    let mut contents = counted(checkpoint.weights.len(), "tensor");
    let target = match rules {
        Rules::Yolov5 => Target::Yolov5,
        Rules::Ultralytics => {
            let path = output.with_extension("yaml");
            let is_ours = || std::fs::read(&path).is_ok_and(|old| old.starts_with(ultralytics::HEADER.as_bytes()));
            if path == output || (path.exists() && !is_ours()) {
                let what = "the model's description would replace this file; name another --output";
                return Err(Error::input(format!("{}: {what}", path.display())));
            }
            save(&path, ultralytics::yaml(&model).as_bytes())?;
            contents += &format!(", described in {}", path.display());
            Target::Ultralytics { imgsz: DetectorOptions::suiting(rules, &checkpoint.usage).imgsz }
        }
    };
    Ok((export::safetensors(&model, &checkpoint.weights, &checkpoint.names, target)?, contents))
}

impl Args {
    fn warn_of_unused(&self) {
        let of_nms = [
            ("conf-thres", self.conf_thres.is_some()),
            ("iou-thres", self.iou_thres.is_some()),
            ("max-det", self.max_det.is_some()),
            ("agnostic-nms", self.agnostic_nms),
        ];
        for (flag, _) in of_nms.iter().filter(|&&(_, given)| given && !self.nms) {
            tracing::warn!("--{flag} is ignored: it applies only with --nms");
        }
    }

    fn formats(&self) -> Result<Vec<Format>> {
        let (mut formats, mut unmade) = (Vec::new(), Vec::new());
        for name in &self.format {
            match Format::named(name) {
                Some(format) if formats.contains(&format) => {}
                Some(format) => formats.push(format),
                None if FOREIGN_FORMATS.contains(&name.to_lowercase().as_str()) => unmade.push(name.as_str()),
                None => {
                    return Err(Error::input(format!(
                        "--format {name}: no such format; choose from onnx, safetensors"
                    )));
                }
            }
        }
        if !unmade.is_empty() {
            let why = format!("{} is not written, since only its own framework can do that", unmade.join(", "));
            if formats.is_empty() {
                return Err(Error::input(format!("{why}; choose from onnx, safetensors, and convert that")));
            }
            tracing::warn!("{why}; convert the exported file with that");
        }
        let path = self.output.as_deref().unwrap_or(Path::new(""));
        let ending = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        let implied = Format::named(&ending);
        if formats.is_empty() {
            formats.push(implied.unwrap_or(Format::Onnx));
        }
        // A checkpoint's ending is refused so that a slip cannot replace one.
        let is_wrong = |format: &&Format| implied.is_some_and(|it| it != **format) || ["mpk", "pt"].contains(&&*ending);
        if let Some(format) = formats.iter().find(is_wrong) {
            let cure = format!("end it in .{}", format.ending());
            return Err(Error::input(format!("{}: this name belongs to another format; {cure}", path.display())));
        }
        let for_onnx = [("dynamic", self.dynamic), ("half", self.half), ("nms", self.nms), ("nms-free", self.nms_free)];
        if let Some((flag, _)) = for_onnx.iter().find(|&&(_, given)| given && !formats.contains(&Format::Onnx)) {
            return Err(Error::input(format!("--{flag} applies only to ONNX; leave it out, or use --format onnx")));
        }
        Ok(formats)
    }

    fn output(&self, format: Format, argument: &Path, input: &Path) -> Result<PathBuf> {
        // Not beside `input`, which for a release lies in the cache.
        let default = argument.with_extension(format.ending());
        let is_folder = |path: &Path| path.is_dir() || path.to_string_lossy().ends_with(std::path::is_separator);
        let output = match &self.output {
            Some(folder) if is_folder(folder) => folder.join(default.file_name().unwrap_or_default()),
            Some(file) => file.clone(),
            None => default,
        };
        if output.canonicalize().is_ok_and(|output| input.canonicalize().is_ok_and(|input| input == output)) {
            return Err(Error::input(format!(
                "{}: this is the weights file itself; name another --output",
                output.display()
            )));
        }
        Ok(output)
    }

    /// The ONNX input's height and width, for a model that was trained at the size `own`.
    fn size(&self, model: &Deployed, own: usize) -> [usize; 2] {
        let asked = match (self.imgsz.first(), self.imgsz.last()) {
            (Some(&height), Some(&width)) => [height.into(), width.into()],
            // Scripts rely on the size that YOLOv5's exports have always had.
            _ if model.architecture.family().name() == "yolov5" => {
                let usual = DetectorOptions::default().imgsz;
                if own != usual && !self.dynamic {
                    tracing::warn!(
                        "the model was trained at {own} px, and may find little at the default of {usual}; export it \
                         with --imgsz {own}"
                    );
                }
                [usual; 2]
            }
            _ => [own; 2],
        };
        let multiple = model.architecture.graph.size_multiple();
        let sides @ [height, width] = asked.map(|side| side.next_multiple_of(multiple));
        if sides != asked && !self.dynamic {
            tracing::warn!("--imgsz must be a multiple of {multiple} for this model; using {height} x {width}");
        }
        sides
    }
}
