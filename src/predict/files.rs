//! Result files that validation and detection write alike: their names, and detections as label rows.

use std::collections::{HashMap, HashSet};
use std::fmt::Write;
use std::path::Path;

use crate::error::{Error, Result};
use crate::geometry::{Detection, Original, Size};

/// A different file stem for each path. Repeats, in any case, get `_2`, `_3` ..., so that no result replaces another.
pub fn distinct_stems<'a>(paths: impl Iterator<Item = &'a Path>) -> Vec<String> {
    let stems: Vec<String> = paths.map(|path| path.file_stem().unwrap_or_default().to_string_lossy().into()).collect();
    let own: HashSet<String> = stems.iter().map(|stem| stem.to_lowercase()).collect();
    let mut last_numbers: HashMap<String, usize> = HashMap::new();
    let distinct = |stem: String| {
        let key = stem.to_lowercase();
        let number = last_numbers.entry(key.clone()).or_default();
        *number += 1;
        if *number == 1 {
            return stem;
        }
        while own.contains(&format!("{key}_{number}")) {
            *number += 1;
        }
        format!("{stem}_{number}")
    };
    stems.into_iter().map(distinct).collect()
}

/// Writes a file, making its folder if need be.
pub fn write_file(path: &Path, contents: &[u8]) -> Result<()> {
    let written = path.parent().map_or(Ok(()), std::fs::create_dir_all).and_then(|()| std::fs::write(path, contents));
    written.map_err(|cause| Error::writing(path, cause))
}

/// Writes `labels/STEM.txt` in `folder`: rows of class and normalised centre xywh, then the confidence if asked.
/// An image without detections gets no file, as in YOLOv5.
pub fn write_labels(
    folder: &Path,
    stem: &str,
    detections: &[Detection<Original>],
    size: Size,
    with_confidence: bool,
) -> Result<()> {
    let path = folder.join("labels").join(format!("{stem}.txt"));
    if detections.is_empty() {
        // Under --exist-ok, an earlier run's rows would pass for this one's.
        let _ = std::fs::remove_file(path);
        return Ok(());
    }
    let mut text = String::new();
    for detection in detections {
        text += &detection.class.to_string();
        let confidence = with_confidence.then_some(detection.score);
        for value in detection.rect.normalised(size).xywh().into_iter().chain(confidence) {
            let _ = write!(text, " {}", rounded(value, 6));
        }
        text.push('\n');
    }
    write_file(&path, text.as_bytes())
}

/// The number nearest to `value` that prints with at most so many decimals.
pub fn rounded(value: f32, decimals: i32) -> f64 {
    let scale = 10f64.powi(decimals);
    (f64::from(value) * scale).round_ties_even() / scale
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::geometry::Rect;

    #[test]
    fn repeated_stems_are_numbered_without_taking_another_files_name() {
        let paths = ["a/x.jpg", "b/X.png", "x_2.jpg", "x.bmp", "y.1.jpg"].map(Path::new);
        assert_eq!(distinct_stems(paths.into_iter()), ["x", "X_3", "x_2", "x_4", "y.1"]);
    }

    #[test]
    fn label_rows_are_normalised_and_replace_earlier_ones() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("labels/a.b.txt");
        let found = [Detection { rect: Rect::new(10.0, 0.0, 30.0, 10.0), score: 0.9, class: 4 }];
        write_labels(folder.path(), "a.b", &found, Size::new(100, 30), true).unwrap();
        assert_eq!(std::fs::read_to_string(&file).unwrap(), "4 0.2 0.166667 0.2 0.333333 0.9\n");
        write_labels(folder.path(), "a.b", &[], Size::new(100, 30), true).unwrap();
        assert!(!file.exists());
    }
}
