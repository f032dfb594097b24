//! Decides the class names, and turns each label's class into an index in them.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::PathBuf;

use super::read::RawSplit;
use crate::data::DataConfig;
use crate::data::config::{MAX_CLASSES, read_name_list};
use crate::data::labels::Class;
use crate::data::problems::{Kind, Problems, excerpt};
use crate::error::Result;

/// The description's `names`; else the COCO categories, a `classes.txt`, the names in the labels, or `nc` numbers.
pub fn names(
    config: &DataConfig,
    splits: &[&RawSplit],
    lists: &[PathBuf],
    problems: &mut Problems,
) -> Result<Vec<String>> {
    let lists: Vec<_> = lists.iter().filter_map(|path| Some((path, read_name_list(path).ok()?))).collect();
    let from_categories = || {
        let mut seen = HashSet::new();
        let all = splits.iter().flat_map(|split| &split.categories).map(|category| &category.name);
        all.filter(|name| seen.insert(*name)).cloned().collect()
    };
    let from_list = || lists.first().map(|(_, names)| names.clone()).unwrap_or_default();
    let from_labels = || {
        let rows = splits.iter().flat_map(|split| &split.items).flat_map(|item| &item.labels.rows);
        let named = rows.filter_map(|row| if let Class::Name(name) = &row.class { Some(&**name) } else { None });
        named.collect::<BTreeSet<_>>().into_iter().map(str::to_owned).collect()
    };
    let from_count = || (0..config.nc.unwrap_or(0).min(MAX_CLASSES + 1)).map(|class| class.to_string()).collect();
    let given = || config.names.clone().unwrap_or_default();
    let sources: [&dyn Fn() -> Vec<String>; 5] = [&given, &from_categories, &from_list, &from_labels, &from_count];
    let Some(names) = sources.iter().map(|source| source()).find(|names| !names.is_empty()) else {
        return Err(
            config.error(&["names"], "no `names`; list the classes in the order of their ids: `names: [cat, dog]`")
        );
    };
    if names.len() > MAX_CLASSES {
        return Err(config.error(&["nc"], format!("more than the limit of {MAX_CLASSES} classes")));
    }
    if let Some(nc) = config.nc.filter(|nc| *nc != names.len()) {
        let detail = format_args!("`nc` is {nc}, but there are {} names", names.len());
        problems.add(Kind::NamesDisagree, &config.origin, config.line(&["nc"]), detail);
    }
    for (path, listed) in lists.iter().filter(|(_, listed)| *listed != names) {
        let class = listed.iter().zip(&names).take_while(|(a, b)| a == b).count();
        let [theirs, ours] = [listed, &names]
            .map(|list| list.get(class).map_or("nothing".into(), |name| format!("`{}`", excerpt(name))));
        problems.add(
            Kind::NamesDisagree,
            path,
            Some(class as u32 + 1),
            format_args!("class {class} is {theirs} here, but {ours} in `names`"),
        );
    }
    Ok(names)
}

/// Maps the classes of one split to indices.
pub struct Classes<'a> {
    count: usize,
    exact: HashMap<&'a str, u32>,
    folded: HashMap<String, u32>,
    /// For each of the split's COCO categories.
    categories: Vec<Option<u32>>,
}

impl<'a> Classes<'a> {
    pub fn new(names: &'a [String], split: &RawSplit, problems: &mut Problems) -> Self {
        // Reversed, so that the first of two equal names wins.
        let numbered = || names.iter().enumerate().rev().map(|(class, name)| (name.as_str(), class as u32));
        let folded = numbered().map(|(name, class)| (name.to_lowercase(), class)).collect();
        let mut classes = Self { count: names.len(), exact: numbered().collect(), folded, categories: Vec::new() };
        classes.categories = split.categories.iter().map(|category| classes.named(&category.name)).collect();
        // Names that all differ are a translation, and only their order can match them.
        if let [file] = &split.coco_files[..]
            && split.categories.len() == names.len()
            && classes.categories.iter().all(Option::is_none)
        {
            classes.categories = (0..names.len() as u32).map(Some).collect();
            problems.add(
                Kind::NamesDisagree,
                file,
                None,
                "no category is in `names`, so they are matched in the order of their ids",
            );
        }
        classes
    }

    fn named(&self, name: &str) -> Option<u32> {
        self.exact.get(name).or_else(|| self.folded.get(&name.to_lowercase())).copied()
    }

    pub fn index(&self, class: &Class) -> Option<u32> {
        match class {
            Class::Index(index) => Some(*index).filter(|index| (*index as usize) < self.count),
            Class::Name(name) => self.named(name),
            Class::Category(category) => self.categories[*category as usize],
        }
    }

    /// The COCO id of each class. A class that the file lacks gets an id that the file does not use.
    pub fn category_ids(&self, split: &RawSplit) -> Vec<i64> {
        let Some(last) = split.categories.iter().map(|category| category.id).max() else { return Vec::new() };
        let mut ids: Vec<_> = (1..=self.count as i64).map(|step| last.saturating_add(step)).collect();
        // Roboflow lists an unused group first, sometimes under a class's name, so the later of two wins.
        for (category, class) in split.categories.iter().zip(&self.categories) {
            if let Some(class) = class {
                ids[*class as usize] = category.id;
            }
        }
        ids
    }
}
