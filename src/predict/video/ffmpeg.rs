//! Running ffmpeg, and reading what it says.
//!
//! No shell is involved, and paths go in as absolute `file:` addresses, so no file name can act as an option or a
//! protocol.

use std::ffi::{OsStr, OsString};
use std::fmt::Display;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};

use image::RgbImage;

use crate::error::{Error, Result};

/// Four times an 8K frame.
const MAX_PIXELS: u64 = 1 << 27;

pub fn address(path: &Path) -> OsString {
    let mut address = OsString::from("file:");
    address.push(std::path::absolute(path).unwrap_or_else(|_| path.into()));
    address
}

fn program() -> PathBuf {
    std::env::var_os("YOLOTRAIN_FFMPEG").filter(|name| !name.is_empty()).unwrap_or("ffmpeg".into()).into()
}

/// A terminal sends Ctrl-C to every process of a job. This one is left for us to end, when its work is complete.
pub fn apart_from_ctrl_c(command: &mut Command) -> &mut Command {
    #[cfg(unix)]
    std::os::unix::process::CommandExt::process_group(command, 0);
    #[cfg(windows)]
    {
        const CREATE_NEW_PROCESS_GROUP: u32 = 0x200;
        std::os::windows::process::CommandExt::creation_flags(command, CREATE_NEW_PROCESS_GROUP);
    }
    command
}

/// A running ffmpeg, ended on drop.
pub struct Process {
    child: Child,
    /// Its messages go to a file, since a pipe that nobody drains would stall it.
    messages: File,
}

impl Process {
    /// `video` names what it is for, in the error.
    pub fn start(video: impl Display, arguments: impl FnOnce(&mut Command) -> &mut Command) -> Result<Self> {
        let program = program();
        Self::spawn(program.as_os_str(), |command| arguments(command.arg("-nostdin"))).map_err(|cause| {
            Error::input(format!(
                "{video}: video needs ffmpeg, and `{}` could not be started: {cause}; install it (Windows: `winget \
                 install ffmpeg`, Debian and Ubuntu: `sudo apt install ffmpeg`, macOS: `brew install ffmpeg`) or set \
                 YOLOTRAIN_FFMPEG to its path",
                program.display()
            ))
        })
    }

    /// Starts the ffplay that lies beside ffmpeg.
    pub fn play(arguments: impl FnOnce(&mut Command) -> &mut Command) -> std::io::Result<Self> {
        Self::spawn(program().with_file_name("ffplay").as_os_str(), arguments)
    }

    fn spawn(program: &OsStr, arguments: impl FnOnce(&mut Command) -> &mut Command) -> std::io::Result<Self> {
        let (messages, mut command) = (tempfile::tempfile()?, Command::new(program));
        command.args(["-loglevel", "level+warning"]).stdin(Stdio::null()).stdout(Stdio::null());
        Ok(Self { child: arguments(command.stderr(messages.try_clone()?)).spawn()?, messages })
    }

    pub fn input(&mut self) -> Option<&mut ChildStdin> {
        self.child.stdin.as_mut()
    }

    /// Of one that was started with its standard output piped.
    pub fn output(&mut self) -> BufReader<ChildStdout> {
        BufReader::new(self.child.stdout.take().expect("stdout is piped"))
    }

    /// Waits for the end. A failure gives ffmpeg's last complaint.
    pub fn wait(&mut self) -> Result<(), String> {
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
    pub fn complaints(&mut self) -> impl Iterator<Item = String> {
        self.lines().filter_map(|line| complaint(&line))
    }

    /// Waits for the end, whatever that is.
    pub fn all_messages(mut self) -> String {
        let _ = self.child.wait();
        self.lines().map(|line| line + "\n").collect()
    }

    fn lines(&mut self) -> impl Iterator<Item = String> {
        // Without its messages, the exit status still says whether it failed.
        let _ = self.messages.rewind();
        let lines = BufReader::new(&self.messages).split(b'\n').map_while(Result::ok);
        lines.map(|line| String::from_utf8_lossy(&line).into_owned())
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
pub fn require_ffmpeg(video: impl Display) -> Result<()> {
    Process::start(video, |command| command.arg("-version")).map(drop)
}

/// The output options for [`read_ppm`]. Each PPM frame states its own size, which ffmpeg's rotation may have swapped.
pub fn every_frame_as_ppm(video: impl Display) -> Result<[&'static str; 8]> {
    // Without this, ffmpeg repeats and drops frames to keep the rate. Version 5.1 renamed the option.
    let mut trial = Process::start(video, |command| command.args(["-fps_mode", "passthrough", "-version"]))?;
    let timing = if trial.wait().is_ok() { "-fps_mode" } else { "-vsync" };
    Ok([timing, "passthrough", "-f", "image2pipe", "-c:v", "ppm", "-pix_fmt", "rgb24"])
}

pub fn read_ppm(pipe: &mut impl BufRead) -> std::io::Result<Option<RgbImage>> {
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
}
