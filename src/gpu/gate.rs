//! A [`Gate`] on the device: it lists the cells that pass, in order, and packs their rows. The twin is `net::gate::keep`.

use cubecl::prelude::*;

use super::kernel::view::{At, Four, Rows, THREADS, View, item, workgroups};
use super::runtime::launch::{Stored, launch};
use super::runtime::{Buffer, Launcher};
use crate::net::gate::Gate;

/// Words of scratch space that [`list`] needs: one for each thread, then one for each workgroup.
pub fn scratch_words(cells: usize) -> usize {
    cells.div_ceil(THREADS) * (THREADS + 1)
}

/// Writes to `kept` how many of the `cells` pass, and then which. It must have room for all.
pub fn list(gpu: &Launcher, gate: &Gate, cells: usize, logits: View, bias: At, scratch: &Buffer, kept: &Buffer) {
    let groups = cells.div_ceil(THREADS);
    // SAFETY: the gate's channels are among the view's, and threads past the cells touch only the scratch space.
    unsafe {
        launch!(gpu, workgroups(groups), THREADS, rank_cells_kernel<Stored>(
            [logits.buffer], [bias.buffer], mut [scratch],
            &logits.rows(1), bias.offset, cells, groups, gate.first, gate.step, gate.count, gate.least,
        ));
        launch!(gpu, workgroups(groups), THREADS, list_cells_kernel([scratch], mut [kept], groups,));
    }
}

/// Copies the rows of the first `room` cells of a [`list`] to `packed`, one after another.
pub fn pack(gpu: &Launcher, kept: &Buffer, room: usize, logits: View, packed: &Buffer) {
    let vectors = logits.columns / 4;
    // SAFETY: one thread for each vector that there is room for, and the list holds only cells of the view.
    unsafe {
        launch!(gpu, workgroups((room * vectors).div_ceil(THREADS)), THREADS, pack_rows_kernel<Stored>(
            [logits.buffer], [kept], mut [packed],
            &logits.rows(4), vectors, room,
        ));
    }
}

/// The sum of `value` over this thread and those before it, and over the whole workgroup.
#[cube]
fn running_sum(value: u32) -> (u32, u32) {
    let mut shared = Shared::<[u32]>::new_slice(THREADS);
    let thread = UNIT_POS as usize;
    let mut sum = value;
    shared[thread] = sum;
    for level in 0..comptime!(THREADS.ilog2() as usize) {
        let distance = 1usize << level;
        sync_cube();
        if thread >= distance {
            sum += shared[thread - distance];
        }
        sync_cube();
        shared[thread] = sum;
    }
    sync_cube();
    (sum, shared[comptime!(THREADS - 1)])
}

/// A cell that passes gets its rank in its workgroup, from 1, and any other gets 0. The workgroups' counts follow.
#[cube]
#[allow(clippy::too_many_arguments)]
fn rank_cells_kernel<F: Float>(
    logits: &[F],
    bias: &[f32],
    ranks: &mut [u32],
    rows: &Rows,
    bias_offset: usize,
    cells: usize,
    groups: usize,
    first: usize,
    step: usize,
    count: usize,
    least: f32,
) {
    let cell = item();
    let mut hits = 0u32;
    if cell < cells {
        for index in 0..count {
            let column = first + index * step;
            let logit = f32::cast_from(logits[rows.at(cell, column)]) + bias[bias_offset + column];
            hits += u32::cast_from(logit >= least);
        }
    }
    let passes = u32::cast_from(hits > 0);
    let (rank, total) = running_sum(passes);
    if CUBE_POS < groups {
        ranks[cell] = rank * passes;
        if UNIT_POS == 0 {
            ranks[groups * THREADS + CUBE_POS] = total;
        }
    }
}

#[cube]
fn list_cells_kernel(ranks: &[u32], kept: &mut [u32], groups: usize) {
    let counts = groups * THREADS;
    let mut share = 0u32;
    for group in range_stepped(UNIT_POS as usize, min(CUBE_POS, groups), THREADS) {
        share += ranks[counts + group];
    }
    let (_own, earlier) = running_sum(share);
    if CUBE_POS < groups {
        let rank = ranks[item()];
        if rank > 0 {
            kept[(earlier + rank) as usize] = item() as u32;
        }
        if item() + 1 == counts {
            kept[0] = earlier + ranks[counts + CUBE_POS];
        }
    }
}

#[cube]
fn pack_rows_kernel<F: Float>(
    logits: &[Vector<F, Four>],
    kept: &[u32],
    packed: &mut [Vector<F, Four>],
    rows: &Rows,
    vectors: usize,
    room: usize,
) {
    let row = item() / vectors;
    if row < min(kept[0] as usize, room) {
        packed[item()] = logits[rows.at(kept[row + 1] as usize, item() - row * vectors)];
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gpu::kernel::check::{Guarded, noise};
    use crate::gpu::runtime::{Format, Queue};
    use crate::net::batch::Logits;
    use crate::net::gate::keep;

    #[test]
    #[cfg_attr(not(has_adapter), ignore = "needs a GPU or a software adapter")]
    fn a_gate_keeps_exactly_the_rows_of_its_twin() {
        const COLUMNS: usize = 8;
        let gpu = crate::gpu::test_gpu();
        let bias = noise(1, 4 + COLUMNS);
        // The last has more workgroups than one has threads.
        let cases = [(1, -9.0), (256, 9.0), (256, -9.0), (777, 0.5), (257 * THREADS + 3, 1.0)];
        for queue in Format::offered(&gpu.profile).into_iter().map(|format| Queue::new(&gpu, format, usize::MAX)) {
            for (cells, least) in cases {
                let gate = Gate { output: 1, first: 1, step: 3, count: 3, least, carries: 0..1 };
                let raw = noise(2, cells * COLUMNS);
                let biased = raw.iter().zip(bias[4..].iter().cycle()).map(|(value, bias)| value + bias).collect();
                let outputs = [raw, biased].map(|values| Logits { height: 1, width: cells, values });
                let expected = keep(std::slice::from_ref(&gate), &outputs).remove(0);
                let count = expected.cells.len();
                assert!(least.abs() == 9.0 || (count > 1 && count < cells));

                let (logits, room) = (Guarded::new(&queue, &outputs[0].values, COLUMNS).unwrap(), count / 2 + 1);
                let [scratch, kept] = [scratch_words(cells), cells + 1].map(|words| queue.allocate(4 * words).unwrap());
                let mut rows = vec![7.0; (room + 1) * COLUMNS];
                let (bias, packed) = (queue.upload(&bias).unwrap(), queue.upload_activations(&rows).unwrap());
                let work = |gpu: &Launcher| {
                    list(gpu, &gate, cells, logits.view(), At { buffer: &bias, offset: 4 }, &scratch, &kept);
                    pack(gpu, &kept, room, logits.view(), &packed);
                };
                queue.launch(work).unwrap();
                let listed = queue.read::<u32>(&kept, count + 1).unwrap();
                assert!(listed[0] as usize == count && listed[1..] == expected.cells, "{:?} {cells}", queue.format);
                let filled = count.min(room) * COLUMNS;
                rows[..filled].copy_from_slice(&expected.values[..filled]);
                assert!(queue.read_activations(&packed, rows.len()).unwrap() == rows, "{:?} {cells}", queue.format);
            }
        }
    }
}
