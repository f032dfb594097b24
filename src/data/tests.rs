//! Datasets for tests.

use std::sync::Arc;

use tempfile::TempDir;

use super::*;

pub const QUIET: Progress = &|_, _, _| ();

/// A training split of generated shapes.
pub fn shapes(count: usize, side: usize) -> (TempDir, Arc<Split>) {
    let folder = tempfile::tempdir().unwrap();
    let config = DataConfig::open(&write_shapes(folder.path(), count, 1, side).unwrap()).unwrap();
    let dataset = Dataset::load(&config, &[Task::Train], &ScanOptions::default(), QUIET).unwrap();
    (folder, dataset.split(Task::Train).clone())
}
