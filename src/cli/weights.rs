//! From a `--weights` argument to a file.

use std::path::{Path, PathBuf};

use crate::checkpoint;
use crate::download::{self, Network};
use crate::error::{Error, Result};
use crate::files::folders;

/// The file itself; else, for `X.mpk`, `X.pt` beside it; else, for a release's name, its download, converted once.
pub fn find(argument: &Path, network: &Network) -> Result<PathBuf> {
    let extension = argument.extension().unwrap_or_default().to_ascii_lowercase();
    let mut candidates = vec![argument.to_path_buf()];
    match extension.to_str() {
        Some("mpk") => candidates.push(argument.with_extension("pt")),
        // YOLOv5's command lines say `best.pt`, where our runs have `best.mpk`.
        Some("pt") => candidates.push(argument.with_extension("mpk")),
        Some("") => candidates.extend(["mpk", "pt"].map(|extension| argument.with_extension(extension))),
        _ => (),
    }
    if let Some(found) = candidates.iter().find(|candidate| candidate.is_file()) {
        if found != argument {
            tracing::info!("{} is missing; using {}", argument.display(), found.display());
        }
        return Ok(found.clone());
    }
    let stem = argument.file_stem().unwrap_or_default().to_string_lossy();
    if candidates.len() > 1 && download::is_release(&stem) {
        if argument.parent().is_some_and(|folder| !folder.as_os_str().is_empty()) {
            tracing::warn!(
                "{} is missing; using the release {stem} instead, which was trained on COCO",
                argument.display()
            );
        }
        return release(&stem, network);
    }
    let tried: Vec<_> = candidates.iter().map(|candidate| candidate.display().to_string()).collect();
    Err(Error::input(format!(
        "{}: no such weights file (tried {}); give a .mpk or .pt file, such as a run's weights/best.mpk, or the name \
         of a release, such as yolov5s.mpk",
        argument.display(),
        tried.join(", ")
    )))
}

fn release(name: &str, network: &Network) -> Result<PathBuf> {
    let converted = folders::cache_dir().join("weights").join(format!("{name}.mpk"));
    // A cached file that no longer loads is simply made again.
    if converted.is_file() && checkpoint::load(&converted).is_ok() {
        return Ok(converted);
    }
    let original = super::download::release_weights(name, network)?;
    match checkpoint::load(&original)?.save(&converted) {
        Ok(()) => Ok(converted),
        Err(error) => {
            tracing::warn!("{error}; using {} as it is", original.display());
            Ok(original)
        }
    }
}
