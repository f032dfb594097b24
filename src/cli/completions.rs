//! The `completions` subcommand.

use std::io::Write;

use clap::CommandFactory;

use crate::error::{Error, Result};

#[derive(clap::Args)]
pub struct Args {
    /// The shell that will read the script
    shell: clap_complete::Shell,
}

pub fn run(args: Args) -> Result<()> {
    // `generate` panics when a write fails, as it does under `| head`.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut super::Cli::command(), "yolotrain", &mut script);
    std::io::stdout().write_all(&script).map_err(|cause| Error::failed(format!("cannot print the script: {cause}")))
}
