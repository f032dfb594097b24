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
    MostImagesLost,
    PixelCoordinates,
    BadLabelFile,
    BadRow,
    ClassOutOfRange,
    UnnamedId,
    UnknownName,
    NamesDisagree,
    RepeatedName,
    IgnoredKey,
    Relocated,
    PairedByName,
    HiddenLabelFile,
    ForeignLabelFile,
    SharedLabelFile,
    GuessedEncoding,
    MissingImage,
    RepeatedImage,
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
    FractionalBox,
    Polygon,
    Keypoints,
    DeepImage,
    SharedImage,
    UnusedLabelFile,
    EmptyClass,
    SmallBox,
    NumberedClasses,
    SimilarNames,
    SimilarBox,
    NearCopy,
    UnevenSplit,
    OneSidedClass,
}

impl Kind {
    fn is_fatal(self) -> bool {
        self <= Self::UnknownName
    }

    /// Whether it tells how a whole dataset is read, and so is said once and not for each split.
    pub fn is_general(self) -> bool {
        matches!(self, Self::FractionalBox | Self::Polygon | Self::Keypoints | Self::DeepImage)
    }

    /// What it is, what was done about it, and what the user can do.
    fn message(self) -> &'static str {
        match self {
            Self::Unusable => "cannot be used",
            Self::NoImages => "no images found; correct the path",
            Self::NoLabels => {
                "no labels found; give each image a YOLO .txt, Pascal VOC .xml or LabelMe .json file of the same name, or set `labels:` to their folder or to a COCO or CSV file"
            }
            Self::MostImagesLost => {
                "over half of the images cannot be used; restore them, or list only those that you have"
            }
            Self::UnnamedId => {
                "class ids that nothing names; the other label files give names but no ids, so list `names` in the order of the ids"
            }
            Self::RepeatedName => "classes with the same name; results cannot tell them apart, so rename one",
            Self::IgnoredKey => "entries that are ignored",
            Self::PairedByName => {
                "folders whose labels were paired by file name alone, as no folder mirrors them; set `labels:` to confirm it"
            }
            Self::HiddenLabelFile => {
                "label files that are ignored because their image has another; remove one, or set `labels:`"
            }
            Self::ForeignLabelFile => "JSON files that are not LabelMe's, ignored; their images are backgrounds",
            Self::SharedLabelFile => {
                "images that fit the same label file as another image, skipped; give them different names, or each folder its own labels"
            }
            Self::GuessedEncoding => "label files that are not UTF-8; if names look wrong, save them as UTF-8",
            Self::RepeatedImage => "entries that lead to the same image as another, skipped; give each its own file",
            Self::FractionalBox => {
                "boxes given as fractions of the image (normalised) where pixels are usual, scaled to it"
            }
            Self::Polygon => "polygons, each trained as the box around it",
            Self::Keypoints => "labels with keypoints or lines, which are dropped; only boxes are trained",
            Self::DeepImage => {
                "16-bit or other deep images, each scaled to 8 bits from the range that it uses; convert them yourself for another mapping"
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
            Self::NumberedClasses => {
                "nothing names the classes, so they are called by their ids; add a classes.txt with a name on each line"
            }
            Self::SimilarNames => "class names that are nearly the same; if they mean one class, correct the labels",
            Self::SimilarBox => "boxes that nearly equal another in their image; if both mark one object, remove one",
            Self::NearCopy => {
                "validation or test images that look like copies of training images; their scores will be too high"
            }
            Self::UnevenSplit => {
                "rules of the split that had to give way; to choose it yourself, set `val:` to a folder or list"
            }
            Self::OneSidedClass => "classes that the split could not put on both sides; label more images of them",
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
            _ if self.kind <= Kind::MostImagesLost || self.kind == Kind::NumberedClasses => {
                write!(f, "{}", self.message)?
            }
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

    pub fn split(&self) -> Option<Task> {
        self.split
    }

    pub fn add(&mut self, kind: Kind, file: &Path, line: Option<u32>, detail: impl fmt::Display) {
        let index = self.found.binary_search_by_key(&kind, |problem| problem.kind).unwrap_or_else(|index| {
            let (split, fatal, message) = (self.split, kind.is_fatal(), kind.message().to_owned());
            self.found.insert(index, Problem { kind, split, fatal, count: 0, message, examples: Vec::new() });
            index
        });
        let problem = &mut self.found[index];
        problem.count += 1;
        let shown = match kind {
            // These list the places that were tried, and the likely ones.
            _ if kind <= Kind::MostImagesLost => 6 * MAX_EXAMPLES,
            _ if kind.is_general() => 1,
            _ => MAX_EXAMPLES,
        };
        if problem.examples.len() < shown {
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
