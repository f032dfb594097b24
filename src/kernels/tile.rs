//! How a convolution's matrix product is cut up, and the rule that picks a cut for a shape.

use serde::{Deserialize, Serialize};

use super::format::Format;
use super::view::Grid;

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

    pub(super) fn pointwise(self) -> bool {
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
    pub(super) fn sides(self) -> (usize, usize) {
        let rows = if self.pass == Pass::WeightGradient { self.filter.depth() } else { self.grid.pixels() };
        (rows, self.filter.columns(self.pass))
    }
}

/// A cube computes `m` x `n` results, `k` terms at a time. Each plane (with matrix units) or unit (without) owns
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
    /// The weight gradient splits its sum until it has about this many cubes.
    pub cubes: usize,
}

impl std::fmt::Display for Tile {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}x{}x{}/{}x{}/{}", self.m, self.n, self.k, self.sub_m, self.sub_n, self.stages)?;
        if self.cubes > 0 { write!(f, "/{}", self.cubes) } else { Ok(()) }
    }
}

const fn tile(m: usize, n: usize, k: usize, sub_m: usize, sub_n: usize, stages: usize) -> Tile {
    Tile { m, n, k, sub_m, sub_n, stages, cubes: 0 }
}

// One stage mostly wins: less shared memory lets more cubes run at once, which hides more than a second stage does.
const MATRIX: &[Tile] = &[
    tile(64, 32, 32, 32, 32, 1),
    tile(128, 32, 32, 32, 32, 1),
    tile(256, 32, 32, 32, 32, 1),
    tile(64, 64, 32, 32, 32, 1),
    tile(128, 64, 32, 64, 32, 1),
    tile(64, 128, 32, 32, 32, 1),
    tile(128, 128, 32, 64, 32, 2),
    tile(128, 128, 64, 64, 32, 1),
];
const MATRIX_WEIGHTS: &[Tile] = &[
    tile(32, 32, 64, 16, 16, 1),
    tile(128, 32, 32, 32, 32, 1),
    tile(64, 64, 32, 32, 32, 1),
    tile(64, 64, 64, 32, 32, 1),
    tile(128, 128, 32, 64, 64, 1),
    tile(128, 128, 32, 64, 32, 2),
];
const PLAIN: &[Tile] = &[
    tile(128, 32, 16, 8, 4, 1),
    tile(64, 64, 16, 8, 4, 1),
    tile(64, 64, 16, 4, 4, 2),
    tile(128, 64, 16, 8, 4, 2),
    tile(128, 64, 32, 8, 4, 1),
    tile(64, 128, 16, 8, 8, 1),
];
const PLAIN_WEIGHTS: &[Tile] = &[
    tile(32, 32, 32, 4, 4, 2),
    tile(64, 32, 16, 8, 4, 1),
    tile(64, 64, 16, 8, 4, 1),
    tile(64, 64, 16, 8, 4, 2),
    tile(64, 128, 16, 8, 8, 2),
];

impl Tile {
    /// Every tile that a search may try for `pass`, given the bytes of shared memory.
    pub fn candidates(format: Format, pass: Pass, shared_memory: usize) -> Vec<Self> {
        let (tiles, cubes): (_, &[usize]) = match (format, pass) {
            (Format::Matrix(_), Pass::WeightGradient) => (MATRIX_WEIGHTS, &[64, 128, 256, 512]),
            (_, Pass::WeightGradient) => (PLAIN_WEIGHTS, &[64, 256, 512]),
            (Format::Matrix(_), _) => (MATRIX, &[0]),
            _ => (PLAIN, &[0]),
        };
        let fitting = tiles.iter().filter(|tile| tile.fits(format, pass, shared_memory));
        fitting.flat_map(|&tile| cubes.iter().map(move |&cubes| Self { cubes, ..tile })).collect()
    }

    /// The tile to use without a search: for each kind of shape, the best overall in a search on an NVIDIA H200.
    pub fn by_rule(format: Format, pass: Pass, filter: Filter, shared_memory: usize) -> Self {
        let (n, deep) = (filter.columns(pass), filter.depth() > 512);
        // A tile 128 wide pays only if little of it hangs over the edge.
        let wide = 4 * n >= 3 * n.next_multiple_of(128);
        let largest = tile(128, 128, 64, 64, 32, 1);
        let split = |cubes, tile| Self { cubes, ..tile };
        match (matches!(format, Format::Matrix(_)), pass == Pass::WeightGradient) {
            (true, true) if n <= 32 => split(512, tile(128, 32, 32, 32, 32, 1)),
            (true, true) if wide && deep => split(256, tile(128, 128, 32, 64, 64, 1)),
            (true, true) => split(256, tile(64, 64, 64, 32, 32, 1)),
            (true, false) if n <= 32 => tile(128, 32, 32, 32, 32, 1),
            (true, false) if wide && largest.fits(format, pass, shared_memory) => largest,
            (true, false) => tile(64, 64, 32, 32, 32, 1),
            (false, true) if n <= 32 => split(512, tile(64, 32, 16, 8, 4, 1)),
            (false, true) if wide => split(if deep { 512 } else { 256 }, tile(64, 128, 16, 8, 8, 2)),
            (false, true) => split(512, tile(64, 64, 16, 8, 4, 1)),
            (false, false) if n <= 32 => tile(128, 32, 16, 8, 4, 1),
            (false, false) => tile(64, 64, 16, 8, 4, 1),
        }
    }

    fn fits(self, format: Format, pass: Pass, shared_memory: usize) -> bool {
        16 * Blocking::new(self, format, pass).shared <= shared_memory
    }

    /// Parts of the weight gradient's sum over pixels, and pixels in each.
    pub(super) fn splits(self, product: Product) -> (usize, usize) {
        /// More would let one cube run long enough for a slow GPU to be reset, and cost the sum its precision.
        const MOST_PIXELS: usize = 1 << 15;
        let (m, n) = product.sides();
        let wanted = (self.cubes / (m.div_ceil(self.m) * n.div_ceil(self.n))).max(1);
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
    /// Rows that the cube loads at once, each unit one vector.
    pub sweep: usize,
    /// Vectors that each unit loads.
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
    pub units: usize,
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
    /// The cube may have more planes than sub-tiles.
    pub spare_planes: bool,
}

impl Blocking {
    pub(super) fn new(tile: Tile, format: Format, pass: Pass) -> Self {
        let Tile { m, n, k, sub_m, sub_n, stages, .. } = tile;
        // Sub-tiles are given for planes of 32. Narrower planes take less each, so that a unit's share stays the same.
        let (sub_m, sub_n) = match format {
            Format::Matrix(it) if it.widest_plane <= 8 => ((sub_m / 2).max(it.m), (sub_n / 2).max(it.n)),
            Format::Matrix(it) if it.widest_plane <= 16 => ((sub_m / 2).max(it.m), sub_n),
            _ => (sub_m, sub_n),
        };
        let (lanes, down, across) = (format.lanes(), m / sub_m, n / sub_n);
        let (units, fragment, spare_planes) = match format {
            Format::Matrix(it) => {
                let units = (down * across * it.widest_plane).max(32);
                (units, [it.m, it.n, it.k], units / it.narrowest_plane > down * across)
            }
            _ => (down * across, [1; 3], false),
        };
        let matrix = matches!(format, Format::Matrix(_));
        let block = |rows: usize, width: usize, start| {
            let columns = width / lanes;
            let sweep = units / columns;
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
            (false, true) => (m * right.pitch).max(4 * units),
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
            units,
            down,
            across,
            transposed,
            left,
            right,
            stage,
            shared,
            matrix,
            fragment,
            spare_planes,
        }
    }
}
