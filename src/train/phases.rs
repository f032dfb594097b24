//! The phases of a run that is ready: opening its reports, the epochs, and the final report.

use super::context::Outcome;
use super::epochs::{self, Ending};
use super::progress::{Record, Snapshot, Stage};
use super::run::{Ready, Run};
use super::{advice, provenance, stop, validate};
use crate::error::{Error, Result};
use crate::report::{self, About, Event, Reporter, Training};

/// Trains and reports. An error on the way says how to resume.
pub fn execute(Ready { run, start, record }: Ready) -> Result<Outcome> {
    train_and_report(&run, start, record).map_err(|error| run.with_resume_command(error))
}

fn train_and_report(run: &Run, start: Snapshot, record: Record) -> Result<Outcome> {
    run.context.stop.note_run_began();
    let about = run.about()?;
    let reporter = open_reports(run, &about, &record)?;
    advice::before_training(run, &start.cursor);
    let (last, record) = match record.stage {
        Stage::Training => match epochs::train(run, &reporter, start, record)? {
            Ending::Recorded(last, record) => (*last, *record),
            Ending::Diverged(error) => return Err(error),
        },
        Stage::Reporting | Stage::Finished => (start, record),
    };
    let Some(folder) = &run.folder else {
        return Err(Error::failed("a run without a folder has no final report"));
    };
    let training = reporter.finish();
    folder.verify()?;
    let provenance::Commands { first, resumes } = provenance::commands(run, folder, &record)?;
    let (about, training) = (About { command: first, ..about }, Training { resumes, ..training });
    // All is saved by now, so a request to stop need not wait for the report.
    let report = || validate::final_report(run, folder, &about, training, &last, record);
    run.context.stop.watching(report, || run.with_resume_command(stop::interrupted()))
}

fn open_reports(run: &Run, about: &About, record: &Record) -> Result<Reporter> {
    if let Some(folder) = run.writable() {
        let weights = folder.join("weights");
        std::fs::create_dir_all(&weights).map_err(|cause| Error::writing(&weights, cause))?;
        run.settings.save(folder)?;
        report::log_to(folder)?;
        tracing::info!("Writing to {}", folder.display());
    }
    let reporter = Reporter::start(run.writable(), &about.names, run.columns(), record.rows.clone(), run.draws())?;
    if run.draws() && record.rows.is_empty() {
        reporter.send(Event::Labels(run.feed.labels()));
    }
    Ok(reporter)
}
