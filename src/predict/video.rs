//! Video files, read and written by an installed ffmpeg.
//!
//! No shell is involved, and paths go in as absolute `file:` addresses, so no file name can act as an option or a
//! protocol.

use std::ffi::OsString;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};

use image::RgbImage;

use super::files::write_file;
use crate::error::{Error, Result};

/// Four times an 8K frame.
const MAX_PIXELS: u64 = 1 << 27;

pub fn is_video(path: &Path) -> bool {
    const EXTENSIONS: [&str; 13] =
        ["asf", "avi", "flv", "gif", "m4v", "mkv", "mov", "mp4", "mpeg", "mpg", "ts", "webm", "wmv"];
    path.extension().is_some_and(|extension| EXTENSIONS.iter().any(|known| extension.eq_ignore_ascii_case(known)))
}

fn address(path: &Path) -> OsString {
    let mut address = OsString::from("file:");
    address.push(std::path::absolute(path).unwrap_or_else(|_| path.into()));
    address
}

/// A running ffmpeg, ended on drop.
struct Process {
    child: Child,
    /// Its messages go to a file, since a pipe that nobody drains would stall it.
    messages: File,
}

impl Process {
    fn start(video: &Path, arguments: impl FnOnce(&mut Command) -> &mut Command) -> Result<Self> {
        let no_log = |cause| Error::writing(&std::env::temp_dir(), cause);
        let messages = tempfile::tempfile().map_err(no_log)?;
        let program = std::env::var_os("YOLOTRAIN_FFMPEG").filter(|name| !name.is_empty()).unwrap_or("ffmpeg".into());
        let mut command = Command::new(&program);
        command.args(["-nostdin", "-loglevel", "level+warning"]).stdin(Stdio::null()).stdout(Stdio::null());
        command.stderr(messages.try_clone().map_err(no_log)?);
        let child = arguments(&mut command).spawn().map_err(|cause| {
            Error::input(format!(
                "{}: video needs ffmpeg, and `{}` could not be started: {cause}; install it (Windows: `winget install \
                 ffmpeg`, Debian and Ubuntu: `sudo apt install ffmpeg`, macOS: `brew install ffmpeg`) or set \
                 YOLOTRAIN_FFMPEG to its path",
                video.display(),
                program.display()
            ))
        })?;
        Ok(Self { child, messages })
    }

    /// Starts decoding a file's first video stream to a pipe.
    fn decode(video: &Path, output: &[&str]) -> Result<(Self, BufReader<ChildStdout>)> {
        let mut process = Self::start(video, |command| {
            // The whitelist keeps a playlist that poses as a video from reaching the network.
            command.args(["-protocol_whitelist", "file", "-i"]).arg(address(video));
            command.args(["-map", "0:v:0"]).args(output).arg("pipe:1").stdout(Stdio::piped())
        })?;
        let pipe = process.child.stdout.take().expect("stdout is piped");
        Ok((process, BufReader::new(pipe)))
    }

    /// Waits for the end. A failure gives ffmpeg's last complaint.
    fn wait(&mut self) -> Result<(), String> {
        let status = self.child.wait().map_err(|cause| cause.to_string())?;
        if status.success() {
            return Ok(());
        }
        if self.complaints().any(|text| text.contains("matches no streams")) {
            return Err("it has no video stream".into());
        }
        Err(self.complaints().last().unwrap_or_else(|| status.to_string()))
    }

    /// What it has said was wrong with its input or output.
    fn complaints(&mut self) -> impl Iterator<Item = String> {
        // Without its messages, the exit status still says whether it failed.
        let _ = self.messages.rewind();
        let lines = BufReader::new(&self.messages).split(b'\n').map_while(Result::ok);
        lines.filter_map(|line| complaint(&String::from_utf8_lossy(&line)))
    }
}

/// The text of a line such as `[h264 @ 0x55] [error] Invalid NAL unit size`, if it tells of a fault.
fn complaint(line: &str) -> Option<String> {
    let level = |tag| line.split_once(tag).map(|(_, text)| text.trim().to_owned());
    let corrupt = || level("[warning]").filter(|text| text.contains("corrupt"));
    // Two frames may have the same time, which means nothing to a pipe of pictures.
    level("[error]").or_else(|| level("[fatal]")).or_else(corrupt).filter(|text| !text.contains("monotonically"))
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Fails with the way to install ffmpeg if it cannot be started.
pub fn require_ffmpeg(video: &Path) -> Result<()> {
    Process::start(video, |command| command.arg("-version")).map(drop)
}

/// Frames a second, as a fraction.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rate(pub u64, pub u64);

/// A video's frames, upright and each once, however unevenly they are timed.
pub struct Reader {
    path: PathBuf,
    process: Process,
    pipe: BufReader<ChildStdout>,
    /// As the file states it.
    rate: Rate,
    frames: usize,
}

impl Reader {
    pub fn open(path: &Path) -> Result<Self> {
        // A Y4M header names the frame rate, which saves needing ffprobe too.
        let (mut probe, mut pipe) =
            Process::decode(path, &["-frames:v", "1", "-s", "2x2", "-pix_fmt", "yuv420p", "-f", "yuv4mpegpipe"])?;
        let mut header = Vec::new();
        pipe.read_to_end(&mut header).map_err(|cause| undecodable(path, cause))?;
        probe.wait().map_err(|cause| undecodable(path, cause))?;
        let rate = frame_rate(&header).ok_or_else(|| undecodable(path, "it has no frames"))?;
        // Without this, ffmpeg repeats and drops frames to keep the rate. Version 5.1 renamed the option.
        let mut trial = Process::start(path, |command| command.args(["-fps_mode", "passthrough", "-version"]))?;
        let timing = if trial.wait().is_ok() { "-fps_mode" } else { "-vsync" };
        // Each PPM frame states its own size, which ffmpeg's rotation may have swapped.
        let (process, pipe) =
            Process::decode(path, &[timing, "passthrough", "-f", "image2pipe", "-c:v", "ppm", "-pix_fmt", "rgb24"])?;
        Ok(Self { path: path.into(), process, pipe, rate, frames: 0 })
    }

    /// The rate at which its frames last as long as the video does. Reads the file, but decodes nothing.
    pub fn average_rate(&self) -> Rate {
        let packets = Process::decode(&self.path, &["-c", "copy", "-f", "framecrc"]).ok();
        let measured = packets.and_then(|(_process, pipe)| measured_rate(pipe));
        // Times are rounded, so the stated rate is the more exact one if it is about right.
        let per_second = |Rate(frames, seconds)| frames as f64 / seconds as f64;
        measured.filter(|&rate| (per_second(rate) / per_second(self.rate) - 1.0).abs() > 0.01).unwrap_or(self.rate)
    }

    /// The end of a video that is cut off or damaged is an error, although ffmpeg counts it as a success.
    pub fn next_frame(&mut self) -> Result<Option<RgbImage>> {
        let frame = read_ppm(&mut self.pipe).map_err(|cause| undecodable(&self.path, cause))?;
        if frame.is_some() {
            self.frames += 1;
            return Ok(frame);
        }
        self.process.wait().map_err(|cause| undecodable(&self.path, cause))?;
        let complaint = self.process.complaints().next();
        match complaint.or_else(|| is_cut_gif(&self.path).then(|| "it lacks its last byte".into())) {
            Some(cause) => Err(Error::input(format!(
                "{}: it is cut off or damaged ({cause}), so the {} frames that were read may not be all; copy it again",
                self.path.display(),
                self.frames
            ))),
            None => Ok(None),
        }
    }
}

/// ffmpeg says nothing about a GIF that ends before its trailer.
fn is_cut_gif(path: &Path) -> bool {
    let (mut start, mut end) = ([0; 4], [0; 1]);
    let read = File::open(path).and_then(|mut file| {
        file.read_exact(&mut start)?;
        file.seek(SeekFrom::End(-1))?;
        file.read_exact(&mut end)
    });
    read.is_ok() && start == *b"GIF8" && end != *b";"
}

/// From a time base, `#tb 0: 1/90000`, and a line for each packet, of which the third field is its time.
fn measured_rate(packets: impl BufRead) -> Option<Rate> {
    let (mut tick, mut count, mut first, mut last) = (None, 0_u64, i64::MAX, i64::MIN);
    for line in packets.lines().map_while(Result::ok) {
        if let Some((seconds, ticks)) = line.strip_prefix("#tb 0: ").and_then(|base| base.trim().split_once('/')) {
            tick = seconds.parse::<u64>().ok().zip(ticks.parse::<u64>().ok());
        } else if let Some(time) = line.split(',').nth(2).and_then(|time| time.trim().parse::<i64>().ok()) {
            (count, first, last) = (count + 1, first.min(time), last.max(time));
        }
    }
    let (seconds, ticks) = tick?;
    let span = last.checked_sub(first).filter(|&span| span > 0)? as f64 * seconds as f64 / ticks as f64;
    Some(Rate((1000.0 * (count - 1) as f64 / span).round() as u64, 1000)).filter(|rate| rate.0 > 0)
}

fn undecodable(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::input(format!("{}: ffmpeg cannot decode it: {cause}; check that it plays", path.display()))
}

fn frame_rate(y4m: &[u8]) -> Option<Rate> {
    let header = std::str::from_utf8(y4m.split(|&byte| byte == b'\n').next()?).ok()?;
    let (frames, seconds) = header.split(' ').find_map(|field| field.strip_prefix('F'))?.split_once(':')?;
    Some(Rate(frames.parse().ok()?, seconds.parse().ok()?))
}

fn read_ppm(pipe: &mut impl BufRead) -> std::io::Result<Option<RgbImage>> {
    let mut header = String::new();
    for _ in 0..3 {
        pipe.by_ref().take(32).read_line(&mut header)?;
    }
    let size = match header.split_whitespace().collect::<Vec<_>>()[..] {
        [] => return Ok(None),
        ["P6", width, height, "255"] => width.parse::<u32>().ok().zip(height.parse::<u32>().ok()),
        _ => None,
    };
    let size = size.filter(|&(width, height)| (1..=MAX_PIXELS).contains(&(u64::from(width) * u64::from(height))));
    let (width, height) = size.ok_or_else(|| std::io::Error::other("a frame is malformed or over 134 megapixels"))?;
    let mut frame = RgbImage::new(width, height);
    pipe.read_exact(&mut frame)?;
    Ok(Some(frame))
}

/// An MP4 file being written, without sound.
pub struct Writer {
    path: PathBuf,
    rate: Rate,
    /// Started by the first frame, which gives the size.
    process: Option<Process>,
}

impl Writer {
    pub fn new(path: &Path, rate: Rate) -> Self {
        Self { path: path.into(), rate, process: None }
    }

    fn start(path: &Path, (width, height): (u32, u32), Rate(frames, seconds): Rate) -> Result<Process> {
        // Tells a name that cannot be written from a failure of ffmpeg.
        write_file(path, b"")?;
        Process::start(path, |command| {
            command.args(["-f", "rawvideo", "-pix_fmt", "rgb24", "-video_size", &format!("{width}x{height}")]);
            command.args(["-framerate", &format!("{frames}/{seconds}"), "-i", "pipe:0"]);
            // Players want 4:2:0, which needs even sides. The quality is for builds that lack H.264.
            command.args(["-vf", "pad=ceil(iw/2)*2:ceil(ih/2)*2", "-pix_fmt", "yuv420p", "-q:v", "3"]);
            command.args(["-f", "mp4", "-y"]).arg(address(path)).stdin(Stdio::piped())
        })
    }

    pub fn write(&mut self, frame: &RgbImage) -> Result<()> {
        let process = match &mut self.process {
            Some(process) => process,
            None => self.process.insert(Self::start(&self.path, frame.dimensions(), self.rate)?),
        };
        let written = process.child.stdin.as_mut().map_or(Ok(()), |pipe| pipe.write_all(frame));
        // A broken pipe says less than ffmpeg does.
        written.or_else(|cause| self.finish().and(Err(Error::writing(&self.path, cause))))
    }

    pub fn finish(&mut self) -> Result<()> {
        let ended = self.process.as_mut().map_or(Ok(()), Process::wait);
        ended.map_err(|cause| Error::writing(&self.path, format_args!("ffmpeg failed: {cause}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_are_cut_from_the_stream_by_their_own_headers() {
        let mut stream = &b"P6\n2 1\n255\n\n\n\nabcP6\n1 1\n255\nxyz"[..];
        assert_eq!(read_ppm(&mut stream).unwrap().unwrap().as_raw(), b"\n\n\nabc");
        assert_eq!(read_ppm(&mut stream).unwrap().unwrap().dimensions(), (1, 1));
        assert!(read_ppm(&mut stream).unwrap().is_none());
    }

    #[test]
    fn a_cut_off_or_huge_frame_is_an_error() {
        assert!(read_ppm(&mut &b"P6\n2 1\n255\nab"[..]).is_err());
        assert!(read_ppm(&mut &b"P6\n900000 900000\n255\n"[..]).is_err());
    }

    #[test]
    fn the_frame_rate_stays_a_fraction() {
        assert_eq!(frame_rate(b"YUV4MPEG2 W2 H2 F30000:1001 Ip\nFRAME\n\xff"), Some(Rate(30000, 1001)));
    }

    #[test]
    fn the_average_rate_follows_from_the_packets_times_in_any_order() {
        let packets =
            "#tb 0: 1/100\n#sar 0: 1/1\n0, -1, 0, 1, 9, 0x1\n0, 0, 80, 1, 9, 0x1, F=0x0\n0, 1, 10, 1, 9, 0x1\n";
        assert_eq!(measured_rate(packets.as_bytes()), Some(Rate(2500, 1000)));
        assert_eq!(measured_rate(&b"#tb 0: 1/100\n0, 0, 0, 1, 9, 0x1\n"[..]), None);
    }
}
