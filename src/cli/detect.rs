//! The `detect` subcommand.

use std::path::PathBuf;
use std::time::Instant;

use super::ignored::{self, Ignored};
use super::inference::{InferenceFlags, fraction, positive};
use super::output::OutputArgs;
use crate::error::{Error, Result};
use crate::geometry::Size;
use crate::predict::{Detection, Detector, DetectorOptions, Frame, Run, Saving, Style, sources};

#[derive(clap::Args)]
pub struct Args {
    /// Images or videos: files, folders, patterns such as 'photos/**/*.jpg', or .txt lists of them
    #[arg(long, value_name = "PATH", required = true, num_args = 1..)]
    source: Vec<PathBuf>,
    #[command(flatten)]
    inference: InferenceFlags,
    /// The long side that images are scaled to, or a height and a width to fit into; use the size of training
    #[arg(long, aliases = ["img", "img-size"], value_name = "PIXELS", num_args = 1..=2, default_value = "640")]
    #[arg(action = clap::ArgAction::Set)]
    imgsz: Vec<usize>,
    /// The confidence that a detection must exceed
    #[arg(long, alias = "conf", value_name = "0..1", default_value_t = 0.25, value_parser = fraction)]
    conf_thres: f32,
    /// Of two boxes that overlap by more than this, the less confident is dropped
    #[arg(long, alias = "iou", value_name = "0..1", default_value_t = 0.45, value_parser = fraction)]
    iou_thres: f32,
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
    let files = sources::find(&args.source)?;
    Run::check(&files)?;
    let loaded = args.inference.load()?;
    tracing::info!("Device:  {}\nModel:   {}", loaded.device, loaded.description);
    let options = args.options(&loaded.names)?;
    let bounds = Size::new(args.imgsz[args.imgsz.len() - 1], args.imgsz[0]);
    let detector = Detector::new(loaded.model, loaded.names, &options, bounds)?;

    let saving = args.saving();
    let saves = saving.drawn.is_some() || saving.labels || saving.crops;
    let folder = saves.then(|| args.output.create("detect")).transpose()?;
    let run = Run {
        detector: &detector,
        folder: folder.as_ref(),
        saving,
        video_stride: args.vid_stride,
        threads: args.inference.threads(),
    };
    let start = Instant::now();
    let mut printer = Printer { json: args.json, ..Printer::default() };
    run.over(&files, &mut |frame| match frame {
        Ok(frame) => printer.frame(&frame),
        Err(error) if files.len() == 1 && printer.frames == 0 => Err(error),
        Err(error) => printer.skip(&error),
    })?;
    printer.finish(start.elapsed().as_secs_f64(), args.max_det)?;
    if let Some(folder) = &folder {
        tracing::info!("Results are in {}", folder.path().display());
    }
    Ok(())
}

impl Args {
    fn options(&self, names: &[String]) -> Result<DetectorOptions> {
        let class = |text: &String| {
            text.trim().parse().ok().or_else(|| names.iter().position(|name| name == text.trim())).ok_or_else(|| {
                Error::input(format!("--classes {text}: the model has no such class; it has {}", names.join(", ")))
            })
        };
        Ok(DetectorOptions {
            conf_thres: self.conf_thres,
            iou_thres: self.iou_thres,
            max_det: self.max_det,
            classes: self.classes.iter().map(class).collect::<Result<_>>()?,
            agnostic_nms: self.agnostic_nms,
            augment: self.inference.augment,
            ..DetectorOptions::default()
        })
    }

    fn saving(&self) -> Saving {
        let Self { line_thickness, hide_labels, hide_conf, .. } = *self;
        Saving {
            drawn: (!self.nosave).then_some(Style { line_thickness, hide_labels, hide_conf }),
            labels: self.save_txt || self.save_conf,
            confidences: self.save_conf,
            crops: self.save_crop,
        }
    }
}

/// Logs a line per image. With `json` it also writes stdout as it goes, since a long video should not pile up in memory.
#[derive(Default)]
struct Printer {
    json: bool,
    frames: usize,
    detections: usize,
    skipped: Vec<String>,
    /// Frames of which a result could not be saved.
    unsaved: usize,
    /// Frames that had more detections than --max-det, and the first of them.
    capped: usize,
    first_capped: String,
}

#[derive(serde::Serialize)]
struct Entry<'a> {
    path: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    frame: Option<usize>,
    width: usize,
    height: usize,
    detections: &'a [Detection],
}

impl Printer {
    fn frame(&mut self, frame: &Frame) -> Result<()> {
        let (path, detections) = (frame.path.to_string_lossy(), &frame.detections);
        let place = frame.number.map(|number| format!(", frame {number}")).unwrap_or_default();
        tracing::info!("{path}{place}: {}", count_by_class(detections));
        let (width, height) = (frame.size.width, frame.size.height);
        let entry = Entry { path: &path, frame: frame.number, width, height, detections };
        self.print(if self.frames == 0 { "{\"images\": [\n" } else { ",\n" }, &entry, "")?;
        self.frames += 1;
        self.detections += detections.len();
        self.capped += usize::from(frame.capped);
        if frame.capped && self.capped == 1 {
            self.first_capped = format!("{path}{place}");
        }
        self.unsaved += usize::from(frame.unsaved.is_some());
        frame.unsaved.as_ref().map_or(Ok(()), |reason| self.skip(reason))
    }

    fn skip(&mut self, reason: &Error) -> Result<()> {
        tracing::warn!("skipped {reason}");
        self.skipped.push(reason.to_string());
        Ok(())
    }

    fn finish(&self, seconds: f64, max_det: usize) -> Result<()> {
        let Self { frames, detections, .. } = *self;
        if frames == 0 {
            return Err(Error::input("--source: none of its files could be read; check that they open elsewhere"));
        }
        self.print("\n], \"skipped\": ", &self.skipped, "}\n")?;
        let (each, skipped) = (1000.0 * seconds / frames as f64, self.skipped.len());
        tracing::info!("Images: {frames}, detections: {detections}, skipped files: {skipped}; {each:.1} ms per image");
        if detections == 0 {
            tracing::info!("Nothing was found. Set --imgsz to the size used in training, or lower --conf-thres.");
        }
        if self.capped > 0 {
            let (capped, first) = (self.capped, &self.first_capped);
            tracing::warn!(
                "--max-det {max_det} cut off detections in {capped} of {frames} images, such as {first}; raise it to get all"
            );
        }
        if self.unsaved == frames {
            return Err(Error::failed("no image's results could be saved whole, for the reasons above"));
        }
        Ok(())
    }

    fn print(&self, before: &str, value: &impl serde::Serialize, after: &str) -> Result<()> {
        if !self.json {
            return Ok(());
        }
        super::stdout::json_part(serde_json::to_string(value).map(|text| format!("{before}{text}{after}")))
    }
}

/// `2 person, 1 dog`, in the order of the classes.
fn count_by_class(detections: &[Detection]) -> String {
    let mut sorted: Vec<&Detection> = detections.iter().collect();
    sorted.sort_by_key(|found| found.class);
    let groups = sorted.chunk_by(|a, b| a.class == b.class);
    let counts: Vec<String> = groups.map(|group| format!("{} {}", group.len(), group[0].name)).collect();
    if counts.is_empty() { "nothing".into() } else { counts.join(", ") }
}
