//! Flags, exit codes and the choice of reporters.

mod bench;
mod check;
mod compare;
mod completions;
mod convert;
mod detect;
mod devices;
mod doctor;
mod download;
mod export;
mod headless;
mod ignored;
mod inference;
mod label;
mod output;
mod stdout;
#[cfg(test)]
mod tests;
mod train;
mod ultralytics;
mod val;
mod weights;

use std::io::Write;
use std::process::ExitCode;

use clap::{Arg, ArgAction, CommandFactory, FromArgMatches, Parser, Subcommand};
use tracing::Level;

pub use train::library;

use crate::error::{Error, ErrorKind, Result};
use crate::{compute, report};

#[derive(Parser)]
#[command(name = "yolotrain", version, about, args_conflicts_with_subcommands = true, args_override_self = true)]
#[command(after_help = "Without a subcommand it trains. Without any argument it trains a small demonstration.\n\
    Ultralytics' form works too: yolotrain train data=pets.yaml model=yolo11n.pt epochs=50")]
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
    /// Pre-label new photos with a model, for a person to correct
    Label(label::Args),
    /// Put runs side by side: figures, settings and curves
    Compare(compare::Args),
    /// Write a model as ONNX or safetensors
    Export(export::Args),
    /// Turn a PyTorch .pt file into a .mpk file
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
            Self::Label(args) => label::run(args),
            Self::Compare(args) => compare::run(args),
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

/// Abbreviations that were unique before a later flag began like them: the subcommand, the flag's id, and those.
const ABBREVIATIONS: [(&str, &str, &[&str]); 6] = [
    ("detect", "device", &["d"]),
    ("detect", "vid_stride", &["v", "vi"]),
    ("export", "dynamic", &["d"]),
    ("export", "weights", &["w"]),
    ("export", "mirror", &["m"]),
    ("export", "format", &["in"]),
];

/// The flags as they are parsed, with what help and completions need not know.
fn parser() -> clap::Command {
    // A negative number is then a wrong value for its flag, rather than an unknown flag.
    let signed = |arg: Arg| if arg.get_action().takes_values() { arg.allow_negative_numbers(true) } else { arg };
    let mut parser = Cli::command().mut_args(signed).mut_subcommands(|command| command.mut_args(signed));
    for (subcommand, id, aliases) in ABBREVIATIONS {
        let alias = |arg: Arg| if arg.get_id() == id { arg.aliases(aliases) } else { arg };
        parser =
            parser.mut_subcommands(
                |command| if command.get_name() == subcommand { command.mut_args(alias) } else { command },
            );
    }
    let help = || Arg::new("h").long("h").hide(true).action(ArgAction::Help);
    parser.mut_subcommands(|command| if command.get_name() == "export" { command.arg(help()) } else { command })
}

/// Runs the program with the arguments of this process.
pub fn main() -> ExitCode {
    if std::env::args_os().nth(1).is_some_and(|first| first == compute::CHILD_FLAG) {
        report::init_logging();
        compute::serve();
    }
    headless::silence_wayland();
    compute::allow_child();
    // Only the first rank of a job speaks, but any may have an error to tell.
    if follower().is_none() {
        report::init_logging();
    }
    match command().and_then(Command::run).and_then(|()| stdout::verdict()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            tell(&error);
            ExitCode::from(error.exit_code())
        }
    }
}

fn command() -> Result<Command> {
    let parser = parser();
    let arguments = ultralytics::translate(std::env::args_os().collect(), &parser)?;
    let cli = Cli::from_arg_matches(&parser.get_matches_from(arguments)).unwrap_or_else(|error| error.exit());
    Ok(cli.command.unwrap_or(Command::Train(Box::new(cli.train))))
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
