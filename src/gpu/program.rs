//! A graph compiled for one number format: its layout, its steps and the memory that they need. No device is touched.

use super::compile::layout::Layout;
use super::compile::{Execution, Extent, FIRST_SLOT, IMAGES, LABELS, Output, Plan, Slots, Step, Tensor};
use super::kernel::view::Grid;
use super::loss::{LABEL, Loss};
use super::ops;
use super::runtime::Launcher;
use super::tiling::Tiles;
use crate::net::engine::EngineSettings;
use crate::net::graph::Graph;

pub struct Program {
    pub layout: Layout,
    pub tiles: Tiles,
    pub steps: Vec<Step>,
    pub setup: Vec<Step>,
    pub tensors: Vec<Tensor>,
    pub slots: Slots,
    pub constants: Vec<Vec<f32>>,
    pub completions: Vec<(usize, usize)>,
    /// Only a program for inference keeps them to its end.
    pub outputs: Vec<Output>,
}

impl Program {
    pub fn training<L: Loss + ?Sized>(graph: &Graph, tiles: Tiles, settings: &EngineSettings<L>) -> Self {
        Self::new(graph, tiles, &settings.frozen, |plan| {
            (plan.training, plan.frozen_statistics) = (true, settings.frozen_statistics);
            let outputs = ops::forward(plan);
            settings.loss.plan(plan, &outputs);
            ops::backward(plan);
            Vec::new()
        })
    }

    pub fn inference(graph: &Graph, tiles: Tiles) -> Self {
        Self::new(graph, tiles, &[], ops::forward)
    }

    fn new(graph: &Graph, tiles: Tiles, frozen: &[usize], fill: impl FnOnce(&mut Plan) -> Vec<Output>) -> Self {
        let layout = Layout::new(graph, tiles.format.lanes(), frozen);
        let mut plan = Plan::new(graph, &layout, &tiles);
        let outputs = fill(&mut plan);
        let Plan { steps, setup, tensors, constants, completions, .. } = plan;
        let slots = Slots::assign(&steps, &tensors, &Vec::from_iter(outputs.iter().map(|it| it.logits)), &tiles);
        Self { layout, tiles, steps, setup, tensors, slots, constants, completions, outputs }
    }

    pub fn launch(&self, gpu: &Launcher, run: &Execution) {
        self.launch_steps(gpu, run, 0..self.steps.len());
    }

    pub fn launch_steps(&self, gpu: &Launcher, run: &Execution, steps: std::ops::Range<usize>) {
        self.steps[steps].iter().for_each(|step| (step.launch)(gpu, run));
    }

    /// Bytes of each working buffer, with room for so many `labels`.
    pub fn working_bytes(&self, images: Grid, labels: usize) -> Vec<usize> {
        let mut bytes = vec![0; FIRST_SLOT];
        (bytes[IMAGES], bytes[LABELS]) = (3 * images.pixels(), 4 * (images.batch + 1 + LABEL * labels));
        bytes.extend(self.slots.bytes(&self.tensors, Extent { images, labels, tiles: &self.tiles }));
        bytes
    }

    /// Bytes of the parameters, their copies, and the optimiser's state with `moments` moments.
    pub fn state_bytes(&self, moments: usize) -> usize {
        let [.., trained, all] = self.layout.sections;
        4 * (2 * all + (1 + moments) * trained) + 2 * self.layout.weights_end * self.tiles.format.bytes()
    }
}
