//! The folder that one run writes to, and the lock that keeps every other run out of it.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use same_file::Handle;

use super::atomic;
use crate::error::{Error, Result};

const LOCK_FILE: &str = ".lock";

/// Whether a run has written to this folder.
pub fn is_run_folder(folder: &Path) -> bool {
    folder.join(LOCK_FILE).is_file()
}

/// Tells a folder from another that takes its name after it is renamed.
#[derive(Debug)]
pub struct Identity(Option<Handle>);

impl Identity {
    pub fn of(folder: &Path) -> Self {
        Self(Handle::from_path(folder).ok())
    }

    /// Where a file system cannot open a folder, the name has to do.
    pub fn is_at(&self, path: &Path) -> bool {
        self.0.as_ref().is_none_or(|own| path.is_dir() && Handle::from_path(path).is_ok_and(|found| found == *own))
    }
}

/// A writable folder that belongs to this process until the value is dropped.
#[derive(Debug)]
pub struct RunFolder {
    path: PathBuf,
    identity: Identity,
    /// Whether an earlier run has used it.
    reused: bool,
    /// The system releases the lock however the process ends, so a killed run leaves nothing to clean up.
    _lock: File,
}

impl RunFolder {
    /// Makes `project/name`, or the first of `name2`, `name3`, ... that is free. With `exist_ok` it reuses `name`.
    pub fn create(project: &Path, name: &str, exist_ok: bool) -> Result<Self> {
        let first = project.join(name);
        if exist_ok {
            return Self::reuse(&first);
        }
        let parent = first.parent().unwrap_or(project);
        fs::create_dir_all(parent).map_err(|cause| unusable(parent, cause))?;
        let mut path = first.clone();
        for number in 2.. {
            // Making a folder is atomic, so of two runs that start together only one gets each name.
            match fs::create_dir(&path) {
                Ok(()) => break,
                Err(cause) if cause.kind() == ErrorKind::AlreadyExists => {
                    let mut numbered = first.components().as_path().as_os_str().to_owned();
                    numbered.push(number.to_string());
                    path = numbered.into();
                }
                Err(cause) => return Err(unusable(&path, cause)),
            }
        }
        Self::reuse(&path)
    }

    /// Takes a folder that may already hold a run, unless that run is still going.
    pub fn reuse(path: &Path) -> Result<Self> {
        fs::create_dir_all(path).map_err(|cause| unusable(path, cause))?;
        let lock_path = path.join(LOCK_FILE);
        let reused = lock_path.exists();
        let lock = File::options().create(true).append(true).read(true).open(&lock_path);
        let lock = lock.map_err(|cause| unusable(&lock_path, cause))?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => Err(Error::input(format!(
                "{}: another run is using this folder; wait for it to end, or choose another --name",
                path.display()
            ))),
            // Some network file systems have no locks. That is no reason to refuse the run.
            Ok(()) | Err(TryLockError::Error(_)) => {
                Ok(Self { path: path.to_owned(), identity: Identity::of(path), reused, _lock: lock })
            }
        }
    }

    /// Fails if no folder could be made at `path`. Leaves nothing behind.
    pub fn check(path: &Path) -> Result<()> {
        let nearest = path.ancestors().find(|place| place.exists()).unwrap_or(Path::new("."));
        tempfile::tempfile_in(nearest).map(drop).map_err(|cause| unusable(nearest, cause))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn is_reused(&self) -> bool {
        self.reused
    }

    /// Warns of those of `files` that are there and are about to be replaced.
    pub fn announce_replacing(&self, files: &[&str]) {
        let present: Vec<_> = files.iter().copied().filter(|file| self.path.join(file).is_file()).collect();
        if !present.is_empty() {
            tracing::warn!("{}: --exist-ok replaces its {}", self.path.display(), present.join(", "));
        }
    }

    /// Where the folder is now: at its path, or beside that under another name.
    pub fn whereabouts(&self) -> Option<PathBuf> {
        if self.identity.is_at(&self.path) {
            return Some(self.path.clone());
        }
        let parent = self.path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
        fs::read_dir(parent).ok()?.flatten().map(|entry| entry.path()).find(|other| self.identity.is_at(other))
    }

    /// Fails if the path no longer leads to this folder. Another run may own what it leads to now.
    pub fn verify(&self) -> Result<()> {
        let fate = match self.whereabouts() {
            Some(place) if place == self.path => return Ok(()),
            Some(place) => format!("renamed to {}", place.display()),
            None => "moved or deleted".to_owned(),
        };
        let path = self.path.display();
        Err(Error::failed(format!(
            "{path}: the folder was {fate} while in use, so the run stops; nothing more is written under the old name"
        )))
    }

    /// Replaces a file of this folder, even if the folder has been renamed, and never a file of another.
    pub fn replace(&self, file: &Path, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        let Some(place) = self.whereabouts() else { return self.verify() };
        // Checked again once the draft exists. If the folder moves after that, the draft's rename fails.
        atomic::replace(&place.join(file), |out| match self.identity.is_at(&place) {
            true => write(out),
            false => Err(io::Error::other("its folder has just been moved")),
        })
    }
}

fn unusable(path: &Path, cause: std::io::Error) -> Error {
    Error::input(format!("{}: cannot write there: {cause}; give --project a writable folder", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_are_numbered_unless_the_folder_may_exist() {
        let project = tempfile::tempdir().unwrap();
        let name = |exist_ok| {
            let folder = RunFolder::create(project.path(), "exp", exist_ok).unwrap();
            folder.path().file_name().unwrap().to_owned()
        };
        assert_eq!([name(false), name(false), name(false), name(true)], ["exp", "exp2", "exp3", "exp"]);
    }

    #[test]
    fn a_folder_in_use_is_refused() {
        let project = tempfile::tempdir().unwrap();
        let _running = RunFolder::create(project.path(), "exp", false).unwrap();
        let error = RunFolder::create(project.path(), "exp", true).unwrap_err();
        assert!(error.to_string().contains("another run is using this folder"), "{error}");
    }

    /// Windows does not rename a folder that has an open file.
    #[cfg(unix)]
    #[test]
    fn a_renamed_folder_is_never_mistaken_for_the_one_that_took_its_name() {
        let project = tempfile::tempdir().unwrap();
        let path = |name| project.path().join(name);
        let first = RunFolder::create(project.path(), "exp", false).unwrap();
        first.verify().unwrap();
        fs::rename(path("exp"), path("old")).unwrap();
        let _second = RunFolder::create(project.path(), "exp", false).unwrap();
        assert!(first.verify().unwrap_err().to_string().contains("renamed to"));
        first.replace(Path::new("a"), |out| out.write_all(b"first")).unwrap();
        assert!(path("old/a").exists());

        fs::remove_dir_all(path("old")).unwrap();
        let error = first.replace(Path::new("a"), |out| out.write_all(b"first")).unwrap_err();
        assert!(error.to_string().contains("moved or deleted") && !path("exp/a").exists(), "{error}");
    }
}
