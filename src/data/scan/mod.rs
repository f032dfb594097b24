//! The scan that comes before every run: finds images and labels, checks them, and gathers what is wrong.

mod audit;
mod build;
mod cache;
mod classes;
mod finder;
mod images;
mod list;
mod placing;
mod read;
mod survey;

use std::sync::Arc;

use build::Builder;
use classes::Names;
use finder::Finder;
use list::{Lister, Listing};
use read::Reader;
use survey::Wanted;

use super::problems::{Kind, Problem, Problems};
use super::{DataConfig, Dataset, Progress, ScanOptions, Task};
use crate::error::Result;

/// A split on its way through the scan. It serves several tasks if they name the same files.
struct Part<T> {
    tasks: Vec<Task>,
    split: T,
    problems: Problems,
}

/// With `audit_size`, also looks for what would spoil training at that image size.
pub fn scan(
    config: &DataConfig,
    tasks: &[Task],
    options: &ScanOptions,
    audit_size: Option<usize>,
    progress: Progress,
) -> Dataset {
    let mut dataset = Dataset { names: Vec::new(), problems: Vec::new(), splits: Vec::new() };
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
        let fraction = if tasks[0] == Task::Train { options.fraction } else { 1.0 };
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
            let split = Arc::new(builder.build(split, served[0], audit_size.filter(|_| served[0] == Task::Train)));
            dataset.splits.extend(served.into_iter().filter(|_| nameless.is_none()).map(|task| (task, split.clone())));
            dataset.problems.extend(problems.into_vec());
        }
    }
    for problem in dataset.problems.iter_mut().filter(|problem| problem.split == Some(Task::Test)) {
        // Training never reads the test split, and one without labels still gives predictions.
        problem.fatal &= audit_size.is_none() && problem.kind != Kind::NoLabels;
    }
    // A split without images or labels is the likelier reason for having no names.
    let nameless = nameless.filter(|_| dataset.problems.iter().all(|problem| !problem.fatal));
    dataset.problems.extend(nameless.map(|error| Problem::unusable(None, &error)));
    dataset.names = if options.single_cls && names.list.len() != 1 { vec!["item".into()] } else { names.list };
    if tasks.len() > 1 {
        audit::across_splits(&dataset, &finder, &mut general);
    }
    if audit_size.is_some() {
        audit::empty_classes(&dataset, config, &mut general);
    }
    dataset.problems.extend(general.into_vec());
    dataset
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
    match listed.iter_mut().find(|part| part.split.entries == entries && options.fraction >= 1.0) {
        Some(twin) => twin.tasks.push(task),
        None => {
            let split = Lister { config, task, finder, problems: &mut problems }.list(entries)?;
            listed.push(Part { tasks: vec![task], split, problems });
        }
    }
    Ok(())
}
