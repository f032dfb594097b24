//! What ranks exchange in every layer under `--sync-bn`. wgpu has no transfer between devices, so every sum passes
//! through the host.

use super::compile::{Execution, Joined};
use super::memory::Memory;
use crate::error::Result;
use crate::gpu::runtime::{Buffer, Queue};
use crate::net::engine::Collective;

/// Replaces the first row of `buffer` with the sum of its `rows` rows over all ranks. A device read.
fn sum_rows(queue: &Queue, ranks: &dyn Collective, buffer: &Buffer, rows: usize, width: usize) -> Result<()> {
    let all: Vec<f32> = queue.read(buffer, rows * width)?;
    let column = |column: usize| all.iter().skip(column).step_by(width).map(|&it| f64::from(it)).sum::<f64>();
    let mut values: Vec<f32> = (0..width).map(|index| column(index) as f32).collect();
    ranks.sum(&mut values)?;
    queue.write(buffer, &values)
}

/// Runs the step so that the ranks compute what one would on their joined batch.
pub fn run_joined(memory: &Memory, execution: Execution, ranks: &dyn Collective) -> Result<()> {
    /// Sides are multiples of 32, and counting blocks keeps the sum exact in f32.
    const BLOCK: usize = 32 * 32;
    let images = execution.extent.images;
    let mut counts = [1, images.batch, images.pixels() / BLOCK].map(|count| count as f32);
    ranks.sum(&mut counts)?;
    let [count, batch, blocks] = counts.map(|count| count as usize);
    let joined = Some(Joined { ranks: count, images: batch, pixels: blocks * BLOCK });
    for step in &memory.program.steps {
        if let Some(partial) = &step.shared {
            sum_rows(&memory.queue, ranks, execution.buffer(partial.place), execution.rows(partial), partial.width)?;
        }
        memory.queue.launch(|gpu| (step.launch)(gpu, &Execution { joined, ..execution }))?;
    }
    Ok(())
}
