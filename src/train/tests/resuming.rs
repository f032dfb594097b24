//! Stopping, going on, and validating beside the next epoch: none of them changes the results.

use std::sync::Arc;

use super::spy::Spy;
use super::{BATCHES, Lab};
use crate::checkpoint;
use crate::error::{ErrorKind, Result};

/// A rate at which every update shows in the results.
const BRISK: &str = "epochs: 3, hyp: {lr0: 1}";

#[test]
fn a_run_stopped_at_any_batch_resumes_to_the_same_results() {
    let lab = Lab::new();
    lab.watch("unbroken", BRISK);
    for count in 1..=3 * BATCHES {
        let name = format!("stopped-{count}");
        assert_eq!(lab.train(&name, BRISK, &Spy::stopping_at(count)).unwrap_err().kind(), ErrorKind::Interrupted);
        let cursor = lab.last(&name).1.cursor;
        assert_eq!(cursor.epoch * BATCHES + cursor.batch, count);
        lab.resume(&name, "workers: 3").unwrap();
        lab.assert_same_run(&name, "unbroken");
    }
}

#[test]
fn a_stop_during_any_validation_loses_nothing() {
    let lab = Lab::new();
    lab.watch("unbroken", "");
    // The third is that of the final report.
    for count in 1..=3 {
        let name = format!("stopped-{count}");
        let stop = move |spy: &Spy| {
            if spy.lock().validated.len() == count {
                spy.stop.request();
            }
            Ok(None)
        };
        assert_eq!(lab.train(&name, "", &Spy::new(|_| None, stop)).unwrap_err().kind(), ErrorKind::Interrupted);
        let spy = Spy::idle();
        lab.resume_file(&lab.checkpoint(&name, "last"), "", &spy).unwrap();
        assert_eq!(spy.batches(), if count == 1 { BATCHES } else { 0 });
        lab.assert_same_run(&name, "unbroken");
    }
}

#[test]
fn a_long_epoch_is_saved_on_the_way_and_that_file_alone_resumes() {
    let lab = Lab::new();
    let (last, copy) = (lab.checkpoint("run", "last"), lab.path("copy.mpk"));
    let kept = copy.clone();
    // One image a batch, so that updates soon come less often than batches and gradients are saved too.
    let spy = Spy::on_batch(move |spy| {
        let training = checkpoint::load(&last).ok().and_then(|found| found.training);
        if spy.batches() <= 10 && training.is_some_and(|it| it.progress["cursor"]["pending"].as_u64() > Some(0)) {
            std::fs::copy(&last, &kept).unwrap();
        }
        std::thread::sleep(std::time::Duration::from_millis(if kept.exists() { 0 } else { 300 }));
        None
    });
    lab.train("run", "epochs: 1, batch_size: 1, save_minutes: 0", &spy).unwrap();
    let (spy, elsewhere) = (Spy::idle(), format!("name: copy, project: '{}'", lab.path("").display()));
    lab.resume_file(&copy, &elsewhere, &spy).unwrap();
    assert!((1..10).contains(&spy.batches()));
    lab.assert_same_run("copy", "run");
}

#[test]
fn a_finished_run_is_extended_only_by_more_epochs() {
    let lab = Lab::new();
    let finished = lab.train("run", "", &Spy::idle()).unwrap();
    let (before, bytes) = (lab.results("run"), std::fs::read(lab.checkpoint("run", "last")).unwrap());
    for same in ["", "epochs: 2", "epochs: 1"] {
        assert_eq!(lab.resume("run", same).unwrap().metrics, finished.metrics);
        assert!(std::fs::read(lab.checkpoint("run", "last")).unwrap() == bytes);
    }
    lab.resume("run", "epochs: 4").unwrap();
    assert!(lab.results("run").starts_with(&before) && lab.results("run").lines().count() == 5);
}

#[test]
fn an_earlier_checkpoint_goes_on_in_a_folder_of_its_own() {
    let lab = Lab::new();
    lab.watch("run", "save_period: 1");
    let elsewhere = format!("name: run, project: '{}'", lab.path("").display());
    let outcome = lab.resume_file(&lab.checkpoint("run", "epoch0"), &elsewhere, &Spy::idle()).unwrap();
    assert_eq!((outcome.folder, lab.results("run2")), (lab.path("run2"), lab.results("run")));
}

/// Only the second epoch's model finds anything.
fn peak_at_second(spy: &Spy) -> Result<Option<f32>> {
    Ok(Some(if spy.lock().validated.len() == 2 { 0.0 } else { -30.0 }))
}

#[test]
fn validating_beside_the_next_epoch_equals_validating_in_turn() {
    let lab = Lab::new();
    let in_turn = |spy: &Spy| {
        let epoch = (spy.batches() - 1) / BATCHES;
        spy.wait_until(|seen| seen.rows.len() >= epoch);
        None
    };
    let after_the_next_epoch = |spy: &Spy| {
        let epochs = spy.lock().validated.len().min(4) + 1;
        spy.wait_until(|seen| seen.batches.len() >= epochs * BATCHES);
        peak_at_second(spy)
    };
    let spies: [Arc<Spy>; 2] = [Spy::new(in_turn, peak_at_second), Spy::new(|_| None, after_the_next_epoch)];
    for (name, spy) in ["turn", "beside"].into_iter().zip(spies) {
        lab.train(name, "epochs: 9, patience: 2", &spy).unwrap();
        let seen = spy.seen();
        assert!(seen.rows[1].metrics.map50 > 0.0);
        assert_eq!((seen.rows.len(), lab.last(name).1.cursor.epoch), (4, 4));
        let best = checkpoint::load(&lab.checkpoint(name, "best")).unwrap();
        assert!(best.training.is_none() && best.weights == seen.validated[1] && best.weights == seen.validated[4]);
        assert!(lab.last(name).0.ema == seen.validated[3]);
    }
    lab.assert_same_run("turn", "beside");
}

#[test]
fn patience_survives_a_resume() {
    let lab = Lab::new();
    let stop_in_fourth = |spy: &Spy| {
        if spy.batches() == 3 * BATCHES + 1 {
            spy.wait_until(|seen| seen.rows.len() == 3);
            spy.stop.request();
        }
        None
    };
    lab.train("run", "epochs: 9, patience: 2", &Spy::new(stop_in_fourth, peak_at_second)).unwrap_err();
    lab.resume_file(&lab.checkpoint("run", "last"), "", &Spy::new(|_| None, |_| Ok(Some(-30.0)))).unwrap();
    assert_eq!(lab.last("run").1.record.rows.len(), 4);
}
