//! Replacing a file so that a crash, a power cut or a full disk leaves either the old one or the new one, whole.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use crate::error::{Error, Result};

const DRAFT_SUFFIX: &str = ".partial";
const GRACE: Duration = Duration::from_secs(10);
/// How often a rename waits for another program, each time twice as long: 5 s in all, or 0.15 s.
const WAITS: u32 = 9;
const BRIEF_WAITS: u32 = 4;

/// Why a file was not replaced.
pub enum Unsaved {
    /// The folder takes no new file: the disk is full, or the folder is read-only or gone.
    Folder(io::Error),
    /// The old file cannot be replaced, as when a Windows program holds it open.
    Held(io::Error),
}

/// Has `write` fill a draft beside `path`, flushes the draft to the disk and renames it. The folder must exist.
pub fn replace(path: &Path, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    replace_within(path, WAITS, write)
        .map_err(|(Unsaved::Folder(cause) | Unsaved::Held(cause))| Error::writing(path, cause))
}

/// [`replace`] for a file that a run can do without, and that a user may keep open for hours.
pub fn try_replace(path: &Path, bytes: &[u8]) -> Result<(), Unsaved> {
    replace_within(path, BRIEF_WAITS, |out| out.write_all(bytes))
}

fn replace_within(
    path: &Path,
    waits: u32,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<(), Unsaved> {
    static DRAFTS: AtomicU32 = AtomicU32::new(0);
    let name = path.file_name().ok_or_else(|| Unsaved::Folder(io::Error::other("it does not name a file")))?;
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let prefix = format!(".{}.", name.to_string_lossy());
    remove_abandoned_drafts(folder, &prefix);
    let serial = DRAFTS.fetch_add(1, Ordering::Relaxed);
    let draft = folder.join(format!("{prefix}{}-{serial}{DRAFT_SUFFIX}", std::process::id()));
    let filled = File::create(&draft).and_then(|file| {
        // The lock tells other writers that this draft is alive. Windows' locks would also shut out readers of the
        // renamed file, so there it ends before the rename.
        let _ = file.try_lock();
        let mut writer = BufWriter::with_capacity(1 << 18, &file);
        write(&mut writer)?;
        writer.flush()?;
        drop(writer);
        file.sync_all()?;
        Ok((!cfg!(windows)).then_some(file))
    });
    let renamed =
        filled.map_err(Unsaved::Folder).and_then(|_lock| rename_within(&draft, path, waits).map_err(Unsaved::Held));
    renamed.inspect_err(|_| drop(fs::remove_file(&draft)))?;
    // Makes the rename itself durable. Windows and some network file systems cannot open or flush a folder.
    let _ = File::open(folder).and_then(|folder| folder.sync_all());
    Ok(())
}

/// On Windows a virus scanner, an indexer or a sync client may hold either file for a moment, so wait for it.
pub fn rename(from: &Path, to: &Path) -> io::Result<()> {
    rename_within(from, to, WAITS)
}

fn rename_within(from: &Path, to: &Path, waits: u32) -> io::Result<()> {
    const ACCESS_DENIED: i32 = 5;
    const SHARING_VIOLATION: i32 = 32;
    let is_busy = |error: &io::Error| matches!(error.raw_os_error(), Some(ACCESS_DENIED | SHARING_VIOLATION));
    for attempt in 0..waits {
        match fs::rename(from, to) {
            Err(error) if cfg!(windows) && is_busy(&error) => std::thread::sleep(Duration::from_millis(10 << attempt)),
            result => return result,
        }
    }
    fs::rename(from, to).map_err(|error| io::Error::other(format!("{error}; close any program that has it open")))
}

/// A killed writer leaves its draft behind, and drafts of checkpoints are large.
fn remove_abandoned_drafts(folder: &Path, prefix: &str) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let name = name.to_string_lossy();
        // A new draft may be one that its writer is about to lock, or on Windows about to rename.
        let is_old = |data: fs::Metadata| data.modified().is_ok_and(|time| time.elapsed().is_ok_and(|age| age > GRACE));
        let abandoned = |file: File| file.metadata().is_ok_and(is_old) && file.try_lock().is_ok();
        if name.starts_with(prefix) && name.ends_with(DRAFT_SUFFIX) && File::open(entry.path()).is_ok_and(abandoned) {
            let _ = fs::remove_file(entry.path());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(folder: &Path) -> Vec<std::ffi::OsString> {
        fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name()).collect()
    }

    #[test]
    fn a_full_disk_is_reported_by_name_and_leaves_the_old_file_whole() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("last.mpk");
        replace(&path, |out| out.write_all(b"old")).unwrap();
        let fill_the_disk = |out: &mut dyn Write| {
            out.write_all(&vec![0; 1 << 20])?;
            Err(io::ErrorKind::StorageFull.into())
        };
        assert!(replace(&path, fill_the_disk).unwrap_err().to_string().contains("last.mpk"));
        assert_eq!(fs::read(&path).unwrap(), b"old");
        assert_eq!(names(folder.path()), ["last.mpk"]);
    }

    #[test]
    fn the_draft_of_a_killed_writer_is_removed_and_that_of_a_live_one_is_not() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("last.mpk");
        fs::write(folder.path().join(".last.mpk.1-0.partial"), b"half").unwrap();
        replace(&path, |outer| {
            outer.write_all(b"outer")?;
            outer.flush()?;
            for draft in names(folder.path()) {
                File::options().write(true).open(folder.path().join(draft))?.set_modified(std::time::UNIX_EPOCH)?;
            }
            replace(&path, |inner| inner.write_all(b"inner")).map_err(io::Error::other)
        })
        .unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"outer");
        assert_eq!(names(folder.path()), ["last.mpk"]);
    }

    #[test]
    fn a_reader_keeps_the_file_that_it_opened() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("best.mpk");
        replace(&path, |out| out.write_all(b"old")).unwrap();
        let reader = File::open(&path).unwrap();
        replace(&path, |out| out.write_all(b"new")).unwrap();
        assert_eq!(io::read_to_string(reader).unwrap(), "old");
        assert_eq!(fs::read(&path).unwrap(), b"new");
    }
}
