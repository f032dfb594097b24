//! A detector over many files and videos, with its results saved in a folder.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use image::RgbImage;
use rayon::ThreadPool;
use rayon::prelude::*;

use super::files::{distinct_stems, file_name, frame_prefixes};
use super::video::{self, Rate, is_video};
use super::{Detection, Detector, LabelFolder, Style, pictures};
use crate::data::load_image;
use crate::error::{Error, ErrorKind, Result};
use crate::files::run_folder::RunFolder;
use crate::geometry::Size;

/// What is saved of each image.
#[derive(Clone, Copy, Debug)]
pub struct Saving {
    /// The image or video with its boxes drawn.
    pub drawn: Option<Style>,
    pub labels: bool,
    pub confidences: bool,
    pub crops: bool,
}

/// What was found in one image, or in one frame of a video.
pub struct Frame<'a> {
    pub path: &'a Path,
    /// A video's frames count from 1.
    pub number: Option<usize>,
    pub size: Size,
    pub detections: Vec<Detection>,
    /// Whether `max_det` left any out.
    pub capped: bool,
    /// Why one of its result files is missing.
    pub unsaved: Option<Error>,
}

/// Takes each frame in turn, or the reason why a file, or the rest of it, was skipped.
type Sink<'s> = &'s mut dyn FnMut(Result<Frame>) -> Result<()>;

pub struct Run<'a> {
    pub detector: &'a Detector,
    /// None if nothing is saved.
    pub folder: Option<&'a RunFolder>,
    pub saving: Saving,
    /// Take every so many frames of a video.
    pub video_stride: usize,
    pub threads: usize,
}

/// A run that is under way.
struct Pass<'a> {
    run: &'a Run<'a>,
    folder: &'a Path,
    pool: ThreadPool,
    labels: Option<LabelFolder>,
    /// Those of all images, in lower case.
    stems: HashSet<String>,
    /// Drawn files that were there before.
    replaced: AtomicUsize,
}

impl Run<'_> {
    /// Finds what would stop a run over `files`, before any work is done.
    pub fn check(files: &[PathBuf]) -> Result<()> {
        files.iter().find(|file| is_video(file)).map_or(Ok(()), |file| video::require_ffmpeg(file))
    }

    /// Works on several images at once, and hands them to `sink` in order.
    pub fn over(&self, files: &[PathBuf], sink: Sink) -> Result<()> {
        self.protect(files)?;
        let paths = || files.iter().map(PathBuf::as_path);
        let stems = distinct_stems(paths());
        let prefixes = frame_prefixes(&stems, |index| is_video(&files[index]));
        let labels = self.folder.filter(|_| self.saving.labels);
        let pass = Pass {
            run: self,
            folder: self.folder.map_or(Path::new(""), RunFolder::path),
            pool: super::thread_pool(self.threads)?,
            labels: labels.map(|folder| LabelFolder::open(folder, paths(), self.saving.confidences)).transpose()?,
            stems: stems.iter().map(|stem| stem.to_lowercase()).collect(),
            replaced: AtomicUsize::new(0),
        };
        let indices: Vec<usize> = (0..files.len()).collect();
        let groups = indices.chunk_by(|&a, &b| !is_video(&files[a]) && !is_video(&files[b]));
        for group in groups.flat_map(|group| group.chunks(4 * pass.pool.current_num_threads())) {
            match *group {
                [at] if is_video(&files[at]) => match pass.video(&files[at], &stems[at], &prefixes[at], sink) {
                    Err(error) if error.kind() == ErrorKind::Input => sink(Err(error))?,
                    other => other?,
                },
                _ => {
                    let image = |&at: &usize| pass.image(&files[at], &stems[at]);
                    let frames: Vec<_> = pass.side_by_side(|| group.par_iter().map(image).collect())?;
                    frames.into_iter().try_for_each(&mut *sink)?;
                }
            }
        }
        pass.finish();
        Ok(())
    }

    /// Results keep their sources' names, so they would replace sources in the run folder.
    fn protect(&self, files: &[PathBuf]) -> Result<()> {
        let Some(folder) = self.folder.and_then(|folder| folder.path().canonicalize().ok()) else { return Ok(()) };
        let in_folder = |file: &&PathBuf| file.canonicalize().is_ok_and(|file| file.parent() == Some(&folder));
        match files.iter().find(in_folder) {
            Some(file) if self.saving.drawn.is_some() => Err(Error::input(format!(
                "{}: its result would be saved over it; choose another --project or --name",
                file.display()
            ))),
            _ => Ok(()),
        }
    }
}

impl Pass<'_> {
    fn side_by_side<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        self.run.folder.map_or(Ok(()), RunFolder::verify)?;
        self.pool.install(work)
    }

    /// The inner error is an unreadable image, which does not end the run.
    fn image<'p>(&self, path: &'p Path, stem: &str) -> Result<Result<Frame<'p>>> {
        let mut image = match load_image(path) {
            Ok(image) => image,
            Err(error) => return Ok(Err(error)),
        };
        let mut frame = self.frame(path, None, stem, &mut image)?;
        if self.run.saving.drawn.is_some() {
            let output = self.output(stem, &path.extension().unwrap_or_default().to_string_lossy());
            frame.note(pictures::save(&output, &image))?;
        }
        Ok(Ok(frame))
    }

    /// The names of its frames start with `prefix`.
    fn video(&self, path: &Path, stem: &str, prefix: &str, sink: Sink) -> Result<()> {
        let Run { saving, video_stride, .. } = *self.run;
        let mut reader = video::Reader::open(path)?;
        if prefix != stem && (saving.labels || saving.crops) {
            tracing::info!("{}: its frames are saved as {prefix}_N, since an image is named like one", path.display());
        }
        let mut film = None;
        if saving.drawn.is_some() {
            let Rate(frames, seconds) = reader.average_rate();
            let rate = Rate(frames, seconds.saturating_mul(video_stride as u64));
            film = Some(video::Writer::new(&self.output(stem, "mp4"), rate));
        }
        let mut count = 0;
        // The frames before a damaged spot are still worth having, so a failure waits until they are saved.
        let mut end = None;
        while end.is_none() {
            let mut images = Vec::new();
            while end.is_none() && images.len() < 2 * self.pool.current_num_threads() {
                match reader.next_frame() {
                    Ok(Some(image)) if count % video_stride == 0 => images.push((count + 1, image)),
                    Ok(Some(_)) => {}
                    last => end = Some(last.map(drop)),
                }
                count += 1;
            }
            let frame = |(number, image): &mut (usize, RgbImage)| {
                self.frame(path, Some(*number), &format!("{prefix}_{number}"), image)
            };
            let frames: Vec<Frame> = self.side_by_side(|| images.par_iter_mut().map(frame).collect())?;
            for (mut frame, (_, image)) in frames.into_iter().zip(&images) {
                let written = film.as_mut().map_or(Ok(()), |film| film.write(image));
                film.take_if(|_| written.is_err());
                frame.note(written)?;
                sink(Ok(frame))?;
            }
        }
        film.as_mut().map_or(Ok(()), video::Writer::finish)?;
        end.unwrap_or(Ok(()))
    }

    /// Detects, saves the labels and crops, then draws on `image`.
    fn frame<'p>(&self, path: &'p Path, number: Option<usize>, stem: &str, image: &mut RgbImage) -> Result<Frame<'p>> {
        let Run { detector, saving, .. } = self.run;
        let size = Size::new(image.width() as usize, image.height() as usize);
        let (found, capped) = detector.find(image)?;
        let mut frame = Frame { path, number, size, detections: detector.describe(&found), capped, unsaved: None };
        if let Some(labels) = &self.labels {
            frame.note(labels.write(stem, &found, size))?;
        }
        if saving.crops {
            frame.note(pictures::save_crops(self.folder, stem, &self.stems, image, &frame.detections))?;
        }
        if let Some(style) = &saving.drawn {
            style.draw(image, &frame.detections);
        }
        Ok(frame)
    }

    /// The path of a drawn file that is about to be written.
    fn output(&self, stem: &str, extension: &str) -> PathBuf {
        let path = self.folder.join(file_name(stem, &format!(".{extension}")));
        self.replaced.fetch_add(path.is_file().into(), Relaxed);
        path
    }

    fn finish(self) {
        self.labels.into_iter().for_each(LabelFolder::finish);
        if let replaced @ 1.. = self.replaced.into_inner() {
            tracing::warn!("{}: --exist-ok replaced {replaced} pictures or videos", self.folder.display());
        }
    }
}

impl Frame<'_> {
    /// Keeps the failure to save one file. One that would hit every file, such as a full disk, ends the run.
    fn note(&mut self, saved: Result<()>) -> Result<()> {
        match saved {
            Err(error) if error.kind() == ErrorKind::Input => self.unsaved = self.unsaved.take().or(Some(error)),
            other => other?,
        }
        Ok(())
    }
}
