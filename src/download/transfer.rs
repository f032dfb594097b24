//! Brings a partial file to its end, through breaks in the connection.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::Path;
use std::time::Duration;

use indicatif::DecimalBytes;
use ureq::http::{Response, StatusCode};
use ureq::{Agent, Body};

use super::catalog::Source;
use crate::error::Error;

/// Failures in a row that end a download: few if nothing has arrived, as without a network, and else enough to
/// wait for a minute and a half.
const TRIES_AT_FIRST: u32 = 3;
const TRIES_UNDER_WAY: u32 = 9;

pub enum Failure {
    /// Another try may work.
    Passing(String),
    Refused(String),
    Disk(Error),
}

/// Appends to `part` what it lacks of `address`, where `source` is offered.
pub fn complete(
    agent: &Agent,
    address: &str,
    part: &Path,
    source: &Source,
    progress: &dyn Fn(u64, u64),
) -> Result<(), Failure> {
    let (mut furthest, mut failures, mut tries) = (length(part), 0, TRIES_AT_FIRST);
    loop {
        let fault = match attempt(agent, address, part, source, progress) {
            Err(Failure::Passing(fault)) => fault,
            result => return result,
        };
        // Only new ground counts, or a server without ranges that always breaks off would be tried for ever.
        if length(part) > furthest {
            (furthest, failures, tries) = (length(part), 0, TRIES_UNDER_WAY);
        }
        failures += 1;
        if failures == tries {
            return Err(Failure::Passing(fault));
        }
        tracing::warn!("the download failed: {fault}; trying again");
        std::thread::sleep(Duration::from_millis(250 << failures).min(Duration::from_secs(30)));
    }
}

fn length(path: &Path) -> u64 {
    fs::metadata(path).map_or(0, |data| data.len())
}

fn attempt(
    agent: &Agent,
    address: &str,
    part: &Path,
    source: &Source,
    progress: &dyn Fn(u64, u64),
) -> Result<(), Failure> {
    let (have, mut request) = (length(part), agent.get(address));
    if have > 0 {
        request = request.header("Range", format!("bytes={have}-"));
    }
    let response = request.call().map_err(classify)?;
    let (from, size) = content_range(&response);
    let (start, total) = match response.status() {
        StatusCode::OK => (0, response.body().content_length()),
        StatusCode::PARTIAL_CONTENT if from == Some(have) => (have, size),
        StatusCode::RANGE_NOT_SATISFIABLE if have > 0 && size == Some(have) => return Ok(()),
        StatusCode::PARTIAL_CONTENT | StatusCode::RANGE_NOT_SATISFIABLE => {
            let _ = fs::remove_file(part);
            return Err(Failure::Passing("the server cannot go on from where it stopped".into()));
        }
        status => {
            let passing = status.is_server_error() || matches!(status.as_u16(), 408 | 429);
            let fault = format!("the server says {status}");
            return Err(if passing { Failure::Passing(fault) } else { Failure::Refused(fault) });
        }
    };
    receive(response.into_body(), part, start, total, source, progress)
}

/// The first byte and the whole size in `bytes 100-199/200` or `bytes */200`.
fn content_range(response: &Response<Body>) -> (Option<u64>, Option<u64>) {
    let header = response.headers().get("Content-Range").and_then(|value| value.to_str().ok()).unwrap_or_default();
    let (range, size) = header.trim_start_matches("bytes ").split_once('/').unwrap_or_default();
    (range.split('-').next().and_then(|first| first.parse().ok()), size.parse().ok())
}

fn receive(
    body: Body,
    part: &Path,
    start: u64,
    total: Option<u64>,
    source: &Source,
    progress: &dyn Fn(u64, u64),
) -> Result<(), Failure> {
    let limit = source.limit();
    let too_large = || {
        let _ = fs::remove_file(part);
        Failure::Refused(format!("it has over {}, so it is not the file that was asked for", DecimalBytes(limit)))
    };
    if total > Some(limit) {
        return Err(too_large());
    }
    let unwritable = |cause| Failure::Disk(Error::writing(part, cause));
    let mut file =
        if start == 0 { File::create(part) } else { File::options().append(true).open(part) }.map_err(unwritable)?;
    // An archive and its contents lie side by side until it is unpacked.
    check_room(part, (total.unwrap_or(0) * (1 + source.growth)).saturating_sub(start)).map_err(Failure::Disk)?;

    let (mut body, mut buffer, mut done) = (body.into_reader(), vec![0; 1 << 16], start);
    while let count @ 1.. = body.read(&mut buffer).map_err(|cause| classify(cause.into()))? {
        done += count as u64;
        if done > limit {
            drop(file);
            return Err(too_large());
        }
        file.write_all(&buffer[..count]).map_err(unwritable)?;
        progress(done, total.unwrap_or(0));
    }
    if Some(done) < total {
        return Err(Failure::Passing("the server sent only a part".into()));
    }
    file.sync_all().map_err(unwritable)
}

/// Fails now rather than after hours, if the disk that holds `path` has no room for `bytes`.
pub fn check_room(path: &Path, bytes: u64) -> Result<(), Error> {
    match fs4::available_space(path) {
        Ok(free) if free < bytes => Err(Error::failed(format!(
            "{}: it needs {}, but the disk has {} free; make room, or set YOLOTRAIN_CACHE_DIR or \
             YOLOTRAIN_DATASETS_DIR to a folder on another disk",
            path.display(),
            DecimalBytes(bytes),
            DecimalBytes(free),
        ))),
        _ => Ok(()),
    }
}

fn classify(error: ureq::Error) -> Failure {
    use ureq::Error::{ConnectProxyFailed, ConnectionFailed, HostNotFound, Io, Protocol, Timeout};
    match error {
        // rustls reports a refused certificate through the socket's error.
        error if error.to_string().contains("certificate") => {
            Failure::Refused(format!("{error} (for a company's own authority, set SSL_CERT_FILE to its PEM file)"))
        }
        Io(cause) => Failure::Passing(cause.to_string()),
        Timeout(_) | HostNotFound | ConnectionFailed | ConnectProxyFailed(_) | Protocol(_) => {
            Failure::Passing(error.to_string())
        }
        error => Failure::Refused(error.to_string()),
    }
}
