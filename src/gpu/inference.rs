//! Inference on the GPU: the training kernels, with coefficients from the running statistics.

use std::sync::{Mutex, PoisonError};

use cubecl::future::block_on;
use rayon::prelude::*;

use super::execute::Execution;
use super::network::Network;
use super::packing::Packing;
use super::program::Program;
use super::tuning::Tiles;
use crate::error::Result;
use crate::kernels::norm::{Totals, statistics};
use crate::kernels::queue::Queue;
use crate::types::batch::{Images, Logits};
use crate::types::engine::Forward;
use crate::types::graph::Graph;
use crate::types::weights::Weights;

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
        });
        Ok(Self { network: Mutex::new(network), biases })
    }
}

impl Forward for Inference {
    fn forward(&self, images: &Images) -> Result<Vec<Vec<Logits>>> {
        let mut reads = Vec::new();
        {
            let mut network = self.network.lock().unwrap_or_else(PoisonError::into_inner);
            let images = network.load(images, 0, || ())?;
            let execution = Execution { network: &network, images, learning: None, joined: None };
            network.queue.launch(|gpu| execution.launch_all(gpu));
            for &logits in &network.program.plan.logits {
                let (grid, view) = (execution.grid(logits), network.view(logits));
                reads.push((
                    grid,
                    view.pitch,
                    network.queue.read_activations_later(view.buffer, grid.pixels() * view.pitch)?,
                ));
            }
        }
        let mut results = vec![Vec::new(); images.count];
        for ((grid, pitch, read), bias) in reads.into_iter().zip(&self.biases) {
            let (height, width, activations) = (grid.height, grid.width, block_on(read)?);
            results.par_iter_mut().enumerate().for_each(|(image, levels)| {
                let cells = height * width;
                let mut values = vec![0.0; cells * bias.len()];
                for (cell, row) in (image * cells..).zip(values.chunks_exact_mut(bias.len())) {
                    activations.copy_to(cell * pitch, row);
                    row.iter_mut().zip(bias).for_each(|(value, bias)| *value += bias);
                }
                levels.push(Logits { height, width, values });
            });
        }
        Ok(results)
    }

    fn wants_batches(&self) -> bool {
        true
    }
}
