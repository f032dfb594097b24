//! The datasets that are found by name, and where they live.

use std::path::{Path, PathBuf};

use crate::files::folders::cache_dir;

/// The name of the generated dataset: coloured shapes at 96 pixels.
pub const DEMO: &str = "shapes.yaml";

/// `YOLOTRAIN_DATASETS_DIR`, else `datasets` in the cache folder. It may not exist yet.
pub fn datasets_dir() -> PathBuf {
    let chosen = std::env::var_os("YOLOTRAIN_DATASETS_DIR").filter(|folder| !folder.is_empty());
    let folder = chosen.map_or_else(|| cache_dir().join("datasets"), PathBuf::from);
    std::path::absolute(&folder).unwrap_or(folder)
}

/// The bare name in `NAME`, `NAME.yaml` or `data/NAME.yaml`, unless the user has a file of that name.
pub(super) fn name_in(data: &Path) -> Option<&str> {
    let text = data.to_str()?;
    let file = ["data/", "data\\"].iter().find_map(|folder| text.strip_prefix(folder)).unwrap_or(text);
    (!data.exists()).then(|| file.strip_suffix(".yaml").unwrap_or(file))
}

/// A public dataset whose description is compiled in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Public {
    Coco128,
    Coco,
}

impl Public {
    /// The dataset that a `--data` argument means, if it is one of these.
    pub fn named(data: &Path) -> Option<Self> {
        let name = name_in(data)?;
        [Self::Coco128, Self::Coco].into_iter().find(|public| public.name() == name)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Coco128 => "coco128",
            Self::Coco => "coco",
        }
    }

    /// The folder with its `images` and `labels`. A copy that YOLOv5 left in `../datasets` saves a download.
    pub fn folder(self) -> PathBuf {
        let own = datasets_dir().join(self.name());
        let beside =
            std::env::current_dir().ok().and_then(|here| Some(here.parent()?.join("datasets").join(self.name())));
        let parts: &[&str] = match self {
            Self::Coco128 => &["images/train2017", "labels/train2017"],
            Self::Coco => &["images/val2017", "labels/val2017", "val2017.txt", "images/train2017", "train2017.txt"],
        };
        beside.filter(|folder| !own.exists() && parts.iter().all(|part| folder.join(part).exists())).unwrap_or(own)
    }

    pub(super) fn yaml(self) -> &'static str {
        match self {
            Self::Coco128 => include_str!("../../data/coco128.yaml"),
            Self::Coco => include_str!("../../data/coco.yaml"),
        }
    }
}
