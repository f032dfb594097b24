//! The progress of training: a bar on a terminal, plain lines elsewhere.

use std::time::Instant;

use indicatif::ProgressBar;

use super::progress::{PLAIN_PERIOD, add_bar};
use super::{EpochRow, Step, Trained, best_row, words};
use crate::net::engine::Losses;

#[derive(Default)]
pub struct Console {
    epochs: usize,
    /// When the first step ended, and how many epochs were done by then. That step may have compiled kernels.
    origin: Option<(Instant, f64)>,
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
    pub fn new(rows: &[EpochRow]) -> Self {
        Self { shown: rows.len(), ..Self::default() }
    }

    pub fn step(&mut self, step: &Step, at: Instant) {
        self.epochs = step.epochs;
        let left = self.time_left(step.epoch as f64 + step.done as f64 / step.batches.max(1) as f64, at);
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
        let figures = figures(step.losses, speed, step.memory, left);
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
        let left = self.time_left((epoch.epoch + 1) as f64, at);
        let speed = (epoch.images > 0).then(|| words::speed(epoch.images, epoch.seconds));
        tracing::info!("{}  {}", self.title(epoch.epoch), figures(Some(epoch.losses), speed, epoch.memory, left));
    }

    pub fn rows(&mut self, rows: &[EpochRow]) {
        for (index, row) in rows.iter().enumerate().skip(self.shown).filter(|(_, row)| row.validated) {
            let m = &row.metrics;
            let best = m.fitness() > 0.0 && best_row(&rows[..=index]).is_some_and(|best| best.epoch == row.epoch);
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

    /// Seconds to the end of the run, from the pace on the wall clock, so that waits for validation count.
    fn time_left(&mut self, epochs_done: f64, at: Instant) -> Option<f64> {
        // A rollback goes back before the origin.
        self.origin.take_if(|(_, done)| *done > epochs_done);
        let (since, done_then) = *self.origin.get_or_insert((at, epochs_done));
        let (made, remaining) = (epochs_done - done_then, self.epochs as f64 - epochs_done);
        (made > 0.0 && remaining > 0.0).then(|| (at - since).as_secs_f64() / made * remaining)
    }
}

fn figures(losses: Option<Losses>, speed: Option<String>, memory: Option<u64>, left: Option<f64>) -> String {
    let losses = losses.map(|[boxes, obj, cls]| format!("box {boxes:.4}  obj {obj:.4}  cls {cls:.4}"));
    let left = left.map(|seconds| format!("{} left", words::duration(seconds)));
    [losses, speed, memory.map(words::memory), left].into_iter().flatten().collect::<Vec<_>>().join("  ")
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn time_left_follows_the_pace_since_a_resume() {
        let mut console = Console { epochs: 10, ..Console::default() };
        let start = Instant::now();
        let after = |seconds| start + Duration::from_secs(seconds);
        assert_eq!(console.time_left(4.0, start), None);
        assert_eq!(console.time_left(6.0, after(20)), Some(40.0));
        assert_eq!(console.time_left(3.0, after(21)), None, "a rollback starts the estimate anew");
        assert_eq!(console.time_left(4.0, after(26)), Some(30.0));
    }
}
