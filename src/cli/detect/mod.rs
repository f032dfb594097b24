//! The `detect` subcommand.

mod printer;

use std::io::BufRead;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::ignored::{self, Ignored};
use super::inference::{InferenceFlags, Loaded, Threshold, fraction, positive};
use super::output::OutputArgs;
use crate::error::{Error, Result};
use crate::geometry::Size;
use crate::predict::sources::Source;
use crate::predict::{Detector, DetectorOptions, Run, Saving, Style};
use crate::report::some_of;
use printer::{Json, Printer};

#[derive(clap::Args)]
pub struct Args {
    /// Images or videos: files, folders, patterns such as 'photos/**/*.jpg', or .txt lists of them. Or a camera's
    /// number, a stream's address, or - to answer each path on standard input with a line of JSON
    #[arg(long, value_name = "PATH", required = true, num_args = 1..)]
    source: Vec<PathBuf>,
    #[command(flatten)]
    inference: InferenceFlags,
    /// The long side that images are scaled to, or a height and a width to fit into [default: the model's own, else 640]
    #[arg(long, aliases = ["img", "img-size"], value_name = "PIXELS", num_args = 1..=2)]
    #[arg(action = clap::ArgAction::Set)]
    imgsz: Vec<usize>,
    /// The confidence that a detection must exceed; `best` is the one that training found for this model
    #[arg(long, alias = "conf", value_name = "0..1|best", default_value = "0.25")]
    conf_thres: Threshold,
    /// Of two boxes that overlap by more than this, the less confident is dropped [default: 0.45; 0.7 for Ultralytics'
    /// models]
    #[arg(long, alias = "iou", value_name = "0..1", value_parser = fraction)]
    iou_thres: Option<f32>,
    /// The most detections per image
    #[arg(long, value_name = "N", default_value_t = 1000, value_parser = positive)]
    max_det: usize,
    /// Keep only these classes, by index or name
    #[arg(long, value_name = "CLASS", num_args = 1.., value_delimiter = ',')]
    classes: Vec<String>,
    /// Drop overlapping boxes across classes too
    #[arg(long)]
    agnostic_nms: bool,
    /// Take every Nth frame of a video
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = positive)]
    vid_stride: usize,
    /// Show the drawn pictures in a window, through ffplay
    #[arg(long)]
    view_img: bool,
    /// Print the detections to stdout as JSON
    #[arg(long)]
    json: bool,
    /// Write labels/STEM.txt, as YOLO label rows
    #[arg(long)]
    save_txt: bool,
    /// End each of those rows with the confidence
    #[arg(long)]
    save_conf: bool,
    /// Cut each detection out, to crops/CLASS/
    #[arg(long)]
    save_crop: bool,
    /// Do not save the drawn pictures and videos
    #[arg(long)]
    nosave: bool,
    /// Draw boxes without captions
    #[arg(long)]
    hide_labels: bool,
    /// Leave the confidence out of the captions
    #[arg(long)]
    hide_conf: bool,
    /// The width of the boxes' lines; captions grow with it
    #[arg(long, value_name = "PIXELS", default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..=100))]
    line_thickness: u32,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    ignored: Ignored<ignored::Detect>,
}

pub fn run(args: Args) -> Result<()> {
    args.ignored.warn();
    let source = Source::of(&args.source)?;
    let loaded = args.inference.load()?;
    let bounds = match args.imgsz[..] {
        [height, width] => Size::new(width, height),
        _ => Size::square(args.imgsz.first().copied().unwrap_or_else(|| loaded.imgsz())),
    };
    let side = bounds.width.max(bounds.height);
    tracing::info!("Device:  {}\nModel:   {}", loaded.device, loaded.describe(side));
    let (options, advice) = (args.options(&loaded)?, args.advice(&loaded, side)?);
    let detector = Detector::new(loaded.model, loaded.names, loaded.rules, &options, bounds)?;

    let saving = args.saving();
    let saves = saving.drawn || saving.labels || saving.crops;
    let folder = saves.then(|| args.output.create("detect")).transpose()?;
    let Args { line_thickness, hide_labels, hide_conf, .. } = args;
    let run = Run {
        detector: &detector,
        folder: folder.as_ref(),
        saving,
        style: Style { line_thickness, hide_labels, hide_conf },
        view: args.view_img,
        video_stride: args.vid_stride,
        threads: args.inference.threads(),
    };
    let json = if args.json { Json::Document } else { Json::None };
    let mut printer = Printer::new(if matches!(source, Source::StandardInput) { Json::Lines } else { json });
    let end = feed(&run, &source, &mut printer)?;
    printer.finish(args.max_det, &advice)?;
    if let Some(folder) = &folder {
        tracing::info!("Results are in {}", folder.path().display());
    }
    end
}

/// The inner error is that of a stream that broke off, after frames that are still to be accounted for.
fn feed(run: &Run, source: &Source, printer: &mut Printer) -> Result<Result<()>> {
    match source {
        Source::Files(files) => run.over(files, &mut |frame| match frame {
            Err(error) if files.len() == 1 && printer.frames() == 0 => Err(error),
            other => printer.take(other),
        })?,
        Source::StandardInput => {
            let path = |line: std::io::Result<Vec<u8>>| {
                let line = line.map_err(|cause| Error::input(format!("cannot read standard input: {cause}")))?;
                // PowerShell starts a pipe with a byte order mark, and Windows' "Copy as path" adds the quotes.
                let line = String::from_utf8_lossy(&line);
                Ok(line.trim_start_matches('\u{feff}').trim_end_matches('\r').trim_matches('"').into())
            };
            let paths = std::io::stdin().lock().split(b'\n').map(path);
            run.one_by_one(paths, &mut |path, frame| printer.answer(path, frame))?;
        }
        Source::Live(stream) => {
            tracing::info!("Reading {stream}. Ctrl-C ends it.");
            match run.live(stream, stop_on_request(), &mut |frame| printer.take(frame)) {
                Err(error) if printer.frames() > 0 => return Ok(Err(printer.broken_off(error))),
                other => other?,
            }
        }
    }
    Ok(Ok(()))
}

/// Ctrl-C is how a stream ends, so the video and the JSON are completed first.
fn stop_on_request() -> &'static AtomicBool {
    static STOP: AtomicBool = AtomicBool::new(false);
    let install = || ctrlc::set_handler(|| STOP.store(true, Relaxed));
    if let Err(cause) = super::train::signals::keeping_ignored_signals(install) {
        tracing::warn!("Ctrl-C will not complete the results: {cause}");
    }
    &STOP
}

impl Args {
    fn options(&self, loaded: &Loaded) -> Result<DetectorOptions> {
        let (names, usual) = (&loaded.names, loaded.detector_options());
        let class = |text: &String| {
            text.trim().parse().ok().or_else(|| names.iter().position(|name| name == text.trim())).ok_or_else(|| {
                Error::input(format!("--classes {text}: the model has no such class; it has {}", names.join(", ")))
            })
        };
        Ok(DetectorOptions {
            conf_thres: loaded.threshold(self.conf_thres)?,
            iou_thres: self.iou_thres.unwrap_or(usual.iou_thres),
            max_det: self.max_det,
            classes: self.classes.iter().map(class).collect::<Result<_>>()?,
            agnostic_nms: self.agnostic_nms,
            augment: self.inference.augment,
            ..usual
        })
    }

    /// What to try if nothing is found.
    fn advice(&self, loaded: &Loaded, imgsz: usize) -> Result<String> {
        let threshold = loaded.threshold(self.conf_thres)?;
        let cure = match (loaded.usage.imgsz, loaded.usage.conf_thres) {
            (Some(own), _) if own != imgsz => format!("It was trained at --imgsz {own}; try that."),
            (_, Some(best)) if best < threshold => format!("Try --conf-thres best, which is {best}."),
            (Some(_), _) => "Try a lower --conf-thres.".into(),
            (None, _) => "Set --imgsz to the size used in training, or lower --conf-thres.".into(),
        };
        Ok(format!("The model knows {}. {cure}", some_of(loaded.names.iter())))
    }

    fn saving(&self) -> Saving {
        Saving {
            drawn: !self.nosave,
            labels: self.save_txt || self.save_conf,
            confidences: self.save_conf,
            crops: self.save_crop,
        }
    }
}
