//! The schedule against two recorded runs of YOLOv5.

use serde_json::Value;

use crate::support::shared;
use crate::train::{Cursor, Schedule, Settings};

#[track_caller]
fn assert_close(ours: &[f64], theirs: &[Value], place: &str) {
    let close = |(ours, theirs): (&f64, &Value)| (ours - theirs.as_f64().unwrap()).abs() < 1e-12;
    assert!(ours.iter().zip(theirs).all(close), "{place}: {ours:?} against {theirs:?}");
}

#[test]
#[cfg_attr(not(has_shared), ignore = "needs ../shared")]
fn rates_momentum_and_updates_follow_the_recorded_runs() {
    let path = shared("reference/schedule.json");
    let reference: Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    for (kind, cos_lr) in [("linear", false), ("cosine", true)] {
        let schedule = Schedule { settings: &Settings { cos_lr, ..Settings::default() }, epochs: 20, batches: 13 };
        let rows = |table: &str| reference[kind][table].as_array().unwrap().iter().map(|row| row.as_array().unwrap());
        let (mut iterations, mut cursor) = (rows("iterations"), Cursor::default());
        for (epoch, logged) in rows("epochs").enumerate() {
            cursor = cursor.at_start_of(epoch);
            for batch in 0..schedule.batches {
                let rates = schedule.rates(epoch, batch);
                let stepped = cursor.advance(&rates);
                if let Some(row) = iterations.next() {
                    let place = format!("{kind} iteration {}", row[0]);
                    assert_close(&rates.lr, &row[2..5], &place);
                    assert_close(&[rates.momentum, rates.accumulate as f64], &row[5..7], &place);
                    assert_eq!(row[7], stepped, "{place}");
                }
            }
            assert_close(&cursor.lr, &logged[1..4], &format!("{kind} epoch {epoch}"));
        }
        assert_eq!((cursor.epoch, iterations.next()), (19, None));
    }
}

#[test]
fn weight_decay_follows_the_images_per_update_and_the_ema_warms_up() {
    let update = |batch_size, count| {
        let schedule = Schedule { settings: &Settings { batch_size, ..Settings::default() }, epochs: 20, batches: 13 };
        schedule.update(&schedule.rates(0, 0), count)
    };
    // 24 images are accumulated three times, and 128 not at all.
    assert_eq!([16, 24, 128].map(|batch| update(batch, 1).weight_decay), [0.0005, 0.0005625, 0.001]);
    for (count, decay) in [(1, 0.000_499_825), (2000, 0.632_057_3), (1_000_000, 0.9999)] {
        assert!((update(16, count).ema_decay / decay - 1.0).abs() < 1e-6, "update {count}");
    }
}
