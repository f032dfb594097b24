//! The `bench` subcommand.

mod host;
mod report;
mod step;

use std::path::PathBuf;

use super::devices::DeviceFlags;
use crate::compute::Compute;
use crate::error::{Error, Result};
use crate::families::{Architecture, load_spec};
use report::Report;

#[derive(clap::Args)]
pub struct Args {
    /// The model: a built-in name or a YAML file
    #[arg(long, default_value = "yolov5s")]
    cfg: PathBuf,
    /// Images in a batch
    #[arg(long, alias = "batch", default_value_t = 16, value_parser = clap::value_parser!(u16).range(1..=4096))]
    batch_size: u16,
    /// The side of an image, in pixels
    #[arg(long, aliases = ["img", "img-size"], default_value_t = 640, value_parser = clap::value_parser!(u16).range(64..=8192))]
    imgsz: u16,
    /// The dataset that the loader is timed on. The default has small pictures, which load faster than photos
    #[arg(long, default_value = crate::data::DEMO)]
    data: PathBuf,
    #[command(flatten)]
    device: DeviceFlags,
    /// Time f32 instead of mixed precision
    #[arg(long)]
    no_amp: bool,
    /// Time the kernels for GPUs without matrix units
    #[arg(long)]
    no_matrix: bool,
    /// First search for each convolution's fastest tile, and save the choices for this device
    #[arg(long)]
    tune: bool,
    /// Time only these parts [default: all but burn]
    #[arg(long, value_enum, value_delimiter = ',')]
    only: Vec<Part>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    /// The training step as a whole
    Step,
    /// The step by phase and by convolution
    Layers,
    /// Decoding and augmentation
    Loader,
    /// Inference on all cores, as validation runs it
    Cpu,
    /// The training step with Burn's own kernels, as a baseline
    Burn,
}

impl Args {
    fn wants(&self, part: Part) -> bool {
        (self.only.is_empty() && part != Part::Burn) || self.only.contains(&part)
    }
}

pub fn run(args: Args) -> Result<()> {
    let model = Architecture::build(&load_spec(&args.cfg)?, args.cfg.display())?;
    let graph = &model.graph;
    let side = usize::from(args.imgsz).next_multiple_of(graph.size_multiple());
    let mut report = Report::new(args.cfg.display().to_string(), args.batch_size.into(), side);
    if args.tune || args.wants(Part::Step) || args.wants(Part::Layers) || args.wants(Part::Burn) {
        match args.device.open()? {
            Compute::Gpu(card) => step::measure(&args, &card, &model, &mut report)?,
            Compute::Cpu if args.tune => {
                return Err(Error::input("--tune needs a GPU; choose one with --device, from `yolotrain devices`"));
            }
            Compute::Cpu => tracing::info!("Without a GPU, the training step is not timed"),
        }
    }
    if args.wants(Part::Loader) {
        report.data = Some(args.data.display().to_string());
        [report.loader, report.cached_loader] = host::loader(&args.data, graph, report.batch_size, side)?.map(Some);
    }
    if args.wants(Part::Cpu) {
        report.cpu_inference = Some(host::inference(&model, side)?);
    }
    if args.json {
        super::stdout::json(&serde_json::json!(report))?;
    } else {
        super::stdout::text(report.to_string().trim_end());
    }
    if report.passed() {
        return Ok(());
    }
    Err(Error::failed("a kernel differs from its twin; update the GPU's driver, and report this output"))
}
