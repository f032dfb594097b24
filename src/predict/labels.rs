//! Detections as label files, in a folder that may also hold a dataset's own.
//!
//! A label file is replaced or removed only if a run wrote it and nobody has edited it since. To know that, the run
//! folder keeps a ledger with a hash of the name and contents of each file that was written.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::files::{file_name, rounded, write_file};
use crate::error::{Error, Result};
use crate::files::atomic;
use crate::files::run_folder::RunFolder;
use crate::geometry::{Detection, Original, Rect, Size};
use crate::report::counted;

const LEDGER: &str = ".labels-written";

/// `labels/` in a run folder. Threads may share it.
pub struct LabelFolder {
    path: PathBuf,
    with_confidence: bool,
    /// The ledger as it was at the start.
    ours: HashSet<u64>,
    outcome: Mutex<Outcome>,
}

struct Outcome {
    ledger: File,
    replaced: usize,
    /// Files that are not ours.
    kept: Vec<PathBuf>,
}

impl LabelFolder {
    /// `sources` are the files that the labels will be of.
    pub fn open<'a>(
        folder: &RunFolder,
        sources: impl Iterator<Item = &'a Path>,
        with_confidence: bool,
    ) -> Result<Self> {
        let (path, ledger) = (folder.path().join("labels"), folder.path().join(LEDGER));
        let present = || {
            let entries = fs::read_dir(&path).into_iter().flatten().flatten();
            entries.filter_map(|entry| signature_of(&entry.path()))
        };
        let ours: HashSet<u64> = match fs::read(&ledger) {
            Ok(bytes) => {
                let listed: HashSet<u64> = bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect();
                present().filter(|signature| listed.contains(signature)).collect()
            }
            Err(cause) if cause.kind() != ErrorKind::NotFound => return Err(Error::reading(&ledger, cause)),
            Err(_) if holds_only_results(folder, sources) => present().collect(),
            Err(_) => HashSet::new(),
        };
        atomic::replace(&ledger, |out| ours.iter().try_for_each(|signature| out.write_all(&signature.to_le_bytes())))?;
        let ledger = File::options().append(true).open(&ledger).map_err(|cause| Error::writing(&ledger, cause))?;
        Ok(Self { path, with_confidence, ours, outcome: Mutex::new(Outcome { ledger, replaced: 0, kept: Vec::new() }) })
    }

    /// Writes `STEM.txt`: rows of class and normalised centre xywh, then the confidence if asked.
    /// An image without detections gets no file, as in YOLOv5.
    pub fn write(&self, stem: &str, detections: &[Detection<Original>], size: Size) -> Result<()> {
        let path = self.path.join(file_name(stem, ".txt"));
        let outcome = || self.outcome.lock().unwrap_or_else(PoisonError::into_inner);
        if path.symlink_metadata().is_ok() {
            if !signature_of(&path).is_some_and(|signature| self.ours.contains(&signature)) {
                outcome().kept.push(path);
                return Ok(());
            }
            // Also without detections, or an earlier run's rows would pass for this one's.
            fs::remove_file(&path).map_err(|cause| Error::writing(&path, cause))?;
            outcome().replaced += 1;
        }
        if detections.is_empty() {
            return Ok(());
        }
        let row = |found: &Detection<Original>| {
            row(found.class as usize, found.rect, size, self.with_confidence.then_some(found.score))
        };
        let text: String = detections.iter().map(row).collect();
        let noted = outcome().ledger.write_all(&signature(&path, text.as_bytes()).to_le_bytes());
        noted.map_err(|cause| Error::writing(&self.path.with_file_name(LEDGER), cause))?;
        write_file(&path, text.as_bytes())
    }

    /// Says what became of the files that were there.
    pub fn finish(self) {
        let Outcome { replaced, kept, .. } = self.outcome.into_inner().unwrap_or_else(PoisonError::into_inner);
        if replaced > 0 {
            let files = counted(replaced, "label file");
            tracing::warn!("{}: --exist-ok replaced {files} of an earlier run", self.path.display());
        }
        if let Some(first) = kept.iter().min() {
            tracing::warn!(
                "labels that are a dataset's or were edited are kept as they are, so the detections for {}, such as \
                 {}, are not saved; choose another --name to get those",
                counted(kept.len(), "label file"),
                first.display()
            );
        }
    }
}

/// A line of a label file, for an image of `size`.
pub(super) fn row(class: usize, rect: Rect<Original>, size: Size, confidence: Option<f32>) -> String {
    let values = rect.normalised(size).xywh().into_iter().chain(confidence);
    values.fold(class.to_string(), |row, value| format!("{row} {}", rounded(value, 6))) + "\n"
}

fn signature(path: &Path, contents: &[u8]) -> u64 {
    xxh3_64_with_seed(
        contents,
        xxh3_64(path.file_name().unwrap_or_default().to_string_lossy().to_lowercase().as_bytes()),
    )
}

/// None for anything but a plain file.
fn signature_of(path: &Path) -> Option<u64> {
    path.symlink_metadata().ok().filter(fs::Metadata::is_file)?;
    Some(signature(path, &fs::read(path).ok()?))
}

/// Whether a folder without a ledger is that of a run from before there were any, and not also a dataset.
fn holds_only_results<'a>(folder: &RunFolder, mut sources: impl Iterator<Item = &'a Path>) -> bool {
    let Ok(root) = folder.path().canonicalize() else { return false };
    let is_result = |entry: fs::DirEntry| match entry.file_name().to_str() {
        Some("labels" | "crops" | "weights") => !entry.path().is_symlink(),
        Some("opt.yaml" | "hyp.yaml") => true,
        _ => {
            !entry.path().is_dir() && entry.path().extension().is_none_or(|ending| ending != "yaml" && ending != "yml")
        }
    };
    folder.is_reused()
        && fs::read_dir(&root).is_ok_and(|entries| entries.flatten().all(is_result))
        && !sources.any(|source| source.canonicalize().is_ok_and(|source| source.starts_with(&root)))
}

#[cfg(test)]
mod tests {
    use super::*;

    const FOUND: [Detection<Original>; 1] =
        [Detection { rect: Rect::new(10.0, 0.0, 30.0, 10.0), score: 0.9, class: 4 }];
    const ROW: &str = "4 0.2 0.166667 0.2 0.333333 0.9\n";

    /// One run in `folder`, and what `labels/a.b.txt` holds after it.
    fn run(folder: &Path, detections: &[Detection<Original>]) -> Option<String> {
        let labels = LabelFolder::open(&RunFolder::reuse(folder).unwrap(), std::iter::empty(), true).unwrap();
        labels.write("a.b", detections, Size::new(100, 30)).unwrap();
        fs::read_to_string(folder.join("labels/a.b.txt")).ok()
    }

    #[test]
    fn label_rows_are_normalised_and_replace_those_of_an_earlier_run() {
        let folder = tempfile::tempdir().unwrap();
        assert_eq!(run(folder.path(), &FOUND).unwrap(), ROW);
        assert_eq!(run(folder.path(), &[FOUND[0]; 2]).unwrap(), ROW.repeat(2));
        assert_eq!(run(folder.path(), &[]), None);
    }

    #[test]
    fn a_datasets_label_or_an_edited_one_stays_however_often_a_run_comes_by() {
        for edited in [false, true] {
            let folder = tempfile::tempdir().unwrap();
            if edited {
                run(folder.path(), &FOUND);
            }
            write_file(&folder.path().join("labels/a.b.txt"), b"").unwrap();
            for detections in [&FOUND[..], &[], &FOUND] {
                assert_eq!(run(folder.path(), detections).unwrap(), "");
            }
        }
    }

    #[test]
    fn a_run_folder_without_a_ledger_is_replaced_unless_it_is_also_a_dataset() {
        for (other, expected) in [("a.jpg", ROW), ("photos/a.jpg", "old"), ("data.yaml", "old")] {
            let folder = tempfile::tempdir().unwrap();
            for file in [".lock", "labels/a.b.txt", other] {
                write_file(&folder.path().join(file), b"old").unwrap();
            }
            assert_eq!(run(folder.path(), &FOUND).unwrap(), expected);
        }
    }
}
