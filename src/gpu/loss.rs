//! What a loss on the GPU builds on: the batch's labels, the outputs' gradients, and the sum of its partial results.

use cubecl::prelude::*;

use super::compile::{Extent, Output, Phase, Place, Plan, Step};
use super::kernel::reduce::{strided_sum, workgroup_sum};
use super::kernel::view::{Quad, THREADS, workgroups};
use super::ops::{resample, routing};
use super::runtime::launch::launch;
use crate::net::batch::Batch;

pub trait Loss {
    /// Adds the steps that give each output its [`gradient`], of the loss times the image count and the loss scale,
    /// and then the [`total`]. They read nothing back, and their sizes do not depend on the labels.
    fn plan(&self, plan: &mut Plan, outputs: &[Output]);
}

/// Words per label: its class, centre and size.
pub const LABEL: usize = 5;

/// A batch's labels as the kernels read them: where each image's labels start and the last one's end, then the
/// labels. Only contents change from batch to batch, so a recorded step can be replayed.
pub fn encode_labels(batch: &Batch) -> Vec<u32> {
    let header = batch.images.count + 1;
    let start = |image: usize| batch.targets.partition_point(|target| (target.image as usize) < image);
    let mut words: Vec<u32> = (0..header).map(|image| (header + LABEL * start(image)) as u32).collect();
    for target in &batch.targets {
        words.push(target.class);
        words.extend(target.xywh.map(f32::to_bits));
    }
    words
}

/// The image that the label at `start` belongs to.
#[cube]
pub fn image_of(labels: &[u32], start: usize, batch: usize) -> usize {
    let mut low = 0usize;
    let mut high = batch;
    while high - low > 1 {
        let middle = (low + high) / 2;
        let is_later = labels[middle] as usize <= start;
        low = select(is_later, middle, low);
        high = select(is_later, high, middle);
    }
    low
}

/// A new tensor for the output's gradient, laid out like its logits. Unless `cleared`, the loss must write all of it.
pub fn gradient(plan: &mut Plan, output: Output, cleared: bool) -> Place {
    let (place, _) = routing::gradient(plan, output.node);
    if cleared {
        resample::clear(plan, place);
        plan.steps.last_mut().expect("it was just added").phase = Phase::Loss;
    }
    place
}

/// Adds up `count` vectors of `parts`, whose first three lanes are the loss's terms.
pub fn total(plan: &mut Plan, parts: Place, count: impl Fn(Extent) -> usize + Send + Sync + 'static) {
    plan.push(Step::new(Phase::Loss, [parts], move |gpu, run| {
        // SAFETY: the loss has written that many parts.
        unsafe {
            launch!(gpu, workgroups(1), THREADS, total_kernel(
                [run.buffer(parts)], mut [&run.learning().losses],
                count(run.extent),
            ));
        }
    }));
}

#[cube]
fn total_kernel(parts: &[Quad], losses: &mut [Quad], count: usize) {
    let total = workgroup_sum(strided_sum(parts, 0, 1, UNIT_POS as usize, THREADS, count), 1);
    if UNIT_POS == 0 {
        losses[0] = total;
    }
}
