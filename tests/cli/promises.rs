//! What release 0.1.0 promised: programs and scripts written against it keep working, and what it stored opens whole.
//!
//! These tests use only the program and the public library, and `tests/fixtures/released` holds what that release
//! wrote. When one fails, mend the program: neither the tests nor those files follow it.

mod flags;
mod library;
mod outputs;
mod stored;

use std::path::Path;

use serde_json::Value;

use crate::harness::{Outcome, Scratch};
use crate::support::fixture;

/// A scratch folder that holds a copy of `tests/fixtures/released`.
fn released() -> Scratch {
    copy_of(&fixture("released"))
}

fn copy_of(folder: &Path) -> Scratch {
    let scratch = Scratch::new();
    for entry in walkdir::WalkDir::new(folder).into_iter().map(Result::unwrap).filter(|it| it.file_type().is_file()) {
        let relative = entry.path().strip_prefix(folder).unwrap().to_str().unwrap();
        scratch.write(relative, std::fs::read(entry.path()).unwrap());
    }
    scratch
}

fn run(scratch: &Scratch, line: &str) -> Outcome {
    scratch.run(&line.split_whitespace().collect::<Vec<_>>())
}

#[track_caller]
fn parse(text: &str) -> Value {
    serde_json::from_str(text).unwrap_or_else(|error| panic!("{error} in:\n{text}"))
}
