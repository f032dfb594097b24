//! Weights, a stopped run, a search and a saved device, as the release wrote them.

use serde_json::Value;

use super::{copy_of, parse, released, run};
use crate::harness::{LOSS_COLUMNS, Scratch};
use crate::support::{largest, shared};

/// The entries of the stored model.
const ITEMS: usize = 127;

/// Asserts that `results` goes on from the first `kept` rows of `expected`, and ends as it does.
#[track_caller]
fn assert_same_course(results: &[Vec<f64>], expected: &[Vec<f64>], kept: usize) {
    assert!(results.len() == expected.len() && kept < results.len(), "{results:?}");
    for (epoch, (found, expected)) in results.iter().zip(expected).enumerate() {
        let exact = if epoch < kept { 0..expected.len() } else { 11..expected.len() };
        assert_eq!(found[exact.clone()], expected[exact], "epoch {epoch}");
        // Rounding, which the processor decides, moves them by 2e-5. Losing the waiting gradients moves them by 1e-3.
        let difference = largest(LOSS_COLUMNS.map(|at| (found[at] / expected[at] - 1.0).abs()));
        assert!(difference < 5e-4, "epoch {epoch}: {found:?}, not {expected:?}");
    }
}

#[track_caller]
fn assert_detections(scratch: &Scratch, weights: &str, expected: &str) {
    let flags = format!("detect --weights {weights} --source images --imgsz 96 --device cpu --json --nosave");
    let [found, expected] = [run(scratch, &flags).succeeded().stdout, scratch.read(expected)].map(|text| {
        let images = parse(&text)["images"].as_array().unwrap().clone();
        images.iter().flat_map(|image| image["detections"].as_array().unwrap().clone()).collect::<Vec<Value>>()
    });
    assert!(found.len() == expected.len() && !found.is_empty(), "{weights}: {found:?}");
    for (found, expected) in found.iter().zip(&expected) {
        let near = |key: &str, limit: f64| {
            let [found, expected] = [found, expected].map(|it| it.pointer(key).unwrap().as_f64().unwrap());
            (found - expected).abs() <= limit
        };
        // Corners are rounded to whole pixels.
        let boxed = (0..4).all(|side| near(&format!("/xyxy/{side}"), 1.0));
        let same = boxed && near("/confidence", 1e-4) && near("/class", 0.0) && found["name"] == expected["name"];
        assert!(same, "{weights}: {found}, not {expected}");
    }
}

#[test]
fn checkpoints_of_format_1_give_their_detections_also_once_converted() {
    let scratch = released();
    for name in ["best", "last"] {
        let (weights, expected) = (format!("run/weights/{name}.mpk"), format!("{name}_detections.json"));
        assert_detections(&scratch, &weights, &expected);
        run(&scratch, &format!("convert {weights} copy.mpk")).succeeded();
        assert_detections(&scratch, "copy.mpk", &expected);
    }
}

#[test]
fn a_checkpoint_of_format_1_is_exported_and_fine_tuned_whole() {
    let scratch = released();
    for file in ["model.onnx", "model.safetensors"] {
        run(&scratch, &format!("export --weights run/weights/last.mpk --output {file}")).succeeded();
    }
    let file = std::fs::read(scratch.path("model.safetensors")).unwrap();
    assert_eq!(safetensors::SafeTensors::deserialize(&file).unwrap().len(), ITEMS);
    let flags = "--weights run/weights/last.mpk --data data.yaml --imgsz 96 --epochs 1 --device cpu --noplots";
    let said = run(&scratch, flags).succeeded().stderr;
    assert!(said.contains(&format!("Transferred {ITEMS}/{ITEMS} items")), "{said}");
}

#[test]
fn a_run_stopped_within_an_epoch_ends_as_the_release_ended_it() {
    let scratch = released();
    let kept = scratch.table("run/results.csv").len();
    run(&scratch, "--resume run").succeeded();
    assert_same_course(&scratch.table("run/results.csv"), &scratch.table("finished_results.csv"), kept);
}

#[test]
fn a_runs_settings_and_hyperparameters_start_another() {
    let scratch = released();
    let short = "--data data.yaml --weights run/weights/best.mpk --cfg= --epochs 1 --device cpu --noplots";
    let read = |file: &str| serde_yaml::from_str::<Value>(&scratch.read(file)).unwrap();
    for (name, flags) in [("config", "--config run/opt.yaml"), ("hyp", "--hyp run/hyp.yaml --imgsz 96")] {
        run(&scratch, &format!("{flags} {short} --project again --name {name}")).succeeded();
        let found = read(&format!("again/{name}/hyp.yaml"));
        for (key, value) in read("run/hyp.yaml").as_object().unwrap() {
            assert_eq!(&found[key], value, "{flags}: {key}");
        }
    }
    assert_eq!(read("again/config/opt.yaml")["optimizer"], "AdamW");
}

#[test]
fn a_search_goes_on_from_its_generations() {
    let scratch = released();
    let before = scratch.table("search/evolve.csv");
    run(&scratch, "--resume search --evolve 3").succeeded();
    let after = scratch.table("search/evolve.csv");
    assert_eq!((before.len(), after.len()), (2, 3));
    assert!(after.iter().zip(&before).all(|(after, before)| after.starts_with(before)), "{after:?}");
}

#[test]
fn a_saved_device_is_still_chosen() {
    assert_eq!(parse(&run(&released(), "devices --json").succeeded().stdout)["saved"]["name"], "cpu");
}

#[test]
#[cfg_attr(not(has_shared), ignore = "needs ../shared")]
fn a_run_of_the_released_program_scores_and_resumes_as_it_did() {
    let scratch = copy_of(&shared("released/2183421/run"));
    run(&scratch, "val --weights weights/best.mpk --data shapes.yaml --imgsz 96 --device cpu --noplots").succeeded();
    let [found, expected] = ["runs/val/exp/metrics.json", "metrics.json"].map(|file| parse(&scratch.read(file)));
    for key in ["map50", "map50_95", "instances"] {
        assert!((found[key].as_f64().unwrap() - expected[key].as_f64().unwrap()).abs() < 1e-3, "{key}: {found}");
    }
    let expected = scratch.table("results.csv");
    std::fs::remove_file(scratch.path("results.csv")).unwrap();
    run(&scratch, "--resume weights/epoch28.mpk").succeeded();
    assert_same_course(&scratch.table("results.csv"), &expected, 29);
}
