//! The GPU engine against the reference values.

use super::reference::Reference;
use crate::device::test_gpu;
use crate::gpu;
use crate::types::engine::{Engine, Forward};

/// The reference's network on one of the adapter's paths.
struct OnPath {
    mixed: bool,
    forward: Box<dyn Forward>,
    engine: Box<dyn Engine>,
}

/// Every path that the adapter offers, or only f32. This is all that these tests know of the GPU's code.
fn paths(reference: &Reference, with_mixed: bool) -> impl Iterator<Item = OnPath> {
    let (gpu, Reference { graph, weights, .. }) = (test_gpu(), reference);
    gpu::paths(&gpu, with_mixed, true).into_iter().map(move |path| {
        println!("{}: {path}", gpu.description);
        let forward = gpu::inference(&gpu, path, graph, weights).unwrap();
        let engine = gpu::trainer(&gpu, path, graph, &reference.state(), &reference.settings()).unwrap();
        OnPath { mixed: path.mixed, forward, engine }
    })
}

#[test]
#[cfg_attr(not(has_adapter), ignore = "needs a GPU or a software adapter")]
fn every_path_gives_pytorchs_outputs_losses_and_gradients() {
    let (tiny, focal) = (Reference::tiny(), Reference::tiny_focal());
    for OnPath { mixed, forward, mut engine } in paths(&tiny, true) {
        let tolerance = if mixed { tiny.mixed } else { tiny.single };
        tiny.check_forward(&*forward, tolerance);
        tiny.check_gradients(&mut *engine, tolerance);
        focal.check_gradients(&mut *engine, tolerance);
    }
}

#[test]
#[cfg_attr(not(has_adapter), ignore = "needs a GPU or a software adapter")]
fn each_optimiser_and_the_ema_follow_pytorchs() {
    let tiny = Reference::tiny();
    tiny.check_trajectories(&mut *paths(&tiny, false).next().unwrap().engine);
}

#[test]
#[cfg_attr(not(all(has_shared, has_adapter)), ignore = "needs ../shared, and a GPU or a software adapter")]
fn inference_and_gradients_match_the_reference() {
    let reference = Reference::yolov5n();
    for OnPath { mixed, forward, mut engine } in paths(&reference, true) {
        reference.check_forward(&*forward, if mixed { reference.mixed } else { reference.single });
        if !mixed {
            reference.check_gradients(&mut *engine, reference.single);
        }
    }
}

#[test]
#[cfg_attr(not(all(has_shared, has_adapter)), ignore = "needs ../shared, and a GPU or a software adapter")]
fn ten_steps_follow_the_reference() {
    let reference = Reference::yolov5n();
    reference.check_trajectories(&mut *paths(&reference, false).next().unwrap().engine);
}
