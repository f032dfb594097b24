//! The scan that comes before every run: finds images and labels, checks them, and gathers what is wrong.

mod audit;
mod build;
mod cache;
mod classes;
mod copies;
mod division;
mod finder;
mod images;
mod list;
mod placing;
mod read;
mod sides;
mod similar;
mod survey;

use std::sync::Arc;

use build::Builder;
use classes::Names;
pub use division::Division;
use finder::Finder;
use list::{Lister, Listing};
use read::Reader;
use survey::Wanted;

use super::config::Holdout;
use super::problems::{Kind, Problem, Problems};
use super::{Audit, DataConfig, Dataset, Progress, ScanOptions, Task};
use crate::error::Result;

/// A split on its way through the scan. It serves several tasks if they name the same files.
struct Part<T> {
    tasks: Vec<Task>,
    split: T,
    problems: Problems,
}

/// With `audit`, also looks for what would spoil training.
pub fn scan(
    config: &DataConfig,
    tasks: &[Task],
    options: &ScanOptions,
    audit: Option<Audit>,
    progress: Progress,
) -> Dataset {
    config.discovered.iter().for_each(|remarks| tracing::info!("{remarks}"));
    let mut dataset = Dataset::default();
    let (mut finder, mut general) = (Finder::default(), Problems::default());
    for key in &config.ignored {
        let detail = format_args!("`{key}` is neither a folder nor a map such as `{{train: a, val: b}}`");
        general.add(Kind::IgnoredKey, &config.origin, config.line(&[key]), detail);
    }
    // Names that come from the labels must not depend on which split is asked for.
    let is_read =
        |task: &Task| tasks.contains(task) || (config.names.is_none() && *task != Task::Test && config.has(*task));
    let (mut listed, mut deciding) = (Vec::new(), Vec::new());
    for task in Task::ALL {
        if task == Task::Test {
            deciding = finder.name_lists(&config.bases.folder);
        }
        if is_read(&task)
            && let Err(error) = list(config, task, options, &mut finder, &mut listed)
        {
            dataset.problems.push(Problem::unusable(Some(task), &error));
        }
    }
    let lists = finder.name_lists(&config.bases.folder);
    // Nor must the pairing of images and labels, or which label files are left over.
    if finder.has_flat_claims() || (tasks.len() > 1 && !finder.unused().is_empty()) {
        for task in Task::ALL.into_iter().filter(|task| !is_read(task) && config.has(*task)) {
            let _ = list(config, task, options, &mut finder, &mut Vec::new());
        }
    }
    let pairings = finder.settle();
    let reader = Reader { config, pairings: &pairings, progress };
    let read = listed.into_iter().map(|Part { tasks, split, mut problems }| {
        let fraction = if tasks[0] == Task::Train && !is_drawn(config) { options.fraction } else { 1.0 };
        Part { split: reader.read(tasks[0], split, fraction, &mut problems), tasks, problems }
    });
    let read: Vec<_> = read.collect();
    drop(pairings);

    let named: Vec<_> = read.iter().filter(|part| part.tasks[0] != Task::Test).map(|part| &part.split).collect();
    let (names, nameless) = match classes::names(config, &named, &lists, &deciding, &mut general) {
        Ok(names) => (names, None),
        Err(error) => (Names::default(), Some(error).filter(|_| !options.single_cls)),
    };
    for Part { tasks: served, split, mut problems } in read {
        let is_wanted = served.iter().any(|task| tasks.contains(task));
        if is_wanted || nameless.is_some() {
            let single_cls = options.single_cls;
            let builder = Builder { config, names: &names, single_cls, problems: &mut problems, general: &mut general };
            let split = Arc::new(builder.build(split, served[0], audit));
            dataset.splits.extend(served.into_iter().filter(|_| nameless.is_none()).map(|task| (task, split.clone())));
            // Which side an image is on is not known yet.
            let is_pool = is_drawn(config) && problems.split() != Some(Task::Test);
            let found = problems.into_vec().into_iter();
            dataset
                .problems
                .extend(found.map(|problem| Problem { split: problem.split.filter(|_| !is_pool), ..problem }));
        }
    }
    for problem in dataset.problems.iter_mut().filter(|problem| problem.split == Some(Task::Test)) {
        // Training never reads the test split, and one without labels still gives predictions.
        problem.fatal &= audit.is_none() && problem.kind != Kind::NoLabels;
    }
    // A split without images or labels is the likelier reason for having no names.
    let nameless = nameless.filter(|_| dataset.problems.iter().all(|problem| !problem.fatal));
    dataset.problems.extend(nameless.map(|error| Problem::unusable(None, &error)));
    let divider = division::Divider { config, names: &names.list, options, progress };
    if let Err(error) = divider.divide(&mut dataset, &mut general) {
        dataset.problems.push(Problem::unusable(None, &error));
    }
    dataset.names = if options.single_cls && names.list.len() != 1 { vec!["item".into()] } else { names.list };
    if tasks.len() > 1 {
        audit::across_splits(&dataset, &finder, &mut general);
    }
    if let Some(Audit { all_copies, .. }) = audit {
        audit::empty_classes(&dataset, config, &mut general);
        audit::near_copies(&dataset, all_copies, progress, &mut general);
    }
    dataset.problems.extend(general.into_vec());
    dataset
}

/// Whether train and val are read as one, and divided afterwards.
fn is_drawn(config: &DataConfig) -> bool {
    matches!(config.holdout, Some(Holdout::Share(_)))
}

/// Adds a split to `listed`, unless an earlier one has the same files.
fn list(
    config: &DataConfig,
    task: Task,
    options: &ScanOptions,
    finder: &mut Finder,
    listed: &mut Vec<Part<Listing>>,
) -> Result<()> {
    let mut problems = Problems::of(task);
    let entries = config.locate(task, &mut problems).map_err(|error| {
        let likely = survey::likely(config, Wanted::Images, &format!("{}: {{}}", task.key()));
        let lines: String = likely.iter().map(|(path, what)| format!("\n  {}: {what}", path.display())).collect();
        if lines.is_empty() { error } else { crate::Error::input(format!("{error}\nFolders of images nearby:{lines}")) }
    })?;
    let may_be_twin = match config.holdout {
        Some(Holdout::Share(_)) => task == Task::Val,
        Some(Holdout::Lists(_)) => false,
        None => options.fraction >= 1.0,
    };
    match listed.iter_mut().find(|part| may_be_twin && part.split.entries == entries) {
        Some(twin) => twin.tasks.push(task),
        None => {
            // Where a table's images are looked for depends on the split that names it.
            let owner = if task == Task::Val && config.holdout.is_some() { Task::Train } else { task };
            let mut split = Lister { config, task: owner, finder, problems: &mut problems }.list(entries)?;
            if let (Some(Holdout::Lists(lists)), Task::Train | Task::Val) = (&config.holdout, task) {
                division::choose(&mut split, lists, task, &mut problems)?;
            }
            listed.push(Part { tasks: vec![task], split, problems });
        }
    }
    Ok(())
}
