//! Result files that validation and detection write alike: their names, which never clash and always fit.

use std::collections::{HashMap, HashSet};
use std::io::ErrorKind;
use std::path::Path;

use crate::error::{Error, Result};

/// The longest file name on the usual file systems, in bytes.
const MAX_NAME: usize = 255;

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

/// The stems that a run has given out.
#[derive(Default)]
pub struct Stems {
    /// In lower case, each with the last number that a repeat of it got.
    taken: HashMap<String, usize>,
}

impl Stems {
    pub fn of(stems: &[String]) -> Self {
        Self { taken: stems.iter().map(|stem| (stem.to_lowercase(), 1)).collect() }
    }

    pub fn has(&self, stem: &str) -> bool {
        self.taken.contains_key(&stem.to_lowercase())
    }

    /// A stem for a file that was not known ahead. It is not that of an earlier file, nor of a crop such as `STEM.2`.
    pub fn next(&mut self, path: &Path) -> String {
        let own = path.file_stem().unwrap_or_default().to_string_lossy();
        let is_crop = own.rsplit_once('.').is_some_and(|(stem, end)| self.has(stem) && end.parse::<usize>().is_ok());
        let mut stem = own.to_string();
        while self.has(&stem) || (is_crop && stem == own) {
            let number = self.taken.entry(own.to_lowercase()).or_insert(1);
            *number += 1;
            stem = format!("{own}_{number}");
        }
        self.taken.insert(stem.to_lowercase(), 1);
        stem
    }
}

/// For each of the distinct `stems`, what its frames' names start with if it `is_video`, and else itself.
/// Frame 1 of `a.mp4` is `a_1`, unless there is an image such as `a_7.jpg`. Then it is `a_frame_1`.
pub fn frame_prefixes(stems: &[String], is_video: impl Fn(usize) -> bool) -> Vec<String> {
    let numbered = |stem: &String| {
        let (start, number) = stem.rsplit_once('_')?;
        (!number.starts_with(['0', '+']) && number.parse::<usize>().is_ok()).then(|| start.to_lowercase())
    };
    let of_kind = |video: bool| {
        (0..stems.len()).filter(|&index| is_video(index) == video).map(|index| &stems[index]).collect::<Vec<_>>()
    };
    let of_images: HashSet<String> = of_kind(false).into_iter().filter_map(numbered).collect();
    let mut of_videos: HashSet<String> = of_kind(true).into_iter().map(|stem| stem.to_lowercase()).collect();
    let prefix = |(index, stem): (usize, &String)| {
        let mut prefix = stem.clone();
        if is_video(index) && of_images.contains(&stem.to_lowercase()) {
            while of_images.contains(&prefix.to_lowercase()) || !of_videos.insert(prefix.to_lowercase()) {
                prefix += "_frame";
            }
        }
        prefix
    };
    stems.iter().enumerate().map(prefix).collect()
}

/// `stem` and `ending`. If that is too long, the end of the stem gives way to a hash of it.
pub fn file_name(stem: &str, ending: &str) -> String {
    if stem.len() + ending.len() <= MAX_NAME {
        return format!("{stem}{ending}");
    }
    let ending = format!("~{:016x}{ending}", xxhash_rust::xxh3::xxh3_64(stem.as_bytes()));
    format!("{}{ending}", &stem[..stem.floor_char_boundary(MAX_NAME - ending.len())])
}

/// Writes a file, making its folder if need be. The error is one of input if another file may still be written.
pub fn write_file(path: &Path, contents: &[u8]) -> Result<()> {
    let written = path.parent().map_or(Ok(()), std::fs::create_dir_all).and_then(|()| std::fs::write(path, contents));
    written.map_err(|cause| match cause.kind() {
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::ReadOnlyFilesystem => {
            Error::writing(path, cause)
        }
        _ => unsavable(path, cause),
    })
}

/// One result cannot be saved, which is no reason to give up the others.
pub(super) fn unsavable(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::input(format!("{}: cannot write it: {cause}; choose another --name, or rename its source", path.display()))
}

/// The number nearest to `value` that prints with at most so many decimals.
pub fn rounded(value: f32, decimals: i32) -> f64 {
    let scale = 10f64.powi(decimals);
    (f64::from(value) * scale).round_ties_even() / scale
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repeated_stems_are_numbered_without_taking_another_files_name() {
        let paths = ["a/x.jpg", "b/X.png", "x_2.jpg", "x.bmp", "y.1.jpg"].map(Path::new);
        assert_eq!(distinct_stems(paths.into_iter()), ["x", "X_3", "x_2", "x_4", "y.1"]);
    }

    #[test]
    fn stems_that_come_one_by_one_stay_apart() {
        let mut stems = Stems::default();
        let given = ["x.jpg", "x_2.jpg", "b/X.png", "x.2.jpg", "x_3.jpg"].map(|path| stems.next(Path::new(path)));
        assert_eq!(given, ["x", "x_2", "X_3", "x.2_2", "x_3_2"]);
    }

    #[test]
    fn frames_never_take_the_name_of_an_image_or_of_another_videos_frame() {
        let stems = ["a", "a_frame", "b", "c", "A_7", "b_007", "c_x"].map(String::from);
        assert_eq!(frame_prefixes(&stems, |index| index < 4)[..5], ["a_frame_frame", "a_frame", "b", "c", "A_7"]);
    }

    #[test]
    fn only_names_that_are_too_long_are_shortened_and_they_stay_apart() {
        assert_eq!(file_name(&"m".repeat(251), ".jpg"), "m".repeat(251) + ".jpg");
        let [one, other] = ["1", "2"].map(|end| file_name(&("猫".repeat(83) + end), ".12.jpg"));
        assert!(one != other && one.len() <= MAX_NAME && one.starts_with("猫猫") && one.ends_with(".12.jpg"), "{one}");
    }
}
