//! The search for hyperparameters: one run a generation, each on a mutation of one of the best so far.
//!
//! `evolve.csv` is all of its state, since each generation's random numbers follow from the seed and its number.

use std::collections::BTreeMap;
use std::path::Path;

use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
use rand_distr::StandardNormal;

use super::changes::Changes;
use super::context::{Context, Outcome};
use super::epochs::{self, Ending};
use super::hyp::Hyp;
use super::run::{Folder, Ready, error_with_resume_command};
use super::settings::{Settings, optimizer_name, write_yaml};
use super::setup::Inputs;
use crate::error::{Error, Result};
use crate::families::Recipe;
use crate::files::atomic;
use crate::files::run_folder::RunFolder;
use crate::files::text::read_text;
use crate::metrics::results::Metrics;
use crate::report::{self, Columns, EpochRow, Reporter};

pub const RESULTS: &str = "evolve.csv";
const RESULTS_LIMIT: u64 = 64 << 20;
const PARENTS: usize = 5;
const MUTATION_CHANCE: f64 = 0.8;
const MUTATION_SIZE: f64 = 0.2;

#[derive(Clone, Debug, PartialEq)]
struct Generation {
    /// Its four metrics and three validation losses.
    figures: [f64; 7],
    hyp: Hyp,
}

impl Generation {
    fn metrics(&self) -> Metrics {
        let [precision, recall, map50, map50_95, ..] = self.figures;
        Metrics { precision, recall, map50, map50_95 }
    }
}

/// Runs generations until there are as many in all as `--evolve` says. `resumed` is the folder of an earlier search.
pub fn search(context: Context, changes: &Changes, resumed: Option<&Path>) -> Result<Outcome> {
    let (inputs, origin, mut settings) = Inputs::with_origin(context, changes)?;
    if !settings.noautoanchor && settings.hyp.anchors_per_level().is_none() {
        settings.hyp.set("anchors", 3.0);
    }
    let columns = origin.network(&settings, &inputs.dataset.names)?.columns(&settings, &origin.recipe);
    let folder = match resumed {
        Some(path) => Folder::shared(context, || RunFolder::reuse(path))?,
        None => Folder::create(context, &settings)?,
    };
    inputs.keep_split(context, &folder, &mut settings)?;
    let mut history = History { recipe: origin.recipe, columns, generations: Vec::new() };
    history.read(&folder.path.join(RESULTS))?;
    context.ranks.meet()?;
    if let Some(path) = folder.writable() {
        settings.save(path)?;
        report::log_to(path)?;
        history.write(path)?;
    }

    let (total, mut feed) = (settings.evolve.unwrap_or(1), None);
    let with_resume_command = |error: Error| match folder.whereabouts() {
        Some(place) => error_with_resume_command(context, &error, &place),
        None => error,
    };
    for number in history.generations.len() + 1..=total {
        let hyp = if number == 1 { settings.hyp.clone() } else { history.offspring(settings.seed) };
        let trial = Settings { hyp: hyp.clone(), noval: true, nosave: true, ..settings.clone() };
        let ready = inputs.begin(context, trial, &origin, feed)?;
        context.stop.note_run_began();
        feed = Some(ready.run.feed.clone());
        (settings.imgsz, settings.batch_size) = (ready.run.settings.imgsz, ready.run.settings.batch_size);
        let fitness = history.add(&train(ready).map_err(with_resume_command)?, hyp);

        let best = history.fitness(history.ranked()[0].1);
        tracing::info!("Generation {number}/{total}: fitness {fitness:.5}, the best is {best:.5}");
        if let Some(path) = &folder.writable().and_then(|_| folder.whereabouts()) {
            match history.write(path) {
                // A spreadsheet may be holding the file, which is written whole each time.
                Err(error) if number < total => tracing::warn!("{error}; trying again after the next generation"),
                result => result?,
            }
            if !settings.noplots {
                history.plot(path);
            }
        }
        folder.verify().map_err(with_resume_command)?;
    }
    let mut flags = vec!["--hyp".to_owned(), folder.path.join("hyp_evolve.yaml").display().to_string()];
    // The automatic optimiser would override the rates that were found.
    if origin.recipe.optimizer != Some(settings.optimizer) {
        flags.extend(["--optimizer".to_owned(), optimizer_name(settings.optimizer)]);
    }
    let done = history.generations.len();
    tracing::info!("Finished generation {done}. Train with the best of them: {}", flags.join(" "));
    Ok(Outcome { metrics: history.ranked()[0].1.metrics(), folder: folder.path })
}

/// The last epoch's results. Hyperparameters that diverge score zero.
fn train(Ready { run, start, record }: Ready) -> Result<EpochRow> {
    let reporter = Reporter::start(None, &run.network.names, run.columns(), Vec::new(), false)?;
    Ok(match epochs::train(&run, &reporter, start, record)? {
        Ending::Recorded(_, record) => record.rows.last().copied().unwrap_or_default(),
        Ending::Diverged(_) => {
            tracing::warn!("this generation diverged, and scores 0");
            EpochRow::default()
        }
    })
}

fn rounded(value: f64) -> f64 {
    (value * 1e5).round_ties_even() / 1e5
}

/// The generations so far.
struct History {
    recipe: Recipe,
    columns: Columns,
    generations: Vec<Generation>,
}

impl History {
    /// Returns its fitness.
    fn add(&mut self, row: &EpochRow, hyp: Hyp) -> f64 {
        let values = self.columns.values(row);
        let generation =
            Generation { figures: std::array::from_fn(|index| rounded(values[Columns::VALIDATION][index])), hyp };
        let fitness = self.fitness(&generation);
        self.generations.push(generation);
        fitness
    }

    fn fitness(&self, generation: &Generation) -> f64 {
        self.recipe.rules.fitness(&generation.metrics())
    }

    /// The generations with their numbers, fittest first.
    fn ranked(&self) -> Vec<(usize, &Generation)> {
        let mut all: Vec<_> = self.generations.iter().enumerate().collect();
        all.sort_by(|(_, a), (_, b)| self.fitness(b).total_cmp(&self.fitness(a)));
        all
    }

    fn offspring(&self, seed: u64) -> Hyp {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        random.set_stream(self.generations.len() as u64);
        let parents: Vec<_> = self.ranked().into_iter().take(PARENTS).map(|(_, generation)| generation).collect();
        let weight = |parent: &Generation| self.fitness(parent) - self.fitness(parents[parents.len() - 1]) + 1e-6;
        let mut left = random.random::<f64>() * parents.iter().map(|parent| weight(parent)).sum::<f64>();
        let chosen = parents.iter().find(|parent| {
            left -= weight(parent);
            left < 0.0
        });
        let parent = &chosen.unwrap_or(&parents[0]).hyp;

        let size = MUTATION_SIZE * random.random::<f64>();
        Hyp::from_fn(&self.recipe, |gene| {
            let value = parent[gene.name];
            let (mutates, noise) = (random.random_bool(MUTATION_CHANCE), random.sample::<f64, _>(StandardNormal));
            // `anchors: 0` means the model's own anchors, and has to stay.
            if gene.gain == 0.0 || (gene.name == "anchors" && value == 0.0) {
                return value;
            }
            let factor = if mutates { (1.0 + size * gene.gain * noise).clamp(0.3, 3.0) } else { 1.0 };
            rounded((value * factor).clamp(*gene.limits.start(), *gene.limits.end()))
        })
    }

    fn header(&self) -> Vec<String> {
        let genes = self.recipe.genes().map(|gene| gene.name.to_owned());
        self.columns.names().drain(Columns::VALIDATION).chain(genes).collect()
    }

    fn write(&self, folder: &Path) -> Result<()> {
        let line =
            |cells: Vec<String>| cells.iter().map(|cell| format!("{cell:>20}")).collect::<Vec<_>>().join(",") + "\n";
        let mut text = line(self.header());
        for Generation { figures, hyp } in &self.generations {
            text += &line(figures.iter().chain(&hyp.values()).map(f64::to_string).collect());
        }
        if let Some(&(number, best)) = self.ranked().first() {
            let Metrics { map50, map50_95, .. } = best.metrics();
            let which = format!("Generation {} of {}", number + 1, self.generations.len());
            let heading = format!("# {which} is the fittest: mAP50 {map50}, mAP50-95 {map50_95}\n");
            write_yaml(&folder.join("hyp_evolve.yaml"), &heading, &best.hyp)?;
        }
        atomic::replace(&folder.join(RESULTS), |out| out.write_all(text.as_bytes()))
    }

    fn read(&mut self, path: &Path) -> Result<()> {
        if !path.exists() {
            return Ok(());
        }
        let text = read_text(path, RESULTS_LIMIT)?;
        // Spreadsheets that write decimal commas put semicolons between cells.
        let text = if text.contains(';') { text.replace(',', ".").replace(';', ",") } else { text };
        let mut reader = csv::ReaderBuilder::new().trim(csv::Trim::All).flexible(true).from_reader(text.as_bytes());
        let header = reader.headers().map_err(|cause| Error::reading(path, cause))?.clone();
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
                let figure = |name: &String| number(name);
                let figures =
                    self.columns.names()[Columns::VALIDATION].iter().map(figure).collect::<Result<Vec<_>>>()?;
                let values = self.recipe.genes().map(|gene| Ok((gene.name.to_owned(), number(gene.name)?)));
                let hyp =
                    Hyp::from(values.collect::<Result<BTreeMap<_, _>>>()?).checked(&self.recipe).map_err(fault)?;
                self.generations.push(Generation { figures: std::array::from_fn(|index| figures[index]), hyp });
            }
        }
        Ok(())
    }

    fn plot(&self, folder: &Path) {
        let names: Vec<_> = self.recipe.genes().map(|gene| gene.name).collect();
        let values: Vec<_> = self.generations.iter().map(|generation| generation.hyp.values()).collect();
        let fitness: Vec<_> = self.generations.iter().map(|generation| self.fitness(generation)).collect();
        report::plot_evolution(folder, &names, &values, &fitness);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::families::recipes;

    /// A generation with this mAP for each list of changes to the recipe's defaults.
    fn history(recipe: Recipe, generations: &[(f64, &[(&str, f64)])]) -> History {
        let generation = |&(map, changes): &(f64, &[(&str, f64)])| {
            let mut hyp = Hyp::of(&recipe);
            changes.iter().for_each(|&(name, value)| hyp.set(name, value));
            Generation { figures: [0.5, 0.5, map, map, 0.1, 0.1, 0.1], hyp }
        };
        History { recipe, columns: Columns::default(), generations: generations.iter().map(generation).collect() }
    }

    #[test]
    fn offspring_stay_within_their_familys_limits_and_leave_fixed_genes_alone() {
        for recipe in recipes() {
            let mut history = history(recipe, &[(0.0, &[("fl_gamma", 3.0), ("lr0", 0.1)])]);
            let first = history.generations[0].hyp.clone();
            for number in 1..200 {
                let hyp = history.offspring(0);
                for gene in recipe.genes() {
                    let (value, is_fixed) = (hyp[gene.name], gene.gain == 0.0 || gene.name == "anchors");
                    let holds = if is_fixed { value == first[gene.name] } else { gene.limits.contains(&value) };
                    assert!(holds, "{}: {} is {value}", recipe.title, gene.name);
                }
                history.generations.push(Generation { figures: [f64::from(number); 7], hyp });
            }
            assert_ne!(history.generations[199].hyp["box"], first["box"]);
        }
    }

    #[test]
    fn the_fitter_generation_is_the_parent() {
        let history = history(recipes()[0], &[(0.1, &[("fliplr", 0.1)]), (0.6, &[("fliplr", 0.6)])]);
        assert!((0..50).all(|seed| history.offspring(seed)["fliplr"] == 0.6));
    }

    #[test]
    fn results_are_read_back_even_after_a_spreadsheet_saved_them() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join(RESULTS);
        let read = |path: &Path| {
            let mut found = history(recipes()[0], &[]);
            found.read(path).map(|()| found.generations)
        };
        let written = history(recipes()[0], &[(0.12345, &[]), (0.2, &[("lr0", 1e-5)])]);
        written.write(folder.path()).unwrap();
        let history = written.generations;
        assert_eq!(read(&path).unwrap(), history);

        let text = std::fs::read_to_string(&path).unwrap();
        let continental = text.replace(' ', "").replace(',', ";").replace("0.12345", "0,12345").replace('\n', "\r\n");
        std::fs::write(&path, format!("\u{feff}{continental};;;\r\n")).unwrap();
        assert_eq!(read(&path).unwrap(), history);

        std::fs::write(&path, text.replace("0.12345", "good")).unwrap();
        assert!(read(&path).unwrap_err().to_string().contains("evolve.csv:2: no number under `metrics/mAP_0.5`"));
    }
}
