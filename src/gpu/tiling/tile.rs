//! How a convolution's matrix product is cut up, and the rule that picks a cut for a shape.

use serde::{Deserialize, Serialize};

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
}

impl std::fmt::Display for Tile {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}x{}x{}/{}x{}/{}", self.m, self.n, self.k, self.sub_m, self.sub_n, self.stages)?;
        if self.workgroups > 0 { write!(f, "/{}", self.workgroups) } else { Ok(()) }
    }
}

const fn tile(m: usize, n: usize, k: usize, sub_m: usize, sub_n: usize, stages: usize) -> Tile {
    Tile { m, n, k, sub_m, sub_n, stages, workgroups: 0 }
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
    /// A wide weight gradient with many rows too.
    Deep,
}

impl Class {
    pub fn of(pass: Pass, filter: Filter) -> Self {
        let (columns, weights) = (filter.columns(pass), pass == Pass::WeightGradient);
        let size = match columns {
            ..=32 => Size::Narrow,
            _ if 4 * columns < 3 * columns.next_multiple_of(128) => Size::Middle,
            _ if weights && filter.depth() > 512 => Size::Deep,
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
            (true, true, false, Wide | Deep) => {
                &const { [tile(128, 128, 64, 64, 32, 1), tile(128, 64, 32, 64, 32, 1), tile(64, 64, 32, 32, 32, 1)] }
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
        let workgroups = per_core * (1 << (3 * profile.likely_cores() / 2).ilog2());
        let last_resort = if is_matrix { tile(32, 32, 32, 32, 32, 1) } else { tile(32, 32, 16, 4, 4, 1) };
        let pass = if self.weights { Pass::WeightGradient } else { Pass::Forward };
        let fitting: Vec<_> = tiles.iter().copied().filter(|tile| tile.fits(format, pass, profile)).collect();
        let fitting = if fitting.is_empty() { vec![last_resort] } else { fitting };
        fitting.into_iter().map(|tile| Tile { workgroups, ..tile }).collect()
    }
}

/// What `bench --tune` tries besides each class's own: forward and for the weights, with matrix units and without.
const MORE_TILES: [[&[Tile]; 2]; 2] = [
    [
        &[tile(256, 32, 32, 32, 32, 1), tile(64, 128, 32, 32, 32, 1), tile(128, 128, 32, 64, 32, 2)],
        &[tile(128, 128, 32, 64, 32, 2)],
    ],
    [&[tile(64, 64, 16, 4, 4, 2), tile(128, 64, 32, 8, 4, 1)], &[tile(64, 64, 16, 8, 4, 2)]],
];

impl Tile {
    /// Every tile that a search may try for `pass`.
    pub fn candidates(format: Format, pass: Pass, profile: &Profile) -> Vec<Self> {
        let weights = pass == Pass::WeightGradient;
        let sizes = [Size::Narrow, Size::Middle, Size::Wide, Size::Deep];
        let mut tiles: Vec<_> = sizes.iter().flat_map(|&size| Class { weights, size }.tiles(format, profile)).collect();
        let most = tiles[0].workgroups;
        let more = MORE_TILES[usize::from(!matches!(format, Format::Matrix(_)))][usize::from(weights)];
        tiles.extend(more.iter().filter(|tile| tile.fits(format, pass, profile)));
        let splits = |tile| [8, 4, 2, 1].map(|share| Self { workgroups: most / share, ..tile });
        Vec::from_iter(std::collections::BTreeSet::from_iter(tiles.into_iter().flat_map(splits)))
    }

    fn fits(self, format: Format, pass: Pass, profile: &Profile) -> bool {
        let blocking = Blocking::new(self, format, pass);
        // Larger workgroups would leave a core too few of them to hide their barriers.
        16 * blocking.shared <= profile.shared_memory && blocking.threads <= profile.workgroup_threads.min(512)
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

/// One operand's block in shared memory, counted in vectors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Block {
    pub rows: usize,
    pub columns: usize,
    pub pitch: usize,
    /// Rows that the workgroup loads at once, each thread one vector.
    pub sweep: usize,
    /// Vectors that each thread loads.
    pub loads: usize,
    /// Where the block starts in a stage.
    pub start: usize,
}

/// All that a convolution kernel is compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Blocking {
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub sub_m: usize,
    pub sub_n: usize,
    pub stages: usize,
    pub lanes: usize,
    pub threads: usize,
    /// Owners of sub-tiles, down and across.
    pub down: usize,
    pub across: usize,
    /// The left operand is `[k][m]`, not `[m][k]`.
    pub transposed: bool,
    pub left: Block,
    pub right: Block,
    /// Vectors in one stage, and in all of shared memory.
    pub stage: usize,
    pub shared: usize,
    pub matrix: bool,
    /// The matrix units' m, n and k.
    pub fragment: [usize; 3],
    /// The workgroup may have more subgroups than sub-tiles.
    pub spare_subgroups: bool,
}

impl Blocking {
    pub fn new(tile: Tile, format: Format, pass: Pass) -> Self {
        let Tile { m, n, k, sub_m, sub_n, stages, .. } = tile;
        // Sub-tiles are given for subgroups of 32. Where a driver may choose smaller ones, each takes less, so that a
        // thread's share still fits its registers.
        let (sub_m, sub_n) = match format {
            Format::Matrix(it) if it.smallest_subgroup <= 8 && sub_m > 16 => {
                ((sub_m / 2).max(it.m), (sub_n / 2).max(it.n))
            }
            Format::Matrix(it) if it.smallest_subgroup <= 16 && sub_m > 16 => ((sub_m / 2).max(it.m), sub_n),
            _ => (sub_m, sub_n),
        };
        let (lanes, down, across) = (format.lanes(), m / sub_m, n / sub_n);
        let (threads, fragment, spare_subgroups) = match format {
            Format::Matrix(it) => {
                let threads = (down * across * it.largest_subgroup).max(32);
                (threads, [it.m, it.n, it.k], threads / it.smallest_subgroup > down * across)
            }
            _ => (down * across, [1; 3], false),
        };
        let matrix = matches!(format, Format::Matrix(_));
        let block = |rows: usize, width: usize, start| {
            let columns = width / lanes;
            let sweep = threads / columns;
            // A fragment's rows are read together, so they are skewed across the banks.
            Block { rows, columns, pitch: columns + usize::from(matrix), sweep, loads: rows.div_ceil(sweep), start }
        };
        let transposed = pass == Pass::WeightGradient;
        let left = if transposed { block(k, m, 0) } else { block(m, k, 0) };
        let right = block(k, n, left.rows * left.pitch);
        let stage = right.start + right.rows * right.pitch;
        // Afterwards the same memory holds the results on their way out, and then the sums for BatchNorm.
        let epilogue = match (transposed, matrix) {
            (true, _) => 0,
            (false, true) => (m * right.pitch).max(4 * threads),
            (false, false) => down * n / 2,
        };
        let shared = (stages * stage).max(epilogue);
        Self {
            m,
            n,
            k,
            sub_m,
            sub_n,
            stages,
            lanes,
            threads,
            down,
            across,
            transposed,
            left,
            right,
            stage,
            shared,
            matrix,
            fragment,
            spare_subgroups,
        }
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
                for tile in Tile::candidates(format, pass, &profile) {
                    let (b, what) = (Blocking::new(tile, format, pass), format!("{name} {format:?} {pass:?} {tile}"));
                    assert!(16 * b.shared <= profile.shared_memory && b.threads <= profile.workgroup_threads, "{what}");
                    assert_eq!([b.down * b.sub_m, b.across * b.sub_n], [b.m, b.n], "{what}");
                    assert!([b.sub_m, b.sub_n, b.k].iter().zip(b.fragment).all(|(side, it)| side % it == 0), "{what}");
                    for block in [b.left, b.right] {
                        assert_eq!(block.sweep * block.columns, b.threads, "{what}");
                        assert!(block.sweep * block.loads == block.rows || block.loads == 1, "{what}");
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
        assert_eq!(wide(false, &profile("RDNA 3, Windows"))[0].to_string(), "128x64x32/64x32/1");
        let parts = |name| wide(true, &profile(name))[0].workgroups;
        assert_eq!(["H200", "RDNA 3, Windows", "Radeon 780M"].map(parts), [256, 128, 32]);
    }
}
