//! The tile of each convolution: what `bench --tune` saved for this device, else what was fastest on its class of
//! layers when the device was first used, else the device profile's.
//!
//! A tile never depends on the batch's size or shape. So varying shapes compile nothing new, and the check before the
//! first step runs the very kernels that training will.

mod blocking;
mod tile;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

pub use blocking::{Block, Blocking};
use serde::{Deserialize, Serialize};
pub use tile::{Class, Filter, Pass, Product, Size, Tile};

use crate::device::Profile;
use crate::error::{Error, Result};
use crate::files::{atomic, folders};
use crate::gpu::kernel::view::Grid;
use crate::gpu::runtime::Format;

/// By the data sheets of ordinary GPUs, writing a value and reading it back costs at least so many SiLUs.
const USUAL_REPEATS: usize = 6;

/// One product of one convolution, on any batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Shape {
    pub pass: Pass,
    pub filter: Filter,
    /// Image pixels per output cell, along one side.
    pub stride: usize,
}

impl Shape {
    pub fn on(self, images: Grid) -> Product {
        Product { pass: self.pass, filter: self.filter, grid: images.over(self.stride) }
    }
}

#[derive(Clone)]
pub struct Tiles {
    pub format: Format,
    profile: Profile,
    pub measured: BTreeMap<Class, Tile>,
    pub measured_repeats: Option<usize>,
    pub saved: BTreeMap<Shape, Tile>,
}

impl Tiles {
    pub fn by_rule(format: Format, profile: Profile) -> Self {
        Self { format, profile, measured: BTreeMap::new(), measured_repeats: None, saved: BTreeMap::new() }
    }

    /// The file for a device and driver.
    pub fn file(&self, fingerprint: &str) -> PathBuf {
        let key = format!("{fingerprint} {} {:?}", env!("CARGO_PKG_VERSION"), self.format);
        folders::cache_dir().join("tiles").join(format!("{:016x}.json", xxhash_rust::xxh3::xxh3_64(key.as_bytes())))
    }

    /// Takes in choices that were kept in a file. A tile that no search could have picked leaves the rule's.
    pub fn with(mut self, measured: &[(Class, Tile)], saved: &[(Shape, Tile)]) -> Self {
        let suits = |(class, tile): &(Class, Tile)| class.tiles(self.format, &self.profile).contains(tile);
        self.measured = measured.iter().copied().filter(suits).collect();
        self.saved = saved.iter().copied().filter(|(shape, tile)| self.candidates(shape.pass).contains(tile)).collect();
        self
    }

    /// A saved search, or nothing if the file is missing or damaged.
    pub fn load(file: &Path) -> Vec<(Shape, Tile)> {
        std::fs::read(file).ok().and_then(|it| serde_json::from_slice(&it).ok()).unwrap_or_default()
    }

    pub fn save(&self, file: &Path) -> Result<()> {
        let text = serde_json::to_vec(&Vec::from_iter(&self.saved)).map_err(|error| Error::writing(file, error))?;
        std::fs::create_dir_all(file.parent().unwrap_or(file)).map_err(|error| Error::writing(file, error))?;
        atomic::replace(file, |out| out.write_all(&text))
    }

    pub fn candidates(&self, pass: Pass) -> Vec<Tile> {
        Tile::candidates(self.format, pass, &self.profile)
    }

    /// How often kernels may compute an activation as they load it, before it is better stored.
    pub fn repeats(&self) -> usize {
        self.profile.repeats.or(self.measured_repeats).unwrap_or(USUAL_REPEATS)
    }

    pub fn packs(&self) -> bool {
        let by_rule = Class { weights: false, size: Size::Wide }.tiles(self.format, &self.profile)[0];
        by_rule.packed || self.measured.values().chain(self.saved.values()).any(|tile| tile.packed)
    }

    pub fn product(&self, shape: Shape, images: Grid) -> (Product, Tile) {
        (shape.on(images), self.of(shape))
    }

    /// See [`Tile::lighter`].
    pub fn lighter(&self, shape: Shape) -> Tile {
        self.of(shape).lighter(self.format, &self.profile)
    }

    pub fn of(&self, shape: Shape) -> Tile {
        let class = Class::of(shape.pass, shape.filter);
        let chosen = self.saved.get(&shape).or(self.measured.get(&class));
        chosen.copied().unwrap_or_else(|| class.tiles(self.format, &self.profile)[0])
    }
}
