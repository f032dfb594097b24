//! The `label` subcommand.

use std::path::{Path, PathBuf};

use super::inference::{InferenceFlags, Threshold, fraction, positive};
use super::stdout::say;
use crate::data::is_image;
use crate::error::{Error, Result};
use crate::files::atomic;
use crate::geometry::Size;
use crate::predict::prelabel::{CLASSES, CVAT, Prelabels, Standing};
use crate::predict::{Detector, DetectorOptions, Frame, Run, sources};
use crate::report::{Bar, counted, some_of};

const REVIEW: &str = "review.log";
/// How many photos of each list are printed.
const SHOWN: usize = 10;

#[derive(clap::Args)]
pub struct Args {
    /// The photos: a folder, files, a pattern or a .txt list
    #[arg(long, value_name = "PATH", required = true, num_args = 1..)]
    source: Vec<PathBuf>,
    /// The folder for the label files, which may be the photos' own. No label there is replaced
    #[arg(long, value_name = "FOLDER")]
    output: PathBuf,
    #[command(flatten)]
    inference: InferenceFlags,
    /// The long side that photos are scaled to [default: the model's own, else 640]
    #[arg(long, aliases = ["img", "img-size"], value_name = "PIXELS")]
    imgsz: Option<usize>,
    /// The confidence that a box must exceed [default: the model's best, else 0.25]
    #[arg(long, alias = "conf", value_name = "0..1|best")]
    conf_thres: Option<Threshold>,
    /// Of two boxes that overlap by more than this, the less confident is dropped [default: as in `detect`]
    #[arg(long, alias = "iou", value_name = "0..1", value_parser = fraction)]
    iou_thres: Option<f32>,
    /// The most boxes per photo
    #[arg(long, value_name = "N", default_value_t = 1000, value_parser = positive)]
    max_det: usize,
}

/// What became of the photos.
#[derive(Default)]
struct Tally {
    boxes: usize,
    /// Each photo that got a label, with the confidence that is nearest to the threshold, on either side of it.
    labelled: Vec<(f32, PathBuf)>,
    empty: Vec<PathBuf>,
    capped: Vec<PathBuf>,
    unreadable: usize,
}

pub fn run(args: Args) -> Result<()> {
    let (base, photos) = args.photos()?;
    let loaded = args.inference.load()?;
    let prelabels = Prelabels::plan(&args.output, &base, &photos, &loaded.names)?;
    let standings = prelabels.standings();
    let with = |wanted| standings.iter().filter(move |&&(_, standing)| standing == wanted).map(|&(photo, _)| photo);
    let new: Vec<PathBuf> = with(Standing::New).map(PathBuf::from).collect();

    let (imgsz, usual) = (args.imgsz.unwrap_or_else(|| loaded.imgsz()), loaded.detector_options());
    let threshold = match args.conf_thres {
        Some(given) => loaded.threshold(given)?,
        None => loaded.usage.conf_thres.unwrap_or(usual.conf_thres),
    };
    tracing::info!("Device:  {}\nModel:   {}", loaded.device, loaded.describe(imgsz));
    // Near misses are not written, but they make a photo doubtful.
    let (conf_thres, iou_thres) = (threshold / 2.0, args.iou_thres.unwrap_or(usual.iou_thres));
    let options =
        DetectorOptions { conf_thres, iou_thres, max_det: args.max_det, augment: args.inference.augment, ..usual };
    let detector = Detector::new(loaded.model, loaded.names, loaded.rules, &options, Size::square(imgsz))?;

    prelabels.begin()?;
    let (mut tally, bar) = (Tally::default(), Bar::new("labelling"));
    Run::plain(&detector, args.inference.threads()).over(&new, &mut |frame| {
        bar.set(tally.labelled.len() + tally.empty.len() + tally.unreadable + 1, new.len());
        match frame {
            Ok(frame) => return tally.add(&frame, threshold, &prelabels),
            Err(error) => tracing::warn!("skipped {error}"),
        }
        tally.unreadable += 1;
        Ok(())
    })?;
    drop(bar);
    let ambiguous: Vec<_> = with(Standing::Ambiguous).map(Path::display).collect();
    if !ambiguous.is_empty() {
        let photos = some_of(ambiguous.iter());
        tracing::warn!("skipped {photos}: each would share its label's name with another file; rename them");
    }
    if tally.unreadable + ambiguous.len() == photos.len() {
        return Err(Error::input("--source: none of its photos could be labelled, for the reasons above"));
    }
    prelabels.pack_for_cvat()?;
    tally.report(&args, threshold, with(Standing::Labelled).count())
}

impl Args {
    /// The folder that the photos are under, and the photos. All are absolute.
    fn photos(&self) -> Result<(PathBuf, Vec<PathBuf>)> {
        let (photos, videos): (Vec<_>, Vec<_>) = sources::find(&self.source)?.into_iter().partition(|it| is_image(it));
        let cure = "cut them into pictures first, as `ffmpeg -i clip.mp4 -r 1 frame%04d.jpg` does";
        match (photos.is_empty(), videos.len()) {
            (true, _) => return Err(Error::input(format!("--source: it has only videos; {cure}"))),
            (false, 0) => {}
            (false, count) => tracing::warn!("skipped {}; {cure}", counted(count, "video")),
        }
        // A photo that is a link keeps its own name.
        let real = |folder: &Path| {
            let folder = if folder.as_os_str().is_empty() { Path::new(".") } else { folder };
            folder.canonicalize().map_err(|cause| Error::reading(folder, cause))
        };
        let whole =
            |photo: &PathBuf| Ok(real(photo.parent().unwrap_or(photo))?.join(photo.file_name().unwrap_or_default()));
        let mut photos = photos.iter().map(whole).collect::<Result<Vec<_>>>()?;
        photos.sort();
        photos.dedup();
        let start = match &self.source[..] {
            [folder] if folder.is_dir() => real(folder)?,
            _ => photos[0].with_file_name(""),
        };
        match start.ancestors().find(|base| photos.iter().all(|photo| photo.starts_with(base))) {
            Some(base) => Ok((base.into(), photos)),
            None => Err(Error::input("--source: its photos are on several drives; label one folder at a time")),
        }
    }
}

impl Tally {
    fn add(&mut self, frame: &Frame, threshold: f32, prelabels: &Prelabels) -> Result<()> {
        let all = &frame.detections;
        let sure = &all[..all.partition_point(|found| found.confidence > threshold)];
        if frame.capped && sure.len() == all.len() {
            self.capped.push(frame.path.into());
        }
        // One that lies wholly in the padding has no area left, and is no label.
        let has_area = |found: &&crate::Detection| found.xyxy[2] > found.xyxy[0] && found.xyxy[3] > found.xyxy[1];
        let sure: Vec<_> = sure.iter().filter(has_area).cloned().collect();
        prelabels.write(frame.path, &sure, frame.size)?;
        self.boxes += sure.len();
        let confidences = all.iter().map(|found| found.confidence);
        match confidences.min_by(|a, b| (a - threshold).abs().total_cmp(&(b - threshold).abs())) {
            Some(nearest) if !sure.is_empty() => self.labelled.push((nearest, frame.path.into())),
            _ => self.empty.push(frame.path.into()),
        }
        Ok(())
    }

    fn report(mut self, args: &Args, threshold: f32, kept: usize) -> Result<()> {
        if !self.capped.is_empty() {
            let photos = some_of(self.capped.iter().map(|photo| photo.display()));
            tracing::warn!("--max-det {} cut off boxes in {photos}; remove those labels and raise it", args.max_det);
        }
        self.labelled.sort_by(|a, b| (a.0 - threshold).abs().total_cmp(&(b.0 - threshold).abs()));
        let (path, folder) = (args.output.join(REVIEW), args.output.display());
        say!(
            "Model-labelled {} with {} over confidence {threshold}, in {folder}.",
            counted(self.labelled.len(), "photo"),
            counted(self.boxes, "box")
        );
        if kept > 0 {
            say!("Kept the labels that were there for {}.", counted(kept, "photo"));
        }
        let lists = self.lists(threshold, usize::MAX);
        if !lists.is_empty() {
            // An earlier run's list may not have been worked through.
            let earlier = std::fs::read(&path).unwrap_or_default();
            atomic::replace(&path, |out| out.write_all(lists.as_bytes()).and(out.write_all(&earlier)))?;
            say!("\n{}The whole lists are in {}.", self.lists(threshold, SHOWN), path.display());
        }
        say!(
            "To correct the labels, open the photos in labelImg with {folder} as its save folder, where {CLASSES} is.\n\
             In CVAT, upload {} to a task of these photos, as \"YOLO 1.1\".",
            args.output.join(CVAT).display()
        );
        Ok(())
    }

    /// The photos to look at first, at most `limit` of each kind.
    fn lists(&self, threshold: f32, limit: usize) -> String {
        let name = |photo: &Path| crate::report::printable(&photo.to_string_lossy());
        let mut text = String::new();
        if !self.empty.is_empty() {
            text += &format!(
                "Nothing was found in {}. Without a label file, training takes a photo for a background:\n",
                counted(self.empty.len(), "photo")
            );
            text.extend(self.empty.iter().take(limit).map(|photo| format!("  {}\n", name(photo))));
            text += "\n";
        }
        if !self.labelled.is_empty() {
            text += &format!("Least sure first, by the confidence nearest to {threshold}:\n");
            for (nearest, photo) in self.labelled.iter().take(limit) {
                let fate = if *nearest > threshold { "kept" } else { "left out" };
                text += &format!("  {nearest:.3} {fate:<8}  {}\n", name(photo));
            }
            text += "\n";
        }
        text
    }
}
