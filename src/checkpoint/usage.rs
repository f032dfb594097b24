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

impl Usage {
    /// Without values that no training could have recorded.
    pub(super) fn plausible(self) -> Self {
        let imgsz = self.imgsz.filter(|side| (1..=usize::from(u16::MAX)).contains(side));
        Self { imgsz, conf_thres: self.conf_thres.filter(|value| (0.0..=1.0).contains(value)), ..self }
    }
}
