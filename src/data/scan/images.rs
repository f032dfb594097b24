//! Lists the images that an entry of data.yaml stands for: a folder, a list file or a COCO file.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use rayon::prelude::*;

use crate::data::config::{Bases, has_extension, portable};
use crate::data::labels::coco;
use crate::data::problems::{Kind, Problems, excerpt};
use crate::data::{Task, is_image};
use crate::error::{Error, Result};
use crate::types::text::read_text;

/// The largest list of images, in bytes.
const LIST_LIMIT: u64 = 1 << 30;
const UNSUPPORTED: [&str; 8] = ["heic", "heif", "avif", "gif", "dng", "pfm", "jxl", "jp2"];

/// The images in a folder and below it.
pub fn in_folder(root: &Path, problems: &mut Problems) -> Result<Vec<PathBuf>> {
    let (mut images, mut pending) = (Vec::new(), vec![root.to_owned()]);
    // Links can lead in circles.
    let mut visited = HashSet::new();
    while let Some(folder) = pending.pop() {
        if !visited.insert(folder.canonicalize().unwrap_or_else(|_| folder.clone())) {
            continue;
        }
        let entries = match std::fs::read_dir(&folder) {
            Ok(entries) => entries,
            Err(cause) if folder == root => return Err(Error::reading(root, cause)),
            Err(cause) => {
                problems.add(Kind::UnreadableImage, &folder, None, format_args!("cannot list this folder: {cause}"));
                continue;
            }
        };
        let mut entries: Vec<_> = entries.flatten().map(|entry| (entry.file_name(), entry.file_type())).collect();
        entries.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        for (name, file_type) in entries {
            let (path, name) = (folder.join(&name), name.as_encoded_bytes());
            if file_type.is_ok_and(|kind| kind.is_dir() || (kind.is_symlink() && path.is_dir())) {
                if !name.starts_with(b".") && name != b"__MACOSX" {
                    pending.push(path);
                }
            } else if name.starts_with(b"._") {
                // macOS leaves these beside every file on a foreign disk.
            } else if is_image(&path) {
                images.push(path);
            } else if has_extension(&path, &UNSUPPORTED) {
                problems.add(Kind::UnsupportedImage, &path, None, "");
            }
        }
    }
    Ok(images)
}

/// The images that a text file names, one on each line.
pub fn in_list(list: &Path, bases: &Bases, problems: &mut Problems) -> Result<Vec<PathBuf>> {
    let text = read_text(list, LIST_LIMIT)?;
    let folder = list.parent().unwrap_or(list);
    let bases = bases.inside(folder);
    let rows = text.lines().map(str::trim).zip(1..).filter(|(row, _)| !row.is_empty());
    // Pascal VOC's lists in `ImageSets/Main` hold bare names.
    let voc = folder.ancestors().take(3).map(|base| base.join("JPEGImages")).find(|images| images.is_dir());
    let find = |row: &str| {
        let in_voc = || {
            let images = voc.as_ref().filter(|_| !is_image(Path::new(row)))?;
            ["jpg", "JPG", "jpeg", "png"]
                .iter()
                .map(|end| images.join(format!("{row}.{end}")))
                .find(|path| path.is_file())
        };
        in_voc().map_or_else(|| bases.find(row).map(|found| found.path), Ok)
    };
    let mut start = rows.clone().take(100).map(|(row, _)| row).peekable();
    if voc.is_none() && start.peek().is_some() && !start.any(|row| is_image(&portable(row))) {
        let cure = "a split is a folder of images, a text file with an image's path on each line, or a COCO .json file";
        return Err(Error::input(format!("{}: not a list of images; {cure}", list.display())));
    }
    let mut images = Vec::new();
    let mut rows = rows.peekable();
    // In pieces, so that a huge file that is no list does not fill the memory with misses.
    while rows.peek().is_some() {
        let piece: Vec<_> = rows.by_ref().take(4096).collect();
        let found: Vec<_> = piece.par_iter().map(|(row, _)| find(row)).collect();
        for ((row, line), found) in piece.into_iter().zip(found) {
            match found {
                Ok(path) if is_image(&path) => images.push(path),
                Ok(_) => problems.add(Kind::UnsupportedImage, list, Some(line), excerpt(row)),
                Err(_) if row.starts_with('#') => {}
                Err(tried) => problems.add(Kind::MissingImage, list, Some(line), Tried(row, &tried)),
            }
        }
    }
    Ok(images)
}

/// The file of each image of a COCO file, where there is one.
pub fn of_coco(
    json: &Path,
    images: &[coco::Image],
    task: Task,
    bases: &Bases,
    problems: &mut Problems,
) -> Vec<Option<PathBuf>> {
    let mut folders = coco_folders(json, task, bases);
    let all = folders.clone();
    folders.retain(|folder| folder.is_dir());
    let find = |image: &coco::Image| {
        let written = portable(&image.file_name);
        // Label Studio and others keep the folders of the machine that they ran on.
        let names = [written.as_path(), Path::new(written.file_name()?)];
        names.iter().flat_map(|name| folders.iter().map(move |folder| folder.join(name))).find(|path| path.is_file())
    };
    let found: Vec<_> = images.par_iter().map(find).collect();
    for (image, _) in images.iter().zip(&found).filter(|(_, path)| path.is_none()) {
        problems.add(Kind::MissingImage, json, None, Tried(&image.file_name, &all));
    }
    found
}

/// Folders of this split come before folders of all splits, because file names may repeat among splits.
fn coco_folders(json: &Path, task: Task, bases: &Bases) -> Vec<PathBuf> {
    let own = json.parent().unwrap_or(json);
    let stem = json.file_stem().unwrap_or_default().to_string_lossy();
    let named = stem.strip_prefix("instances_").unwrap_or(&stem);
    let mut roots: Vec<&Path> = own.ancestors().take(2).collect();
    roots.extend(bases.roots.first().map(PathBuf::as_path).filter(|root| root.is_dir()));
    let of_split = |name: &str| {
        let places = |root: &&Path| [root.join(name), root.join("images").join(name), root.join(name).join("images")];
        roots.iter().flat_map(places).collect::<Vec<_>>()
    };
    let of_any = |root: &Path| [root.to_owned(), root.join("images"), root.join("JPEGImages"), root.join("data")];
    let mut folders = of_split(named);
    folders.extend(of_any(own));
    folders.extend(task.spellings().iter().flat_map(|name| of_split(name)));
    folders.extend(roots.iter().flat_map(|root| of_any(root)));
    let mut seen = HashSet::new();
    folders.retain(|folder| seen.insert(folder.clone()));
    folders
}

/// A name and where it was looked for.
struct Tried<'a>(&'a str, &'a [PathBuf]);

impl std::fmt::Display for Tried<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let places: Vec<_> = self.1.iter().map(|place| place.display().to_string()).collect();
        write!(f, "{}; tried {}", excerpt(self.0), places.join(", "))
    }
}
