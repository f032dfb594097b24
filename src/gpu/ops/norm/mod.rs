//! BatchNorm, bias and scale, with the activation and the addition after them: the second half of every chain.

pub mod activation;
pub mod check;
pub mod kernels;
pub mod sums;
pub mod terms;

use kernels::{Applied, Destinations, Totals};

use super::{deferral, routing};
use crate::gpu::compile::layout::{Bundle, COEFFICIENTS, Part};
use crate::gpu::compile::{Columns, Execution, Partial, Phase, Place, Plan, Step};
use crate::gpu::kernel::view::At;
use crate::gpu::runtime::Launcher;
use crate::net::chains::Affine;

/// Whether the bundle's BatchNorm takes the batch's statistics.
pub fn uses_batch(plan: &Plan, bundle: &Bundle) -> bool {
    let is_norm = matches!(bundle.parts[0].chain.affine, Some(Affine::Norm(_)));
    is_norm && plan.training && (bundle.trained || !plan.frozen_statistics)
}

/// The offsets of the parameters that scale the part's channels and that shift them.
fn scale_and_shift(plan: &Plan, bundle: &Bundle, part: &Part) -> [Option<usize>; 2] {
    let offset = |param: usize| Some(bundle.vectors.of(plan.graph.params[param].role) + part.first);
    match part.chain.affine {
        Some(Affine::Norm(norm)) => [offset(norm.gain), offset(norm.bias)],
        Some(Affine::Scale(scale)) => [offset(scale), None],
        Some(Affine::Bias(bias)) => [None, offset(bias)],
        None => [None, None],
    }
}

impl Columns {
    fn of(bundle: &Bundle, part: &Part, z: Place) -> Self {
        let coefficients = bundle.coefficients + COEFFICIENTS * part.first;
        Self { z: z.part(part.first, part.width), coefficients, activation: part.chain.activation }
    }

    /// Of all parts together, which must have one activation.
    pub fn all(bundle: &Bundle, z: Place) -> Self {
        Self { z, ..Self::of(bundle, &bundle.parts[0], z) }
    }

    pub fn on<'a>(self, run: &Execution<'a>) -> Applied<'a> {
        Applied { z: run.view(self.z), coefficients: run.coefficients(self.coefficients), activation: self.activation }
    }
}

/// Some channels of a [`Partial`] that has two sums for each.
#[derive(Clone)]
pub struct Summed {
    pub partial: Partial,
    pub first: usize,
    pub channels: usize,
    /// An earlier step has read the same partial, so ranks have summed it by now.
    pub is_joined: bool,
}

/// Has the step that last wrote this gradient take its sums as well, if it can.
pub type Adopt<'a> = &'a mut dyn FnMut(&mut Plan, Place, Columns) -> Option<Summed>;

impl Summed {
    fn all(partial: Partial) -> Self {
        Self { first: 0, channels: partial.width / 2, partial, is_joined: false }
    }

    /// Adds a step that finishes the sums.
    fn finish(
        self,
        plan: &mut Plan,
        phase: Phase,
        stride: usize,
        launch: impl Fn(&Launcher, &Execution, Totals) + Send + Sync + 'static,
    ) {
        let Self { partial, first, channels, is_joined } = self;
        let shared = (!is_joined).then(|| partial.clone());
        let step = Step::new(phase, [partial.place], move |gpu, run| {
            let pixels = run.joined.map_or(run.extent.images.pixels(), |joined| joined.pixels) / (stride * stride);
            let (buffer, rows, width) = (run.buffer(partial.place), run.rows(&partial), partial.width / 2);
            launch(gpu, run, Totals { buffer, rows, width, first, channels, pixels });
        });
        plan.push(Step { shared, ..step });
    }
}

/// Plans `kernels::gradient_sums`.
fn sum_columns(plan: &mut Plan, phase: Phase, values: Place, stride: usize, applied: Option<Columns>) -> Partial {
    let rows = move |pixels| kernels::gradient_sum_rows(pixels, values.columns);
    let partial = plan.partial(2 * values.columns, move |extent| rows(extent.images.over(stride).pixels()));
    let sums = partial.place;
    plan.push(Step::new(phase, [values, sums].into_iter().chain(applied.map(|it| it.z)), move |gpu, run| {
        let applied = applied.map(|applied| applied.on(run));
        kernels::gradient_sums(gpu, run.grid(values).pixels(), run.view(values), applied, run.buffer(sums));
    }));
    partial
}

/// `z` is the bundle's own, and `sums` are its totals if the convolution has left them.
pub fn forward(plan: &mut Plan, bundle: &Bundle, z: Place, sums: Option<Partial>) {
    let Bundle { vectors, coefficients, stride, width, .. } = *bundle;
    if uses_batch(plan, bundle) {
        let sums = sums.unwrap_or_else(|| sum_columns(plan, Phase::NormForward, z, stride, None));
        Summed::all(sums).finish(plan, Phase::NormForward, stride, move |gpu, run, totals| {
            kernels::statistics(gpu, totals, &run.buffers.parameters, vectors, run.coefficients(coefficients));
        });
    } else {
        let is_norm = matches!(bundle.parts[0].chain.affine, Some(Affine::Norm(_)));
        let from = scale_and_shift(plan, bundle, &bundle.parts[0]);
        let step = Step::new(Phase::NormForward, [], move |gpu, run| {
            let (parameters, to) = (&run.buffers.parameters, run.coefficients(coefficients));
            if is_norm {
                let none = Totals { buffer: parameters, rows: 0, width, first: 0, channels: width, pixels: 1 };
                kernels::statistics(gpu, none, parameters, vectors, to);
            } else {
                kernels::plain_coefficients(gpu, width, parameters, from, to);
            }
        });
        if plan.training && bundle.trained { plan.push(step) } else { plan.setup.push(step) }
    }
    for part in &bundle.parts {
        let (columns, to) = (Columns::of(bundle, part, z), plan.value(part.chain.output));
        if deferral::pays(plan, &part.chain) {
            plan.deferred[part.chain.output] = Some(columns);
            continue;
        }
        let residual = part.chain.residual.map(|node| deferral::Operand::of(plan, node));
        let places = [columns.z, to].into_iter().chain(residual.map(|it| it.place));
        plan.push(Step::new(Phase::NormForward, places, move |gpu, run| {
            let residual = residual.map(|it| it.on(run));
            kernels::activate(gpu, run.grid(to).pixels(), columns.on(run), residual, run.view(to));
        }));
    }
}

/// Adds to the gradients of the part's parameters. Without `z`, the part is a bias that the loss has added.
pub fn parameter_gradients(
    plan: &mut Plan,
    bundle: &Bundle,
    part: &Part,
    gradient: Place,
    z: Option<Place>,
    adopt: Adopt,
) {
    let [gamma, beta] = scale_and_shift(plan, bundle, part).map(|offset| offset.filter(|_| bundle.trained));
    let (columns, stride) = (z.map(|z| Columns::of(bundle, part, z)), bundle.stride);
    let means = columns.filter(|_| uses_batch(plan, bundle)).map(|columns| columns.coefficients);
    if [gamma, beta, means] == [None; 3] {
        return;
    }
    let adopted = columns.and_then(|columns| adopt(plan, gradient, columns));
    let sums =
        adopted.unwrap_or_else(|| Summed::all(sum_columns(plan, Phase::NormBackward, gradient, stride, columns)));
    sums.finish(plan, Phase::NormBackward, stride, move |gpu, run, totals| {
        let share = run.joined.map_or(1.0, |joined| 1.0 / joined.ranks as f32);
        let coefficients: Option<At> = means.map(|offset| run.coefficients(offset));
        let to = Destinations { gradients: &run.learning().gradients, beta, gamma, share, coefficients };
        kernels::gradient_means(gpu, totals, to);
    });
}

/// Plans the gradients of the bundle's own parameters, and returns those of its parts' outputs.
pub fn sum_gradients(plan: &mut Plan, bundle: &Bundle, z: Place, adopt: Adopt) -> Vec<Place> {
    let of_part = |part: &Part| {
        let gradient = routing::whole_gradient(plan, part.chain.output);
        parameter_gradients(plan, bundle, part, gradient, Some(z), adopt);
        gradient
    };
    bundle.parts.iter().map(of_part).collect()
}

/// Takes the `gradients` from [`sum_gradients`]. From here on `z` holds its own.
pub fn backward(plan: &mut Plan, bundle: &Bundle, z: Place, gradients: &[Place]) {
    for (part, &gradient) in bundle.parts.iter().zip(gradients) {
        let columns = Columns::of(bundle, part, z);
        plan.push(Step::new(Phase::NormBackward, [gradient, columns.z, columns.z], move |gpu, run| {
            kernels::input_gradient(gpu, run.grid(gradient).pixels(), run.view(gradient), columns.on(run));
        }));
    }
}
