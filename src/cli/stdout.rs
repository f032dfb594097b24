//! Standard output, which may be a closed pipe or a full disk.

use std::io::{ErrorKind, Write};
use std::sync::OnceLock;

use crate::error::{Error, Result};
use crate::report::printable;

/// The first failure to print text.
static FAILURE: OnceLock<Error> = OnceLock::new();

/// Like `println!`, but with control characters made harmless, and without a panic; see [`verdict`].
macro_rules! say {
    ($($argument:tt)*) => { $crate::cli::stdout::text(&format!($($argument)*)) };
}
pub(super) use say;

pub fn text(text: &str) {
    let written = text.split('\n').try_for_each(|line| writeln!(std::io::stdout(), "{}", printable(line)));
    // A reader such as `head` closes the pipe when it has seen enough.
    if let Some(cause) = written.err().filter(|cause| cause.kind() != ErrorKind::BrokenPipe) {
        let _ = FAILURE.set(Error::failed(format!("cannot print to standard output: {cause}")));
    }
}

/// Fails if any text was lost. It is asked once the work is done, which is worth more than its description.
pub fn verdict() -> Result<()> {
    FAILURE.get().cloned().map_or(Ok(()), Err)
}

/// Prints a whole document. Part of one is no use, so a closed pipe is a failure too.
pub fn json(document: &impl serde::Serialize) -> Result<()> {
    json_part(serde_json::to_string_pretty(document).map(|text| text + "\n"))
}

pub fn json_part(text: serde_json::Result<String>) -> Result<()> {
    let written = text.map_err(std::io::Error::from).and_then(|text| std::io::stdout().write_all(text.as_bytes()));
    written.map_err(|cause| Error::failed(format!("cannot print the JSON: {cause}")))
}
