//! Serves a split's images at their loaded size: from their files, or from a cache in memory or on disk.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicIsize, Ordering::Relaxed};
use std::sync::{Arc, PoisonError};

use indicatif::HumanBytes;

use super::pixels::{Bitmap, Decoder, Filter};
use super::{Progress, Split, map_with_progress};
use crate::error::{Error, Result};
use crate::files::folders::cache_dir;
use crate::geometry::Size;

/// A cache may take this share of the free memory or disk.
const ROOM: f64 = 0.7;
/// A disk that goes away takes every image with it, and need not fill the log.
const MAX_NAMED: usize = 50;

/// Where decoded images are kept.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Cache {
    /// Decode each image when it is needed
    #[default]
    None,
    /// In memory
    Ram,
    /// In one temporary file in the cache folder
    Disk,
}

/// RGB bytes by sample. An image that could not be stored is tried again from its own file.
enum Store {
    Nothing,
    Ram(Vec<Option<Vec<u8>>>),
    /// The file has no name, so it goes with the process, however that ends.
    Disk(File, Vec<Option<u64>>),
}

pub struct ImageSource {
    pub split: Arc<Split>,
    /// The long side of a loaded image.
    pub imgsz: usize,
    filter: Filter,
    store: Store,
    /// Which images failed when they were last read, and how many.
    failing: Vec<AtomicBool>,
    failures: AtomicIsize,
}

impl ImageSource {
    /// A cache that does not fit is a warning, and the images are then read from their files.
    pub fn for_training(split: &Arc<Split>, imgsz: usize, cache: Cache, progress: Progress) -> Arc<Self> {
        Arc::new(Self::new(split, imgsz, Filter::Bilinear).cached(cache, room(cache), progress))
    }

    /// Like [`Self::for_training`], but shrinks by area.
    pub fn for_validation(split: &Arc<Split>, imgsz: usize, cache: Cache, progress: Progress) -> Arc<Self> {
        Arc::new(Self::new(split, imgsz, Filter::Area).cached(cache, room(cache), progress))
    }

    fn new(split: &Arc<Split>, imgsz: usize, filter: Filter) -> Self {
        let failing = split.samples.iter().map(|_| AtomicBool::new(false)).collect();
        Self { split: split.clone(), imgsz, filter, store: Store::Nothing, failing, failures: AtomicIsize::new(0) }
    }

    fn cached(mut self, cache: Cache, room: Option<u64>, progress: Progress) -> Self {
        let count = self.split.samples.len();
        let mut offsets = vec![0];
        (0..count).for_each(|index| offsets.push(offsets[index] + self.size(index).area() as u64 * 3));
        let (place, cure) = match cache {
            Cache::None => return self,
            Cache::Ram => ("in memory".to_owned(), "try --cache disk"),
            Cache::Disk => (format!("in {}", cache_dir().display()), "set YOLOTRAIN_CACHE_DIR to a larger disk"),
        };
        let needed = HumanBytes(offsets[count]);
        if let Some(room) = room.filter(|room| needed.0 as f64 > *room as f64 * ROOM) {
            tracing::warn!(
                "not caching {count} images: they need {needed} {place}, where {} is free; {cure}",
                HumanBytes(room)
            );
            return self;
        }
        let decode = |index| {
            let mut bitmap = Bitmap::default();
            self.load(index, usize::MAX, &mut Decoder::default(), &mut bitmap).then(|| bitmap.to_rgb())
        };
        self.store = if cache == Cache::Ram {
            Store::Ram(map_with_progress("caching images", count, progress, decode))
        } else {
            let Ok(file) = tempfile::tempfile_in(cache_dir()) else {
                tracing::warn!("not caching {count} images: cannot write {place}; {cure}");
                return self;
            };
            let store = |index: usize| write_at(&file, &decode(index)?, offsets[index]).ok().map(|()| offsets[index]);
            let stored = map_with_progress("caching images", count, progress, store);
            Store::Disk(file, stored)
        };
        tracing::info!("Cached {count} images {place}: {needed}");
        self
    }

    /// The size at which a sample is loaded.
    pub(super) fn size(&self, index: usize) -> Size {
        self.split.samples[index].size.with_long_side(self.imgsz)
    }

    /// Loads at least the first `rows` rows of a sample. One that cannot be read is named once, and gives `false`.
    pub(super) fn load(&self, index: usize, rows: usize, decoder: &mut Decoder, out: &mut Bitmap) -> bool {
        let (size, path) = (self.size(index), &self.split.samples[index].path);
        let rows = rows.min(size.height);
        let length = rows * size.width * 3;
        let stored = match &self.store {
            Store::Nothing => None,
            Store::Ram(images) => images[index].as_ref().map(|rgb| &rgb[..length]),
            Store::Disk(file, offsets) => {
                decoder.file.resize(length, 0);
                offsets[index]
                    .and_then(|offset| read_at(file, &mut decoder.file, offset).ok())
                    .map(|()| &decoder.file[..])
            }
        };
        if let Some(rgb) = stored {
            out.fill_from_rgb(rgb, size);
            return true;
        }
        let outcome = decoder.load(path, size, self.filter, rows, out);
        let failed_before = self.failing[index].swap(outcome.is_err(), Relaxed);
        self.failures.fetch_add(isize::from(outcome.is_err()) - isize::from(failed_before), Relaxed);
        match &outcome {
            Ok(fingerprint) if *fingerprint == self.split.samples[index].fingerprint => {}
            Ok(_) => self.name_once(path, "it was changed or cut off after the scan; it is used as it is now"),
            Err(cause) => self.name_once(path, &format!("{cause}; it is skipped while it cannot be read")),
        }
        outcome.is_ok()
    }

    fn name_once(&self, path: &Path, what: &str) {
        let mut named = self.split.gone_bad.lock().unwrap_or_else(PoisonError::into_inner);
        if named.len() < MAX_NAMED && named.insert(path.to_owned()) {
            let rest = if named.len() == MAX_NAMED { "; further ones will not be named" } else { "" };
            tracing::warn!("{}: {what}{rest}", path.display());
        }
    }

    /// Fails once most images cannot be read: training on what is left would spoil the model.
    pub(super) fn check_health(&self) -> Result<()> {
        let (failures, count) = (self.failures.load(Relaxed), self.split.samples.len());
        if failures <= (count / 2).max(1) as isize {
            return Ok(());
        }
        let folder = self.split.samples[0].path.parent().unwrap_or(&self.split.samples[0].path).display();
        Err(Error::failed(format!(
            "{folder}: {failures} of {count} images can no longer be read; check that their disk is connected"
        )))
    }
}

/// The bytes that are free for this cache, where the system tells.
fn room(cache: Cache) -> Option<u64> {
    match cache {
        Cache::None => None,
        Cache::Ram => {
            let mut system = sysinfo::System::new().ok()?;
            system.refresh_memory();
            // A container's own figure for free memory counts the page cache as used.
            let container =
                system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory.saturating_sub(limits.rss));
            Some(system.available_memory().min(container))
        }
        Cache::Disk => std::fs::create_dir_all(cache_dir()).and_then(|()| fs4::available_space(cache_dir())).ok(),
    }
}

fn read_at(file: &File, bytes: &mut [u8], offset: u64) -> io::Result<()> {
    #[cfg(unix)]
    let read = std::os::unix::fs::FileExt::read_at(file, bytes, offset);
    #[cfg(windows)]
    let read = std::os::windows::fs::FileExt::seek_read(file, bytes, offset);
    all_of(read?, bytes)
}

fn write_at(file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
    #[cfg(unix)]
    let written = std::os::unix::fs::FileExt::write_at(file, bytes, offset);
    #[cfg(windows)]
    let written = std::os::windows::fs::FileExt::seek_write(file, bytes, offset);
    all_of(written?, bytes)
}

fn all_of(moved: usize, bytes: &[u8]) -> io::Result<()> {
    if moved == bytes.len() { Ok(()) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::tests::{QUIET, blocks};

    #[test]
    fn a_cache_is_made_only_if_it_fits() {
        let (_folder, split) = blocks(1, "png");
        let needed = 32 * 12 * 3;
        let store = |room| ImageSource::new(&split, 32, Filter::Area).cached(Cache::Ram, Some(room), QUIET).store;
        assert!(matches!(store(needed), Store::Nothing));
        assert!(matches!(store(2 * needed), Store::Ram(_)));
    }
}
