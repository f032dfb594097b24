//! The library's modules import only downward, so there is no circle among them. docs/architecture.md has the table.

use std::fs;
use std::path::{Path, PathBuf};

/// From the top. A module may import those of later layers, and none of its own.
const LAYERS: [&[&str]; 11] = [
    &["cli"],
    &["train"],
    &["eval"],
    &["predict", "export"],
    &["compute", "checkpoint", "report"],
    &["families"],
    &["gpu"],
    &["tensor", "onnx", "data", "metrics", "device", "download"],
    &["net", "geometry", "files"],
    &["error"],
    // What tests share.
    &["support"],
];

/// The back ends know operations, and nothing of labels on disk, boxes or scores.
const BACK_ENDS: [&str; 3] = ["tensor", "gpu", "onnx"];
const DETECTION: [&str; 4] = ["families", "data", "metrics", "geometry"];

fn layer(module: &str) -> usize {
    let found = LAYERS.iter().position(|layer| layer.contains(&module));
    found.unwrap_or_else(|| {
        panic!("`{module}` is in no layer; add it to LAYERS, or import from the module that owns it")
    })
}

fn sources(path: PathBuf) -> Vec<PathBuf> {
    match path.is_dir() {
        true => fs::read_dir(path).unwrap().flat_map(|entry| sources(entry.unwrap().path())).collect(),
        false => Vec::from_iter(path.extension().is_some_and(|ending| ending == "rs").then_some(path)),
    }
}

/// The first name of each path that starts at the crate's root, also within `crate::{a::{b, c}, d}`.
fn imports(source: &str) -> Vec<&str> {
    let mut names = Vec::new();
    for rest in source.split("crate::").skip(1) {
        let (mut depth, mut starts) = (0, vec![usize::from(rest.starts_with('{'))]);
        for (at, letter) in rest.char_indices() {
            depth += i32::from(letter == '{') - i32::from(letter == '}');
            match (depth, letter) {
                (0, _) => break,
                (1, ',') => starts.push(at + 1),
                _ => {}
            }
        }
        let name =
            |start: usize| rest[start..].trim_start().split(|it: char| !it.is_alphanumeric() && it != '_').next();
        names.extend(starts.into_iter().filter_map(name).filter(|name| !name.is_empty()));
    }
    names
}

fn is_allowed(module: &str, import: &str) -> bool {
    let import = match import {
        "Error" | "ErrorKind" | "Result" => "error",
        "Detection" => "predict",
        other => other,
    };
    import == module || layer(import) > layer(module) && !(BACK_ENDS.contains(&module) && DETECTION.contains(&import))
}

#[test]
fn imports_go_only_downward() {
    let (mut seen, mut upward) = (0, Vec::new());
    for entry in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("src")).unwrap() {
        let path = entry.unwrap().path();
        let module = path.file_stem().unwrap().to_str().unwrap();
        for file in sources(path.clone()).into_iter().filter(|_| !["lib", "main"].contains(&module)) {
            for import in imports(&fs::read_to_string(&file).unwrap()) {
                seen += 1;
                upward.extend((!is_allowed(module, import)).then(|| format!("{} imports {import}", file.display())));
            }
        }
    }
    assert!(seen > 500 && upward.is_empty(), "of {seen} imports, these break the layers:\n{}", upward.join("\n"));
}

#[test]
fn grouped_imports_are_seen_and_upward_ones_refused() {
    assert_eq!(imports("use crate::{a::{b, c},\n d,\n};\nf(crate::e::g, h);"), ["a", "d", "e"]);
    let refused = [("train", "cli"), ("gpu", "families"), ("gpu", "data"), ("net", "files"), ("net", "Detection")];
    assert!(refused.iter().all(|(module, import)| !is_allowed(module, import)) && is_allowed("gpu", "net"));
}
