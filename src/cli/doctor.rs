//! The `doctor` subcommand.

use crate::error::{Error, Result};

#[derive(clap::Args)]
pub struct Args {}

pub fn run(_args: Args) -> Result<()> {
    Err(Error::input("`doctor` is not built yet"))
}
