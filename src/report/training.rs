//! How training went, for the final report.

use super::columns::Columns;
use super::event::{EpochRow, best_row};

#[derive(Clone, Debug, Default)]
pub struct Training {
    pub columns: Columns,
    pub rows: Vec<EpochRow>,
    /// The images that this process trained on and the time that took, validation aside.
    pub images: usize,
    pub seconds: f64,
    /// The most bytes that were reserved on the GPU.
    pub memory: Option<u64>,
    /// The epoch that `best.mpk` holds, where that is known. A fitter one may not have been saved.
    pub kept_epoch: Option<usize>,
    /// Each resume that changed a setting: the epochs done by then, and its arguments.
    pub resumes: Vec<(usize, Vec<String>)>,
}

impl Training {
    /// The row of the model in `best.mpk`.
    pub(super) fn kept_row(&self) -> Option<&EpochRow> {
        self.kept_epoch.map_or_else(|| best_row(&self.rows, self.columns.rules), |epoch| self.rows.get(epoch))
    }

    /// The best row, if it is fitter than `kept`.
    pub(super) fn fitter_than(&self, kept: &EpochRow) -> Option<&EpochRow> {
        let rules = self.columns.rules;
        best_row(&self.rows, rules).filter(|best| rules.fitness(&best.metrics) > rules.fitness(&kept.metrics))
    }
}
