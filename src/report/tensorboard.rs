//! TensorBoard's event file: protocol buffers in length-prefixed, checksummed records.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use prost::Message;

use super::EpochRow;

const PREFIX: &str = "events.out.tfevents.";
const SUFFIX: &str = ".yolotrain";

#[derive(Message)]
struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(int64, tag = "2")]
    step: i64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    value: Vec<Scalar>,
}

#[derive(Message)]
struct Scalar {
    #[prost(string, tag = "1")]
    tag: String,
    /// Optional, so that a zero is written too.
    #[prost(float, optional, tag = "2")]
    simple_value: Option<f32>,
}

/// The run's one event file. It grows by appending, which is how a running TensorBoard follows it.
pub struct EventFile {
    folder: PathBuf,
    /// The file, and how many rows it has.
    open: Option<(File, usize)>,
    warned: bool,
}

impl EventFile {
    pub fn new(folder: &Path) -> Self {
        Self { folder: folder.to_owned(), open: None, warned: false }
    }

    /// Brings the file up to `rows`. A failure is a warning, and the next call starts over.
    pub fn write(&mut self, rows: &[EpochRow]) {
        if let Err(cause) = self.append(rows)
            && !std::mem::replace(&mut self.warned, true)
        {
            tracing::warn!("{}: cannot write TensorBoard's events there: {cause}", self.folder.display());
        }
    }

    fn append(&mut self, rows: &[EpochRow]) -> io::Result<()> {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
        let (mut file, written) = match self.open.take() {
            Some((file, written)) if written <= rows.len() => (file, written),
            _ => (self.create(now)?, 0),
        };
        let records: Vec<u8> = rows[written..].iter().flat_map(|row| record(&scalars(row, now))).collect();
        file.write_all(&records)?;
        self.open = Some((file, rows.len()));
        Ok(())
    }

    /// Replaces the files of earlier starts, whose last epochs a resume may repeat.
    fn create(&self, now: f64) -> io::Result<File> {
        for entry in fs::read_dir(&self.folder)?.flatten() {
            if entry.file_name().to_str().is_some_and(|name| name.starts_with(PREFIX) && name.ends_with(SUFFIX)) {
                let _ = fs::remove_file(entry.path());
            }
        }
        let mut file = File::create(self.folder.join(format!("{PREFIX}{now:.3}{SUFFIX}")))?;
        let version = Event { wall_time: now, file_version: Some("brain.Event:2".into()), ..Event::default() };
        file.write_all(&record(&version))?;
        Ok(file)
    }
}

fn scalars(row: &EpochRow, wall_time: f64) -> Event {
    let scalar = |(column, tag): (usize, &str)| {
        row.measured(column).map(|value| Scalar { tag: tag.into(), simple_value: Some(value as f32) })
    };
    let value = EpochRow::COLUMNS.into_iter().enumerate().filter_map(scalar).collect();
    Event { wall_time, step: row.epoch as i64, file_version: None, summary: Some(Summary { value }) }
}

fn record(event: &Event) -> Vec<u8> {
    let checksum = |bytes: &[u8]| crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes();
    let data = event.encode_to_vec();
    let length = (data.len() as u64).to_le_bytes();
    [&length[..], &checksum(&length), &data, &checksum(&data)].concat()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::fixtures::rows;

    /// The step and the number of scalars of each event in the folder.
    fn read(folder: &Path) -> Vec<(i64, usize)> {
        let mut events = Vec::new();
        for entry in fs::read_dir(folder).unwrap() {
            let bytes = fs::read(entry.unwrap().path()).unwrap();
            let mut rest = &bytes[..];
            while !rest.is_empty() {
                let length = u64::from_le_bytes(rest[..8].try_into().unwrap()) as usize;
                let event = Event::decode(&rest[12..12 + length]).unwrap();
                events.extend(event.summary.map(|summary| (event.step, summary.value.len())));
                rest = &rest[16 + length..];
            }
        }
        events
    }

    #[test]
    fn each_epoch_appears_once_after_a_resume_and_only_with_what_it_measured() {
        let folder = tempfile::tempdir().unwrap();
        let mut rows = rows(3);
        rows[1].validated = false;
        EventFile::new(folder.path()).write(&rows[..2]);
        let mut resumed = EventFile::new(folder.path());
        resumed.write(&rows[..1]);
        resumed.write(&rows);
        assert_eq!(read(folder.path()), [(0, 13), (1, 6), (2, 13)]);
    }
}
