//! Works out the splits and the labels' place for a folder that nothing describes.

use std::collections::{BTreeSet, HashSet};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use super::holdout::list_row;
use super::splits::Written;
use super::{DataConfig, Holdout, TEMPLATE, Task, has_extension};
use crate::data::is_image;
use crate::data::labels::{coco, csv};
use crate::data::layout::{LABEL_FOLDERS, is_passed_over};
use crate::error::{Error, Result};
use crate::files::text::read_bytes;

/// The share of the images that is held out where there is no validation split.
const SHARE: f64 = 0.2;
/// Words that may stand beside a split's name in a folder's, as in `obj_train_data`.
const FILLERS: [&str; 7] = ["", "obj", "data", "set", "images", "image", "img"];

impl DataConfig {
    /// Fills in from the files in `folder` what its description, if it has one, leaves out.
    pub(super) fn complete_from(&mut self, folder: &Path) -> Result<()> {
        if self.has(Task::Train) && self.has(Task::Val) {
            return Ok(());
        }
        let described = self.splits.iter().any(|split| !split.paths.is_empty());
        if described && !self.has(Task::Train) {
            return Ok(());
        }
        let files = Files::in_folder(folder);
        if described {
            // A folder that is named for validation may have been meant.
            if files.folders_of(Task::Val).is_empty() {
                (self.holdout, self.address) = (Some(Holdout::Share(SHARE)), folder.to_owned());
            }
            return Ok(());
        }
        if files.images.is_empty() {
            let cure = "give --data a folder of labelled images, or a data.yaml like this";
            let what = "no data.yaml and no images (JPEG, PNG, BMP, TIFF, WebP) in this folder";
            return Err(Error::input(format!("{}: {what}; {cure}:\n{TEMPLATE}", folder.display())));
        }
        let mut remarks = Vec::new();
        for (own, found) in self.splits.iter_mut().zip(files.splits(&mut remarks)) {
            own.paths = found.paths;
            if own.labels.is_empty() {
                own.labels = found.labels;
            }
        }
        if !self.has(Task::Val) {
            self.holdout = Some(Holdout::Share(SHARE));
        }
        let splits = Task::ALL.iter().zip(&self.splits).filter(|(_, split)| !split.paths.is_empty());
        let mut keys: Vec<_> =
            splits.map(|(task, split)| format!("`{}: {}`", task.key(), split.paths.join(", "))).collect();
        keys.extend(self.splits[0].labels.iter().map(|labels| format!("`labels: {labels}`")));
        keys.extend(
            self.holdout.iter().filter(|holdout| **holdout == Holdout::Share(SHARE)).map(|_| format!("`val: {SHARE}`")),
        );
        remarks.insert(0, format!("{} is read as if a data.yaml there said {}", folder.display(), keys.join(", ")));
        (self.discovered, self.address) = (Some(remarks.join("; ")), folder.to_owned());
        self.bases = super::Bases::new(folder, None);
        Ok(())
    }
}

/// What a folder holds, by sorted paths from it.
struct Files<'a> {
    root: &'a Path,
    images: Vec<PathBuf>,
    /// YOLO, VOC and LabelMe files that have an image's name.
    labels: Vec<PathBuf>,
    /// The other text, JSON and CSV files.
    others: Vec<PathBuf>,
}

impl<'a> Files<'a> {
    fn in_folder(root: &'a Path) -> Self {
        let walk = walkdir::WalkDir::new(root).follow_links(true).sort_by_file_name().into_iter();
        let wanted = walk.filter_entry(|entry| {
            entry.depth() == 0 || !is_passed_over(root, entry.path(), entry.file_type().is_dir())
        });
        // The scan reports what cannot be read.
        let files = wanted.flatten().filter(|entry| entry.file_type().is_file());
        let paths = files.filter_map(|entry| Some(entry.path().strip_prefix(root).ok()?.to_owned()));
        let (images, mut rest): (Vec<_>, Vec<_>) = paths.partition(|path| is_image(path));
        rest.retain(|path| has_extension(path, &["txt", "xml", "json", "csv", "tsv"]));
        let names: HashSet<_> = images.iter().flat_map(|image| [image.file_stem(), image.file_name()]).collect();
        let (labels, others) = rest
            .into_iter()
            .partition(|path| has_extension(path, &["txt", "xml", "json"]) && names.contains(&path.file_stem()));
        Self { root, images, labels, others }
    }

    fn splits(&self, remarks: &mut Vec<String>) -> [Written; 3] {
        let mut tables = self.tables();
        // JSON beside an image is often no label.
        if self.labels.iter().any(|file| !has_extension(file, &["json"])) {
            let ignored = tables.drain(..).map(list_row);
            remarks.extend(ignored.map(|table| format!("{table} is ignored, as the images have label files")));
        }
        match tables[..] {
            [] => {
                let labels = Vec::from_iter(self.unusual_label_folder().as_deref().map(written));
                let pool = if labels.is_empty() { self.usual_pool() } else { common_folder(&self.images) };
                let paths = self.named_folders(remarks).or_else(|| self.named_lists());
                paths
                    .unwrap_or([vec![written(&pool)], Vec::new(), Vec::new()])
                    .map(|paths| Written::new(paths, labels.clone()))
            }
            [table] => {
                let paths = self
                    .named_folders(remarks)
                    .unwrap_or_else(|| [vec![written(&self.pool_of(table))], Vec::new(), Vec::new()]);
                paths.map(|paths| Written::new(paths, vec![written(table)]))
            }
            _ => {
                let has_train = tables.iter().any(|table| task_of_table(table) == Some(Task::Train));
                Task::ALL.map(|task| {
                    let own = tables
                        .iter()
                        .filter(|table| task_of_table(table).filter(|_| has_train).unwrap_or(Task::Train) == task);
                    Written::new(own.map(|table| self.entry_of(table)).collect(), Vec::new())
                })
            }
        }
    }

    /// The COCO and CSV files of boxes.
    fn tables(&self) -> Vec<&Path> {
        let is_table = |file: &&PathBuf| {
            let path = self.root.join(file);
            (has_extension(file, &["json"]) && coco::is_meant(&path))
                || (has_extension(file, &["csv", "tsv"]) && csv::is_meant(&path))
        };
        let mut tables: Vec<_> = self.others.iter().filter(is_table).map(PathBuf::as_path).collect();
        // COCO has files of keypoints beside those of boxes.
        let of_boxes =
            |table: &&Path| table.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"instances_"));
        if tables.iter().any(of_boxes) {
            tables.retain(of_boxes);
        }
        tables
    }

    /// Roboflow's CSV is named by its folder, whose other images are backgrounds.
    fn entry_of(&self, table: &Path) -> String {
        written(if table.ends_with(csv::ROBOFLOW_NAME) { table.parent().unwrap_or(table) } else { table })
    }

    /// The folder that the names in the only table start from.
    fn pool_of(&self, table: &Path) -> PathBuf {
        let folder = common_folder(&self.images);
        let bytes = read_bytes(&self.root.join(table), coco::FILE_LIMIT).unwrap_or_default();
        let from_root = String::from_utf8_lossy(&bytes).contains(&format!("{}/", list_row(&folder)));
        if from_root { PathBuf::new() } else { folder }
    }

    /// Pascal VOC keeps masks beside its folder of photos.
    fn usual_pool(&self) -> PathBuf {
        let voc = self.images.iter().flat_map(|image| image.ancestors()).find(|folder| folder.ends_with("JPEGImages"));
        let holds_all = |voc: &&Path| {
            let stems: HashSet<_> =
                self.images.iter().filter(|image| image.starts_with(voc)).map(|image| image.file_stem()).collect();
            self.images.iter().all(|image| stems.contains(&image.file_stem()))
        };
        voc.filter(holds_all).map(Path::to_owned).unwrap_or_default()
    }

    /// The folder of the label files, if the path rule would find none of them.
    fn unusual_label_folder(&self) -> Option<PathBuf> {
        let beside: HashSet<_> = self.images.iter().map(|image| image.parent()).collect();
        let is_usual = |file: &PathBuf| {
            beside.contains(&file.parent())
                || file.iter().any(|name| LABEL_FOLDERS.iter().any(|usual| name.eq_ignore_ascii_case(usual)))
        };
        (!self.labels.is_empty() && !self.labels.iter().any(is_usual)).then(|| common_folder(&self.labels))
    }

    /// The outermost folders of images that are named for a split.
    fn folders_of(&self, task: Task) -> BTreeSet<&Path> {
        let named = self.images.iter().filter_map(|image| split_folder(image));
        named.filter(|(_, found)| *found == task).map(|(folder, _)| folder).collect()
    }

    fn named_folders(&self, remarks: &mut Vec<String>) -> Option<[Vec<String>; 3]> {
        let [train, val, test] = Task::ALL.map(|task| self.folders_of(task));
        let outside: Vec<_> = self.images.iter().filter(|image| split_folder(image).is_none()).collect();
        // Among `bus` and `car`, `train` is no split.
        if train.is_empty() || (val.is_empty() && !outside.is_empty()) {
            return None;
        }
        if let Some(first) = outside.first() {
            remarks.push(format!("images outside these are not used ({}, such as {})", outside.len(), first.display()));
        }
        Some([train, val, test].map(|folders| folders.into_iter().map(written).collect()))
    }

    /// Lists such as `train.txt` and `val.txt`, at the top or where Pascal VOC keeps them.
    fn named_lists(&self) -> Option<[Vec<String>; 3]> {
        let lists = Task::ALL.map(|task| {
            let is_its = |file: &&PathBuf| {
                let placed =
                    file.parent().is_some_and(|folder| folder == Path::new("") || folder.ends_with("ImageSets/Main"));
                let named = file.file_stem().is_some_and(|stem| task.spellings().iter().any(|name| stem == *name));
                placed && named && has_extension(file, &["txt"])
            };
            self.others.iter().filter(is_its).map(|file| written(file)).collect::<Vec<_>>()
        });
        lists[..2].iter().all(|list| !list.is_empty()).then_some(lists)
    }
}

fn written(path: &Path) -> String {
    if path == Path::new("") { ".".into() } else { list_row(path) }
}

/// The deepest folder that holds all of these files.
fn common_folder(files: &[PathBuf]) -> PathBuf {
    let mut folders = files.first().into_iter().flat_map(|first| first.ancestors().skip(1));
    folders.find(|folder| files.iter().all(|file| file.starts_with(folder))).map(Path::to_owned).unwrap_or_default()
}

fn words(name: &OsStr) -> Vec<String> {
    name.to_string_lossy().split(|c: char| !c.is_alphabetic()).map(str::to_lowercase).collect()
}

fn task_named(word: &str) -> Option<Task> {
    Task::ALL.into_iter().find(|task| task.spellings().contains(&word.strip_suffix("ing").unwrap_or(word)))
}

/// The outermost folder above a file that is named for a split.
fn split_folder(file: &Path) -> Option<(&Path, Task)> {
    let task_of = |folder: &Path| {
        let mut words = words(folder.file_name()?);
        words.retain(|word| !FILLERS.contains(&word.as_str()));
        if let [word] = &words[..] { task_named(word) } else { None }
    };
    file.ancestors().skip(1).filter_map(|folder| Some((folder, task_of(folder)?))).last()
}

fn task_of_table(table: &Path) -> Option<Task> {
    let in_name = words(table.file_stem()?).iter().find_map(|word| task_named(word));
    in_name.or_else(|| Some(split_folder(table)?.1))
}
