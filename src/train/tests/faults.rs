//! What a run does when its device, its numbers or its disk fail.

use super::spy::{Fault, Spy};
use super::{BATCHES, Lab, context};
use crate::error::{Error, ErrorKind};
use crate::train::progress::Stage;
use crate::train::setup;

fn once_at(count: usize, fault: fn() -> Fault) -> std::sync::Arc<Spy> {
    Spy::on_batch(move |spy| (spy.batches() == count).then(fault))
}

#[test]
fn out_of_memory_halves_the_batch_and_keeps_the_updates() {
    let lab = Lab::new();
    let whole = lab.watch("whole", "");
    let too_large = |spy: &Spy| spy.lock().batches.last().is_some_and(|batch| batch.images.count > 2);
    let spy = Spy::on_batch(move |spy| too_large(spy).then_some(Fault::Fails(ErrorKind::OutOfMemory)));
    lab.train("halved", "", &spy).unwrap();

    let halved = spy.seen();
    assert_eq!(halved.updates, whole.updates);
    let pixels = |batches: &[crate::net::batch::Batch]| -> Vec<u8> {
        batches.iter().flat_map(|batch| batch.images.pixels.clone()).collect()
    };
    assert!(pixels(&halved.batches[1..]) == pixels(&whole.batches));
    let labels = |batch: &crate::net::batch::Batch| batch.targets.len();
    assert_eq!(labels(&halved.batches[1]) + labels(&halved.batches[2]), labels(&whole.batches[0]));
    assert!(halved.batches[2].targets.iter().all(|target| target.image < 2));
    // Only BatchNorm's statistics and the means within the loss tell the halves from the whole.
    assert!((halved.rows[0].train[0] / whole.rows[0].train[0] - 1.0).abs() < 0.3);
}

#[test]
fn a_batch_over_the_memory_budget_is_cut_up_before_any_allocation_fails() {
    let spy = Spy::idle();
    spy.lock().room = Some(3 * 64 * 64);
    Lab::new().train("run", "", &spy).unwrap();
    assert_eq!(Vec::from_iter(spy.seen().batches.iter().take(5).map(|batch| batch.images.count)), [2; 5]);
    assert_eq!(spy.seen().engines.len(), 1);
}

#[test]
fn a_lost_device_is_noted_for_the_next_start() {
    let spy = once_at(2, || Fault::Fails(ErrorKind::DeviceLost));
    assert_eq!(Lab::new().train("run", "", &spy).unwrap_err().kind(), ErrorKind::DeviceLost);
    assert!(spy.seen().lost_device);
}

#[test]
fn no_room_for_one_image_is_a_plain_error() {
    let spy = Spy::on_batch(|_| Some(Fault::Fails(ErrorKind::OutOfMemory)));
    let error = Lab::new().train("run", "", &spy).unwrap_err();
    assert_eq!(spy.seen().batches.iter().map(|batch| batch.images.count).collect::<Vec<_>>(), [4, 2, 1]);
    assert!(error.kind() == ErrorKind::OutOfMemory && error.to_string().contains("smaller --imgsz"), "{error}");
}

#[test]
fn validation_without_room_on_the_gpu_moves_to_the_cpu() {
    let lab = Lab::new();
    let full = || Err(Error::new(ErrorKind::OutOfMemory, "full"));
    let spy = Spy::new(|_| None, move |spy| if spy.lock().validating_on_cpu { Ok(None) } else { full() });
    lab.train("moved", "", &spy).unwrap();
    lab.watch("plain", "");
    lab.assert_same_run("moved", "plain");
}

#[test]
fn the_automatic_batch_is_the_largest_that_fits() {
    let (lab, spy) = (Lab::new(), Spy::idle());
    let run = setup::new_run(context(&spy), &lab.changes("run", "batch_size: -1")).unwrap().run;
    assert_eq!(run.settings.batch_size, 10);
    spy.lock().room = Some(7 * 64 * 64);
    let backend = spy.watch(run.backend);
    let largest = |yaml, images| setup::largest_batch(&*backend, &run.network, &lab.settings("", yaml), images);
    assert_eq!(
        [largest("", 99), largest("", 5), largest("multi_scale: true", 99), largest("imgsz: 640", 99)],
        [7, 5, 3, 1]
    );
}

#[test]
fn a_lost_device_ends_with_the_command_that_resumes() {
    let lab = Lab::new();
    lab.watch("unbroken", "");
    let faults: [(_, fn() -> Fault); 2] =
        [("lost", || Fault::Fails(ErrorKind::DeviceLost)), ("panic", || Fault::Panics)];
    for (name, fault) in faults {
        let error = lab.train(name, "nosave: true", &once_at(BATCHES + 2, fault)).unwrap_err();
        let command = crate::report::command_line(&["--resume", &lab.checkpoint(name, "last").to_string_lossy()]);
        assert!(error.kind() == ErrorKind::DeviceLost && error.to_string().ends_with(&command), "{error}");
        assert_eq!(lab.last(name).1.cursor.epoch, 1);
        lab.resume(name, "").unwrap();
        assert_eq!(lab.results(name), lab.results("unbroken"));
    }
}

#[test]
fn a_non_finite_loss_or_weight_is_rolled_back() {
    let lab = Lab::new();
    let faults: [(_, fn() -> Fault); 2] = [("loss", || Fault::NanLoss), ("weight", || Fault::NanWeight)];
    for (name, fault) in faults {
        let spy = once_at(BATCHES + 1, fault);
        lab.train(name, "", &spy).unwrap();
        let seen = spy.seen();
        assert!(seen.engines.len() == 2 && seen.engines[1].0.ema == seen.validated[0] && !seen.in_f32);
        assert!(seen.rows.len() == 2 && seen.rows[1].train.iter().all(|loss| loss.is_finite()));
        assert!(seen.batches[BATCHES] != seen.batches[seen.batches.len() - BATCHES], "the same batch came again");
    }
}

#[test]
fn overflow_in_mixed_precision_drops_to_f32_for_good() {
    let lab = Lab::new();
    lab.train("run", "", &Spy::on_batch(|spy| (!spy.lock().in_f32).then_some(Fault::NanLoss))).unwrap();
    lab.resume("run", "epochs: 3").unwrap();
    assert!(lab.last("run").1.settings.no_amp);
}

#[test]
fn divergence_stops_with_the_reason_and_a_finite_checkpoint() {
    let lab = Lab::new();
    let spy = Spy::on_batch(|spy| (spy.batches() > BATCHES).then_some(Fault::NanLoss));
    let error = lab.train("run", "", &spy).unwrap_err().to_string();
    assert!(error.contains("not finite in epoch 2") && error.contains("lower lr0"), "{error}");
    assert_eq!((spy.seen().engines.len(), lab.last("run").1.record.rows.len()), (4, 1));
    assert!(!lab.path("run/metrics.json").exists());
}

#[test]
fn a_checkpoint_that_cannot_be_written_is_named_and_the_last_one_stays() {
    let lab = Lab::new();
    let blocked = lab.checkpoint("run", "best");
    let obstacle = blocked.join("obstacle");
    let spy = Spy::on_batch(move |_| std::fs::create_dir_all(&obstacle).map(|()| None).unwrap());
    let error = lab.train("run", "", &spy).unwrap_err().to_string();
    assert!(error.contains("best.mpk: cannot write it") && error.contains("--resume"), "{error}");
    assert_eq!(lab.last("run").1.record.stage, Stage::Training);

    std::fs::remove_dir_all(blocked).unwrap();
    lab.resume("run", "").unwrap();
    lab.watch("unbroken", "");
    lab.assert_same_run("run", "unbroken");
}

#[test]
fn single_images_backgrounds_and_short_datasets_train_with_finite_losses() {
    let lab = Lab::new();
    let labels = std::fs::read_dir(lab.path("data/labels/train")).unwrap();
    labels.skip(1).for_each(|file| std::fs::remove_file(file.unwrap().path()).unwrap());
    let ones = lab.watch("ones", "epochs: 1, batch_size: 1, hyp: {mosaic: 0}");
    assert!(ones.batches.iter().filter(|batch| batch.targets.is_empty()).count() >= 9);
    let short = lab.watch("short", "epochs: 1, batch_size: 64");
    assert_eq!(short.batches[0].images.count, 10);
    for seen in [ones, short] {
        assert!(seen.engines.len() == 1 && seen.rows[0].train[1] > 0.0, "{:?}", seen.rows);
    }
}
