//! The `compare` subcommand.

use std::path::PathBuf;

use super::output::OutputArgs;
use super::stdout::{self, say};
use crate::error::{Error, Result};
use crate::report::compare::{Comparison, RunRecord};

/// Each has a colour of its own.
const MAX_RUNS: usize = 20;

#[derive(clap::Args)]
pub struct Args {
    /// Run folders, such as runs/train/exp runs/train/exp2, or a folder of them
    #[arg(value_name = "RUN", required = true)]
    runs: Vec<PathBuf>,
    /// Print the figures and the settings that differ as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    output: OutputArgs,
}

pub fn run(args: Args) -> Result<()> {
    let folders = args.runs.iter().map(|path| RunRecord::folders_at(path)).collect::<Result<Vec<_>>>()?.concat();
    if folders.len() > MAX_RUNS {
        return Err(Error::input(format!("{} runs are over the limit of {MAX_RUNS}; name fewer", folders.len())));
    }
    let comparison = Comparison::of(folders.iter().map(|folder| RunRecord::read(folder)).collect::<Result<_>>()?);
    let folder = args.output.create("compare")?;
    folder.announce_replacing(&Comparison::FILES);
    let page = comparison.save(folder.path())?;
    comparison.cautions.iter().for_each(|caution| tracing::warn!("{caution}"));
    match args.json {
        true => stdout::json(&comparison)?,
        false => say!("{}", comparison.text()),
    }
    tracing::info!("The same with curves is in {}", page.display());
    Ok(())
}
