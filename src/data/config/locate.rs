//! Finds what a path in a dataset's files means, trying the sensible bases in a fixed order.

use std::path::{Component, Path, PathBuf};

/// The most parts at the end of a path from another machine that are looked for here.
const MAX_TAIL: usize = 8;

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

    /// The bases for paths inside a file that lies in `folder`.
    pub fn inside(&self, folder: &Path) -> Self {
        let roots = [folder.to_owned()].into_iter().chain(self.roots.iter().cloned()).collect();
        Self { folder: self.folder.clone(), roots, first_guess: usize::MAX }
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
        Err(tried)
    }

    fn places<'a>(&'a self, path: &'a Path) -> impl Iterator<Item = (PathBuf, bool)> + 'a {
        let parts: Vec<_> = path.components().filter(|part| matches!(part, Component::Normal(_))).collect();
        let first = parts.first().map(|part| part.as_os_str());
        let absolute = path.has_root() || first.is_some_and(|drive| matches!(drive.as_encoded_bytes(), [_, b':']));
        // How many leading parts may be dropped.
        let dropped = if absolute {
            // A bare `images` is no guess for a missing `valid/images`: it may be the training set.
            let kept = if path.ends_with("images") && parts.len() > 1 { 2 } else { 1 };
            parts.len().saturating_sub(MAX_TAIL)..(parts.len() + 1).saturating_sub(kept)
        } else if first.is_some_and(|first| first == "data" || Some(first) == self.folder.file_name())
            && parts.len() > 1
        {
            // CVAT starts paths with `data/`, and Roboflow's downloader with the dataset's folder.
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
