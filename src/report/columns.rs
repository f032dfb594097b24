//! The names and the order of a run's figures, which `results.csv`, TensorBoard and the plots share.

use std::ops::Range;

use super::event::EpochRow;
use crate::metrics::Rules;

#[derive(Clone, Copy, Debug)]
pub struct Columns {
    /// The trainer that defined the metrics also gave them their names, and the table its form.
    pub rules: Rules,
    /// The loss's terms, such as `box`.
    pub losses: [&'static str; 3],
    /// The factor on the learning rate of the class towers, if the optimiser has one.
    pub tower_factor: Option<f64>,
}

impl Default for Columns {
    fn default() -> Self {
        Self { rules: Rules::Yolov5, losses: ["box", "obj", "cls"], tower_factor: None }
    }
}

impl Columns {
    /// Where the four metrics and the three validation losses stand among [`Self::names`].
    pub const VALIDATION: Range<usize> = 3..10;

    /// The training losses, the metrics, the validation losses and the learning rates.
    pub fn names(&self) -> Vec<String> {
        let (metrics, rate) = match self.rules {
            Rules::Yolov5 => (["precision", "recall", "mAP_0.5", "mAP_0.5:0.95"], "x/lr"),
            Rules::Ultralytics => (["precision(B)", "recall(B)", "mAP50(B)", "mAP50-95(B)"], "lr/pg"),
        };
        let losses = |split: &str| self.losses.map(|term| format!("{split}/{term}_loss"));
        let metrics = metrics.map(|metric| format!("metrics/{metric}"));
        let rates = (0..self.rates([0.0; 3]).len()).map(|group| format!("{rate}{group}"));
        losses("train").into_iter().chain(metrics).chain(losses("val")).chain(rates).collect()
    }

    /// The number that files give a row's epoch.
    pub(super) fn epoch_number(&self, row: &EpochRow) -> usize {
        match self.rules {
            Rules::Yolov5 => row.epoch,
            Rules::Ultralytics => row.epoch + 1,
        }
    }

    /// In the order of [`Self::names`].
    pub fn values(&self, row: &EpochRow) -> Vec<f64> {
        let metrics = [row.metrics.precision, row.metrics.recall, row.metrics.map50, row.metrics.map50_95];
        [&row.train.map(f64::from)[..], &metrics, &row.val.map(f64::from), &self.rates(row.lr)].concat()
    }

    /// The value in a column, unless it only repeats an earlier validation's.
    pub(super) fn measured(&self, row: &EpochRow, column: usize) -> Option<f64> {
        (row.validated || !Self::VALIDATION.contains(&column)).then(|| self.values(row)[column])
    }

    /// The rate of each of the optimiser's groups, as the original trainer numbers them.
    fn rates(&self, [bias, filter, gain]: [f64; 3]) -> Vec<f64> {
        match (self.rules, self.tower_factor) {
            (Rules::Yolov5, _) => vec![bias, filter, gain],
            (Rules::Ultralytics, None) => vec![filter, gain, bias],
            // The first two groups are empty there. The factor is on the rate that the warm-up heads for, not on its start.
            (Rules::Ultralytics, Some(factor)) => [filter, gain, bias, filter]
                .into_iter()
                .flat_map(|rate| [rate + (factor - 1.0) * filter, rate])
                .collect(),
        }
    }
}
