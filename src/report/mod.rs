//! What people see of a run: the console, the log, `results.csv`, pictures, the HTML report and TensorBoard events.

mod columns;
pub mod compare;
mod console;
mod csv;
mod event;
#[cfg(test)]
mod fixtures;
mod forecast;
mod html;
mod log;
mod markup;
mod pictures;
mod progress;
mod reporter;
mod summary;
mod table;
mod tensorboard;
mod training;
mod words;

use std::path::Path;

pub use columns::Columns;
pub use event::{About, EpochRow, Event, Step, Trained, Validating, best_row};
pub use log::{init_logging, log_to};
pub use pictures::{Album, BoxMark, SHEET_TILES, contact_sheet, draw_boxes, plot_evolution, tile};
pub use progress::Bar;
pub use reporter::Reporter;
pub use summary::{introduce, log_validation, print_validation, save_validation};
pub use training::Training;
pub use words::{command_line, counted, memory, printable, some_of};

use crate::error::Error;
use crate::files::atomic::{self, Unsaved};

/// Replaces a file that a run can do without. Returns the warning to give.
fn replace_or_explain(path: &Path, bytes: &[u8]) -> Result<(), String> {
    atomic::try_replace(path, bytes).map_err(|unsaved| match unsaved {
        Unsaved::Folder(cause) => Error::writing(path, cause).to_string(),
        Unsaved::Held(cause) => {
            format!("{}: cannot replace it: {cause}; is it open in another program?", path.display())
        }
    })
}
