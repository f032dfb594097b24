//! A window with the drawn frames, through ffmpeg's player.

use std::io::Write;
use std::process::Stdio;

use image::RgbImage;

use super::ffmpeg::{self, Process};

/// A window is never worth the run, so a failure is a warning.
pub struct Window {
    player: Option<Process>,
    closed: bool,
}

impl Window {
    pub fn open() -> Self {
        // The player would draw to nowhere, without a word.
        let is_set = |name| std::env::var_os(name).is_some();
        if cfg!(target_os = "linux") && !["DISPLAY", "WAYLAND_DISPLAY"].into_iter().any(is_set) {
            tracing::warn!("--view-img may show nothing, since neither DISPLAY nor WAYLAND_DISPLAY is set");
        }
        let player = Process::play(|command| {
            // At this rate no frame waits for its time, and the player takes a frame to show before it has a second.
            command.args("-f image2pipe -framerate 1000 -probesize 32 -analyzeduration 0 -vcodec ppm".split(' '));
            command.args("-threads 1 -sync video -window_title yolotrain -i pipe:0".split(' '));
            ffmpeg::apart_from_ctrl_c(command).stdin(Stdio::piped())
        });
        let player = player.inspect_err(|cause| {
            tracing::warn!("--view-img opens no window: {cause}; install ffplay, which comes with ffmpeg");
        });
        Self { player: player.ok(), closed: false }
    }

    pub fn show(&mut self, image: &RgbImage) {
        let Some(player) = &mut self.player else { return };
        let header = format!("P6\n{} {}\n255\n", image.width(), image.height());
        let write = |pipe: &mut std::process::ChildStdin| pipe.write_all(header.as_bytes()).and(pipe.write_all(image));
        if player.input().is_some_and(|pipe| write(pipe).is_ok()) {
            return;
        }
        match player.wait().err().or_else(|| player.complaints().next()) {
            Some(cause) => tracing::warn!("--view-img has no window: {cause}; check that there is a display"),
            None => self.closed = true,
        }
        self.player = None;
    }

    /// Whether the user has closed it.
    pub fn is_closed(&self) -> bool {
        self.closed
    }
}
