//! Unpacks a zip file inside one folder, where its files appear only when all are sound.

use std::fs::{self, File};
use std::io::{self, BufReader, Read, Write};
use std::path::{Path, PathBuf};

use zip::ZipArchive;

use super::transfer::check_room;
use super::{Archive, Progress};
use crate::error::Error;
use crate::files::atomic;

/// Photos do not shrink and labels only about tenfold, so an archive that grows more than this is no dataset.
const MOST_GROWTH: u64 = 200;

pub enum Failure {
    /// What is wrong with the file.
    Archive(String),
    Disk(Error),
}

fn damaged(cause: impl std::fmt::Display) -> Failure {
    Failure::Archive(format!("it is damaged, or not a zip file ({cause})"))
}

fn unwritable(path: &Path) -> impl Fn(io::Error) -> Failure {
    move |cause| Failure::Disk(Error::writing(path, cause))
}

/// Where the files of `zip` gather. A process that is stopped leaves it behind.
pub fn staging(zip: &Path) -> PathBuf {
    zip.with_added_extension("unpacking")
}

/// Adds the files of `zip` to `dataset`. Those that are there already are kept. Its [`staging`] must not exist.
pub fn unpack(zip: &Path, archive: &Archive, dataset: &Path, progress: Progress) -> Result<(), Failure> {
    let staging = staging(zip);
    let place: PathBuf = dataset.join(archive.place).components().collect();
    let result = extract(zip, archive.root, &staging, progress).and_then(|()| match archive.first_lacking(&staging) {
        Some(part) => Err(Failure::Archive(format!("it has no files in {}/{part}", archive.root))),
        None => merge(&staging, &place).map_err(unwritable(&place)),
    });
    let _ = fs::remove_dir_all(&staging);
    result
}

/// Whether the file opens as a zip archive. The error says what is wrong.
pub fn is_archive(path: &Path) -> Result<(), String> {
    let opened = File::open(path).and_then(|file| Ok(ZipArchive::new(BufReader::new(file))?));
    opened.map(drop).map_err(|cause| format!("it is not a zip file ({cause})"))
}

/// Writes the files below `root` into `staging`.
fn extract(path: &Path, root: &str, staging: &Path, progress: Progress) -> Result<(), Failure> {
    let file = File::open(path).map_err(|cause| Failure::Disk(Error::reading(path, cause)))?;
    let packed = file.metadata().map_or(0, |data| data.len());
    let mut zip = ZipArchive::new(BufReader::new(file)).map_err(damaged)?;
    let (mut wanted, mut total) = (Vec::new(), 0_u64);
    for index in 0..zip.len() {
        let entry = zip.by_index_data(index).map_err(damaged)?;
        let name = entry.name().map_err(damaged)?;
        let Some(relative) = enclosed(&name).filter(|_| !entry.is_symlink()) else {
            return Err(Failure::Archive(format!("its entry {name:?} is a link or would land outside the folder")));
        };
        if let Some(below) = relative.strip_prefix(root).ok().filter(|below| !entry.is_dir() && *below != Path::new(""))
        {
            wanted.push((index, staging.join(below)));
            total = total.saturating_add(entry.size());
        }
    }
    if total / MOST_GROWTH > packed {
        return Err(Failure::Archive(format!(
            "it would grow over {MOST_GROWTH} times in unpacking, so it is no dataset"
        )));
    }
    check_room(path, total).map_err(Failure::Disk)?;

    let what = format!("Unpacking {}", path.file_name().unwrap_or_default().display());
    let (mut buffer, mut done) = (vec![0; 1 << 18], 0);
    for (index, target) in wanted {
        let mut entry = zip.by_index(index).map_err(damaged)?;
        let end = done + entry.size();
        let made = fs::create_dir_all(target.parent().unwrap_or(staging));
        let mut file = made.and_then(|()| File::create(&target)).map_err(unwritable(&target))?;
        // The entry's checksum is compared when it is read to its end.
        while let count @ 1.. = entry.read(&mut buffer).map_err(damaged)? {
            done += count as u64;
            if done > end {
                return Err(damaged("an entry is larger than it says"));
            }
            file.write_all(&buffer[..count]).map_err(unwritable(&target))?;
            progress(&what, done, total);
        }
    }
    Ok(())
}

/// An entry's name as a relative path, unless on some system it would mean a place elsewhere or a device.
fn enclosed(name: &str) -> Option<PathBuf> {
    let ordinary = |part: &&str| {
        let stem = part.split('.').next().unwrap_or_default().trim_end().to_ascii_uppercase();
        let port = stem.strip_suffix(|c: char| c.is_numeric());
        let device = ["CON", "PRN", "AUX", "NUL"].contains(&stem.as_str()) || matches!(port, Some("COM" | "LPT"));
        // Windows drops trailing dots and blanks, so `.. ` is `..` there.
        !device && !part.ends_with(['.', ' ']) && !part.contains([':', '\0'])
    };
    let parts: Vec<_> = name.split(['/', '\\']).filter(|part| !["", "."].contains(part)).collect();
    (!name.starts_with(['/', '\\']) && parts.iter().all(ordinary)).then(|| parts.iter().collect())
}

/// Moves whole folders where it can, so that a kill leaves none half filled.
fn merge(from: &Path, to: &Path) -> io::Result<()> {
    // This removes only an empty folder. Windows would also remove a link to a full one.
    if from.is_dir() && !to.is_symlink() {
        let _ = fs::remove_dir(to);
    }
    if !to.exists() {
        fs::create_dir_all(to.parent().unwrap_or(to))?;
        match atomic::rename(from, to) {
            // The dataset's folder is a link to another disk.
            Err(cause) if cause.kind() == io::ErrorKind::CrossesDevices => return copy_whole(from, to),
            result => return result,
        }
    }
    if from.is_dir() {
        for entry in fs::read_dir(from)? {
            let name = entry?.file_name();
            merge(&from.join(&name), &to.join(&name))?;
        }
    }
    Ok(())
}

fn copy_whole(from: &Path, to: &Path) -> io::Result<()> {
    let draft = to.with_added_extension("copying");
    let discard = || drop(fs::remove_dir_all(&draft).or_else(|_| fs::remove_file(&draft)));
    discard();
    copy_tree(from, &draft).and_then(|()| atomic::rename(&draft, to)).inspect_err(|_| discard())
}

fn copy_tree(from: &Path, draft: &Path) -> io::Result<()> {
    for entry in walkdir::WalkDir::new(from) {
        let entry = entry?;
        let target: PathBuf =
            draft.components().chain(entry.path().components().skip(from.components().count())).collect();
        if entry.file_type().is_dir() { fs::create_dir_all(target) } else { fs::copy(entry.path(), target).map(drop) }?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_names_that_stay_inside_on_every_system_are_taken() {
        for name in ["a/b.txt", r"a\b.txt", "./a//b.txt"] {
            assert_eq!(enclosed(name).unwrap(), Path::new("a").join("b.txt"));
        }
        for name in
            ["../b", "a/../../b", r"a\..\b", "a/.. /b", "/b", r"\\host\b", "C:b", "a/b:c", "a/nul.txt", "a/COM1"]
        {
            assert_eq!(enclosed(name), None, "{name}");
        }
    }

    #[test]
    fn a_copy_to_another_disk_arrives_whole() {
        let folder = tempfile::tempdir().unwrap();
        let path = |name: &str| folder.path().join(name);
        fs::create_dir_all(path("from/deep")).unwrap();
        fs::write(path("from/deep/a.txt"), "a").unwrap();
        copy_whole(&path("from"), &path("folder")).unwrap();
        copy_whole(&path("from/deep/a.txt"), &path("file")).unwrap();
        assert_eq!(["folder/deep/a.txt", "file"].map(|name| fs::read_to_string(path(name)).unwrap()), ["a", "a"]);
    }
}
