//! What a scan finds wrong, grouped by kind.

use std::fmt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::Task;

const MAX_EXAMPLES: usize = 5;

/// The names are part of `check --json`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Unusable,
    NoImages,
    NoLabels,
    PixelCoordinates,
    BadLabelFile,
    BadRow,
    ClassOutOfRange,
    UnknownName,
    NamesDisagree,
    Relocated,
    MissingImage,
    UnsupportedImage,
    UnreadableImage,
    CutOffImage,
    SizeMismatch,
    UnknownImageId,
    HeaderRow,
    ConfidenceColumn,
    ClippedBox,
    OutsideBox,
    EmptyBox,
    RepeatedBox,
    CrowdRegion,
    SharedImage,
    UnusedLabelFile,
    EmptyClass,
    SmallBox,
}

impl Kind {
    fn is_fatal(self) -> bool {
        self <= Self::UnknownName
    }

    /// What it is, what was done about it, and what the user can do.
    fn message(self) -> &'static str {
        match self {
            Self::Unusable => "cannot be used",
            Self::NoImages => "no images found; correct the path",
            Self::NoLabels => {
                "no labels found; give each image a YOLO .txt or Pascal VOC .xml file of the same name, or name a COCO .json file as the split"
            }
            Self::PixelCoordinates => {
                "these look like pixels; YOLO rows are `class cx cy w h`, divided by the image's width and height"
            }
            Self::BadLabelFile => "label files that cannot be read; mend or remove them",
            Self::BadRow => "labels that cannot be read; mend or remove them",
            Self::ClassOutOfRange => "class ids that have no name",
            Self::UnknownName => "class names that are not in `names`; add them there, or correct the labels",
            Self::NamesDisagree => "descriptions of the classes that disagree; `names` wins",
            Self::Relocated => "paths that do not exist, but were found nearby",
            Self::MissingImage => "images that are listed but missing, skipped",
            Self::UnsupportedImage => "images in a format that is not supported, skipped; convert them to JPEG or PNG",
            Self::UnreadableImage => "images that cannot be used, skipped",
            Self::CutOffImage => "images that are cut off, used as far as they go; copy them again",
            Self::SizeMismatch => "images whose size differs from their annotation's; boxes were scaled to fit",
            Self::UnknownImageId => "annotations of images that the file does not list, dropped",
            Self::HeaderRow => "header rows, ignored",
            Self::ConfidenceColumn => "rows with a sixth column, taken for a confidence and ignored",
            Self::ClippedBox => "boxes that reach outside their image, clipped",
            Self::OutsideBox => "boxes far outside their image, dropped",
            Self::EmptyBox => "boxes of zero size, dropped",
            Self::RepeatedBox => "repeated (duplicate) boxes, dropped",
            Self::CrowdRegion => "crowd regions, left out of training",
            Self::SharedImage => "images shared between train and val; validation scores will be too high",
            Self::UnusedLabelFile => "label files that no image uses; check that names match",
            Self::EmptyClass => "classes with no labels, which cannot be learned",
            Self::SmallBox => "boxes too small to learn; raise --imgsz or cut the images into tiles",
        }
    }
}

/// One place where a problem shows.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Example {
    #[serde(serialize_with = "lossy")]
    pub file: PathBuf,
    pub line: Option<u32>,
    pub detail: String,
}

fn lossy<S: serde::Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&path.display())
}

/// All findings of one kind in one split.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Problem {
    pub kind: Kind,
    pub split: Option<Task>,
    /// Whether it stops a run.
    pub fatal: bool,
    pub count: usize,
    pub message: String,
    pub examples: Vec<Example>,
}

impl Problem {
    /// An error that ended the scan.
    pub fn unusable(split: Option<Task>, error: &crate::Error) -> Self {
        Self { kind: Kind::Unusable, split, fatal: true, count: 1, message: error.to_string(), examples: Vec::new() }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.kind == Kind::Unusable {
            return f.write_str(&self.message);
        }
        if let Some(task) = self.split {
            write!(f, "{}: ", task.key())?;
        }
        match self.message.split_once("; ") {
            _ if self.kind <= Kind::NoLabels => write!(f, "{}", self.message)?,
            Some((what, cure)) => write!(f, "{what} ({}); {cure}", self.count)?,
            None => write!(f, "{} ({})", self.message, self.count)?,
        }
        for Example { file, line, detail } in &self.examples {
            let line = line.map_or(String::new(), |line| format!(":{line}"));
            let colon = if detail.is_empty() { "" } else { ": " };
            write!(f, "\n  {}{line}{colon}{detail}", file.display())?;
        }
        match self.count.saturating_sub(self.examples.len()) {
            0 => Ok(()),
            more => write!(f, "\n  and {more} more"),
        }
    }
}

/// Collects the problems of one split, or of the dataset as a whole.
#[derive(Clone, Debug, Default)]
pub struct Problems {
    split: Option<Task>,
    found: Vec<Problem>,
}

impl Problems {
    pub fn of(split: Task) -> Self {
        Self { split: Some(split), found: Vec::new() }
    }

    pub fn add(&mut self, kind: Kind, file: &Path, line: Option<u32>, detail: impl fmt::Display) {
        let index = self.found.binary_search_by_key(&kind, |problem| problem.kind).unwrap_or_else(|index| {
            let (split, fatal, message) = (self.split, kind.is_fatal(), kind.message().to_owned());
            self.found.insert(index, Problem { kind, split, fatal, count: 0, message, examples: Vec::new() });
            index
        });
        let problem = &mut self.found[index];
        problem.count += 1;
        // "No labels" has to list the places that were tried.
        if problem.examples.len() < if kind == Kind::NoLabels { 4 * MAX_EXAMPLES } else { MAX_EXAMPLES } {
            problem.examples.push(Example { file: file.to_owned(), line, detail: detail.to_string() });
        }
    }

    pub fn get_mut(&mut self, kind: Kind) -> Option<&mut Problem> {
        self.found.iter_mut().find(|problem| problem.kind == kind)
    }

    /// Whether there is a problem that stops a run.
    pub fn any_fatal(&self) -> bool {
        self.found.iter().any(|problem| problem.fatal)
    }

    pub fn into_vec(self) -> Vec<Problem> {
        self.found
    }
}

/// The start of a user's text, safe to print.
pub fn excerpt(text: &str) -> String {
    let printable = |c: char| if c.is_control() { ' ' } else { c };
    let mut start: String = text.trim().chars().take(60).map(printable).collect();
    if text.trim().chars().nth(60).is_some() {
        start += "...";
    }
    start
}
