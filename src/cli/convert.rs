//! The `convert` subcommand.

use std::path::PathBuf;

use super::download::NetworkArgs;
use super::stdout::say;
use crate::checkpoint;
use crate::error::{Error, Result};
use crate::net::summary::Summary;

#[derive(clap::Args)]
pub struct Args {
    /// A .pt file, or an .mpk file to copy without its training state
    input: PathBuf,
    /// The .mpk file to write [default: the input with that ending]
    output: Option<PathBuf>,
    #[command(flatten)]
    network: NetworkArgs,
}

pub fn run(args: Args) -> Result<()> {
    let output = args.output.clone().unwrap_or_else(|| args.input.with_extension("mpk"));
    if !output.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("mpk")) {
        let cure = "end its name in .mpk; `yolotrain export` writes other formats";
        return Err(Error::input(format!("{}: `convert` writes only .mpk files; {cure}", output.display())));
    }
    let input = super::weights::find(&args.input, &args.network.network())?;
    // The result has no training state, so writing it over a resumable file would lose a run.
    if output.is_file() && checkpoint::load(&output).is_ok_and(|existing| existing.training.is_some()) {
        return Err(Error::input(format!(
            "{}: it holds a run's training state; name another output",
            output.display()
        )));
    }
    if args.output.is_none() && input != output && output.is_file() && output.with_file_name("last.mpk").is_file() {
        return Err(Error::input(format!(
            "{}: it is a run's checkpoint; name the output, which may be this one",
            output.display()
        )));
    }
    let checkpoint = checkpoint::Checkpoint { training: None, ..checkpoint::load(&input)? };
    let graph = checkpoint.architecture(input.display())?.graph;
    if let Some(folder) = output.parent() {
        std::fs::create_dir_all(folder).map_err(|cause| Error::writing(&output, cause))?;
    }
    checkpoint.save(&output)?;
    let (classes, items) = (crate::report::counted(checkpoint.names.len(), "class"), checkpoint.weights.len());
    say!(
        "Wrote {}: {classes}, {items} items; {}",
        output.display(),
        Summary::of(&graph).at(checkpoint.usage.imgsz.unwrap_or(640))
    );
    Ok(())
}
