//! A convolution's three products against Burn's convolution and its gradients.

use super::launch::{Output, convolve, sum_rows};
use super::weight_gradient::{scratch_floats, weight_gradient};
use super::weights::{copy_weights, patches};
use crate::error::Result;
use crate::gpu::kernel::check::{
    Difference, Guarded, added, compare_floats, differentiate, gradient_of, image, noise, tensor,
};
use crate::gpu::kernel::view::{At, Grid};
use crate::gpu::runtime::{Buffer, Queue};
use crate::gpu::tiling::{Filter, Pass, Product, Tile};
use crate::net::graph::Window;
use crate::tensor::ops::conv::twin;

/// One convolution on random operands, with the twin's results.
pub struct ConvCase {
    filter: Filter,
    grid: Grid,
    input: Vec<f32>,
    pub(super) weights: Vec<f32>,
    gradient: Vec<f32>,
    pub(super) output: Vec<f32>,
    input_gradient: Vec<f32>,
    pub(super) weight_gradient: Vec<f32>,
}

impl ConvCase {
    /// `grid` is the output's.
    pub fn new(filter: Filter, grid: Grid) -> Self {
        let input = noise(1, grid.pixels() * filter.stride.pow(2) * filter.inputs);
        Self::of(filter, grid, input, noise(3, grid.pixels() * filter.outputs))
    }

    /// `gradient` is the output's.
    pub(super) fn of(filter: Filter, grid: Grid, input: Vec<f32>, gradient: Vec<f32>) -> Self {
        let Filter { inputs, outputs, kernel, stride, pad } = filter;
        let source = Grid { height: grid.height * stride, width: grid.width * stride, ..grid };
        let weights = noise(2, filter.weights());
        let (x, w) = (image(&input, source), tensor(&weights, [kernel, kernel, inputs, outputs]));
        let y = twin(x.clone(), w.clone().permute([3, 2, 0, 1]), Window { kernel, stride, pad });
        let (output, gradients) = differentiate(y, &gradient);
        let (input_gradient, weight_gradient) = (gradient_of(&x, &gradients), gradient_of(&w, &gradients));
        Self { filter, grid, input, weights, gradient, output, input_gradient, weight_gradient }
    }

    pub fn difference(&self, queue: &Queue, pass: Pass, tile: Tile) -> Result<Difference> {
        self.compare(queue, pass, tile).map(|difference| if tile.packed { difference.packed() } else { difference })
    }

    fn compare(&self, queue: &Queue, pass: Pass, tile: Tile) -> Result<Difference> {
        let Self { filter, grid, .. } = *self;
        let product = Product { pass, filter, grid };
        let x = Guarded::new(queue, &self.input, filter.inputs)?;
        let y = Guarded::new(queue, &self.gradient, filter.outputs)?;
        if pass == Pass::WeightGradient {
            let master = queue.upload(&self.weights)?;
            let (scratch, total) =
                (queue.allocate(4 * scratch_floats(product, tile))?, At { buffer: &master, offset: 0 });
            queue
                .launch(|gpu| weight_gradient(gpu, product, tile, x.view().into(), y.view().into(), &scratch, total))?;
            return compare_floats(queue, &master, &added(&self.weights, &self.weight_gradient));
        }
        let [forward, mirrored] = self.copies(queue)?;
        if pass == Pass::DataGradient {
            let weights = At { buffer: &mirrored, offset: 0 };
            queue.launch(|gpu| convolve(gpu, product, tile, y.view().into(), weights, x.view(), Output::Add))?;
            return x.compare(&added(&self.input, &self.input_gradient));
        }
        let floats = 2 * sum_rows(product, tile) * filter.outputs;
        let (sums, weights) = (queue.allocate(4 * floats)?, At { buffer: &forward, offset: 0 });
        queue.launch(|gpu| {
            convolve(gpu, product, tile, x.view().into(), weights, y.view(), Output::StoreAndSum(&sums))
        })?;
        let [expected, found] = [self.totals(), column_sums(&queue.read(&sums, floats)?, 2 * filter.outputs)];
        Ok(y.compare(&self.output)?.worse(Difference::between(&expected, &found, queue.format)))
    }

    /// The forward pass with an epilogue.
    #[cfg(test)]
    pub fn finished(
        &self,
        queue: &Queue,
        tile: Tile,
        activation: crate::net::activation::Activation,
        has_residual: bool,
    ) -> Result<Difference> {
        let Self { filter, grid, .. } = *self;
        let (bias, residual) = (noise(4, 8 + filter.outputs), noise(5, self.output.len()));
        let biased = image(&added(&self.output, &bias[8..].repeat(grid.pixels())), grid);
        let activated = crate::gpu::kernel::check::values(crate::tensor::kernels::activation::twin(activation, biased));
        let expected = if has_residual { added(&activated, &residual) } else { activated };

        let x = Guarded::new(queue, &self.input, filter.inputs)?;
        let (y, residual) =
            (Guarded::new(queue, &self.gradient, filter.outputs)?, Guarded::new(queue, &residual, filter.outputs)?);
        let (weights, bias) = (queue.upload_activations(&self.weights)?, queue.upload(&bias)?);
        let (bias, residual) = (At { buffer: &bias, offset: 8 }, has_residual.then(|| residual.view()));
        let output = Output::Finish(super::epilogue::Epilogue { bias, activation, residual });
        let (product, weights) = (Product { pass: Pass::Forward, filter, grid }, At { buffer: &weights, offset: 0 });
        queue.launch(|gpu| convolve(gpu, product, tile, x.view().into(), weights, y.view(), output))?;
        y.compare(&expected)
    }

    /// The data gradient, with the sums of two BatchNorms: one on its first 8 columns, and one on those from 16 on.
    #[cfg(test)]
    pub fn summed(
        &self,
        queue: &Queue,
        tile: Tile,
        activation: crate::net::activation::Activation,
        add: bool,
    ) -> Result<Difference> {
        use crate::gpu::compile::layout::COEFFICIENTS;
        use crate::gpu::ops::norm::kernels::Applied;
        let Self { filter, grid, .. } = *self;
        let (inputs, source) =
            (filter.inputs, Grid { height: grid.height * filter.stride, width: grid.width * filter.stride, ..grid });
        let gradient = if add { added(&self.input, &self.input_gradient) } else { self.input_gradient.clone() };
        let (z, table) = (noise(4, self.input.len()), noise(5, COEFFICIENTS * inputs));
        let coefficient =
            |index: usize, which: usize| table[(index % inputs / 4 * COEFFICIENTS + which) * 4 + index % 4];
        // The offset keeps every value off an activation's kink.
        let table: Vec<f32> =
            table.iter().enumerate().map(|(at, it)| it + f32::from(at / 4 % COEFFICIENTS == 1) / 8192.0).collect();
        let before =
            Vec::from_iter((0..z.len()).map(|at| z[at] * coefficient(at, 0) + coefficient(at, 1) + 1.0 / 8192.0));
        let before = image(&before, source);
        let (_, all) = differentiate(crate::tensor::kernels::activation::twin(activation, before.clone()), &gradient);
        let mut expected = vec![0.0; 2 * inputs];
        for (at, inner) in gradient_of(&before, &all).into_iter().enumerate() {
            let sum = at % inputs / 4 * 8 + at % 4;
            expected[sum] += inner;
            expected[sum + 4] += inner * (z[at] - coefficient(at, 2)) * coefficient(at, 3);
        }

        let ranges = [0..8, 16..inputs];
        let [one, other] = ranges.clone().map(|range| {
            Guarded::new(
                queue,
                &Vec::from_iter(z.chunks(inputs).flat_map(|row| &row[range.clone()]).copied()),
                range.len(),
            )
        });
        let (zs, table) = ([one?, other?], queue.upload(&table)?);
        let norms = [0, 1].map(|part| {
            let coefficients = At { buffer: &table, offset: COEFFICIENTS * ranges[part].start };
            (ranges[part].start, Applied { z: zs[part].view(), coefficients, activation })
        });
        let (x, y) = (Guarded::new(queue, &self.input, inputs)?, Guarded::new(queue, &self.gradient, filter.outputs)?);
        let (product, [_, mirrored]) = (Product { pass: Pass::DataGradient, filter, grid }, self.copies(queue)?);
        let floats = 2 * sum_rows(product, tile) * inputs;
        let (totals, weights) = (queue.allocate(4 * floats)?, At { buffer: &mirrored, offset: 0 });
        let output = Output::Gradient { add, norms, totals: &totals };
        queue.launch(|gpu| convolve(gpu, product, tile, y.view().into(), weights, x.view(), output))?;
        let found = column_sums(&queue.read(&totals, floats)?, 2 * inputs);
        let [expected, found] = [expected, found].map(|sums| [&sums[..16], &sums[32..]].concat());
        Ok(x.compare(&gradient)?.worse(Difference::between(&expected, &found, queue.format)))
    }

    /// The weights for the forward pass and for the data gradient.
    fn copies(&self, queue: &Queue) -> Result<[Buffer; 2]> {
        let (patches, bytes) = (patches(self.filter, 0), self.weights.len() * queue.format.bytes());
        let (table, forward, mirrored) = (queue.upload(&patches)?, queue.allocate(bytes)?, queue.allocate(bytes)?);
        let master = queue.upload(&self.weights)?;
        queue.launch(|gpu| copy_weights(gpu, &table, patches.len(), &master, &forward, &mirrored))?;
        Ok([forward, mirrored])
    }

    /// What [`Output::StoreAndSum`] adds up to.
    fn totals(&self) -> Vec<f32> {
        column_sums(&with_squares(&self.output), 2 * self.filter.outputs)
    }
}

/// Follows each four values with their squares.
pub fn with_squares(values: &[f32]) -> Vec<f32> {
    values.as_chunks::<4>().0.iter().flat_map(|&four| [four, four.map(|value| value * value)]).flatten().collect()
}

fn column_sums(matrix: &[f32], width: usize) -> Vec<f32> {
    (0..width).map(|column| matrix[column..].iter().step_by(width).sum()).collect()
}
