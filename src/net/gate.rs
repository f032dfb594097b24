//! Keeping only some cells of a graph's outputs, so that a device need not hand over the rest.

use std::ops::Range;

use super::batch::Logits;

/// Keeps the cells in which any of some channels of one output reaches `least`.
#[derive(Clone, Debug, PartialEq)]
pub struct Gate {
    pub output: usize,
    /// The channels are `first`, `first + step` and so on, `count` in all.
    pub first: usize,
    pub step: usize,
    pub count: usize,
    pub least: f32,
    /// The outputs whose cells are kept. They have the stride of `output`, and no other gate has them.
    pub carries: Range<usize>,
}

/// The cells of one output that a gate has kept, for one image.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sparse {
    /// Of the whole output.
    pub width: usize,
    /// Each is `y * width + x`, and they ascend.
    pub cells: Vec<u32>,
    /// `[kept cell, channel]`.
    pub values: Vec<f32>,
}

/// The cells of [`Logits`] or of [`Sparse`].
#[derive(Clone, Copy)]
pub struct Cells<'a> {
    width: usize,
    /// None stands for all.
    kept: Option<&'a [u32]>,
    values: &'a [f32],
}

impl<'a> Cells<'a> {
    /// Each cell's x and y and its values, ordered by y and x.
    pub fn rows(self, channels: usize) -> impl Iterator<Item = ([usize; 2], &'a [f32])> {
        self.values.chunks_exact(channels).enumerate().map(move |(row, values)| {
            let cell = self.kept.map_or(row, |kept| kept[row] as usize);
            ([cell % self.width, cell / self.width], values)
        })
    }
}

impl<'a> From<&'a Logits> for Cells<'a> {
    fn from(logits: &'a Logits) -> Self {
        Self { width: logits.width, kept: None, values: &logits.values }
    }
}

impl<'a> From<&'a Sparse> for Cells<'a> {
    fn from(sparse: &'a Sparse) -> Self {
        Self { width: sparse.width, kept: Some(&sparse.cells), values: &sparse.values }
    }
}

/// What the gates keep of one image's outputs. An output that no gate carries is left empty.
pub fn keep(gates: &[Gate], outputs: &[Logits]) -> Vec<Sparse> {
    let mut kept = vec![Sparse::default(); outputs.len()];
    let channels = |logits: &Logits| logits.values.len() / (logits.height * logits.width);
    for gate in gates {
        let passes = |row: &[f32]| (0..gate.count).any(|index| row[gate.first + index * gate.step] >= gate.least);
        let rows = outputs[gate.output].values.chunks_exact(channels(&outputs[gate.output]));
        let cells: Vec<u32> = (0..).zip(rows).filter(|(_, row)| passes(row)).map(|(cell, _)| cell).collect();
        for index in gate.carries.clone() {
            let (logits, channels) = (&outputs[index], channels(&outputs[index]));
            let rows = Vec::from_iter(cells.iter().map(|&cell| &logits.values[cell as usize * channels..][..channels]));
            kept[index] = Sparse { width: logits.width, cells: cells.clone(), values: rows.concat() };
        }
    }
    kept
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gate_keeps_the_cells_where_one_of_its_channels_reaches_the_bound() {
        let tested = [[9.0, 0.0, 9.0, 0.0], [0.0, 1.0, 0.0, f32::NAN], [0.0, f32::NAN, 0.0, 0.5], [0.0, 0.0, 0.0, 2.0]];
        let outputs = [vec![1.0, 2.0, 3.0, 4.0], tested.concat(), vec![0.0; 4]];
        let outputs = outputs.map(|values| Logits { height: 2, width: 2, values });
        let kept = keep(&[Gate { output: 1, first: 1, step: 2, count: 2, least: 1.0, carries: 0..1 }], &outputs);
        assert_eq!(Vec::from_iter(Cells::from(&kept[0]).rows(1)), [([1, 0], &[2.0][..]), ([1, 1], &[4.0][..])]);
        assert_eq!(kept[1..], [Sparse::default(), Sparse::default()]);
    }
}
