//! Reading a video file.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::process::{ChildStdout, Stdio};

use image::RgbImage;

use super::Rate;
use super::ffmpeg::{Process, address, every_frame_as_ppm, read_ppm};
use crate::error::{Error, Result};

/// Starts decoding a file's first video stream to a pipe.
fn decode(video: &Path, output: &[&str]) -> Result<(Process, BufReader<ChildStdout>)> {
    let mut process = Process::start(video.display(), |command| {
        // The whitelist keeps a playlist that poses as a video from reaching the network.
        command.args(["-protocol_whitelist", "file", "-i"]).arg(address(video));
        command.args(["-map", "0:v:0"]).args(output).arg("pipe:1").stdout(Stdio::piped())
    })?;
    let pipe = process.output();
    Ok((process, pipe))
}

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
            decode(path, &["-frames:v", "1", "-s", "2x2", "-pix_fmt", "yuv420p", "-f", "yuv4mpegpipe"])?;
        let mut header = Vec::new();
        pipe.read_to_end(&mut header).map_err(|cause| undecodable(path, cause))?;
        probe.wait().map_err(|cause| undecodable(path, cause))?;
        let rate = frame_rate(&header).ok_or_else(|| undecodable(path, "it has no frames"))?;
        let (process, pipe) = decode(path, &every_frame_as_ppm(path.display())?)?;
        Ok(Self { path: path.into(), process, pipe, rate, frames: 0 })
    }

    /// The rate at which its frames last as long as the video does, and about how many they are.
    /// Reads the file, but decodes nothing.
    pub fn survey(&self) -> (Rate, usize) {
        let packets = decode(&self.path, &["-c", "copy", "-f", "framecrc"]).ok();
        let (measured, count) = packets.map(|(_process, pipe)| measure(pipe)).unwrap_or_default();
        // Times are rounded, so the stated rate is the more exact one if it is about right.
        let per_second = |Rate(frames, seconds)| frames as f64 / seconds as f64;
        let measured = measured.filter(|&rate| (per_second(rate) / per_second(self.rate) - 1.0).abs() > 0.01);
        (measured.unwrap_or(self.rate), count)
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

/// The average rate and the count of packets.
/// From a time base, `#tb 0: 1/90000`, and a line for each packet, of which the third field is its time.
fn measure(packets: impl BufRead) -> (Option<Rate>, usize) {
    let (mut tick, mut count, mut first, mut last) = (None, 0_usize, i64::MAX, i64::MIN);
    for line in packets.lines().map_while(Result::ok) {
        if let Some((seconds, ticks)) = line.strip_prefix("#tb 0: ").and_then(|base| base.trim().split_once('/')) {
            tick = seconds.parse::<u64>().ok().zip(ticks.parse::<u64>().ok());
        } else if let Some(time) = line.split(',').nth(2).and_then(|time| time.trim().parse::<i64>().ok()) {
            (count, first, last) = (count + 1, first.min(time), last.max(time));
        }
    }
    let rate = tick.and_then(|(seconds, ticks)| {
        let span = last.checked_sub(first).filter(|&span| span > 0)? as f64 * seconds as f64 / ticks as f64;
        Some(Rate((1000.0 * (count - 1) as f64 / span).round() as u64, 1000)).filter(|rate| rate.0 > 0)
    });
    (rate, count)
}

fn undecodable(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::input(format!("{}: ffmpeg cannot decode it: {cause}; check that it plays", path.display()))
}

fn frame_rate(y4m: &[u8]) -> Option<Rate> {
    let header = std::str::from_utf8(y4m.split(|&byte| byte == b'\n').next()?).ok()?;
    let (frames, seconds) = header.split(' ').find_map(|field| field.strip_prefix('F'))?.split_once(':')?;
    Some(Rate(frames.parse().ok()?, seconds.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_frame_rate_stays_a_fraction() {
        assert_eq!(frame_rate(b"YUV4MPEG2 W2 H2 F30000:1001 Ip\nFRAME\n\xff"), Some(Rate(30000, 1001)));
    }

    #[test]
    fn the_average_rate_follows_from_the_packets_times_in_any_order() {
        let packets =
            "#tb 0: 1/100\n#sar 0: 1/1\n0, -1, 0, 1, 9, 0x1\n0, 0, 80, 1, 9, 0x1, F=0x0\n0, 1, 10, 1, 9, 0x1\n";
        assert_eq!(measure(packets.as_bytes()), (Some(Rate(2500, 1000)), 3));
        assert_eq!(measure(&b"#tb 0: 1/100\n0, 0, 0, 1, 9, 0x1\n"[..]), (None, 1));
    }
}
