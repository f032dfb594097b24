//! A validation split that is taken from `train`: `val: 0.2`, and the files in which a run keeps the result.

use std::path::{Path, PathBuf};

use super::locate::tidy;
use super::node::Node;
use super::splits::Written;
use super::{Bases, DataConfig, Task, portable};
use crate::data::labels::number;
use crate::error::{Error, Result};
use crate::files::atomic;
use crate::files::text::{YAML_LIMIT, read_text};

/// The key of a saved split that describes the dataset which its lists choose from.
pub const SOURCE: &str = "split_from";
const DESCRIPTION: &str = "data.yaml";
/// The lists of train and val.
pub const LISTS: [&str; 2] = ["train.txt", "val.txt"];
const HEADING: &str = "# A split that yolotrain saved as";

#[derive(Clone, Debug, PartialEq)]
pub enum Holdout {
    /// About this share of the images is for validation.
    Share(f64),
    /// These files list the images of train and of val.
    Lists([PathBuf; 2]),
}

impl DataConfig {
    /// Takes a `val` that is a number, and no path, for a share.
    pub(super) fn read_share(&mut self) -> Result<()> {
        let [text] = &self.splits[Task::Val as usize].paths[..] else { return Ok(()) };
        let Some(share) = number(text).filter(|_| self.bases.find(text).is_err()) else { return Ok(()) };
        if share <= 0.0 || share >= 1.0 {
            let what = format!("`val: {text}` was not found, and is no share of `train` between 0 and 1, such as 0.2");
            return Err(self.error(Task::Val.spellings(), what));
        }
        self.holdout = Some(Holdout::Share(share));
        self.splits[Task::Val as usize] = Written::default();
        Ok(())
    }

    pub(super) fn read_saved_split(&mut self, root: &Node, source: &Node) -> Result<()> {
        let path = |node: &Node, key: &str| {
            let found = node.get(&[key]).and_then(Node::text).map(|text| self.bases.folder.join(portable(text)));
            found.ok_or_else(|| self.error(&[SOURCE], format!("a split with `{SOURCE}` needs one path as `{key}`")))
        };
        let (lists, folder) = ([path(root, "train")?, path(root, "val")?], path(source, "path")?);
        (self.holdout, self.bases) = (Some(Holdout::Lists(lists)), Bases::new(&folder, None));
        self.read_splits(source)
    }

    /// The description of a saved split of this dataset. `names` may be empty.
    pub(in crate::data) fn describe_split(&self, names: &[String]) -> String {
        let [train, val] = LISTS;
        let mut text = format!("train: {train}\nval: {val}\n");
        if !names.is_empty() {
            text += "names:\n";
            text.extend(names.iter().enumerate().map(|(class, name)| format!("  {class}: {}\n", quoted(name))));
        }
        if let Some(numbers) = self.keypoints {
            let each = if numbers % 3 == 0 { 3 } else { 2 };
            text += &format!("kpt_shape: [{}, {each}]\n", numbers / each);
        }
        let root = self.bases.roots.iter().find(|root| root.is_dir()).unwrap_or(&self.bases.folder);
        let root = tidy(root.clone());
        text += &format!("# The images that the lists choose from, with their labels.\n{SOURCE}:\n");
        text += &format!("  path: {}\n", quoted(&list_row(&root)));
        let list = |paths: &[String]| {
            let place = |written: &String| {
                let Ok(found) = self.bases.find(written) else { return quoted(written) };
                let path = tidy(found.path);
                let below = list_row(path.strip_prefix(&root).unwrap_or(&path));
                quoted(if below.is_empty() { "." } else { &below })
            };
            format!("[{}]", paths.iter().map(place).collect::<Vec<_>>().join(", "))
        };
        let tasks = [Task::Train, Task::Test].into_iter().filter(|task| self.has(*task));
        let splits: Vec<_> = tasks.map(|task| (task.key(), &self.splits[task as usize])).collect();
        text.extend(splits.iter().map(|(key, split)| format!("  {key}: {}\n", list(&split.paths))));
        for key in ["images", "labels"] {
            let given =
                splits.iter().map(|(task, split)| (task, if key == "images" { &split.images } else { &split.labels }));
            let given = given.filter(|(_, paths)| !paths.is_empty());
            let pairs: Vec<_> = given.map(|(task, paths)| format!("{task}: {}", list(paths))).collect();
            text.extend((!pairs.is_empty()).then(|| format!("  {key}: {{{}}}\n", pairs.join(", "))));
        }
        text
    }
}

/// A YAML string that reads back as it is.
fn quoted(text: &str) -> String {
    let escaped = |c: char| match c {
        '"' | '\\' | '\u{feff}' | '\u{fffe}' | '\u{ffff}' => format!("\\u{:04x}", c as u32),
        c if c.is_control() || (c.is_whitespace() && c != ' ') => format!("\\u{:04x}", c as u32),
        c => c.to_string(),
    };
    format!("\"{}\"", text.chars().map(escaped).collect::<String>())
}

/// A path as one line of a list.
pub fn list_row(path: &Path) -> String {
    let plain = |c: char| match c {
        '\\' if cfg!(windows) => '/',
        c if c.is_control() || c == '\u{feff}' => char::REPLACEMENT_CHARACTER,
        c => c,
    };
    path.components().collect::<PathBuf>().to_string_lossy().chars().map(plain).collect()
}

/// The contents of a saved split's files.
#[derive(Clone, Debug, Hash)]
pub struct Saved {
    pub description: String,
    pub lists: [String; 2],
}

fn heading(file: &Path) -> String {
    format!("{HEADING} {}\n", quoted(&list_row(file)))
}

fn starts_with(file: &Path, start: &str) -> bool {
    file.is_file() && read_text(file, YAML_LIMIT).is_ok_and(|text| text.starts_with(start))
}

impl Saved {
    /// Where the description is once it is saved in `folder`.
    pub fn path_in(folder: &Path) -> PathBuf {
        let file = folder.join(DESCRIPTION);
        std::path::absolute(&file).map_or(file, tidy)
    }

    /// `origin` is the description that the split was read from. Only files of an earlier split are replaced.
    pub fn write(&self, folder: &Path, origin: &Path) -> Result<()> {
        let (file, lists) = (Self::path_in(folder), LISTS.map(|name| folder.join(name)));
        if file == origin && starts_with(&file, &heading(&file)) {
            return Ok(());
        }
        let mut present = [&file].into_iter().chain(&lists).filter(|path| path.exists());
        if let Some(theirs) = present.next().filter(|_| !starts_with(&file, HEADING)) {
            let what = "the run's split would replace this file; choose another --project or --name";
            return Err(Error::input(format!("{}: {what}", theirs.display())));
        }
        atomic::replace(&file, |out| write!(out, "{}{}", heading(&file), self.description))?;
        let mut contents = lists.iter().zip(&self.lists);
        contents.try_for_each(|(path, rows)| atomic::replace(path, |out| out.write_all(rows.as_bytes())))
    }
}

/// The description in the run `folder`, if it is the one that was saved as `data`, wherever the folder was then.
pub fn moved_split(data: &Path, folder: &Path) -> Option<PathBuf> {
    Some(Saved::path_in(folder)).filter(|file| starts_with(file, &heading(data)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<DataConfig> {
        DataConfig::parse(text, "data.yaml".into(), Path::new("nowhere"))
    }

    #[test]
    fn a_share_may_be_written_in_any_notation_but_must_be_one() {
        for val in ["val: 0.25", "valid: .25", "validation: 25%", "val: 0,25"] {
            assert_eq!(parse(&format!("train: a\n{val}")).unwrap().holdout, Some(Holdout::Share(0.25)), "{val}");
        }
        for val in ["0", "1", "20", "-0.2"] {
            let error = parse(&format!("train: a\nval: {val}")).unwrap_err().to_string();
            assert!(error.starts_with("data.yaml:2") && error.contains("between 0 and 1"), "{error}");
        }
    }

    #[test]
    fn a_saved_description_reads_back_with_any_names() {
        let names =
            ["007", "a: \"b\" #c", "back\\slash", "“curled”", "no\u{a0}break", "猫\t[", "null"].map(String::from);
        let config = parse("train: [a, b]\nval: 0.2\ntest: c\nlabels: notes\nkpt_shape: [5, 2]").unwrap();
        let again = parse(&config.describe_split(&names)).unwrap();
        assert_eq!((again.names.as_deref(), again.keypoints), (Some(&names[..]), Some(10)));
        let [train, _, test] = &again.splits;
        assert_eq!([&train.paths[..], &train.labels, &test.paths].concat(), ["a", "b", "notes", "c"]);
    }
}
