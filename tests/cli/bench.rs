//! `bench`: what it reports and saves. No test looks at how long anything took.

use serde_json::Value;

use crate::devices::adapter;
use crate::harness::{Outcome, Scratch};

const SMALL: [&str; 7] = ["bench", "--cfg", "one.yaml", "--imgsz", "64", "--batch-size", "1"];

fn with_model() -> Scratch {
    let scratch = Scratch::with_dataset();
    let layers = "backbone: [[-1, 1, Conv, [8, 3, 2]]]\nhead: [[[0], 1, Detect, [nc, anchors]]]";
    scratch.write("one.yaml", format!("nc: 1\ndepth_multiple: 1\nwidth_multiple: 1\nanchors: [[4, 4]]\n{layers}\n"));
    scratch
}

fn report(scratch: &Scratch, more: &[&str]) -> Value {
    serde_json::from_str(&scratch.run(&[&SMALL[..], &["--json"], more].concat()).succeeded().stdout).unwrap()
}

#[test]
fn without_a_gpu_it_times_the_loader_and_cpu_inference_and_cannot_tune() {
    let scratch = with_model();
    let report = report(&scratch, &["--device", "cpu", "--data", "set/data.yaml"]);
    assert!(report["step"].is_null());
    assert!(report["loader"]["images_per_second"].as_f64().unwrap() > 0.0);
    assert!(report["cached_loader"]["images_per_second"].as_f64().unwrap() > 0.0);
    assert_eq!(report["cpu_inference"]["passed"], true);
    scratch.run(&[&SMALL[..], &["--device", "cpu", "--tune"]].concat()).failed(2, &["--tune needs a GPU"]);
}

#[test]
#[cfg_attr(not(has_adapter), ignore = "needs a GPU or a software adapter")]
fn tuning_saves_the_fastest_tiles_and_later_runs_use_them() {
    let scratch = with_model();
    let adapter = adapter(&scratch, "adapter", |_| true);
    let index = adapter["index"].to_string();
    let on_gpu = ["--device", &index, "--no-amp", "--only", "step,layers"];
    let tuned = report(&scratch, &[&on_gpu[..], &["--tune"]].concat());
    let later = report(&scratch, &on_gpu);
    let [searches, layers] = [&tuned["tuning"], &later["layers"]].map(|list| list.as_array().unwrap());
    // The stem has no data gradient.
    assert_eq!([searches.len(), layers.len()], [5, 5]);
    for (search, layer) in searches.iter().zip(layers) {
        assert_eq!([&layer["name"], &layer["tile"]], [&search["name"], &search["trials"][0][0]]);
        assert_eq!(layer["passed"], true);
    }
    let phases = later["phases"].as_array().unwrap().iter().filter(|phase| phase["name"] != "update");
    assert_eq!(phases.map(|phase| phase["launches"].as_u64().unwrap()).sum::<u64>(), later["step"]["launches"]);
}

#[test]
#[cfg_attr(not(has_adapter), ignore = "needs a GPU or a software adapter")]
fn more_repeats_move_fewer_bytes_and_a_setting_that_is_no_number_is_refused() {
    let scratch = with_model();
    let index = adapter(&scratch, "adapter", |_| true)["index"].to_string();
    let arguments = [&SMALL[..], &["--device", &index, "--no-amp", "--only", "step", "--json"]].concat();
    let run = |repeats: &str| Outcome::of(scratch.command(&arguments).env("YOLOTRAIN_REPEATS", repeats));
    let [few, many] =
        ["0", "18"].map(|it| serde_json::from_str::<Value>(&run(it).succeeded().stdout).unwrap()["step"].take());
    assert_eq!([&few["repeats"], &many["repeats"]], [0, 18]);
    assert!(many["bytes_moved"].as_u64().unwrap() < few["bytes_moved"].as_u64().unwrap());
    run("-1").failed(2, &["YOLOTRAIN_REPEATS is `-1`", "0 to 255"]);
}
