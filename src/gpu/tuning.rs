//! The tile of each convolution: what `bench --tune` saved for this device, else the rule's.
//!
//! A tile never depends on the batch's size or shape. So varying shapes compile nothing new, and the check before the
//! first step runs the very kernels that training will.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::kernels::format::Format;
use crate::kernels::tile::{Filter, Pass, Product, Tile};
use crate::kernels::view::Grid;
use crate::types::{atomic, folders};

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
    shared_memory: usize,
    pub saved: BTreeMap<Shape, Tile>,
}

impl Tiles {
    pub fn by_rule(format: Format, shared_memory: usize) -> Self {
        Self { format, shared_memory, saved: BTreeMap::new() }
    }

    /// The file for a device and driver.
    pub fn file(&self, fingerprint: &str) -> PathBuf {
        let key = format!("{fingerprint} {} {:?}", env!("CARGO_PKG_VERSION"), self.format);
        folders::cache_dir().join("tiles").join(format!("{:016x}.json", xxhash_rust::xxh3::xxh3_64(key.as_bytes())))
    }

    /// Takes in a saved search. A missing or damaged file, or a tile that no search could have picked, leaves the rule.
    pub fn load(mut self, file: &Path) -> Self {
        let saved: Option<Vec<(Shape, Tile)>> =
            std::fs::read(file).ok().and_then(|it| serde_json::from_slice(&it).ok());
        let known = saved.into_iter().flatten().filter(|(shape, tile)| self.candidates(shape.pass).contains(tile));
        self.saved = known.collect();
        self
    }

    pub fn save(&self, file: &Path) -> Result<()> {
        let text = serde_json::to_vec(&Vec::from_iter(&self.saved)).map_err(|error| Error::writing(file, error))?;
        std::fs::create_dir_all(file.parent().unwrap_or(file)).map_err(|error| Error::writing(file, error))?;
        atomic::replace(file, |out| out.write_all(&text))
    }

    pub fn candidates(&self, pass: Pass) -> Vec<Tile> {
        Tile::candidates(self.format, pass, self.shared_memory)
    }

    pub fn of(&self, shape: Shape) -> Tile {
        let by_rule = || Tile::by_rule(self.format, shape.pass, shape.filter, self.shared_memory);
        self.saved.get(&shape).copied().unwrap_or_else(by_rule)
    }
}
