//! Every kernel on odd sizes, in every format that the test adapter offers.

use super::*;
use crate::kernels::spatial::clear;
use crate::kernels::tile::{Filter, Pass, Product, Tile};

fn queues() -> Vec<Queue> {
    let gpu = crate::device::test_gpu();
    Format::offered(&gpu.client).into_iter().map(|format| Queue::new(&gpu.client, &gpu.wgpu, format)).collect()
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
    let grids = [ConvCase::ODD, Grid { batch: 1, height: 1, width: 1 }, Grid { batch: 37, height: 2, width: 1 }];
    let queues = queues();
    for (filter, grid) in filters.flat_map(|filter| grids.map(|grid| (filter, grid))) {
        let case = ConvCase::new(filter, grid);
        for (queue, pass) in queues.iter().flat_map(|queue| Pass::ALL.map(|pass| (queue, pass))) {
            let product = Product { pass, filter, grid };
            let tile = Tile::by_rule(queue.format, pass, filter, queue.shared_memory());
            assert_passes(case.difference(queue, pass, tile).unwrap(), queue, product);
        }
    }
}

#[test]
#[cfg_attr(not(has_adapter), ignore = "needs a GPU or a software adapter")]
fn every_tile_that_a_search_may_pick_equals_the_twin() {
    let case = ConvCase::new(filter([24, 136, 3, 2, 1]), ConvCase::ODD);
    // The plain family's tiles are the same in both precisions.
    for queue in queues().iter().filter(|queue| queue.format != Format::Half) {
        for pass in Pass::ALL {
            for tile in Tile::candidates(queue.format, pass, queue.shared_memory()) {
                assert_passes(case.difference(queue, pass, tile).unwrap(), queue, (pass, tile));
            }
        }
    }
}

#[test]
#[cfg_attr(not(has_adapter), ignore = "needs a GPU or a software adapter")]
fn normalisation_equals_its_twin() {
    let sizes = [(ConvCase::ODD, 8), (ConvCase::ODD, 264), (Grid { batch: 3, height: 37, width: 41 }, 24)];
    for queue in queues() {
        for (grid, channels) in sizes {
            for difference in normalisation(&queue, grid, channels).unwrap() {
                assert_passes(difference, &queue, (grid, channels));
            }
        }
    }
}

#[test]
#[cfg_attr(not(has_adapter), ignore = "needs a GPU or a software adapter")]
fn upsampling_and_pooling_equal_their_twins() {
    for queue in queues() {
        for (grid, window) in [(ConvCase::ODD, 5), (ConvCase::ODD, 3), (Grid { batch: 3, height: 1, width: 2 }, 5)] {
            assert_passes(resampling(&queue, grid, 24, window).unwrap(), &queue, (grid, window));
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
        queue.write(&matrix.buffer, &[0u32]);
        assert!(!matrix.compare(&right).unwrap().passed());
    }
}

#[test]
#[cfg_attr(not(has_adapter), ignore = "needs a GPU or a software adapter")]
fn a_repeated_launch_keeps_its_numbers_while_a_long_recording_exists() {
    let queue = queues().pop().unwrap();
    let [target, other] = [(); 2].map(|()| queue.upload(&[1.0f32; 4096]).unwrap());
    let _recording = queue.record(|gpu| (1..=600).for_each(|vectors| clear(gpu, &other, 16 * vectors))).unwrap();
    for round in 0..4 {
        queue.launch(|gpu| clear(gpu, &target, 4 * 4096));
        queue.write(&target, &[1.0f32; 4096]);
        queue.launch(|gpu| {
            clear(gpu, &target, 4 * 4096);
            (601..620).for_each(|vectors| clear(gpu, &other, 16 * (vectors + 20 * round)));
        });
        assert!(queue.read::<f32>(&target, 4096).unwrap().iter().all(|&value| value == 0.0));
    }
}
