//! Where a description says each split is: its own key, and the `images` and `labels` keys.

use std::path::PathBuf;

use super::locate::tidy;
use super::node::Node;
use super::{DataConfig, Task, has_extension, portable};
use crate::data::problems::{Kind, Problems};
use crate::error::Result;

/// The paths of one split, as written.
#[derive(Clone, Debug, Default)]
pub struct Written {
    pub(super) paths: Vec<String>,
    /// These two have no path, one for all of `paths`, or one for each.
    pub(super) images: Vec<String>,
    pub(super) labels: Vec<String>,
    /// The key that gives `paths`, if it is not the split's own.
    key: Option<&'static str>,
}

impl Written {
    pub(super) fn new(paths: Vec<String>, labels: Vec<String>) -> Self {
        Self { paths, labels, ..Self::default() }
    }
}

/// One part of a split.
#[derive(Clone, Debug, PartialEq, Hash)]
pub struct Entry {
    /// A folder of images, an image, a list of images, or a COCO or CSV file.
    pub path: PathBuf,
    /// The folder that the images of a list or of a COCO or CSV file are in.
    pub images: Option<PathBuf>,
    /// The folder of the label files.
    pub labels: Option<PathBuf>,
    /// `images` is the split itself, and not just where to look.
    pub whole_folder: bool,
    /// Its COCO or CSV file annotates other splits too, whose images are in other folders.
    pub shared: bool,
}

fn is_table(path: &str) -> bool {
    has_extension(&portable(path), &["json", "csv", "tsv"])
}

impl DataConfig {
    pub(super) fn read_splits(&mut self, root: &Node) -> Result<()> {
        for key in ["images", "labels"] {
            let is_ours = |node: &Node| {
                node.text().is_some() || Task::ALL.iter().any(|task| node.get(task.spellings()).is_some())
            };
            self.ignored.extend(root.get(&[key]).filter(|node| !is_ours(node)).map(|_| key));
        }
        for task in Task::ALL {
            self.splits[task as usize] = self.read_split(root, task)?;
        }
        Ok(())
    }

    fn read_split(&self, root: &Node, task: Task) -> Result<Written> {
        let list = |node: Option<&Node>, keys: &[&str]| {
            let texts =
                node.map_or(&[][..], Node::items).iter().map(|item| item.text().map(|text| text.trim().to_owned()));
            let wrong = || self.error(keys, format!("`{}` must be a path or a list of paths", keys[0]));
            let texts = texts.collect::<Option<Vec<_>>>().ok_or_else(wrong)?;
            Ok::<Vec<_>, crate::Error>(texts.into_iter().filter(|path| !path.is_empty()).collect())
        };
        let own = root.get(task.spellings());
        // `train: {images: a}` says what `images: {train: a}` says.
        let of_split =
            |key: &str| own.and_then(|own| own.get(&[key])).or_else(|| root.get(&[key])?.get(task.spellings()));
        let of_all = |key: &str| root.get(&[key]).filter(|node| node.text().is_some());
        let mut written = Written {
            paths: list(own.filter(|own| own.get(&["images", "labels"]).is_none()), task.spellings())?,
            images: list(of_split("images").or(of_all("images")), &["images"])?,
            labels: list(of_split("labels").or(of_all("labels")), &["labels"])?,
            key: None,
        };
        if written.paths.is_empty() && of_split("images").is_some() {
            (written.paths, written.key) = (std::mem::take(&mut written.images), Some("images"));
        } else if written.paths.is_empty()
            && of_split("labels").is_some()
            && written.labels.iter().all(|path| is_table(path))
        {
            (written.paths, written.key) = (std::mem::take(&mut written.labels), Some("labels"));
        }
        let count = written.paths.len();
        for (key, paths) in [("images", &written.images), ("labels", &written.labels)] {
            if paths.len() > 1 && paths.len() != count {
                let what = format!(
                    "`{key}` has {} paths for the {count} of {}; give one, or one for each",
                    paths.len(),
                    task.key()
                );
                return Err(self.error(&[key], what));
            }
        }
        Ok(written)
    }

    /// Whether it describes this split.
    pub fn has(&self, task: Task) -> bool {
        !self.splits[task as usize].paths.is_empty() || (task == Task::Val && self.holdout.is_some())
    }

    /// The folders and files of a split. A validation split that is held out has those of `train`.
    pub(in crate::data) fn locate(&self, task: Task, problems: &mut Problems) -> Result<Vec<Entry>> {
        let task = if task == Task::Val && self.holdout.is_some() { Task::Train } else { task };
        let (key, written) = (task.key(), &self.splits[task as usize]);
        if !self.has(task) {
            let hint = if task == Task::Val { ", or `val: 0.2` to hold out a fifth of `train`" } else { "" };
            let what =
                format!("no `{key}` entry; add `{key}:` with a folder of images, a list file or a COCO file{hint}");
            return Err(self.error(&[], what));
        }
        let own = written.key.as_ref().map_or(task.spellings(), std::slice::from_ref);
        let paths = self.find_all(own, &written.paths, problems)?;
        let images = self.find_all(&["images"], &written.images, problems)?;
        let labels = self.find_all(&["labels"], &written.labels, problems)?;
        let others = || Task::ALL.iter().filter(|other| **other != task).map(|other| &self.splits[*other as usize]);
        let shared = others()
            .any(|other| other.labels == written.labels && other.paths != written.paths && !other.paths.is_empty());
        let entry = |(index, path): (usize, PathBuf)| {
            let [images, labels] = [&images, &labels].map(|paths| paths.get(index).or(paths.first()).cloned());
            let wrong = |key: &str, what: String| Err(self.error(&[key], what));
            match labels {
                _ if images.as_ref().is_some_and(|folder| !folder.is_dir()) => {
                    wrong("images", "`images` must name folders".into())
                }
                _ if path.is_dir() && images.as_ref().is_some_and(|folder| !path.starts_with(folder)) => {
                    wrong("images", format!("`{key}` and `images` name different folders of images; keep one"))
                }
                Some(table) if has_extension(&table, &["json", "csv", "tsv"]) && !table.is_dir() => match path.is_dir()
                {
                    true => Ok(Entry { path: table, images: Some(path), labels: None, whole_folder: true, shared }),
                    false => {
                        wrong("labels", format!("`labels` is one file for all images, so `{key}` must be their folder"))
                    }
                },
                Some(file) if !file.is_dir() => {
                    wrong("labels", "`labels` must name folders, or COCO or CSV files".into())
                }
                labels => Ok(Entry { path, images, labels, whole_folder: false, shared: false }),
            }
        };
        paths.into_iter().enumerate().map(entry).collect()
    }

    fn find_all(&self, keys: &[&str], paths: &[String], problems: &mut Problems) -> Result<Vec<PathBuf>> {
        let (key, line) = (keys[0], self.line(keys));
        let find = |written: &String| match self.bases.find(written) {
            Ok(found) => {
                if found.guessed {
                    let detail = format_args!("`{key}: {written}` is taken to be {}", found.path.display());
                    problems.add(Kind::Relocated, &self.origin, line, detail);
                }
                Ok(tidy(found.path))
            }
            Err(tried) => {
                let places: String = tried.iter().map(|place| format!("\n  {}", place.display())).collect();
                let what = format!("`{key}: {written}` was not found; correct it, or set `path`. Tried:{places}");
                Err(self.error(keys, what))
            }
        };
        paths.iter().map(find).collect()
    }
}
