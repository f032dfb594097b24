//! Turns the entries of a split into images that have not been opened yet, each with the source of its labels.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use super::finder::Finder;
use super::images;
use crate::data::config::{Entry, has_extension};
use crate::data::labels::{coco, csv};
use crate::data::problems::Problems;
use crate::data::{DataConfig, Task, is_image};
use crate::error::{Error, Result};

/// Roboflow puts one among the images of each split.
const ROBOFLOW_COCO: &str = "_annotations.coco.json";

/// Where the labels of a listed image are.
#[derive(Clone, Copy, PartialEq)]
pub enum Listed {
    /// In a file of its own, if any. The [`Finder`] knows it by this number.
    Loose(usize),
    /// The indices of a COCO file and of the image in it.
    Coco(usize, usize),
    /// The same for a CSV file. A background has no row there.
    Csv(usize, Option<usize>),
}

#[derive(Default)]
pub struct Listing {
    pub entries: Vec<Entry>,
    pub images: Vec<(PathBuf, Listed)>,
    /// How many more were named, but not found.
    pub missing: usize,
    /// The list of a saved split that chose them among the entries' images.
    pub chosen_by: Option<PathBuf>,
    pub coco: Vec<(PathBuf, coco::File)>,
    pub csv: Vec<(PathBuf, csv::File)>,
}

pub struct Lister<'a> {
    pub config: &'a DataConfig,
    pub task: Task,
    pub finder: &'a mut Finder,
    pub problems: &'a mut Problems,
}

impl Lister<'_> {
    pub fn list(mut self, entries: Vec<Entry>) -> Result<Listing> {
        let mut listing = Listing::default();
        for entry in &entries {
            self.add(entry, &mut listing)?;
        }
        Ok(Listing { entries, ..listing })
    }

    fn add(&mut self, entry: &Entry, listing: &mut Listing) -> Result<()> {
        let path = &entry.path;
        let beside = |name| Some(path.join(name)).filter(|file| entry.labels.is_none() && file.is_file());
        let images = if path.is_dir() {
            if let Some(json) = beside(ROBOFLOW_COCO) {
                return self.add_coco(json, entry, listing);
            }
            let images = images::in_folder(path, self.problems)?;
            if let Some(table) = beside(csv::ROBOFLOW_NAME).filter(|_| !self.finder.has_labels(&images, entry)) {
                return self.add_csv(table, images, entry, listing);
            }
            images
        } else if !path.is_file() {
            // Reading a named pipe would wait for a writer.
            return Err(Error::input(format!("{}: not a folder or a regular file; correct the path", path.display())));
        } else if has_extension(path, &["json"]) {
            return self.add_coco(path.clone(), entry, listing);
        } else if has_extension(path, &["csv", "tsv"]) && !images::is_list(path) {
            let folder = entry.images.as_ref().filter(|_| entry.whole_folder);
            let images = folder.map(|folder| images::in_folder(folder, self.problems)).transpose()?;
            return self.add_csv(path.clone(), images.unwrap_or_default(), entry, listing);
        } else if is_image(path) {
            vec![path.clone()]
        } else {
            self.finder.lists.insert(path.clone());
            let found = images::in_list(entry, &self.config.bases, self.problems)?;
            listing.missing += found.iter().filter(|path| path.is_none()).count();
            found.into_iter().flatten().collect()
        };
        let claims = self.finder.claim(&images, entry);
        listing.images.extend(images.into_iter().zip(claims.map(Listed::Loose)));
        Ok(())
    }

    fn add_coco(&mut self, path: PathBuf, entry: &Entry, listing: &mut Listing) -> Result<()> {
        let (file, index) = (coco::File::read(&path)?, listing.coco.len());
        let names: Vec<_> = file.images.iter().map(|image| (image.file_name.as_str(), None)).collect();
        self.add_named(&path, &names, entry, listing, |image| Listed::Coco(index, image));
        listing.coco.push((path, file));
        Ok(())
    }

    /// A table has no row for a background, so those of the split's `images` that it does not name are backgrounds.
    fn add_csv(&mut self, path: PathBuf, mut images: Vec<PathBuf>, entry: &Entry, listing: &mut Listing) -> Result<()> {
        let (file, index, first) = (csv::File::read(&path)?, listing.csv.len(), listing.images.len());
        let names: Vec<_> = file.images.iter().map(|image| (image.file_name.as_str(), Some(image.line))).collect();
        self.add_named(&path, &names, entry, listing, |image| Listed::Csv(index, Some(image)));
        let named: HashSet<_> = listing.images[first..].iter().map(|(path, _)| path).collect();
        images.retain(|image| !named.contains(image));
        listing.images.extend(images.into_iter().map(|image| (image, Listed::Csv(index, None))));
        listing.csv.push((path, file));
        Ok(())
    }

    fn add_named(
        &mut self,
        table: &Path,
        names: &[(&str, Option<u32>)],
        entry: &Entry,
        listing: &mut Listing,
        listed: impl Fn(usize) -> Listed,
    ) {
        let found = images::of_table(table, names, entry, self.task, &self.config.bases, self.problems);
        listing.missing += if entry.shared { 0 } else { found.iter().filter(|path| path.is_none()).count() };
        listing.images.extend(found.into_iter().enumerate().filter_map(|(image, path)| Some((path?, listed(image)))));
    }
}
