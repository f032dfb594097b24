//! Training from the command line: the run folder, bad input, resuming, searching and the library's callback.

use crate::devices::adapter;
use crate::harness::{Outcome, Scratch, train};
use crate::support::{fixture, shared};

const RESULTS: &str = "runs/train/exp/results.csv";
const LAST: &str = "runs/train/exp/weights/last.mpk";

fn map50(scratch: &Scratch, run: &str) -> f64 {
    let metrics: serde_json::Value = serde_json::from_str(&scratch.read(&format!("{run}/metrics.json"))).unwrap();
    metrics["map50"].as_f64().unwrap()
}

#[test]
fn the_demonstration_learns_and_val_agrees_with_its_report() {
    let scratch = Scratch::new();
    let stderr = Outcome::of(scratch.command(&[]).env_remove("XDG_RUNTIME_DIR")).succeeded().stderr;
    assert!(!stderr.contains("error"), "{stderr}");
    assert!(stderr.contains("First step done") && stderr.contains("--data path/to/photos"), "{stderr}");
    assert!(map50(&scratch, "runs/train/demo") > 0.8, "{stderr}");

    let printed = stderr.lines().find_map(|line| line.strip_prefix("  yolotrain val ")).unwrap();
    scratch.run(&format!("val {printed} --device cpu --noplots").split(' ').collect::<Vec<_>>()).succeeded();
    assert_eq!(map50(&scratch, "runs/val/exp"), map50(&scratch, "runs/train/demo"));
}

#[test]
fn a_file_that_pytorch_saved_is_converted_and_fine_tuned() {
    let scratch = Scratch::with_dataset();
    scratch.write("mine.pt", std::fs::read(fixture("yolov5/weights.pt")).unwrap());
    assert!(scratch.run(&["convert", "mine.pt"]).succeeded().stdout.contains("3 classes, 127 items"));
    for weights in ["mine.pt", "mine.mpk"] {
        let flags = ["--weights", weights, "--cfg", "", "--epochs", "1", "--noplots", "--name", weights];
        let stderr = scratch.run(&train(&flags)).succeeded().stderr;
        assert!(stderr.contains("Transferred 127/127 items"), "{stderr}");
    }
    assert_eq!(scratch.loss_difference("mine.pt", "mine.mpk", 1), 0.0);
}

#[test]
#[cfg_attr(not(has_shared), ignore = "needs ../shared")]
fn pretrained_weights_are_transferred_to_other_classes() {
    let weights = shared("weights/yolov5n.pt");
    let (scratch, missing) = (Scratch::with_dataset(), weights.with_extension("mpk"));
    let flags = ["--weights", missing.to_str().unwrap(), "--cfg", "", "--epochs", "1", "--noplots", "--save-json"];
    let stderr = scratch.run(&train(&flags)).succeeded().stderr;
    assert!(stderr.contains("Transferred 343/349 items") && stderr.contains("within the warm-up"), "{stderr}");
    assert!(scratch.read("runs/train/exp/best_predictions.json").starts_with('['));
}

#[test]
#[cfg_attr(not(has_adapter), ignore = "needs a GPU or a software adapter")]
fn a_run_through_wgpu_follows_the_cpu_and_each_resumes_the_other() {
    let scratch = Scratch::with_dataset();
    let adapter = adapter(&scratch, "adapter", |_| true);
    let index = adapter["index"].to_string();
    let (on_gpu, on_cpu) = (["--device", &index, "--no-amp", "--val-device", "gpu"], ["--device", "cpu"]);
    for (name, first, then) in [("gpu", &on_gpu[..], &on_cpu[..]), ("cpu", &on_cpu[..], &on_gpu[..])] {
        let stderr = scratch.run(&train(&[first, &["--noplots", "--name", name]].concat())).succeeded().stderr;
        assert_eq!(stderr.contains(adapter["name"].as_str().unwrap()), name == "gpu", "{stderr}");
        scratch.run(&[then, &["--resume", "--epochs", "3"]].concat()).succeeded();
    }
    let difference = scratch.loss_difference("gpu", "cpu", 3);
    assert!(difference < 1e-3, "{difference}");
}

#[test]
fn bad_input_exits_2_before_a_folder_is_made() {
    let scratch = Scratch::with_dataset();
    scratch.write("my.yaml", "lr0: 0.1\nmosaik: 0\n");
    scratch.write("count.yaml", "anchors: 3\n");
    let cases: [(&[&str], &str); 11] = [
        (&["--data", "nowhere.yaml"], "nowhere.yaml"),
        (&["--weights", "nowhere.mpk"], "nowhere.pt"),
        (&["--cfg", "nowhere.yaml"], "yolov5s"),
        (&["--hyp", "my.yaml"], "my.yaml:2: `mosaik`"),
        (&["--hyp", "count.yaml"], "--noautoanchor"),
        (&["--config", "my.yaml"], "my.yaml:1"),
        (&["--epochs", "0"], "--epochs"),
        (&["--batch-size", "-2"], "--batch-size"),
        (&["--freeze", "3", "15"], "0 to 14"),
        (&["--project", "my.yaml"], "--project"),
        (&["--resume"], "no run to resume"),
    ];
    for (flags, part) in cases {
        scratch.run(&train(flags)).failed(2, &[part]);
    }
    assert!(!scratch.path("runs").exists());
}

#[test]
fn config_reruns_a_run_and_cloud_flags_only_warn() {
    let scratch = Scratch::with_dataset();
    let flags = ["--noplots", "--hyp", "med", "--seed", "3", "--img", "50", "--entity", "me", "--upload_dataset"];
    let stderr = scratch.run(&train(&flags)).succeeded().stderr;
    for part in ["--entity is ignored: follow", "--upload_dataset is ignored", "--imgsz 50 becomes 64"] {
        assert!(stderr.contains(part), "{stderr}");
    }
    assert!(scratch.read("runs/train/exp/hyp.yaml").contains("mixup: 0.1"));
    scratch
        .run(&["train", "--config", "runs/train/exp/opt.yaml", "--val-device", "flex", "--name", "again"])
        .succeeded();
    let losses = |table: &str| scratch.table(table).iter().map(|row| row[..4].to_vec()).collect::<Vec<_>>();
    assert!(losses(RESULTS).len() == 2 && losses("runs/train/again/results.csv") == losses(RESULTS));
}

#[test]
fn images_are_cached_unless_that_is_turned_off() {
    let scratch = Scratch::with_dataset();
    let run = |flags: &[&str]| {
        let stderr = scratch.run(&train(&[&["--noplots", "--exist-ok"], flags].concat())).succeeded().stderr;
        (stderr.matches("in memory as they are read").count(), scratch.read(RESULTS))
    };
    let (notices, results) = run(&[]);
    assert_eq!(notices, 1);
    assert_eq!(run(&["--cache", "none"]), (0, results));
    assert!(scratch.read("runs/train/exp/opt.yaml").contains("cache: off"));
}

#[test]
fn a_run_stuck_at_zero_says_why_that_may_be() {
    let scratch = Scratch::with_dataset();
    scratch.write("still.yaml", "lr0: 0\nwarmup_bias_lr: 0\n");
    scratch.write("other/labels/0.txt", "2 0.5 0.5 0.02 0.02\n");
    scratch.write("other/images/0.png", std::fs::read(scratch.path("set/images/0.png")).unwrap());
    scratch.write("set/data.yaml", "train: images\nval: ../other/images\nnames: [a, b, c]\n");
    let stderr = scratch.run(&train(&["--noplots", "--hyp", "still.yaml"])).succeeded().stderr;
    assert!(stderr.contains("mAP is still 0") && stderr.contains("yolotrain check"), "{stderr}");
}

#[test]
fn a_rate_that_diverges_ends_without_success() {
    let scratch = Scratch::with_dataset();
    scratch.write("wild.yaml", "lr0: 1e38\nwarmup_bias_lr: 1e38\n");
    scratch.run(&train(&["--noplots", "--hyp", "wild.yaml"])).failed(1, &["rolling back", "diverged", "lower lr0"]);
    scratch.run(&["--resume", "--hyp", "low"]).succeeded();
}

#[test]
fn resume_takes_the_newest_run_wherever_it_has_moved() {
    let scratch = Scratch::with_dataset();
    scratch.run(&train(&["--noplots", "--name", "older"])).succeeded();
    scratch.run(&train(&["--noplots"])).succeeded();
    let finished = scratch.run(&["--resume"]).succeeded().stderr;
    assert!(finished.contains("exp") && finished.contains("already finished") && finished.contains("--epochs"));
    scratch.run(&["--resume", "runs/train/exp/weights/best.mpk"]).failed(2, &["best.mpk", "--weights"]);

    std::fs::copy(scratch.path(LAST), scratch.path("last.mpk")).unwrap();
    std::fs::rename(scratch.path("runs/train/exp"), scratch.path("moved run")).unwrap();
    let stderr = scratch.run(&["--resume", "moved run", "--epochs", "3", "--seed", "9"]).succeeded().stderr;
    assert!(stderr.contains("--seed is ignored") && scratch.table("moved run/results.csv").len() == 3, "{stderr}");

    std::fs::rename(scratch.path("set"), scratch.path("moved set")).unwrap();
    let alone = ["--resume", "last.mpk", "--epochs", "3"];
    scratch.run(&alone).failed(2, &["data.yaml", "--data"]);
    scratch.run(&[&alone[..], &["--data", "moved set/data.yaml", "--device", "cpu"]].concat()).succeeded();
    assert_eq!(scratch.read(RESULTS), scratch.read("moved run/results.csv"));
}

#[test]
fn a_damaged_checkpoint_names_one_that_resumes_the_run() {
    let scratch = Scratch::with_dataset();
    scratch.run(&train(&["--noplots", "--save-period", "2"])).succeeded();
    let (results, mut bytes) = (scratch.read(RESULTS), std::fs::read(scratch.path(LAST)).unwrap());
    bytes[100_000] ^= 1;
    scratch.write(LAST, bytes);
    scratch.run(&["--resume"]).failed(2, &["last.mpk", "damaged", "epoch0.mpk (for --resume)"]);
    scratch.run(&["--resume", "runs/train/exp/weights/epoch0.mpk"]).succeeded();
    assert!(scratch.read(RESULTS) == results && !scratch.path("runs/train/exp2").exists());
}

#[test]
fn a_resumed_search_equals_an_unbroken_one() {
    let scratch = Scratch::with_dataset();
    scratch.run(&train(&["--epochs", "1", "--evolve", "3", "--name", "whole", "--noplots"])).succeeded();
    scratch.run(&train(&["--epochs", "1", "--evolve", "2"])).succeeded();
    let stderr = scratch.run(&["--resume", "--evolve", "3"]).succeeded().stderr;
    assert!(stderr.contains("Generation 3/3") && !stderr.contains("Generation 2/3"), "{stderr}");

    let table = scratch.table("runs/evolve/exp/evolve.csv");
    assert_eq!(table, scratch.table("runs/evolve/whole/evolve.csv"));
    assert!(table.len() == 3 && table[0][7] == 0.01 && table[1][7..] != table[0][7..], "{table:?}");
    assert!(scratch.path("runs/evolve/exp/evolve.png").is_file());
    scratch.run(&train(&["--noplots", "--hyp", "runs/evolve/exp/hyp_evolve.yaml"])).succeeded();
}

#[test]
#[cfg(not(feature = "mpi"))]
fn several_ranks_without_mpi_are_refused_with_the_way_to_build_it() {
    let scratch = Scratch::with_dataset();
    let mut rank = scratch.command(&train(&[]));
    rank.env("OMPI_COMM_WORLD_RANK", "1").env("OMPI_COMM_WORLD_SIZE", "2");
    Outcome::of(&mut rank).failed(2, &["--features mpi"]);
    scratch.run(&train(&["--device", "0,1"])).failed(2, &["--features mpi", "mpirun -n 2 yolotrain --data"]);
}

#[test]
fn completions_know_the_flags() {
    for shell in ["bash", "zsh", "fish", "powershell"] {
        let Outcome { stdout, .. } = Scratch::new().run(&["completions", shell]).succeeded();
        assert!(stdout.contains("close-mosaic") && stdout.contains("detect"), "{shell}");
    }
}
