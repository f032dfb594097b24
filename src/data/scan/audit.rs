//! Looks for what does not stop a run but spoils its result.

use std::collections::{HashMap, HashSet};

use rayon::prelude::*;
use xxhash_rust::xxh3::xxh3_128;

use super::finder::Finder;
use crate::data::problems::{Kind, Problems};
use crate::data::{DataConfig, Dataset, Sample, Split, Task};

/// Augmentation drops a box unless both sides are over this many pixels.
pub const SMALLEST_SIDE: f32 = 2.0;

fn split(dataset: &Dataset, task: Task) -> Option<&Split> {
    dataset.splits.iter().find(|(loaded, _)| *loaded == task).map(|(_, split)| &**split)
}

/// What shows only once both splits of a run are read.
pub fn across_splits(dataset: &Dataset, finder: &Finder, problems: &mut Problems) {
    if let (Some(train), Some(val)) = (split(dataset, Task::Train), split(dataset, Task::Val)) {
        shared_images(train, val, problems);
        for path in finder.unused() {
            problems.add(Kind::UnusedLabelFile, &path, None, "");
        }
    }
}

pub fn empty_classes(dataset: &Dataset, config: &DataConfig, problems: &mut Problems) {
    if let Some(train) = split(dataset, Task::Train).filter(|train| train.boxes() > 0) {
        let line = config.line(&["names"]);
        let counts = train.class_counts(dataset.names.len());
        for (class, name) in dataset.names.iter().enumerate().filter(|(class, _)| counts[*class] == 0) {
            problems.add(
                Kind::EmptyClass,
                &config.origin,
                line,
                format_args!("class {class}, {name}, has no labels in train"),
            );
        }
    }
}

/// Fingerprints pick the suspects, and only those are read whole.
fn shared_images(train: &Split, val: &Split, problems: &mut Problems) {
    let paths: HashSet<_> = train.samples.iter().map(|sample| &sample.path).collect();
    let (same, others): (Vec<_>, Vec<_>) = val.samples.iter().partition(|sample| paths.contains(&sample.path));
    same.iter().for_each(|sample| problems.add(Kind::SharedImage, &sample.path, None, ""));

    let contents = |samples: &[&Sample], alike: &[&Sample]| {
        let fingerprints: HashSet<_> = alike.iter().map(|sample| sample.fingerprint).collect();
        let suspects = samples.par_iter().filter(|sample| fingerprints.contains(&sample.fingerprint));
        suspects
            .filter_map(|sample| Some((xxh3_128(&std::fs::read(&sample.path).ok()?), sample.path.clone())))
            .collect::<Vec<_>>()
    };
    let trained: Vec<_> = train.samples.iter().collect();
    let originals: HashMap<_, _> = contents(&trained, &others).into_iter().collect();
    for (content, path) in contents(&others, &trained) {
        if let Some(twin) = originals.get(&content) {
            problems.add(Kind::SharedImage, &path, None, format_args!("a copy of {}", twin.display()));
        }
    }
}
