//! Weight files: PyTorch's `.pt`, which we only read, and our `.mpk`, which holds all it takes to predict or resume.

mod message_pack;
mod mpk;
mod pickle;
mod pt;
mod record;
mod storage;
#[cfg(test)]
mod tests;
mod usage;

use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

pub use usage::Usage;

use crate::error::{Error, Result};
use crate::families::{Architecture, Spec};
use crate::files::{atomic, text};
use crate::net::engine::State;
use crate::net::params::check_weights;
use crate::net::weights::{Weights, first_non_finite};

/// The largest model, yolov5x6, takes 2.8 GB with all of Adam's state.
const MAX_FILE_BYTES: u64 = 4 << 30;
/// Per model. yolov5x6 has about 1000.
const MAX_TENSORS: usize = 50_000;
const MAX_RANK: usize = 8;
const MAX_NAME_BYTES: usize = 256;

#[derive(Clone, Debug, PartialEq)]
pub struct Checkpoint {
    pub spec: Spec,
    /// One for each of `spec.nc` classes.
    pub names: Vec<String>,
    /// What to predict with: the EMA, where there is one. Check them against the graph before use.
    pub weights: Weights,
    pub usage: Usage,
    pub training: Option<Training>,
}

/// What it takes to resume.
#[derive(Clone, Debug, PartialEq)]
pub struct Training {
    pub state: State,
    /// The trainer's own settings and counters.
    pub progress: serde_json::Value,
}

/// Which of a file's two models to take.
#[derive(Clone, Copy, PartialEq)]
enum Prefer {
    Ema,
    Trained,
}

/// Why a file cannot be loaded.
#[derive(Debug)]
enum Fault {
    /// Holds what is wrong.
    Damaged(String),
    /// Holds the format version.
    Newer(u64),
    /// Whole, but of no use to us. Holds the reason and the cure.
    Unsuitable(String),
    /// Already complete with the file's name.
    Reported(Error),
}

impl From<&str> for Fault {
    fn from(what: &str) -> Self {
        Self::Damaged(what.into())
    }
}

impl From<String> for Fault {
    fn from(what: String) -> Self {
        Self::Damaged(what)
    }
}

/// Loads a `.pt` or `.mpk` file, telling them apart by content.
pub fn load(path: &Path) -> Result<Checkpoint> {
    read(path, Prefer::Ema).map_err(|fault| explain(path, fault))
}

/// Loads the start of a new run: as in YOLOv5, the trained model rather than its EMA, and no training state.
pub fn load_for_transfer(path: &Path) -> Result<Checkpoint> {
    let mut checkpoint = read(path, Prefer::Trained).map_err(|fault| explain(path, fault))?;
    if let Some(training) = checkpoint.training.take() {
        checkpoint.weights = training.state.model;
    }
    Ok(checkpoint)
}

/// What fills an `.mpk` file. What [`load`] would refuse is not written. `path` names it in errors.
pub fn writer<'a>(
    path: &Path,
    (spec, names, usage): (&'a Spec, &'a [String], &'a Usage),
    weights: &'a Weights,
    training: Option<(&'a State, &'a serde_json::Value)>,
) -> Result<impl FnOnce(&mut dyn Write) -> io::Result<()> + use<'a>> {
    let refuse = |reason: String| Error::failed(format!("{}: not saved, because {reason}", path.display()));
    // Gradients are exempt: mixed precision may overflow them, and the next update then discards them.
    let state = training.iter().flat_map(|(it, _)| [&it.model, &it.ema, &it.first_moment, &it.second_moment]);
    if let Some(name) = state.chain([weights]).find_map(first_non_finite) {
        return Err(refuse(format!("{name} is not finite")));
    }
    let contents = mpk::Contents::new((spec, names, usage), weights, training).map_err(refuse)?;
    Ok(move |out: &mut dyn Write| contents.write(out))
}

impl Checkpoint {
    /// The model that the weights belong to. Fails if they do not fit it.
    pub fn architecture(&self, origin: impl std::fmt::Display) -> Result<Architecture> {
        let model = Architecture::build(&self.spec, &origin)?;
        check_weights(&model.graph, &self.weights, origin).map(|()| model)
    }

    /// Writes an `.mpk` file atomically and durably.
    pub fn save(&self, path: &Path) -> Result<()> {
        let training = self.training.as_ref().map(|training| (&training.state, &training.progress));
        atomic::replace(path, writer(path, (&self.spec, &self.names, &self.usage), &self.weights, training)?)
    }
}

fn read(path: &Path, prefer: Prefer) -> Result<Checkpoint, Fault> {
    // A wrong file may be huge, so look at its start before reading it all.
    let mut start = Vec::new();
    let opened = std::fs::File::open(path).and_then(|file| file.take(64).read_to_end(&mut start));
    opened.map_err(|cause| Fault::Reported(Error::reading(path, cause)))?;
    recognise(&start)?;
    let bytes = text::read_bytes(path, MAX_FILE_BYTES).map_err(Fault::Reported)?;
    decode(&bytes, prefer, &path.display().to_string())
}

enum Format {
    Pt,
    Mpk,
}

fn recognise(start: &[u8]) -> Result<Format, Fault> {
    let unsuitable = |text: &str| Err(Fault::Unsuitable(text.into()));
    match start {
        [] => Err("it is empty".into()),
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => unsuitable(
            "this is a safetensors file, which is for PyTorch; give the .mpk or .pt file that it was exported from",
        ),
        [b'P', b'K', ..] => Ok(Format::Pt),
        [0x80, 2..=5, ..] => unsuitable(
            "this is a bare pickle or a file from before PyTorch 1.6; load it in a current PyTorch and save it again",
        ),
        [0x81..=0x8f | 0xde, ..] => Ok(Format::Mpk),
        [0x08, _, 0x12 | 0x1a | 0x3a, ..] => unsuitable(
            "this is an ONNX file, which is for other programs to run; give the .mpk or .pt file that it was exported from",
        ),
        _ if start.starts_with(b"version https://git-lfs") => {
            unsuitable("this is a Git LFS pointer, not the weights; fetch them with `git lfs pull`")
        }
        _ if start.trim_ascii_start().starts_with(b"<") => {
            unsuitable("this is a web page, not the weights; download the file itself again")
        }
        _ => Err("it begins like neither a .pt nor an .mpk file".into()),
    }
}

fn decode(bytes: &[u8], prefer: Prefer, origin: &str) -> Result<Checkpoint, Fault> {
    let checkpoint = match recognise(bytes)? {
        Format::Pt => pt::read(bytes, prefer, origin)?,
        Format::Mpk => mpk::read(bytes)?,
    };
    match first_non_finite(&checkpoint.weights) {
        Some(name) => Err(Fault::Unsuitable(format!("{name} is not finite: its training diverged; use other weights"))),
        None => Ok(checkpoint),
    }
}

fn explain(path: &Path, fault: Fault) -> Error {
    let (problem, cure) = match fault {
        Fault::Reported(error) => return error,
        Fault::Unsuitable(reason) => return Error::input(format!("{}: {reason}", path.display())),
        Fault::Damaged(what) => (format!("damaged, or not a checkpoint: {what}"), "copy or download it again"),
        Fault::Newer(version) => (
            format!("written in a newer format, version {version}, while this program reads up to {}", mpk::VERSION),
            "update yolotrain",
        ),
    };
    let mut message = format!("{}: {problem}; {cure}", path.display());
    let intact = intact_neighbours(path);
    if !intact.is_empty() {
        message += ", or use an intact checkpoint beside it:";
    }
    for (other, resumable) in intact {
        message += &format!("\n  {} (for {})", other.display(), if resumable { "--resume" } else { "--weights" });
    }
    Error::input(message)
}

/// The newest few `.mpk` files beside `path` that load, and whether each can be resumed.
fn intact_neighbours(path: &Path) -> Vec<(PathBuf, bool)> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let mut others: Vec<_> = (std::fs::read_dir(folder).into_iter().flatten().flatten())
        .map(|entry| (entry.metadata().and_then(|data| data.modified()).ok(), path.with_file_name(entry.file_name())))
        .filter(|(_, other)| other != path && other.is_file() && other.extension().is_some_and(|it| it == "mpk"))
        .collect();
    others.sort();
    let check = |(_, other): (_, PathBuf)| read(&other, Prefer::Ema).ok().map(|it| (other, it.training.is_some()));
    others.into_iter().rev().take(10).filter_map(check).take(3).collect()
}
