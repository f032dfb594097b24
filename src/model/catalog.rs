//! Finds a model description: a file, or one of those compiled in.

use std::path::Path;

use crate::error::{Error, Result};
use crate::families::Spec;
use crate::files::text::{YAML_LIMIT, parse_yaml, read_text};

macro_rules! built_in {
    ($($name:literal),*) => { &[$(($name, include_str!(concat!("../../configs/models/", $name, ".yaml")))),*] };
}

const BUILT_IN: &[(&str, &str)] = built_in!(
    "yolov5n", "yolov5s", "yolov5m", "yolov5l", "yolov5x", "yolov5n6", "yolov5s6", "yolov5m6", "yolov5l6", "yolov5x6",
    "tiny"
);

/// Reads the file at `path` or, if there is none, the built-in model of that name.
pub fn load_spec(path: &Path) -> Result<Spec> {
    let text = if path.is_file() { read_text(path, YAML_LIMIT)? } else { built_in(path)?.to_owned() };
    Spec::from_yaml(&parse_yaml(&text, &path.display().to_string())?, path.display())
}

/// Takes the paths of YOLOv5's own checkout too, so that its command lines work. A missing file in any other folder
/// is an error, since it may be the user's own variant under a stock name.
fn built_in(path: &Path) -> Result<&'static str> {
    let written = path.to_string_lossy().replace('\\', "/").to_lowercase();
    let (folder, file) = written.rsplit_once('/').unwrap_or(("", &written));
    let name = file.trim_end_matches(".yaml").trim_end_matches(".yml");
    let stock_folder = ["", ".", "models", "models/hub", "configs/models"].contains(&folder.trim_start_matches("./"));
    match BUILT_IN.iter().find(|(known, _)| stock_folder && *known == name) {
        Some((_, text)) => Ok(text),
        None => {
            let names: Vec<_> = BUILT_IN.iter().map(|(name, _)| *name).collect();
            let cure = format!("give a model's YAML file, or one of {}", names.join(", "));
            Err(Error::input(format!("{}: no such file or built-in model; {cure}", path.display())))
        }
    }
}
