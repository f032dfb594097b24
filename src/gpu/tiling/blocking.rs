//! How a tile's work and shared memory are divided among a workgroup's threads.

use super::{Pass, Tile};
use crate::gpu::runtime::Format;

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
    /// In shared memory its columns become lines of `pitch` vectors. Each thread then loads runs of four rows.
    pub turned: bool,
    /// A load outside the matrix is skipped. Otherwise it reads something, and that is cleared later. Around a skipped
    /// load of f16, NVIDIA's compiler waits for the result at once, which costs a packed tile up to a quarter of its speed.
    pub branches: bool,
}

impl Block {
    /// In a packed tile: where the line of a thread's row or column `index` starts, for the first of its `owners`.
    pub fn line(self, index: usize, owners: usize) -> usize {
        self.start
            + self.pitch * if self.turned { index % 4 * self.columns + index / 4 * owners } else { index * owners }
    }

    fn end(self) -> usize {
        self.start + self.pitch * if self.turned { 4 * self.columns } else { self.rows }
    }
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
    /// Vectors in one stage, and vectors of 16 bytes in shared memory.
    pub stage: usize,
    pub shared: usize,
    /// A packed tile's stages lie apart from those, in so many vectors of 8 bytes.
    pub halves: usize,
    pub matrix: bool,
    pub packed: bool,
    /// The parts in which matrix units' results pass through shared memory.
    pub rounds: usize,
    /// The rows and the vectors of the result that each thread writes.
    pub own_rows: usize,
    pub own_columns: usize,
    /// The matrix units' m, n and k.
    pub fragment: [usize; 3],
    /// The workgroup may have more subgroups than sub-tiles.
    pub spare_subgroups: bool,
}

impl Blocking {
    pub fn new(tile: Tile, format: Format, pass: Pass) -> Self {
        let Tile { m, n, k, sub_m, sub_n, stages, packed, .. } = tile;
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
        let transposed = pass == Pass::WeightGradient;
        let block = |rows: usize, width: usize, start, has_terms_down: bool| {
            let (columns, turned) = (width / lanes, packed && has_terms_down);
            let sweep = threads / columns;
            let loads = rows.div_ceil(sweep).next_multiple_of(if turned { 4 } else { 1 });
            // Lines that are read together are skewed across the banks by 16 bytes.
            let pitch = if packed { k / 4 + 2 } else { columns + usize::from(matrix) };
            Block { rows, columns, pitch, sweep, loads, start, turned, branches: !packed }
        };
        let left = if transposed { block(k, m, 0, true) } else { block(m, k, 0, false) };
        let right = block(k, n, left.end(), true);
        let stage = right.end();
        // Afterwards the same memory holds the results on their way out, and then the sums for BatchNorm. Results that
        // would need more than the stages take two rounds, if each thread's rows allow it.
        let can_halve = matrix && sub_m / 2 >= right.sweep.max(fragment[0]);
        let rounds = if can_halve && m * right.pitch > stages * stage { 2 } else { 1 };
        let epilogue = match (transposed, matrix) {
            (true, _) => 0,
            (false, true) => (m / rounds * right.pitch).max(4 * threads),
            (false, false) => down * n / 2,
        };
        let (shared, halves) = if packed { (epilogue, stages * stage) } else { ((stages * stage).max(epilogue), 0) };
        let (own_rows, own_columns) = if matrix { (m.div_ceil(right.sweep), 1) } else { (sub_m, sub_n / 4) };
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
            halves,
            matrix,
            packed,
            rounds,
            own_rows,
            own_columns,
            fragment,
            spare_subgroups,
        }
    }

    pub(super) fn shared_bytes(&self) -> usize {
        16 * self.shared + 8 * self.halves
    }
}
