//! Cameras and network streams. They do not wait, so only the newest frame is kept.

use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError};
use image::RgbImage;

use super::ffmpeg::{self, Process};
use crate::error::{Error, ErrorKind, Result};

const SCHEMES: [&str; 9] = ["rtsp", "rtsps", "rtmp", "rtmps", "http", "https", "srt", "tcp", "udp"];
/// What those are carried by. Without `file`, no playlist from the network can name a local one.
const PROTOCOLS: &str = "rtp,rtmp,rtmps,http,https,httpproxy,srt,tcp,tls,udp,crypto";
const PATIENCE: Duration = Duration::from_secs(20);

/// Where live video comes from.
#[derive(Clone, Debug, PartialEq)]
pub enum Stream {
    Camera(usize),
    Address(String),
}

impl Stream {
    /// None if `source` looks like neither a camera's number nor an address.
    pub fn parse(source: &str) -> Option<Result<Self>> {
        let Some((scheme, rest)) = source.split_once("://") else {
            let is_number = source.bytes().all(|byte| byte.is_ascii_digit());
            return source.parse().ok().filter(|_| is_number).map(|number| Ok(Self::Camera(number)));
        };
        let scheme = scheme.to_lowercase();
        let stream = Self::Address(format!("{scheme}://{rest}"));
        Some(match SCHEMES.contains(&scheme.as_str()) {
            true => Ok(stream),
            false => {
                Err(Error::input(format!("{stream}: not a kind of address that is read; use {}", SCHEMES.join(", "))))
            }
        })
    }

    /// What its results are named after.
    pub fn stem(&self) -> String {
        match self {
            Self::Camera(number) => format!("camera{number}"),
            Self::Address(_) => "stream".into(),
        }
    }

    /// A file on a web server waits for its reader, so none of its frames need be dropped.
    fn waits(&self) -> bool {
        let Self::Address(address) = self else { return false };
        address.starts_with("http")
            && super::is_video(address.split('?').next().unwrap_or_default().as_ref())
            && !address.contains(".flv")
            && !address.contains(".ts")
    }

    /// ffmpeg's arguments for it.
    fn input(&self) -> Result<Vec<String>> {
        let (options, input) = match self {
            Self::Address(address) if address.starts_with("rtsp") => {
                // Over UDP, lost packets smear the picture.
                (format!("-protocol_whitelist {PROTOCOLS} -rtsp_flags prefer_tcp"), address.clone())
            }
            Self::Address(address) => (format!("-protocol_whitelist {PROTOCOLS}"), address.clone()),
            Self::Camera(number) if cfg!(windows) => {
                let listing = ["-loglevel", "info", "-list_devices", "true", "-f", "dshow", "-i", "dummy"];
                let cameras =
                    directshow_cameras(&Process::start(self, |command| command.args(listing))?.all_messages());
                let name = cameras.get(*number).ok_or_else(|| {
                    Error::input(format!("{self}: ffmpeg finds {} of them, counted from 0; connect it", cameras.len()))
                })?;
                ("-f dshow".into(), format!("video={name}"))
            }
            Self::Camera(number) if cfg!(target_os = "macos") => {
                ("-f avfoundation -framerate 30".into(), format!("{number}:none"))
            }
            Self::Camera(number) => ("-f v4l2".into(), format!("/dev/video{number}")),
        };
        Ok(options.split(' ').map(String::from).chain(["-i".into(), input]).collect())
    }
}

/// Without a password or a query, which may hold one, since this goes into logs and JSON.
impl std::fmt::Display for Stream {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Camera(number) => write!(f, "camera {number}"),
            Self::Address(address) => {
                let (scheme, rest) = address.split_once("://").unwrap_or_default();
                let place = rest.rsplit('@').next().unwrap_or_default().split('?').next().unwrap_or_default();
                write!(f, "{scheme}://{place}")
            }
        }
    }
}

/// From lines such as `[dshow @ 01] "HD Webcam" (video)`.
fn directshow_cameras(listing: &str) -> Vec<String> {
    let camera = |line: &str| Some(line.trim_end().strip_suffix("\" (video)")?.split_once('"')?.1.to_owned());
    listing.lines().filter_map(camera).collect()
}

/// A stream that is being read.
pub struct Live<'a> {
    stream: &'a Stream,
    process: Process,
    frames: Receiver<(usize, RgbImage)>,
    reader: Option<JoinHandle<std::io::Result<()>>>,
    has_begun: bool,
}

impl<'a> Live<'a> {
    /// Takes every `stride`th frame at most.
    pub fn open(stream: &'a Stream, stride: usize) -> Result<Self> {
        let (input, output) = (stream.input()?, ffmpeg::every_frame_as_ppm(stream)?);
        let mut process = Process::start(stream, |command| {
            command.args(input).args(["-map", "0:v:0"]).args(output).args(["-flush_packets", "1", "pipe:1"]);
            ffmpeg::apart_from_ctrl_c(command).stdout(Stdio::piped())
        })?;
        let mut pipe = process.output();
        let (sender, frames) = crossbeam_channel::bounded(1);
        let stale = (!stream.waits()).then(|| frames.clone());
        let read = move || {
            for number in 1.. {
                let Some(image) = ffmpeg::read_ppm(&mut pipe)? else { break };
                if (number - 1) % stride == 0 {
                    stale.iter().for_each(|stale| drop(stale.try_recv()));
                    let Ok(()) = sender.send((number, image)) else { break };
                }
            }
            Ok(())
        };
        let reader = std::thread::Builder::new().name("stream".into()).spawn(read);
        let reader = reader.map_err(|cause| Error::failed(format!("cannot start a thread: {cause}")))?;
        Ok(Self { stream, process, frames, reader: Some(reader), has_begun: false })
    }

    /// The newest frame and its number in the stream, from 1. None at its end, or once `stop` is set.
    pub fn next_frame(&mut self, stop: &AtomicBool) -> Result<Option<(usize, RgbImage)>> {
        let since = Instant::now();
        while !stop.load(Relaxed) {
            match self.frames.recv_timeout(Duration::from_millis(100)) {
                Ok(frame) => {
                    self.has_begun = true;
                    return Ok(Some(frame));
                }
                Err(RecvTimeoutError::Timeout) if since.elapsed() < PATIENCE => {}
                Err(RecvTimeoutError::Timeout) => {
                    return Err(self.fault(&format!("no frame came for {} seconds", PATIENCE.as_secs())));
                }
                Err(RecvTimeoutError::Disconnected) => return self.end().map(|()| None),
            }
        }
        Ok(None)
    }

    fn end(&mut self) -> Result<()> {
        let read = self.reader.take().and_then(|reader| reader.join().ok()).unwrap_or(Ok(()));
        match read.map_err(|cause| cause.to_string()).and_then(|()| self.process.wait()) {
            Ok(()) if self.has_begun => Ok(()),
            Ok(()) => Err(self.fault("it has no frames")),
            Err(cause) => Err(self.fault(&cause)),
        }
    }

    fn fault(&self, cause: &str) -> Error {
        let (cause, cure) = match self.stream {
            Stream::Address(address) => (cause.replace(address, "it"), "check the address, and that it is sending"),
            Stream::Camera(_) => (cause.into(), "check that it is connected, and that no other program is using it"),
        };
        let (kind, what) = match self.has_begun {
            true => (ErrorKind::Failed, "it broke off"),
            false => (ErrorKind::Input, "ffmpeg cannot read it"),
        };
        Error::new(kind, format!("{}: {what}: {cause}; {cure}", self.stream))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_cameras_and_addresses_are_shown_without_their_secrets() {
        let shown =
            |source| Stream::parse(source).map(|it| it.map_or_else(|error| error.to_string(), |it| it.to_string()));
        assert_eq!([shown("1"), shown("+1"), shown("1.jpg"), shown("")], [Some("camera 1".into()), None, None, None]);
        assert_eq!(shown("RTSP://admin:p@ss?@cam:554/a?password=x").unwrap(), "rtsp://cam:554/a");
        assert!(shown("file://u:secret@a").unwrap().starts_with("file://a: not a kind of address"));
    }

    #[test]
    fn cameras_are_told_from_microphones() {
        let listing = "[dshow @ 01] \"Mic\" (audio)\r\n[dshow @ 01] \"HD Webcam\" (video)\r\n[dshow @ 01]   Alternative name \"@x\"";
        assert_eq!(directshow_cameras(listing), ["HD Webcam"]);
    }
}
