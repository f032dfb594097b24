//! Remembers what a scan read from each image and its label file, outside the dataset.

use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use crate::data::labels::Rows;
use crate::data::pixels::Probe;
use crate::files::{atomic, folders};

/// Raised whenever a [`Record`] or the way to read one changes.
const VERSION: u32 = 2;
/// The coarsest step of a file's time (FAT's). A file this young could change again without a trace.
const SETTLING_TIME: Duration = Duration::from_secs(2);

#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    pub image: Probe,
    pub labels: Rows,
}

/// A number that changes when one of the files does. `None` if that cannot be promised.
pub fn stamp<'a>(files: impl IntoIterator<Item = &'a Path>) -> Option<u64> {
    let (mut hasher, now) = (Xxh3::new(), SystemTime::now());
    for file in files {
        let metadata = file.metadata().ok()?;
        let modified = metadata.modified().ok()?;
        if now.duration_since(modified).unwrap_or_else(|ahead| ahead.duration()) < SETTLING_TIME {
            return None;
        }
        (file.as_os_str(), metadata.len(), modified).hash(&mut hasher);
        // This also catches a tool that puts the old modification time back.
        #[cfg(unix)]
        {
            use std::os::unix::fs::MetadataExt;
            (metadata.ctime(), metadata.ctime_nsec()).hash(&mut hasher);
        }
    }
    Some(hasher.finish())
}

/// The records of one split, by the [`stamp`] of their files. The file is a checksum, then MessagePack.
pub struct ScanCache<T> {
    path: PathBuf,
    pub records: HashMap<u64, T>,
}

impl<T: Serialize + DeserializeOwned> ScanCache<T> {
    /// `key` is all that the records depend on besides their files. A missing or damaged cache is an empty one.
    pub fn open(key: impl Hash) -> Self {
        Self::open_in("scans", (VERSION, env!("CARGO_PKG_VERSION"), key))
    }

    /// The same in another folder of the cache, for records that outlive a version.
    pub fn open_in(folder: &str, key: impl Hash) -> Self {
        let mut hasher = Xxh3::new();
        key.hash(&mut hasher);
        let path = folders::cache_dir().join(folder).join(format!("{:016x}.scan", hasher.finish()));
        let bytes = std::fs::read(&path).unwrap_or_default();
        let intact =
            bytes.split_first_chunk().filter(|(checksum, body)| u64::from_le_bytes(**checksum) == xxh3_64(body));
        Self { path, records: intact.and_then(|(_, body)| rmp_serde::from_slice(body).ok()).unwrap_or_default() }
    }

    /// Stores these records, if they differ from the stored ones. A failure only costs time, so it is no error.
    pub fn replace(self, records: &HashMap<u64, &T>) {
        if records.len() == self.records.len() && records.keys().all(|stamp| self.records.contains_key(stamp)) {
            return;
        }
        self.store(records);
    }

    pub fn store(self, records: &HashMap<u64, &T>) {
        drop(self.records);
        let Ok(body) = rmp_serde::to_vec(records) else { return };
        let _ = self.path.parent().map(std::fs::create_dir_all);
        let written = atomic::replace(&self.path, |out| {
            out.write_all(&xxh3_64(&body).to_le_bytes())?;
            out.write_all(&body)
        });
        if let Err(error) = written {
            tracing::debug!("the scan is not cached: {error}");
        }
    }
}
