//! What a run was trained on and with, across resumes: whether its data has changed, and the commands that repeat it.

use std::path::{Path, PathBuf};

use super::digests::Digests;
use super::progress::{Leg, Record};
use super::run::{Folder, Run};
use super::settings::{Settings, write_yaml};
use crate::data::Dataset;
use crate::error::{Error, Result};

/// Brings the record of a resumed run up to date with its data and settings, and warns of what that changes.
pub fn take_over(run: &Run, dataset: &Dataset, before: &Settings, record: &mut Record) -> Result<()> {
    let (now, data) = (Digests::of(dataset), run.settings.data.display());
    let then = record.digests.replace(now);
    if then.is_some_and(|then| then.training != now.training) {
        tracing::warn!(
            "{data}: the training images or labels have changed since the run was saved; it goes on with the new ones"
        );
    }
    let change = match then {
        Some(then) if then.validation != now.validation => {
            Some(format!("{data}: the validation images or labels have changed"))
        }
        None if before.data != run.settings.data => {
            Some(format!("{data}: the validation images may not be those that the run had"))
        }
        _ => (before.max_det != run.settings.max_det).then(|| "--max-det has changed".to_owned()),
    };
    if let Some(change) = change.filter(|_| record.rows.iter().any(|row| row.validated && !row.outdated)) {
        let kept = run.folder.as_ref().map_or(Ok(None), |folder| set_aside_best(folder, record.rows.len()))?;
        let kept =
            kept.map(|path| format!(". The best model so far is kept as {}", path.display())).unwrap_or_default();
        tracing::warn!("{change}, so earlier fitness says nothing; best.mpk and --patience start afresh{kept}");
        record.rows.iter_mut().for_each(|row| row.outdated = true);
        record.kept_fitness = None;
    }
    if !run.settings.arguments_after(before, Path::new(""))?.is_empty() {
        record.legs.push(Leg { settings: before.clone(), epochs: record.rows.len() });
    }
    Ok(())
}

fn set_aside_best(folder: &Folder, epochs: usize) -> Result<Option<PathBuf>> {
    let (best, copy) = (folder.checkpoint("best"), folder.checkpoint(&format!("best-of-{epochs}-epochs")));
    if folder.writable().is_none() || !best.is_file() {
        return Ok(None);
    }
    let mut file = std::fs::File::open(&best).map_err(|cause| Error::reading(&best, cause))?;
    crate::files::atomic::replace(&copy, |out| std::io::copy(&mut file, out).map(drop))?;
    Ok(Some(copy))
}

/// The commands that repeat a run, as arguments.
pub struct Commands {
    pub first: Vec<String>,
    /// Each with the epochs that were done by then.
    pub resumes: Vec<(usize, Vec<String>)>,
}

/// Also writes the hyperparameters of earlier legs, which the commands name, if this process writes to `folder`.
pub fn commands(run: &Run, folder: &Folder, record: &Record) -> Result<Commands> {
    let settings = &run.settings;
    let place = std::path::absolute(&folder.path).unwrap_or_else(|_| folder.path.clone());
    let all: Vec<&Settings> = record.legs.iter().map(|leg| &leg.settings).chain([settings]).collect();
    let hyp_file = |index: usize| {
        if all[index].hyp == settings.hyp {
            return Ok(place.join("hyp.yaml"));
        }
        let file = place.join(format!("hyp-{}.yaml", index + 1));
        folder.writable().map_or(Ok(()), |_| write_yaml(&file, "", &all[index].hyp)).map(|()| file)
    };
    let resume = |(index, leg): (usize, &Leg)| {
        let changes = all[index + 1].arguments_after(&leg.settings, &hyp_file(index + 1)?)?;
        Ok((leg.epochs, [vec!["--resume".into(), place.display().to_string()], changes].concat()))
    };
    let resumes = record.legs.iter().enumerate().map(resume).collect::<Result<_>>()?;
    Ok(Commands { first: all[0].arguments(&run.recipe, &hyp_file(0)?)?, resumes })
}
