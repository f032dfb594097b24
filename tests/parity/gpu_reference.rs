//! The GPU engine against the reference values.

use super::reference::Reference;
use crate::gpu::{self, Kernels, test_gpu};

/// Every path that the adapter offers, or only f32.
fn paths(with_mixed: bool) -> impl Iterator<Item = Kernels> {
    let gpu = test_gpu();
    gpu::paths(&gpu.profile, with_mixed, true).into_iter().map(move |path| {
        println!("{}: {path}", gpu.description);
        Kernels::by_rule(&gpu, path).unwrap()
    })
}

#[test]
#[cfg_attr(not(has_adapter), ignore = "needs a GPU or a software adapter")]
fn every_path_gives_pytorchs_outputs_losses_and_gradients() {
    let (tiny, focal) = (Reference::tiny(), Reference::tiny_focal());
    for kernels in paths(true) {
        let (mixed, forward) = (kernels.path().mixed, kernels.inference(&tiny.graph, &tiny.weights).unwrap());
        let tolerance = if mixed { tiny.mixed } else { tiny.single };
        tiny.check_forward(&*forward, tolerance);
        tiny.check_gradients(&|graph, state, settings| kernels.trainer(graph, state, settings), tolerance);
        focal.check_gradients(&|graph, state, settings| kernels.trainer(graph, state, settings), tolerance);
    }
}

#[test]
#[cfg_attr(not(has_adapter), ignore = "needs a GPU or a software adapter")]
fn each_optimiser_and_the_ema_follow_pytorchs() {
    let tiny = Reference::tiny();
    let kernels = paths(false).next().unwrap();
    tiny.check_trajectories(&|graph, state, settings| kernels.trainer(graph, state, settings));
}

#[test]
#[cfg_attr(not(all(has_shared, has_adapter)), ignore = "needs ../shared, and a GPU or a software adapter")]
fn inference_and_gradients_match_the_reference() {
    let reference = Reference::yolov5n();
    for kernels in paths(true) {
        let (mixed, forward) = (kernels.path().mixed, kernels.inference(&reference.graph, &reference.weights).unwrap());
        reference.check_forward(&*forward, if mixed { reference.mixed } else { reference.single });
        if !mixed {
            reference
                .check_gradients(&|graph, state, settings| kernels.trainer(graph, state, settings), reference.single);
        }
    }
}

#[test]
#[cfg_attr(not(all(has_shared, has_adapter)), ignore = "needs ../shared, and a GPU or a software adapter")]
fn ten_steps_follow_the_reference() {
    let reference = Reference::yolov5n();
    let kernels = paths(false).next().unwrap();
    reference.check_trajectories(&|graph, state, settings| kernels.trainer(graph, state, settings));
}
