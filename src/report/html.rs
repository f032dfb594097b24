//! `report.html`: one page that needs no other file, no script and no network.

use base64::Engine;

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
    format!(
        "<!doctype html>\n<html lang=\"en\">\n<head>\n<meta charset=\"utf-8\">\n\
         <meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; img-src data:; style-src 'unsafe-inline'\">\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
         <title>{title}: mAP50 {:.3}</title>\n<style>\n{}</style>\n</head>\n<body>\n<h1>{title}</h1>\n{}</body>\n</html>\n",
        results.metrics.map50,
        include_str!("report.css"),
        body.concat(),
    )
}

/// Users' text, made inert and kept from turning the direction of what surrounds it.
fn text(text: &str) -> String {
    let escaped = words::printable(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    format!("<bdi>{escaped}</bdi>")
}

fn section(title: &str, body: &str) -> String {
    if body.is_empty() { String::new() } else { format!("<h2>{title}</h2>\n{body}\n") }
}

fn image(format: &str, bytes: &[u8], description: &'static str, class: &'static str) -> String {
    let data = base64::engine::general_purpose::STANDARD.encode(bytes);
    format!("<img class=\"{class}\" alt=\"{description}\" src=\"data:image/{format};base64,{data}\">")
}

fn table(heading: &str, rows: &str) -> String {
    format!("<div class=\"scroll\"><table>\n<tr>{heading}</tr>\n{rows}</table></div>")
}

fn headline(results: &Validation) -> String {
    let (m, confidence) = (&results.metrics, results.best_confidence);
    let cards = [
        ("mAP50", m.map50),
        ("mAP50-95", m.map50_95),
        ("Precision", m.precision),
        ("Recall", m.recall),
        ("Best confidence", confidence),
    ];
    format!(
        "<div class=\"cards\">{}</div>\n<p class=\"note\">On {} images with {} labels. Precision is the share of \
         detections that are right, and recall the share of labels that are found. Both are read at the confidence \
         that balances them best, so start with <code>detect --conf-thres {confidence:.3}</code>. mAP is by {}.</p>\n",
        cards.map(|(name, value)| format!("<div>{name}<b>{value:.3}</b></div>")).concat(),
        results.images,
        results.instances,
        results.rules.definition(),
    )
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
    let [name, figures @ ..] = table::HEADINGS;
    let figures = figures.map(|heading| format!("<th>{heading}</th>")).concat();
    let row = |row: table::Row| {
        let (style, index) = row.class.map_or(("all", String::new()), |class| ("", class.to_string()));
        let figures = row.figures.map(|figure| format!("<td>{figure}</td>")).concat();
        format!("<tr class=\"{style}\"><td>{index}</td><td class=\"name\">{}</td>{figures}</tr>\n", text(row.name))
    };
    let rows: String = table::rows(results).into_iter().map(row).collect();
    table(&format!("<th>#</th><th class=\"name\">{name}</th>{figures}"), &rows)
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
    let side = results.confusion.classes + 1;
    let cells = results.confusion.counts.iter().map(|(&(predicted, truth), &count)| (count, predicted, truth));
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
        html += "\n<p class=\"note\">The commonest errors, at confidence 0.25 and IoU 0.45:</p>\n";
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
        "<p class=\"note\">At the best confidence. Yellow: a label that was missed. Red: a detection with no label, \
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
        // A warning, three facts, the command, the class table, four of the commonest errors and the photo.
        assert_eq!(page.matches("&lt;script&gt;alert(1)&amp;lt;").count(), 11);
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
