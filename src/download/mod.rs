//! Fetches release weights and the built-in datasets.

use std::path::{Path, PathBuf};

use crate::error::{Error, Result};

/// Whether, and from where, files may be fetched.
#[derive(Clone, Debug, Default)]
pub struct Network {
    pub offline: bool,
    pub mirror: Option<String>,
}

impl Network {
    /// What `YOLOTRAIN_OFFLINE` and `YOLOTRAIN_MIRROR` say.
    pub fn from_env() -> Self {
        Self::default()
    }
}

/// Told what is being done, and how many of how many bytes are.
pub type Progress<'a> = &'a dyn Fn(&str, u64, u64);

/// Whether `name`, such as `yolov5s`, is one of the release weights.
pub fn is_release(_name: &str) -> bool {
    false
}

/// The verified `.pt` file of a release in the cache, downloaded if it is not there.
pub fn weights(name: &str, _network: &Network, _progress: Progress) -> Result<PathBuf> {
    Err(Error::input(format!("{name} cannot be downloaded yet")))
}
