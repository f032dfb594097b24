//! Decides the class names, and turns each label's class into an index in them.

use std::cell::Cell;
use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::PathBuf;

use unicode_normalization::UnicodeNormalization;

use super::read::RawSplit;
use super::similar;
use crate::data::DataConfig;
use crate::data::config::{MAX_CLASSES, read_name_list};
use crate::data::labels::Class;
use crate::data::problems::{Kind, Problems, excerpt};
use crate::error::Result;
use crate::files::text::folded;

/// The names of the classes.
#[derive(Default)]
pub struct Names {
    pub list: Vec<String>,
    /// They were gathered from labels that name their classes, so no id in a text file can mean one.
    pub gathered: bool,
}

/// The description's `names`; else the COCO categories, a `classes.txt`, the names in the labels, or `nc` numbers.
/// `lists` are the files like `classes.txt`, and only those in `deciding` may give the names.
pub fn names(
    config: &DataConfig,
    splits: &[&RawSplit],
    lists: &[PathBuf],
    deciding: &[PathBuf],
    problems: &mut Problems,
) -> Result<Names> {
    let lists: Vec<_> = lists.iter().filter_map(|path| Some((path, read_name_list(path).ok()?))).collect();
    let deciding: HashSet<_> = deciding.iter().collect();
    let deciding: Vec<_> = lists.iter().filter(|(path, names)| deciding.contains(path) && !names.is_empty()).collect();
    let rows = || splits.iter().flat_map(|split| &split.items).flat_map(|item| &item.labels.rows);
    let has_ids = rows().any(|row| matches!(row.class, Class::Index(_)));
    let from_categories = || {
        let mut seen = HashSet::new();
        let all = splits.iter().flat_map(|split| &split.categories).map(|category| &category.name);
        all.filter(|name| seen.insert(*name)).cloned().collect()
    };
    // Photos that were added to a folder later may bring a list with more classes.
    let grows = config.discovered.is_some();
    let list = deciding.iter().min_by_key(|(_, names)| grows.then_some(Reverse(names.len())));
    let from_list = || list.map(|(_, names)| names.clone()).unwrap_or_default();
    let from_labels = || {
        let named = rows().filter_map(|row| if let Class::Name(name) = &row.class { Some(&**name) } else { None });
        let composed = named.collect::<HashSet<_>>().into_iter().map(|name| name.nfc().collect::<String>());
        composed.collect::<BTreeSet<_>>().into_iter().collect()
    };
    // A folder that nothing describes has as many classes as its ids need.
    let ids = || rows().filter_map(|row| if let Class::Index(id) = row.class { Some(id as usize + 1) } else { None });
    let (count, numbered) =
        (config.nc.or_else(|| config.discovered.as_ref().and_then(|_| ids().max())), Cell::new(false));
    let from_count = || {
        numbered.set(config.nc.is_none());
        (0..count.unwrap_or(0).min(MAX_CLASSES + 1)).map(|class| class.to_string()).collect()
    };
    let given = || config.names.clone().unwrap_or_default();
    let mut sources: [(&dyn Fn() -> Vec<String>, bool); 5] =
        [(&given, false), (&from_categories, true), (&from_list, false), (&from_labels, true), (&from_count, false)];
    if has_ids {
        // Ids count in the list that came with them.
        sources.swap(1, 2);
        let differ = |a: &[String], b: &[String]| a.iter().zip(b).any(|(a, b)| a != b);
        if let (None, Some((first, names))) = (&config.names, list)
            && let Some((other, _)) = deciding.iter().find(|(_, listed)| differ(listed, names))
        {
            let cure = "make the ids of all labels agree, and list the classes in `names`";
            return Err(config.error(
                &[],
                format!("{} and {} number the classes differently; {cure}", first.display(), other.display()),
            ));
        }
    }
    let Some((names, gathered)) =
        sources.iter().map(|(source, gathered)| (source(), *gathered)).find(|(names, _)| !names.is_empty())
    else {
        return Err(
            config.error(&["names"], "no `names`; list the classes in the order of their ids: `names: [cat, dog]`")
        );
    };
    if names.len() > MAX_CLASSES {
        return Err(config.error(&["nc"], format!("more than the limit of {MAX_CLASSES} classes")));
    }
    if numbered.get() {
        problems.add(Kind::NumberedClasses, &config.bases.folder, None, "");
    }
    if let Some(nc) = config.nc.filter(|nc| *nc != names.len()) {
        let detail = format_args!("`nc` is {nc}, but there are {} names", names.len());
        problems.add(Kind::NamesDisagree, &config.origin, config.line(&["nc"]), detail);
    }
    let is_older = |listed: &[String]| (grows || config.holdout.is_some()) && names.starts_with(listed);
    for (path, listed) in lists.iter().filter(|(_, listed)| *listed != names && !is_older(listed)) {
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
    let (line, mut first) = (config.line(&["names"]), HashMap::new());
    for (class, name) in names.iter().enumerate() {
        let earlier = *first.entry(name).or_insert(class);
        if earlier != class {
            let detail = format_args!("classes {earlier} and {class} are both `{}`", excerpt(name));
            problems.add(Kind::RepeatedName, &config.origin, line, detail);
        }
    }
    for twins in similar::names(&names) {
        let twins: Vec<_> = twins.iter().map(|&class| format!("`{}`", excerpt(&names[class]))).collect();
        problems.add(Kind::SimilarNames, &config.origin, line, twins.join(" and "));
    }
    Ok(Names { list: names, gathered })
}

/// Maps the classes of one split to indices.
pub struct Classes<'a> {
    count: usize,
    takes_ids: bool,
    exact: HashMap<&'a str, u32>,
    folded: HashMap<String, u32>,
    /// For each of the split's COCO categories.
    categories: Vec<Option<u32>>,
}

impl<'a> Classes<'a> {
    pub fn new(Names { list: names, gathered }: &'a Names, split: &RawSplit, problems: &mut Problems) -> Self {
        // Reversed, so that the first of two equal names wins.
        let numbered = || names.iter().enumerate().rev().map(|(class, name)| (name.as_str(), class as u32));
        let folded = numbered().map(|(name, class)| (folded(name), class)).collect();
        let mut classes = Self {
            count: names.len(),
            takes_ids: !gathered,
            exact: numbered().collect(),
            folded,
            categories: Vec::new(),
        };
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
        let composed = || self.exact.get(name.nfc().collect::<String>().as_str());
        self.exact.get(name).or_else(composed).or_else(|| self.folded.get(&folded(name))).copied()
    }

    pub fn index(&self, class: &Class) -> Option<u32> {
        match class {
            Class::Index(index) => Some(*index).filter(|index| self.takes_ids && (*index as usize) < self.count),
            Class::Name(name) => self.named(name),
            Class::Category(category) => self.categories[*category as usize],
        }
    }

    /// The COCO id of each class. A class that the file lacks gets an id that the file does not use.
    pub fn category_ids(&self, split: &RawSplit) -> Vec<i64> {
        let Some(last) = split.categories.iter().map(|category| category.id).max() else { return Vec::new() };
        let mut ids: Vec<_> = (1..=self.count as i64).map(|step| last.saturating_add(step)).collect();
        // Of two categories with one name, the later wins.
        for (category, class) in split.categories.iter().zip(&self.categories) {
            if let Some(class) = class {
                ids[*class as usize] = category.id;
            }
        }
        ids
    }
}
