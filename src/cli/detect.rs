//! The `detect` subcommand.

use crate::error::{Error, Result};

#[derive(clap::Args)]
pub struct Args {}

pub fn run(_args: Args) -> Result<()> {
    Err(Error::input("`detect` is not built yet"))
}
