//! Looks around a dataset for what a description may have meant, when it leads to nothing.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};

use super::finder::is_bystander;
use crate::data::config::has_extension;
use crate::data::{DataConfig, is_image};

/// The description may lie in a home folder, so the look is brief.
const MAX_DEPTH: usize = 4;
const MAX_FOLDERS: usize = 500;
const MAX_ENTRIES: usize = 2000;
const MAX_SHOWN: usize = 8;
/// A folder with no more JSON files than this is taken to hold COCO files.
const MAX_TABLES: usize = 6;

#[derive(Clone, Copy, PartialEq)]
pub enum Wanted {
    Images,
    Labels,
}

/// Folders and files near the description, nearest first, each with what it holds and how to name it under `key`.
pub fn likely(config: &DataConfig, wanted: Wanted, key: &str) -> Vec<(PathBuf, String)> {
    let root = config.bases.roots.iter().find(|root| root.is_dir()).unwrap_or(&config.bases.folder);
    let place = if config.origin.is_dir() {
        format!(" in {}", config.origin.join("data.yaml").display())
    } else {
        String::new()
    };
    let mut likely = Vec::new();
    let mut offer = |path: &Path, what: String| {
        let relative = path.strip_prefix(root).unwrap_or(path).to_string_lossy().replace('\\', "/");
        let setting = key.replace("{}", if relative.is_empty() { "." } else { &relative });
        likely.push((path.to_owned(), format!("{what}; to use it, set `{setting}`{place}")));
    };
    let mut pending = VecDeque::from([(root.clone(), 0)]);
    for _ in 0..MAX_FOLDERS {
        let Some((folder, depth)) = pending.pop_front() else { break };
        let entries = std::fs::read_dir(&folder).into_iter().flatten().flatten().take(MAX_ENTRIES);
        let mut paths: Vec<_> = entries
            .filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."))
            .map(|entry| entry.path())
            .collect();
        paths.sort_unstable();
        let at_least = if paths.len() + 100 > MAX_ENTRIES { "at least " } else { "" };
        let (folders, files): (Vec<_>, Vec<_>) = paths.into_iter().partition(|path| path.is_dir());
        let below = folders.into_iter().filter(|path| depth < MAX_DEPTH && !path.ends_with("runs"));
        pending.extend(below.map(|path| (path, depth + 1)));
        let of_kind =
            |extensions: &[&str]| files.iter().filter(|path| has_extension(path, extensions)).collect::<Vec<_>>();
        let mut groups = Vec::new();
        match wanted {
            Wanted::Images => groups.push(files.iter().filter(|path| is_image(path)).collect()),
            Wanted::Labels => {
                let (mut tables, json) = (of_kind(&["csv", "tsv"]), of_kind(&["json"]));
                if json.len() > MAX_TABLES {
                    groups.push(json);
                } else {
                    tables.extend(json);
                }
                tables.into_iter().take(MAX_TABLES).for_each(|table| offer(table, "may hold the labels".into()));
                let texts = of_kind(&["txt", "xml"]).into_iter();
                groups.push(texts.filter(|path| !path.file_stem().is_some_and(is_bystander)).collect());
            }
        }
        for group in groups {
            if let Some(first) = group.first().and_then(|path: &&PathBuf| path.file_name()) {
                offer(&folder, format!("has {at_least}{} like {}", group.len(), first.display()));
            }
        }
    }
    likely.truncate(MAX_SHOWN);
    likely
}
