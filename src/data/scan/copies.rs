//! Tells which images show the same picture, though it was compressed, resized, brightened or trimmed a little.
//!
//! Images are compared by 16x16 grey thumbnails, each scaled to zero mean and unit variance, and by their colours.

use std::collections::HashMap;

use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::cache::{ScanCache, stamp};
use crate::data::pixels::{Bitmap, Decoder, Filter};
use crate::data::{Progress, Sample, map_with_progress};
use crate::geometry::Size;

const SIDE: usize = 16;
const CELLS: usize = SIDE * SIDE;
/// The side of the blocks of cells that are compared first, and of their grid.
const BLOCK: usize = 4;
const BLOCKS: usize = BLOCK * BLOCK;
/// A thumbnail whose levels vary less than this is blank, and like no other.
const MIN_CONTRAST: f32 = 2.0;
/// How far the mean grey, and the tint of any block, may differ, in levels.
const MAX_BRIGHTENING: f32 = 40.0;
const MAX_TINT: f32 = 16.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Closeness {
    /// Up to about 2% may also be trimmed off the edges.
    Near,
    /// Only compressed, resized or brightened.
    Reencoded,
    Identical,
}

impl Closeness {
    /// The largest root mean square difference of two thumbnails, and the largest in one cell.
    fn limits(self) -> Option<(f32, f32)> {
        match self {
            Self::Near => Some((0.25, 1.2)),
            Self::Reencoded => Some((0.08, 0.35)),
            Self::Identical => None,
        }
    }
}

/// What is remembered of an image.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Look {
    /// A hash of the whole file.
    pub content: u64,
    /// The thumbnail's RGB. Empty if the image cannot be decoded.
    #[serde(with = "serde_bytes")]
    rgb: Vec<u8>,
}

/// Decodes the images that have not been seen before.
pub fn looks(samples: &[Sample], progress: Progress) -> Vec<Look> {
    let folder = samples.first().and_then(|first| first.path.parent());
    let cache = ScanCache::<Look>::open(("looks", folder));
    let found = map_with_progress("comparing images", samples.len(), progress, |index| {
        let path = &samples[index].path;
        let stamp = stamp([path.as_path()]);
        let look = stamp.and_then(|stamp| cache.records.get(&stamp).cloned()).unwrap_or_else(|| {
            let (mut decoder, mut thumbnail) = (Decoder::default(), Bitmap::default());
            let content = std::fs::read(path).map_or(samples[index].fingerprint, |bytes| xxh3_64(&bytes));
            let loaded = decoder.load(path, Size::square(SIDE), Filter::Area, SIDE, &mut thumbnail);
            Look { content, rgb: loaded.map(|_| thumbnail.to_rgb()).unwrap_or_default() }
        });
        (stamp, look)
    });
    let fresh =
        found.iter().filter_map(|(stamp, look)| Some(((*stamp)?, look))).filter(|(_, look)| !look.rgb.is_empty());
    let mut records: HashMap<_, _> = fresh.collect();
    // Several splits may start in one folder, so the others' records stay, up to a bound.
    if records.keys().any(|stamp| !cache.records.contains_key(stamp)) {
        let others = cache.records.clone();
        records.extend(others.iter().take(8 * samples.len()).map(|(stamp, look)| (*stamp, look)));
        cache.store(&records);
    }
    found.into_iter().map(|(_, look)| look).collect()
}

/// A thumbnail in the form in which it is compared.
struct Pattern {
    /// How much brighter the top half is. Two patterns differ in it by no more than their root mean square difference.
    tilt: f32,
    blocks: [f32; BLOCKS],
    mean: f32,
    /// Red and blue less grey, for each block.
    tints: [[f32; 2]; BLOCKS],
    cells: Box<[f32; CELLS]>,
}

impl Pattern {
    fn of(look: &Look) -> Option<Self> {
        let pixels: &[[u8; 3]; CELLS] = look.rgb.as_chunks().0.try_into().ok()?;
        let pixels = pixels.map(|pixel| pixel.map(f32::from));
        let grey = pixels.map(|[red, green, blue]| 0.299 * red + 0.587 * green + 0.114 * blue);
        let mean = grey.iter().sum::<f32>() / CELLS as f32;
        let contrast = rms(&grey, &[mean; CELLS]);
        if contrast < MIN_CONTRAST {
            return None;
        }
        let cells = Box::new(grey.map(|level| (level - mean) / contrast));
        let (mut blocks, mut tints) = ([0.0; BLOCKS], [[0.0; 2]; BLOCKS]);
        for (at, [red, _, blue]) in pixels.into_iter().enumerate() {
            let block = at / SIDE / BLOCK * BLOCK + at % SIDE / BLOCK;
            blocks[block] += cells[at] / BLOCKS as f32;
            tints[block][0] += (red - grey[at]) / BLOCKS as f32;
            tints[block][1] += (blue - grey[at]) / BLOCKS as f32;
        }
        let tilt = blocks[..BLOCKS / 2].iter().sum::<f32>() * 2.0 / BLOCKS as f32;
        Some(Self { tilt, blocks, mean, tints, cells })
    }

    /// Their root mean square difference, if they are within the limits.
    fn distance(&self, other: &Self, (limit, cell_limit): (f32, f32)) -> Option<f32> {
        let within = |a: &[f32], b: &[f32], limit: f32| a.iter().zip(b).all(|(a, b)| (a - b).abs() <= limit);
        let alike = rms(&self.blocks, &other.blocks) <= limit
            && (self.mean - other.mean).abs() <= MAX_BRIGHTENING
            && within(self.tints.as_flattened(), other.tints.as_flattened(), MAX_TINT)
            && within(&*self.cells, &*other.cells, cell_limit);
        alike.then(|| rms(&self.cells, &other.cells)).filter(|distance| *distance <= limit)
    }
}

fn rms<const N: usize>(a: &[f32; N], b: &[f32; N]) -> f32 {
    (a.iter().zip(b).map(|(a, b)| (a - b) * (a - b)).sum::<f32>() / N as f32).sqrt()
}

/// Images sorted so that those which may be alike lie together.
pub struct Index(Vec<(usize, Pattern)>);

impl Index {
    pub fn new(looks: &[Look]) -> Self {
        let mut patterns: Vec<_> =
            looks.par_iter().enumerate().filter_map(|(image, look)| Some((image, Pattern::of(look)?))).collect();
        patterns.sort_by(|a, b| a.1.tilt.total_cmp(&b.1.tilt));
        Self(patterns)
    }

    fn up_to(&self, tilt: f32) -> usize {
        self.0.partition_point(|(_, pattern)| pattern.tilt <= tilt)
    }

    /// The image that is most like this one, if any is close enough.
    pub fn nearest(&self, look: &Look, closeness: Closeness) -> Option<usize> {
        let (pattern, limits) = (Pattern::of(look)?, closeness.limits()?);
        let near = &self.0[self.up_to(pattern.tilt - limits.0)..self.up_to(pattern.tilt + limits.0)];
        let distances = near.iter().filter_map(|(image, other)| Some((pattern.distance(other, limits)?, *image)));
        distances.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, image)| image)
    }

    /// Joins every two images that are close enough.
    pub fn join(&self, closeness: Closeness, groups: &mut Groups) {
        let Some(limits) = closeness.limits() else { return };
        for (at, (image, pattern)) in self.0.iter().enumerate() {
            let near = self.0[at + 1..self.up_to(pattern.tilt + limits.0)].par_iter().with_min_len(2048);
            let apart = near.filter(|(other, _)| groups.of[*other] != groups.of[*image]);
            let twins: Vec<_> = apart.filter(|(_, other)| pattern.distance(other, limits).is_some()).collect();
            twins.into_iter().for_each(|(other, _)| groups.join(*image, *other));
        }
    }
}

/// A partition of images, which starts with each on its own.
pub struct Groups {
    of: Vec<usize>,
    members: Vec<Vec<usize>>,
}

impl Groups {
    pub fn new(count: usize) -> Self {
        Self { of: (0..count).collect(), members: (0..count).map(|image| vec![image]).collect() }
    }

    pub fn join(&mut self, one: usize, other: usize) {
        let mut pair = [self.of[one], self.of[other]];
        pair.sort_by_key(|&group| self.members[group].len());
        let [small, large] = pair;
        let moved = std::mem::take(&mut self.members[small]);
        moved.iter().for_each(|&image| self.of[image] = large);
        self.members[large].extend(moved);
    }

    /// Joins the images that have the same key.
    pub fn join_by<K: Eq + std::hash::Hash>(&mut self, key: impl Fn(usize) -> Option<K>) {
        let mut first = HashMap::new();
        for image in 0..self.of.len() {
            let earlier = key(image).map_or(image, |key| *first.entry(key).or_insert(image));
            if self.of[earlier] != self.of[image] {
                self.join(earlier, image);
            }
        }
    }

    pub fn into_members(self) -> Vec<Vec<usize>> {
        self.members.into_iter().filter(|members| !members.is_empty()).collect()
    }
}
