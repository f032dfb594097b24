//! Inference on the GPU: the training kernels, with coefficients from the running statistics.

use std::sync::{Mutex, PoisonError};

use half::f16;
use half::slice::HalfFloatSliceExt;
use rayon::prelude::*;

use super::compile::layout::Offset;
use super::compile::{Output, Packing};
use super::memory::Memory;
use super::program::Program;
use super::runtime::{Format, Queue};
use super::tiling::Tiles;
use crate::error::Result;
use crate::net::batch::{Images, Logits};
use crate::net::engine::Forward;
use crate::net::graph::Graph;
use crate::net::weights::Weights;

pub struct Inference {
    memory: Mutex<Memory>,
    /// By output. The host adds them while it drops the padding.
    biases: Vec<Vec<f32>>,
}

impl Inference {
    pub fn new(queue: &Queue, tiles: Tiles, graph: &Graph, weights: &Weights) -> Result<Self> {
        let queue = &if graph.fusions.overlap { queue.clone() } else { queue.in_order() };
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
        Ok(Self { memory: Mutex::new(Memory::new(queue, program, &parameters)?), biases })
    }
}

impl Forward for Inference {
    fn forward(&self, images: &Images) -> Result<Vec<Vec<Logits>>> {
        let mut reads = Vec::new();
        let format = {
            let mut memory = self.memory.lock().unwrap_or_else(PoisonError::into_inner);
            let images = memory.load(images, 0, || ())?;
            let (run, queue) = (memory.execution(images, None), &memory.queue);
            queue.launch(|gpu| memory.program.launch(gpu, &run))?;
            for output in &memory.program.outputs {
                let (grid, view) = (run.grid(output.logits), run.view(output.logits));
                let row_bytes = view.pitch * queue.format.bytes();
                reads.push((grid, row_bytes, queue.read_later::<u8>(view.buffer, grid.pixels() * row_bytes)?));
            }
            queue.format
        };
        let mut results = vec![Vec::new(); images.count];
        for ((grid, row_bytes, read), bias) in reads.into_iter().zip(&self.biases) {
            let (height, width) = (grid.height, grid.width);
            read.wait(|bytes| {
                results.par_iter_mut().zip(bytes.par_chunks(height * width * row_bytes)).for_each(|(levels, image)| {
                    let mut values = vec![0.0; height * width * bias.len()];
                    for (from, row) in image.chunks_exact(row_bytes).zip(values.chunks_exact_mut(bias.len())) {
                        let from = &from[..bias.len() * format.bytes()];
                        match format {
                            Format::Single => row.copy_from_slice(bytemuck::cast_slice(from)),
                            Format::Half | Format::Packed | Format::Matrix(_) => {
                                bytemuck::cast_slice::<u8, f16>(from).convert_to_f32_slice(row)
                            }
                        }
                        row.iter_mut().zip(bias).for_each(|(value, bias)| *value += bias);
                    }
                    levels.push(Logits { height, width, values });
                });
            })?;
        }
        Ok(results)
    }

    fn wants_batches(&self) -> bool {
        true
    }
}
