//! The choice that `devices --use` keeps in the user's configuration folder.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{Api, Description};
use crate::error::{Error, Result};
use crate::files::{atomic, folders, text};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Saved {
    version: u32,
    /// An adapter's whole name, or `cpu`.
    pub name: String,
    pub api: Option<Api>,
    /// Only tells apart adapters of one name: indices change as hardware comes and goes.
    pub index: Option<usize>,
}

impl Saved {
    /// `None` stands for the CPU.
    pub fn of(adapter: Option<&Description>) -> Self {
        Self {
            version: 1,
            name: adapter.map_or("cpu", |adapter| &adapter.name).into(),
            api: adapter.map(|adapter| adapter.api),
            index: adapter.map(|adapter| adapter.index),
        }
    }

    pub fn path() -> PathBuf {
        folders::config_dir().join("device.json")
    }

    /// A file that cannot be read gives a warning: it should not stop a run.
    pub fn load() -> Option<Self> {
        let path = Self::path();
        if !path.exists() {
            return None;
        }
        let text = text::read_text(&path, 1 << 16).map_err(|error| error.to_string());
        let saved = text.and_then(|text| serde_json::from_str(&text).map_err(|error| error.to_string()));
        let cure = "choose again with `yolotrain devices --use`";
        saved.inspect_err(|cause| tracing::warn!("{}: ignoring the saved device: {cause}; {cure}", path.display())).ok()
    }

    pub fn save(&self) -> Result<()> {
        let path = Self::path();
        std::fs::create_dir_all(folders::config_dir()).map_err(|cause| Error::writing(&path, cause))?;
        atomic::replace(&path, |out| {
            serde_json::to_writer_pretty(&mut *out, self)?;
            writeln!(out)
        })
    }

    pub fn forget() -> Result<()> {
        let path = Self::path();
        match std::fs::remove_file(&path) {
            Err(cause) if cause.kind() != std::io::ErrorKind::NotFound => Err(Error::writing(&path, cause)),
            _ => Ok(()),
        }
    }
}
