//! Finds what a path in a dataset's files means, trying the sensible bases in a fixed order.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::path::{Component, Path, PathBuf};

/// The most parts at the end of a path from another machine that are looked for here.
pub const MAX_TAIL: usize = 8;

/// A path as written on any system: quotes go, backslashes separate, and `~` is the home folder.
pub fn portable(text: &str) -> PathBuf {
    let text = text.trim();
    let text = text.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).unwrap_or(text).replace('\\', "/");
    text.strip_prefix("~/").and_then(|rest| Some(dirs::home_dir()?.join(rest))).unwrap_or_else(|| text.into())
}

/// The same file without `.` and `..` in its path, unless a link makes that another file.
pub fn tidy(path: PathBuf) -> PathBuf {
    let mut plain = PathBuf::new();
    for component in path.components() {
        if component != Component::ParentDir || !plain.pop() {
            plain.push(component);
        }
    }
    if plain.canonicalize().ok() == path.canonicalize().ok() { plain } else { path }
}

/// The names in a path, and whether it is absolute on some system.
pub fn parts(path: &Path) -> (Vec<&OsStr>, bool) {
    let names = path.components().filter(|part| matches!(part, Component::Normal(_)));
    let names: Vec<_> = names.map(Component::as_os_str).collect();
    let has_drive = names.first().is_some_and(|drive| matches!(drive.as_encoded_bytes(), [_, b':']));
    (names, path.has_root() || has_drive)
}

/// Finds paths that were written on a system that ignores case. Each folder is listed once.
#[derive(Default)]
pub struct Disk(HashMap<PathBuf, HashMap<String, Vec<OsString>>>);

impl Disk {
    /// The path as it is spelled here.
    pub fn find(&mut self, path: &Path) -> Option<PathBuf> {
        let known = path.ancestors().find(|start| start.exists())?;
        path.strip_prefix(known).ok()?.iter().try_fold(known.to_owned(), |folder, name| self.child(&folder, name))
    }

    /// The entry of `folder` with this name, else the only one that differs from it only in case or in how accents are composed.
    pub fn child(&mut self, folder: &Path, name: &OsStr) -> Option<PathBuf> {
        let folded = |name: &OsStr| crate::files::text::folded(&name.to_string_lossy());
        let listing = self.0.entry(folder.to_owned()).or_insert_with(|| {
            let mut listing = HashMap::<_, Vec<_>>::new();
            for name in std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.file_name()) {
                listing.entry(folded(&name)).or_default().push(name);
            }
            listing
        });
        let (alike, path) = (listing.get(&folded(name)).map_or(&[][..], Vec::as_slice), folder.join(name));
        match alike {
            _ if alike.iter().any(|other| other == name) || path.exists() => Some(path),
            [only] => Some(folder.join(only)),
            _ => None,
        }
    }
}

pub struct Found {
    pub path: PathBuf,
    /// The path as written leads nowhere, and this is the likeliest meaning.
    pub guessed: bool,
}

/// The folders that relative paths may start from.
#[derive(Clone, Debug)]
pub struct Bases {
    /// The folder of the description.
    pub folder: PathBuf,
    /// In the order in which they are tried.
    pub roots: Vec<PathBuf>,
    /// The roots from this one on ignore the description's `path`.
    first_guess: usize,
}

impl Bases {
    /// `path` is the description's entry of that name.
    pub fn new(folder: &Path, path: Option<&str>) -> Self {
        let here = std::env::current_dir().unwrap_or_default();
        let mut roots = Vec::new();
        if let Some(path) = path.map(portable) {
            roots.extend([folder.join(&path), here.join(&path)]);
            // YOLOv5's descriptions lie in `data` and start from the folder above it.
            roots.extend(folder.parent().map(|parent| parent.join(&path)));
            roots.extend(
                path.file_name().filter(|_| path.is_relative()).map(|name| crate::data::datasets_dir().join(name)),
            );
        }
        let first_guess = if roots.is_empty() { usize::MAX } else { roots.len() };
        roots.extend([folder.to_owned(), here]);
        Self { folder: folder.to_owned(), roots, first_guess }
    }

    /// Whether a relative path may start with this name and not mean it: CVAT starts paths with `data/`, and
    /// Roboflow's downloader with the dataset's folder.
    pub fn is_idle_start(&self, name: &OsStr) -> bool {
        name == "data" || Some(name) == self.folder.file_name()
    }

    /// The first place that exists, or all places tried.
    pub fn find(&self, text: &str) -> Result<Found, Vec<PathBuf>> {
        let mut tried = Vec::new();
        for (place, guessed) in self.places(&portable(text)) {
            let path: PathBuf = place.components().collect();
            if !tried.contains(&path) {
                if path.exists() {
                    return Ok(Found { path, guessed });
                }
                tried.push(path);
            }
        }
        let mut disk = Disk::default();
        let respelled = tried.iter().find_map(|path| disk.find(path));
        respelled.map(|path| Found { path, guessed: true }).ok_or(tried)
    }

    fn places<'a>(&'a self, path: &'a Path) -> impl Iterator<Item = (PathBuf, bool)> + 'a {
        let (parts, absolute) = parts(path);
        // How many leading parts may be dropped.
        let dropped = if absolute {
            // A bare `images` is no guess for a missing `valid/images`: it may be the training set.
            let kept = if path.ends_with("images") && parts.len() > 1 { 2 } else { 1 };
            parts.len().saturating_sub(MAX_TAIL)..(parts.len() + 1).saturating_sub(kept)
        } else if parts.len() > 1 && self.is_idle_start(parts[0]) {
            0..2
        } else {
            // Roboflow writes `../train/images` for `train/images`.
            0..1
        };
        let tails = dropped.map(move |count| (parts.iter().skip(count).collect::<PathBuf>(), absolute));
        std::iter::once((path.to_owned(), false)).chain(tails).flat_map(move |(tail, guessed)| {
            // What is left of a path from another machine is only looked for inside the dataset.
            let roots = &self.roots[..self.roots.len() - usize::from(guessed)];
            roots.iter().enumerate().map(move |(index, root)| {
                (root.join(&tail), guessed || (index >= self.first_guess && tail.is_relative()))
            })
        })
    }
}
