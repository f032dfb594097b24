//! Every flag, every abbreviation that named one flag alone, and the exit codes.

use std::collections::BTreeSet;

use super::{released, run};
use crate::harness::{Scratch, train};

#[derive(Clone)]
struct Flag {
    /// With their dashes. The first is the usual one.
    names: Vec<&'static str>,
    values: Vec<&'static str>,
}

#[derive(Clone)]
struct Command {
    /// The subcommand and the arguments that it cannot do without.
    start: &'static str,
    flags: Vec<Flag>,
}

/// The subcommands, and training without one.
fn commands() -> Vec<Command> {
    let mut commands = Vec::<Command>::new();
    let lines = include_str!("../../fixtures/released/flags.txt").lines();
    for line in lines.filter(|line| !line.is_empty() && !line.starts_with('#')) {
        if line.starts_with(' ') {
            let (names, values) = line.split_once(':').unwrap_or((line, "-"));
            let values = values.split('|').map(str::trim).map(|value| if value == "-" { "" } else { value });
            let flag = Flag { names: names.split_whitespace().collect(), values: values.collect() };
            commands.last_mut().unwrap().flags.push(flag);
        } else {
            commands.push(Command { start: line, flags: Vec::new() });
        }
    }
    commands.push(Command { start: "", ..commands[0].clone() });
    commands
}

impl Command {
    /// The names of `flag`, and each beginning of one that began no other flag of the release.
    fn spellings(&self, flag: &[&'static str]) -> BTreeSet<&'static str> {
        let built_in: &[&str] = if self.start.is_empty() { &["--help", "--version"] } else { &["--help"] };
        let all = self.flags.iter().flat_map(|other| &other.names).chain(built_in);
        let others: Vec<_> = all.filter(|name| !flag.contains(name)).collect();
        let beginnings = flag.iter().flat_map(|name| (3..name.len()).map(move |end| &name[..end]));
        let unique = beginnings.filter(|beginning| !others.iter().any(|other| other.starts_with(beginning)));
        unique.chain(flag.iter().copied()).collect()
    }
}

#[test]
fn every_flag_takes_the_values_that_it_took() {
    let scratch = Scratch::new();
    for Command { start, flags } in commands() {
        for (name, value) in flags.iter().flat_map(|flag| flag.values.iter().map(|value| (flag.names[0], value))) {
            let outcome = run(&scratch, &format!("{start} {name} {value} --help"));
            assert_eq!(outcome.code, Some(0), "{start} {name} {value}: {}", outcome.stderr);
        }
    }
    for shell in ["bash", "elvish", "fish", "powershell", "zsh"] {
        run(&scratch, &format!("completions {shell}")).succeeded();
    }
    // `--help` does not excuse what stands before it.
    run(&scratch, "--optimizer Eve --help").failed(2, &["Eve"]);
    run(&scratch, "val --epochs 3 --help").failed(2, &["--epochs"]);
}

/// A new flag breaks this if it begins as an old one does. Name it otherwise, or give the old one the alias.
#[test]
fn every_abbreviation_still_means_its_flag() {
    let (scratch, mut tried) = (Scratch::new(), BTreeSet::new());
    for command in commands() {
        let start = command.start;
        for Flag { names, values } in &command.flags {
            // The usage line under the complaint names the flags that were understood before the unknown one.
            let complaint = |name: &str| {
                run(&scratch, &format!("{start} {name} {} --unknown", values[0])).failed(2, &["'--unknown'"]).stderr
            };
            let expected = complaint(names[0]);
            for spelling in command.spellings(names) {
                assert_eq!(complaint(spelling), expected, "{start} {spelling}");
                tried.insert(spelling);
            }
        }
        for help in command.spellings(&["--help"]).into_iter().chain(["-h"]) {
            assert!(run(&scratch, &format!("{start} {help}")).succeeded().stdout.contains("Usage:"), "{start} {help}");
        }
    }
    for version in commands().pop().unwrap().spellings(&["--version"]).into_iter().chain(["-V"]) {
        assert_eq!(run(&scratch, version).succeeded().stdout.trim(), concat!("yolotrain ", env!("CARGO_PKG_VERSION")));
    }
    // Those that people type, which shows that the list above is the right one.
    for spelling in ["--img", "--batch", "--epoch", "--weight", "--conf", "--iou", "--opt", "--exist", "--agnostic"] {
        assert!(tried.contains(spelling), "{spelling}");
    }
}

#[test]
fn the_last_of_a_repeated_flag_wins_and_the_defaults_stand() {
    let scratch = Scratch::with_dataset();
    scratch.run(&train(&["--epochs", "9", "--epoch=1", "--noplots"])).succeeded();
    let settings = |text: &str| serde_yaml::from_str::<serde_json::Value>(text).unwrap();
    let found = settings(&scratch.read("runs/train/exp/opt.yaml"));
    for (name, value) in settings(include_str!("../../fixtures/released/defaults.yaml")).as_object().unwrap() {
        match value.as_object() {
            Some(hyp) => hyp.iter().for_each(|(key, value)| assert_eq!(&found[name][key], value, "{name}.{key}")),
            None => assert_eq!(found.get(name), Some(value), "{name}"),
        }
    }
}

/// `interruptions.rs` holds Ctrl-C to 130.
#[test]
fn bad_input_exits_2_and_a_failure_on_the_way_exits_1() {
    let scratch = released();
    for line in [
        "--no-such-flag",
        "--data missing.yaml",
        "train --resume missing",
        "val --weights missing.mpk --data data.yaml --device cpu",
        "detect --weights run/weights/best.mpk --source missing.jpg --device cpu",
        "export --weights data.yaml",
        "convert missing.pt",
        "check --data missing.yaml",
        "download yolov5n --offline",
        "devices --use no-such-device",
        "doctor --device cpu",
        "bench --cfg missing.yaml",
        "completions no-such-shell",
    ] {
        assert_eq!(run(&scratch, line).code, Some(2), "{line}");
    }
    scratch.write("wild.yaml", "lr0: 1e38\nwarmup_bias_lr: 1e38\n");
    let wild = "--data data.yaml --weights run/weights/best.mpk --imgsz 64 --epochs 6 --hyp wild.yaml --device cpu";
    run(&scratch, &format!("{wild} --noplots")).failed(1, &["diverged"]);
}

#[test]
#[cfg_attr(not(has_shared), ignore = "needs ../shared")]
fn the_list_has_every_flag_that_the_released_program_printed() {
    let printed = std::fs::read_to_string(crate::support::shared("released/2183421/interface.json")).unwrap();
    let printed = super::parse(&printed);
    for Command { start, flags } in commands().iter().filter(|command| !command.start.is_empty()) {
        let theirs = printed[start.split(' ').next().unwrap()].as_array().unwrap();
        for name in theirs.iter().filter(|name| *name != "--help") {
            assert!(flags.iter().any(|flag| name == flag.names[0]), "{start} {name}");
        }
    }
}
