//! What `detect` prints: a line per image, and JSON as it goes, since a long video should not pile up in memory.

use std::path::Path;
use std::time::Instant;

use crate::cli::stdout;
use crate::error::{Error, Result};
use crate::predict::{Detection, Frame};
use crate::report::counted;

#[derive(Clone, Copy, PartialEq)]
pub enum Json {
    None,
    /// One document of all images.
    Document,
    /// A line for each path that was asked about.
    Lines,
}

pub struct Printer {
    json: Json,
    start: Instant,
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
    pub fn new(json: Json) -> Self {
        let (skipped, first_capped) = Default::default();
        Self { json, start: Instant::now(), frames: 0, detections: 0, skipped, unsaved: 0, capped: 0, first_capped }
    }

    pub fn frames(&self) -> usize {
        self.frames
    }

    /// Takes a frame, or the reason why a file was skipped.
    pub fn take(&mut self, frame: Result<Frame>) -> Result<()> {
        let reason = match frame {
            Ok(frame) => self.frame(&frame).map(|()| frame.unsaved)?,
            Err(reason) => Some(reason),
        };
        if let Some(reason) = reason {
            tracing::warn!("skipped {reason}");
            self.skipped.push(reason.to_string());
        }
        Ok(())
    }

    /// The same, for a reader that waits for a line whatever happens.
    pub fn answer(&mut self, path: &Path, frame: Result<Frame>) -> Result<()> {
        if let Err(reason) = &frame {
            print("", &serde_json::json!({"path": path.to_string_lossy(), "error": reason.to_string()}), "\n")?;
        }
        self.take(frame)
    }

    /// Notes in the JSON why the frames end.
    pub fn broken_off(&mut self, reason: Error) -> Error {
        self.skipped.push(reason.to_string());
        reason
    }

    fn frame(&mut self, frame: &Frame) -> Result<()> {
        let (path, detections) = (frame.path.to_string_lossy(), &frame.detections);
        let place = frame.number.map(|number| format!(", frame {number}")).unwrap_or_default();
        tracing::info!("{path}{place}: {}", count_by_class(detections));
        let (width, height) = (frame.size.width, frame.size.height);
        let entry = Entry { path: &path, frame: frame.number, width, height, detections };
        match self.json {
            Json::None => {}
            Json::Document => print(if self.frames == 0 { "{\"images\": [\n" } else { ",\n" }, &entry, "")?,
            Json::Lines => print("", &entry, "\n")?,
        }
        self.frames += 1;
        self.detections += detections.len();
        self.capped += usize::from(frame.capped);
        if frame.capped && self.capped == 1 {
            self.first_capped = format!("{path}{place}");
        }
        self.unsaved += usize::from(frame.unsaved.is_some());
        Ok(())
    }

    /// `advice` is given if nothing was found.
    pub fn finish(&self, max_det: usize, advice: &str) -> Result<()> {
        let Self { frames, detections, capped, .. } = *self;
        match (self.json, frames) {
            (Json::Lines, 0) => return Ok(()),
            (Json::None | Json::Document, 0) => {
                return Err(Error::input("--source: nothing in it could be read; check that it opens elsewhere"));
            }
            (Json::Document, _) => print("\n], \"skipped\": ", &self.skipped, "}\n")?,
            (Json::None | Json::Lines, _) => {}
        }
        let (each, skipped) = (1000.0 * self.start.elapsed().as_secs_f64() / frames as f64, self.skipped.len());
        tracing::info!("Images: {frames}, detections: {detections}, skipped files: {skipped}; {each:.1} ms per image");
        if detections == 0 {
            tracing::info!("Nothing was found. {advice}");
        }
        if capped > 0 {
            let (images, first) = (counted(frames, "image"), &self.first_capped);
            tracing::warn!(
                "--max-det {max_det} cut off detections in {capped} of {images}, such as {first}; raise it to get all"
            );
        }
        if self.unsaved == frames {
            return Err(Error::failed("no image's results could be saved whole, for the reasons above"));
        }
        Ok(())
    }
}

fn print(before: &str, value: &impl serde::Serialize, after: &str) -> Result<()> {
    stdout::json_part(serde_json::to_string(value).map(|text| format!("{before}{text}{after}")))
}

/// `2 person, 1 dog`, in the order of the classes.
fn count_by_class(detections: &[Detection]) -> String {
    let mut sorted: Vec<&Detection> = detections.iter().collect();
    sorted.sort_by_key(|found| found.class);
    let groups = sorted.chunk_by(|a, b| a.class == b.class);
    let counts: Vec<String> = groups.map(|group| format!("{} {}", group.len(), group[0].name)).collect();
    if counts.is_empty() { "nothing".into() } else { counts.join(", ") }
}
