//! The `train` subcommand.

mod config;
mod demo;
mod flags;
pub mod library;
pub mod signals;

use std::path::{Path, PathBuf};
use std::time::Instant;

pub use flags::Args;

use super::download::{ensure_dataset, lacks_dataset};
use crate::download::Network;
use crate::error::{Error, Result};
use crate::report::{self, EpochRow, Step};
use crate::train::{self, Context, Host, MPI_CURE, Outcome, Resume, Stop};
use library::Event;

static STOP: Stop = Stop::new(|error| {
    super::tell(error);
    std::process::exit(error.exit_code().into())
});

pub fn run(args: Args) -> Result<()> {
    signals::save_on_request(&STOP);
    if std::env::args_os().len() == 1 {
        return demo::run();
    }
    let devices = args.device.iter().flat_map(|list| list.split(',')).filter(|part| !part.trim().is_empty()).count();
    if devices > 1 && train::launched().is_none() {
        return Err(start_ranks(devices));
    }
    launch(&args, &STOP, &|_| ()).map(drop)
}

fn launch(args: &Args, stop: &Stop, listener: &(dyn Fn(Event) + Sync)) -> Result<Outcome> {
    let launched = Instant::now();
    args.warn_of_ignored_flags();
    let (host, changes) = (Program { network: args.network.network(), listener }, args.changes()?);
    train::with_ranks(|ranks| {
        let context = Context { host: &host, ranks, stop, launched };
        match (&args.resume, &args.config) {
            (Some(path), _) => Resume { path: path.clone(), changes }.run(context),
            (None, Some(file)) => train::start(context, &config::read(file)?.then(changes)),
            (None, None) => train::start(context, &changes),
        }
    })
}

/// Becomes `mpirun`, running this command once for each device. Returns only if it cannot.
fn start_ranks(count: usize) -> Error {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let words: Vec<_> = arguments.iter().map(|argument| argument.to_string_lossy()).collect();
    let command = format!("mpirun -n {count} {}", report::command_line(&words));
    #[cfg(unix)]
    if let (true, Ok(program)) = (cfg!(feature = "mpi"), std::env::current_exe()) {
        use std::os::unix::process::CommandExt;
        let mut mpirun = std::process::Command::new("mpirun");
        let cause = mpirun.args(["-n", &count.to_string()]).arg(program).args(arguments).exec();
        return Error::input(format!(
            "cannot start mpirun: {cause}; install it, or have your launcher do:\n  {command}"
        ));
    }
    Error::input(format!("several devices train together through MPI; {MPI_CURE}, then run:\n  {command}"))
}

struct Program<'a> {
    network: Network,
    listener: &'a (dyn Fn(Event) + Sync),
}

impl Host for Program<'_> {
    fn weights_file(&self, argument: &Path) -> Result<PathBuf> {
        super::weights::find(argument, &self.network)
    }

    fn fetch_dataset(&self, argument: &Path) -> Result<()> {
        ensure_dataset(argument, &self.network)
    }

    fn lacks_dataset(&self, argument: &Path) -> bool {
        lacks_dataset(argument)
    }

    fn batch_ended(&self, step: &Step) {
        (self.listener)(Event::BatchEnded { epoch: step.epoch, batch: step.done - 1, batches: step.batches });
    }

    fn epoch_ended(&self, row: &EpochRow) {
        let metrics = row.validated.then_some(row.metrics);
        (self.listener)(Event::EpochEnded { epoch: row.epoch, losses: row.train, metrics });
    }
}
