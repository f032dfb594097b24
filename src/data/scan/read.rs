//! Reads one split from disk: its images' sizes and its labels, with classes as the files give them.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use super::cache::{Record, ScanCache, stamp};
use super::finder::Finder;
use super::images;
use crate::data::config::has_extension;
use crate::data::labels::{self, Rows, coco, voc, yolo};
use crate::data::pixels::{Probe, probe};
use crate::data::problems::{Kind, Problems};
use crate::data::{DataConfig, ImageId, Progress, Task, is_image, map_with_progress};
use crate::error::Result;
use crate::geometry::Size;
use crate::types::text::{decode_text, read_bytes};

/// Roboflow puts this among the images of each split.
const ROBOFLOW_COCO: &str = "_annotations.coco.json";

/// A usable image.
pub struct Item {
    pub path: PathBuf,
    pub probe: Probe,
    pub labels: Rows,
    pub source: Source,
}

/// Where an image's labels come from.
pub enum Source {
    Nowhere,
    File(PathBuf),
    /// An index in [`RawSplit::coco_files`], and the image's id there.
    Coco(usize, ImageId),
}

pub struct RawSplit {
    pub entries: Vec<PathBuf>,
    /// Sorted by path.
    pub items: Vec<Item>,
    pub coco_files: Vec<PathBuf>,
    /// The categories of each of those files in turn, by id.
    pub categories: Vec<coco::Category>,
}

impl RawSplit {
    /// The file that holds an item's labels.
    pub fn label_path<'a>(&'a self, item: &'a Item) -> &'a Path {
        match &item.source {
            Source::Nowhere => &item.path,
            Source::File(path) => path,
            Source::Coco(file, _) => &self.coco_files[*file],
        }
    }
}

/// An image that has not been opened yet.
struct Job {
    path: PathBuf,
    label_file: Option<PathBuf>,
    /// The indices of its COCO file and of the image in that file.
    coco: Option<(usize, usize)>,
}

pub struct Reader<'a> {
    pub config: &'a DataConfig,
    pub finder: Finder,
    pub progress: Progress<'a>,
}

impl Reader<'_> {
    pub fn read(
        &mut self,
        task: Task,
        entries: Vec<PathBuf>,
        fraction: f64,
        problems: &mut Problems,
    ) -> Result<RawSplit> {
        let (mut jobs, mut files, mut coco_files) = (Vec::new(), Vec::new(), Vec::new());
        for entry in &entries {
            let json = if entry.is_dir() { entry.join(ROBOFLOW_COCO) } else { entry.clone() };
            if has_extension(&json, &["json"]) && json.is_file() {
                let file = coco::File::read(&json)?;
                let paths = images::of_coco(&json, &file.images, task, &self.config.bases, problems);
                let job = |(image, path): (_, Option<_>)| {
                    Some(Job { path: path?, label_file: None, coco: Some((files.len(), image)) })
                };
                jobs.extend(paths.into_iter().enumerate().filter_map(job));
                files.push(file);
                coco_files.push(json);
                continue;
            }
            let paths = if entry.is_dir() {
                images::in_folder(entry, problems)?
            } else if is_image(entry) {
                vec![entry.clone()]
            } else {
                images::in_list(entry, &self.config.bases, problems)?
            };
            jobs.extend(paths.into_iter().map(|path| Job {
                label_file: self.finder.label_file(&path),
                path,
                coco: None,
            }));
        }
        jobs.sort_by(|a, b| a.path.as_os_str().cmp(b.path.as_os_str()));
        let cache = ScanCache::open(&entries, fraction);
        let jobs = spread_subset(jobs, fraction);
        let records = open_all(&jobs, cache, &format!("scanning {}", task.key()), self.progress);

        let mut categories = Vec::new();
        let indexes: Vec<_> = files
            .iter()
            .zip(&coco_files)
            .map(|(file, path)| CocoIndex::new(file, path, &mut categories, problems))
            .collect();
        let (mut items, mut named) = (Vec::with_capacity(jobs.len()), HashSet::new());
        for (Job { path, label_file, coco }, record) in jobs.into_iter().zip(records) {
            let Record { image: probe, labels } = match record {
                Ok(record) => record,
                Err(cause) => {
                    if named.insert(path.clone()) {
                        problems.add(Kind::UnreadableImage, &path, None, cause);
                    }
                    continue;
                }
            };
            if probe.cut_off && named.insert(path.clone()) {
                problems.add(Kind::CutOffImage, &path, None, "");
            }
            let (labels, source) = match coco {
                Some((file, image)) => {
                    let image = &files[file].images[image];
                    (indexes[file].rows(image, probe.size()), Source::Coco(file, image.id.clone()))
                }
                None => (labels, label_file.map_or(Source::Nowhere, Source::File)),
            };
            items.push(Item { path, probe, labels, source });
        }
        Ok(RawSplit { entries, items, coco_files, categories })
    }
}

/// About `fraction` of the items, at least one, at even steps: names often sort by class or by scene.
fn spread_subset<T>(items: Vec<T>, fraction: f64) -> Vec<T> {
    let total = items.len();
    let kept = ((total as f64 * fraction).round() as usize).max(1).min(total);
    items.into_iter().enumerate().filter(|(index, _)| (index * kept) % total < kept).map(|(_, item)| item).collect()
}

fn open_all(jobs: &[Job], cache: ScanCache, what: &str, progress: Progress) -> Vec<Result<Record, String>> {
    let found = map_with_progress(what, jobs.len(), progress, |index| {
        let job = &jobs[index];
        let stamp = stamp([job.path.as_path()].into_iter().chain(job.label_file.as_deref()));
        (stamp, stamp.and_then(|stamp| cache.records.get(&stamp).cloned()).map_or_else(|| open(job), Ok))
    });
    // A failure may pass, as when another program holds the file, so none is remembered.
    let sound = |record: &&Record| record.labels.notes.iter().all(|note| note.kind != Kind::BadLabelFile);
    cache.replace(&found.iter().filter_map(|(stamp, record)| stamp.zip(record.as_ref().ok().filter(sound))).collect());
    found.into_iter().map(|(_, record)| record).collect()
}

fn open(job: &Job) -> Result<Record, String> {
    let image = probe(&job.path)?;
    let read = |path: &PathBuf| match read_bytes(path, labels::FILE_LIMIT).map(decode_text) {
        Ok((text, _)) if has_extension(path, &["xml"]) => voc::parse(&text, image.size()),
        Ok((text, _)) => yolo::parse(&text),
        Err(error) => Rows::refused(None, error.to_string().trim_start_matches(&format!("{}: ", path.display()))),
    };
    let mut labels = job.label_file.as_ref().map(read).unwrap_or_default();
    labels.rows.shrink_to_fit();
    Ok(Record { image, labels })
}

/// A COCO file's annotations by image, and its categories by id.
struct CocoIndex<'a> {
    /// Ids are compared as text, since some files have `1` in one place and `"1"` in the other.
    annotations: HashMap<String, Vec<&'a coco::Annotation>>,
    categories: HashMap<i64, u32>,
}

impl<'a> CocoIndex<'a> {
    /// Appends the file's categories to the split's.
    fn new(file: &'a coco::File, path: &Path, all: &mut Vec<coco::Category>, problems: &mut Problems) -> Self {
        let mut annotations = HashMap::with_capacity(file.images.len());
        for image in &file.images {
            if annotations.insert(image.id.to_string(), Vec::new()).is_some() {
                problems.add(Kind::BadLabelFile, path, None, format_args!("two images have the id {}", image.id));
            }
        }
        // Where ids repeat, nothing says which image an annotation means.
        let usable = if annotations.len() == file.images.len() { &file.annotations[..] } else { &[] };
        for annotation in usable {
            match annotations.get_mut(&annotation.image_id.to_string()) {
                Some(list) => list.push(annotation),
                None => {
                    problems.add(Kind::UnknownImageId, path, None, format_args!("image_id {}", annotation.image_id))
                }
            }
        }
        let mut sorted = file.categories.clone();
        sorted.sort_by_key(|category| category.id);
        sorted.dedup();
        let mut categories = HashMap::new();
        for mut category in sorted {
            if category.name.is_empty() {
                category.name = category.id.to_string();
            }
            if categories.insert(category.id, all.len() as u32).is_some() {
                problems.add(
                    Kind::BadLabelFile,
                    path,
                    None,
                    format_args!("two categories have the id {}", category.id),
                );
            }
            all.push(category);
        }
        Self { annotations, categories }
    }

    fn rows(&self, image: &coco::Image, size: Size) -> Rows {
        image.rows(&self.annotations[&image.id.to_string()], size, |id| self.categories.get(&id).copied())
    }
}
