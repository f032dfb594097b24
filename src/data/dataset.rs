//! A scanned dataset: the images of each split with the labels that training will use.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use super::labels::coco;
use super::{DataConfig, Division, Problem, Progress, Task, scan};
use crate::error::{Error, Result};
use crate::geometry::{Label, Normalised, Size};

#[derive(Clone, Debug)]
pub struct ScanOptions {
    /// Every label gets class 0.
    pub single_cls: bool,
    /// The share of the training images to use. They are spread evenly over the sorted split, whatever the seed.
    pub fraction: f64,
}

impl Default for ScanOptions {
    fn default() -> Self {
        Self { single_cls: false, fraction: 1.0 }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Dataset {
    pub names: Vec<String>,
    pub problems: Vec<Problem>,
    /// The splits that could be read.
    pub splits: Vec<(Task, Arc<Split>)>,
    /// What a run must keep, if the validation images were held out from the others.
    pub division: Option<Division>,
}

/// What [`Dataset::audit`] looks for beyond the scan of a run.
#[derive(Clone, Copy, Debug)]
pub struct Audit {
    /// The image size at which boxes are judged too small.
    pub imgsz: usize,
    /// Look for near copies however many images there are.
    pub all_copies: bool,
}

impl Dataset {
    /// Scans these splits and logs what is wrong with them. Fails if a run could not start.
    pub fn load(config: &DataConfig, tasks: &[Task], options: &ScanOptions, progress: Progress) -> Result<Self> {
        let dataset = scan::scan(config, tasks, options, None, progress);
        for warning in dataset.warnings() {
            tracing::warn!("{warning}");
        }
        dataset.verdict().map(|()| dataset)
    }

    /// Scans every split as training would, and also looks for what makes results poor.
    /// Whatever is wrong is in `problems`.
    pub fn audit(config: &DataConfig, options: &ScanOptions, audit: Audit, progress: Progress) -> Self {
        let tasks = [Task::Train, Task::Val, Task::Test];
        scan::scan(config, &tasks[..2 + usize::from(config.has(Task::Test))], options, Some(audit), progress)
    }

    /// The problems that do not stop a run.
    pub fn warnings(&self) -> Vec<String> {
        self.problems.iter().filter(|problem| !problem.fatal).map(Problem::to_string).collect()
    }

    /// An error with every problem that stops a run, if there is one.
    pub fn verdict(&self) -> Result<()> {
        let mut fatal: Vec<_> = self.problems.iter().filter(|problem| problem.fatal).map(Problem::to_string).collect();
        // Two splits may name the same faulty file.
        fatal.dedup();
        if fatal.is_empty() { Ok(()) } else { Err(Error::input(fatal.join("\n"))) }
    }

    /// One of the splits that were loaded.
    pub fn split(&self, task: Task) -> &Arc<Split> {
        let found = self.splits.iter().find(|(loaded, _)| *loaded == task);
        &found.expect("a split is loaded before it is used").1
    }
}

/// One usable image.
#[derive(Clone, Debug)]
pub struct Sample {
    pub path: PathBuf,
    /// After EXIF rotation.
    pub size: Size,
    pub labels: Vec<Label<Normalised>>,
    /// The outline of each label, empty for a plain box. Empty as a whole if all are plain boxes.
    pub(super) polygons: Vec<Box<[[f32; 2]]>>,
    /// Its id in an annotation file.
    pub(super) id: Option<ImageId>,
    /// Equal for copies of one file, and seldom for others.
    pub fingerprint: u64,
}

/// How COCO files refer to an image.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize)]
#[serde(untagged)]
pub enum ImageId {
    Number(i64),
    Text(String),
}

impl fmt::Display for ImageId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Number(id) => id.fmt(f),
            Self::Text(id) => id.fmt(f),
        }
    }
}

/// An annotation as its COCO file has it.
#[derive(Clone, Debug, PartialEq)]
pub struct CocoBox {
    /// Its own id, or -1 if that is missing or no number.
    pub id: i64,
    /// An index in [`Split::samples`].
    pub image: usize,
    pub category_id: i64,
    /// Left, top, width and height in pixels.
    pub bbox: [f64; 4],
    pub area: f64,
    pub crowd: bool,
}

#[derive(Debug, Default)]
pub struct Split {
    /// Sorted by path.
    pub samples: Vec<Sample>,
    /// Whether it is COCO's own validation set.
    pub is_coco: bool,
    /// The COCO file that annotates the whole split.
    pub(super) annotations: Option<PathBuf>,
    /// The category id of each class. Empty if they are the classes' indices.
    pub(super) category_ids: Vec<i64>,
    pub(super) single_cls: bool,
    /// The images that went bad after the scan and have been named.
    pub(super) gone_bad: Mutex<HashSet<PathBuf>>,
}

impl Split {
    /// Some of its samples, as a split of their own.
    pub(super) fn part(&self, samples: Vec<Sample>) -> Self {
        let (annotations, category_ids) = (self.annotations.clone(), self.category_ids.clone());
        Self { samples, annotations, category_ids, single_cls: self.single_cls, ..Self::default() }
    }

    pub fn boxes(&self) -> usize {
        self.samples.iter().map(|sample| sample.labels.len()).sum()
    }

    pub fn backgrounds(&self) -> usize {
        self.samples.iter().filter(|sample| sample.labels.is_empty()).count()
    }

    /// `205 images, 2804 boxes, 1 background`.
    pub fn summary(&self) -> String {
        let counted =
            |count: usize, noun: &str, plural: &str| format!("{count} {noun}{}", if count == 1 { "" } else { plural });
        let counts =
            [(self.samples.len(), "image", "s"), (self.boxes(), "box", "es"), (self.backgrounds(), "background", "s")];
        counts.map(|(count, noun, plural)| counted(count, noun, plural)).join(", ")
    }

    /// The boxes of each of `nc` classes.
    pub fn class_counts(&self, nc: usize) -> Vec<usize> {
        let mut counts = vec![0; nc];
        for label in self.samples.iter().flat_map(|sample| &sample.labels) {
            counts[label.class as usize] += 1;
        }
        counts
    }

    /// The annotation file's id of a sample, else its file's stem, as a number if it is one.
    pub fn image_id(&self, index: usize) -> ImageId {
        let sample = &self.samples[index];
        sample.id.clone().unwrap_or_else(|| {
            let stem = sample.path.file_stem().unwrap_or_default().to_string_lossy();
            let number = stem.parse().ok().filter(|_| stem.bytes().all(|byte| byte.is_ascii_digit()));
            number.map_or_else(|| ImageId::Text(stem.into_owned()), ImageId::Number)
        })
    }

    /// The annotation file's id of a class, else its index.
    pub fn category_id(&self, class: u32) -> i64 {
        self.category_ids.get(class as usize).copied().unwrap_or(class.into())
    }

    /// The untouched annotations of these images, crowd regions too, if the split has a COCO file. Reads that file.
    pub fn coco_truth(&self) -> Result<Option<Vec<CocoBox>>> {
        let Some(path) = &self.annotations else { return Ok(None) };
        let images: HashMap<_, _> =
            (0..self.samples.len()).map(|index| (self.image_id(index).to_string(), index)).collect();
        let file = coco::File::read(path)?;
        let to_box = |annotation: &coco::Annotation| {
            let image = *images.get(&annotation.image_id.to_string())?;
            let (bbox, area) = file.in_pixels(annotation, self.samples[image].size)?;
            Some(CocoBox {
                id: annotation.id(),
                image,
                category_id: if self.single_cls { self.category_id(0) } else { annotation.category_id },
                bbox,
                area,
                crowd: annotation.is_crowd(),
            })
        };
        Ok(Some(file.annotations.iter().filter_map(to_box).collect()))
    }
}
