//! Fingerprints of a run's data, by which a resume notices that it has changed.

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use crate::data::{Dataset, Sample, Split, Task};

/// Equal for the same pictures and labels, wherever they lie and whatever they are called.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Digests {
    pub training: u64,
    pub validation: u64,
}

impl Digests {
    pub fn of(dataset: &Dataset) -> Self {
        Self { training: digest(dataset.split(Task::Train)), validation: digest(dataset.split(Task::Val)) }
    }
}

fn digest(split: &Split) -> u64 {
    let of_sample = |sample: &Sample| {
        let mut hasher = Xxh3::with_seed(sample.fingerprint);
        for label in &sample.labels {
            hasher.update(&label.class.to_le_bytes());
            hasher.update(bytemuck::cast_slice(&label.rect.corners()));
        }
        hasher.digest()
    };
    split.samples.iter().map(of_sample).fold(0, u64::wrapping_add)
}
