//! Finds each image's label file in the usual folders, and the files that no image uses.

use std::collections::{BTreeSet, HashMap};
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use crate::data::config::has_extension;

const IMAGE_FOLDERS: [&str; 5] = ["images", "JPEGImages", "image", "imgs", "img"];
/// In order of preference, in any case.
const LABEL_FOLDERS: [&str; 9] = ["labels", "label", "annotations", "annotation", "ann", "txt", "xml", "xmls", "voc"];
/// Files with a class name on each line. They are never labels.
pub const NAME_LISTS: [&str; 4] = ["classes.txt", "obj.names", "classes.names", "_darknet.labels"];
/// Stems of text files that often lie among labels.
const BYSTANDERS: [&str; 7] = ["readme", "license", "labels", "train", "val", "valid", "test"];

/// The label files of one stem.
#[derive(Default)]
struct Files {
    /// YOLO's, then VOC's.
    names: [Option<OsString>; 2],
    used: bool,
}

#[derive(Default)]
struct Listing {
    folder: PathBuf,
    files: HashMap<OsString, Files>,
    label_folders: Vec<OsString>,
    name_list: Option<PathBuf>,
}

/// Lists each folder once, so an image costs no look at the disk.
#[derive(Default)]
pub struct Finder {
    listings: Vec<Listing>,
    by_path: HashMap<PathBuf, usize>,
    /// For a folder of images, the listings that may hold its labels, best first.
    places: HashMap<PathBuf, Vec<usize>>,
}

/// Stems match as the system's file names do.
fn key(stem: &OsStr) -> OsString {
    if cfg!(any(windows, target_os = "macos")) { stem.to_ascii_lowercase() } else { stem.to_owned() }
}

/// `root/images/train` as `root` and `train`, split at the last folder of images.
fn around_images(folder: &Path) -> Option<(&Path, &Path)> {
    let named = |wanted: &&str| {
        folder.ancestors().find(|path| path.file_name().is_some_and(|name| name.eq_ignore_ascii_case(wanted)))
    };
    let images = IMAGE_FOLDERS.iter().filter_map(named).max_by_key(|path| path.as_os_str().len())?;
    Some((images.parent()?, folder.strip_prefix(images).ok()?))
}

/// The labels of the images in `folder` are at `base/LABEL_FOLDER/rest` for one of these pairs, or beside them.
fn patterns(folder: &Path) -> Vec<(&Path, &Path)> {
    let nothing = Path::new("");
    let mut patterns: Vec<_> = around_images(folder).into_iter().chain([(folder, nothing)]).collect();
    if let (Some(parent), Some(name)) = (folder.parent(), folder.file_name()) {
        patterns.extend([(parent, Path::new(name)), (parent, nothing)]);
    }
    patterns.extend(around_images(folder).map(|(root, _)| (root, nothing)));
    patterns
}

/// The main places in which labels for the images in `folder` are looked for, for messages.
pub fn usual_places(folder: &Path) -> Vec<PathBuf> {
    let (base, rest) = patterns(folder)[0];
    let mut places = vec![base.join("labels").join(rest), folder.to_owned(), base.join("Annotations").join(rest)];
    places.extend(patterns(folder).iter().map(|(base, rest)| base.join("labels").join(rest)));
    let mut seen = BTreeSet::new();
    places
        .into_iter()
        .map(|place| place.components().collect::<PathBuf>())
        .filter(|place| seen.insert(place.clone()))
        .collect()
}

impl Finder {
    /// The image's YOLO file, else its VOC file.
    pub fn label_file(&mut self, image: &Path) -> Option<PathBuf> {
        let folder = image.parent()?;
        if !self.places.contains_key(folder) {
            let places = self.find_places(folder);
            self.places.insert(folder.to_owned(), places);
        }
        // Some tools append to the whole name: `a.jpg.txt`.
        let keys = [key(image.file_stem()?), key(image.file_name()?)];
        let mut found = [None, None];
        for &place in &self.places[folder] {
            let listing = &mut self.listings[place];
            for key in &keys {
                let Some(files) = listing.files.get_mut(key) else { continue };
                files.used = true;
                for (slot, name) in found.iter_mut().zip(&files.names).filter(|(slot, _)| slot.is_none()) {
                    *slot = name.as_ref().map(|name| listing.folder.join(name));
                }
            }
        }
        found.into_iter().flatten().next()
    }

    fn find_places(&mut self, folder: &Path) -> Vec<usize> {
        let mut places = Vec::new();
        for (base, rest) in patterns(folder) {
            if base == folder {
                places.push(self.list(folder));
            }
            let index = self.list(base);
            for name in self.listings[index].label_folders.clone() {
                places.push(self.list(&base.join(name).join(rest).components().collect::<PathBuf>()));
            }
        }
        places.retain(|&place| !self.listings[place].files.is_empty());
        places
    }

    fn list(&mut self, folder: &Path) -> usize {
        if let Some(&index) = self.by_path.get(folder) {
            return index;
        }
        let mut listing = Listing { folder: folder.to_owned(), ..Listing::default() };
        let rank = |name: &OsStr| LABEL_FOLDERS.iter().position(|usual| name.eq_ignore_ascii_case(usual));
        for name in std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.file_name()) {
            let path = Path::new(&name);
            if rank(&name).is_some() {
                listing.label_folders.push(name);
            } else if NAME_LISTS.iter().any(|list| name.eq_ignore_ascii_case(list)) {
                listing.name_list = listing.name_list.max(Some(folder.join(name)));
            } else if let (Some(stem), true) = (path.file_stem(), has_extension(path, &["txt", "xml"])) {
                let (key, format) = (key(stem), usize::from(has_extension(path, &["xml"])));
                listing.files.entry(key).or_default().names[format] = Some(name);
            }
        }
        listing.label_folders.sort_by_key(|name| (rank(name), name.clone()));
        self.by_path.insert(folder.to_owned(), self.listings.len());
        self.listings.push(listing);
        self.listings.len() - 1
    }

    /// Files like `classes.txt` in `folder`, or among or near the labels that were asked for.
    pub fn name_lists(&mut self, folder: &Path) -> Vec<PathBuf> {
        self.list(folder);
        let holds_labels = |listing: &&Listing| listing.files.values().any(|files| files.used);
        let mut near: BTreeSet<&Path> =
            self.listings.iter().filter(holds_labels).flat_map(|listing| listing.folder.ancestors().take(3)).collect();
        near.insert(folder);
        // Above the description's folder lies someone else's data.
        near.retain(|place| *place == folder || !folder.starts_with(place));
        let listed = near.into_iter().filter_map(|place| self.by_path.get(place));
        listed.filter_map(|&index| self.listings[index].name_list.clone()).collect()
    }

    /// The label files whose stem no image had, sorted, from folders that are meant for labels.
    pub fn unused(&self) -> Vec<PathBuf> {
        let first_places: BTreeSet<_> = self.places.values().filter_map(|places| places.first()).collect();
        let mut unused = Vec::new();
        for (index, listing) in self.listings.iter().enumerate() {
            if first_places.contains(&index) || listing.files.values().any(|files| files.used) {
                let bystander = |stem: &OsStr| {
                    let stem = stem.to_string_lossy().to_lowercase();
                    BYSTANDERS.iter().any(|name| stem.split('.').next() == Some(name))
                };
                let spare = listing.files.iter().filter(|(stem, files)| !files.used && !bystander(stem));
                unused.extend(
                    spare.flat_map(|(_, files)| files.names.iter().flatten()).map(|name| listing.folder.join(name)),
                );
            }
        }
        unused.sort_unstable();
        unused
    }
}
