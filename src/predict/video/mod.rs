//! Video files, cameras, streams and a window, all through an installed ffmpeg.

mod ffmpeg;
mod file;
mod live;
mod window;
mod writer;

use std::path::Path;

pub use ffmpeg::require_ffmpeg;
pub use file::Reader;
pub use live::{Live, Stream};
pub use window::Window;
pub use writer::{Pace, Writer};

pub fn is_video(path: &Path) -> bool {
    const EXTENSIONS: [&str; 13] =
        ["asf", "avi", "flv", "gif", "m4v", "mkv", "mov", "mp4", "mpeg", "mpg", "ts", "webm", "wmv"];
    path.extension().is_some_and(|extension| EXTENSIONS.iter().any(|known| extension.eq_ignore_ascii_case(known)))
}

/// Frames a second, as a fraction.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rate(pub u64, pub u64);
