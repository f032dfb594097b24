//! Ctrl-C, SIGTERM and SIGHUP: the first saves the run and stops it, and a second exits at once.

use std::time::{Duration, Instant};

use crate::train::Stop;

const INTERRUPTED: i32 = 130;
/// Signals this close together are one: `timeout` sends its own to the process, and then to its group.
const ECHO: Duration = Duration::from_millis(30);

pub fn save_on_request(stop: &'static Stop) {
    let mut first: Option<Instant> = None;
    let handler = move || match first {
        None if stop.has_run_begun() => {
            first = Some(Instant::now());
            stop.request();
            tracing::info!("Saving the run. A second Ctrl-C exits at once.");
        }
        Some(first) if first.elapsed() < ECHO => {}
        _ => std::process::exit(INTERRUPTED),
    };
    if let Err(cause) = keeping_ignored_signals(|| ctrlc::set_handler(handler)) {
        tracing::warn!("Ctrl-C will not save the run: {cause}");
    }
}

/// `nohup`, and a shell's `&` in a script, protect a run by starting it with a signal ignored.
#[cfg(unix)]
pub fn keeping_ignored_signals<T>(install: impl FnOnce() -> T) -> T {
    let is_ignored = |&signal: &libc::c_int| {
        // SAFETY: all zeros is a valid `sigaction`, and without a new action the call only reads the present one.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
        }
    };
    let ignored: Vec<_> = [libc::SIGINT, libc::SIGTERM, libc::SIGHUP].into_iter().filter(is_ignored).collect();
    let installed = install();
    for signal in ignored {
        // SAFETY: ignoring a signal runs no code.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
    installed
}

#[cfg(not(unix))]
pub fn keeping_ignored_signals<T>(install: impl FnOnce() -> T) -> T {
    install()
}
