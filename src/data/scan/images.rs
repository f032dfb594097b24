//! Lists the images that an entry of data.yaml stands for: a folder, a list file, or a COCO or CSV file.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use super::placing::Search;
use crate::data::config::{Bases, Entry, has_extension, portable};
use crate::data::layout::is_passed_over;
use crate::data::problems::{Kind, Problems, excerpt};
use crate::data::{Task, is_image};
use crate::error::{Error, Result};
use crate::files::text::read_text;

/// The largest list of images, in bytes.
pub const LIST_LIMIT: u64 = 1 << 30;
/// The most folders with names like a split's that are searched.
const MAX_ALIKE: usize = 16;
const UNSUPPORTED: [&str; 13] =
    ["heic", "heif", "avif", "gif", "dng", "pfm", "jxl", "jp2", "pbm", "pgm", "ppm", "pnm", "exr"];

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
            let path = folder.join(name);
            let is_folder = file_type.is_ok_and(|kind| kind.is_dir() || (kind.is_symlink() && path.is_dir()));
            if is_passed_over(root, &path, is_folder) {
                continue;
            } else if is_folder {
                pending.push(path);
            } else if is_image(&path) {
                images.push(path);
            } else if has_extension(&path, &UNSUPPORTED) {
                problems.add(Kind::UnsupportedImage, &path, None, "");
            }
        }
    }
    Ok(images)
}

/// Whether a file starts with the path of an image, alone on its line.
pub fn is_list(file: &Path) -> bool {
    let first = |text: String| text.lines().find(|row| !row.trim().is_empty()).map(portable);
    read_text(file, LIST_LIMIT)
        .ok()
        .and_then(first)
        .is_some_and(|row| is_image(&row) && !row.to_string_lossy().contains([',', ';', '\t']))
}

/// The images that a text file names, one on each line. `None` stands for one that is not there.
pub fn in_list(entry: &Entry, bases: &Bases, problems: &mut Problems) -> Result<Vec<Option<PathBuf>>> {
    let list = &entry.path;
    let text = read_text(list, LIST_LIMIT)?;
    let folder = list.parent().unwrap_or(list);
    let rows = text.lines().map(str::trim).zip(1..).filter(|(row, _)| !row.is_empty());
    // Pascal VOC's lists in `ImageSets/Main` hold bare names.
    let voc = || folder.ancestors().take(3).map(|base| base.join("JPEGImages")).find(|images| images.is_dir());
    let pool = entry.images.clone().or_else(voc);
    let is_named = |row: &str| is_image(&portable(row));
    let mut start = rows.clone().take(100).map(|(row, _)| row).peekable();
    if pool.is_none() && start.peek().is_some() && !start.any(is_named) {
        let cure = "a split is a folder of images, a text file with an image's path on each line, or a COCO or CSV file. For a list of bare names, set `images:` to their folder";
        return Err(Error::input(format!("{}: not a list of images; {cure}", list.display())));
    }
    let has_bare_names = rows.clone().any(|(row, _)| !is_named(row));
    let stems = pool.as_deref().filter(|_| has_bare_names).map(by_stem).unwrap_or_default();
    let (mut images, mut named) = (Vec::new(), Vec::new());
    for (row, line) in rows {
        match (stems.get(&portable(row)), &pool) {
            // A commented-out row is an image only if a file is called that.
            _ if row.starts_with('#') && !folder.join(row).exists() => {}
            _ if is_named(row) => named.push((row, Some(line))),
            (Some(image), _) => images.push(Some(image.clone())),
            (None, _) if has_extension(&portable(row), &UNSUPPORTED) => {
                problems.add(Kind::UnsupportedImage, list, Some(line), excerpt(row));
                images.push(None);
            }
            (None, pool) => {
                let cause = pool
                    .as_ref()
                    .map_or("is not an image's path".into(), |pool| format!("is not in {}", pool.display()));
                problems.add(Kind::MissingImage, list, Some(line), format_args!("{} {cause}", excerpt(row)));
                images.push(None);
            }
        }
    }
    let usual: Vec<_> = [folder.to_owned()].into_iter().chain(bases.roots.iter().cloned()).collect();
    let (folders, nearby) = match entry.images.as_slice() {
        // What is left of a path from another machine is not looked for in the working folder.
        [] => (&usual[..], &usual[..usual.len() - 1]),
        declared => (declared, declared),
    };
    let shorten_relative = entry.images.is_some();
    images.extend(
        Search { file: list, bases, folders, nearby, shorten_relative, report_missing: true }.find(&named, problems),
    );
    Ok(images)
}

/// The images in and below a folder, by their paths from it without the extension. Of two, JPEG wins, then PNG.
fn by_stem(folder: &Path) -> HashMap<PathBuf, PathBuf> {
    let mut images = in_folder(folder, &mut Problems::default()).unwrap_or_default();
    images.sort_by_key(|path| (has_extension(path, &["jpg", "jpeg"]), has_extension(path, &["png"])));
    images.into_iter().filter_map(|path| Some((path.strip_prefix(folder).ok()?.with_extension(""), path))).collect()
}

/// The file of each image of a COCO or CSV file, where there is one.
pub fn of_table(
    table: &Path,
    names: &[(&str, Option<u32>)],
    entry: &Entry,
    task: Task,
    bases: &Bases,
    problems: &mut Problems,
) -> Vec<Option<PathBuf>> {
    let search = |folders: &[PathBuf], problems: &mut Problems| {
        let report_missing = !entry.shared;
        Search { file: table, bases, folders, nearby: folders, shorten_relative: true, report_missing }
            .find(names, problems)
    };
    let stem = table.file_stem().unwrap_or_default().to_string_lossy();
    if let Some(declared) = &entry.images {
        // One folder may be named for all splits.
        let mut folders =
            if entry.whole_folder { Vec::new() } else { named_alike(std::slice::from_ref(declared), &stem, task) };
        folders.push(declared.clone());
        return search(&folders, problems);
    }
    let own = table.parent().unwrap_or(table);
    let mut roots: Vec<_> = own.ancestors().take(2).map(Path::to_owned).collect();
    roots.extend(bases.roots.first().filter(|root| root.is_dir()).cloned());
    let holds_any = |folders: &[PathBuf]| search(folders, &mut Problems::default()).iter().any(Option::is_some);
    let mut folders = usual_folders(own, &roots, &stem, task);
    let mut first_try = problems.clone();
    let found = search(&folders, &mut first_try);
    if found.iter().any(Option::is_some) {
        *problems = first_try;
        return found;
    }
    roots.extend(roots.clone().iter().map(|root| root.join("images")));
    let mut alike = named_alike(&roots, &stem, task);
    alike.retain(|folder| holds_any(std::slice::from_ref(folder)));
    // Of two, nothing says which is meant.
    if let [only] = &alike[..] {
        problems.add(
            Kind::Relocated,
            table,
            None,
            format_args!("its images are taken from {}; set `images:` to confirm it", only.display()),
        );
        folders = alike;
    }
    search(&folders, problems)
}

/// The words in a name such as `custom_train2017`.
fn words(name: &str) -> impl Iterator<Item = String> {
    name.split(|c: char| !c.is_alphabetic()).map(str::to_lowercase)
}

fn is_named_for(name: &str, task: Task) -> bool {
    words(name).any(|word| task.spellings().contains(&word.as_str()))
}

/// The split that a table's name speaks of, else the one that it is read for.
fn split_of(stem: &str, task: Task) -> Task {
    [task].into_iter().chain(Task::ALL).find(|task| is_named_for(stem, *task)).unwrap_or(task)
}

/// The folders that exist, of those in which exporters put a table's images. Folders of this split come before folders
/// of all splits, because file names may repeat among splits.
fn usual_folders(own: &Path, roots: &[PathBuf], stem: &str, task: Task) -> Vec<PathBuf> {
    let of_split = |name: &&str| {
        let places = |root: &PathBuf| [root.join(name), root.join("images").join(name), root.join(name).join("images")];
        roots.iter().flat_map(places).collect::<Vec<_>>()
    };
    let of_any = |root: &Path| [root.to_owned(), root.join("images"), root.join("JPEGImages"), root.join("data")];
    let mut folders = of_split(&stem.strip_prefix("instances_").unwrap_or(stem));
    folders.extend(of_any(own));
    folders.extend(split_of(stem, task).spellings().iter().flat_map(of_split));
    folders.extend(roots.iter().flat_map(|root| of_any(root)));
    let mut seen = HashSet::new();
    folders.retain(|folder| seen.insert(folder.clone()) && folder.is_dir());
    folders
}

/// The folders in `roots` that are named for a table's split, such as `train2017`. Those that its name spells out win.
fn named_alike(roots: &[PathBuf], stem: &str, task: Task) -> Vec<PathBuf> {
    let name = |folder: &Path| folder.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let inside = roots.iter().flat_map(std::fs::read_dir).flatten().flatten().map(|entry| entry.path());
    let task = split_of(stem, task);
    let mut folders: Vec<_> = inside.filter(|folder| is_named_for(&name(folder), task) && folder.is_dir()).collect();
    folders.sort_unstable();
    folders.dedup();
    if folders.iter().any(|folder| stem.ends_with(&name(folder))) {
        folders.retain(|folder| stem.ends_with(&name(folder)));
    }
    folders.truncate(MAX_ALIKE);
    folders
}
