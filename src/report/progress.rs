//! The terminal that bars and log lines share, and the bar for any long job.

use std::io::{IsTerminal, Write};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use indicatif::{MultiProgress, ProgressBar, ProgressStyle};

use super::words;

/// How often a long job prints a line when there is no terminal to draw a bar on.
pub(super) const PLAIN_PERIOD: Duration = Duration::from_secs(30);

/// Set only by the program, and only on a terminal: a library draws nothing.
static BARS: OnceLock<MultiProgress> = OnceLock::new();

pub(super) fn enable_bars() {
    let bars = MultiProgress::new();
    if std::io::stderr().is_terminal() && !bars.is_hidden() {
        let _ = BARS.set(bars);
    }
}

/// A bar on the terminal, if there is one. It leaves no trace when dropped.
pub(super) fn add_bar(template: &str) -> Option<ProgressBar> {
    let bars = BARS.get()?;
    let style = ProgressStyle::with_template(template).ok()?.progress_chars("█▌ ");
    let bar = ProgressBar::hidden().with_style(style).with_finish(indicatif::ProgressFinish::AndClear);
    Some(bars.add(bar))
}

/// Writes above the bars. A closed pipe is no reason to end a run, so errors are dropped.
pub(super) fn write_above_bars(mut stream: impl Write, text: &str) {
    let mut write = || drop(stream.write_all(text.as_bytes()));
    match BARS.get() {
        Some(bars) => bars.suspend(write),
        None => write(),
    }
}

/// The progress of one job. Any thread may move it: hand `&|done, total| bar.set(done, total)` to the worker.
pub struct Bar {
    label: String,
    bytes: bool,
    drawn: Option<ProgressBar>,
    last_line: Mutex<Instant>,
}

impl Bar {
    /// A bar that counts things.
    pub fn new(label: impl Into<String>) -> Self {
        Self::with(label.into(), false, "{prefix} [{wide_bar}] {human_pos}/{human_len}, {eta} left")
    }

    /// A bar that counts bytes.
    pub fn bytes(label: impl Into<String>) -> Self {
        Self::with(label.into(), true, "{prefix} [{wide_bar}] {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left")
    }

    fn with(label: String, bytes: bool, template: &str) -> Self {
        let drawn = add_bar(template).map(|bar| bar.with_prefix(words::printable(&label)));
        Self { label, bytes, drawn, last_line: Mutex::new(Instant::now()) }
    }

    pub fn set(&self, done: usize, total: usize) {
        if let Some(bar) = &self.drawn {
            if bar.length() != Some(total as u64) {
                bar.set_length(total as u64);
                // A resumed job starts part of the way, which says nothing about its speed.
                bar.set_position(done as u64);
                bar.reset_eta();
            }
            bar.set_position(done as u64);
        } else if let Ok(mut last) = self.last_line.try_lock()
            && last.elapsed() >= PLAIN_PERIOD
        {
            *last = Instant::now();
            let amount =
                |n: usize| if self.bytes { indicatif::HumanBytes(n as u64).to_string() } else { n.to_string() };
            tracing::info!("{}: {} of {}", self.label, amount(done), amount(total));
        }
    }
}
