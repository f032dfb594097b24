//! Log lines: from `tracing` to stderr and to the run folder.

use std::fmt::Write as _;
use std::fs::File;
use std::io::{IsTerminal, Write as _};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

use tracing::field::Field;
use tracing::{Level, Subscriber};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;

use super::{progress, words};
use crate::error::{Error, Result};

/// The most bytes that wait for a run folder. Commands without one never collect them.
const BACKLOG_LIMIT: usize = 1 << 20;

struct LogFile {
    file: Option<File>,
    backlog: String,
}

static IS_PROGRAM: AtomicBool = AtomicBool::new(false);
static LOG_FILE: Mutex<LogFile> = Mutex::new(LogFile { file: None, backlog: String::new() });

fn log_file() -> MutexGuard<'static, LogFile> {
    LOG_FILE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Turns on log lines and progress bars for this process.
///
/// Only this crate's lines are shown, from `info` up. `YOLOTRAIN_LOG` takes other filters, such as `warn` or
/// `yolotrain=debug,wgpu=info`.
pub fn init_logging() {
    let ours = Targets::new().with_target("yolotrain", LevelFilter::INFO);
    let asked = std::env::var("YOLOTRAIN_LOG").ok().filter(|text| !text.is_empty());
    let filter = asked.and_then(|text| text.parse().ok()).unwrap_or(ours);
    IS_PROGRAM.store(true, Ordering::Relaxed);
    progress::enable_bars();
    let colour = std::io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none() && shows_colour();
    let _ = tracing_subscriber::registry().with(filter).with(Lines { colour }).try_init();
}

/// The classic Windows console prints escape codes as text.
fn shows_colour() -> bool {
    let term = std::env::var_os("TERM");
    term.is_some_and(|term| term != "dumb") || std::env::var_os("WT_SESSION").is_some()
}

/// Appends the lines so far, and all later ones, to `log.txt` in `folder`. In a library they are the caller's.
pub fn log_to(folder: &Path) -> Result<()> {
    if !IS_PROGRAM.load(Ordering::Relaxed) {
        return Ok(());
    }
    let path = folder.join("log.txt");
    let mut log = log_file();
    let opened = File::options().create(true).append(true).open(&path);
    let mut file = opened.map_err(|error| Error::writing(&path, error))?;
    file.write_all(std::mem::take(&mut log.backlog).as_bytes()).map_err(|error| Error::writing(&path, error))?;
    log.file = Some(file);
    Ok(())
}

/// Prints a result, which belongs on standard output. Only the program prints: a library leaves the terminal alone.
pub(super) fn print(text: &str) {
    if IS_PROGRAM.load(Ordering::Relaxed) {
        record(text);
        progress::write_above_bars(std::io::stdout(), text);
    }
}

/// Adds lines to the log file alone.
fn record(text: &str) {
    let stamp = humantime::format_rfc3339_seconds(SystemTime::now());
    let lines: String = text.lines().map(|line| format!("{stamp} {line}\n")).collect();
    let log = &mut *log_file();
    match &mut log.file {
        // On a full disk the next checkpoint reports it, with more to say.
        Some(file) => drop(file.write_all(lines.as_bytes())),
        None if log.backlog.len() < BACKLOG_LIMIT => log.backlog += &lines,
        None => {}
    }
}

struct Lines {
    colour: bool,
}

impl<S: Subscriber> Layer<S> for Lines {
    fn on_event(&self, event: &tracing::Event<'_>, _: Context<'_, S>) {
        let mut text = String::new();
        event.record(&mut |field: &Field, value: &dyn std::fmt::Debug| {
            let _ = match field.name() {
                "message" => write!(text, "{value:?}"),
                name if name.starts_with("log.") => Ok(()),
                name => write!(text, " {name}={value:?}"),
            };
        });
        let text = text.split('\n').map(words::printable).collect::<Vec<_>>().join("\n");
        let (tag, colour) = match *event.metadata().level() {
            Level::ERROR => ("error: ", 31),
            Level::WARN => ("warning: ", 33),
            Level::INFO => ("", 0),
            _ => ("debug: ", 2),
        };
        record(&format!("{tag}{text}"));
        let line = match self.colour && !tag.is_empty() {
            true => format!("\x1b[1;{colour}m{tag}\x1b[0m{text}\n"),
            false => format!("{tag}{text}\n"),
        };
        progress::write_above_bars(std::io::stderr(), &line);
    }
}
