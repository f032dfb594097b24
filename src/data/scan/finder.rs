//! Finds each image's label file, and the files that no image uses.
//!
//! A label file belongs to the image whose path mirrors its own. Only where nothing mirrors is a folder of labels read
//! as flat, by file name alone. No label file is given to two images.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::ops::Range;
use std::path::{Path, PathBuf};

use unicode_normalization::UnicodeNormalization;

use crate::data::config::{Entry, has_extension};
use crate::data::layout::{IMAGE_FOLDERS, LABEL_FOLDERS};

/// Files with a class name on each line. They are never labels.
pub const NAME_LISTS: [&str; 4] = ["classes.txt", "obj.names", "classes.names", "_darknet.labels"];
/// Stems of text files that often lie among labels.
const BYSTANDERS: [&str; 8] = ["readme", "license", "classes", "labels", "train", "val", "valid", "test"];
/// YOLO, Pascal VOC and LabelMe, in order of preference.
const FORMATS: [&str; 3] = ["txt", "xml", "json"];
/// JSON beside an image is often no label, so it settles nothing about a folder.
const JSON: usize = 2;
/// The rank of a place that is read by file name alone.
const FLAT: usize = usize::MAX;

#[derive(Default)]
struct Listing {
    folder: PathBuf,
    /// The label files of each stem, by format.
    files: HashMap<OsString, [Option<usize>; FORMATS.len()]>,
    label_folders: Vec<OsString>,
    name_list: Option<PathBuf>,
    /// An image has a namesake here.
    touched: bool,
    /// An image looks here first.
    expected: bool,
}

struct LabelFile {
    listing: usize,
    name: OsString,
    format: usize,
}

/// The label files that an image might have.
struct Claim {
    image: PathBuf,
    /// Each with the rank of its place, best first.
    files: Vec<(usize, usize)>,
    /// The description names its folder of labels.
    declared: bool,
}

/// What an image gets.
#[derive(Clone, Default)]
pub struct Pairing {
    pub file: Option<PathBuf>,
    /// Its other label files.
    pub hidden: Vec<PathBuf>,
    /// Another image has as good a claim to `file`.
    pub contested: bool,
    /// Only their names link the two, and nothing says that they should.
    pub by_name: bool,
}

/// Lists each folder once, so an image costs no look at the disk.
#[derive(Default)]
pub struct Finder {
    listings: Vec<Listing>,
    by_path: HashMap<PathBuf, usize>,
    files: Vec<LabelFile>,
    claims: Vec<Claim>,
    /// Files that have the name of an image with labels of its own, as an export in another format has.
    superseded: HashSet<usize>,
    /// Lists of images, which may lie among the labels.
    pub lists: HashSet<PathBuf>,
}

pub fn is_bystander(stem: &OsStr) -> bool {
    let stem = stem.to_string_lossy().to_lowercase();
    BYSTANDERS.iter().any(|name| stem.split('.').next() == Some(name))
}

/// Stems match as the system's file names do, and also where macOS has taken their accents apart.
fn key(stem: &OsStr) -> OsString {
    let composed = stem.to_str().filter(|stem| !stem.is_ascii()).map(|stem| stem.nfc().collect::<String>());
    let stem = composed.map_or_else(|| stem.to_owned(), OsString::from);
    if cfg!(any(windows, target_os = "macos")) { stem.to_ascii_lowercase() } else { stem }
}

/// `root/images/train` as `root` and `train`, split at the last folder of images.
fn around_images(folder: &Path) -> Option<(&Path, &Path)> {
    let named = |wanted: &&str| {
        folder.ancestors().find(|path| path.file_name().is_some_and(|name| name.eq_ignore_ascii_case(wanted)))
    };
    let images = IMAGE_FOLDERS.iter().filter_map(named).max_by_key(|path| path.as_os_str().len())?;
    Some((images.parent()?, folder.strip_prefix(images).ok()?))
}

/// The labels of the images in `folder` are at `base/LABEL_FOLDER/rest` for one of these, or beside them. Each has a rank.
fn patterns(folder: &Path) -> Vec<(&Path, &Path, usize)> {
    let nothing = Path::new("");
    let mut patterns: Vec<_> = around_images(folder).map(|(root, rest)| (root, rest, 0)).into_iter().collect();
    patterns.push((folder, nothing, 1));
    if let (Some(parent), Some(name)) = (folder.parent(), folder.file_name()) {
        patterns.extend([(parent, Path::new(name), 2), (parent, nothing, FLAT)]);
    }
    patterns.extend(around_images(folder).map(|(root, _)| (root, nothing, FLAT)));
    patterns
}

/// The main places in which labels for the images in `folder` are looked for, for messages.
pub fn usual_places(folder: &Path) -> Vec<PathBuf> {
    let (base, rest, _) = patterns(folder)[0];
    let mut places = vec![base.join("labels").join(rest), folder.to_owned(), base.join("Annotations").join(rest)];
    places.extend(patterns(folder).iter().map(|(base, rest, _)| base.join("labels").join(rest)));
    let mut seen = BTreeSet::new();
    places
        .into_iter()
        .map(|place| place.components().collect::<PathBuf>())
        .filter(|place| seen.insert(place.clone()))
        .collect()
}

impl Finder {
    /// Notes the label files that these images might have. The numbers are theirs in what [`Self::settle`] returns.
    pub fn claim(&mut self, images: &[PathBuf], entry: &Entry) -> Range<usize> {
        let (first, mut places) = (self.claims.len(), HashMap::new());
        for image in images {
            let folder = image.parent().unwrap_or(image);
            let places = places.entry(folder).or_insert_with(|| self.places(folder, entry));
            let mut files: Vec<(usize, usize)> = Vec::new();
            for &(place, rank) in &*places {
                let listing = &mut self.listings[place];
                // Some tools append to the whole name: `a.jpg.txt`.
                let keys = [image.file_name(), image.file_stem()].into_iter().flatten().map(key);
                let before = files.len();
                files.extend(
                    keys.filter_map(|key| listing.files.get(&key)).flatten().flatten().map(|file| (*file, rank)),
                );
                listing.touched |= files.len() > before;
            }
            files.sort_by_key(|(file, _)| self.files[*file].format);
            self.claims.push(Claim { image: image.clone(), files, declared: entry.labels.is_some() });
        }
        first..self.claims.len()
    }

    /// Whether any of these images has a YOLO or VOC file where the path rule puts it.
    pub fn has_labels(&mut self, images: &[PathBuf], entry: &Entry) -> bool {
        let claims = self.claim(images, entry);
        let claims: Vec<_> = self.claims.drain(claims).collect();
        claims.iter().any(|claim| self.mirrored(claim).next().is_some())
    }

    fn mirrored<'a>(&'a self, claim: &'a Claim) -> impl Iterator<Item = &'a LabelFile> {
        let exact = claim.files.iter().filter(|(_, rank)| *rank != FLAT);
        exact.map(|(file, _)| &self.files[*file]).filter(|file| file.format != JSON)
    }

    /// Whether an image may get a label file by name alone, which the images of any other split could dispute.
    pub fn has_flat_claims(&self) -> bool {
        self.claims.iter().flat_map(|claim| &claim.files).any(|(_, rank)| *rank == FLAT)
    }

    /// Decides every claim.
    pub fn settle(&mut self) -> Vec<Pairing> {
        self.drop_needless_flat_claims();
        let mut claimants = HashMap::<usize, Vec<(usize, &Path)>>::new();
        for claim in &self.claims {
            if let Some(&(file, rank)) = claim.files.first() {
                claimants.entry(file).or_default().push((rank, &claim.image));
            }
        }
        // Two paths may lead to one image.
        let real = |image: &Path| image.canonicalize().unwrap_or_else(|_| image.to_owned());
        let owners = claimants.into_iter().filter_map(|(file, mut rivals)| {
            rivals.sort_unstable();
            rivals.dedup();
            let best = rivals.iter().take_while(|(rank, _)| *rank == rivals[0].0).map(|(_, image)| real(image));
            (rivals.len() > 1).then(|| (file, best.collect()))
        });
        let owners: HashMap<usize, HashSet<PathBuf>> = owners.collect();
        let pair = |claim: &Claim| {
            let (&(file, rank), others) = claim.files.split_first()?;
            let owners = owners.get(&file);
            owners.is_none_or(|owners| owners.contains(&real(&claim.image))).then(|| Pairing {
                file: Some(self.path(file)),
                hidden: others.iter().map(|(other, _)| self.path(*other)).collect(),
                contested: owners.is_some_and(|owners| owners.len() > 1),
                by_name: rank == FLAT && !claim.declared,
            })
        };
        self.claims.iter().map(|claim| pair(claim).unwrap_or_default()).collect()
    }

    /// A folder of images that has mirrored labels takes none by name, and a tree of labels that mirrors gives none.
    fn drop_needless_flat_claims(&mut self) {
        let (mut served, mut mirrors) = (HashSet::new(), BTreeSet::new());
        for claim in &self.claims {
            for file in self.mirrored(claim) {
                served.insert(claim.image.parent());
                mirrors.insert(file.listing);
            }
        }
        let labelled = self.claims.iter().filter(|claim| self.mirrored(claim).next().is_some());
        self.superseded = labelled.flat_map(|claim| &claim.files).map(|(file, _)| *file).collect();
        let above = mirrors.iter().flat_map(|listing| self.listings[*listing].folder.ancestors());
        let mirrors: HashSet<_> = above.filter_map(|folder| self.by_path.get(folder)).collect();
        let served: Vec<_> = self.claims.iter().map(|claim| served.contains(&claim.image.parent())).collect();
        for (claim, served) in self.claims.iter_mut().zip(served) {
            claim
                .files
                .retain(|(file, rank)| *rank != FLAT || !(served || mirrors.contains(&self.files[*file].listing)));
        }
    }

    fn path(&self, file: usize) -> PathBuf {
        self.listings[self.files[file].listing].folder.join(&self.files[file].name)
    }

    /// The listings that may hold the labels of the images in `folder`, best first, each with its rank.
    fn places(&mut self, folder: &Path, entry: &Entry) -> Vec<(usize, usize)> {
        let mut places = Vec::new();
        if let Some(labels) = &entry.labels {
            let below = |root: Option<&Path>| folder.strip_prefix(root?).ok();
            let own = Some(entry.path.as_path()).filter(|path| path.is_dir());
            let last = folder.file_name().map(Path::new).filter(|_| own.is_none() && entry.images.is_none());
            let in_images = around_images(folder)
                .map(|(_, rest)| rest)
                .filter(|rest| below(own).is_none_or(|inner| rest.ends_with(inner)));
            let rests =
                [below(entry.images.as_deref()), below(own.and_then(Path::parent)), in_images, below(own), last];
            let listings: Vec<_> = rests.into_iter().flatten().map(|rest| self.list(&labels.join(rest))).collect();
            places.extend(
                listings.into_iter().find(|place| !self.listings[*place].files.is_empty()).map(|place| (place, 0)),
            );
            places.push((self.list(labels), FLAT));
        } else {
            for (base, rest, rank) in patterns(folder) {
                let index = self.list(base);
                places.extend((base == folder).then_some((index, rank)));
                for name in self.listings[index].label_folders.clone() {
                    places.push((self.list(&base.join(name).join(rest)), rank));
                }
            }
        }
        let mut seen = HashSet::new();
        places.retain(|(place, _)| !self.listings[*place].files.is_empty() && seen.insert(*place));
        if let Some((first, _)) = places.first() {
            self.listings[*first].expected = true;
        }
        places
    }

    fn list(&mut self, folder: &Path) -> usize {
        if let Some(&index) = self.by_path.get(folder) {
            return index;
        }
        let index = self.listings.len();
        let mut listing = Listing { folder: folder.components().collect(), ..Listing::default() };
        let rank = |name: &OsStr| LABEL_FOLDERS.iter().position(|usual| name.eq_ignore_ascii_case(usual));
        for name in std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.file_name()) {
            let path = Path::new(&name);
            let format = FORMATS.iter().position(|format| has_extension(path, &[format]));
            if rank(&name).is_some() {
                listing.label_folders.push(name);
            } else if NAME_LISTS.iter().any(|list| name.eq_ignore_ascii_case(list)) {
                listing.name_list = listing.name_list.max(Some(folder.join(name)).filter(|list| list.is_file()));
            } else if let (Some(stem), Some(format), false) =
                (path.file_stem(), format, name.as_encoded_bytes().starts_with(b"._"))
            {
                listing.files.entry(key(stem)).or_default()[format] = Some(self.files.len());
                self.files.push(LabelFile { listing: index, name, format });
            }
        }
        listing.label_folders.sort_by_key(|name| (rank(name), name.clone()));
        self.by_path.insert(folder.to_owned(), index);
        self.listings.push(listing);
        index
    }

    /// Files like `classes.txt` in `folder`, or among or near the labels that were asked for.
    pub fn name_lists(&mut self, folder: &Path) -> Vec<PathBuf> {
        self.list(folder);
        let touched = self.listings.iter().filter(|listing| listing.touched);
        let mut near: BTreeSet<&Path> = touched.flat_map(|listing| listing.folder.ancestors().take(3)).collect();
        near.insert(folder);
        // Above the description's folder lies someone else's data.
        near.retain(|place| *place == folder || !folder.starts_with(place));
        let listed = near.into_iter().filter_map(|place| self.by_path.get(place));
        listed.filter_map(|&index| self.listings[index].name_list.clone()).collect()
    }

    /// The label files that no image claims, sorted, from folders that are meant for labels.
    pub fn unused(&self) -> Vec<PathBuf> {
        let claimed: HashSet<_> = self.claims.iter().flat_map(|claim| &claim.files).map(|(file, _)| *file).collect();
        let taken = self.claims.iter().filter_map(|claim| claim.files.first()).map(|(file, _)| &self.files[*file]);
        let with_json: HashSet<_> = taken.filter(|file| file.format == JSON).map(|file| file.listing).collect();
        let is_spare = |(index, file): &(usize, &LabelFile)| {
            let listing = &self.listings[file.listing];
            let among_labels = if file.format == JSON {
                with_json.contains(&file.listing)
            } else {
                listing.touched || listing.expected
            };
            among_labels && !claimed.contains(index) && !self.superseded.contains(index) && !is_bystander(&file.name)
        };
        let mut unused: Vec<_> =
            self.files.iter().enumerate().filter(is_spare).map(|(index, _)| self.path(index)).collect();
        unused.retain(|file| !self.lists.contains(file));
        unused.sort_unstable();
        unused
    }
}
