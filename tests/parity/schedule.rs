//! The schedule against recorded runs of YOLOv5 and of Ultralytics.

use serde_json::Value;

use crate::families::recipes;
use crate::metrics::Rules;
use crate::net::engine::Optimizer;
use crate::report::{Columns, EpochRow};
use crate::support::shared;
use crate::train::{Cursor, Schedule, Settings, choose_optimizer};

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
        let schedule = Schedule {
            settings: &Settings { cos_lr, ..Settings::default() },
            recipe: &recipes()[0],
            epochs: 20,
            batches: 13,
        };
        let rows = |table: &str| reference[kind][table].as_array().unwrap().iter().map(|row| row.as_array().unwrap());
        let (mut iterations, mut cursor) = (rows("iterations"), Cursor::default());
        for (epoch, logged) in rows("epochs").enumerate() {
            cursor = cursor.at_start_of(epoch);
            for _ in 0..schedule.batches {
                let (rates, stepped) = cursor.advance(&schedule);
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
        let schedule = Schedule {
            settings: &Settings { batch_size, ..Settings::default() },
            recipe: &recipes()[0],
            epochs: 20,
            batches: 13,
        };
        schedule.update(&schedule.rates(0, 0), count)
    };
    // 24 images are accumulated three times, and 128 not at all.
    assert_eq!([16, 24, 128].map(|batch| update(batch, 1).weight_decay), [0.0005, 0.0005625, 0.001]);
    for (count, decay) in [(1, 0.000_499_825), (2000, 0.632_057_3), (1_000_000, 0.9999)] {
        assert!((update(16, count).ema_decay / decay - 1.0).abs() < 1e-6, "update {count}");
    }
}

#[test]
#[cfg_attr(not(has_shared), ignore = "needs ../shared")]
fn ultralytics_groups_momentum_and_updates_follow_the_recorded_runs() {
    let path = shared("reference/ultralytics/schedule.json");
    let reference: Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    let [.., recipe] = recipes();
    let mut auto = Settings { epochs: 30, ..Settings::of(&recipe) };
    choose_optimizer(&mut auto, 205, 3);
    assert_eq!((auto.optimizer, auto.hyp["lr0"]), (Optimizer::AdamW, 0.001429));
    let mut musgd = Settings { epochs: 40, optimizer: Optimizer::MuSgd, ..Settings::of(&recipe) };
    musgd.hyp.set("nbs", 16.0);

    for (run, settings, last_term, tower_factor) in [("auto", auto, "dfl", None), ("musgd", musgd, "l1", Some(3.0))] {
        let columns = Columns { rules: Rules::Ultralytics, losses: ["box", "cls", last_term], tower_factor };
        assert_eq!(
            reference[run]["results_csv_first_and_last"][0],
            format!("epoch,time,{}", columns.names().join(","))
        );
        let schedule = Schedule { settings: &settings, recipe: &recipe, epochs: settings.epochs, batches: 13 };
        let mut cursor = Cursor::default();
        let mut advance = |iteration: usize| {
            (cursor.epoch, cursor.batch) = (iteration / 13, iteration % 13);
            (cursor.advance(&schedule).0, cursor.updates)
        };
        let course: Vec<_> = (0..13 * settings.epochs).map(&mut advance).collect();
        let recorded = ["iterations", "last_iteration_of_each_epoch"].map(|table| &reference[run][table]);
        for row in recorded.iter().flat_map(|table| table.as_array().unwrap()) {
            let (rates, updates) = course[row[0].as_u64().unwrap() as usize];
            let logged = EpochRow { lr: rates.lr, ..EpochRow::default() };
            let ours =
                [&columns.values(&logged)[10..], &[rates.momentum, rates.accumulate as f64, updates as f64]].concat();
            let theirs = row[2].as_array().unwrap().iter().chain(&row.as_array().unwrap()[3..]);
            let theirs: Vec<_> = theirs.map(|value| value.as_f64().unwrap()).collect();
            let close = |(ours, theirs): (&f64, &f64)| (ours - theirs).abs() <= 1e-8 * theirs;
            assert!(ours.len() == theirs.len() && ours.iter().zip(&theirs).all(close), "{run}: {ours:?} against {row}");
        }
        for (epoch, weight) in reference[run]["one_to_many_weight"].as_array().into_iter().flatten().enumerate() {
            assert!((0.8 - 0.7 * f64::from(schedule.progress(epoch)) - weight.as_f64().unwrap()).abs() < 1e-6);
        }
    }
}

#[test]
fn a_long_run_gets_musgd_and_a_run_of_one_epoch_no_warm_up() {
    let [.., recipe] = recipes();
    let chosen = |epochs, batch_size| {
        let mut settings = Settings { epochs, batch_size, ..Settings::of(&recipe) };
        choose_optimizer(&mut settings, 6400, 80);
        (settings.optimizer, ["lr0", "momentum", "warmup_bias_lr"].map(|name| settings.hyp[name]))
    };
    assert_eq!(chosen(100, 16), (Optimizer::AdamW, [0.000119, 0.9, 0.0]));
    assert_eq!(chosen(101, 16), (Optimizer::MuSgd, [0.01, 0.937, 0.0]));
    assert_eq!(chosen(200, 128).0, Optimizer::AdamW);
    let rates = Schedule { settings: &Settings::of(&recipe), recipe: &recipe, epochs: 1, batches: 13 }.rates(0, 0);
    assert_eq!((rates.lr, rates.accumulate), ([0.01; 3], 4));
}

#[test]
fn yolov7s_line_ends_in_the_last_epoch_and_its_updates_fall_on_multiples() {
    let [_, recipe, _] = recipes();
    let settings = Settings { cos_lr: false, ..Settings::of(&recipe) };
    let short = Schedule { settings: &settings, recipe: &recipe, epochs: 5, batches: 25 };
    // The warm-up ends with the first batch of the last epoch.
    assert!((short.rates(4, 0).lr[1] - 0.01 * 0.1).abs() < 1e-15);
    let due: Vec<_> = (1..10).filter(|&batch| short.is_update_due(4, batch, 1)).collect();
    assert_eq!(due, [4, 8]);
}
