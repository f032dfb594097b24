//! Looks for what does not stop a run but spoils its result.

use std::collections::{HashMap, HashSet};

use rayon::prelude::*;
use xxhash_rust::xxh3::xxh3_128;

use super::copies::{self, Closeness, Index};
use super::finder::Finder;
use crate::data::problems::{Kind, Problems};
use crate::data::{DataConfig, Dataset, Progress, Sample, Split, Task};

/// Augmentation drops a box unless both sides are over this many pixels.
pub const SMALLEST_SIDE: f32 = 2.0;
/// Near copies are found by decoding every image, which beyond this many is done only on request.
const MAX_COMPARED: usize = 20_000;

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

/// Finds images of val and test that show what a training image shows. Exact copies in val have been reported.
pub fn near_copies(dataset: &Dataset, however_many: bool, progress: Progress, problems: &mut Problems) {
    let Some(train) = split(dataset, Task::Train) else { return };
    let others = dataset.splits.iter().filter(|(_, other)| !std::ptr::eq(&**other, train));
    let mut others: Vec<_> = others.collect();
    others.dedup_by(|a, b| std::sync::Arc::ptr_eq(&a.1, &b.1));
    let count = train.samples.len() + others.iter().map(|(_, other)| other.samples.len()).sum::<usize>();
    if others.is_empty() {
        return;
    } else if count > MAX_COMPARED && !however_many {
        return tracing::info!(
            "Near copies are not looked for among over {MAX_COMPARED} images; add --near-copies for that"
        );
    }
    let looks = copies::looks(&train.samples, progress);
    let (index, contents) = (Index::new(&looks), looks.iter().map(|look| look.content).collect::<HashSet<_>>());
    for (task, other) in others {
        let own = copies::looks(&other.samples, progress);
        let is_new = |look: &&copies::Look| *task == Task::Test || !contents.contains(&look.content);
        let twins: Vec<_> =
            own.par_iter().map(|look| index.nearest(Some(look).filter(is_new)?, Closeness::Near)).collect();
        for (sample, twin) in other.samples.iter().zip(twins) {
            if let Some(twin) = twin {
                let detail = format_args!("like {}", train.samples[twin].path.display());
                problems.add(Kind::NearCopy, &sample.path, None, detail);
            }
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
