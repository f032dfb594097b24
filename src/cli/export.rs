//! The `export` subcommand.

use std::path::{Path, PathBuf};

use clap::ValueEnum;

use super::download::NetworkArgs;
use crate::error::{Error, Result};
use crate::export::{self, Sides};
use crate::types::atomic;
use crate::{checkpoint, model};

#[derive(clap::Args)]
pub struct Args {
    /// A .mpk file, a YOLOv5 .pt file, or a release name
    #[arg(long, value_name = "FILE", default_value = "yolov5s.pt")]
    weights: PathBuf,
    /// What to write [default: by the ending of --output, else onnx]
    #[arg(long, alias = "include", ignore_case = true)]
    format: Option<Format>,
    /// The ONNX input's side, or its height and width
    #[arg(long, aliases = ["img", "img-size"], value_name = "PIXELS", num_args = 1..=2, default_value = "640")]
    #[arg(action = clap::ArgAction::Set, value_parser = clap::value_parser!(u16).range(1..=16384))]
    imgsz: Vec<u16>,
    /// Leave the ONNX input's batch, height and width open
    #[arg(long)]
    dynamic: bool,
    /// The file to write [default: the weights' name with the format's ending]
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    network: NetworkArgs,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    Onnx,
    Safetensors,
}

impl Format {
    fn ending(self) -> &'static str {
        match self {
            Self::Onnx => "onnx",
            Self::Safetensors => "safetensors",
        }
    }
}

pub fn run(args: Args) -> Result<()> {
    let format = args.format()?;
    let input = super::weights::find(&args.weights, &args.network.network())?;
    let output = args.output(format, &input)?;
    let checkpoint::Checkpoint { spec, names, weights, .. } = checkpoint::load(&input)?;
    let graph = model::graph(&spec, input.display())?;
    model::check_weights(&graph, &weights, input.display())?;
    let (bytes, contents) = match format {
        Format::Safetensors => (export::safetensors(&spec, &weights, &names)?, format!("{} tensors", weights.len())),
        Format::Onnx => {
            let sides = args.sides(graph.size_multiple());
            let shape = match sides {
                Sides::Fixed([height, width]) => format!("input 1x3x{height}x{width}"),
                Sides::Dynamic => format!("input sides in multiples of {}", graph.size_multiple()),
            };
            (export::onnx(&graph, &weights, &names, sides)?, shape)
        }
    };
    if let Some(folder) = output.parent() {
        std::fs::create_dir_all(folder).map_err(|cause| Error::writing(&output, cause))?;
    }
    atomic::replace(&output, |out| out.write_all(&bytes))?;
    let classes = format!("{} {}", names.len(), if names.len() == 1 { "class" } else { "classes" });
    println!("Wrote {}: {:.1} MB, {classes}, {contents}", output.display(), bytes.len() as f64 / 1e6);
    Ok(())
}

impl Args {
    fn format(&self) -> Result<Format> {
        let path = self.output.as_deref().unwrap_or(Path::new(""));
        let ending = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        let implied = Format::from_str(&ending, false).ok();
        let format = self.format.or(implied).unwrap_or(Format::Onnx);
        // A checkpoint's ending is refused so that a slip cannot replace one.
        if implied.is_some_and(|implied| implied != format) || ["mpk", "pt"].contains(&&*ending) {
            let cure = format!("end it in .{}", format.ending());
            return Err(Error::input(format!("{}: this name belongs to another format; {cure}", path.display())));
        }
        if self.dynamic && format != Format::Onnx {
            return Err(Error::input("--dynamic applies only to ONNX; leave it out, or use --format onnx"));
        }
        Ok(format)
    }

    fn output(&self, format: Format, input: &Path) -> Result<PathBuf> {
        // Not beside `input`, which for a release lies in the cache.
        let default = self.weights.with_extension(format.ending());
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
        Sides::Fixed(sides)
    }
}
