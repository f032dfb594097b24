//! Fetches release weights and the built-in datasets: resumed, retried, verified, and only ever seen whole.

mod catalog;
mod client;
mod releases;
#[cfg(test)]
mod tests;
mod transfer;
mod unpack;

use std::fs::{self, File, TryLockError};
use std::io::Read;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use catalog::Source;
pub use catalog::{Archive, COCO_LABELS, COCO_TRAIN, COCO_VAL, COCO128};
pub use releases::release_names;

use crate::error::{Error, Result};
use crate::files::atomic;
use crate::files::folders::cache_dir;

/// Whether, and from where, files may be fetched.
#[derive(Clone, Debug, Default)]
pub struct Network {
    pub offline: bool,
    pub mirror: Option<String>,
}

impl Network {
    /// What `YOLOTRAIN_OFFLINE` and `YOLOTRAIN_MIRROR` say.
    pub fn from_env() -> Self {
        let off = |value: String| !["0", "false", "no", "off"].contains(&value.to_lowercase().as_str());
        Self { offline: variable("YOLOTRAIN_OFFLINE").is_some_and(off), mirror: variable("YOLOTRAIN_MIRROR") }
    }

    /// Where to try, in order. A mirror replaces the usual addresses: they are never a fallback.
    fn addresses(&self, source: &Source) -> Vec<String> {
        let folders = self.mirror.as_deref().map_or(source.folders.to_vec(), |mirror| vec![mirror]);
        folders.iter().map(|folder| format!("{}/{}", folder.trim_end_matches('/'), source.file)).collect()
    }

    /// How to do without this program's download.
    fn by_hand(&self, source: &Source, folder: &Path) -> String {
        let address = client::without_password(&self.addresses(source)[0]);
        format!("\n  get {address}\n  and put it at {}", folder.join(&source.file).display())
    }

    fn refuse_if_offline(&self, what: &str, sources: &[&Source], folder: &Path) -> Result<()> {
        if !self.offline || sources.is_empty() {
            return Ok(());
        }
        let steps: String = sources.iter().map(|source| self.by_hand(source, folder)).collect();
        Err(Error::input(format!("{what} is missing, and --offline or YOLOTRAIN_OFFLINE forbids a download;{steps}")))
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// Told what is being done, and how many of how many bytes are. The total is 0 if it is not known.
pub type Progress<'a> = &'a dyn Fn(&str, u64, u64);

/// Whether `name`, such as `yolov5s`, is one of the release weights.
pub fn is_release(name: &str) -> bool {
    releases::find(name).is_some()
}

/// The verified `.pt` file of a release in the cache, downloaded if it is not there.
pub fn weights(name: &str, network: &Network, progress: Progress) -> Result<PathBuf> {
    let (source, licence) =
        releases::find(name).ok_or_else(|| Error::input(format!("{name} is not the name of a release")))?;
    let folder = cache_dir().join("weights");
    let path = folder.join(&source.file);
    let cached = || path.is_file().then(|| verify(&path, &source, progress));
    match cached() {
        Some(Ok(())) => return Ok(path),
        Some(Err(fault)) => tracing::warn!("{}: {fault}; it is needed anew", path.display()),
        None => {}
    }
    network.refuse_if_offline(&source.file, &[&source], &folder)?;
    let _turn = take_turn(&folder, name)?;
    if !matches!(cached(), Some(Ok(()))) {
        tracing::info!("{licence}");
        if source.sha256.is_none() {
            tracing::warn!("no SHA-256 is known for {}, so it is only checked to be a whole archive", source.file);
        }
        fetch(&source, &folder, network, progress)?;
    }
    Ok(path)
}

/// Whether `dataset` has all that `archives` hold.
pub fn is_complete(dataset: &Path, archives: &[&Archive]) -> bool {
    archives.iter().all(|archive| archive.is_in(dataset))
}

/// Unpacks those of `archives` that `dataset` lacks. An archive is looked for beside that folder, else downloaded.
///
/// `agree` is told how many bytes will be downloaded, and may refuse.
pub fn dataset(
    dataset: &Path,
    archives: &[&Archive],
    network: &Network,
    agree: &dyn Fn(u64) -> Result<()>,
    progress: Progress,
) -> Result<()> {
    let lacking = || archives.iter().filter(|archive| !archive.is_in(dataset));
    let (folder, name) =
        (dataset.parent().unwrap_or(dataset), dataset.file_name().unwrap_or_default().to_string_lossy());
    let zip_of = |archive: &Archive| folder.join(archive.source().file);
    let tidy_up = || archives.iter().for_each(|archive| remove_leftovers(&zip_of(archive), archive.is_in(dataset)));
    if is_complete(dataset, archives) {
        // A complete dataset may be on a disk that cannot be written.
        let untidy = |zip: PathBuf| unpack::staging(&zip).exists() || receipt(&zip).exists();
        if archives.iter().any(|archive| untidy(zip_of(archive)))
            && let Ok(_turn) = take_turn(folder, &name)
        {
            tidy_up();
        }
        return Ok(());
    }
    let absent: Vec<_> =
        lacking().map(|archive| archive.source()).filter(|s| !folder.join(&s.file).is_file()).collect();
    network.refuse_if_offline(&dataset.display().to_string(), &Vec::from_iter(&absent), folder)?;
    agree(absent.iter().map(|source| source.bytes).sum())?;

    let _turn = take_turn(folder, &name)?;
    tidy_up();
    // A mirror's files may have other sizes. Each download checks its own too.
    if network.mirror.is_none() && !absent.is_empty() {
        transfer::check_room(folder, peak_bytes(lacking().map(|archive| archive.source()), folder))?;
    }
    for archive in lacking() {
        // A mirror may have packed a dataset anew. The archive's own checksums still cover each file.
        let source =
            Source { sha256: archive.source().sha256.filter(|_| network.mirror.is_none()), ..archive.source() };
        let path = folder.join(&source.file);
        let brought = path.is_file() && !receipt(&path).exists();
        if brought {
            let cure =
                |fault| format!("{}: {fault}; delete it, or{}", path.display(), network.by_hand(&source, folder));
            verify(&path, &source, progress).map_err(|fault| Error::input(cure(fault)))?;
        } else if !path.is_file() {
            fetch(&source, folder, network, progress)?;
            File::create(receipt(&path)).map_err(|cause| Error::writing(folder, cause))?;
        }
        let unpacked = unpack::unpack(&path, archive, dataset, progress);
        // A download is kept only if it is sound and could not be unpacked, as on a full disk. The user's file stays.
        remove_leftovers(&path, !matches!(unpacked, Err(unpack::Failure::Disk(_))));
        unpacked.map_err(|failure| match failure {
            unpack::Failure::Disk(error) => error,
            unpack::Failure::Archive(fault) => {
                let cure = if brought { "delete it" } else { "it was deleted; try again" };
                Error::input(format!("{}: {fault}; {cure}, or{}", path.display(), network.by_hand(&source, folder)))
            }
        })?;
    }
    Ok(())
}

/// An empty file that tells our download from an archive that the user put there, in a later run too.
fn receipt(zip: &Path) -> PathBuf {
    zip.with_added_extension("downloaded")
}

/// Removes what an unpacking of `zip` left, and `zip` itself if it is our download and `is_spent`.
fn remove_leftovers(zip: &Path, is_spent: bool) {
    let _ = fs::remove_dir_all(unpack::staging(zip));
    if receipt(zip).exists() && (!zip.exists() || (is_spent && fs::remove_file(zip).is_ok())) {
        let _ = fs::remove_file(receipt(zip));
    }
}

/// The most that the disk has to take while each archive in turn is downloaded into `folder`, unpacked and removed.
fn peak_bytes(sources: impl Iterator<Item = Source>, folder: &Path) -> u64 {
    let (mut unpacked, mut peak) = (0, 0);
    for source in sources {
        let zip = folder.join(&source.file);
        let present = fs::metadata(&zip).or_else(|_| fs::metadata(zip.with_added_extension("part")));
        unpacked += source.growth * source.bytes;
        peak = peak.max(unpacked + source.bytes.saturating_sub(present.map_or(0, |data| data.len())));
    }
    peak
}

/// Downloads `source` into `folder`. It gets its name only when it is whole and verified.
fn fetch(source: &Source, folder: &Path, network: &Network, progress: Progress) -> Result<()> {
    let path = folder.join(&source.file);
    let part = path.with_added_extension("part");
    let mut faults = Vec::new();
    let addresses = network.addresses(source);
    for (index, address) in addresses.iter().enumerate() {
        // Without a hash, nothing says that the next address has the same bytes, or that this one has the file at all.
        let unproven = source.sha256.is_none() && index + 1 < addresses.len();
        let shown = client::without_password(address);
        let agent = client::agent(address)?;
        tracing::info!("Downloading {shown} to {}", path.display());
        let attempt = || {
            let report = |done, total| progress(&format!("Downloading {}", source.file), done, total);
            transfer::complete(&agent, address, &part, source, &report)?;
            let sound = if unproven { unpack::is_archive(&part) } else { verify(&part, source, progress) };
            sound.map_err(|fault| {
                let _ = fs::remove_file(&part);
                transfer::Failure::Refused(fault)
            })
        };
        let resumed = part.is_file();
        let result = match attempt() {
            // What an earlier run left may have been the start of another file.
            Err(transfer::Failure::Refused(_)) if resumed && !part.exists() => attempt(),
            result => result,
        };
        match result {
            Ok(()) => return atomic::rename(&part, &path).map_err(|cause| Error::writing(&path, cause)),
            Err(transfer::Failure::Disk(error)) => return Err(error),
            Err(transfer::Failure::Passing(fault) | transfer::Failure::Refused(fault)) => {
                if unproven {
                    let _ = fs::remove_file(&part);
                }
                faults.push(format!("{shown}: {fault}"));
            }
        }
    }
    let again = if part.is_file() { "run the command again to go on" } else { "check the network, proxy and mirror" };
    Err(Error::failed(format!("cannot download {}; {again}, or{}", faults.join("; "), network.by_hand(source, folder))))
}

/// Compares the file with the source's SHA-256. The error says what is wrong.
fn verify(path: &Path, source: &Source, progress: Progress) -> Result<(), String> {
    let Some(expected) = source.sha256 else {
        // A `.pt` file is a zip archive. A dataset's is checked as it is unpacked.
        return if source.growth == 0 { unpack::is_archive(path) } else { Ok(()) };
    };
    let unreadable = |cause| format!("cannot read it: {cause}");
    let mut file = File::open(path).map_err(unreadable)?;
    let (what, total) = (format!("Verifying {}", source.file), file.metadata().map_err(unreadable)?.len());
    let (mut hasher, mut buffer, mut done) = (Sha256::new(), vec![0; 1 << 20], 0);
    while let count @ 1.. = file.read(&mut buffer).map_err(unreadable)? {
        hasher.update(&buffer[..count]);
        done += count as u64;
        progress(&what, done, total);
    }
    let found: String = hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect();
    if found == expected { Ok(()) } else { Err(format!("its SHA-256 is {found}, but should be {expected}")) }
}

/// Waits until no other process, such as another rank of this run, is fetching `name` into `folder`.
fn take_turn(folder: &Path, name: &str) -> Result<File> {
    let path = folder.join(format!(".{name}.lock"));
    let open = || File::options().create(true).append(true).read(true).open(&path);
    let lock = fs::create_dir_all(folder).and_then(|()| open()).map_err(|cause| Error::writing(folder, cause))?;
    // Some network file systems have no locks, which is no reason to refuse.
    if matches!(lock.try_lock(), Err(TryLockError::WouldBlock)) {
        tracing::info!("Waiting for another process that is fetching {name}");
        let _ = lock.lock();
    }
    Ok(lock)
}
