use cubecl::prelude::*;

use super::launch::{Access, Region, launch};
use super::recording::waves;
use super::*;

#[cube]
fn add_kernel(from: &[u32], to: &mut [u32], addend: u32) {
    to[UNIT_POS as usize] = from[UNIT_POS as usize] + addend;
}

fn add(gpu: &Launcher, from: &Buffer, to: &Buffer, addend: u32) {
    // SAFETY: the tests' buffers hold four words.
    unsafe { launch!(gpu, [1; 3], 4, add_kernel([from], mut [to], addend,)) }
}

#[test]
fn a_launch_waits_for_writers_of_what_it_touches_and_readers_of_what_it_writes() {
    let whole = |writes| Access { writes, regions: None };
    let copy = |from: char, to: char| vec![(from, whole(false)), (to, whole(true))];
    let launches = [copy('a', 'b'), copy('a', 'c'), copy('b', 'd'), copy('e', 'a'), copy('f', 'd'), copy('f', 'g')];
    assert_eq!(waves(launches.into_iter()), [0, 0, 1, 1, 2, 0]);
}

#[test]
fn only_columns_of_the_same_matrix_that_do_not_meet_are_written_side_by_side() {
    let write = |region: Option<[usize; 3]>| {
        let regions = region.map(|[offset, pitch, columns]| vec![Region { offset, pitch, columns }]);
        vec![('a', Access { writes: true, regions })]
    };
    let regions = [Some([0, 32, 8]), Some([8, 32, 8]), Some([12, 32, 8]), Some([24, 32, 8]), Some([40, 64, 8]), None];
    assert_eq!(waves(regions.map(write).into_iter()), [0, 0, 1, 0, 2, 3]);
}

#[test]
#[cfg_attr(not(has_adapter), ignore = "needs a GPU or a software adapter")]
fn every_launch_keeps_its_own_numbers_among_recordings_and_other_threads() {
    let gpu = crate::gpu::test_gpu();
    let queue = Queue::new(&gpu, Format::Single, usize::MAX);
    let chain = |first: u32| {
        let [a, b] = [(); 2].map(|()| queue.upload(&[0u32; 4]).unwrap());
        let there_and_back = |gpu: &Launcher, addend| [(&a, &b), (&b, &a)].map(|(from, to)| add(gpu, from, to, addend));
        let recording = queue.record(|gpu| (1..=300).for_each(|addend| _ = there_and_back(gpu, addend))).unwrap();
        for addend in first..first + 5 {
            queue.launch(|gpu| _ = there_and_back(gpu, addend)).unwrap();
            queue.replay(&recording).unwrap();
        }
        assert_eq!(queue.read::<u32>(&a, 4).unwrap(), [2 * (5 * first + 10) + 5 * 300 * 301; 4]);
    };
    std::thread::scope(|scope| [1000, 2000, 3000].map(|first| _ = scope.spawn(move || chain(first))));
}

#[test]
#[cfg_attr(not(has_adapter), ignore = "needs a GPU or a software adapter")]
fn submissions_end_at_their_share_of_arithmetic_or_of_launches() {
    let gpu = crate::gpu::test_gpu();
    let queue = Queue::new(&gpu, Format::Single, 100);
    let buffer = queue.upload(&[0u32; 4]).unwrap();
    let sizes = |flops: &[usize]| {
        let launch = |gpu: &Launcher, &flops: &usize| {
            add(gpu, &buffer, &buffer, 1);
            gpu.count_flops(flops);
        };
        queue.record(|gpu| flops.iter().for_each(|flops| launch(gpu, flops))).unwrap().submission_sizes()
    };
    assert_eq!(sizes(&[60, 0, 40, 1, 500, 10]), [3, 1, 1, 1]);
    assert_eq!(sizes(&[0; 800]), [16, 32, 64, 128, 256, 256, 48]);
}
