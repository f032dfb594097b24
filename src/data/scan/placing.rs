//! Finds the images that a list, a COCO file or a CSV file names, without taking a namesake for one that is missing.
//!
//! Names that were written with the same folder are all looked for in one folder here. The start of a path is dropped
//! only if no path that starts alike was found with less dropped.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::fmt;
use std::path::{Path, PathBuf};

use crate::data::config::{Bases, Disk, MAX_TAIL, parts, portable};
use crate::data::problems::{Kind, Problems, excerpt};

/// No system has longer paths.
const MAX_PATH_BYTES: usize = 4096;

pub struct Search<'a> {
    /// The file that names the images.
    pub file: &'a Path,
    pub bases: &'a Bases,
    /// Where a path may start, best first.
    pub folders: &'a [PathBuf],
    /// Those of them in which the rest of a shortened path is looked for.
    pub nearby: &'a [PathBuf],
    /// Whether relative paths are shortened, as absolute ones are.
    pub shorten_relative: bool,
    /// Whether an image that is not there is worth a warning.
    pub report_missing: bool,
}

/// The names that share a written folder, and the folder that it is here.
struct Group<'a> {
    written: &'a Path,
    members: Vec<usize>,
    found: Option<Place>,
}

struct Place {
    folder: PathBuf,
    /// How many leading parts of the written folder a guess has dropped.
    dropped: Option<usize>,
}

impl Search<'_> {
    /// The file of each name, where there is one. A name comes with its line.
    pub fn find(&self, names: &[(&str, Option<u32>)], problems: &mut Problems) -> Vec<Option<PathBuf>> {
        let written: Vec<_> =
            names.iter().map(|(name, _)| portable(if name.len() > MAX_PATH_BYTES { "" } else { name })).collect();
        let (mut groups, mut group_of) = (Vec::new(), HashMap::new());
        for (index, path) in written.iter().enumerate() {
            let written = path.parent().unwrap_or(path);
            let group = *group_of.entry(written).or_insert(groups.len());
            groups.extend((group == groups.len()).then(|| Group { written, members: Vec::new(), found: None }));
            groups[group].members.push(index);
        }
        let mut disk = Disk::default();
        let file_in = |disk: &mut Disk, folder: &Path, index: usize| disk.child(folder, written[index].file_name()?);
        for group in &mut groups {
            group.found = self.places(group.written).find_map(|Place { folder, dropped }| {
                let folder = disk.find(&folder.components().collect::<PathBuf>())?;
                let holds = group.members.iter().any(|&index| file_in(&mut disk, &folder, index).is_some());
                holds.then_some(Place { folder, dropped })
            });
        }
        keep_consistent(&mut groups);

        // Each with whether it is a guess.
        let mut found: Vec<Option<(PathBuf, bool)>> = vec![None; names.len()];
        for Group { written: folder, members, found: place } in &groups {
            let Some(place) = place else { continue };
            let last = |path: &Path| path.file_name().map(OsStr::to_owned);
            let respelled = last(folder).is_some_and(|name| Some(name) != last(&place.folder));
            for &index in members {
                let path = file_in(&mut disk, &place.folder, index);
                let guessed = |path: &Path| place.dropped.is_some() || respelled || last(path) != last(&written[index]);
                found[index] = path.map(|path| (path.clone(), guessed(&path)));
            }
        }
        // Whether a name leads to an image as written, and else the different names that are guessed to.
        let mut claims = HashMap::<&Path, (bool, HashSet<&Path>)>::new();
        let any_guess = found.iter().flatten().any(|(_, guessed)| *guessed);
        for (found, written) in found.iter().zip(&written).filter(|_| any_guess) {
            match found {
                Some((path, true)) => drop(claims.entry(path).or_default().1.insert(written)),
                Some((path, false)) => claims.entry(path).or_default().0 = true,
                None => {}
            }
        }
        let (mut paths, mut told) = (Vec::with_capacity(names.len()), false);
        for ((&(name, line), found), written) in names.iter().zip(&found).zip(&written) {
            let found = found.as_ref().filter(|(path, guessed)| !guessed || !claims[path.as_path()].0);
            paths.push(match found {
                Some((path, true)) if claims[path.as_path()].1.len() > 1 => {
                    problems.add(
                        Kind::RepeatedImage,
                        self.file,
                        line,
                        format_args!("{} would be {}", excerpt(name), path.display()),
                    );
                    None
                }
                Some((path, guessed)) => {
                    if *guessed && !std::mem::replace(&mut told, true) {
                        let detail =
                            format_args!("{} is taken to be {}, and others likewise", excerpt(name), path.display());
                        problems.add(Kind::Relocated, self.file, line, detail);
                    }
                    Some(path.clone())
                }
                None => {
                    let group = &groups[group_of[written.parent().unwrap_or(written)]];
                    if self.report_missing {
                        problems.add(Kind::MissingImage, self.file, line, Tried { name, group, search: self });
                    }
                    None
                }
            });
        }
        paths
    }

    /// What a written folder may be here, best first.
    fn places<'b>(&'b self, written: &'b Path) -> impl Iterator<Item = Place> + 'b {
        let (names, absolute) = parts(written);
        let under = |folders: &'b [PathBuf], tail: PathBuf, dropped| {
            folders.iter().map(move |folder| Place { folder: folder.join(&tail), dropped })
        };
        let starts = if written.has_root() { &self.folders[..self.folders.len().min(1)] } else { self.folders };
        // Roboflow writes `../train/images` for `train/images`.
        let idle = if absolute {
            0..0
        } else {
            0..1 + usize::from(names.first().is_some_and(|name| self.bases.is_idle_start(name)))
        };
        let guesses = if absolute || self.shorten_relative {
            names.len().saturating_sub(MAX_TAIL)..names.len() + 1
        } else {
            0..0
        };
        let tails = idle.map(|count| (count, None)).chain(guesses.map(|count| (count, Some(count))));
        under(starts, written.to_owned(), None).chain(tails.flat_map(move |(count, dropped)| {
            under(if dropped.is_some() { self.nearby } else { self.folders }, names[count..].iter().collect(), dropped)
        }))
    }
}

/// Once `/old/cam1` is found as `cam1`, `/old/cam2` can only be `cam2`.
fn keep_consistent(groups: &mut [Group]) {
    let start = |group: &Group, count: usize| {
        let (names, absolute) = parts(group.written);
        (absolute, names.iter().take(count).collect::<PathBuf>())
    };
    // A path that is found as written settles all relative paths, or all absolute ones under the same top folder.
    let settled = |group: &Group| {
        Some(start(group, group.found.as_ref()?.dropped.unwrap_or(usize::from(parts(group.written).1))))
    };
    let starts: HashSet<_> = groups.iter().filter_map(settled).collect();
    for group in groups {
        let Some(dropped) = group.found.as_ref().and_then(|place| place.dropped) else { continue };
        let (absolute, own) = start(group, dropped);
        if own.ancestors().skip(1).any(|shorter| starts.contains(&(absolute, shorter.to_owned()))) {
            group.found = None;
        }
    }
}

/// A name and where it was looked for.
struct Tried<'a> {
    name: &'a str,
    group: &'a Group<'a>,
    search: &'a Search<'a>,
}

impl fmt::Display for Tried<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}", excerpt(self.name))?;
        match &self.group.found {
            Some(place) => write!(f, " is not in {}", place.folder.display()),
            None => {
                let mut folders: Vec<_> =
                    self.search.folders.iter().map(|folder| folder.display().to_string()).collect();
                folders.dedup();
                write!(f, "; looked from {}", folders.join(", "))
            }
        }
    }
}
