//! Flags, exit codes and the choice of reporters.

mod bench;
mod check;
mod completions;
mod convert;
mod detect;
mod devices;
mod doctor;
mod download;
mod export;
mod inference;
mod output;
mod train;
mod val;
mod weights;

use std::io::Write;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use tracing::Level;

pub use train::library;

use crate::error::{Error, ErrorKind, Result};
use crate::{compute, report};

#[derive(Parser)]
#[command(name = "yolotrain", version, about, args_conflicts_with_subcommands = true, args_override_self = true)]
#[command(after_help = "Without a subcommand it trains. Without any argument it trains a small demonstration.")]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    train: train::Args,
}

#[derive(Subcommand)]
enum Command {
    /// Train a detector (the default)
    Train(Box<train::Args>),
    /// Measure a model's accuracy on a dataset
    Val(val::Args),
    /// Find objects in pictures and videos
    Detect(detect::Args),
    /// Write a model as ONNX or safetensors
    Export(export::Args),
    /// Turn a YOLOv5 .pt file into a .mpk file
    Convert(convert::Args),
    /// Look for problems in a dataset
    Check(check::Args),
    /// Fetch release weights or a dataset
    Download(download::Args),
    /// List the GPUs, or choose one
    Devices(devices::Args),
    /// Check that the GPU computes the right numbers
    Doctor(doctor::Args),
    /// Time the training step, the loader and CPU inference
    Bench(bench::Args),
    /// Print a completion script for a shell
    Completions(completions::Args),
}

impl Command {
    fn run(self) -> Result<()> {
        match self {
            Self::Train(args) => train::run(*args),
            Self::Val(args) => val::run(args),
            Self::Detect(args) => detect::run(args),
            Self::Export(args) => export::run(args),
            Self::Convert(args) => convert::run(args),
            Self::Check(args) => check::run(args),
            Self::Download(args) => download::run(args),
            Self::Devices(args) => devices::run(args),
            Self::Doctor(args) => doctor::run(args),
            Self::Bench(args) => bench::run(args),
            Self::Completions(args) => completions::run(args),
        }
    }
}

/// Runs the program with the arguments of this process.
pub fn main() -> ExitCode {
    if std::env::args_os().nth(1).is_some_and(|first| first == compute::CHILD_FLAG) {
        compute::serve();
    }
    compute::allow_child();
    let cli = Cli::parse();
    // Only the first rank of a job speaks, but any may have an error to tell.
    if follower().is_none() {
        report::init_logging();
    }
    match cli.command.unwrap_or(Command::Train(Box::new(cli.train))).run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            tell(&error);
            ExitCode::from(error.exit_code())
        }
    }
}

/// This process's rank, unless it is alone or the first.
fn follower() -> Option<usize> {
    crate::train::launched().map(|(rank, _)| rank).filter(|&rank| rank > 0)
}

fn tell(error: &Error) {
    match (follower(), error.kind()) {
        (Some(_), ErrorKind::Interrupted) => {}
        (Some(rank), _) => drop(writeln!(std::io::stderr(), "error on rank {rank}: {error}")),
        (None, ErrorKind::Interrupted) if tracing::enabled!(Level::WARN) => tracing::warn!("{error}"),
        (None, _) if tracing::enabled!(Level::ERROR) => tracing::error!("{error}"),
        (None, _) => drop(writeln!(std::io::stderr(), "error: {error}")),
    }
}
