//! Each option has its effect, and still has it after a resume.

use super::spy::{Seen, Spy};
use super::{BATCHES, Lab};
use crate::net::engine::{Optimizer, State};

/// A run with these settings, which must equal one that was stopped within its first epoch and resumed.
fn resumable(lab: &Lab, name: &str, yaml: &str) -> Seen {
    let (seen, broken) = (lab.watch(name, yaml), format!("{name}-broken"));
    lab.train(&broken, yaml, &Spy::stopping_at(1)).unwrap_err();
    lab.resume(&broken, "").unwrap();
    lab.assert_same_run(name, &broken);
    seen
}

fn sizes(seen: &Seen) -> Vec<[usize; 3]> {
    seen.batches.iter().map(|batch| [batch.images.count, batch.images.height, batch.images.width]).collect()
}

fn validated(seen: &Seen) -> Vec<bool> {
    seen.rows.iter().map(|row| row.validated).collect()
}

#[test]
fn the_optimisers_differ() {
    let lab = Lab::new();
    let models =
        [("SGD", Optimizer::Sgd), ("Adam", Optimizer::Adam), ("AdamW", Optimizer::AdamW)].map(|(name, kind)| {
            let seen = resumable(&lab, name, &format!("optimizer: {name}"));
            assert_eq!((seen.engines[0].1.optimizer, seen.updates[0].momentum == 0.8), (kind, kind == Optimizer::Sgd));
            let state = lab.last(name).0;
            let has_variance = state.second_moment.values().flat_map(|tensor| &tensor.values).any(|&value| value > 0.0);
            assert_eq!(has_variance, kind != Optimizer::Sgd);
            state.model
        });
    assert!(models[0] != models[1] && models[1] != models[2]);
}

#[test]
fn the_cosine_falls_later_than_the_line() {
    let lab = Lab::new();
    let (line, cosine) = (lab.watch("line", "epochs: 3"), resumable(&lab, "cosine", "epochs: 3, cos_lr: true"));
    let ratio = |epoch: usize| cosine.rows[epoch].lr[1] / line.rows[epoch].lr[1];
    assert!(ratio(0) == 1.0 && ratio(1) > 1.1 && ratio(2) < 0.8);
}

#[test]
fn label_smoothing_and_focal_loss_change_their_terms() {
    let lab = Lab::new();
    let [plain, smooth, focal] = [("plain", ""), ("smooth", "label_smoothing: 0.2"), ("focal", "hyp: {fl_gamma: 1.5}")]
        .map(|(name, yaml)| resumable(&lab, name, yaml).rows[0].train);
    assert!((smooth[0] / plain[0] - 1.0).abs() < 0.01 && (smooth[2] / plain[2] - 1.0).abs() > 0.01);
    assert!(focal[1] < plain[1] / 2.0 && focal[2] < plain[2] / 2.0);
}

#[test]
fn frozen_layers_keep_their_weights_but_not_their_statistics() {
    let lab = Lab::new();
    let start = resumable(&lab, "run", "freeze: [2]").engines.swap_remove(0).0.model;
    let end = lab.last("run").0.model;
    let moved = ["0.conv.weight", "1.bn.bias", "1.bn.running_mean", "2.conv.weight"]
        .map(|name| start[&format!("model.{name}")] != end[&format!("model.{name}")]);
    assert_eq!(moved, [false, false, true, true]);
    assert!(lab.train("all", "freeze: [99]", &Spy::idle()).unwrap_err().to_string().starts_with("--freeze"));
}

#[test]
fn ultralytics_recipe_freezes_statistics_and_carries_gradients_over() {
    let lab = Lab::new();
    let seen = lab.watch("run", "cfg: yolov8n.yaml, epochs: 1, freeze: [2]");
    let (start, end) = (&seen.engines[0].0.model, lab.last("run").0);
    let moved = ["1.bn.running_mean", "2.cv1.bn.running_mean"].map(|name| format!("model.{name}"));
    assert_eq!(moved.map(|name| start[&name] != end.model[&name]), [false, true]);
    // Three batches are fewer than an update takes.
    let has_gradients = |state: &State| state.gradients.values().flat_map(|it| &it.values).any(|&value| value != 0.0);
    assert!(seen.updates.is_empty() && has_gradients(&end));
    lab.watch("yolov5", "epochs: 2, batch_size: 1");
    assert!(lab.last("yolov5").1.cursor.pending > 0 && !has_gradients(&lab.last("yolov5").0));
}

#[test]
fn kept_classes_start_from_their_own_rows_of_the_head() {
    let lab = Lab::new();
    lab.watch("first", "epochs: 1");
    let source = crate::checkpoint::load(&lab.checkpoint("first", "best")).unwrap();
    let names = format!("[new, {}]", source.names.iter().rev().cloned().collect::<Vec<_>>().join(", "));
    let more = lab.data.with_file_name("more.yaml");
    std::fs::write(&more, format!("train: images/train\nval: images/val\nnames: {names}\n")).unwrap();
    let (data, weights) = (more.display(), lab.checkpoint("first", "best"));
    let biases = |keep: bool| {
        let yaml =
            format!("epochs: 1, cfg: '', data: '{data}', weights: '{}', keep_classes: {keep}", weights.display());
        lab.watch("second", &yaml).engines[0].0.model["model.14.m.0.bias"].values[..9].to_vec()
    };
    let (old, fresh) = (&source.weights["model.14.m.0.bias"].values, biases(false));
    assert_eq!(biases(true), [&old[..5], &[fresh[5], old[7], old[6], old[5]]].concat());
    assert_ne!(fresh[..5], old[..5]);
}

#[test]
fn rect_multi_scale_quad_and_fraction_shape_the_batches() {
    let lab = Lab::new();
    let scaled = sizes(&resumable(&lab, "scaled", "multi_scale: true"));
    assert!(scaled.iter().any(|size| size[1] != 64) && scaled.iter().all(|size| [32, 64, 96].contains(&size[1])));
    let quad = resumable(&lab, "quad", "quad: true");
    let objectness = |seen: &Seen| {
        let (state, settings) = &seen.engines[0];
        let cell =
            crate::net::batch::Logits { height: 1, width: 1, values: state.model["model.14.m.0.bias"].values.clone() };
        settings.loss.image_sums(&vec![cell; 3], &[]).unwrap().losses()[1]
    };
    assert_eq!((sizes(&quad)[0], objectness(&quad)), ([1, 128, 128], 4.0 * objectness(&resumable(&lab, "plain", ""))));
    assert_eq!(sizes(&resumable(&lab, "half", "fraction: 0.5")), [4, 1, 4, 1].map(|count| [count, 64, 64]));

    for file in std::fs::read_dir(lab.path("data/images/train")).unwrap() {
        let path = file.unwrap().path();
        image::open(&path).unwrap().thumbnail_exact(64, 30).save(&path).unwrap();
    }
    assert_eq!(sizes(&resumable(&lab, "rect", "rect: true"))[0], [4, 32, 64]);
}

#[test]
fn the_seed_changes_the_weights_and_the_batches_and_caches_change_nothing() {
    let lab = Lab::new();
    let (plain, seeded) = (lab.watch("plain", ""), resumable(&lab, "seeded", "seed: 1"));
    assert!(plain.engines[0].0 != seeded.engines[0].0 && plain.batches[0] != seeded.batches[0]);
    resumable(&lab, "cached", "cache: ram, workers: 0");
    lab.assert_same_run("cached", "plain");
    resumable(&lab, "uncached", "cache: off");
    lab.assert_same_run("uncached", "plain");
}

#[test]
fn close_mosaic_changes_only_the_last_epochs() {
    let lab = Lab::new();
    let (plain, closed) = (lab.watch("plain", ""), resumable(&lab, "closed", "close_mosaic: 1"));
    assert!(closed.batches[..BATCHES] == plain.batches[..BATCHES] && closed.batches[BATCHES] != plain.batches[BATCHES]);
    let still = lab.watch("still", "close_mosaic: 2, hyp: {scale: 0, translate: 0}");
    let labels = still.batches[..BATCHES].iter().map(|batch| batch.targets.len()).sum::<usize>();
    let files = std::fs::read_dir(lab.path("data/labels/train")).unwrap();
    let rows = files.map(|file| std::fs::read_to_string(file.unwrap().path()).unwrap().lines().count());
    assert_eq!(labels, rows.sum::<usize>());
}

#[test]
fn image_weights_never_draw_backgrounds() {
    let lab = Lab::new();
    let labels = std::fs::read_dir(lab.path("data/labels/train")).unwrap();
    labels.skip(2).for_each(|file| std::fs::remove_file(file.unwrap().path()).unwrap());
    let seen = resumable(&lab, "run", "image_weights: true, hyp: {mosaic: 0, scale: 0, translate: 0}");
    for batch in &seen.batches {
        assert!((0..batch.images.count as u32).all(|image| batch.targets.iter().any(|target| target.image == image)));
    }
}

#[test]
fn mixup_and_copy_paste_add_labels() {
    let lab = Lab::new();
    for file in std::fs::read_dir(lab.path("data/labels/train")).unwrap() {
        std::fs::write(file.unwrap().path(), "0 0.1 0.1 0.4 0.1 0.4 0.4 0.1 0.4\n").unwrap();
    }
    let [plain, mixed, pasted] = [("plain", ""), ("mixed", "hyp: {mixup: 1}"), ("pasted", "hyp: {copy_paste: 1}")]
        .map(|(name, yaml)| resumable(&lab, name, yaml).batches.iter().map(|batch| batch.targets.len()).sum::<usize>());
    assert!(mixed > plain * 5 / 4 && pasted > plain * 5 / 4, "{plain} {mixed} {pasted}");
}

#[test]
fn single_cls_trains_one_class() {
    let lab = Lab::new();
    let seen = resumable(&lab, "run", "single_cls: true");
    assert!(seen.batches.iter().flat_map(|batch| &batch.targets).all(|target| target.class == 0));
    assert_eq!(crate::checkpoint::load(&lab.checkpoint("run", "best")).unwrap().names.len(), 1);
}

#[test]
fn autoanchor_fits_the_model_and_its_ema_before_the_first_step() {
    let lab = Lab::new();
    let start = resumable(&lab, "run", "noautoanchor: false, hyp: {anchors: 2}").engines.swap_remove(0).0;
    let anchors = &start.model["model.14.anchors"];
    assert!(anchors.shape == [3, 2, 2] && *anchors == start.ema["model.14.anchors"]);
    assert!(anchors.values[..4].iter().all(|cells| cells * 8.0 > 4.0), "{anchors:?}");

    let tight =
        |yaml| lab.watch("tight", &format!("epochs: 1, hyp: {{anchor_t: 1.1}}, {yaml}")).engines.swap_remove(0).0;
    assert_eq!(tight("").model["model.14.anchors"].values[..2], [1.0, 1.0]);
    assert_ne!(tight("noautoanchor: false").model["model.14.anchors"].values[..2], [1.0, 1.0]);
}

#[test]
fn validation_can_be_left_out_of_all_but_the_last_epoch() {
    let lab = Lab::new();
    assert_eq!(validated(&resumable(&lab, "period", "epochs: 5, val_period: 2")), [false, true, false, true, true]);
    assert_eq!(validated(&resumable(&lab, "none", "noval: true")), [false, true]);
}

#[test]
fn save_period_keeps_epochs_and_nosave_keeps_only_the_end() {
    let lab = Lab::new();
    resumable(&lab, "period", "epochs: 3, save_period: 2");
    let kept = ["epoch0", "epoch1", "epoch2"].map(|stem| lab.checkpoint("period-broken", stem).exists());
    assert_eq!(kept, [true, false, true]);

    let last = lab.checkpoint("nosave", "last");
    let spy = Spy::new(
        |_| None,
        move |spy| {
            assert_eq!(last.exists(), spy.lock().validated.len() == 3);
            Ok(None)
        },
    );
    lab.train("nosave", "nosave: true", &spy).unwrap();
    resumable(&lab, "stopped", "nosave: true");
}

#[test]
fn a_time_budget_ends_the_run_and_a_larger_one_extends_it() {
    let lab = Lab::new();
    let seen = lab.watch("run", "epochs: 50, time: 1e-12");
    assert_eq!((seen.batches.len(), validated(&seen), lab.last("run").1.cursor.epochs), (1, vec![true], 1));

    lab.resume_file(&lab.checkpoint("run", "last"), "time: 100", &Spy::stopping_at(1)).unwrap_err();
    let cursor = lab.last("run").1.cursor;
    assert!(cursor.epochs > 50 && (cursor.epoch, cursor.batch) == (1, 1));
    // Ten epochs in a quarter of the budget.
    assert_eq!(crate::train::Cursor { seconds: 900.0, ..cursor }.epochs_that_fit(Some(1.0), 10), 40);
}
