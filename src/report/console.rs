//! The progress of training: a bar on a terminal, plain lines elsewhere.

use std::time::Instant;

use indicatif::ProgressBar;

use super::forecast::Forecast;
use super::progress::{PLAIN_PERIOD, add_bar};
use super::{Columns, EpochRow, Step, Trained, Validating, best_row, words};
use crate::net::engine::Losses;

#[derive(Default)]
pub struct Console {
    epochs: usize,
    columns: Columns,
    forecast: Forecast,
    current: Option<Epoch>,
    /// The epochs whose metrics are on the screen.
    shown: usize,
}

struct Epoch {
    index: usize,
    /// The end of its first step, and the images since.
    start: Instant,
    images: usize,
    bar: Option<ProgressBar>,
    last_line: Instant,
}

impl Console {
    pub fn new(columns: Columns, rows: &[EpochRow]) -> Self {
        Self { columns, shown: rows.len(), ..Self::default() }
    }

    pub fn step(&mut self, step: &Step, at: Instant) {
        self.epochs = step.epochs;
        let left =
            self.forecast.left(step.epoch as f64 + step.done as f64 / step.batches.max(1) as f64, step.epochs, at);
        let title = self.title(step.epoch);
        let epoch = match &mut self.current {
            Some(epoch) if epoch.index == step.epoch => {
                epoch.images += step.images;
                epoch
            }
            current => {
                *current = None;
                let bar =
                    add_bar("{prefix} [{wide_bar}] {pos}/{len}\n{wide_msg}").map(|bar| bar.with_prefix(title.clone()));
                current.insert(Epoch { index: step.epoch, start: at, images: 0, bar, last_line: at })
            }
        };
        let speed = (epoch.images > 0).then(|| words::speed(epoch.images, (at - epoch.start).as_secs_f64()));
        let figures = figures(&self.columns, step.losses, speed, step.memory, left);
        if let Some(bar) = &epoch.bar {
            bar.update(|state| {
                state.set_len(step.batches as u64);
                state.set_pos(step.done as u64);
            });
            bar.set_message(format!("{:width$}  {figures}", "", width = title.len()));
        } else if at - epoch.last_line >= PLAIN_PERIOD && step.done < step.batches {
            epoch.last_line = at;
            tracing::info!("{title}  batch {}/{}  {figures}", step.done, step.batches);
        }
    }

    pub fn trained(&mut self, epoch: &Trained, at: Instant) {
        self.epochs = epoch.epochs;
        self.current.take_if(|current| current.index == epoch.epoch);
        self.forecast.note_wait(epoch.waited);
        let left = self.forecast.left((epoch.epoch + 1) as f64, epoch.epochs, at);
        let speed = (epoch.images > 0).then(|| words::speed(epoch.images, epoch.seconds));
        let figures = figures(&self.columns, Some(epoch.losses), speed, epoch.memory, left);
        tracing::info!("{}  {figures}", self.title(epoch.epoch));
    }

    pub fn validating(&mut self, validation: Validating) {
        self.forecast.note_validation(validation);
    }

    pub fn rows(&mut self, rows: &[EpochRow]) {
        for (index, row) in rows.iter().enumerate().skip(self.shown).filter(|(_, row)| row.validated) {
            let (m, rules) = (&row.metrics, self.columns.rules);
            let best =
                rules.fitness(m) > 0.0 && best_row(&rows[..=index], rules).is_some_and(|best| best.epoch == row.epoch);
            tracing::info!(
                "{}  P {:.3}  R {:.3}  mAP50 {:.3}  mAP50-95 {:.3}{}",
                self.title(row.epoch),
                m.precision,
                m.recall,
                m.map50,
                m.map50_95,
                if best { "  best so far" } else { "" },
            );
        }
        self.shown = rows.len();
    }

    fn title(&self, epoch: usize) -> String {
        let epochs = self.epochs.max(epoch + 1).to_string();
        format!("Epoch {:>width$}/{epochs}", epoch + 1, width = epochs.len())
    }
}

fn figures(
    columns: &Columns,
    losses: Option<Losses>,
    speed: Option<String>,
    memory: Option<u64>,
    left: Option<f64>,
) -> String {
    let losses =
        losses.map(|losses| [0, 1, 2].map(|term| format!("{} {:.4}", columns.losses[term], losses[term])).join("  "));
    let left = left.map(|seconds| format!("{} left", words::duration(seconds)));
    [losses, speed, memory.map(words::memory), left].into_iter().flatten().collect::<Vec<_>>().join("  ")
}
