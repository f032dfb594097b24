//! What people see of a run: the console, the log, `results.csv`, pictures, the HTML report and TensorBoard events.

mod console;
mod csv;
mod event;
#[cfg(test)]
mod fixtures;
mod html;
mod log;
mod pictures;
mod progress;
mod reporter;
mod summary;
mod table;
mod tensorboard;
mod words;

use std::fs;
use std::path::Path;

pub use event::{About, EpochRow, Event, Step, Trained, Training};
pub use log::{init_logging, log_to};
pub use pictures::{BoxMark, draw_boxes, plot_evolution};
pub use progress::Bar;
pub use reporter::Reporter;
pub use summary::{introduce, print_validation, save_validation};
pub use words::{command_line, memory, printable};

use crate::error::{Error, Result};

/// Why a file was not replaced.
enum Unsaved {
    /// The folder takes no new file: the disk is full, or the folder is read-only or gone.
    Folder(Error),
    /// The old file cannot be replaced, as when a Windows program holds it open.
    Held(std::io::Error),
}

/// Replaces a file in one step, so that nobody reads half of it and a failure leaves the old one whole.
fn replace(path: &Path, bytes: &[u8]) -> Result<(), Unsaved> {
    let staged = path.with_added_extension("tmp");
    let result = match fs::write(&staged, bytes) {
        Ok(()) => fs::rename(&staged, path).map_err(Unsaved::Held),
        Err(cause) => Err(Unsaved::Folder(Error::writing(path, cause))),
    };
    if result.is_err() {
        let _ = fs::remove_file(&staged);
    }
    result
}

/// [`replace`] for a file that a run can do without. Returns the warning to give.
fn replace_or_explain(path: &Path, bytes: &[u8]) -> Result<(), String> {
    replace(path, bytes).map_err(|unsaved| match unsaved {
        Unsaved::Folder(error) => error.to_string(),
        Unsaved::Held(cause) => {
            format!("{}: cannot replace it: {cause}; is it open in another program?", path.display())
        }
    })
}
