//! Compiled kernels, kept on disk between runs.
//!
//! CubeCL stores them in a database that has no checksums, and hands what it finds there to the driver unchecked.
//! So each process works on a private copy, and what is shared is one sealed file: the database followed by its
//! checksum, replaced atomically. A damaged or unwritable cache then costs a compilation and nothing else.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::{Duration, SystemTime};

use cubecl::config::{CubeClRuntimeConfig, RuntimeConfig, cache::CacheConfig};
use xxhash_rust::xxh3::xxh3_64;

use crate::types::{atomic, folders};

const SEALED_EXTENSION: &str = "kernels";
/// Kernels belong to one build of the program. This many builds keep theirs.
const BUILDS_KEPT: usize = 8;
/// Processes beyond this many run without the cache.
const WORK_FOLDERS: usize = 64;

static CACHE: OnceLock<Option<Cache>> = OnceLock::new();

struct Cache {
    sealed: PathBuf,
    work: PathBuf,
    _lock: File,
    /// How many kernels the sealed file holds, as far as this process knows.
    kernels_sealed: Mutex<u64>,
}

/// Seals new kernels when the last user of a GPU is done.
pub struct Keeper;

impl Drop for Keeper {
    fn drop(&mut self) {
        if let Some(Some(cache)) = CACHE.get() {
            cache.seal();
        }
    }
}

/// Configures CubeCL. This must come before its first device.
pub fn start() -> Arc<Keeper> {
    CACHE.get_or_init(|| {
        let mut cache = Cache::claim(&folders::cache_dir().join("kernels"))
            .inspect_err(|cause| tracing::warn!("compiled kernels will not be kept: {cause}"))
            .ok();
        let mut config = CubeClRuntimeConfig::default().override_from_env();
        // `CUBECL_DEBUG_LOG` turns this on too, and a launch that is timed cannot be recorded for replay.
        config.profiling = Default::default();
        config.environment.name = cubecl::environment::DEFAULT.into();
        config.environment.records.level = cubecl::records::RecordLevel::Off;
        config.compilation.cache = cache.is_some();
        // The default would put a database under any Cargo project that the user stands in.
        config.environment.path =
            cache.as_ref().map_or(CacheConfig::Global, |it| CacheConfig::Directory(it.work.clone()));
        // A program that uses us as a library may have configured CubeCL already; then the cache is its own affair.
        if !CubeClRuntimeConfig::try_set(config) {
            return None;
        }
        CubeClRuntimeConfig::get();
        if let Some(cache) = &mut cache {
            if let Some(database) = unseal(&cache.sealed) {
                let path = cubecl::environment::path();
                if fs::write(&path, database).is_err() {
                    let _ = fs::remove_file(path);
                }
            }
            cache.kernels_sealed = Mutex::new(kernel_count());
            let work = cache.work.clone();
            let _ = std::thread::Builder::new().name("kernel cache".into()).spawn(move || seal_when_quiet(&work));
        }
        cache
    });
    Arc::new(Keeper)
}

impl Cache {
    /// Takes the first work folder that no live process holds, and empties it.
    fn claim(root: &Path) -> Result<Self, String> {
        let failed = |cause: std::io::Error| format!("{}: {cause}", root.display());
        let root = std::path::absolute(root).map_err(failed)?;
        fs::create_dir_all(&root).map_err(failed)?;
        for slot in 0..WORK_FOLDERS {
            let lock =
                File::options().create(true).truncate(false).write(true).open(root.join(format!("work{slot}.lock")));
            let lock = lock.map_err(failed)?;
            if lock.try_lock().is_ok() {
                let work = root.join(format!("work{slot}"));
                let _ = fs::remove_dir_all(&work).or_else(|_| fs::remove_file(&work));
                fs::create_dir(&work).map_err(failed)?;
                let sealed = root.join(format!("{}.{SEALED_EXTENSION}", build_id()));
                return Ok(Self { sealed, work, _lock: lock, kernels_sealed: Mutex::new(0) });
            }
        }
        Err(format!("{}: cannot lock a work folder", root.display()))
    }

    fn seal(&self) {
        let mut sealed = self.kernels_sealed.lock().unwrap_or_else(PoisonError::into_inner);
        let count = kernel_count();
        if count <= *sealed {
            return;
        }
        *sealed = count;
        let export = self.work.join(format!("export{count}"));
        let database = cubecl::environment::bundle().save(&export, cubecl::bundle::BundleFormat::Sqlite);
        let database = database.map_err(|cause| cause.to_string());
        let database = database.and_then(|_| fs::read(&export).map_err(|cause| cause.to_string()));
        let _ = fs::remove_file(&export);
        if let Err(cause) = database.and_then(|bytes| seal(&self.sealed, &bytes).map_err(|cause| cause.to_string())) {
            tracing::debug!("compiled kernels were not kept: {cause}");
        }
        forget_old_builds(&self.sealed);
    }
}

/// Names this very executable, since kernels change between builds of one version.
pub fn build_id() -> String {
    let stamp = std::env::current_exe().and_then(fs::metadata).map(|file| (file.len(), file.modified().ok()));
    format!("{}-{:016x}", env!("CARGO_PKG_VERSION"), xxh3_64(format!("{stamp:?}").as_bytes()))
}

fn kernel_count() -> u64 {
    cubecl::environment::namespaces().iter().map(|namespace| namespace.entries).sum()
}

/// Seals after each burst of compilation, so that a run that is killed later still leaves its kernels.
fn seal_when_quiet(work: &Path) {
    let stamp = || {
        let files = fs::read_dir(work).into_iter().flatten().flatten().filter_map(|entry| entry.metadata().ok());
        files.fold((0, None), |(bytes, newest), file| (bytes + file.len(), newest.max(file.modified().ok())))
    };
    let mut previous = stamp();
    let mut pending = false;
    loop {
        std::thread::sleep(Duration::from_secs(3));
        let current = stamp();
        if let (true, Some(Some(cache))) = (pending && current == previous, CACHE.get()) {
            cache.seal();
        }
        pending = current != previous;
        previous = current;
    }
}

fn seal(path: &Path, database: &[u8]) -> crate::error::Result<()> {
    atomic::replace(path, |out| {
        out.write_all(database)?;
        out.write_all(&xxh3_64(database).to_le_bytes())
    })
}

fn unseal(path: &Path) -> Option<Vec<u8>> {
    let mut bytes = fs::read(path).ok()?;
    let checksum = bytes.split_off(bytes.len().checked_sub(8)?);
    (checksum == xxh3_64(&bytes).to_le_bytes()).then_some(bytes)
}

fn forget_old_builds(sealed: &Path) {
    let entries = sealed.parent().and_then(|root| fs::read_dir(root).ok()).into_iter().flatten().flatten();
    let mut builds: Vec<(SystemTime, PathBuf)> = entries
        .filter(|entry| entry.path().extension().is_some_and(|extension| extension == SEALED_EXTENSION))
        .filter_map(|entry| Some((entry.metadata().ok()?.modified().ok()?, entry.path())))
        .collect();
    builds.sort();
    for (_, path) in builds.iter().rev().skip(BUILDS_KEPT) {
        let _ = fs::remove_file(path);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_cache_is_not_used() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("a.kernels");
        seal(&path, b"database").unwrap();
        assert_eq!(unseal(&path).unwrap(), b"database");
        let whole = fs::read(&path).unwrap();
        for damaged in [&[b"D", &whole[1..]].concat(), &whole[..whole.len() - 1], &[]] {
            fs::write(&path, damaged).unwrap();
            assert_eq!(unseal(&path), None);
        }
    }

    #[test]
    fn two_users_at_once_get_separate_work_folders() {
        let folder = tempfile::tempdir().unwrap();
        let (first, second) = (Cache::claim(folder.path()).unwrap(), Cache::claim(folder.path()).unwrap());
        assert_ne!(first.work, second.work);
        assert_eq!(first.sealed, second.sealed);
    }
}
