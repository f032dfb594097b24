//! The `export` subcommand.

use std::path::{Path, PathBuf};

use super::download::NetworkArgs;
use super::ignored::{self, Ignored};
use super::stdout::say;
use crate::checkpoint;
use crate::error::{Error, Result};
use crate::export::{self, Sides};
use crate::files::atomic;

#[derive(clap::Args)]
pub struct Args {
    /// .mpk files, YOLOv5 .pt files, or release names
    #[arg(long, value_name = "FILE", num_args = 1.., action = clap::ArgAction::Set, default_value = "yolov5s.pt")]
    weights: Vec<PathBuf>,
    /// What to write: onnx, safetensors or both [default: by the ending of --output, else onnx]
    #[arg(long, alias = "include", num_args = 1.., action = clap::ArgAction::Set)]
    format: Vec<String>,
    /// The ONNX input's side, or its height and width
    #[arg(long, aliases = ["img", "img-size"], value_name = "PIXELS", num_args = 1..=2, default_value = "640")]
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
    /// The file to write [default: the weights' name with the format's ending]
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    network: NetworkArgs,
    #[command(flatten)]
    ignored: Ignored<ignored::Export>,
}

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
    let whole = checkpoint.architecture(input.display())?;
    let model = whole.for_inference(false).unwrap_or(whole);
    let checkpoint::Checkpoint { spec, names, weights, .. } = checkpoint;
    let (bytes, contents) = match format {
        Format::Safetensors => (export::safetensors(&spec, &weights, &names)?, format!("{} tensors", weights.len())),
        Format::Onnx => {
            let sides = args.sides(model.graph.size_multiple());
            let shape = match sides {
                Sides::Fixed([batch, height, width]) => format!("input {batch}x3x{height}x{width}"),
                Sides::Dynamic => format!("input sides in multiples of {}", model.graph.size_multiple()),
            };
            (export::onnx(&model, &weights, &names, sides, args.opset)?, shape)
        }
    };
    if let Some(folder) = output.parent() {
        std::fs::create_dir_all(folder).map_err(|cause| Error::writing(output, cause))?;
    }
    atomic::replace(output, |out| out.write_all(&bytes))?;
    let classes = format!("{} {}", names.len(), if names.len() == 1 { "class" } else { "classes" });
    say!("Wrote {}: {:.1} MB, {classes}, {contents}", output.display(), bytes.len() as f64 / 1e6);
    Ok(())
}

impl Args {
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
        if self.dynamic && !formats.contains(&Format::Onnx) {
            return Err(Error::input("--dynamic applies only to ONNX; leave it out, or use --format onnx"));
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

    fn sides(&self, multiple: usize) -> Sides {
        if self.dynamic {
            return Sides::Dynamic;
        }
        let asked = [self.imgsz[0], self.imgsz[self.imgsz.len() - 1]].map(usize::from);
        let sides @ [height, width] = asked.map(|side| side.next_multiple_of(multiple));
        if sides != asked {
            tracing::warn!("--imgsz must be a multiple of {multiple} for this model; using {height} x {width}");
        }
        Sides::Fixed([self.batch_size.into(), height, width])
    }
}
