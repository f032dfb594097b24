//! The folder that one run writes to, and the lock that keeps every other run out of it.

use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use crate::error::{Error, Result};

const LOCK_FILE: &str = ".lock";

/// A writable folder that belongs to this process until the value is dropped.
#[derive(Debug)]
pub struct RunFolder {
    path: PathBuf,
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
        let lock = File::options().create(true).append(true).read(true).open(&lock_path);
        let lock = lock.map_err(|cause| unusable(&lock_path, cause))?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => Err(Error::input(format!(
                "{}: another run is using this folder; wait for it to end, or choose another --name",
                path.display()
            ))),
            // Some network file systems have no locks. That is no reason to refuse the run.
            Ok(()) | Err(TryLockError::Error(_)) => Ok(Self { path: path.to_owned(), _lock: lock }),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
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
}
