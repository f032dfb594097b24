//! Serves a split's images at their loaded size: from their files, or from a cache.

use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicIsize, Ordering::Relaxed};
use std::sync::{Arc, PoisonError};

use super::pipeline::Rules;
use super::pixels::{Bitmap, Decoder, Filter, with_simd, write_rgb};
use super::store::Store;
use super::{Pipeline, Split};
use crate::error::{Error, Result};
use crate::geometry::Size;

/// A disk that goes away takes every image with it, and need not fill the log.
const MAX_NAMED: usize = 50;

/// Red, green and blue.
pub type Colour = [u8; 3];

/// A loaded image, in a cache or in a thread's buffer.
#[derive(Clone, Copy)]
pub struct Picture<'a> {
    pub size: Size,
    pub pixels: &'a [Colour],
}

impl<'a> Picture<'a> {
    pub fn new(size: Size, rgb: &'a [u8]) -> Self {
        Self { size, pixels: &rgb.as_chunks().0[..size.area()] }
    }

    #[inline(always)]
    pub fn row(&self, y: usize) -> &'a [Colour] {
        &self.pixels[y * self.size.width..][..self.size.width]
    }
}

/// The buffers that one thread reads images with.
#[derive(Default)]
pub struct Reader {
    decoder: Decoder,
    decoded: Bitmap,
    resized: Bitmap,
}

pub struct ImageSource {
    pub split: Arc<Split>,
    /// The long side of a loaded image.
    pub imgsz: usize,
    pub(super) rules: Rules,
    filter: Filter,
    pub(super) store: Store,
    /// Which images failed when they were last read, and how many.
    failing: Vec<AtomicBool>,
    failures: AtomicIsize,
}

impl ImageSource {
    pub fn for_training(split: &Arc<Split>, imgsz: usize, pipeline: Pipeline) -> Self {
        Self::new(split, imgsz, pipeline.rules(), Filter::Bilinear)
    }

    pub fn for_validation(split: &Arc<Split>, imgsz: usize, pipeline: Pipeline) -> Self {
        let rules = pipeline.rules();
        Self::new(split, imgsz, rules, if rules.validates_by_area { Filter::Area } else { Filter::Bilinear })
    }

    /// One that loads another split in the same way.
    pub(super) fn of(&self, split: &Arc<Split>) -> Self {
        Self::new(split, self.imgsz, self.rules, self.filter)
    }

    fn new(split: &Arc<Split>, imgsz: usize, rules: Rules, filter: Filter) -> Self {
        let (failing, failures) = (split.samples.iter().map(|_| AtomicBool::new(false)).collect(), AtomicIsize::new(0));
        Self { split: split.clone(), imgsz, rules, filter, store: Store::Nothing, failing, failures }
    }

    /// The size at which a sample is loaded.
    pub(super) fn size(&self, index: usize) -> Size {
        let size = self.split.samples[index].size;
        if !self.rules.rounds_sides_up {
            return size.with_long_side(self.imgsz);
        }
        let ratio = self.imgsz as f64 / size.width.max(size.height) as f64;
        let scale = |side: usize| ((side as f64 * ratio).ceil() as usize).min(self.imgsz);
        Size::new(scale(size.width), scale(size.height))
    }

    /// A sample, of which at least the first `rows` rows are right. One that cannot be read is named once.
    pub(super) fn load<'a>(
        &'a self,
        index: usize,
        rows: usize,
        reader: &mut Reader,
        buffer: &'a mut Vec<u8>,
    ) -> Option<Picture<'a>> {
        let (size, sample) = (self.size(index), &self.split.samples[index]);
        if let Some(rgb) = self.store.in_memory(index) {
            return Some(Picture::new(size, rgb));
        }
        let awaited = self.store.awaits(index);
        let rows = if awaited { size.height } else { rows.min(size.height) };
        let (buffer, length) = (room_for(size, buffer), rows * size.width * 3);
        if self.store.read_from_disk(index, &mut buffer[..length]) {
            return Some(Picture::new(size, buffer));
        }
        let outcome = reader.decoder.load(&sample.path, size, self.filter, rows, &mut reader.decoded);
        let failed_before = self.failing[index].swap(outcome.is_err(), Relaxed);
        self.failures.fetch_add(isize::from(outcome.is_err()) - isize::from(failed_before), Relaxed);
        let note = |cause: &_| self.name_once(&sample.path, &format!("{cause}; it is skipped while it cannot be read"));
        let fingerprint = outcome.inspect_err(note).ok()?;
        pack(&reader.decoded, &mut buffer[..length]);
        if fingerprint != sample.fingerprint {
            // It may still be being written, so it is not kept.
            self.name_once(&sample.path, "it was changed or cut off after the scan; it is used as it is now");
        } else if awaited {
            self.store.keep(index, buffer);
        }
        Some(Picture::new(size, buffer))
    }

    /// A whole sample, resized once more if `size` is not its loaded size.
    pub(super) fn load_at<'a>(
        &'a self,
        index: usize,
        size: Size,
        reader: &mut Reader,
        buffer: &'a mut Vec<u8>,
    ) -> Option<Picture<'a>> {
        if size == self.size(index) {
            return self.load(index, usize::MAX, reader, buffer);
        }
        let loaded = self.load(index, usize::MAX, reader, buffer)?;
        reader.decoded.fill_from_rgb(loaded.pixels.as_flattened(), loaded.size);
        reader.decoder.resizer.resize(&reader.decoded, size, Filter::Bilinear, &mut reader.resized);
        let buffer = room_for(size, buffer);
        pack(&reader.resized, buffer);
        Some(Picture::new(size, buffer))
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

fn pack(bitmap: &Bitmap, rgb: &mut [u8]) {
    with_simd(
        #[inline(always)]
        || write_rgb(bitmap.pixels(), rgb),
    );
}

/// The bytes of an image of `size`, with any content.
fn room_for(size: Size, buffer: &mut Vec<u8>) -> &mut [u8] {
    let length = size.area() * 3;
    if buffer.len() < length {
        *buffer = vec![0; length];
    }
    &mut buffer[..length]
}
