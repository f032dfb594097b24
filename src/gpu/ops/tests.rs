//! Every kernel on odd sizes, in every format that the test adapter offers.

use super::conv::check::ConvCase;
use super::conv::deferred_check;
use super::conv::input::Source;
use super::conv::launch::{Output, convolve};
use super::conv::output_gradient::OutputGradient;
use super::conv::weight_gradient::weight_gradient;
use super::norm::check::normalisation;
use super::{attention, depthwise, resample};
use crate::device::{Profile, Vendor};
use crate::gpu::kernel::check::{Difference, Guarded, ODD, noise};
use crate::gpu::kernel::view::{At, Grid, View};
use crate::gpu::runtime::{Format, Launcher, Queue};
use crate::gpu::tiling::{Class, Filter, Pass, Product, Size, Tile};
use crate::net::activation::Activation;
use crate::net::graph::Attention;

fn queues() -> Vec<Queue> {
    let gpu = crate::gpu::test_gpu();
    // So little arithmetic that the larger products are split into several launches.
    Format::offered(&gpu.profile).into_iter().map(|format| Queue::new(&gpu, format, 1 << 22)).collect()
}

fn filter([inputs, outputs, kernel, stride, pad]: [usize; 5]) -> Filter {
    Filter { inputs, outputs, kernel, stride, pad }
}

#[track_caller]
fn assert_passes(difference: Difference, queue: &Queue, what: impl std::fmt::Debug) {
    assert!(difference.passed(), "{:?} {what:?}: {difference:?}", queue.format);
}

#[test]
#[cfg_attr(not(has_adapter), ignore = "needs a GPU or a software adapter")]
fn convolutions_equal_their_twin_on_odd_filters_and_sizes() {
    let filters =
        [[8, 8, 1, 1, 0], [24, 40, 3, 1, 1], [40, 24, 3, 2, 1], [8, 16, 6, 2, 2], [16, 72, 1, 2, 0], [8, 8, 5, 1, 2]];
    let filters = filters.into_iter().chain([[8, 8, 2, 2, 0], [8, 16, 7, 2, 3], [136, 8, 1, 1, 0]]).map(filter);
    let grids = [ODD, Grid { batch: 1, height: 1, width: 1 }, Grid { batch: 37, height: 2, width: 1 }];
    let queues = queues();
    for (filter, grid) in filters.flat_map(|filter| grids.map(|grid| (filter, grid))) {
        let case = ConvCase::new(filter, grid);
        for (queue, pass) in queues.iter().flat_map(|queue| Pass::ALL.map(|pass| (queue, pass))) {
            let product = Product { pass, filter, grid };
            let tile = Class::of(pass, filter).tiles(queue.format, &queue.gpu.profile)[0];
            assert_passes(case.difference(queue, pass, tile).unwrap(), queue, product);
        }
    }
}

#[test]
#[cfg_attr(not(has_adapter), ignore = "needs a GPU or a software adapter")]
fn every_tile_that_a_search_may_pick_equals_the_twin() {
    let case = ConvCase::new(filter([24, 136, 3, 2, 1]), ODD);
    for queue in &queues() {
        for pass in Pass::ALL {
            for tile in Tile::candidates(queue.format, pass, &queue.gpu.profile) {
                assert_passes(case.difference(queue, pass, tile).unwrap(), queue, (pass, tile));
            }
        }
    }
}

#[test]
#[cfg_attr(not(has_adapter), ignore = "needs a GPU or a software adapter")]
fn a_convolution_with_an_epilogue_equals_its_twin() {
    let [wide, pointwise] = [[24, 136, 3, 2, 1], [8, 24, 1, 1, 0]].map(filter);
    let others = Activation::examples().map(|activation| (pointwise, activation));
    let queues = queues();
    for (filter, activation) in others.into_iter().chain([(wide, Activation::Silu)]) {
        let case = ConvCase::new(filter, ODD);
        for (queue, has_residual) in queues.iter().flat_map(|queue| [(queue, false), (queue, true)]) {
            let tile = Class::of(Pass::Forward, filter).tiles(queue.format, &queue.gpu.profile)[0];
            let difference = case.finished(queue, tile, activation, has_residual).unwrap();
            assert_passes(difference, queue, (filter, activation, has_residual));
        }
    }
}

#[test]
#[cfg_attr(not(has_adapter), ignore = "needs a GPU or a software adapter")]
fn a_data_gradient_with_batchnorms_sums_equals_its_twin() {
    let [strided, wide, pointwise] = [[40, 24, 3, 2, 1], [136, 8, 3, 1, 1], [24, 8, 1, 1, 0]].map(filter);
    let others = Activation::examples().map(|activation| (pointwise, activation));
    let queues = queues();
    for (filter, activation) in others.into_iter().chain([strided, wide].map(|filter| (filter, Activation::Silu))) {
        let case = ConvCase::new(filter, ODD);
        for (queue, add) in queues.iter().flat_map(|queue| [(queue, false), (queue, true)]) {
            let tile = Class::of(Pass::DataGradient, filter).tiles(queue.format, &queue.gpu.profile)[0];
            assert_passes(case.summed(queue, tile, activation, add).unwrap(), queue, (filter, activation, add));
        }
    }
}

#[test]
#[cfg_attr(not(has_adapter), ignore = "needs a GPU or a software adapter")]
fn kernels_that_normalise_and_activate_as_they_load_equal_their_twins() {
    let [pointwise, narrow, strided] = [[136, 72, 1, 1, 0], [24, 24, 1, 1, 0], [72, 136, 3, 2, 1]].map(filter);
    let pieces: [&[bool]; 4] = [&[true], &[true, true], &[true, false], &[false, true]];
    let others = Activation::examples().map(|activation| (narrow, activation, pieces[1]));
    let usual = pieces.map(|pieces| (pointwise, Activation::Silu, pieces));
    for queue in &queues() {
        for case @ (filter, activation, pieces) in
            usual.into_iter().chain(others).chain([(strided, Activation::Silu, pieces[0])])
        {
            let tiles = [Pass::Forward, Pass::WeightGradient]
                .map(|pass| Class::of(pass, filter).tiles(queue.format, &queue.gpu.profile));
            // The last ones are packed where any are.
            for tiles in [[tiles[0][0], tiles[1][0]], tiles.map(|tiles| tiles[tiles.len() - 1])] {
                assert_passes(
                    deferred_check::convolution(queue, filter, tiles, activation, pieces).unwrap(),
                    queue,
                    (case, tiles),
                );
                if activation != Activation::Silu {
                    break;
                }
            }
        }
        for activation in [Activation::Silu, Activation::Hardswish] {
            assert_passes(deferred_check::shortcut(queue, 24, activation).unwrap(), queue, activation);
        }
    }
}

#[test]
#[cfg_attr(not(has_adapter), ignore = "needs a GPU or a software adapter")]
fn the_lighter_tiles_of_a_weight_gradient_with_deferred_passes_equal_the_twin() {
    let wide = filter([72, 136, 1, 1, 0]);
    for queue in queues().iter().filter(|queue| !matches!(queue.format, Format::Matrix(_))) {
        for (vendor, sums) in [(Vendor::Amd, 32), (Vendor::Intel, 16)] {
            let profile = Profile { vendor, shared_memory: 32 << 10, ..queue.gpu.profile };
            let [forward, backward] = [false, true].map(|weights| Class { weights, size: Size::Wide });
            let [forward, backward] = [forward, backward].map(|class| class.tiles(queue.format, &profile)[0]);
            let lighter = backward.lighter(queue.format, &profile);
            assert_eq!([backward, lighter].map(|tile| tile.sub_m * tile.sub_n), [2 * sums, sums]);
            let difference = deferred_check::convolution(queue, wide, [forward, lighter], Activation::Silu, &[true; 2]);
            assert_passes(difference.unwrap(), queue, lighter);
        }
    }
}

#[test]
#[cfg_attr(not(has_adapter), ignore = "needs a GPU or a software adapter")]
fn normalisation_equals_its_twin() {
    let sizes = [(ODD, 8), (ODD, 264), (Grid { batch: 3, height: 37, width: 41 }, 24)];
    for queue in queues() {
        let others = Activation::examples().map(|activation| (sizes[0], activation));
        for ((grid, channels), activation) in sizes.map(|size| (size, Activation::Silu)).into_iter().chain(others) {
            for difference in normalisation(&queue, grid, channels, activation).unwrap() {
                assert_passes(difference, &queue, (grid, channels, activation));
            }
        }
    }
}

#[test]
#[cfg_attr(not(has_adapter), ignore = "needs a GPU or a software adapter")]
fn upsampling_and_pooling_equal_their_twins() {
    for queue in queues() {
        for (grid, window) in [(ODD, 5), (ODD, 3), (Grid { batch: 3, height: 1, width: 2 }, 5)] {
            assert_passes(resample::check(&queue, grid, 24, window).unwrap(), &queue, (grid, window));
        }
    }
}

#[test]
#[cfg_attr(not(has_adapter), ignore = "needs a GPU or a software adapter")]
fn depthwise_convolution_and_attention_equal_their_twins() {
    let thin = Grid { batch: 3, height: 1, width: 2 };
    for queue in queues() {
        for case @ (grid, channels, kernel) in [(ODD, 24, 3), (ODD, 264, 5), (thin, 8, 3)] {
            assert_passes(depthwise::check(&queue, grid, channels, kernel).unwrap(), &queue, case);
        }
        for case @ (grid, [heads, key, value]) in [(ODD, [2, 32, 64]), (ODD, [1, 8, 72]), (thin, [3, 8, 8])] {
            assert_passes(attention::check(&queue, grid, Attention { heads, key, value }).unwrap(), &queue, case);
        }
    }
}

#[test]
fn one_wrong_value_or_a_nan_fails_the_comparison() {
    let right = noise(0, 1000);
    for wrong in [right[7] + 0.01, f32::NAN] {
        let mut found = right.clone();
        found[7] = wrong;
        assert!(!Difference::between(&right, &found, Format::Half).passed());
    }
}

#[test]
#[cfg_attr(not(has_adapter), ignore = "needs a GPU or a software adapter")]
fn a_broken_guard_fails_the_comparison() {
    let right = noise(0, 1000);
    for queue in queues() {
        let matrix = Guarded::new(&queue, &right, 8).unwrap();
        assert!(matrix.compare(&right).unwrap().passed());
        queue.write(&matrix.buffer, &[0u32]).unwrap();
        assert!(!matrix.compare(&right).unwrap().passed());
    }
}

#[test]
#[cfg_attr(not(has_adapter), ignore = "needs a GPU or a software adapter")]
fn a_saturated_value_becomes_infinite_wherever_a_gradient_or_an_activation_passes() {
    use super::norm::kernels as norm;
    use crate::gpu::compile::layout::COEFFICIENTS;
    for queue in queues().iter().filter(|queue| queue.format != Format::Single) {
        // A scale of 4, and otherwise coefficients that change nothing.
        let coefficients = queue.upload(&[[4.0f32, 0.0, 0.0, 1.0, 0.0, 0.0].map(|it| [it; 4]); 2]).unwrap();
        assert_eq!(coefficients.size(), 4 * 8 * COEFFICIENTS);
        let coefficients = At { buffer: &coefficients, offset: 0 };
        let infinite = |values: Vec<f32>| Vec::from_iter((0..values.len()).filter(|&at| !values[at].is_finite()));
        let row = |odd: f32| queue.upload_activations(&[1.0, 1.0, odd, 1.0, 1.0, 1.0, 1.0, 1.0]).unwrap();
        let [saturated, large, z, y] = [-65504.0, 30000.0, 1.0, 1.0].map(row);
        let totals = queue.allocate(4 * 16).unwrap();
        let [saturated_view, large_view, z_view, y_view] = [&saturated, &large, &z, &y].map(|it| View::dense(it, 8));
        let applied = |z| norm::Applied { z, coefficients, activation: Activation::Silu };
        queue.launch(|gpu| norm::gradient_sums(gpu, 1, saturated_view, Some(applied(z_view)), &totals)).unwrap();
        assert_eq!(infinite(queue.read(&totals, 16).unwrap()), [2]);
        queue.launch(|gpu| norm::gradient_sums(gpu, 1, large_view, None, &totals)).unwrap();
        assert_eq!(infinite(queue.read(&totals, 16).unwrap()), [0; 0]);
        queue.launch(|gpu| norm::input_gradient(gpu, 1, large_view, applied(z_view))).unwrap();
        assert_eq!(infinite(queue.read_activations(&z, 8).unwrap()), [2]);
        queue.launch(|gpu| norm::activate(gpu, 1, applied(saturated_view), None, y_view)).unwrap();
        assert_eq!(infinite(queue.read_activations(&y, 8).unwrap()), [2]);

        // And where those passes are left to other kernels.
        let [ones, sum, output, kept] = [1.0; 4].map(row);
        let [ones_view, sum_view, output_view, kept_view] = [&ones, &sum, &output, &kept].map(|it| View::dense(it, 8));
        let (weights, scratch) = (queue.upload_activations(&[1.0; 64]).unwrap(), queue.allocate(1 << 16).unwrap());
        let (total, first) = (queue.allocate(4 * 64).unwrap(), norm::Value::Deferred(applied(saturated_view)));
        let [forward, backward] = [Pass::Forward, Pass::WeightGradient].map(|pass| {
            let product =
                Product { pass, filter: filter([8, 8, 1, 1, 0]), grid: Grid { batch: 1, height: 1, width: 1 } };
            (product, Class::of(pass, product.filter).tiles(queue.format, &queue.gpu.profile)[0])
        });
        let gradient =
            OutputGradient { source: large_view.into(), before: Some(applied(ones_view)), kept: Some(kept_view) };
        let work = |gpu: &Launcher| {
            let [weights, total] = [&weights, &total].map(|buffer| At { buffer, offset: 0 });
            norm::activate(gpu, 1, applied(ones_view), Some(first), sum_view);
            convolve(gpu, forward.0, forward.1, Source { first, second: None }, weights, output_view, Output::Store);
            weight_gradient(gpu, backward.0, backward.1, ones_view.into(), gradient, &scratch, total);
        };
        queue.launch(work).unwrap();
        let found = [&sum, &output, &kept].map(|it| infinite(queue.read_activations(it, 8).unwrap()));
        assert_eq!(found, [vec![2], (0..8).collect(), vec![2]]);
    }
}
