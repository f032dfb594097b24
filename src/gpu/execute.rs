//! The launches of each step.

use super::network::Network;
use super::program::{IMAGES, LABELS, SCRATCH, TOTALS};
use super::steps::{Place, Step};
use crate::gpu::runtime::Buffer;
use crate::gpu::runtime::Launcher;
use crate::kernels::conv::{Output, convolve};
use crate::kernels::loss::{self, Level};
use crate::kernels::norm::{self, Destinations, Totals};
use crate::kernels::spatial::{clear, read_images, resample};
use crate::kernels::tile::Pass;
use crate::kernels::view::{At, Grid};
use crate::kernels::weight_gradient::weight_gradient;
use crate::net::engine::LossSettings;

/// What only training needs.
pub struct Learning {
    pub gradients: Buffer,
    pub control: Buffer,
    pub anchors: Buffer,
    pub matches: Buffer,
    pub losses: Buffer,
    pub settings: LossSettings,
}

/// The batch of all ranks together. Its totals have been summed into one row by the time a step reads them.
#[derive(Clone, Copy)]
pub struct Joined {
    pub ranks: usize,
    pub images: usize,
    pub pixels: usize,
}

/// One batch on its way through a network.
#[derive(Clone, Copy)]
pub struct Execution<'a> {
    pub network: &'a Network,
    pub images: Grid,
    pub learning: Option<&'a Learning>,
    pub joined: Option<Joined>,
}

impl<'a> Execution<'a> {
    pub fn launch_all(&self, gpu: &Launcher) {
        self.network.program.plan.steps.iter().for_each(|&step| self.launch(gpu, step));
    }

    pub fn launch(&self, gpu: &Launcher, step: Step) {
        let Self { network, images, .. } = *self;
        let (program, view) = (&network.program, |place| network.view(place));
        match step {
            Step::ReadImages { to } => {
                read_images(gpu, network.buffer(IMAGES), self.grid(to), program.layout.fold, view(to))
            }
            Step::Convolve { unit, from, z, sum } => {
                let (product, tile) = program.product(unit, Pass::Forward, images);
                let weights = At { buffer: &network.forward, offset: program.layout.units[unit].weights };
                let output = if sum { Output::StoreAndSum(network.buffer(TOTALS)) } else { Output::Store };
                convolve(gpu, product, tile, view(from), weights, view(z), output);
            }
            Step::Activate { unit, z, residual, to } => {
                let coefficients = network.coefficients(unit, z.offset);
                norm::activate(gpu, self.grid(z).pixels(), view(z), coefficients, residual.map(view), view(to));
            }
            Step::Resample { source, from, to, choices, add } => {
                resample(gpu, source, self.grid(to), view(from), view(to), choices.map(|it| view(it).buffer), add);
            }
            _ => self.launch_learning(gpu, step, self.learning.expect("only a trainer's plan has these steps")),
        }
    }

    fn launch_learning(&self, gpu: &Launcher, step: Step, learning: &Learning) {
        let Self { network, images, .. } = *self;
        let (program, view) = (&network.program, |place| network.view(place));
        let (units, scratch) = (&program.layout.units, network.buffer(SCRATCH));
        match step {
            Step::Statistics { unit } => {
                let (affine, coefficients) = (units[unit].affine, network.coefficients(unit, 0));
                norm::statistics(gpu, self.totals(step, unit), &network.parameters, affine, coefficients);
            }
            Step::CountMatches { unit } => loss::count_matches(gpu, &self.level(unit, learning)),
            Step::Loss { unit, logits, gradient } => {
                let (level, buffer) = (self.level(unit, learning), view(gradient).buffer);
                clear(gpu, buffer, program.plan.tensors[gradient.tensor].size(images));
                let bias = At { buffer: &network.parameters, offset: units[unit].affine.beta };
                let parts = At { buffer: scratch, offset: 4 * program.loss_parts(level.index, images) };
                loss::level_loss(gpu, &level, view(logits), bias, buffer, &learning.control, parts);
            }
            Step::TotalLoss => loss::total_loss(gpu, scratch, program.loss_parts(usize::MAX, images), &learning.losses),
            Step::GradientSums { unit, gradient, z } => {
                let normalised = z.map(|z| (view(z), network.coefficients(unit, z.offset)));
                norm::gradient_sums(
                    gpu,
                    self.grid(gradient).pixels(),
                    view(gradient),
                    normalised,
                    network.buffer(TOTALS),
                );
            }
            Step::GradientMeans { unit, first, .. } => {
                let (own, normalised) = (&units[unit], units[unit].level.is_none());
                let destinations = Destinations {
                    gradients: &learning.gradients,
                    beta: own.trained.then_some(own.affine.beta + first),
                    gamma: (own.trained && normalised).then_some(own.affine.gamma + first),
                    share: self.joined.map_or(1.0, |joined| 1.0 / joined.ranks as f32),
                    coefficients: normalised.then(|| network.coefficients(unit, first)),
                };
                norm::gradient_means(gpu, self.totals(step, unit), destinations);
            }
            Step::InputGradient { unit, gradient, z } => {
                let coefficients = network.coefficients(unit, z.offset);
                norm::input_gradient(gpu, self.grid(z).pixels(), view(gradient), view(z), coefficients);
            }
            Step::WeightGradient { unit, input, z } => {
                let (product, tile) = program.product(unit, Pass::WeightGradient, images);
                let total = At { buffer: &learning.gradients, offset: units[unit].weights };
                weight_gradient(gpu, product, tile, view(input), view(z), scratch, total);
            }
            Step::DataGradient { unit, z, to, add } => {
                let (product, tile) = program.product(unit, Pass::DataGradient, images);
                let weights = At { buffer: &network.mirrored, offset: units[unit].weights };
                convolve(gpu, product, tile, view(z), weights, view(to), if add { Output::Add } else { Output::Store });
            }
            Step::ReadImages { .. } | Step::Convolve { .. } | Step::Activate { .. } | Step::Resample { .. } => {}
        }
    }

    pub fn grid(&self, place: Place) -> Grid {
        self.images.over(self.network.program.plan.tensors[place.tensor].stride)
    }

    fn totals(&self, step: Step, unit: usize) -> Totals<'a> {
        let program = &self.network.program;
        let (rows, channels) = program.totals(step, self.images).unwrap_or_default();
        let (rows, pixels) = self.joined.map_or((rows, self.images.pixels()), |joined| (1, joined.pixels));
        let pixels = pixels / program.layout.units[unit].stride.pow(2);
        Totals { buffer: self.network.buffer(TOTALS), rows, channels, pixels }
    }

    fn level<'b>(&'b self, unit: usize, learning: &'b Learning) -> Level<'b> {
        let program = &self.network.program;
        Level {
            index: program.layout.units[unit].level.unwrap_or_default(),
            grid: program.grid(unit, self.images),
            anchors: program.anchors,
            classes: program.classes,
            images: self.joined.map_or(self.images.batch, |joined| joined.images),
            sizes: &learning.anchors,
            labels: self.network.buffer(LABELS),
            matches: &learning.matches,
            settings: &learning.settings,
        }
    }
}
