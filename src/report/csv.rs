//! `results.csv`, which is always written whole from the rows that the checkpoint holds.

use std::path::{Path, PathBuf};

use super::{Columns, EpochRow, replace_or_explain, words};
use crate::error::{Error, Result};
use crate::files::atomic::{Unsaved, try_replace};
use crate::metrics::Rules;

/// Gets the rows when `results.csv` is held open to the end.
const STAND_IN: &str = "results-complete.csv";

pub struct ResultsCsv {
    path: PathBuf,
    columns: Columns,
    /// The newest text, while the file is held open and lacks it.
    waiting: Option<String>,
}

impl ResultsCsv {
    pub fn new(folder: &Path, columns: Columns) -> Self {
        Self { path: folder.join("results.csv"), columns, waiting: None }
    }

    pub fn write(&mut self, rows: &[EpochRow]) -> Result<()> {
        let text = text(&self.columns, rows);
        match try_replace(&self.path, text.as_bytes()) {
            Ok(()) => {
                // An earlier start may have left one, which now lacks rows.
                let _ = std::fs::remove_file(self.path.with_file_name(STAND_IN));
                if self.waiting.take().is_some() {
                    tracing::info!("{} is up to date again", self.path.display());
                }
            }
            Err(Unsaved::Held(cause)) => {
                if self.waiting.replace(text).is_none() {
                    let cure = "if a spreadsheet has it open, close it; its rows are kept and will be written then";
                    tracing::warn!("{}: cannot update it: {cause}; {cure}", self.path.display());
                }
            }
            Err(Unsaved::Folder(cause)) => return Err(Error::writing(&self.path, cause)),
        }
        Ok(())
    }

    /// The last chance for waiting rows. If the file is still held they go to one beside it.
    pub fn close(&mut self) {
        let Some(text) = self.waiting.take() else { return };
        if try_replace(&self.path, text.as_bytes()).is_err() {
            let other = self.path.with_file_name(STAND_IN);
            match replace_or_explain(&other, text.as_bytes()) {
                Ok(()) => {
                    tracing::warn!("{} is still held open; all rows are in {}", self.path.display(), other.display())
                }
                Err(warning) => tracing::warn!("{warning}"),
            }
        }
    }
}

/// The table as the original trainer writes it, and as scripts that read its files expect.
fn text(columns: &Columns, rows: &[EpochRow]) -> String {
    let (width, digits, timed) = match columns.rules {
        Rules::Yolov5 => (20, 5, false),
        Rules::Ultralytics => (0, 6, true),
    };
    let line = |epoch: String, time: String, figures: Vec<String>| {
        let cells = std::iter::once(epoch).chain(timed.then_some(time)).chain(figures);
        cells.map(|cell| format!("{cell:>width$}")).collect::<Vec<_>>().join(",") + "\n"
    };
    let number = |value: f64| words::significant(value, digits);
    let body = rows.iter().map(|row| {
        let figures = columns.values(row).into_iter().map(number).collect();
        line(columns.epoch_number(row).to_string(), number(row.seconds), figures)
    });
    std::iter::once(line("epoch".into(), "time".into(), columns.names())).chain(body).collect()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::metrics::results::Metrics;
    use crate::report::fixtures::rows;

    fn text(rows: &[EpochRow]) -> String {
        super::text(&Columns::default(), rows)
    }

    #[test]
    fn the_columns_of_the_anchor_free_families_are_those_of_ultralytics() {
        let metrics = Metrics { precision: 0.4, recall: 0.5, map50: 0.6, map50_95: 0.1234567 };
        let (train, val, lr) = ([0.1, 0.2, 0.3], [0.7, 0.8, 0.9], [0.07, 1e-5, 2e-5]);
        let rows = [EpochRow { epoch: 0, train, metrics, val, lr, seconds: 6.5, ..EpochRow::default() }];
        let columns = Columns { rules: Rules::Ultralytics, losses: ["box", "cls", "dfl"], tower_factor: None };
        assert_eq!(
            super::text(&columns, &rows),
            "epoch,time,train/box_loss,train/cls_loss,train/dfl_loss,metrics/precision(B),metrics/recall(B),\
             metrics/mAP50(B),metrics/mAP50-95(B),val/box_loss,val/cls_loss,val/dfl_loss,lr/pg0,lr/pg1,lr/pg2\n\
             1,6.5,0.1,0.2,0.3,0.4,0.5,0.6,0.123457,0.7,0.8,0.9,1e-05,2e-05,0.07\n"
        );
    }

    #[test]
    fn the_columns_are_those_of_yolov5() {
        let metrics = Metrics { precision: 0.4, recall: 0.5, map50: 0.6, map50_95: 0.123456 };
        let lr = [0.07, 1e-5, 2e-5];
        let row =
            EpochRow { epoch: 0, train: [0.1, 0.2, 0.3], metrics, val: [0.7, 0.8, 0.9], lr, ..EpochRow::default() };
        let text = text(&[row]);
        assert!(text.lines().all(|line| line.split(',').all(|cell| cell.len() == 20)));
        assert_eq!(
            text.replace(' ', ""),
            "epoch,train/box_loss,train/obj_loss,train/cls_loss,metrics/precision,metrics/recall,metrics/mAP_0.5,\
             metrics/mAP_0.5:0.95,val/box_loss,val/obj_loss,val/cls_loss,x/lr0,x/lr1,x/lr2\n\
             0,0.1,0.2,0.3,0.4,0.5,0.6,0.12346,0.7,0.8,0.9,0.07,1e-05,2e-05\n"
        );
    }

    /// A folder in the file's place refuses the rename on every system, as an open file does on Windows.
    fn held() -> (tempfile::TempDir, PathBuf, ResultsCsv) {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("results.csv");
        fs::create_dir(&path).unwrap();
        let mut csv = ResultsCsv::new(folder.path(), Columns::default());
        csv.write(&rows(2)).unwrap();
        (folder, path, csv)
    }

    #[test]
    fn rows_wait_for_a_held_file() {
        let (_folder, path, mut csv) = held();
        fs::remove_dir(&path).unwrap();
        csv.write(&rows(3)).unwrap();
        csv.close();
        assert_eq!(fs::read_to_string(path).unwrap(), text(&rows(3)));
    }

    #[test]
    fn a_file_let_go_after_the_last_epoch_gets_its_rows() {
        let (_folder, path, mut csv) = held();
        fs::remove_dir(&path).unwrap();
        csv.close();
        assert_eq!(fs::read_to_string(path).unwrap(), text(&rows(2)));
    }

    #[test]
    fn a_file_held_to_the_end_gets_a_complete_copy() {
        let (folder, _, mut csv) = held();
        csv.close();
        assert_eq!(fs::read_to_string(folder.path().join("results-complete.csv")).unwrap(), text(&rows(2)));
    }

    #[cfg(windows)]
    #[test]
    fn rows_wait_for_a_file_opened_as_a_spreadsheet_opens_it() {
        use std::os::windows::fs::OpenOptionsExt;
        const FILE_SHARE_READ: u32 = 1;
        let folder = tempfile::tempdir().unwrap();
        let mut csv = ResultsCsv::new(folder.path(), Columns::default());
        csv.write(&rows(1)).unwrap();
        let spreadsheet = fs::File::options().read(true).share_mode(FILE_SHARE_READ).open(&csv.path).unwrap();
        csv.write(&rows(2)).unwrap();
        assert_eq!(fs::read_to_string(&csv.path).unwrap(), text(&rows(1)));
        drop(spreadsheet);
        csv.close();
        assert_eq!(fs::read_to_string(&csv.path).unwrap(), text(&rows(2)));
    }

    #[test]
    fn an_unwritable_folder_is_an_error_that_names_the_file() {
        let folder = tempfile::tempdir().unwrap();
        let error = ResultsCsv::new(&folder.path().join("gone"), Columns::default()).write(&rows(1)).unwrap_err();
        assert!(error.to_string().contains("results.csv: cannot write it"), "{error}");
    }
}
