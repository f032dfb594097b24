//! The search for hyperparameters: one run a generation, each on a mutation of one of the best so far.
//!
//! `evolve.csv` is all of its state, since each generation's random numbers follow from the seed and its number.

use std::ops::Range;
use std::path::Path;

use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
use rand_distr::StandardNormal;

use super::epochs::{self, Ending};
use super::hyp::{GENES, Hyp};
use super::run::{Folder, Ready, error_with_resume_command};
use super::settings::{Settings, write_yaml};
use super::setup::Inputs;
use super::{Context, Outcome};
use crate::error::{Error, Result};
use crate::files::atomic;
use crate::files::run_folder::RunFolder;
use crate::files::text::read_text;
use crate::metrics::results::Metrics;
use crate::report::{self, EpochRow, Reporter};

pub const RESULTS: &str = "evolve.csv";
const RESULTS_LIMIT: u64 = 64 << 20;
/// The columns of `results.csv` that judge a generation: its four metrics and three validation losses.
const FIGURES: Range<usize> = 3..10;
const PARENTS: usize = 5;
const MUTATION_CHANCE: f64 = 0.8;
const MUTATION_SIZE: f64 = 0.2;

#[derive(Clone, Debug, PartialEq)]
struct Generation {
    figures: [f64; 7],
    hyp: Hyp,
}

impl Generation {
    fn new(row: &EpochRow, hyp: Hyp) -> Self {
        Self { figures: std::array::from_fn(|index| rounded(row.values()[FIGURES][index])), hyp }
    }

    fn metrics(&self) -> Metrics {
        let [precision, recall, map50, map50_95, ..] = self.figures;
        Metrics { precision, recall, map50, map50_95 }
    }

    fn fitness(&self) -> f64 {
        self.metrics().fitness()
    }
}

/// Runs generations until there are `settings.evolve` in all. `resumed` is the folder of an earlier search.
pub fn search(context: Context, mut settings: Settings, resumed: Option<&Path>) -> Result<Outcome> {
    if !settings.noautoanchor && settings.hyp.anchors_per_level().is_none() {
        settings.hyp.anchors = 3.0;
    }
    let (inputs, origin) = Inputs::with_origin(context, &mut settings)?;
    let folder = match resumed {
        Some(path) => Folder::shared(context, || RunFolder::reuse(path))?,
        None => Folder::create(context, &settings)?,
    };
    let mut history = read(&folder.path.join(RESULTS))?;
    context.ranks.meet()?;
    if let Some(path) = folder.writable() {
        settings.save(path)?;
        report::log_to(path)?;
        write(path, &history)?;
    }

    let (total, mut feed) = (settings.evolve.unwrap_or(1), None);
    let with_way_on = |error: Error| match folder.whereabouts() {
        Some(place) => error_with_resume_command(context, &error, &place),
        None => error,
    };
    while history.len() < total {
        let hyp = if history.is_empty() { settings.hyp.clone() } else { offspring(&history, settings.seed) };
        let trial = Settings { hyp: hyp.clone(), noval: true, nosave: true, ..settings.clone() };
        let ready = inputs.begin(context, trial, &origin, feed)?;
        context.stop.heed();
        feed = Some(ready.run.feed.clone());
        (settings.imgsz, settings.batch_size) = (ready.run.settings.imgsz, ready.run.settings.batch_size);
        history.push(Generation::new(&train(ready).map_err(with_way_on)?, hyp));

        let (done, best) = (history.len(), ranked(&history)[0].1.fitness());
        tracing::info!("Generation {done}/{total}: fitness {:.5}, the best is {best:.5}", history[done - 1].fitness());
        if let Some(path) = &folder.writable().and_then(|_| folder.whereabouts()) {
            match write(path, &history) {
                // A spreadsheet may be holding the file, which is written whole each time.
                Err(error) if done < total => tracing::warn!("{error}; trying again after the next generation"),
                result => result?,
            }
            if !settings.noplots {
                plot(path, &history);
            }
        }
        folder.verify().map_err(with_way_on)?;
    }
    let best = folder.path.join("hyp_evolve.yaml");
    tracing::info!("Finished {} generations. Train with the best of them: --hyp {}", history.len(), best.display());
    Ok(Outcome { metrics: ranked(&history)[0].1.metrics(), folder: folder.path })
}

/// The last epoch's results. Hyperparameters that diverge score zero.
fn train(Ready { run, start, record }: Ready) -> Result<EpochRow> {
    let reporter = Reporter::start(None, &run.about()?, Vec::new(), false)?;
    Ok(match epochs::train(&run, &reporter, start, record)? {
        Ending::Recorded(_, record) => record.rows.last().copied().unwrap_or_default(),
        Ending::Diverged(_) => {
            tracing::warn!("this generation diverged, and scores 0");
            EpochRow::default()
        }
    })
}

/// The generations with their numbers, fittest first.
fn ranked(history: &[Generation]) -> Vec<(usize, &Generation)> {
    let mut all: Vec<_> = history.iter().enumerate().collect();
    all.sort_by(|(_, a), (_, b)| b.fitness().total_cmp(&a.fitness()));
    all
}

fn offspring(history: &[Generation], seed: u64) -> Hyp {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    random.set_stream(history.len() as u64);
    let parents: Vec<_> = ranked(history).into_iter().take(PARENTS).map(|(_, generation)| generation).collect();
    let weight = |parent: &Generation| parent.fitness() - parents[parents.len() - 1].fitness() + 1e-6;
    let mut left = random.random::<f64>() * parents.iter().map(|parent| weight(parent)).sum::<f64>();
    let chosen = parents.iter().find(|parent| {
        left -= weight(parent);
        left < 0.0
    });
    let values = chosen.unwrap_or(&parents[0]).hyp.values();

    let size = MUTATION_SIZE * random.random::<f64>();
    Hyp::from_fn(|index| {
        let (gene, value) = (&GENES[index], values[index]);
        let (mutates, noise) = (random.random_bool(MUTATION_CHANCE), random.sample::<f64, _>(StandardNormal));
        // `anchors: 0` means the model's own anchors, and has to stay.
        if gene.gain == 0.0 || (gene.name == "anchors" && value == 0.0) {
            return value;
        }
        let factor = if mutates { (1.0 + size * gene.gain * noise).clamp(0.3, 3.0) } else { 1.0 };
        rounded((value * factor).clamp(*gene.limits.start(), *gene.limits.end()))
    })
}

fn rounded(value: f64) -> f64 {
    (value * 1e5).round_ties_even() / 1e5
}

fn columns() -> impl Iterator<Item = &'static str> {
    EpochRow::COLUMNS[FIGURES].iter().copied().chain(GENES.iter().map(|gene| gene.name))
}

fn write(folder: &Path, history: &[Generation]) -> Result<()> {
    let line = |cells: Vec<String>| cells.iter().map(|cell| format!("{cell:>20}")).collect::<Vec<_>>().join(",") + "\n";
    let mut text = line(columns().map(str::to_owned).collect());
    for Generation { figures, hyp } in history {
        text += &line(figures.iter().chain(&hyp.values()).map(f64::to_string).collect());
    }
    if let Some(&(number, best)) = ranked(history).first() {
        let Metrics { map50, map50_95, .. } = best.metrics();
        let which = format!("Generation {} of {}", number + 1, history.len());
        let heading = format!("# {which} is the fittest: mAP50 {map50}, mAP50-95 {map50_95}\n");
        write_yaml(&folder.join("hyp_evolve.yaml"), &heading, &best.hyp)?;
    }
    atomic::replace(&folder.join(RESULTS), |out| out.write_all(text.as_bytes()))
}

fn read(path: &Path) -> Result<Vec<Generation>> {
    if !path.exists() {
        return Ok(Vec::new());
    }
    let text = read_text(path, RESULTS_LIMIT)?;
    // Spreadsheets that write decimal commas put semicolons between cells.
    let text = if text.contains(';') { text.replace(',', ".").replace(';', ",") } else { text };
    let mut reader = csv::ReaderBuilder::new().trim(csv::Trim::All).flexible(true).from_reader(text.as_bytes());
    let header = reader.headers().map_err(|cause| Error::reading(path, cause))?.clone();
    let mut history = Vec::new();
    for row in reader.records() {
        let row = row.map_err(|cause| Error::reading(path, cause))?;
        let fault = |what: String| {
            let line = row.position().map_or(0, csv::Position::line);
            Error::input(format!("{}:{line}: {what}; correct that line, or remove it", path.display()))
        };
        let number = |name: &str| {
            let cell = header.iter().position(|column| column == name).and_then(|column| row.get(column));
            let number = cell.and_then(|cell| cell.parse::<f64>().ok()).filter(|number| number.is_finite());
            number.ok_or_else(|| fault(format!("no number under `{name}`")))
        };
        if row.iter().any(|cell| !cell.is_empty()) {
            let numbers = columns().map(number).collect::<Result<Vec<_>>>()?;
            let names = GENES.iter().map(|gene| gene.name.to_owned());
            let values = names.zip(numbers[FIGURES.len()..].iter().copied());
            let hyp = Hyp::try_from(values.collect::<std::collections::BTreeMap<_, _>>()).map_err(fault)?;
            history.push(Generation { figures: std::array::from_fn(|index| numbers[index]), hyp });
        }
    }
    Ok(history)
}

fn plot(folder: &Path, history: &[Generation]) {
    let names: Vec<_> = GENES.iter().map(|gene| gene.name).collect();
    let values: Vec<_> = history.iter().map(|generation| generation.hyp.values()).collect();
    report::plot_evolution(folder, &names, &values, &history.iter().map(Generation::fitness).collect::<Vec<_>>());
}

#[cfg(test)]
mod tests {
    use super::*;

    fn generation(map: f64, hyp: Hyp) -> Generation {
        Generation { figures: [0.5, 0.5, map, map, 0.1, 0.1, 0.1], hyp }
    }

    #[test]
    fn offspring_stay_within_limits_and_leave_fixed_genes_alone() {
        let mut history = vec![generation(0.0, Hyp { fl_gamma: 3.0, lr0: 0.1, ..Hyp::default() })];
        for number in 1..200 {
            history.push(generation(f64::from(number), offspring(&history, 0)));
        }
        for Generation { hyp, .. } in &history[1..] {
            assert_eq!((hyp.fl_gamma, hyp.fliplr, hyp.anchors), (3.0, 0.5, 0.0));
            let evolving = GENES.iter().zip(hyp.values()).filter(|(gene, _)| gene.gain > 0.0 && gene.name != "anchors");
            evolving.for_each(|(gene, value)| assert!(gene.limits.contains(&value), "{} is {value}", gene.name));
        }
        assert_ne!(history[199].hyp.box_gain, history[0].hyp.box_gain);
    }

    #[test]
    fn the_fitter_generation_is_the_parent() {
        let marked = |fliplr| Hyp { fliplr, ..Hyp::default() };
        let history = [generation(0.1, marked(0.1)), generation(0.6, marked(0.6))];
        assert!((0..50).all(|seed| offspring(&history, seed).fliplr == 0.6));
    }

    #[test]
    fn results_are_read_back_even_after_a_spreadsheet_saved_them() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join(RESULTS);
        let history = [generation(0.12345, Hyp::default()), generation(0.2, Hyp { lr0: 1e-5, ..Hyp::default() })];
        write(folder.path(), &history).unwrap();
        assert_eq!(read(&path).unwrap(), history);

        let text = std::fs::read_to_string(&path).unwrap();
        let continental = text.replace(' ', "").replace(',', ";").replace("0.12345", "0,12345").replace('\n', "\r\n");
        std::fs::write(&path, format!("\u{feff}{continental};;;\r\n")).unwrap();
        assert_eq!(read(&path).unwrap(), history);

        std::fs::write(&path, text.replace("0.12345", "good")).unwrap();
        assert!(read(&path).unwrap_err().to_string().contains("evolve.csv:2: no number under `metrics/mAP_0.5`"));
    }
}
