//! Self-attention over all cells.

use burn::tensor::Tensor;
use burn::tensor::activation::softmax;

use super::{Buffers, Map};
use crate::net::graph::Attention;
use crate::tensor::kernels::conv::{Left, Store, multiply};

/// In Burn's own operations, on any device. `x` is `[batch, y, x, channel]`.
pub fn twin(x: Tensor<4>, sizes: Attention) -> Tensor<4> {
    let ([batch, height, width, channels], Attention { heads, key, value }) = (x.dims(), sizes);
    // [batch, head, cell, channel]
    let by_head = x.reshape([batch, height * width, heads, channels / heads]).swap_dims(1, 2);
    let [queries, keys, values] =
        [(0, key), (key, key), (2 * key, value)].map(|(start, count)| by_head.clone().narrow(3, start, count));
    let weights = softmax(queries.matmul(keys.transpose()) * sizes.scale(), 3);
    weights.matmul(values).swap_dims(1, 2).reshape([batch, height, width, heads * value])
}

/// For one image, on this thread.
pub fn infer(x: Map, sizes: Attention, buffers: &mut Buffers) -> Vec<f32> {
    /// Queries at a time, so that memory grows only with the cells.
    const QUERIES: usize = 96;
    let (cells, Attention { heads, key, value }) = (x.height * x.width, sizes);
    let columns = |start: usize, count: usize| -> Vec<f32> {
        x.values.chunks_exact(x.channels).flat_map(|cell| &cell[start..start + count]).copied().collect()
    };
    let mut out = buffers.take(cells * heads * value);
    let (mut weights, mut sums) = (vec![0.0; QUERIES * cells], vec![0.0; QUERIES * value]);
    for head in 0..heads {
        let [queries, keys, values] = sizes.starts(head);
        let (queries, values) = (columns(queries, key), columns(values, value));
        let keys: Vec<f32> = (keys..keys + key).flat_map(|channel| columns(channel, 1)).collect();
        for (queries, out) in queries.chunks(QUERIES * key).zip(out.chunks_mut(QUERIES * heads * value)) {
            let (weights, sums) =
                (&mut weights[..queries.len() / key * cells], &mut sums[..queries.len() / key * value]);
            multiply(weights, Store::Replace, Left::Plain(queries), &keys, cells);
            for row in weights.chunks_exact_mut(cells) {
                let largest = row.iter().copied().fold(f32::MIN, f32::max);
                row.iter_mut().for_each(|score| *score = ((*score - largest) * sizes.scale()).exp());
                let share = row.iter().sum::<f32>().recip();
                row.iter_mut().for_each(|weight| *weight *= share);
            }
            multiply(sums, Store::Replace, Left::Plain(weights), &values, value);
            for (cell, sums) in out.chunks_exact_mut(heads * value).zip(sums.chunks_exact(value)) {
                cell[head * value..][..value].copy_from_slice(sums);
            }
        }
    }
    out
}
