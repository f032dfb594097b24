//! Turns what was read of one split into samples, and reports what is wrong with it.

use std::collections::BTreeSet;
use std::path::PathBuf;

use super::classes::{Classes, Names};
use super::read::{self, RawSplit, Source};
use super::survey::{Wanted, likely};
use super::{audit, finder, similar};
use crate::data::config::Entry;
use crate::data::labels::{Class, Row};
use crate::data::problems::{Kind, Problems, excerpt};
use crate::data::{Audit, DataConfig, Sample, Split, Task};
use crate::geometry::{Label, Rect};

/// The ids between 1 and 90 that COCO does not use.
const COCO_GAPS: [i64; 10] = [12, 26, 29, 30, 45, 66, 68, 69, 71, 83];

pub struct Builder<'a> {
    pub config: &'a DataConfig,
    /// Empty if none were found.
    pub names: &'a Names,
    pub single_cls: bool,
    pub problems: &'a mut Problems,
    /// Those of the whole dataset.
    pub general: &'a mut Problems,
}

impl Builder<'_> {
    pub fn build(mut self, raw: RawSplit, task: Task, audit: Option<Audit>) -> Split {
        let classes = Classes::new(self.names, &raw, self.problems);
        self.report_notes(&raw);
        self.report_classes(&raw, &classes);
        if let Some(Audit { imgsz, .. }) = audit {
            if task == Task::Train {
                self.report_small_boxes(&raw, imgsz);
            }
            self.report_similar_boxes(&raw, &classes);
        }
        self.report_emptiness(&raw, task);

        let mut split =
            Split { category_ids: classes.category_ids(&raw), single_cls: self.single_cls, ..Split::default() };
        if let [Entry { path: entry, .. }] = &raw.entries[..] {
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
                kind if kind.is_general() => self.general.add(kind, path, note.line, &note.detail),
                kind => self.problems.add(kind, path, note.line, &note.detail),
            }
        }
        for item in &raw.items {
            if item.probe.deep {
                self.general.add(Kind::DeepImage, &item.path, None, "");
            }
            for row in item.labels.rows.iter().filter(|row| !row.polygon.is_empty()) {
                self.general.add(Kind::Polygon, raw.label_path(item), row.line, "");
            }
        }
    }

    fn report_classes(&mut self, raw: &RawSplit, classes: &Classes) {
        if self.single_cls || self.names.list.is_empty() {
            return;
        }
        let (count, origin) = (self.names.list.len(), self.config.origin.file_name().unwrap_or_default().display());
        let (mut lowest, mut highest) = (u32::MAX, 0);
        for (item, row) in raw.items.iter().flat_map(|item| item.labels.rows.iter().map(move |row| (item, row))) {
            if let Class::Index(id) = row.class {
                (lowest, highest) = (lowest.min(id), highest.max(id));
            }
            let (kind, detail) = match &row.class {
                _ if classes.index(&row.class).is_some() => continue,
                Class::Index(id) if self.names.gathered => (Kind::UnnamedId, format!("class {id}")),
                Class::Index(id) => {
                    let (named, ids) = match count {
                        1 => ("one class".into(), "0".into()),
                        _ => (format!("{count} classes"), format!("0 to {}", count - 1)),
                    };
                    (
                        Kind::ClassOutOfRange,
                        format!("class {id}, but {origin} names {named}; use {ids} or add the name"),
                    )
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

    fn report_similar_boxes(&mut self, raw: &RawSplit, classes: &Classes) {
        let name = |row: &Row| {
            let name = classes.index(&row.class).and_then(|class| self.names.list.get(class as usize));
            name.map_or("a box".into(), |name| format!("`{}`", excerpt(name)))
        };
        for item in &raw.items {
            let rows = &item.labels.rows;
            for (first, second, iou) in similar::boxes(&rows.iter().map(|row| row.corners).collect::<Vec<_>>()) {
                let (first, second) = (&rows[first], &rows[second]);
                let image = || format!("in {}", item.path.file_name().unwrap_or_default().display());
                let place = first.line.map_or_else(image, |line| format!("on line {line}"));
                let detail = format!("{} has IoU {iou:.2} with {} {place}", name(second), name(first));
                self.problems.add(Kind::SimilarBox, raw.label_path(item), second.line, detail);
            }
        }
    }

    fn report_emptiness(&mut self, raw: &RawSplit, task: Task) {
        let (origin, line, key) = (&self.config.origin, self.config.line(task.spellings()), task.key());
        let kind = if raw.items.is_empty() {
            for entry in &raw.entries {
                let detail = format_args!("no usable images (JPEG, PNG, BMP, TIFF, WebP) in {}", entry.path.display());
                self.problems.add(Kind::NoImages, origin, line, detail);
            }
            Kind::NoImages
        } else if raw.lost > (raw.listed / 2).max(1) {
            // The rule that stops a run under way.
            let detail = format_args!("{} of {} images are missing or skipped", raw.lost, raw.listed);
            self.problems.add(Kind::MostImagesLost, origin, line, detail);
            Kind::MostImagesLost
        } else if raw.items.iter().all(|item| item.labels.rows.is_empty()) && !self.problems.any_fatal() {
            self.report_label_places(raw);
            Kind::NoLabels
        } else {
            return;
        };
        let (wanted, setting) = match kind {
            Kind::NoLabels => (Wanted::Labels, format!("labels: {{{key}: {{}}}}")),
            _ if self.problems.get_mut(Kind::MissingImage).is_some() => {
                (Wanted::Images, format!("images: {{{key}: {{}}}}"))
            }
            _ if raw.listed == 0 => (Wanted::Images, format!("{key}: {{}}")),
            // The images are there, and their own warnings say what is wrong with them.
            _ => return,
        };
        let files = raw.items.iter().filter(|item| !matches!(item.source, Source::Nowhere));
        let read: BTreeSet<_> = files.flat_map(|item| raw.label_path(item).ancestors().take(2)).collect();
        let is_new = |(path, _): &(PathBuf, String)| wanted == Wanted::Images || !read.contains(path.as_path());
        for (path, what) in likely(self.config, wanted, &setting).into_iter().filter(is_new) {
            self.problems.add(kind, &path, None, what);
        }
    }

    fn report_label_places(&mut self, raw: &RawSplit) {
        let declared: Vec<_> = raw.entries.iter().filter_map(|entry| entry.labels.clone()).collect();
        let loose = raw.items.iter().filter(|item| declared.is_empty() && !matches!(item.source, Source::Coco(..)));
        let folders: BTreeSet<_> = loose.filter_map(|item| item.path.parent()).collect();
        let usual = folders.into_iter().flat_map(finder::usual_places);
        for place in raw.coco_files.iter().chain(&declared).cloned().chain(usual).take(20) {
            let detail = if place.exists() {
                "looked here, and found no boxes for these images"
            } else {
                "looked here, but it does not exist"
            };
            self.problems.add(Kind::NoLabels, &place, None, detail);
        }
    }
}
