//! Where loaded images are kept, as RGB bytes: in memory or in a file.

use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use indicatif::HumanBytes;

/// The free memory is looked at again each time that this many more bytes are kept.
const CHECK_EVERY: u64 = 32 << 20;

/// An image that is not here is read from its own file.
pub enum Store {
    Nothing,
    /// A slot for each sample that is to be kept.
    Memory(Vec<Option<OnceLock<Box<[u8]>>>>, Arc<Brake>),
    /// The file has no name, so it goes with the process, however that ends. With it, where each sample starts.
    Disk(File, Vec<Option<u64>>),
}

impl Store {
    pub fn in_memory(&self, index: usize) -> Option<&[u8]> {
        match self {
            Self::Memory(slots, _) => slots[index].as_ref()?.get().map(|rgb| &rgb[..]),
            Self::Nothing | Self::Disk(..) => None,
        }
    }

    /// Whether this sample will be kept once it has been read.
    pub fn awaits(&self, index: usize) -> bool {
        match self {
            Self::Memory(slots, brake) => {
                slots[index].as_ref().is_some_and(|slot| slot.get().is_none()) && !brake.on.load(Relaxed)
            }
            Self::Nothing | Self::Disk(..) => false,
        }
    }

    pub fn keep(&self, index: usize, rgb: &[u8]) {
        if let Self::Memory(slots, brake) = self
            && slots[index].as_ref().is_some_and(|slot| slot.set(rgb.into()).is_ok())
        {
            brake.count(rgb.len() as u64);
        }
    }

    /// Fills `rgb` with the start of a sample, if it is on disk.
    pub fn read_from_disk(&self, index: usize, rgb: &mut [u8]) -> bool {
        match self {
            Self::Disk(file, offsets) => offsets[index].is_some_and(|offset| read_at(file, rgb, offset).is_ok()),
            Self::Nothing | Self::Memory(..) => false,
        }
    }
}

/// Stops a cache from growing once memory runs short: other programs, and other runs, take theirs meanwhile.
pub struct Brake {
    floor: u64,
    free_memory: fn() -> Option<u64>,
    kept: AtomicU64,
    on: AtomicBool,
}

impl Brake {
    /// It goes on when `free_memory` falls under `floor`.
    pub fn new(floor: u64, free_memory: fn() -> Option<u64>) -> Arc<Self> {
        Arc::new(Self { floor, free_memory, kept: AtomicU64::new(0), on: AtomicBool::new(false) })
    }

    fn count(&self, bytes: u64) {
        let kept = self.kept.fetch_add(bytes, Relaxed) + bytes;
        if kept % CHECK_EVERY < bytes
            && let Some(free) = (self.free_memory)().filter(|&free| free < self.floor)
            && !self.on.swap(true, Relaxed)
        {
            let (kept, free) = (HumanBytes(kept), HumanBytes(free));
            tracing::info!("The cache of images stays at {kept}, since only {free} of memory is still free");
        }
    }
}

fn read_at(file: &File, bytes: &mut [u8], offset: u64) -> io::Result<()> {
    #[cfg(unix)]
    let read = std::os::unix::fs::FileExt::read_at(file, bytes, offset);
    #[cfg(windows)]
    let read = std::os::windows::fs::FileExt::seek_read(file, bytes, offset);
    all_of(read?, bytes)
}

pub fn write_at(file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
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

    #[test]
    fn a_cache_stops_growing_when_memory_runs_short() {
        let half = vec![7; CHECK_EVERY as usize / 2];
        for (floor, grows) in [(100, true), (101, false)] {
            let store = Store::Memory(vec![Some(OnceLock::new()); 3], Brake::new(floor, || Some(100)));
            store.keep(0, &half);
            assert!(!store.awaits(0) && store.awaits(1));
            store.keep(1, &half);
            assert_eq!(store.awaits(2), grows);
            assert!(store.in_memory(1) == Some(&half[..]));
        }
    }
}
