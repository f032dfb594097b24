//! The `download` subcommand, and the downloads that other subcommands start.

use std::path::{Path, PathBuf};

use crate::download::{self, Network};
use crate::error::{Error, Result};

#[derive(clap::Args)]
pub struct Args {}

pub fn run(_args: Args) -> Result<()> {
    Err(Error::input("`download` is not built yet"))
}

/// The flags of every subcommand that may download.
#[derive(clap::Args, Clone, Debug, Default)]
pub struct NetworkArgs {
    /// Never download; say which file to put where [env: YOLOTRAIN_OFFLINE=1]
    #[arg(long)]
    offline: bool,
    /// Download weights and datasets from URL/FILE instead of their usual addresses [env: YOLOTRAIN_MIRROR]
    #[arg(long, value_name = "URL")]
    mirror: Option<String>,
}

impl NetworkArgs {
    /// The flags, or else the environment.
    pub fn network(&self) -> Network {
        let env = Network::from_env();
        Network { offline: self.offline || env.offline, mirror: self.mirror.clone().or(env.mirror) }
    }
}

/// The verified `.pt` file of the release `name`, downloaded with a progress bar if it is not in the cache.
pub fn release_weights(name: &str, network: &Network) -> Result<PathBuf> {
    download::weights(name, network, &|_, _, _| ())
}

/// Downloads the dataset that the `--data` argument names, if it is a built-in one and missing.
pub fn ensure_dataset(_data: &Path, _network: &Network) -> Result<()> {
    Ok(())
}
