//! Inference on the GPU, on a folded graph. Many threads may call at once: each holds the device's memory only while
//! it queues its batch, and waits for the results without it.

use std::sync::{Mutex, MutexGuard, PoisonError};

use half::f16;
use half::slice::HalfFloatSliceExt;
use rayon::prelude::*;

use super::compile::layout::Offset;
use super::compile::{Output, Packing};
use super::gate;
use super::kernel::view::Grid;
use super::memory::Memory;
use super::program::Program;
use super::runtime::{Buffer, Format, Queue, Read, Recording};
use super::tiling::Tiles;
use crate::error::Result;
use crate::net::batch::{Images, Logits};
use crate::net::engine::Forward;
use crate::net::fold::fold;
use crate::net::gate::{Gate, Sparse, keep};
use crate::net::graph::Graph;
use crate::net::params::check_weights;
use crate::net::weights::Weights;

/// The shapes that were seen last keep their recordings.
const RECORDED_SHAPES: usize = 64;
/// At first a read has room for so many of the cells that a gate keeps.
const FIRST_ROOM: usize = if cfg!(test) { 16 } else { 2048 };

pub struct Inference {
    device: Mutex<Device>,
    format: Format,
    /// By output. The host adds them while it drops the padding.
    biases: Vec<Vec<f32>>,
    gates_on_device: bool,
}

struct Device {
    shapes: Vec<(Grid, Recording)>,
    /// By output.
    spaces: Vec<Space>,
    memory: Memory,
}

/// What gates need for one output.
#[derive(Default)]
struct Space {
    /// The most cells that a gate on it has kept of a batch for which there was no room.
    most_kept: usize,
    scratch: Option<Buffer>,
    kept: Option<Buffer>,
    packed: Option<Buffer>,
}

/// Rows of one output, on their way to the host.
struct Arriving {
    output: usize,
    row_bytes: usize,
    read: Read<u8>,
}

/// What one gate keeps, on its way to the host. If that is more than `room` cells, only the count is of use.
struct Gated {
    grid: Grid,
    room: usize,
    kept: Read<u32>,
    rows: Vec<Arriving>,
}

impl Inference {
    pub fn new(queue: &Queue, tiles: Tiles, graph: &Graph, weights: &Weights) -> Result<Self> {
        check_weights(graph, weights, "the model")?;
        let queue = &if graph.fusions.overlap { queue.clone() } else { queue.in_order() };
        let folded = graph.fusions.chains.then(|| fold(graph, weights));
        let (graph, weights) = folded.as_ref().map_or((graph, weights), |(graph, weights)| (graph, weights));
        let program = Program::inference(graph, tiles);
        let parameters = Packing::new(graph, &program.layout).model(weights, program.layout.sections[3])?;
        let bias = |output: &Output| {
            let values = match output.bias {
                Offset::Parameters(offset) => &parameters[offset..],
                Offset::Constant(index) => &program.constants[index],
            };
            values[..graph.nodes[output.node].channels].to_vec()
        };
        let biases = program.outputs.iter().map(bias).collect();
        let spaces = program.outputs.iter().map(|_| Space::default()).collect();
        let device = Device { shapes: Vec::new(), spaces, memory: Memory::new(queue, program, &parameters)? };
        Ok(Self { device: device.into(), format: queue.format, biases, gates_on_device: graph.fusions.gate })
    }

    fn device(&self) -> MutexGuard<'_, Device> {
        self.device.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Some rows of an output as the device stores them, in f32 and with the bias.
    fn widen(&self, output: usize, rows: &[u8], row_bytes: usize) -> Vec<f32> {
        let bias = &self.biases[output];
        let mut values = vec![0.0; rows.len() / row_bytes * bias.len()];
        for (from, row) in rows.chunks_exact(row_bytes).zip(values.chunks_exact_mut(bias.len())) {
            let from = &from[..bias.len() * self.format.bytes()];
            match self.format {
                Format::Single => row.copy_from_slice(bytemuck::cast_slice(from)),
                Format::Half | Format::Matrix(_) => bytemuck::cast_slice::<u8, f16>(from).convert_to_f32_slice(row),
            }
            row.iter_mut().zip(bias).for_each(|(value, bias)| *value += bias);
        }
        values
    }

    /// Puts one gate's rows into each image's `results`. Returns the cells that it kept, if they had no room.
    fn receive(&self, Gated { grid, room, kept, rows }: Gated, results: &mut [Vec<Sparse>]) -> Result<Option<usize>> {
        let kept = kept.wait(<[u32]>::to_vec)?;
        let count = kept[0] as usize;
        if count > room {
            return Ok(Some(count));
        }
        let (kept, area) = (&kept[1..=count], grid.height * grid.width);
        let start = |image: usize| kept.partition_point(|&cell| (cell as usize) < image * area);
        for Arriving { output, row_bytes, read } in rows {
            read.wait(|bytes| {
                results.par_iter_mut().enumerate().for_each(|(image, outputs)| {
                    let (first, end) = (start(image), start(image + 1));
                    let cells = kept[first..end].iter().map(|cell| cell - (image * area) as u32).collect();
                    let values = self.widen(output, &bytes[first * row_bytes..end * row_bytes], row_bytes);
                    outputs[output] = Sparse { width: grid.width, cells, values };
                });
            })?;
        }
        Ok(None)
    }
}

impl Device {
    /// Queues the network.
    fn run(&mut self, images: &Images) -> Result<Grid> {
        let grid = self.memory.load(images, 0, || self.shapes.clear())?;
        let (run, Memory { queue, program, .. }) = (self.memory.execution(grid, None), &self.memory);
        let recording = match self.shapes.iter().position(|(shape, _)| *shape == grid) {
            Some(index) => self.shapes.remove(index).1,
            None => queue.record(|gpu| program.launch(gpu, &run))?,
        };
        queue.replay(&recording)?;
        self.shapes.insert(0, (grid, recording));
        self.shapes.truncate(RECORDED_SHAPES);
        Ok(grid)
    }

    /// Queues the network and a read of every output.
    fn whole(&mut self, images: &Images) -> Result<Vec<(Grid, Arriving)>> {
        let grid = self.run(images)?;
        let (run, queue) = (self.memory.execution(grid, None), &self.memory.queue);
        let read = |(output, &Output { logits, .. }): (usize, &Output)| {
            let (grid, view) = (run.grid(logits), run.view(logits));
            let row_bytes = view.pitch * queue.format.bytes();
            Ok((grid, Arriving { output, row_bytes, read: queue.read_later(view.buffer, grid.pixels() * row_bytes)? }))
        };
        self.memory.program.outputs.iter().enumerate().map(read).collect()
    }

    /// Queues a gate on the batch that has just been run, and the reads of what it keeps.
    fn gated(&mut self, images: Grid, gate: &Gate) -> Result<Gated> {
        let (run, Memory { queue, program, .. }) = (self.memory.execution(images, None), &self.memory);
        let Output { logits, bias, .. } = program.outputs[gate.output];
        let (grid, space) = (run.grid(logits), &mut self.spaces[gate.output]);
        let cells = grid.pixels();
        let room = (2 * space.most_kept).max(FIRST_ROOM).min(cells);
        let scratch = at_least(queue, &mut space.scratch, 4 * gate::scratch_words(cells))?;
        let kept = at_least(queue, &mut space.kept, 4 * (1 + cells))?;
        let mut carried = Vec::new();
        for output in gate.carries.clone() {
            let view = run.view(program.outputs[output].logits);
            let row_bytes = view.columns * queue.format.bytes();
            let packed = at_least(queue, &mut self.spaces[output].packed, room * row_bytes)?;
            carried.push((output, view, row_bytes, packed));
        }
        queue.launch(|gpu| {
            gate::list(gpu, gate, cells, run.view(logits), run.at(bias), &scratch, &kept);
            carried.iter().for_each(|(_, view, _, packed)| gate::pack(gpu, &kept, room, *view, packed));
        })?;
        let rows = carried.into_iter().map(|(output, _, row_bytes, packed)| {
            Ok(Arriving { output, row_bytes, read: queue.read_later(&packed, room * row_bytes)? })
        });
        Ok(Gated { grid, room, rows: rows.collect::<Result<_>>()?, kept: queue.read_later(&kept, 1 + room)? })
    }
}

/// The buffer, replaced if it is too small.
fn at_least(queue: &Queue, buffer: &mut Option<Buffer>, bytes: usize) -> Result<Buffer> {
    let large_enough = buffer.take().filter(|it| it.size() >= bytes).map_or_else(|| queue.allocate(bytes), Ok)?;
    Ok(buffer.insert(large_enough).clone())
}

impl Forward for Inference {
    fn forward(&self, images: &Images) -> Result<Vec<Vec<Logits>>> {
        let reads = self.device().whole(images)?;
        let mut results = vec![Vec::new(); images.count];
        for (Grid { height, width, .. }, Arriving { output, row_bytes, read }) in reads {
            read.wait(|bytes| {
                results.par_iter_mut().zip(bytes.par_chunks(height * width * row_bytes)).for_each(|(levels, image)| {
                    levels.push(Logits { height, width, values: self.widen(output, image, row_bytes) });
                });
            })?;
        }
        Ok(results)
    }

    /// A read is queued before its size is known, so that the next batch need not wait for the host. A batch that
    /// keeps more cells than there was room for runs again, and later ones have twice the room that it needed.
    fn forward_gated(&self, images: &Images, gates: &[Gate]) -> Result<Vec<Vec<Sparse>>> {
        if !self.gates_on_device {
            return Ok(self.forward(images)?.iter().map(|outputs| keep(gates, outputs)).collect());
        }
        let mut results = vec![vec![Sparse::default(); self.biases.len()]; images.count];
        let mut left: Vec<&Gate> = gates.iter().collect();
        while !left.is_empty() {
            let reads: Vec<Gated> = {
                let mut device = self.device();
                let grid = device.run(images)?;
                left.iter().map(|gate| device.gated(grid, gate)).collect::<Result<_>>()?
            };
            for (gate, read) in std::mem::take(&mut left).into_iter().zip(reads) {
                if let Some(count) = self.receive(read, &mut results)? {
                    let space = &mut self.device().spaces[gate.output];
                    space.most_kept = space.most_kept.max(count);
                    left.push(gate);
                }
            }
        }
        Ok(results)
    }

    fn wants_batches(&self) -> bool {
        true
    }
}
