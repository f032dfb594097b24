//! Detections as labels for a person to correct: YOLO text files with `classes.txt`, as labelImg reads them, and an
//! archive that CVAT imports. No label is ever replaced.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::io::{Cursor, Write};
use std::path::{Path, PathBuf};

use zip::write::{SimpleFileOptions, ZipWriter};

use super::Detection;
use super::labels::row;
use crate::error::{Error, Result};
use crate::files::atomic;
use crate::files::text::read_text;
use crate::geometry::{Rect, Size};
use crate::report::{printable, some_of};

pub const CLASSES: &str = "classes.txt";
pub const CVAT: &str = "cvat.zip";
const TEXT_LIMIT: u64 = 64 << 20;

/// The label files of some photos, laid out in a folder as the photos are under theirs.
pub struct Prelabels {
    folder: PathBuf,
    /// Each photo's path from the photos' folder.
    places: BTreeMap<PathBuf, PathBuf>,
    /// As `classes.txt` has them.
    names: Vec<String>,
    /// The line of each of the model's classes there.
    lines: Vec<usize>,
}

/// Whether a photo gets a label.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Standing {
    New,
    Labelled,
    /// Its label file would also be another photo's, or the list of classes.
    Ambiguous,
}

impl Prelabels {
    /// `photos` lie under `base`. A `classes.txt` that is there keeps its order. Nothing is written yet.
    pub fn plan(folder: &Path, base: &Path, photos: &[PathBuf], model_names: &[String]) -> Result<Self> {
        let place = |photo: &PathBuf| (photo.clone(), photo.strip_prefix(base).unwrap_or(photo).to_owned());
        let places: BTreeMap<_, _> = photos.iter().map(place).collect();
        let own: Vec<String> = model_names.iter().map(|name| printable(name.trim())).collect();
        let mut planned = Self { folder: folder.into(), places, lines: (0..own.len()).collect(), names: own };
        let mut first: Option<PathBuf> = None;
        for list in planned.class_lists().into_iter().filter(|list| list.exists()) {
            let names: Vec<String> =
                read_text(&list, TEXT_LIMIT)?.trim_end().lines().map(|it| it.trim().into()).collect();
            match &first {
                _ if names == planned.names => {}
                None => planned.follow(names, &list)?,
                Some(first) => {
                    let (first, list) = (first.display(), list.display());
                    return Err(Error::input(format!("{list}: it differs from {first}; label one folder at a time")));
                }
            }
            first.get_or_insert(list);
        }
        Ok(planned)
    }

    /// Numbers the model's classes as `names` do.
    fn follow(&mut self, names: Vec<String>, list: &Path) -> Result<()> {
        let lines: HashMap<&String, usize> = names.iter().enumerate().map(|(line, name)| (name, line)).rev().collect();
        let lacking: Vec<_> = self.names.iter().filter(|name| !lines.contains_key(name)).collect();
        if !lacking.is_empty() {
            return Err(Error::input(format!(
                "{}: it lacks the model's {}; add a line for each at its end, or choose another --output",
                list.display(),
                some_of(lacking.into_iter())
            )));
        }
        self.lines = self.names.iter().map(|name| lines[name]).collect();
        self.names = names;
        Ok(())
    }

    /// labelImg looks for the list beside each label.
    fn class_lists(&self) -> BTreeSet<PathBuf> {
        let beside = self.places.values().map(|place| self.folder.join(place).with_file_name(CLASSES));
        beside.chain([self.folder.join(CLASSES)]).collect()
    }

    fn label(&self, place: &Path) -> PathBuf {
        self.folder.join(place).with_extension("txt")
    }

    /// Each photo, in order.
    pub fn standings(&self) -> Vec<(&Path, Standing)> {
        // Windows and macOS take names that differ in case for one.
        let key = |path: &Path| path.to_string_lossy().to_lowercase();
        let mut claims: HashMap<String, usize> = HashMap::new();
        for file in self.places.values().map(|place| self.label(place)).chain(self.class_lists()) {
            *claims.entry(key(&file)).or_default() += 1;
        }
        let standing = |place: &Path| match self.label(place) {
            label if claims[&key(&label)] > 1 => Standing::Ambiguous,
            // A new text file would hide a label in another format.
            label if ["txt", "xml", "json"].iter().any(|end| label.with_extension(end).symlink_metadata().is_ok()) => {
                Standing::Labelled
            }
            _ => Standing::New,
        };
        self.places.iter().map(|(photo, place)| (photo.as_path(), standing(place))).collect()
    }

    /// Makes the folders, each with its `classes.txt`.
    pub fn begin(&self) -> Result<()> {
        let mut missing = self.class_lists().into_iter().filter(|list| !list.exists());
        missing.try_for_each(|list| create(&list, &self.name_list()))
    }

    fn name_list(&self) -> String {
        self.names.iter().map(|name| format!("{name}\n")).collect()
    }

    /// A photo without detections gets no file, since an empty one would say that it shows nothing.
    pub fn write(&self, photo: &Path, detections: &[Detection], size: Size) -> Result<()> {
        let row = |found: &Detection| {
            let [left, top, right, bottom] = found.xyxy;
            row(self.lines[found.class], Rect::new(left, top, right, bottom), size, None)
        };
        match detections {
            [] => Ok(()),
            _ => create(&self.label(&self.places[photo]), &detections.iter().map(row).collect::<String>()),
        }
    }

    /// Packs the photos' labels, earlier ones too, in CVAT's format "YOLO 1.1". It has a file for every photo.
    pub fn pack_for_cvat(&self) -> Result<()> {
        let path = self.folder.join(CVAT);
        let inner = |place: &Path| {
            let parts: Vec<_> = place.iter().map(|part| part.to_string_lossy()).collect();
            format!("obj_train_data/{}", parts.join("/"))
        };
        let (mut files, mut list) = (Vec::new(), String::new());
        for (photo, _) in self.standings().into_iter().filter(|&(_, standing)| standing != Standing::Ambiguous) {
            let (place, label) = (&self.places[photo], self.label(&self.places[photo]));
            let rows = if label.is_file() { read_text(&label, TEXT_LIMIT)? } else { String::new() };
            files.push((inner(&place.with_extension("txt")), rows));
            list += &format!("data/{}\n", inner(place));
        }
        let description = format!("classes = {}\ntrain = data/train.txt\nnames = data/obj.names\n", self.names.len());
        let own = [("obj.data", description), ("obj.names", self.name_list()), ("train.txt", list)];
        atomic::replace(&path, |out| {
            let mut archive = ZipWriter::new(Cursor::new(Vec::new()));
            for (name, text) in own.map(|(name, text)| (name.to_owned(), text)).into_iter().chain(files) {
                archive.start_file(name, SimpleFileOptions::default())?;
                archive.write_all(text.as_bytes())?;
            }
            out.write_all(archive.finish()?.get_ref())
        })
    }
}

/// Writes a file that is not there, and leaves nothing if it fails.
fn create(path: &Path, text: &str) -> Result<()> {
    let created = path.parent().map_or(Ok(()), std::fs::create_dir_all).and_then(|()| File::create_new(path));
    let written =
        created.and_then(|mut file| file.write_all(text.as_bytes()).inspect_err(|_| drop(std::fs::remove_file(path))));
    written.map_err(|cause| Error::writing(path, cause))
}
