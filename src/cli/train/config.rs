//! The file that `--config` names.

use std::path::Path;

use super::flags::Args;
use crate::cli::ultralytics;
use crate::error::{Error, Result};
use crate::files::text::{YAML_LIMIT, read_text};
use crate::train::Changes;

/// Reads an `opt.yaml`, or Ultralytics' `args.yaml`.
pub fn read(file: &Path) -> Result<Changes> {
    let (text, origin) = (read_text(file, YAML_LIMIT)?, file.display().to_string());
    match ultralytics::training_flags(&text, &origin)? {
        None => Changes::parse(&text, &origin),
        Some(flags) => {
            let changes = Args::parse(flags).and_then(|args| args.changes());
            changes.map_err(|error| Error::input(format!("{origin}: {error}")))
        }
    }
}
