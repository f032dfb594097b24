//! Writing the drawn frames as a video.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use image::RgbImage;

use super::Rate;
use super::ffmpeg::{Process, address, apart_from_ctrl_c};
use crate::error::{Error, Result};
use crate::predict::files::write_file;

/// When each frame is shown.
#[derive(Clone, Copy)]
pub enum Pace {
    Even(Rate),
    /// When it was written, so that a stream whose frames were dropped plays at its true speed.
    Clock,
}

/// An MP4 file being written, without sound.
pub struct Writer {
    path: PathBuf,
    pace: Pace,
    /// Started by the first frame, which gives the size.
    process: Option<Process>,
}

impl Writer {
    pub fn new(path: &Path, pace: Pace) -> Self {
        Self { path: path.into(), pace, process: None }
    }

    fn start(path: &Path, (width, height): (u32, u32), pace: Pace) -> Result<Process> {
        // Tells a name that cannot be written from a failure of ffmpeg.
        write_file(path, b"")?;
        Process::start(path.display(), |command| {
            command.args(["-f", "rawvideo", "-pix_fmt", "rgb24", "-video_size", &format!("{width}x{height}")]);
            match pace {
                Pace::Even(Rate(frames, seconds)) => command.args(["-framerate", &format!("{frames}/{seconds}")]),
                Pace::Clock => {
                    apart_from_ctrl_c(command).args("-framerate 30 -use_wallclock_as_timestamps 1".split(' '))
                }
            };
            command.args(["-i", "pipe:0"]);
            // Players want 4:2:0, which needs even sides. The quality is for builds that lack H.264.
            command.args(["-vf", "pad=ceil(iw/2)*2:ceil(ih/2)*2", "-pix_fmt", "yuv420p", "-q:v", "3"]);
            command.args(["-f", "mp4", "-y"]).arg(address(path)).stdin(Stdio::piped())
        })
    }

    pub fn write(&mut self, frame: &RgbImage) -> Result<()> {
        let process = match &mut self.process {
            Some(process) => process,
            None => self.process.insert(Self::start(&self.path, frame.dimensions(), self.pace)?),
        };
        let written = process.input().map_or(Ok(()), |pipe| pipe.write_all(frame));
        // A broken pipe says less than ffmpeg does.
        written.or_else(|cause| self.finish().and(Err(Error::writing(&self.path, cause))))
    }

    pub fn finish(&mut self) -> Result<()> {
        let ended = self.process.as_mut().map_or(Ok(()), Process::wait);
        ended.map_err(|cause| Error::writing(&self.path, format_args!("ffmpeg failed: {cause}")))
    }
}
