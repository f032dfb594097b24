//! Decides which images are cached and where, from the user's choice and the room that there is.

use std::cmp::Reverse;
use std::sync::OnceLock;

use indicatif::HumanBytes;
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

use super::source::Reader;
use super::store::{Brake, Store, write_at};
use super::{ImageSource, Progress, Split, map_with_progress};
use crate::files::folders::cache_dir;

/// A cache that was asked for may take this share of the free memory or disk.
const ROOM: f64 = 0.7;
/// One that was not takes at most this share of the free memory, and stops growing when the second share is left.
const UNASKED_ROOM: f64 = 0.5;
const FLOOR: f64 = 0.25;

/// Where decoded images are kept.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Cache {
    /// No choice was made, which stored settings call `none`: as many as fit stay in memory once they are read.
    #[default]
    #[value(skip)]
    #[serde(rename = "none")]
    Auto,
    /// Decode each image whenever it is needed
    #[value(alias = "none")]
    Off,
    /// All in memory, before the first epoch
    Ram,
    /// All in one temporary file in the cache folder
    Disk,
}

/// What else lays claim to the room that a cache could take.
#[derive(Clone, Copy)]
pub struct Claims {
    /// The ranks on this machine. Each has a cache of its own.
    pub ranks: usize,
    /// The bytes of memory that a rank has yet to take for training.
    pub training: u64,
    /// The most bytes that a process may map.
    pub address_space: u64,
}

impl Claims {
    #[cfg(test)]
    pub const NONE: Self = Self { ranks: 1, training: 0, address_space: u64::MAX };

    /// What is left for one rank of a machine's `free` memory.
    fn leave_of(self, free: u64) -> u64 {
        (free / self.ranks as u64).min(self.address_space).saturating_sub(self.training)
    }
}

impl Cache {
    /// Gives the sources their caches. The earlier ones come first if room is short.
    /// A cache that was asked for and does not fit is a warning, and the images are then read from their files.
    pub fn provide(self, sources: &mut [&mut ImageSource], claims: Claims, progress: Progress) {
        match self {
            Self::Off => {}
            Self::Auto => {
                let free = free_memory().unwrap_or(0);
                keep_as_read(sources, share(claims.leave_of(free), UNASKED_ROOM), share(free, FLOOR));
            }
            Self::Ram => {
                for source in sources {
                    fill_memory(source, free_memory().map(|free| claims.leave_of(free)), progress);
                }
            }
            Self::Disk => {
                for source in sources {
                    let free = std::fs::create_dir_all(cache_dir()).and_then(|()| fs4::available_space(cache_dir()));
                    fill_disk(source, free.ok().map(|free| free / claims.ranks as u64), progress);
                }
            }
        }
    }
}

impl ImageSource {
    /// A source of only the first `count` images, all read into memory.
    pub fn first_in_memory(&self, count: usize) -> Self {
        let split = Split { samples: self.split.samples[..count].to_vec(), ..Split::default() };
        let mut source = self.of(&split.into());
        read_all(&mut source, &|_, _, _| ());
        source
    }
}

fn share(bytes: u64, share: f64) -> u64 {
    (bytes as f64 * share) as u64
}

fn bytes(source: &ImageSource, index: usize) -> u64 {
    source.size(index).area() as u64 * 3
}

/// Has as many images as fit in `budget` kept when they are first read. The largest files, being slowest, come first.
fn keep_as_read(sources: &mut [&mut ImageSource], budget: u64, floor: u64) {
    let brake = Brake::new(floor, free_memory);
    let (mut taken, mut kept, mut all) = (0, 0, 0);
    for source in sources {
        let samples = &source.split.samples;
        let mut order: Vec<_> = (0..samples.len()).collect();
        order.sort_by_key(|&index| Reverse(samples[index].size.width.max(samples[index].size.height)));
        let mut slots = vec![None; samples.len()];
        for index in order {
            if taken + bytes(source, index) <= budget {
                (slots[index], taken, kept) = (Some(OnceLock::new()), taken + bytes(source, index), kept + 1);
            }
        }
        all += samples.len();
        source.store = Store::Memory(slots, brake.clone());
    }
    let taken = HumanBytes(taken);
    if kept == all {
        tracing::info!("Caching {all} images in memory as they are read: {taken}; --cache off prevents that");
    } else {
        tracing::info!(
            "Caching {kept} of {all} images in memory as they are read: {taken}; --cache disk holds all, and \
             --cache off none"
        );
    }
}

/// The bytes of all images, if they fit in a share of `room`.
fn fitting(source: &ImageSource, room: Option<u64>, place: &str, cure: &str) -> Option<HumanBytes> {
    let count = source.split.samples.len();
    let needed = HumanBytes((0..count).map(|index| bytes(source, index)).sum());
    let Some(room) = room.filter(|&room| needed.0 > share(room, ROOM)).map(HumanBytes) else { return Some(needed) };
    tracing::warn!("not caching {count} images: they need {needed} {place}, where {room} is free; {cure}");
    None
}

fn fill_memory(source: &mut ImageSource, room: Option<u64>, progress: Progress) {
    let Some(needed) = fitting(source, room, "in memory", "try --cache disk") else { return };
    read_all(source, progress);
    tracing::info!("Cached {} images in memory: {needed}", source.split.samples.len());
}

fn read_all(source: &mut ImageSource, progress: Progress) {
    let count = source.split.samples.len();
    source.store = Store::Memory(vec![Some(OnceLock::new()); count], Brake::new(0, || None));
    map_with_progress("caching images", count, progress, |index| {
        source.load(index, usize::MAX, &mut Reader::default(), &mut Vec::new());
    });
}

fn fill_disk(source: &mut ImageSource, room: Option<u64>, progress: Progress) {
    let (place, cure) = (format!("in {}", cache_dir().display()), "set YOLOTRAIN_CACHE_DIR to a larger disk");
    let Some(needed) = fitting(source, room, &place, cure) else { return };
    let count = source.split.samples.len();
    let Ok(file) = tempfile::tempfile_in(cache_dir()) else {
        return tracing::warn!("not caching {count} images: cannot write {place}; {cure}");
    };
    let mut offsets = vec![0];
    (0..count).for_each(|index| offsets.push(offsets[index] + bytes(source, index)));
    let stored = map_with_progress("caching images", count, progress, |index| {
        let mut buffer = Vec::new();
        let picture = source.load(index, usize::MAX, &mut Reader::default(), &mut buffer)?;
        write_at(&file, picture.pixels.as_flattened(), offsets[index]).ok().map(|()| offsets[index])
    });
    source.store = Store::Disk(file, stored);
    tracing::info!("Cached {count} images {place}: {needed}");
}

/// The bytes of memory that are free, within the limit of this process's container or batch job.
fn free_memory() -> Option<u64> {
    let (mut system, pid) = (System::new().ok()?, sysinfo::get_current_pid().ok()?);
    system.refresh_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, ProcessRefreshKind::nothing());
    let limits = [system.cgroup_limits(), system.process(pid).and_then(|process| process.cgroup_limits())];
    // A container's own figure for free memory counts the page cache as used.
    let left = limits.into_iter().flatten().map(|limits| limits.total_memory.saturating_sub(limits.rss));
    Some(left.fold(system.available_memory(), u64::min))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::Pipeline;
    use crate::data::tests::{QUIET, blocks};

    #[test]
    fn a_cache_that_was_asked_for_is_made_only_if_it_fits() {
        let (_folder, split) = blocks(1, "png");
        let needed = 32 * 12 * 3;
        for (room, made) in [(needed, false), (2 * needed, true)] {
            let mut source = ImageSource::for_validation(&split, 32, Pipeline::Yolov5);
            fill_memory(&mut source, Some(room), QUIET);
            assert_eq!(source.store.in_memory(0).is_some(), made);
        }
    }

    #[test]
    fn the_default_cache_fills_as_images_are_read_and_prefers_large_training_images() {
        let (_folder, split) = blocks(3, "png");
        let [mut first, mut second] = [(); 2].map(|()| ImageSource::for_training(&split, 32, Pipeline::Yolov5));
        // The square image is the largest, and the wide one is the first of the others.
        keep_as_read(&mut [&mut first, &mut second], (32 * 32 + 32 * 12) * 3 + 100, 0);
        let kept = |source: &ImageSource| [0, 1, 2].map(|index| source.store.in_memory(index).is_some());
        assert_eq!(kept(&first), [false; 3]);
        for (source, index) in [&first, &second].into_iter().flat_map(|source| [0, 1, 2].map(|index| (source, index))) {
            source.load(index, 1, &mut Reader::default(), &mut Vec::new()).unwrap();
        }
        assert_eq!([kept(&first), kept(&second)], [[true, true, false], [false; 3]]);
    }

    #[test]
    fn ranks_and_training_take_their_part_of_the_room() {
        assert_eq!(Claims { ranks: 4, training: 50, ..Claims::NONE }.leave_of(1000), 200);
        assert_eq!(Claims { training: 50, address_space: 80, ..Claims::NONE }.leave_of(1000), 30);
        assert_eq!(Claims { training: 2000, ..Claims::NONE }.leave_of(1000), 0);
    }
}
