//! What `detect` and `val` write: whole, under names of its own, and never over a dataset.

use serde_json::Value;

use crate::harness::{Outcome, Scratch, train};

pub const BEST: &str = "runs/train/exp/weights/best.mpk";

/// A dataset, and a model that has trained on it for a moment.
pub fn with_model() -> Scratch {
    let scratch = Scratch::with_dataset();
    scratch.run(&train(&["--noplots", "--epochs", "1"])).succeeded();
    scratch
}

/// At this confidence every image has detections.
pub fn detect(scratch: &Scratch, flags: &str) -> Outcome {
    let usual = format!("detect --weights {BEST} --device cpu --imgsz 64 --conf-thres 0 --max-det 2 {flags}");
    scratch.run(&usual.split_whitespace().collect::<Vec<_>>())
}

pub fn json(outcome: &Outcome) -> Value {
    serde_json::from_str(&outcome.stdout).unwrap()
}

fn copy_image(scratch: &Scratch, to: &str) {
    scratch.write(to, std::fs::read(scratch.path("set/images/0.png")).unwrap());
}

#[test]
fn a_datasets_labels_stay_and_an_earlier_runs_are_replaced_with_a_word() {
    let scratch = with_model();
    let (label, into_the_set) = (scratch.read("set/labels/0.txt"), "--project . --name set --exist-ok --save-txt");
    for confidence in ["0", "1"] {
        let flags = format!("--source set/images --nosave {into_the_set} --conf-thres {confidence}");
        let stderr = detect(&scratch, &flags).succeeded().stderr;
        assert!(stderr.contains("6 label files") && stderr.contains("kept as they are"), "{stderr}");
    }
    let val = format!("val --weights {BEST} --data set/data.yaml --imgsz 64 --device cpu --noplots {into_the_set}");
    scratch.run(&val.split(' ').collect::<Vec<_>>()).succeeded();
    assert_eq!(scratch.read("set/labels/0.txt"), label);

    detect(&scratch, "--source set/images --save-txt").succeeded();
    let stderr = detect(&scratch, "--source set/images --save-txt --exist-ok --max-det 1").succeeded().stderr;
    for part in ["replaced 6 label files", "replaced 6 pictures", "--max-det 1 cut off detections in 6 of 6"] {
        assert!(stderr.contains(part), "{stderr}");
    }
    assert_eq!(scratch.read("runs/detect/exp/labels/0.txt").lines().count(), 1);
}

#[test]
fn one_result_that_cannot_be_saved_costs_no_other() {
    let scratch = with_model();
    // Windows limits the whole path.
    let long = "m".repeat(if cfg!(windows) { 9 } else { 251 });
    ["a", &long, "z"].iter().for_each(|stem| copy_image(&scratch, &format!("in/{stem}.png")));
    std::fs::create_dir_all(scratch.path("runs/detect/exp/a.png")).unwrap();
    let found = json(&detect(&scratch, "--source in --exist-ok --save-crop --json").succeeded());
    assert_eq!(found["images"].as_array().unwrap().len(), 3);
    assert!(matches!(&found["skipped"].as_array().unwrap()[..], [only] if only.to_string().contains("a.png")));
    let crops = walkdir::WalkDir::new(scratch.path("runs/detect/exp/crops")).min_depth(2);
    assert_eq!(crops.into_iter().count(), 6);
    detect(&scratch, "--source in/a.png --exist-ok").failed(1, &["a.png: cannot write it"]);
}

/// Makes a file with the installed ffmpeg, from 20 frames of a test picture at 10 a second.
pub fn film(scratch: &Scratch, flags: &str, name: &str) -> Vec<u8> {
    let mut ffmpeg = std::process::Command::new("ffmpeg");
    ffmpeg.args(format!("-v error -f lavfi -i testsrc=s=64x64:r=10:d=2 -g 2 {flags}").split_whitespace());
    let status = ffmpeg.arg(scratch.path(name)).status().unwrap_or_else(|_| crate::support::lacking("ffmpeg"));
    assert!(status.success());
    std::fs::read(scratch.path(name)).unwrap()
}

#[test]
#[cfg_attr(not(has_ffmpeg), ignore = "needs ffmpeg")]
fn half_a_video_gives_its_frames_and_says_that_it_is_cut_off() {
    let scratch = with_model();
    for (name, flags) in [("a.mp4", "-movflags faststart"), ("a.mkv", ""), ("a.avi", ""), ("a.gif", "")] {
        let whole = film(&scratch, flags, name);
        scratch.write(&format!("cut-{name}"), &whole[..whole.len() * 2 / 3]);
        for (source, is_cut) in [(name.to_owned(), false), (format!("cut-{name}"), true)] {
            let found = json(&detect(&scratch, &format!("--source {source} --nosave --json")).succeeded());
            assert_eq!(found["images"].as_array().unwrap().len() < 20, is_cut, "{source}");
            assert_eq!(found["skipped"].to_string().contains("cut off or damaged"), is_cut, "{source}");
        }
    }
}

#[test]
#[cfg_attr(not(has_ffmpeg), ignore = "needs ffmpeg")]
fn each_frame_of_an_uneven_video_comes_once_and_under_a_name_of_its_own() {
    let scratch = with_model();
    copy_image(&scratch, "in/a_1.png");
    film(&scratch, "-vf select='lt(n,5)+eq(n,19)'", "in/a.mkv");
    let found = json(&detect(&scratch, "--source in --save-txt --json").succeeded());
    assert_eq!((found["images"].as_array().unwrap().len(), found["skipped"].to_string()), (7, "[]".into()));
    assert_eq!(scratch.path("runs/detect/exp/labels").read_dir().unwrap().count(), 7);
    let drawn = json(&detect(&scratch, "--source runs/detect/exp/a.mp4 --nosave --json").succeeded());
    assert_eq!(drawn["images"].as_array().unwrap().len(), 6);
}

#[test]
fn a_closed_pipe_fails_only_json_and_nothing_panics() {
    let scratch = with_model();
    let cases = [
        (format!("export --weights {BEST} --imgsz 64"), 0),
        (format!("convert {BEST} a.mpk"), 0),
        ("check --data set/data.yaml".into(), 0),
        ("check --data set/data.yaml --json".into(), 1),
        (format!("detect --weights {BEST} --source set/images --imgsz 64 --device cpu --nosave --json"), 1),
    ];
    for (line, code) in cases {
        let mut command = scratch.command(&line.split(' ').collect::<Vec<_>>());
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        assert_eq!(Outcome::of(command.stdout(writer)).code, Some(code), "{line}");
        #[cfg(target_os = "linux")]
        Outcome::of(command.stdout(std::fs::File::create("/dev/full").unwrap())).failed(1, &["cannot print"]);
    }
}
