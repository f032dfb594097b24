//! How far a run has come: what a checkpoint holds besides the tensors, so that a resumed run equals an unbroken one.
//!
//! Stored checkpoints must always load, so a new field needs a default.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::digests::Digests;
use super::schedule::{Rates, Schedule};
use super::settings::{MAX_EPOCHS, Settings};
use crate::families::Recipe;
use crate::metrics::Rules;
use crate::metrics::results::Metrics;
use crate::net::engine::{Losses, State};
use crate::report::{EpochRow, best_row};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    pub settings: Settings,
    pub cursor: Cursor,
    pub record: Record,
}

impl Progress {
    /// Whether what a file gave can be counted on, for a model of `classes` classes.
    pub fn is_sound(&self, classes: usize) -> bool {
        let Self { cursor, record, .. } = self;
        cursor.batch <= cursor.batches
            && (1..=u32::MAX as usize).contains(&cursor.batches)
            && (1..=MAX_EPOCHS).contains(&cursor.epochs)
            && record.rows.iter().map(|row| row.epoch).eq(0..cursor.epoch)
            && [0, classes].contains(&record.class_ap.len())
    }
}

/// Where the training loop stands. Randomness needs no entry: it follows from the seed, the epoch and the batch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Cursor {
    pub epoch: usize,
    /// The length of the run, which a time budget changes as it goes.
    pub epochs: usize,
    /// Batches done in this epoch. When that is all of them, the epoch still has to be validated.
    pub batch: usize,
    /// Batches per epoch.
    pub batches: usize,
    /// Batches since the last update.
    pub pending: usize,
    /// Updates so far, skipped ones too.
    pub updates: u64,
    /// The latest batch's learning rates.
    pub lr: [f64; 3],
    /// The sum of this epoch's losses, and the number of batches in it.
    pub loss_sum: [f64; 3],
    pub loss_count: f64,
    /// Spent in training so far.
    pub seconds: f64,
    /// Mixed precision gave non-finite numbers in this run.
    pub f32_only: bool,
}

impl Cursor {
    /// The start of `epoch`. `pending` carries over, even where the recipe drops the gradients.
    pub fn at_start_of(self, epoch: usize) -> Self {
        Self { epoch, batch: 0, loss_sum: [0.0; 3], loss_count: 0.0, ..self }
    }

    /// Counts one batch. Returns its rates, and whether an update is due after it.
    pub fn advance(&mut self, schedule: &Schedule) -> (Rates, bool) {
        let rates = schedule.rates(self.epoch, self.batch);
        let due = schedule.is_update_due(self.epoch, self.batch, self.pending + 1);
        (self.batch, self.pending, self.lr) = (self.batch + 1, self.pending + 1, rates.lr);
        if due {
            (self.pending, self.updates) = (0, self.updates + 1);
        }
        (rates, due)
    }

    /// The run's length. Under a budget of `hours`, that is as many epochs as fit at the pace of the `done` so far.
    pub fn epochs_that_fit(&self, hours: Option<f64>, done: usize) -> usize {
        match hours {
            Some(hours) if done > 0 => {
                ((done as f64 * hours * 3600.0 / self.seconds).round() as usize).min(MAX_EPOCHS).max(done)
            }
            _ => self.epochs,
        }
    }

    pub fn mean_losses(&self) -> Option<Losses> {
        (self.loss_count > 0.0).then(|| self.loss_sum.map(|sum| (sum / self.loss_count) as f32))
    }
}

/// A moment from which training can go on. All its numbers are finite.
#[derive(Clone)]
pub struct Snapshot {
    pub state: Arc<State>,
    pub cursor: Cursor,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Stage {
    #[default]
    Training,
    /// Only the final report is left.
    Reporting,
    Finished,
}

/// A stretch of a run that a resume with other settings ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Leg {
    pub settings: Settings,
    /// The epochs that were done by its end.
    pub epochs: usize,
}

/// What validation has found in the epochs so far.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    pub stage: Stage,
    /// One for each epoch.
    #[serde(with = "packed")]
    pub rows: Vec<EpochRow>,
    /// The fitness of the model in `best.mpk`, if that was validated.
    pub kept_fitness: Option<f64>,
    /// The epoch that it is from.
    pub kept_epoch: Option<usize>,
    /// Each class's latest AP50-95, for `--image-weights`.
    pub class_ap: Vec<f64>,
    /// Patience counts from here at the earliest, so that an extended run gets all of it.
    pub patient_since: usize,
    /// The figures of the final report.
    pub reported: Metrics,
    /// Of the data that the run last had.
    pub digests: Option<Digests>,
    /// The stretches of the run that had other settings than it has now.
    pub legs: Vec<Leg>,
}

impl Record {
    pub fn is_out_of_patience(&self, patience: usize, recipe: &Recipe) -> bool {
        let (Some(best), Some(last)) = (best_row(&self.rows, recipe.rules), self.rows.last()) else { return false };
        let fitness = |row: &EpochRow| recipe.rules.fitness(&row.metrics);
        let first_as_fit = self.rows.iter().find(|row| row.validated && !row.outdated && fitness(row) >= fitness(best));
        let best = if recipe.tie_renews_patience { best } else { first_as_fit.unwrap_or(best) };
        patience > 0 && last.validated && last.epoch >= best.epoch.max(self.patient_since).saturating_add(patience)
    }

    /// Whether the model has been validated and has found next to nothing each time.
    pub fn has_learned_nothing(&self, rules: Rules) -> bool {
        best_row(&self.rows, rules).is_some_and(|best| best.metrics.map50 < 1e-3)
    }
}

/// A row is 30 values, and a checkpoint may hold only so many. A long list is therefore stored as one text.
mod packed {
    use base64::Engine;
    use base64::engine::general_purpose::STANDARD;
    use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

    use crate::report::EpochRow;

    const MAX_PLAIN: usize = 10_000;

    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Stored {
        Plain(Vec<EpochRow>),
        Packed(String),
    }

    pub fn serialize<S: Serializer>(rows: &[EpochRow], serializer: S) -> Result<S::Ok, S::Error> {
        if rows.len() <= MAX_PLAIN {
            return rows.serialize(serializer);
        }
        STANDARD.encode(rmp_serde::to_vec(rows).map_err(ser::Error::custom)?).serialize(serializer)
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(deserializer: D) -> Result<Vec<EpochRow>, D::Error> {
        match Stored::deserialize(deserializer)? {
            Stored::Plain(rows) => Ok(rows),
            Stored::Packed(text) => {
                rmp_serde::from_slice(&STANDARD.decode(text).map_err(de::Error::custom)?).map_err(de::Error::custom)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fitness_and_ties_count_towards_patience_as_the_recipe_says() {
        let is_out = |maps: &[(f64, f64)]| {
            let row = |(epoch, &(map50, map50_95))| {
                let metrics = Metrics { map50, map50_95, ..Metrics::default() };
                EpochRow { epoch, metrics, validated: true, ..EpochRow::default() }
            };
            let record = Record { rows: maps.iter().enumerate().map(row).collect(), ..Record::default() };
            crate::families::recipes().map(|recipe| record.is_out_of_patience(2, &recipe))
        };
        assert_eq!(is_out(&[(0.5, 0.3), (0.5, 0.3), (0.4, 0.2)]), [false, false, true]);
        assert_eq!(is_out(&[(0.5, 0.3), (0.9, 0.29), (0.4, 0.2)]), [false, false, true]);
        assert_eq!(is_out(&[(0.9, 0.3), (0.5, 0.31), (0.4, 0.2)]), [true, true, false]);
    }

    #[test]
    fn a_long_history_is_one_value_and_comes_back_the_same() {
        for (count, packed) in [(3, false), (10_001, true)] {
            let row =
                |epoch| EpochRow { epoch, train: [0.1; 3], lr: [0.3; 3], outdated: epoch == 1, ..EpochRow::default() };
            let record = Record { rows: (0..count).map(row).collect(), ..Record::default() };
            let stored = serde_json::to_value(&record).unwrap();
            assert_eq!(stored["rows"].is_string(), packed);
            assert!(serde_json::from_value::<Record>(stored).unwrap() == record);
        }
    }
}
