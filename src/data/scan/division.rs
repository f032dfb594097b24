//! Holds validation images out from the others, or chooses them by the lists that an earlier run saved.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::hash::{Hash, Hasher};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use xxhash_rust::xxh3::{Xxh3, xxh3_64_with_seed};

use super::cache::ScanCache;
use super::copies::{self, Closeness, Groups, Index, Look};
use super::images::LIST_LIMIT;
use super::list::Listing;
use super::read::spread_subset;
use super::sides::{self, Group};
use crate::data::config::{Holdout, LISTS, Saved, list_row};
use crate::data::problems::{Kind, Problems, excerpt};
use crate::data::{DataConfig, Dataset, Progress, Sample, ScanOptions, Split, Task};
use crate::error::Result;
use crate::files::text::read_text;

/// The same for every run, so that all commands and all values of `--seed` see one split.
const SEED: u64 = 0;

/// A split that is not the dataset's own, ready to be saved.
#[derive(Clone, Debug)]
pub struct Division {
    files: Saved,
    origin: PathBuf,
    /// For a new split: where it is remembered, and whether each image, by its content, is for validation.
    sides: Option<(u64, HashMap<u64, bool>)>,
}

impl Division {
    /// Writes the lists and their data.yaml, and remembers each image's side for later runs.
    pub fn save(&self, folder: &Path) -> Result<()> {
        self.files.write(folder, &self.origin)?;
        if let Some((key, sides)) = &self.sides {
            let memory = memory(*key);
            let earlier = memory.records.clone();
            memory.store(&earlier.iter().chain(sides).map(|(content, side)| (*content, side)).collect());
            tracing::info!("The split is saved in {}, as {} and data.yaml", folder.display(), LISTS.join(", "));
        }
        Ok(())
    }

    /// What `--data` is for the split that is saved in `folder`.
    pub fn address(folder: &Path) -> PathBuf {
        Saved::path_in(folder)
    }

    /// Equal for equal splits.
    pub fn digest(&self) -> u64 {
        hash(&self.files.lists)
    }
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = Xxh3::new();
    value.hash(&mut hasher);
    hasher.finish()
}

fn memory(key: u64) -> ScanCache<bool> {
    ScanCache::open_in("splits", key)
}

fn rows(list: &str) -> impl Iterator<Item = (&str, u32)> {
    list.lines().map(str::trim).zip(1..).filter(|(row, _)| !row.is_empty() && !row.starts_with('#'))
}

fn read_lists([train, val]: &[PathBuf; 2]) -> Result<[String; 2]> {
    Ok([read_text(train, LIST_LIMIT)?, read_text(val, LIST_LIMIT)?])
}

/// Keeps the images that the list of `task` names.
pub fn choose(listing: &mut Listing, lists: &[PathBuf; 2], task: Task, problems: &mut Problems) -> Result<()> {
    let (texts, own) = (read_lists(lists)?, usize::from(task == Task::Val));
    let present: HashSet<_> = listing.images.iter().map(|(path, _)| list_row(path)).collect();
    let listed: HashSet<_> = texts.iter().flat_map(|text| rows(text)).map(|(row, _)| row).collect();
    let unlisted = present.iter().filter(|row| !listed.contains(row.as_str())).count();
    if unlisted > 0 && task == Task::Train {
        let cure = "for a split that has them, give --data the dataset itself";
        tracing::info!("Images that are in neither list of this saved split are not used ({unlisted}); {cure}");
    }
    listing.missing = 0;
    for (row, line) in rows(&texts[own]).filter(|(row, _)| !present.contains(*row)) {
        problems.add(Kind::MissingImage, &lists[own], Some(line), row);
        listing.missing += 1;
    }
    let chosen: HashSet<_> = rows(&texts[own]).map(|(row, _)| row).collect();
    listing.images.retain(|(path, _)| chosen.contains(list_row(path).as_str()));
    listing.chosen_by = Some(lists[own].clone());
    Ok(())
}

pub struct Divider<'a> {
    pub config: &'a DataConfig,
    /// As the dataset has them, even if all classes count as one.
    pub names: &'a [String],
    pub options: &'a ScanOptions,
    pub progress: Progress<'a>,
}

impl Divider<'_> {
    /// Does what the description's holdout asks. For a share, `dataset` has all images as its train or val.
    pub fn divide(&self, dataset: &mut Dataset, problems: &mut Problems) -> Result<()> {
        let (lists, sides) = match &self.config.holdout {
            None => return Ok(()),
            Some(Holdout::Lists(_)) if dataset.verdict().is_err() => return Ok(()),
            Some(Holdout::Lists(lists)) => (read_lists(lists)?, None),
            &Some(Holdout::Share(share)) => {
                let Some((_, pool)) = dataset.splits.iter().find(|(task, _)| *task != Task::Test).cloned() else {
                    return Ok(());
                };
                dataset.splits.retain(|(task, _)| *task == Task::Test);
                dataset.splits.insert(0, (Task::Train, pool.clone()));
                if dataset.verdict().is_err() {
                    return Ok(());
                }
                let looks = copies::looks(&pool.samples, self.progress);
                let key = hash((list_row(&self.config.bases.folder), share.to_bits()));
                let in_val = self.draw(&pool, &looks, share, &memory(key).records, problems)?;
                let [train, val] = [false, true].map(|side| {
                    let own = pool.samples.iter().zip(&in_val).filter(|(_, in_val)| **in_val == side);
                    own.map(|(sample, _)| sample.clone()).collect::<Vec<_>>()
                });
                let lists = [&train, &val].map(|samples| list_of(samples));
                let [train, val] = [train, val].map(|samples| pool.part(samples));
                self.report(&train, &val, problems);
                let train = pool.part(spread_subset(train.samples, self.options.fraction));
                dataset.splits.splice(..1, [(Task::Train, Arc::new(train)), (Task::Val, Arc::new(val))]);
                (lists, Some((key, looks.iter().map(|look| look.content).zip(in_val).collect())))
            }
        };
        let files = Saved { description: self.config.describe_split(self.names), lists };
        dataset.division = Some(Division { files, origin: self.config.origin.clone(), sides });
        Ok(())
    }

    /// Whether each image is for validation. Rules give way only as far as it takes to have boxes on both sides.
    fn draw(
        &self,
        pool: &Split,
        looks: &[Look],
        share: f64,
        earlier: &HashMap<u64, bool>,
        problems: &mut Problems,
    ) -> Result<Vec<bool>> {
        let (samples, index, nothing) = (&pool.samples, Index::new(looks), HashMap::new());
        let levels = [Closeness::Near, Closeness::Reencoded, Closeness::Identical];
        for (kept, closeness) in [earlier, &nothing].into_iter().flat_map(|kept| levels.map(|level| (kept, level))) {
            let members = together(samples, looks, &index, closeness);
            // The pictures of a fixed camera are all alike, each to the next.
            if closeness == Closeness::Near && members.iter().any(|group| group.len() > (samples.len() / 2).max(4)) {
                continue;
            }
            let groups: Vec<_> = members.iter().map(|members| group(members, samples, looks, kept)).collect();
            let mut in_val = vec![false; samples.len()];
            for (members, side) in members.iter().zip(sides::assign(&groups, share)) {
                members.iter().for_each(|&image| in_val[image] = side);
            }
            let has_boxes =
                |side| samples.iter().zip(&in_val).any(|(sample, own)| *own == side && !sample.labels.is_empty());
            if !(has_boxes(false) && has_boxes(true)) {
                continue;
            }
            if closeness != Closeness::Near {
                let detail = "most images look alike, so near copies may be on both sides, and scores too high";
                problems.add(Kind::UnevenSplit, &self.config.origin, None, detail);
            }
            for ((sample, look), side) in samples.iter().zip(looks).zip(&in_val) {
                if earlier.get(&look.content).is_some_and(|before| before != side) {
                    problems.add(Kind::UnevenSplit, &sample.path, None, "it was on the other side in an earlier run");
                }
            }
            return Ok(in_val);
        }
        let cure = "label more images, or for a first try give `train` and `val` the same folder in a data.yaml";
        let what = format!("no class is in two different images, so none can be held out for validation; {cure}");
        Err(self.config.error(Task::Val.spellings(), what))
    }

    fn report(&self, train: &Split, val: &Split, problems: &mut Problems) {
        let (held, all) = (val.samples.len(), train.samples.len() + val.samples.len());
        tracing::info!("Holding out {held} of {all} images for validation");
        if self.options.single_cls {
            return;
        }
        let [train, val] = [train, val].map(|split| split.class_counts(self.names.len()));
        for (class, name) in
            self.names.iter().enumerate().filter(|(class, _)| (train[*class] == 0) != (val[*class] == 0))
        {
            let side = if train[class] == 0 { "train" } else { "val" };
            let detail = format_args!("`{}` is not in {side}", excerpt(name));
            problems.add(Kind::OneSidedClass, &self.config.origin, None, detail);
        }
    }
}

fn list_of(samples: &[Sample]) -> String {
    let mut rows: Vec<_> = samples.iter().map(|sample| list_row(&sample.path) + "\n").collect();
    rows.dedup();
    rows.concat()
}

/// The groups of copies.
fn together(samples: &[Sample], looks: &[Look], index: &Index, closeness: Closeness) -> Vec<Vec<usize>> {
    let mut groups = Groups::new(samples.len());
    groups.join_by(|image| Some(looks[image].content));
    if closeness != Closeness::Identical {
        // Roboflow names each augmented copy `SOURCE.rf.HASH.jpg`.
        groups.join_by(|image| Some(samples[image].path.file_name()?.to_str()?.split_once(".rf.")?.0));
    }
    index.join(closeness, &mut groups);
    groups.into_members()
}

fn group(members: &[usize], samples: &[Sample], looks: &[Look], earlier: &HashMap<u64, bool>) -> Group {
    // The likely original decides, so that adding a smaller copy, or one called `a (2).jpg`, changes nothing.
    let rank = |&image: &usize| {
        let Sample { path, size, .. } = &samples[image];
        (std::cmp::Reverse(size.area()), path.file_name().map(|name| name.len()), looks[image].content)
    };
    let content = members.iter().map(rank).min().map_or(0, |(_, _, content)| content);
    let classes = members.iter().flat_map(|&image| &samples[image].labels).map(|label| label.class);
    Group {
        draw: (xxh3_64_with_seed(&content.to_le_bytes(), SEED) >> 11) as f64 / (1_u64 << 53) as f64,
        images: members.len(),
        classes: classes.collect::<BTreeSet<_>>().into_iter().collect(),
        // What has been trained on can never be validated on.
        earlier: members.iter().filter_map(|&image| earlier.get(&looks[image].content).copied()).min(),
    }
}
