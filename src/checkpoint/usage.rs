//! What a model remembers of its training, so that later commands need not be told.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// Files from before this was recorded have none of it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Usage {
    /// The long side of its training images.
    pub imgsz: Option<usize>,
    /// What `--data` takes to open its dataset from any folder.
    pub data: Option<PathBuf>,
    /// Whether that dataset's classes were taken as one.
    pub single_cls: bool,
    /// Where `detect`'s F1 was best on the validation split.
    pub conf_thres: Option<f32>,
}
