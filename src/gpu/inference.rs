//! Inference on the GPU: the training kernels, with coefficients from the running statistics.

use std::sync::{Mutex, PoisonError};

use half::f16;
use half::slice::HalfFloatSliceExt;
use rayon::prelude::*;

use super::execute::Execution;
use super::network::Network;
use super::packing::Packing;
use super::program::Program;
use super::tuning::Tiles;
use crate::error::Result;
use crate::gpu::runtime::{Format, Queue};
use crate::kernels::norm::{Totals, statistics};
use crate::net::batch::{Images, Logits};
use crate::net::engine::Forward;
use crate::net::graph::Graph;
use crate::net::weights::Weights;

pub struct Inference {
    network: Mutex<Network>,
    /// By level. The host adds them while it drops the padding.
    biases: Vec<Vec<f32>>,
}

impl Inference {
    pub fn new(queue: &Queue, tiles: Tiles, graph: &Graph, weights: &Weights) -> Result<Self> {
        let program = Program::new(graph, tiles, None);
        let parameters = Packing::new(graph, &program.layout).model(weights, program.layout.sections[3])?;
        let network = Network::new(queue, program, &parameters)?;
        let mut biases = vec![Vec::new(); graph.heads.len()];
        queue.launch(|gpu| {
            for (index, unit) in network.program.layout.units.iter().enumerate() {
                if let Some(level) = unit.level {
                    biases[level] = parameters[unit.affine.beta..][..graph.anchors * graph.fields()].to_vec();
                } else {
                    let none =
                        Totals { buffer: &network.parameters, rows: 0, channels: unit.filter.outputs, pixels: 1 };
                    statistics(gpu, none, &network.parameters, unit.affine, network.coefficients(index, 0));
                }
            }
        })?;
        Ok(Self { network: Mutex::new(network), biases })
    }
}

impl Forward for Inference {
    fn forward(&self, images: &Images) -> Result<Vec<Vec<Logits>>> {
        let mut reads = Vec::new();
        let format = {
            let mut network = self.network.lock().unwrap_or_else(PoisonError::into_inner);
            let images = network.load(images, 0, || ())?;
            let execution = Execution { network: &network, images, learning: None, joined: None };
            network.queue.launch(|gpu| execution.launch_all(gpu))?;
            for &logits in &network.program.plan.logits {
                let (grid, view) = (execution.grid(logits), network.view(logits));
                let row_bytes = view.pitch * network.queue.format.bytes();
                reads.push((grid, row_bytes, network.queue.read_later::<u8>(view.buffer, grid.pixels() * row_bytes)?));
            }
            network.queue.format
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
                            Format::Half | Format::Matrix(_) => {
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
