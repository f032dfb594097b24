//! `report.html`: one page that needs no other file, no script and no network.

use super::markup::{self, image, section, table, text};
use super::pictures::Curve;
use super::{About, Training, table, words};
use crate::metrics::results::{COCO_FIGURES, Mark, Picture, Validation};

/// The page's pictures, encoded. Those that are missing are left out.
#[derive(Default)]
pub struct Figures {
    /// PNG, as are the next two.
    pub history: Option<Vec<u8>>,
    /// In the order of [`Curve::ALL`].
    pub curves: [Option<Vec<u8>>; 4],
    pub confusion: Option<Vec<u8>>,
    /// JPEG, in the order of the gallery.
    pub misses: Vec<Option<Vec<u8>>>,
    pub false_alarms: Vec<Option<Vec<u8>>>,
}

pub fn page(about: &About, results: &Validation, training: Option<&Training>, figures: &Figures) -> String {
    let title = if training.is_some() { "Training report" } else { "Validation report" };
    let history = figures.history.as_ref().map(|png| image("png", png, "Losses and metrics by epoch", ""));
    let gallery = &results.gallery;
    let body = [
        headline(results),
        section("Dataset warnings", &warnings(about)),
        section("Read with care", &cautions(results)),
        section("Run", &run(about, results, training)),
        section("Training", &history.unwrap_or_default()),
        section("Classes", &classes(results)),
        section("By COCO's definition", &coco(results)),
        section("Curves", &curves(figures)),
        section("Confusion matrix", &confusion(results, figures)),
        section("Worst misses", &photos(&gallery.misses, &figures.misses)),
        section("Worst false alarms", &photos(&gallery.false_alarms, &figures.false_alarms)),
    ];
    markup::page(title, &format!("mAP50 {:.3}", results.metrics.map50), &body.concat())
}

fn headline(results: &Validation) -> String {
    let card = |name: &str, value: Option<f64>| format!("<div>{name}<b>{}</b></div>", table::share(value));
    let mut cards = card("mAP50", Some(results.metrics.map50)) + &card("mAP50-95", Some(results.metrics.map50_95));
    let mut notes = format!(
        "<p class=\"note\">On {} with {}. mAP is by {}, and depends on no threshold.</p>\n",
        words::counted(results.images, "image"),
        words::counted(results.instances, "label"),
        results.rules.definition(),
    );
    if let Some(delivery) = &results.delivery {
        cards += &card("Precision", delivery.counts.precision());
        cards += &card("Recall", delivery.counts.recall());
        cards += &card("Confidence threshold", Some(delivery.confidence));
        notes += &format!(
            "<p class=\"note\">The other figures on this page are those of <code>detect</code>. {} Precision is the share \
             of detections that are right, and recall the share of objects that are found. To see these detections, or \
             those in other photos:</p>\n<pre>{}</pre>\n",
            table::delivered(delivery, results.images),
            text(&words::command_line(&delivery.command)),
        );
    }
    format!("<div class=\"cards\">{cards}</div>\n{notes}")
}

fn warnings(about: &About) -> String {
    let lines = |warning: &String| warning.lines().map(text).collect::<Vec<_>>().join("\n");
    about.warnings.iter().map(|warning| format!("<pre class=\"warning\">{}</pre>\n", lines(warning))).collect()
}

fn cautions(results: &Validation) -> String {
    results.cautions.iter().map(|caution| format!("<p>{}</p>\n", text(caution))).collect()
}

fn run(about: &About, results: &Validation, training: Option<&Training>) -> String {
    let mut facts =
        vec![("Device", text(&about.device)), ("Dataset", text(&about.dataset)), ("Model", text(&about.model))];
    if let Some(training) = training {
        if let Some(kept) = training.kept_row() {
            let fitter = training.fitter_than(kept);
            let note = fitter.map(|best| format!("; epoch {} was fitter, but its model was not saved", best.epoch + 1));
            facts.push((
                "Best epoch",
                format!("{} of {}{}", kept.epoch + 1, training.rows.len(), note.unwrap_or_default()),
            ));
        }
        if training.images > 0 {
            let (speed, time) = (words::speed(training.images, training.seconds), words::duration(training.seconds));
            facts.push(("Training speed", format!("{speed}, over {} images in {time}", training.images)));
        }
        facts.extend(training.memory.map(|bytes| ("GPU memory", words::memory(bytes))));
    }
    facts.push(("Validation speed", table::speed(&results.speed)));
    facts.push(("Program", concat!("yolotrain ", env!("CARGO_PKG_VERSION")).into()));
    let list: String = facts.iter().map(|(name, value)| format!("<dt>{name}</dt><dd>{value}</dd>\n")).collect();
    let command = match about.command.is_empty() {
        true => String::new(),
        false => format!("<p>To run it again:</p>\n<pre>{}</pre>", text(&words::command_line(&about.command))),
    };
    let resume = |(epochs, arguments): &(usize, Vec<String>)| {
        let command = text(&words::command_line(arguments));
        format!("\n<p>After {epochs} epochs it was resumed with other settings:</p>\n<pre>{command}</pre>")
    };
    let resumes: String = training.iter().flat_map(|training| &training.resumes).map(resume).collect();
    format!("<dl>\n{list}</dl>\n{command}{resumes}")
}

fn classes(results: &Validation) -> String {
    let mut headings = vec!["Images", "Instances", "mAP50", "mAP50\u{2011}95"];
    let mut note = String::new();
    if let Some(delivery) = &results.delivery {
        headings.extend(["Found", "Missed", "False alarms", "Precision", "Recall", "Own threshold"]);
        note = format!(
            "\n<p class=\"note\">Counts, precision and recall are at confidence {}. A class's own threshold is the best \
             one if only that class matters.</p>",
            delivery.confidence
        );
    }
    let row = |row: table::Row| {
        let (style, index) = row.class.map_or(("all", String::new()), |class| ("", class.to_string()));
        let [images, instances, _, _, map50, map50_95] = row.figures;
        let mut figures = vec![images, instances, map50, map50_95];
        if let Some(delivery) = &results.delivery {
            let own = row.class.map(|class| delivery.classes[class]);
            let counts = own.map_or(delivery.counts, |own| own.counts);
            figures.extend([counts.found, counts.missed, counts.false_alarms].map(|count| count.to_string()));
            let threshold = own.and_then(|own| own.best_confidence);
            figures.extend([counts.precision(), counts.recall(), threshold].map(table::share));
        }
        let figures: String = figures.iter().map(|figure| format!("<td>{figure}</td>")).collect();
        format!("<tr class=\"{style}\"><td>{index}</td><td class=\"name\">{}</td>{figures}</tr>\n", text(row.name))
    };
    let rows: String = table::rows(results).into_iter().map(row).collect();
    let headings: String = headings.iter().map(|heading| format!("<th>{heading}</th>")).collect();
    table(&format!("<th>#</th><th class=\"name\">Class</th>{headings}"), &rows) + &note
}

fn coco(results: &Validation) -> String {
    let Some(values) = &results.coco else { return String::new() };
    let lines = COCO_FIGURES.iter().zip(values).map(|((_, name), value)| format!("{name} = {value:.3}\n"));
    format!("<pre>{}</pre>", lines.collect::<String>())
}

fn curves(figures: &Figures) -> String {
    let drawn = Curve::ALL.iter().zip(&figures.curves);
    let images: String =
        drawn.filter_map(|(curve, png)| Some(image("png", png.as_ref()?, curve.title(), ""))).collect();
    if images.is_empty() { images } else { format!("<div class=\"grid\">{images}</div>") }
}

/// The matrix, and its largest errors in words, which stay legible with any number of classes.
fn confusion(results: &Validation, figures: &Figures) -> String {
    let confusion = results.delivery.as_ref().map_or(&results.confusion, |delivery| &delivery.scored.confusion);
    let side = confusion.classes + 1;
    let cells = confusion.counts.iter().map(|(&(predicted, truth), &count)| (count, predicted, truth));
    let mut errors: Vec<_> = cells.filter(|&(count, predicted, truth)| count > 0 && predicted != truth).collect();
    errors.sort_by_key(|&(count, ..)| std::cmp::Reverse(count));
    let name = |class: usize| results.names.get(class).map_or("<i>nothing</i>".into(), |name| text(name));
    let row = |&(count, predicted, truth): &(u32, usize, usize)| {
        let (truth, predicted) = (name(truth), name(predicted));
        format!("<tr><td class=\"name\">{truth}</td><td class=\"name\">{predicted}</td><td>{count}</td></tr>\n")
    };
    let size = if side <= 12 { "small" } else { "" };
    let mut html =
        figures.confusion.as_ref().map(|png| image("png", png, "Confusion matrix", size)).unwrap_or_default();
    if !errors.is_empty() {
        let heading = "<th class=\"name\">Labelled</th><th class=\"name\">Detected</th><th>Times</th>";
        html += &format!("\n<p class=\"note\">The commonest errors at confidence {}:</p>\n", confusion.confidence);
        html += &table(heading, &errors.iter().take(10).map(row).collect::<String>());
    }
    html
}

fn photos(pictures: &[Picture], jpegs: &[Option<Vec<u8>>]) -> String {
    let wrong = |marks: &[Mark]| marks.iter().filter(|mark| !mark.matched).count();
    let figure = |(picture, jpeg): (&Picture, &Option<Vec<u8>>)| {
        Some(format!(
            "<figure>{}<figcaption>{}<br>Missed: {} of {}. False alarms: {}.</figcaption></figure>\n",
            image("jpeg", jpeg.as_ref()?, "A validation image with its mistakes", ""),
            text(&picture.path.file_name().unwrap_or_default().to_string_lossy()),
            wrong(&picture.labels),
            picture.labels.len(),
            wrong(&picture.detections),
        ))
    };
    let figures: String = pictures.iter().zip(jpegs).filter_map(figure).collect();
    if figures.is_empty() {
        return figures;
    }
    format!(
        "<p class=\"note\">Cut from the photos. Yellow: a label that was missed. Red: a detection with no label, \
         which may also mean that a label is lacking. Thin blue: a right detection.</p>\n\
         <div class=\"grid\">\n{figures}</div>"
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::fixtures::validation;

    #[test]
    fn names_stay_text_wherever_they_appear() {
        let hostile = "<script>alert(1)&lt;";
        let mut results = validation(&[hostile, "dog"]);
        results.gallery.misses[0].path = hostile.into();
        results.delivery.as_mut().unwrap().command = vec![hostile.into()];
        let [device, dataset, model] = [hostile; 3].map(String::from);
        let about = About {
            device,
            dataset,
            model,
            warnings: vec![hostile.into()],
            command: vec![hostile.into()],
            names: results.names.clone(),
        };
        let page = page(&about, &results, None, &Figures { misses: vec![Some(vec![0])], ..Figures::default() });
        assert!(!page.contains("<script"));
        // A warning, three facts, two commands, the class table, four of the commonest errors and the photo.
        assert_eq!(page.matches("&lt;script&gt;alert(1)&amp;lt;").count(), 12);
    }

    #[test]
    fn one_threshold_runs_through_the_page() {
        let page = page(&About::default(), &validation(&["a", "b"]), None, &Figures::default());
        assert_eq!(page.matches("onfidence 0.612").count(), 3, "{page}");
        assert!(page.contains("Precision<b>0.750</b>") && page.contains("with 6 false alarms"), "{page}");
        assert!(!page.contains("0.25") && !page.contains("0.500"), "{page}");
    }

    #[test]
    fn the_best_epoch_is_the_one_that_was_saved() {
        let mut rows = crate::report::fixtures::rows(3);
        rows[2].metrics.map50_95 = 0.0;
        let said = |kept_epoch| {
            let training = Training { rows: rows.clone(), kept_epoch, ..Training::default() };
            run(&About::default(), &validation(&["a"]), Some(&training))
        };
        assert!(said(Some(2)).contains("<dd>3 of 3; epoch 2 was fitter, but its model was not saved</dd>"));
        assert!(said(Some(1)).contains("<dd>2 of 3</dd>") && said(None).contains("<dd>2 of 3</dd>"));
    }
}
