//! Several runs side by side: their figures, the settings that differ, and joint curves.

mod record;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};

use console::{Alignment, measure_text_width, pad_str};
pub use record::RunRecord;

use super::pictures::{self, Album, Joint};
use super::{markup, table, words};
use crate::error::Result;
use crate::files::atomic;

/// Settings that say only where a run is.
const PLACES: [&str; 4] = ["name", "project", "exist_ok", "save_dir"];

const SETTINGS: &str = "Settings that differ";

#[derive(serde::Serialize)]
pub struct Comparison {
    runs: Vec<RunRecord>,
    /// Each setting that differs, with its value in each run.
    settings: BTreeMap<String, Vec<Option<String>>>,
    /// Why the figures may not be comparable, a sentence each.
    pub cautions: Vec<String>,
}

/// A title, and rows of which the first is the headings.
type Table = (&'static str, Vec<Vec<String>>);

impl Comparison {
    pub const FILES: [&str; 2] = ["compare.html", "compare.png"];

    pub fn of(runs: Vec<RunRecord>) -> Self {
        let keys: BTreeSet<&String> = runs.iter().flat_map(|run| run.settings.keys()).collect();
        let with_settings = || runs.iter().filter(|run| !run.settings.is_empty());
        let differs = |key: &&String| {
            !PLACES.contains(&key.as_str()) && varies(with_settings().map(|run| run.settings.get(*key)))
        };
        let values = |key: &String| (key.clone(), runs.iter().map(|run| run.settings.get(key).cloned()).collect());
        let settings = keys.into_iter().filter(differs).map(values).collect();

        let mut cautions = Vec::new();
        if varies(runs.iter().map(|run| run.definition)) {
            cautions
                .push("these runs measure mAP by different definitions, which moves it by a few thousandths".into());
        }
        if varies(runs.iter().filter_map(|run| run.split)) {
            let cure = "to rank them, run `yolotrain val` with one --data for each, and compare those folders";
            cautions.push(format!("these runs were validated on different images or labels; {cure}"));
        }
        for run in runs.iter().filter(|run| !run.finished) {
            cautions.push(format!("{} has no final validation, so its figures are its best epoch's", run.run));
        }
        Self { runs, settings, cautions }
    }

    fn tables(&self) -> Vec<Table> {
        let row = |first: &str, rest: Vec<String>| [vec![first.to_owned()], rest].concat();
        let dash = |cell: Option<String>| cell.unwrap_or_else(|| "-".into());
        let headings = ["Epochs", "Best epoch", "P", "R", "mAP50", "mAP50-95", "mAP by"];
        let figures = self.runs.iter().map(|run| {
            let epochs = [Some(run.epochs).filter(|&epochs| epochs > 0), run.best_epoch];
            let scores = run.metrics.map_or([None; 4], |m| [m.precision, m.recall, m.map50, m.map50_95].map(Some));
            let cells = epochs.map(|epoch| dash(epoch.map(|epoch| epoch.to_string()))).into_iter();
            row(&run.run, cells.chain(scores.map(table::share)).chain([run.definition.author().into()]).collect())
        });
        let figures = std::iter::once(row("Run", headings.map(String::from).into())).chain(figures);

        let by_run = |first: &str| std::iter::once(row(first, self.runs.iter().map(|run| run.run.clone()).collect()));
        let scores: Vec<HashMap<_, _>> =
            self.runs.iter().map(|run| run.classes.iter().map(|(name, score)| (name, *score)).collect()).collect();
        let mut seen = HashSet::new();
        let names =
            self.runs.iter().flat_map(|run| &run.classes).map(|(name, _)| name).filter(|name| seen.insert(*name));
        let classes =
            names.map(|name| row(name, scores.iter().map(|run| table::share(run.get(name).copied())).collect()));
        let settings = self.settings.iter().map(|(key, values)| row(key, values.iter().cloned().map(dash).collect()));
        let tables: [Table; 3] = [
            ("Figures", figures.collect()),
            ("mAP50-95 by class", by_run("Class").chain(classes).collect()),
            (SETTINGS, by_run("Setting").chain(settings).collect()),
        ];
        tables.into_iter().filter(|(_, rows)| rows.len() > 1).collect()
    }

    pub fn text(&self) -> String {
        let table = |(title, rows): &Table| {
            let width =
                |column: usize| rows.iter().map(|row| measure_text_width(&words::printable(&row[column]))).max();
            let widths: Vec<usize> = (0..rows[0].len()).filter_map(width).collect();
            let line = |row: &Vec<String>| {
                let cell = |(cell, &width): (&String, _)| {
                    pad_str(&words::printable(cell), width, Alignment::Left, None).into_owned()
                };
                format!("  {}\n", row.iter().zip(&widths).map(cell).collect::<Vec<_>>().join("  ").trim_end())
            };
            format!("{title}\n{}", rows.iter().map(line).collect::<String>())
        };
        self.tables().iter().map(table).collect::<Vec<_>>().join("\n")
    }

    /// Writes [`Self::FILES`], and returns the page's path.
    pub fn save(&self, folder: &Path) -> Result<PathBuf> {
        let [page, picture] = Self::FILES;
        let (names, charts): (Vec<_>, _) = (self.runs.iter().map(|run| run.run.as_str()).collect(), self.charts());
        let curves =
            (!charts.is_empty()).then(|| Album::new(folder).add(picture, &|| pictures::histories(&names, &charts)));
        let curves = curves.flatten().map(|png| markup::image("png", &png, "Each run's figures by epoch", ""));
        let table = |(title, rows): &Table| {
            let cells = |tag: &str, row: &[String]| -> String {
                let style = |column| if column == 0 || *title == SETTINGS { "name" } else { "" };
                let cell = |(column, cell): (usize, &String)| {
                    format!("<{tag} class=\"{}\">{}</{tag}>", style(column), markup::text(cell))
                };
                row.iter().enumerate().map(cell).collect()
            };
            let body: String = rows[1..].iter().map(|row| format!("<tr>{}</tr>\n", cells("td", row))).collect();
            markup::section(title, &markup::table(&cells("th", &rows[0]), &body))
        };
        let cautions: String =
            self.cautions.iter().map(|caution| format!("<p>{}</p>\n", markup::text(caution))).collect();
        let mut sections: Vec<String> = self.tables().iter().map(table).collect();
        sections.insert(1, markup::section("Read with care", &cautions));
        sections.insert(2, markup::section("Curves", &curves.unwrap_or_default()));
        let html = markup::page("Comparison", &words::counted(names.len(), "run"), &sections.concat());
        atomic::replace(&folder.join(page), |out| out.write_all(html.as_bytes())).map(|()| folder.join(page))
    }

    /// The four figures, then every loss that any run has.
    fn charts(&self) -> Vec<Joint> {
        let columns = self.runs.iter().flat_map(|run| &run.columns).map(|(name, _)| name.as_str());
        let losses: BTreeSet<&str> = columns.filter(|name| name.ends_with("_loss")).collect();
        let chart = |name: &str| {
            let line = |run: &RunRecord| {
                (1..).map(f64::from).zip(run.column(name).unwrap_or_default().iter().copied()).collect()
            };
            (name.to_owned(), self.runs.iter().map(line).collect::<Vec<Vec<_>>>())
        };
        let charts = record::FIGURES.iter().map(|names| names[0]).chain(losses).map(chart);
        charts.filter(|(_, lines)| lines.iter().any(|line| !line.is_empty())).collect()
    }
}

fn varies<T: PartialEq>(mut values: impl Iterator<Item = T>) -> bool {
    values.next().is_some_and(|first| values.any(|value| value != first))
}
