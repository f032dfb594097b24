//! The names that datasets give their folders, and what in them is no part of the dataset.

use std::path::Path;

use crate::files::run_folder::is_run_folder;

pub const IMAGE_FOLDERS: [&str; 5] = ["images", "JPEGImages", "image", "imgs", "img"];
/// In order of preference, in any case.
pub const LABEL_FOLDERS: [&str; 9] =
    ["labels", "label", "annotations", "annotation", "ann", "txt", "xml", "xmls", "voc"];

/// Whether a search of `root` leaves this out: what macOS leaves on a foreign disk, a hidden folder, or the output of
/// a command that was started in the dataset's folder.
pub fn is_passed_over(root: &Path, path: &Path, is_folder: bool) -> bool {
    let name = path.file_name().unwrap_or_default().as_encoded_bytes();
    if !is_folder {
        return name.starts_with(b"._");
    }
    let in_runs = || path.strip_prefix(root).is_ok_and(|below| below.iter().any(|name| name == "runs"));
    name.starts_with(b".")
        || name == b"__MACOSX"
        || (is_run_folder(path) && (in_runs() || path.join("opt.yaml").exists()))
}
