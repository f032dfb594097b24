//! How a convolution's matrix product is cut up, and the rule that picks a cut for a shape.

use serde::{Deserialize, Serialize};

use super::Blocking;
use crate::device::{Profile, Vendor};
use crate::gpu::kernel::view::Grid;
use crate::gpu::runtime::Format;

/// The three products of a convolution.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Pass {
    Forward,
    DataGradient,
    WeightGradient,
}

impl Pass {
    #[cfg(test)]
    pub const ALL: [Self; 3] = [Self::Forward, Self::DataGradient, Self::WeightGradient];
}

/// A square convolution, with channel counts already padded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Filter {
    pub inputs: usize,
    pub outputs: usize,
    pub kernel: usize,
    pub stride: usize,
    pub pad: usize,
}

impl Filter {
    /// Rows of the weight matrix `[ky, kx, input][output]`.
    pub fn depth(self) -> usize {
        self.kernel * self.kernel * self.inputs
    }

    pub fn weights(self) -> usize {
        self.depth() * self.outputs
    }

    /// Columns of the pass's result.
    fn columns(self, pass: Pass) -> usize {
        if pass == Pass::DataGradient { self.inputs } else { self.outputs }
    }

    pub fn pointwise(self) -> bool {
        (self.kernel, self.stride) == (1, 1)
    }
}

/// One product of one convolution on one batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Product {
    pub pass: Pass,
    pub filter: Filter,
    /// The convolution's output.
    pub grid: Grid,
}

impl Product {
    pub fn flops(self) -> usize {
        2 * self.grid.pixels() * self.filter.weights()
    }

    /// Rows and columns of the result. A strided data gradient is one such product per position in the stride.
    pub fn sides(self) -> (usize, usize) {
        let rows = if self.pass == Pass::WeightGradient { self.filter.depth() } else { self.grid.pixels() };
        (rows, self.filter.columns(self.pass))
    }
}

/// A workgroup computes `m` x `n` results, `k` terms at a time. Each subgroup (with matrix units) or thread (without) owns
/// `sub_m` x `sub_n` of them. All are powers of two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Tile {
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub sub_m: usize,
    pub sub_n: usize,
    /// Copies of the operands in shared memory. A second one saves a barrier per step.
    pub stages: usize,
    /// The weight gradient splits its sum until it has about this many workgroups.
    pub workgroups: usize,
    /// Multiplies in f16, and sums `k` terms at a time in it. Only for mixed precision without matrix units.
    #[serde(default)]
    pub packed: bool,
}

impl std::fmt::Display for Tile {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}x{}x{}/{}x{}/{}", self.m, self.n, self.k, self.sub_m, self.sub_n, self.stages)?;
        if self.workgroups > 0 {
            write!(f, "/{}", self.workgroups)?;
        }
        f.write_str(if self.packed { " packed" } else { "" })
    }
}

const fn tile(m: usize, n: usize, k: usize, sub_m: usize, sub_n: usize, stages: usize) -> Tile {
    Tile { m, n, k, sub_m, sub_n, stages, workgroups: 0, packed: false }
}

const fn packed(m: usize, n: usize, k: usize, sub_m: usize, sub_n: usize) -> Tile {
    Tile { packed: true, ..tile(m, n, k, sub_m, sub_n, 1) }
}

/// Layers that do well with the same tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Class {
    /// The forward pass and the data gradient run one kernel, and the weight gradient another.
    pub weights: bool,
    pub size: Size,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Size {
    /// The result has up to 32 columns.
    Narrow,
    Middle,
    /// Tiles 128 wide would hang little over the result's edge.
    Wide,
    /// Wide, and with many weights for each column of the result.
    Deep,
}

impl Size {
    pub const ALL: [Self; 4] = [Self::Narrow, Self::Middle, Self::Wide, Self::Deep];
}

impl Class {
    pub fn of(pass: Pass, filter: Filter) -> Self {
        let (columns, weights) = (filter.columns(pass), pass == Pass::WeightGradient);
        let size = match columns {
            ..=32 => Size::Narrow,
            _ if 4 * columns < 3 * columns.next_multiple_of(128) => Size::Middle,
            _ if filter.weights() / columns > 512 => Size::Deep,
            _ => Size::Wide,
        };
        Self { weights, size }
    }

    /// The tiles that suit such layers on this device. The first is used until a measurement finds a faster one.
    ///
    /// NVIDIA's come from a search on an H200. AMD's compiler spills none of them, and where shared memory is short
    /// the next in the list is taken. Intel's threads have a quarter as many registers, so they, and unknown devices,
    /// get small sub-tiles. One stage mostly wins: less shared memory lets more workgroups run at once.
    pub fn tiles(self, format: Format, profile: &Profile) -> Vec<Tile> {
        use Size::{Deep, Middle, Narrow, Wide};
        let has_registers = matches!(profile.vendor, Vendor::Nvidia | Vendor::Amd);
        let is_matrix = matches!(format, Format::Matrix(_));
        let tiles: &[Tile] = match (is_matrix, has_registers, self.weights, self.size) {
            (true, _, false, Narrow) => &const { [tile(128, 32, 32, 32, 32, 1), tile(64, 32, 32, 32, 32, 1)] },
            (true, true, false, Middle) => &const { [tile(64, 64, 32, 32, 32, 1), tile(128, 64, 32, 64, 32, 1)] },
            (true, true, false, Wide | Deep) if profile.vendor == Vendor::Nvidia => {
                &const { [tile(128, 128, 32, 64, 64, 1), tile(64, 64, 32, 32, 32, 1)] }
            }
            (true, true, false, Wide | Deep) => {
                &const { [tile(128, 128, 32, 64, 32, 1), tile(128, 64, 32, 64, 32, 1), tile(64, 64, 32, 32, 32, 1)] }
            }
            (true, false, false, _) => &const { [tile(64, 64, 32, 32, 32, 1), tile(128, 64, 32, 32, 32, 1)] },
            (true, _, true, Narrow) => &const { [tile(128, 32, 32, 32, 32, 1), tile(32, 32, 64, 16, 16, 1)] },
            (true, true, true, Deep) if profile.vendor == Vendor::Nvidia => {
                &const { [tile(128, 128, 32, 64, 64, 1), tile(64, 64, 64, 32, 32, 1)] }
            }
            (true, true, true, Deep) => &const { [tile(128, 128, 32, 64, 32, 1), tile(64, 64, 64, 32, 32, 1)] },
            (true, _, true, _) => &const { [tile(64, 64, 64, 32, 32, 1), tile(64, 64, 32, 32, 32, 1)] },

            (false, true, false, Narrow) => &const { [tile(128, 32, 16, 8, 4, 1), tile(64, 32, 16, 4, 4, 1)] },
            (false, true, false, Middle) => &const { [tile(64, 64, 16, 8, 4, 1), tile(128, 64, 16, 8, 4, 2)] },
            (false, true, false, Wide | Deep) => &const { [tile(64, 64, 16, 8, 4, 1), tile(64, 128, 16, 8, 8, 1)] },
            (false, false, false, Narrow) => &const { [tile(64, 32, 16, 4, 4, 1), tile(128, 32, 16, 4, 4, 1)] },
            (false, false, false, _) => &const { [tile(64, 64, 16, 4, 4, 2), tile(64, 64, 16, 4, 4, 1)] },
            (false, true, true, Narrow) => &const { [tile(64, 32, 16, 8, 4, 1), tile(32, 32, 32, 4, 4, 2)] },
            (false, true, true, Wide | Deep) => &const { [tile(64, 128, 16, 8, 8, 2), tile(64, 64, 16, 8, 4, 1)] },
            (false, false, true, Narrow) => &const { [tile(64, 32, 16, 4, 4, 1)] },
            (false, _, true, _) => &const { [tile(64, 64, 16, 8, 4, 1), tile(64, 64, 16, 4, 4, 1)] },
        };
        // Enough parts of a sum to fill the GPU, and no more: each is written out and read again.
        let per_core = match (is_matrix, self.size) {
            _ if !self.weights => 0,
            (true, Middle | Wide | Deep) | (false, Wide) => 2,
            (true, Narrow) | (false, Narrow | Middle | Deep) => 4,
        };
        let workgroups = per_core * round_cores(profile);
        let last_resort = if is_matrix { tile(32, 32, 32, 32, 32, 1) } else { tile(32, 32, 16, 4, 4, 1) };
        let pass = if self.weights { Pass::WeightGradient } else { Pass::Forward };
        let fits = |tile: &Tile| tile.fits(format, pass, profile);
        let fitting: Vec<_> = tiles.iter().copied().filter(fits).collect();
        let fitting = if fitting.is_empty() { vec![last_resort] } else { fitting };
        let usual = fitting.into_iter().map(|tile| Tile { workgroups, ..tile });
        let packed = self.packed_tile(profile).filter(|tile| format == Format::Half && fits(tile));
        match (packed, profile.packed_f16) {
            (Some(packed), Some(true)) => vec![packed],
            (Some(packed), None) => usual.chain([packed]).collect(),
            (None, _) | (_, Some(false)) => usual.collect(),
        }
    }

    /// It rounds more, so it is never the first of [`Self::tiles`] unless it was asked for.
    /// Intel's compiler gives each half of a pair a register of its own, and spills even the smallest.
    fn packed_tile(self, profile: &Profile) -> Option<Tile> {
        let has_registers = matches!(profile.vendor, Vendor::Nvidia | Vendor::Amd);
        let tile = match (has_registers, self.weights, self.size) {
            (_, false, Size::Narrow) | (false, true, Size::Narrow) => packed(64, 32, 32, 4, 4),
            (true, true, Size::Narrow) => packed(64, 32, 64, 4, 4),
            (true, true, Size::Middle | Size::Wide) => packed(64, 64, 64, 4, 4),
            (true, _, _) => packed(64, 64, 64, 8, 4),
            (false, _, _) => packed(64, 64, 32, 4, 4),
        };
        // A thousand threads for each core.
        let per_core = if self.weights { 1024 * tile.sub_m * tile.sub_n / (tile.m * tile.n) } else { 0 };
        let workgroups = per_core * round_cores(profile);
        (profile.vendor != Vendor::Intel).then_some(Tile { workgroups, ..tile })
    }
}

/// The nearest power of two.
fn round_cores(profile: &Profile) -> usize {
    1 << (3 * profile.likely_cores() / 2).ilog2()
}

/// What `bench --tune` tries besides each class's own: forward and for the weights, with matrix units and without.
const MORE_TILES: [[&[Tile]; 2]; 2] = [
    [
        &[tile(256, 32, 32, 32, 32, 1), tile(64, 128, 32, 32, 32, 1), tile(128, 128, 64, 64, 32, 1)],
        &[tile(128, 128, 32, 64, 32, 2)],
    ],
    [&[tile(64, 64, 16, 4, 4, 2), tile(128, 64, 32, 8, 4, 1)], &[tile(64, 64, 16, 8, 4, 2)]],
];

impl Tile {
    /// Every tile that a search may try for `pass`.
    pub fn candidates(format: Format, pass: Pass, profile: &Profile) -> Vec<Self> {
        let weights = pass == Pass::WeightGradient;
        let mut tiles: Vec<_> =
            Size::ALL.iter().flat_map(|&size| Class { weights, size }.tiles(format, profile)).collect();
        let most = tiles[0].workgroups;
        let more = MORE_TILES[usize::from(!matches!(format, Format::Matrix(_)))][usize::from(weights)];
        tiles.extend(more.iter().filter(|tile| tile.fits(format, pass, profile)));
        let splits =
            |tile: Self| [8, 4, 2, 1].map(|share| Self { workgroups: most.max(tile.workgroups) / share, ..tile });
        Vec::from_iter(std::collections::BTreeSet::from_iter(tiles.into_iter().flat_map(splits)))
    }

    /// The same for a weight gradient that also does a deferred pass, in either direction. That takes registers,
    /// so where AMD's or Intel's compiler would spill, twice as many threads share the sums.
    pub fn lighter(self, format: Format, profile: &Profile) -> Self {
        let most_sums = match profile.vendor {
            Vendor::Nvidia => 64,
            Vendor::Amd => 32,
            Vendor::Intel | Vendor::Apple | Vendor::Other => 16,
        };
        if matches!(format, Format::Matrix(_)) || self.sub_m * self.sub_n <= most_sums {
            self
        } else if self.sub_n > 4 {
            Self { sub_n: self.sub_n / 2, ..self }
        } else {
            Self { sub_m: self.sub_m / 2, ..self }
        }
    }

    fn fits(self, format: Format, pass: Pass, profile: &Profile) -> bool {
        let blocking = Blocking::new(self, format, pass);
        // Larger workgroups would leave a core too few of them to hide their barriers.
        blocking.shared_bytes() <= profile.shared_memory && blocking.threads <= profile.workgroup_threads.min(512)
    }

    /// Parts of the weight gradient's sum over pixels, and pixels in each.
    pub fn splits(self, product: Product) -> (usize, usize) {
        /// More would let one workgroup run long enough for a slow GPU to be reset, and cost the sum its precision.
        const MOST_PIXELS: usize = 1 << 15;
        let (m, n) = product.sides();
        let wanted = (self.workgroups / (m.div_ceil(self.m) * n.div_ceil(self.n))).max(1);
        let pixels = product.grid.pixels().max(1);
        let each = pixels.div_ceil(wanted).clamp(4 * self.k, MOST_PIXELS).next_multiple_of(self.k);
        (pixels.div_ceil(each), each)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::profile::examples;

    #[test]
    fn every_tile_of_every_profile_fits_the_device_and_is_covered_exactly() {
        for (name, profile) in examples() {
            for (format, pass) in Format::offered(&profile).into_iter().flat_map(|it| Pass::ALL.map(|pass| (it, pass)))
            {
                let mut tiles = Tile::candidates(format, pass, &profile);
                if pass == Pass::WeightGradient {
                    tiles.extend(tiles.clone().iter().map(|tile| tile.lighter(format, &profile)));
                }
                for tile in tiles {
                    let (b, what) = (Blocking::new(tile, format, pass), format!("{name} {format:?} {pass:?} {tile}"));
                    assert!(
                        b.shared_bytes() <= profile.shared_memory && b.threads <= profile.workgroup_threads,
                        "{what}"
                    );
                    assert_eq!([b.down * b.sub_m, b.across * b.sub_n], [b.m, b.n], "{what}");
                    assert!([b.sub_m, b.sub_n, b.k].iter().zip(b.fragment).all(|(side, it)| side % it == 0), "{what}");
                    for block in [b.left, b.right] {
                        assert_eq!(block.sweep * block.columns, b.threads, "{what}");
                        let fewest = if block.turned { 4 } else { 1 };
                        assert!(block.sweep * block.loads == block.rows || block.loads == fewest, "{what}");
                        assert!(block.sweep * block.loads >= block.rows, "{what}");
                    }
                    assert_eq!(tile.workgroups > 0, pass == Pass::WeightGradient, "{what}");
                    if let Format::Matrix(units) = format {
                        // Whichever size the driver picks, every sub-tile has a subgroup.
                        assert!(b.threads / units.largest_subgroup >= b.down * b.across, "{what}");
                        assert_eq!(
                            b.spare_subgroups,
                            b.threads / units.smallest_subgroup > b.down * b.across,
                            "{what}"
                        );
                        assert!(b.transposed || b.m % b.right.sweep == 0, "{what}");
                    }
                }
            }
        }
    }

    #[test]
    fn packed_f16_must_win_a_measurement_unless_it_is_asked_for() {
        let (class, profile) = (Class { weights: false, size: Size::Wide }, examples()[2].1);
        let packed = |format, packed_f16| {
            Vec::from_iter(class.tiles(format, &Profile { packed_f16, ..profile }).iter().map(|tile| tile.packed))
        };
        assert_eq!(packed(Format::Half, None), [false, false, true]);
        assert_eq!(packed(Format::Half, Some(true)), [true]);
        assert_eq!([packed(Format::Half, Some(false)), packed(Format::Single, Some(true))], [[false; 2]; 2]);
    }

    #[test]
    fn intels_sums_take_at_most_half_of_a_threads_registers_and_rdna_3_keeps_a_large_tile() {
        let profile = |wanted| examples().into_iter().find(|(name, _)| *name == wanted).unwrap().1;
        let wide = |weights, profile: &Profile| {
            Class { weights, size: Size::Wide }.tiles(Format::offered(profile)[0], profile)
        };
        for (name, register_bytes) in [("Arc A", 4096), ("Xe2", 8192)] {
            let (profile, format) = (profile(name), Format::offered(&profile(name))[0]);
            for tile in [false, true].into_iter().flat_map(|weights| wide(weights, &profile)) {
                let blocking = Blocking::new(tile, format, Pass::Forward);
                assert!(2 * 4 * blocking.sub_m * blocking.sub_n <= register_bytes, "{name} {tile}");
            }
        }
        assert_eq!(wide(false, &profile("RDNA 3, Windows"))[0].to_string(), "128x128x32/64x32/1");
        let parts = |name| wide(true, &profile(name))[0].workgroups;
        assert_eq!(["H200", "RDNA 3, Windows", "Radeon 780M"].map(parts), [256, 128, 32]);
    }
}
