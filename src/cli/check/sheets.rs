//! `check --plots`: a contact sheet of each class, of the backgrounds, and of the labels that a model disputes.

use std::path::Path;

use rayon::prelude::*;

use super::review::{Finding, in_pixels};
use crate::data::{Dataset, Sample, load_image};
use crate::eval::disputes::Dispute;
use crate::report::{Album, Bar, SHEET_TILES, contact_sheet, printable, tile};

/// Classes whose colours are green and red.
const LABEL_COLOUR: usize = 2;
const MODEL_COLOUR: usize = 0;

/// The part of an image that a tile shows, in pixels, and the boxes in it with their classes.
struct Cut<'a> {
    sample: &'a Sample,
    area: [f32; 4],
    boxes: Vec<([f32; 4], usize)>,
    /// A line below the image's name.
    remark: String,
}

pub fn draw(folder: &Path, dataset: &Dataset, findings: &[Finding]) {
    let mut by_class: Vec<Vec<Cut>> = dataset.names.iter().map(|_| Vec::new()).collect();
    let mut backgrounds = Vec::new();
    for (task, sample) in super::samples(dataset) {
        let cut = |area, boxes| Cut { sample, area, boxes, remark: task.key().into() };
        for label in in_pixels(sample) {
            let (area, class) = (label.rect.corners(), label.class as usize);
            by_class[class].push(cut(area, vec![(area, class)]));
        }
        let whole = [0.0, 0.0, sample.size.width as f32, sample.size.height as f32];
        backgrounds.extend(sample.labels.is_empty().then(|| cut(whole, Vec::new())));
    }
    let name = |class: Option<u32>| class.map_or("nothing", |class| &dataset.names[class as usize]);
    let disputed = findings.iter().take(SHEET_TILES).filter_map(|Finding { sample, dispute, .. }| {
        let Dispute { label, detection: found, .. } = dispute;
        let boxes =
            [found.map(|it| (it.rect.corners(), MODEL_COLOUR)), label.map(|it| (it.rect.corners(), LABEL_COLOUR))];
        let remark = format!("{} → {}", name(label.map(|it| it.class)), name(found.map(|it| it.class)));
        Some(Cut { sample, area: dispute.rect()?.corners(), boxes: boxes.into_iter().flatten().collect(), remark })
    });
    let mut sheets = vec![
        ("backgrounds.jpg".to_owned(), "Backgrounds".to_owned(), backgrounds),
        ("disagreements.jpg".to_owned(), "Label (green) → model (red), surest first".to_owned(), disputed.collect()),
    ];
    for (class, (name, cuts)) in dataset.names.iter().zip(by_class).enumerate() {
        let plain: String = name.chars().take(40).map(|c| if c.is_alphanumeric() { c } else { '_' }).collect();
        sheets.push((format!("class_{class}_{plain}.jpg"), format!("{class}: {}", printable(name)), cuts));
    }
    sheets.retain(|(_, _, cuts)| !cuts.is_empty());
    let (album, bar) = (Album::new(folder), Bar::new("drawing"));
    for (done, (file, title, cuts)) in sheets.iter().enumerate() {
        // At even steps, since names often sort by scene.
        let count = cuts.len().min(SHEET_TILES);
        let tiles = (0..count).into_par_iter().filter_map(|index| {
            let Cut { sample, area, boxes, remark } = &cuts[index * cuts.len() / count];
            let image = load_image(&sample.path).inspect_err(|error| tracing::warn!("{error}")).ok()?;
            let lines = [printable(&sample.path.file_name()?.to_string_lossy()), printable(remark)];
            Some((tile(&image, *area, boxes), lines))
        });
        let tiles: Vec<_> = tiles.collect();
        album.add(file, &|| Ok(contact_sheet(&format!("{title} ({} of {})", tiles.len(), cuts.len()), &tiles)));
        bar.set(done + 1, sheets.len());
    }
}
