//! The `download` subcommand, and the downloads that other subcommands start.

use std::cell::RefCell;
use std::io::{IsTerminal, Write};
use std::path::{Path, PathBuf};

use indicatif::DecimalBytes;

use super::stdout::say;
use crate::data::Public;
use crate::download::{self, Archive, COCO_LABELS, COCO_TRAIN, COCO_VAL, COCO128, Network, Progress};
use crate::error::{Error, Result};
use crate::report::Bar;

/// A dataset download over this many bytes needs a yes.
const ASK_ABOVE: u64 = 500_000_000;

#[derive(clap::Args)]
pub struct Args {
    /// Datasets: coco128 (7 MB), coco (20 GB), coco-val (1 GB). Weights: yolov8n, yolo11n, yolo26n, yolov5nu, yolov5n
    /// and yolov5n6, each also in s, m, l and x; yolov7-tiny, yolov7, yolov7x
    #[arg(required = true, value_name = "NAME")]
    names: Vec<String>,
    #[command(flatten)]
    network: NetworkArgs,
}

/// Prints where each one is, a line each.
pub fn run(args: Args) -> Result<()> {
    let stems: Vec<_> = args.names.iter().map(|name| name.split('.').next().unwrap_or_default()).collect();
    let package = |stem: &str| PACKAGES.iter().find(|package| package.name == stem);
    if let Some(unknown) = stems.iter().find(|stem| package(stem).is_none() && !download::is_release(stem)) {
        let known: Vec<_> = PACKAGES.iter().map(|package| package.name).chain(download::release_names()).collect();
        return Err(Error::input(format!("there is no `{unknown}` to download; choose from {}", known.join(", "))));
    }
    let network = args.network.network();
    for stem in stems {
        let path = match package(stem) {
            Some(package) => package.fetch(&network, &|_| Ok(()))?,
            None => release_weights(stem, &network)?,
        };
        say!("{}", path.display());
    }
    Ok(())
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
    with_bars(|progress| download::weights(name, network, progress))
}

/// Downloads the dataset that the `--data` argument names, if it is a built-in one and missing.
pub fn ensure_dataset(data: &Path, network: &Network) -> Result<()> {
    ensure(PACKAGES.iter(), data, network)
}

/// Likewise, but only as much as validation needs.
pub fn ensure_val_split(data: &Path, network: &Network) -> Result<()> {
    ensure(PACKAGES.iter().rev(), data, network)
}

/// Whether [`ensure_dataset`] has anything to do.
pub fn lacks_dataset(data: &Path) -> bool {
    let package = PACKAGES.iter().find(|package| Some(package.dataset) == Public::named(data));
    package.is_some_and(|package| !download::is_complete(&package.dataset.folder(), package.archives))
}

fn ensure<'a>(mut packages: impl Iterator<Item = &'a Package>, data: &Path, network: &Network) -> Result<()> {
    let public = Public::named(data);
    match packages.find(|package| Some(package.dataset) == public) {
        Some(package) => package.fetch(network, &|bytes| package.ask(bytes)).map(drop),
        None => Ok(()),
    }
}

/// A dataset, or a part of one, by the name that `download` knows it by.
struct Package {
    name: &'static str,
    dataset: Public,
    archives: &'static [&'static Archive],
}

/// A whole dataset comes before its validation split.
const PACKAGES: [Package; 3] = [
    Package { name: "coco128", dataset: Public::Coco128, archives: &[&COCO128] },
    Package { name: "coco", dataset: Public::Coco, archives: &[&COCO_LABELS, &COCO_VAL, &COCO_TRAIN] },
    Package { name: "coco-val", dataset: Public::Coco, archives: &[&COCO_LABELS, &COCO_VAL] },
];

impl Package {
    fn fetch(&self, network: &Network, agree: &dyn Fn(u64) -> Result<()>) -> Result<PathBuf> {
        let folder = self.dataset.folder();
        with_bars(|progress| download::dataset(&folder, self.archives, network, agree, progress))?;
        Ok(folder)
    }

    fn ask(&self, bytes: u64) -> Result<()> {
        if bytes <= ASK_ABOVE {
            return Ok(());
        }
        let (size, room) = (DecimalBytes(bytes), DecimalBytes(2 * bytes));
        let missing = format!("{} is missing or incomplete", self.dataset.folder().display());
        if std::io::stdin().is_terminal() && std::io::stderr().is_terminal() {
            let _ = write!(std::io::stderr(), "{missing}. Download {size}, with {room} of disk to unpack it? [y/N] ");
            let answer = std::io::stdin().lines().next().and_then(Result::ok).unwrap_or_default();
            if ["y", "yes"].contains(&answer.trim().to_lowercase().as_str()) {
                return Ok(());
            }
        }
        Err(Error::input(format!(
            "{missing}; `yolotrain download {}` fetches it ({size}). If you have it elsewhere, set \
             YOLOTRAIN_DATASETS_DIR to the folder that holds `{}`",
            self.name,
            self.dataset.name()
        )))
    }
}

/// Shows each phase of `work` as a bar.
fn with_bars<T>(work: impl FnOnce(Progress) -> T) -> T {
    let current = RefCell::new(None::<(String, Bar)>);
    work(&|what, done, total| {
        let mut current = current.borrow_mut();
        current.take_if(|(label, _)| label != what);
        let (_, bar) = current.get_or_insert_with(|| (what.to_owned(), Bar::bytes(what)));
        bar.set(done as usize, total.max(done) as usize);
    })
}
