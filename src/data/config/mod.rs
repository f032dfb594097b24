//! data.yaml: where the splits are and what the classes are called.

mod discover;
mod holdout;
mod locate;
mod node;
mod splits;

use std::path::{Path, PathBuf};

pub use holdout::{Holdout, LISTS, Saved, list_row, moved_split};
pub use locate::{Bases, Disk, MAX_TAIL, parts, portable};
use node::Node;
pub use splits::Entry;
use splits::Written;

use super::builtin::{self, DEMO, Public};
use super::problems::excerpt;
use crate::error::{Error, Result};
use crate::files::text::{YAML_LIMIT, read_text};

pub const MAX_CLASSES: usize = 20_000;
const KEYS: [&str; 11] =
    ["path", "train", "val", "valid", "validation", "test", "images", "labels", "nc", "names", "kpt_shape"];
const TEMPLATE: &str = "  train: images/train\n  val: images/val\n  names: [cat, dog]";

/// A split of a dataset.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Task {
    Train,
    Val,
    Test,
}

impl Task {
    pub(super) const ALL: [Self; 3] = [Self::Train, Self::Val, Self::Test];

    /// Its key in data.yaml.
    pub fn key(self) -> &'static str {
        self.spellings()[0]
    }

    pub(super) fn spellings(self) -> &'static [&'static str] {
        match self {
            Self::Train => &["train"],
            Self::Val => &["val", "valid", "validation"],
            Self::Test => &["test"],
        }
    }
}

/// A dataset's description.
#[derive(Clone, Debug)]
pub struct DataConfig {
    /// What opens it again from any folder: an absolute path, or the name of a built-in dataset.
    pub address: PathBuf,
    /// What messages call it: its file, or its folder if it has none.
    pub(super) origin: PathBuf,
    /// What was found in a folder that nothing describes, in words.
    pub(super) discovered: Option<String>,
    /// How the validation images are taken from `train`, if they are.
    pub(super) holdout: Option<Holdout>,
    pub(super) bases: Bases,
    pub names: Option<Vec<String>>,
    pub(super) nc: Option<usize>,
    /// How many numbers follow the box in the rows of a pose dataset.
    pub(super) keypoints: Option<usize>,
    /// Keys of ours that hold something else, as other tools may write them.
    pub(super) ignored: Vec<&'static str>,
    /// The paths of each [`Task`].
    splits: [Written; 3],
    text: String,
}

impl DataConfig {
    /// Opens a data.yaml, a Darknet `.data` file, a folder with or without one, or a built-in dataset.
    pub fn open(data: &Path) -> Result<Self> {
        if let Some(public) = Public::named(data) {
            let folder = public.folder();
            return Self::parse(
                public.yaml(),
                format!("{}.yaml", public.name()).into(),
                folder.parent().unwrap_or(&folder),
            );
        }
        if builtin::name_in(data).is_some_and(|name| Some(name) == DEMO.strip_suffix(".yaml")) {
            return Ok(Self { address: DEMO.into(), origin: DEMO.into(), ..Self::open(&super::shapes::demo()?)? });
        }
        let path = absolute(data)?;
        if !path.is_dir() {
            return Self::read(&path);
        }
        let mut config = match description_in(&path)? {
            Some(file) => Self::read(&file)?,
            None => Self::parse("", path.clone(), &path)?,
        };
        config.complete_from(&path)?;
        Ok(config)
    }

    fn read(file: &Path) -> Result<Self> {
        let mut text = read_text(file, YAML_LIMIT)?;
        if has_extension(file, &["data"]) {
            text = text.lines().map(|line| line.replacen('=', ": ", 1).replacen("classes", "nc", 1) + "\n").collect();
        }
        Self::parse(&text, file.to_owned(), file.parent().unwrap_or(file))
    }

    pub(super) fn parse(text: &str, origin: PathBuf, folder: &Path) -> Result<Self> {
        let root = Node::parse(text, &origin.display().to_string())?;
        let bases = Bases::new(folder, None);
        let mut config = Self {
            address: origin.clone(),
            origin,
            discovered: None,
            holdout: None,
            bases,
            names: None,
            nc: None,
            keypoints: None,
            ignored: Vec::new(),
            splits: Default::default(),
            text: text.to_owned(),
        };
        if !matches!(root, Node::Map(_)) {
            return Err(config.error(&[], format!("not a dataset description; one looks like this:\n{TEMPLATE}")));
        }
        let get = |key: &str| root.get(&[key]);
        if let Some(node) = get("path") {
            let path = node.text().ok_or_else(|| config.error(&["path"], "`path` must be one folder"))?;
            config.bases = Bases::new(folder, Some(path));
        }
        match get(holdout::SOURCE) {
            Some(source) => config.read_saved_split(&root, source)?,
            None => config.read_splits(&root).and_then(|()| config.read_share())?,
        }
        config.keypoints = get("kpt_shape").map(|node| config.read_keypoints(node)).transpose()?;
        config.nc = get("nc").and_then(Node::text).and_then(|text| text.parse().ok());
        config.names = get("names").map(|node| config.read_names(node)).transpose()?.filter(|names| !names.is_empty());
        Ok(config)
    }

    fn read_keypoints(&self, node: &Node) -> Result<usize> {
        let numbers = node.items().iter().map(|item| item.text()?.parse::<u16>().ok());
        match numbers.collect::<Option<Vec<_>>>().as_deref() {
            Some(&[count @ 1..=u16::MAX, each @ (2 | 3)]) => Ok(usize::from(count) * usize::from(each)),
            _ => {
                Err(self
                    .error(&["kpt_shape"], "`kpt_shape` must be the number of keypoints and 2 or 3, such as [17, 3]"))
            }
        }
    }

    fn read_names(&self, node: &Node) -> Result<Vec<String>> {
        let wrong = |what: String| self.error(&["names"], what);
        let names = match node {
            Node::Text(text) | Node::Null(text) => match self.bases.find(text) {
                Ok(found) if found.path.is_file() => read_name_list(&found.path)?,
                _ => {
                    let cure =
                        "write a list, such as `names: [cat, dog]`, or the path of a file with a name on each line";
                    return Err(wrong(format!("`names` is the text `{}`; {cure}", excerpt(text))));
                }
            },
            Node::Map(pairs) => by_index(pairs.iter()).map_err(wrong)?,
            Node::List(items) => match items.iter().map(|item| item.text().map(str::to_owned)).collect() {
                Some(names) => names,
                // `- 0: cat` mixes the two forms.
                None => {
                    let pairs = items.iter().map(|item| if let Node::Map(pairs) = item { Some(pairs) } else { None });
                    let cure = || wrong("each name must be text; put names with `:` or `[` in quotes".into());
                    by_index(pairs.collect::<Option<Vec<_>>>().ok_or_else(cure)?.into_iter().flatten())
                        .map_err(wrong)?
                }
            },
        };
        if names.len() > MAX_CLASSES {
            return Err(wrong(format!("{} names, but the limit is {MAX_CLASSES} classes", names.len())));
        }
        match names.iter().position(|name| name.trim().is_empty()) {
            Some(class) => {
                Err(wrong(format!("class {class} has no name; give it one, in quotes if it starts with `#`")))
            }
            None => Ok(names.iter().map(|name| name.trim().to_owned()).collect()),
        }
    }

    /// The line of the last top-level entry with one of these keys.
    pub(super) fn line(&self, keys: &[&str]) -> Option<u32> {
        let starts = |line: &str| {
            let key = line.split(':').next().unwrap_or(line).trim_end().trim_matches(['"', '\'']);
            keys.iter().any(|wanted| key.eq_ignore_ascii_case(wanted))
        };
        self.text.lines().zip(1..).filter(|(line, _)| starts(line)).last().map(|(_, number)| number)
    }

    pub(super) fn error(&self, keys: &[&str], what: impl std::fmt::Display) -> Error {
        let line = self.line(keys).map_or(String::new(), |line| format!(":{line}"));
        Error::input(format!("{}{line}: {what}", self.origin.display()))
    }
}

fn by_index<'a>(pairs: impl Iterator<Item = &'a (String, Node)>) -> Result<Vec<String>, String> {
    let mut numbered = Vec::new();
    for (key, node) in pairs {
        // In braces, `0:cat` is one key with no value.
        let (index, name) = match key.split_once(':') {
            Some((index, name)) if node.text() == Some("") => (index, Some(name)),
            _ => (key.as_str(), node.text()),
        };
        let wrong =
            || format!("`{}` in `names` is not a class number with a name; write lines like `0: cat`", excerpt(key));
        numbered.push(index.trim().parse::<usize>().ok().zip(name).ok_or_else(wrong)?);
    }
    numbered.sort_unstable();
    match numbered.iter().enumerate().find(|(expected, (index, _))| index != expected) {
        Some((expected, (index, _))) => {
            Err(format!("`names` has {index} where {expected} should be; number the classes from 0, without gaps"))
        }
        None => Ok(numbered.into_iter().map(|(_, name)| name.to_owned()).collect()),
    }
}

/// Reads a file like `classes.txt`, with a name on each line.
pub fn read_name_list(path: &Path) -> Result<Vec<String>> {
    let text = read_text(path, YAML_LIMIT)?;
    Ok(text.lines().map(str::trim).filter(|name| !name.is_empty()).map(str::to_owned).collect())
}

/// Whether a file has one of these extensions, in any case.
pub fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    path.extension().is_some_and(|found| extensions.iter().any(|wanted| found.eq_ignore_ascii_case(wanted)))
}

/// The file or folder that `--data` means.
fn absolute(data: &Path) -> Result<PathBuf> {
    let given = if data.exists() { data.to_owned() } else { portable(&data.to_string_lossy()) };
    let shown = data.display();
    if !given.exists() {
        let cure = format!(
            "give a folder of labelled images, a data.yaml, or one of the built-in coco128.yaml, coco.yaml and {DEMO}"
        );
        return Err(Error::input(format!("{shown}: no such file; {cure}")));
    }
    let path = locate::tidy(std::path::absolute(&given).map_err(|cause| Error::reading(data, cause))?);
    if has_extension(&path, &["json"]) && path.is_file() {
        let cure = "give its folder, or write a data.yaml that names it:\n  train: annotations/train.json\n  val: annotations/val.json";
        // JSON is YAML too, so only an annotation file is turned away.
        if !read_text(&path, YAML_LIMIT).is_ok_and(|text| !text.contains("\"images\":")) {
            return Err(Error::input(format!("{shown}: --data takes a dataset description, not annotations; {cure}")));
        }
    }
    Ok(path)
}

fn description_in(folder: &Path) -> Result<Option<PathBuf>> {
    let entries = std::fs::read_dir(folder).map_err(|cause| Error::reading(folder, cause))?;
    let is_description = |file: &PathBuf| {
        let hidden = file.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"._"));
        has_extension(file, &["yaml", "yml", "data"]) && !hidden && file.is_file()
    };
    let mut found: Vec<_> = entries.flatten().map(|entry| entry.path()).filter(is_description).collect();
    found.sort_unstable();
    let usual = found.iter().position(|file| file.file_stem().is_some_and(|stem| stem == "data" || stem == "dataset"));
    match usual {
        Some(index) => Ok(Some(found.swap_remove(index))),
        None if found.len() <= 1 => Ok(found.pop()),
        None => Err(Error::input(format!(
            "{}: several YAML files in this folder; give --data the one that describes the dataset",
            folder.display()
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<DataConfig> {
        DataConfig::parse(text, "data.yaml".into(), Path::new("nowhere"))
    }

    #[test]
    fn every_form_of_names_gives_the_same_list() {
        for text in [
            "names: [cat, dog]",
            "names:\n- cat\n- dog",
            "names:\n  1: dog\n  0: cat",
            "names:\n  0:cat\n  1:dog",
            "names:\n\t'0':\tcat \n\t'1':\tdog\t# 🐕",
            "names:\n  0: cat\n\t1: dog",
            "```yaml\nnames: [cat, dog]\n```",
            "names: {0:cat, 1:dog}",
            "names:\n  - 0: cat\n  - 1: dog",
            "Names:[‘cat’, ‘dog’]",
        ] {
            assert_eq!(parse(text).unwrap().names.unwrap(), ["cat", "dog"], "{text}");
        }
    }

    #[test]
    fn names_stay_as_they_were_written() {
        let names = parse("names: [no, true, 1, 007, 1.10, 1e3, 0x1F, null, 猫, \"\\u732B\"]").unwrap().names.unwrap();
        assert_eq!(names, ["no", "true", "1", "007", "1.10", "1e3", "0x1F", "null", "猫", "猫"]);
    }

    #[test]
    fn escapes_in_names_are_meant_and_in_paths_are_separators() {
        let config = parse("names:\n- \"caf\\xE9\\_noir\"\nval: \"set\\_new\"").unwrap();
        assert_eq!(config.splits[Task::Val as usize].paths, ["set/_new"]);
        assert_eq!(config.names.unwrap(), ["café\u{a0}noir"]);
    }

    #[test]
    fn of_a_repeated_key_the_last_wins() {
        let config = parse("names: [a, b]\ntrain: old\nnames: {0: dog, 0: cat}\ntrain: new").unwrap();
        assert_eq!(config.line(&["train"]), Some(4));
        assert_eq!(config.splits[Task::Train as usize].paths, ["new"]);
        assert_eq!(config.names.unwrap(), ["cat"]);
    }

    #[test]
    fn wrong_names_are_an_error_with_the_line_and_the_cure() {
        for (names, cure) in [
            ("\n  1: cat\n  2: dog", "from 0"),
            (" cat, dog", "write a list"),
            ("\n  cat: 0", "`0: cat`"),
            ("\n  0: #cat", "in quotes"),
            (" [[a], b]", "must be text"),
        ] {
            let error = parse(&format!("train: a\nnames:{names}")).unwrap_err().to_string();
            assert!(error.starts_with("data.yaml:2: ") && error.contains(cure), "{error}");
        }
    }

    #[test]
    fn backslashes_are_separators_in_any_quotes() {
        for text in
            [r"valid: set\train\new", r"val: 'set\train\new'", r#"val: "set\train\new\""#, r#"val: "set\\train\\new""#]
        {
            let entry = &parse(text).unwrap().splits[Task::Val as usize].paths[0];
            assert_eq!(portable(entry), Path::new("set/train/new"), "{text}");
        }
    }

    #[test]
    fn the_built_in_descriptions_have_cocos_classes() {
        for name in ["coco.yaml", "coco128"] {
            let public = Public::named(Path::new(name)).unwrap();
            let names = parse(public.yaml()).unwrap().names.unwrap();
            assert_eq!((names.len(), names[79].as_str()), (80, "toothbrush"));
        }
    }
}
