//! TensorBoard's event file: protocol buffers in length-prefixed, checksummed records.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use prost::Message;

use super::{Columns, EpochRow};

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
    #[prost(message, optional, tag = "7")]
    session_log: Option<SessionLog>,
}

/// With the status `START`, it has TensorBoard forget what it has read from its step on.
#[derive(Message, PartialEq)]
struct SessionLog {
    #[prost(int32, tag = "1")]
    status: i32,
}

const START: SessionLog = SessionLog { status: 1 };

#[derive(Message, PartialEq)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    value: Vec<Scalar>,
}

#[derive(Message, PartialEq)]
struct Scalar {
    #[prost(string, tag = "1")]
    tag: String,
    /// Optional, so that a zero is written too.
    #[prost(float, optional, tag = "2")]
    simple_value: Option<f32>,
}

/// The run's event file. It grows by appending, across resumes too, which is how a running TensorBoard follows it.
/// That TensorBoard stops for good if a file that it has read goes away, so none is ever removed.
pub struct EventFile {
    folder: PathBuf,
    columns: Columns,
    /// The file, and how many rows it has.
    open: Option<(File, usize)>,
    warned: bool,
}

impl EventFile {
    pub fn new(folder: &Path, columns: Columns) -> Self {
        Self { folder: folder.to_owned(), columns, open: None, warned: false }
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
            _ => self.open(rows, now)?,
        };
        let records: Vec<u8> =
            rows[written..].iter().flat_map(|row| record(&scalars(&self.columns, row, now))).collect();
        file.write_all(&records)?;
        self.open = Some((file, rows.len()));
        Ok(())
    }

    /// The newest file and its number of rows, if those are the first of `rows`. Otherwise a new file, which
    /// supersedes the others.
    fn open(&self, rows: &[EpochRow], now: f64) -> io::Result<(File, usize)> {
        let stamped = |entry: fs::DirEntry| {
            let stamp: f64 = entry.file_name().to_str()?.strip_prefix(PREFIX)?.strip_suffix(SUFFIX)?.parse().ok()?;
            Some((stamp, entry.path()))
        };
        let newest = fs::read_dir(&self.folder)?.flatten().filter_map(stamped).max_by(|a, b| a.0.total_cmp(&b.0));
        if let Some((_, path)) = &newest
            && let Some(written) = rows_in(&fs::read(path)?, &self.columns, rows)
        {
            return Ok((File::options().append(true).open(path)?, written));
        }
        // TensorBoard reads the files in the order of their names, whatever the clock says.
        let stamp = newest.as_ref().map_or(now, |(stamp, _)| now.max(stamp + 1.0));
        let mut file = File::create(self.folder.join(format!("{PREFIX}{stamp:.3}{SUFFIX}")))?;
        let version = Event { wall_time: now, file_version: Some("brain.Event:2".into()), ..Event::default() };
        let restart = Event { wall_time: now, session_log: Some(START), ..Event::default() };
        // It takes the first `START` of a run for the start itself, and only a later one for a restart.
        let restarts = if newest.is_some() { 2 } else { 0 };
        file.write_all(&[record(&version), record(&restart).repeat(restarts)].concat())?;
        Ok((file, 0))
    }
}

/// The events of a file, unless it is cut off or damaged.
fn events(mut bytes: &[u8]) -> Option<Vec<Event>> {
    let mut events = Vec::new();
    while !bytes.is_empty() {
        let length = usize::try_from(u64::from_le_bytes(*bytes.first_chunk()?)).ok()?;
        let event = Event::decode(bytes.get(12..)?.get(..length)?).ok()?;
        bytes = bytes.strip_prefix(&record(&event)[..])?;
        events.push(event);
    }
    Some(events).filter(|events| !events.is_empty())
}

/// How many of `rows` a file holds, unless it holds anything else.
fn rows_in(bytes: &[u8], columns: &Columns, rows: &[EpochRow]) -> Option<usize> {
    let written: Vec<_> = events(bytes)?.into_iter().filter(|event| event.summary.is_some()).collect();
    let same = |(event, row): (&Event, &EpochRow)| event.summary == scalars(columns, row, 0.0).summary;
    written.iter().zip(rows.get(..written.len())?).all(same).then_some(written.len())
}

fn scalars(columns: &Columns, row: &EpochRow, wall_time: f64) -> Event {
    let scalar = |(column, tag): (usize, String)| {
        columns.measured(row, column).map(|value| Scalar { tag, simple_value: Some(value as f32) })
    };
    let value = columns.names().into_iter().enumerate().filter_map(scalar).collect();
    Event { wall_time, step: columns.epoch_number(row) as i64, summary: Some(Summary { value }), ..Event::default() }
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

    /// Each file's bytes, in the order of their names.
    fn files(folder: &Path) -> Vec<Vec<u8>> {
        let mut paths: Vec<_> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
        paths.sort();
        paths.iter().map(|path| fs::read(path).unwrap()).collect()
    }

    /// The step and the number of scalars of each event that has any.
    fn steps(file: &[u8]) -> Vec<(i64, usize)> {
        events(file).unwrap().into_iter().filter_map(|event| Some((event.step, event.summary?.value.len()))).collect()
    }

    #[test]
    fn a_resume_appends_to_the_same_file_and_an_epoch_has_only_what_it_measured() {
        let folder = tempfile::tempdir().unwrap();
        let mut rows = rows(3);
        rows[1].validated = false;
        EventFile::new(folder.path(), Columns::default()).write(&rows[..2]);
        let before = files(folder.path());
        EventFile::new(folder.path(), Columns::default()).write(&rows);
        let after = files(folder.path());
        assert!(after.len() == 1 && after[0].starts_with(&before[0]));
        assert_eq!(steps(&after[0]), [(0, 13), (1, 6), (2, 13)]);
    }

    #[test]
    fn a_file_with_other_rows_or_a_torn_end_stays_and_is_superseded() {
        for (kept, torn) in [(1, 0), (3, 5)] {
            let folder = tempfile::tempdir().unwrap();
            EventFile::new(folder.path(), Columns::default()).write(&rows(3));
            let path = fs::read_dir(folder.path()).unwrap().next().unwrap().unwrap().path();
            let mut old = fs::read(&path).unwrap();
            old.truncate(old.len() - torn);
            fs::write(path, &old).unwrap();

            EventFile::new(folder.path(), Columns::default()).write(&rows(kept));
            let [first, second] = &files(folder.path())[..] else { panic!("not two files") };
            assert!(*first == old && steps(second).len() == kept);
            assert_eq!(events(second).unwrap().iter().filter(|event| event.session_log == Some(START)).count(), 2);
        }
    }
}
