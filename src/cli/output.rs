//! The flags that say where a subcommand writes.

use std::path::{Path, PathBuf};

use crate::error::Result;
use crate::files::run_folder::RunFolder;

#[derive(clap::Args, Clone, Debug)]
#[command(next_help_heading = "Output folder")]
pub struct OutputArgs {
    /// Results go to PROJECT/NAME [default: runs/SUBCOMMAND]
    #[arg(long, value_name = "FOLDER")]
    pub project: Option<PathBuf>,

    /// The run's name; a number is added if it is taken [default: exp]
    #[arg(long)]
    pub name: Option<String>,

    /// Write into PROJECT/NAME even if it exists
    #[arg(long)]
    pub exist_ok: bool,
}

impl OutputArgs {
    /// Makes and locks the run folder of `subcommand`.
    pub fn create(&self, subcommand: &str) -> Result<RunFolder> {
        RunFolder::create(&self.project(subcommand), self.name(), self.exist_ok)
    }

    /// Fails if that could not be done.
    pub fn check(&self, subcommand: &str) -> Result<()> {
        RunFolder::check(&self.project(subcommand).join(self.name()))
    }

    fn project(&self, subcommand: &str) -> PathBuf {
        self.project.clone().unwrap_or_else(|| Path::new("runs").join(subcommand))
    }

    fn name(&self) -> &str {
        self.name.as_deref().unwrap_or("exp")
    }
}
