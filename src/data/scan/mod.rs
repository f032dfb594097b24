//! The scan that comes before every run: finds images and labels, checks them, and gathers what is wrong.

mod audit;
mod cache;
mod classes;
mod finder;
mod images;
mod read;

use std::collections::BTreeSet;
use std::sync::Arc;

use classes::Classes;
use read::{RawSplit, Reader, Source};

use super::labels::{Class, Row};
use super::problems::{Kind, Problem, Problems, excerpt};
use super::{DataConfig, Dataset, Progress, Sample, ScanOptions, Split, Task};
use crate::geometry::{Label, Rect};

/// The ids between 1 and 90 that COCO does not use.
const COCO_GAPS: [i64; 10] = [12, 26, 29, 30, 45, 66, 68, 69, 71, 83];

/// With `audit_size`, also looks for what would spoil training at that image size.
pub fn scan(
    config: &DataConfig,
    tasks: &[Task],
    options: &ScanOptions,
    audit_size: Option<usize>,
    progress: Progress,
) -> Dataset {
    let mut dataset = Dataset { names: Vec::new(), problems: Vec::new(), splits: Vec::new() };
    let mut reader = Reader { config, finder: finder::Finder::default(), progress };
    // Names that come from the labels must not depend on which split is asked for.
    let for_names = |task: &Task| config.names.is_none() && *task != Task::Test && config.has(*task);
    let mut read: Vec<(Vec<Task>, RawSplit, Problems)> = Vec::new();
    for task in [Task::Train, Task::Val, Task::Test].into_iter().filter(|task| tasks.contains(task) || for_names(task))
    {
        let mut problems = Problems::of(task);
        let fraction = if task == Task::Train { options.fraction } else { 1.0 };
        let outcome = config.locate(task, &mut problems).and_then(|entries| {
            let twin = read.iter_mut().find(|(_, raw, _)| raw.entries == entries && options.fraction >= 1.0);
            match twin {
                Some((served, ..)) => served.push(task),
                None => {
                    let raw = reader.read(task, entries, fraction, &mut problems)?;
                    read.push((vec![task], raw, problems));
                }
            }
            Ok(())
        });
        dataset.problems.extend(outcome.err().map(|error| Problem::unusable(Some(task), &error)));
    }

    let mut general = Problems::default();
    let named: Vec<_> = read.iter().filter(|(served, ..)| served[0] != Task::Test).map(|(_, raw, _)| raw).collect();
    let names = match classes::names(config, &named, &reader.finder.name_lists(&config.bases.folder), &mut general) {
        Ok(names) => names,
        Err(_) if options.single_cls => Vec::new(),
        Err(error) => {
            // A split that could not be read is the likelier cause.
            dataset.problems.extend(dataset.problems.is_empty().then(|| Problem::unusable(None, &error)));
            return dataset;
        }
    };
    for (served, raw, mut problems) in
        read.into_iter().filter(|(served, ..)| served.iter().any(|task| tasks.contains(task)))
    {
        let builder = Builder { config, names: &names, single_cls: options.single_cls, problems: &mut problems };
        let split = Arc::new(builder.build(raw, served[0], audit_size.filter(|_| served[0] == Task::Train)));
        dataset.splits.extend(served.into_iter().map(|task| (task, split.clone())));
        dataset.problems.extend(problems.into_vec());
    }
    dataset.names = if options.single_cls && names.len() != 1 { vec!["item".into()] } else { names };
    if audit_size.is_some() {
        audit::audit(&dataset, config, &reader.finder, &mut general);
    }
    dataset.problems.extend(general.into_vec());
    for problem in dataset.problems.iter_mut().filter(|problem| problem.split == Some(Task::Test)) {
        // Training never reads the test split, and one without labels still gives predictions.
        problem.fatal &= audit_size.is_none() && problem.kind != Kind::NoLabels;
    }
    dataset
}

/// Turns what was read into a [`Split`].
struct Builder<'a> {
    config: &'a DataConfig,
    names: &'a [String],
    single_cls: bool,
    problems: &'a mut Problems,
}

impl Builder<'_> {
    fn build(mut self, raw: RawSplit, task: Task, audit_size: Option<usize>) -> Split {
        let classes = Classes::new(self.names, &raw, self.problems);
        self.report_notes(&raw);
        self.report_classes(&raw, &classes);
        if let Some(imgsz) = audit_size {
            self.report_small_boxes(&raw, imgsz);
        }
        self.report_emptiness(&raw, task);

        let mut split =
            Split { category_ids: classes.category_ids(&raw), single_cls: self.single_cls, ..Split::default() };
        if let [entry] = &raw.entries[..] {
            split.annotations = raw.coco_files.first().cloned();
            split.is_coco = entry.ends_with("instances_val2017.json") && raw.categories.len() == 80;
            if entry.ends_with("coco/val2017.txt") {
                split.is_coco = true;
                split.category_ids = (1..=90).filter(|id| !COCO_GAPS.contains(id)).collect();
                split.annotations = Some(entry.with_file_name("annotations").join("instances_val2017.json"))
                    .filter(|file| file.is_file());
            }
        }
        let class_of = |row: &Row| if self.single_cls { Some(0) } else { classes.index(&row.class) };
        let to_sample = |item: read::Item| {
            let outlined = item.labels.rows.iter().any(|row| !row.polygon.is_empty());
            let (mut labels, mut polygons) = (Vec::with_capacity(item.labels.rows.len()), Vec::new());
            for row in item.labels.rows {
                let (Some(class), [x1, y1, x2, y2]) = (class_of(&row), row.corners) else { continue };
                labels.push(Label { rect: Rect::new(x1, y1, x2, y2), class });
                polygons.extend(outlined.then_some(row.polygon));
            }
            let id = if let Source::Coco(_, id) = item.source { Some(id) } else { None };
            Sample {
                path: item.path,
                size: item.probe.size(),
                labels,
                polygons,
                id,
                fingerprint: item.probe.fingerprint,
            }
        };
        split.samples = raw.items.into_iter().map(to_sample).collect();
        split
    }

    fn report_notes(&mut self, raw: &RawSplit) {
        let notes = || raw.items.iter().flat_map(|item| item.labels.notes.iter().map(move |note| (item, note)));
        let in_pixels = notes().filter(|(_, note)| note.kind == Kind::PixelCoordinates).count();
        // A stray row in pixels is dropped like any other bad box.
        let throughout = in_pixels >= raw.items.iter().map(|item| item.labels.rows.len()).sum();
        for (item, note) in notes() {
            let path = raw.label_path(item);
            match note.kind {
                Kind::PixelCoordinates if !throughout => {
                    self.problems.add(Kind::OutsideBox, path, note.line, format_args!("{} (in pixels?)", note.detail));
                }
                kind => self.problems.add(kind, path, note.line, &note.detail),
            }
        }
    }

    fn report_classes(&mut self, raw: &RawSplit, classes: &Classes) {
        if self.single_cls {
            return;
        }
        let (count, origin) = (self.names.len(), self.config.origin.file_name().unwrap_or_default().display());
        let (mut lowest, mut highest) = (u32::MAX, 0);
        for (item, row) in raw.items.iter().flat_map(|item| item.labels.rows.iter().map(move |row| (item, row))) {
            if let Class::Index(id) = row.class {
                (lowest, highest) = (lowest.min(id), highest.max(id));
            }
            let (kind, detail) = match &row.class {
                _ if classes.index(&row.class).is_some() => continue,
                Class::Index(id) => {
                    let cure = format!("use 0 to {} or add the name", count - 1);
                    (Kind::ClassOutOfRange, format!("class {id}, but {origin} names {count} classes; {cure}"))
                }
                Class::Name(name) => (Kind::UnknownName, format!("`{}`", excerpt(name))),
                Class::Category(index) => {
                    (Kind::UnknownName, format!("`{}`", excerpt(&raw.categories[*index as usize].name)))
                }
            };
            self.problems.add(kind, raw.label_path(item), row.line, detail);
        }
        if let Some(problem) =
            self.problems.get_mut(Kind::ClassOutOfRange).filter(|_| lowest > 0 && highest as usize == count)
        {
            problem.message += "; the ids seem to start at 1, so subtract 1 from each";
        }
    }

    fn report_small_boxes(&mut self, raw: &RawSplit, imgsz: usize) {
        for item in &raw.items {
            let size = item.probe.size().with_long_side(imgsz);
            for Row { corners: [x1, y1, x2, y2], line, .. } in &item.labels.rows {
                let (width, height) = ((x2 - x1) * size.width as f32, (y2 - y1) * size.height as f32);
                if width.min(height) <= audit::SMALLEST_SIDE {
                    let detail = format_args!("{width:.1} x {height:.1} pixels at --imgsz {imgsz}");
                    self.problems.add(Kind::SmallBox, raw.label_path(item), *line, detail);
                }
            }
        }
    }

    fn report_emptiness(&mut self, raw: &RawSplit, task: Task) {
        if raw.items.is_empty() {
            let line = self.config.line(task.spellings());
            for entry in &raw.entries {
                let detail = format_args!("no usable images (JPEG, PNG, BMP, TIFF, WebP) in {}", entry.display());
                self.problems.add(Kind::NoImages, &self.config.origin, line, detail);
            }
        } else if raw.items.iter().all(|item| item.labels.rows.is_empty()) && !self.problems.any_fatal() {
            let loose = raw.items.iter().filter(|item| !matches!(item.source, Source::Coco(..)));
            let folders: BTreeSet<_> = loose.filter_map(|item| item.path.parent()).collect();
            let places = folders.into_iter().flat_map(finder::usual_places);
            for place in raw.coco_files.iter().cloned().chain(places).take(20) {
                let detail = if place.exists() {
                    "looked here, and found no boxes for these images"
                } else {
                    "looked here, but it does not exist"
                };
                self.problems.add(Kind::NoLabels, &place, None, detail);
            }
        }
    }
}
