//! `detect` on sources that do not end by themselves: standard input, a stream on the loopback address, and a camera
//! that a script stands in for.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::{Command, Stdio};

use serde_json::Value;

use crate::harness::{Outcome, Scratch};
use crate::outputs::{film, json};
use crate::trained::{Shape, picture, with_released_model};

fn detect(scratch: &Scratch, flags: &str) -> Command {
    let line = format!("detect --weights n.mpk --device cpu --imgsz 96 {flags}");
    scratch.command(&line.split(' ').collect::<Vec<_>>())
}

fn frame_numbers(found: &Value) -> Vec<u64> {
    found["images"].as_array().unwrap().iter().map(|entry| entry["frame"].as_u64().unwrap()).collect()
}

#[test]
fn each_path_on_standard_input_is_answered_before_the_next_is_read() {
    let scratch = with_released_model();
    picture(&[(Shape::Square, [50, 40, 110])]).0.save(scratch.path("a b.png")).unwrap();
    let mut command = detect(&scratch, "--source - --save-txt");
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let (mut questions, mut answers) =
        (child.stdin.take().unwrap(), BufReader::new(child.stdout.take().unwrap()).lines());
    let mut ask = |line: &str| {
        questions.write_all(line.as_bytes()).unwrap();
        serde_json::from_str::<Value>(&answers.next().unwrap().unwrap()).unwrap()
    };
    let first = ask("a b.png\n");
    assert_eq!((&first["path"], &first["detections"][0]["name"]), (&"a b.png".into(), &"square".into()));
    for bad in ["gone.png\n", "\n", "runs/detect/exp/a b.png\n"] {
        assert!(ask(bad)["error"].is_string(), "{bad}");
    }
    assert_eq!(ask("\u{feff}\"a b.png\"\r\n"), first);
    drop(questions);
    assert!(answers.next().is_none() && child.wait().unwrap().success());
    assert_eq!(scratch.path("runs/detect/exp/labels").read_dir().unwrap().count(), 2);
}

#[test]
#[cfg_attr(not(has_ffmpeg), ignore = "needs ffmpeg")]
fn a_stream_that_is_too_fast_loses_frames_but_not_its_last() {
    let scratch = with_released_model();
    let bytes = film(&scratch, "-vf fps=250 -f nut", "fast.nut");
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("tcp://{}", server.local_addr().unwrap());
    std::thread::spawn(move || server.accept().unwrap().0.write_all(&bytes));
    // At this size a frame takes far longer than its decoding.
    let found =
        json(&Outcome::of(&mut detect(&scratch, &format!("--source {address} --imgsz 640 --json"))).succeeded());
    let numbers = frame_numbers(&found);
    assert!(numbers.len() < 400 && numbers.is_sorted() && numbers[numbers.len() - 1] >= 475, "{numbers:?}");
    assert_eq!(found["images"][0]["path"], address);
    Outcome::of(&mut detect(&scratch, "--source runs/detect/exp/stream.mp4 --nosave")).succeeded();
}

#[test]
#[cfg_attr(not(has_ffmpeg), ignore = "needs ffmpeg")]
fn a_stream_that_cannot_be_read_is_named_without_its_password() {
    let scratch = with_released_model();
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let place = server.local_addr().unwrap();
    std::thread::spawn(move || server.incoming().for_each(drop));
    let mut command = detect(&scratch, &format!("--source rtsp://admin:hunter2@{place}/a --nosave"));
    let outcome = Outcome::of(&mut command).failed(2, &[&format!("rtsp://{place}/a: ffmpeg cannot read it")]);
    assert!(!outcome.stderr.contains("hunter2"), "{}", outcome.stderr);
}

/// Scripts in the place of ffmpeg and ffplay. The camera sends one frame, and then does what `afterwards` says.
#[cfg(target_os = "linux")]
fn camera(scratch: &Scratch, afterwards: &str, flags: &str) -> Command {
    let ffmpeg = format!(
        "#!/bin/sh\ncase \"$*\" in\n*'-i /dev/video3'*) printf 'P6\\n2 1\\n255\\nframe1'; {afterwards} ;;\n\
         *rawvideo*) cat > frames; echo whole >> frames ;;\nesac"
    );
    for (name, script) in [("ffmpeg", ffmpeg.as_str()), ("ffplay", "#!/bin/sh\nexec cat > shown")] {
        // Written by a child: a file that this process had open could still be busy in another test's fork.
        let mut install = Command::new("sh");
        install.args(["-c", r#"printf %s "$1" > "$2" && chmod +x "$2""#, "sh", script]).arg(scratch.path(name));
        Outcome::of(&mut install).succeeded();
    }
    let mut command = detect(scratch, &format!("--source 3 --json --conf-thres 0.99 {flags}"));
    command.env("YOLOTRAIN_FFMPEG", scratch.path("ffmpeg"));
    command
}

#[test]
#[cfg(target_os = "linux")]
fn a_camera_is_shown_until_a_signal_and_its_results_are_whole() {
    let scratch = with_released_model();
    let mut command = camera(&scratch, "exec sleep 60", "--view-img");
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    while !std::fs::read(scratch.path("shown")).is_ok_and(|shown| shown == b"P6\n2 1\n255\nframe1") {
        assert!(child.try_wait().unwrap().is_none());
        std::thread::sleep(std::time::Duration::from_millis(5));
    }
    crate::running::signal("TERM", child.id());
    let output = child.wait_with_output().unwrap();
    assert_eq!(frame_numbers(&serde_json::from_slice(&output.stdout).unwrap()), [1]);
    assert_eq!((output.status.code(), scratch.read("frames").as_str()), (Some(0), "frame1whole\n"));
}

#[test]
#[cfg(target_os = "linux")]
fn a_camera_that_breaks_off_keeps_its_frames_and_fails() {
    let scratch = with_released_model();
    let mut command = camera(&scratch, "echo '[error] No such device' >&2; exit 1", "--nosave");
    let found = json(&Outcome::of(&mut command).failed(1, &["camera 3: it broke off: No such device"]));
    assert_eq!((frame_numbers(&found), found["skipped"].as_array().unwrap().len()), (vec![1], 1));
}
