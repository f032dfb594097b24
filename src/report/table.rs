//! A validation as text: a row per class, the speed and COCO's figures.

use console::{Alignment, measure_text_width, pad_str};

use super::words;
use crate::metrics::Delivery;
use crate::metrics::results::{COCO_FIGURES, Metrics, Speed, Validation};

pub const HEADINGS: [&str; 7] = ["Class", "Images", "Instances", "P", "R", "mAP50", "mAP50-95"];

/// A name and the six figures under [`HEADINGS`].
pub struct Row<'a> {
    /// `None` for the row of all classes.
    pub class: Option<usize>,
    pub name: &'a str,
    pub figures: [String; 6],
}

/// All classes together, then every class. One without labels has no metrics and counts in no mean.
pub fn rows(results: &Validation) -> Vec<Row<'_>> {
    let figures = |images: usize, instances: usize, metrics: Option<&Metrics>| {
        let scores = metrics.map(|m| [m.precision, m.recall, m.map50, m.map50_95].map(|value| format!("{value:.3}")));
        let [precision, recall, map50, map50_95] = scores.unwrap_or(["-"; 4].map(String::from));
        [images.to_string(), instances.to_string(), precision, recall, map50, map50_95]
    };
    let all = figures(results.images, results.instances, Some(&results.metrics));
    let mut labelled = results.classes.iter().peekable();
    let classes = results.names.iter().enumerate().map(|(class, name)| {
        let figures = match labelled.next_if(|result| result.class == class) {
            Some(result) => figures(result.images, result.instances, Some(&result.metrics)),
            None => figures(0, 0, None),
        };
        Row { class: Some(class), name, figures }
    });
    std::iter::once(Row { class: None, name: "all", figures: all }).chain(classes).collect()
}

pub fn text(results: &Validation, per_class: bool) -> String {
    let [name, figures @ ..] = HEADINGS;
    let mut lines = vec![(name.to_owned(), figures.map(String::from))];
    let shown = rows(results).into_iter().filter(|row| per_class || row.class.is_none());
    lines.extend(shown.map(|row| (words::printable(row.name), row.figures)));

    // Padding goes by columns on the screen, of which a Chinese character takes two.
    let width = lines.iter().map(|(name, _)| measure_text_width(name)).max().unwrap_or(0).min(40);
    let mut text = String::new();
    for (name, figures) in lines {
        let name = pad_str(&name, width, Alignment::Left, None);
        text += &format!("{name}{}\n", figures.map(|figure| format!(" {figure:>9}")).concat());
    }
    text += &format!("P and R are at confidence {:.3}, where F1 is best. ", results.best_confidence);
    text += &format!("mAP is by {}.\n", results.rules.definition());
    text += &format!("Speed: {}\n", speed(&results.speed));
    if let Some(coco) = &results.coco {
        text += "\nBy COCO's definition:\n";
        text.extend(COCO_FIGURES.iter().zip(coco).map(|((_, name), value)| format!(" {name} = {value:.3}\n")));
    }
    if let Some(delivery) = &results.delivery {
        text += "\n`detect` pads and shrinks pictures differently, so it has a threshold of its own.\n";
        let command = words::printable(&words::command_line(&delivery.command));
        text += &format!("{}\n  {command}\n", delivered(delivery, results.images));
    }
    text
}

/// What `detect` finds, in a sentence. The split has `images`.
pub fn delivered(delivery: &Delivery, images: usize) -> String {
    let (counts, tried) = (delivery.counts, delivery.scored.images);
    let sample = if tried < images { format!(" in {tried} of the {images} images") } else { String::new() };
    let which = if delivery.is_best { "its best" } else { "the usual one, since none finds anything" };
    format!(
        "At confidence {}, {which}, it finds {} of {}{sample} (recall {}), with {} (precision {}).",
        delivery.confidence,
        counts.found,
        words::counted(counts.labels(), "object"),
        share(counts.recall()),
        words::counted(counts.false_alarms, "false alarm"),
        share(counts.precision()),
    )
}

/// Three decimals, or a dash.
pub fn share(value: Option<f64>) -> String {
    value.map_or("-".into(), |value| format!("{value:.3}"))
}

pub fn speed(speed: &Speed) -> String {
    format!("{:.1} ms loading, {:.1} ms inference, {:.1} ms NMS per image", speed.load, speed.inference, speed.nms)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::fixtures::validation;

    #[test]
    fn columns_line_up_whatever_the_script() {
        let text = text(&validation(&["cat", "红细胞", "e\u{301}clair", "\x1b[2J"]), true);
        let widths: Vec<_> = text.lines().take(6).map(measure_text_width).collect();
        assert_eq!(widths, [66; 6], "{text}");
        assert!(!text.contains('\x1b'));
    }

    #[test]
    fn a_class_without_labels_has_a_row_without_metrics() {
        let mut results = validation(&["a", "b", "c"]);
        results.classes.remove(1);
        let rows = rows(&results);
        assert_eq!(rows[2].figures, ["0", "0", "-", "-", "-", "-"]);
        assert_eq!(rows[3].figures[4], format!("{:.3}", results.classes[1].metrics.map50));
    }
}
