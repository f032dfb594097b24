//! Reads one split from disk: its images' sizes and its labels, with classes as the files give them.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use super::cache::{Record, ScanCache, stamp};
use super::finder::Pairing;
use super::list::{Listed, Listing};
use crate::data::config::{Entry, has_extension};
use crate::data::labels::{self, Note, Rows, coco, labelme, voc, yolo};
use crate::data::pixels::{Fault, Probe, probe};
use crate::data::problems::{Kind, Problems};
use crate::data::{DataConfig, ImageId, Progress, Task, map_with_progress};
use crate::files::text::{check_text, decode_text, read_bytes};
use crate::geometry::Size;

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
    pub entries: Vec<Entry>,
    /// Sorted by path.
    pub items: Vec<Item>,
    /// How many images the split names, and how many of them cannot be used.
    pub listed: usize,
    pub lost: usize,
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
    listed: Listed,
    label_file: Option<PathBuf>,
}

pub struct Reader<'a> {
    pub config: &'a DataConfig,
    /// By the numbers in [`Listed::Loose`].
    pub pairings: &'a [Pairing],
    pub progress: Progress<'a>,
}

impl Reader<'_> {
    pub fn read(&self, task: Task, mut listing: Listing, fraction: f64, problems: &mut Problems) -> RawSplit {
        let listed = listing.images.len() + listing.missing;
        let jobs = self.jobs(&mut listing, problems);
        let (found, keypoints) = (jobs.len(), self.config.keypoints);
        let cache = ScanCache::open((&listing.entries, &listing.chosen_by, fraction.to_bits(), keypoints));
        let jobs = spread_subset(jobs, fraction);
        let records = open_all(&jobs, keypoints, cache, &format!("scanning {}", task.key()), self.progress);

        let mut categories = Vec::new();
        let indexes: Vec<_> =
            listing.coco.iter().map(|(path, file)| CocoIndex::new(file, path, &mut categories, problems)).collect();
        let (opened, mut items, mut named) = (jobs.len(), Vec::with_capacity(jobs.len()), HashSet::new());
        for (Job { path, listed, label_file }, record) in jobs.into_iter().zip(records) {
            let Record { image: probe, labels } = match record {
                Ok(record) => record,
                Err(fault) => {
                    if named.insert(path.clone()) {
                        let kind = if fault.unsupported { Kind::UnsupportedImage } else { Kind::UnreadableImage };
                        problems.add(kind, &path, None, fault);
                    }
                    continue;
                }
            };
            if probe.cut_off && named.insert(path.clone()) {
                problems.add(Kind::CutOffImage, &path, None, "");
            }
            let (labels, source) = match listed {
                Listed::Loose(_) => (labels, label_file.map_or(Source::Nowhere, Source::File)),
                Listed::Coco(file, image) => {
                    let image = &listing.coco[file].1.images[image];
                    (indexes[file].rows(image, probe.size()), Source::Coco(file, image.id.clone()))
                }
                Listed::Csv(file, image) => {
                    let (table, file) = &listing.csv[file];
                    (image.map(|image| file.rows(image, probe.size())).unwrap_or_default(), Source::File(table.clone()))
                }
            };
            items.push(Item { path, probe, labels, source });
        }
        // The images that were opened stand for those that `fraction` left out.
        let lost = listed - (found * items.len()).checked_div(opened).unwrap_or(0);
        let coco_files = listing.coco.iter().map(|(path, _)| path.clone()).collect();
        RawSplit { entries: listing.entries.clone(), items, listed, lost, coco_files, categories }
    }

    /// The images whose labels are in no doubt, sorted by path.
    fn jobs(&self, listing: &mut Listing, problems: &mut Problems) -> Vec<Job> {
        let mut images = std::mem::take(&mut listing.images);
        images.sort_by(|a, b| a.0.as_os_str().cmp(b.0.as_os_str()));
        // A file may be named twice, to give its images twice the weight.
        let source = |listed: Listed| match listed {
            Listed::Loose(claim) => (self.pairings[claim].file.as_ref(), None),
            Listed::Coco(file, image) => (Some(&listing.coco[file].0), Some(image)),
            Listed::Csv(file, image) => (Some(&listing.csv[file].0), image),
        };
        let (mut jobs, mut flat_folders, unpaired) =
            (Vec::with_capacity(images.len()), HashSet::new(), Pairing::default());
        for same in images.chunk_by(|a, b| a.0 == b.0) {
            let (path, listed) = &same[0];
            let pairing = if let Listed::Loose(claim) = listed { &self.pairings[*claim] } else { &unpaired };
            let file = source(*listed).0.unwrap_or(path);
            if same.iter().any(|(_, other)| source(*other) != source(*listed)) {
                problems.add(Kind::RepeatedImage, file, None, format_args!("{} is annotated twice", path.display()));
                continue;
            } else if pairing.contested {
                problems.add(Kind::SharedLabelFile, path, None, file.display());
                continue;
            }
            for hidden in &pairing.hidden {
                problems.add(Kind::HiddenLabelFile, hidden, None, format_args!("{} is used", file.display()));
            }
            if let (true, Some(folder), Some(labels)) = (pairing.by_name, path.parent(), file.parent())
                && flat_folders.insert(folder)
            {
                problems.add(Kind::PairedByName, folder, None, format_args!("with {}", labels.display()));
            }
            jobs.extend(same.iter().map(|_| Job {
                path: path.clone(),
                listed: *listed,
                label_file: pairing.file.clone(),
            }));
        }
        jobs
    }
}

/// About `fraction` of the items, at least one, at even steps: names often sort by class or by scene.
pub fn spread_subset<T>(items: Vec<T>, fraction: f64) -> Vec<T> {
    let total = items.len();
    let kept = ((total as f64 * fraction).round() as usize).max(1).min(total);
    items.into_iter().enumerate().filter(|(index, _)| (index * kept) % total < kept).map(|(_, item)| item).collect()
}

fn open_all(
    jobs: &[Job],
    keypoints: Option<usize>,
    cache: ScanCache<Record>,
    what: &str,
    progress: Progress,
) -> Vec<Result<Record, Fault>> {
    let found = map_with_progress(what, jobs.len(), progress, |index| {
        let job = &jobs[index];
        let stamp = stamp([job.path.as_path()].into_iter().chain(job.label_file.as_deref()));
        (stamp, stamp.and_then(|stamp| cache.records.get(&stamp).cloned()).map_or_else(|| open(job, keypoints), Ok))
    });
    // A failure may pass, as when another program holds the file, so none is remembered.
    let sound = |record: &&Record| record.labels.notes.iter().all(|note| note.kind != Kind::BadLabelFile);
    cache.replace(&found.iter().filter_map(|(stamp, record)| stamp.zip(record.as_ref().ok().filter(sound))).collect());
    found.into_iter().map(|(_, record)| record).collect()
}

fn open(job: &Job, keypoints: Option<usize>) -> Result<Record, Fault> {
    let image = probe(&job.path)?;
    let read = |path| read_labels(path, image.size(), keypoints).unwrap_or_else(|fault| Rows::refused(None, fault));
    let mut labels = job.label_file.as_deref().map(read).unwrap_or_default();
    labels.rows.shrink_to_fit();
    Ok(Record { image, labels })
}

fn read_labels(path: &Path, size: Size, keypoints: Option<usize>) -> Result<Rows, String> {
    // Opening a named pipe would wait for a writer.
    if path.metadata().is_ok_and(|metadata| !metadata.is_file()) {
        return Err("it is not a regular file".into());
    }
    let [is_xml, is_json] = ["xml", "json"].map(|format| has_extension(path, &[format]));
    let bytes = read_bytes(path, if is_json { labelme::FILE_LIMIT } else { labels::FILE_LIMIT })
        .map_err(|error| error.to_string().trim_start_matches(&format!("{}: ", path.display())).to_owned())?;
    let declared = is_xml.then(|| voc::declared_encoding(&bytes)).flatten();
    check_text(&bytes)?;
    let (text, doubt) = decode_text(&bytes, declared);
    let mut rows = match (is_xml, is_json) {
        (true, _) => voc::parse(&text, size),
        (_, true) => labelme::parse(&text, size),
        _ => yolo::parse(&text, keypoints),
    };
    rows.notes.extend(doubt.map(|detail| Note { kind: Kind::GuessedEncoding, line: None, detail }));
    Ok(rows)
}

/// A COCO file's annotations by image, and its categories by id.
struct CocoIndex<'a> {
    file: &'a coco::File,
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
        sorted.dedup_by(|a, b| (a.id, &a.name) == (b.id, &b.name));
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
        Self { file, annotations, categories }
    }

    fn rows(&self, image: &coco::Image, size: Size) -> Rows {
        self.file.rows(image, &self.annotations[&image.id.to_string()], size, |id| self.categories.get(&id).copied())
    }
}
