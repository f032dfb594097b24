//! A detector over many files and videos, with its results saved in a folder.

use std::path::{Path, PathBuf};

use image::RgbImage;
use rayon::ThreadPool;
use rayon::prelude::*;

use super::files::{distinct_stems, write_labels};
use super::video::{self, Rate, is_video};
use super::{Detection, Detector, Style, pictures};
use crate::data::load_image;
use crate::error::{Error, ErrorKind, Result};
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
}

/// Takes each frame in turn, or the reason why a file was skipped.
type Sink<'s> = &'s mut dyn FnMut(Result<Frame>) -> Result<()>;

pub struct Run<'a> {
    pub detector: &'a Detector,
    pub folder: &'a Path,
    pub saving: Saving,
    /// Take every so many frames of a video.
    pub video_stride: usize,
    pub threads: usize,
}

impl Run<'_> {
    /// Finds what would stop a run over `files`, before any work is done.
    pub fn check(files: &[PathBuf]) -> Result<()> {
        files.iter().find(|file| is_video(file)).map_or(Ok(()), |file| video::require_ffmpeg(file))
    }

    /// Works on several images at once, and hands them to `sink` in order.
    pub fn over(&self, files: &[PathBuf], sink: Sink) -> Result<()> {
        self.protect(files)?;
        let pool = super::thread_pool(self.threads)?;
        let stems = distinct_stems(files.iter().map(PathBuf::as_path));
        let named: Vec<(&PathBuf, String)> = files.iter().zip(stems).collect();
        let groups = named.chunk_by(|a, b| !is_video(a.0) && !is_video(b.0));
        for group in groups.flat_map(|group| group.chunks(4 * pool.current_num_threads())) {
            match group {
                [(path, stem)] if is_video(path) => match self.video(path, stem, &pool, sink) {
                    Err(error) if error.kind() == ErrorKind::Input => sink(Err(error))?,
                    other => other?,
                },
                images => {
                    let frames: Result<Vec<_>> =
                        pool.install(|| images.par_iter().map(|(path, stem)| self.image(path, stem)).collect());
                    frames?.into_iter().try_for_each(&mut *sink)?;
                }
            }
        }
        Ok(())
    }

    /// Results keep their sources' names, so they would replace sources in the run folder.
    fn protect(&self, files: &[PathBuf]) -> Result<()> {
        let Ok(folder) = self.folder.canonicalize() else { return Ok(()) };
        let in_folder = |file: &&PathBuf| file.canonicalize().is_ok_and(|file| file.parent() == Some(&folder));
        match files.iter().find(in_folder) {
            Some(file) if self.saving.drawn.is_some() => Err(Error::input(format!(
                "{}: its result would be saved over it; choose another --project or --name",
                file.display()
            ))),
            _ => Ok(()),
        }
    }

    /// The inner error is an unreadable image, which does not end the run.
    fn image<'p>(&self, path: &'p Path, stem: &str) -> Result<Result<Frame<'p>>> {
        let mut image = match load_image(path) {
            Ok(image) => image,
            Err(error) => return Ok(Err(error)),
        };
        let frame = self.frame(path, None, stem, &mut image)?;
        if self.saving.drawn.is_some() {
            let extension = path.extension().unwrap_or_default().display();
            pictures::save(&self.folder.join(format!("{stem}.{extension}")), &image)?;
        }
        Ok(Ok(frame))
    }

    fn video(&self, path: &Path, stem: &str, pool: &ThreadPool, sink: Sink) -> Result<()> {
        let mut reader = video::Reader::open(path)?;
        let rate = Rate(reader.rate.0, reader.rate.1.saturating_mul(self.video_stride as u64));
        let mut writer = None;
        let mut count = 0;
        // The frames before a damaged spot are still worth having, so a failure waits until they are saved.
        let mut end = None;
        while end.is_none() {
            let mut images = Vec::new();
            while end.is_none() && images.len() < 2 * pool.current_num_threads() {
                match reader.next_frame() {
                    Ok(Some(image)) if count % self.video_stride == 0 => images.push((count + 1, image)),
                    Ok(Some(_)) => {}
                    last => end = Some(last.map(drop)),
                }
                count += 1;
            }
            let frame = |(number, image): &mut (usize, RgbImage)| {
                self.frame(path, Some(*number), &format!("{stem}_{number}"), image)
            };
            let frames: Result<Vec<Frame>> = pool.install(|| images.par_iter_mut().map(frame).collect());
            frames?.into_iter().try_for_each(|frame| sink(Ok(frame)))?;
            for (_, image) in images.iter().filter(|_| self.saving.drawn.is_some()) {
                let output = self.folder.join(format!("{stem}.mp4"));
                match &mut writer {
                    Some(writer) => writer,
                    None => writer.insert(video::Writer::create(&output, image.dimensions(), rate)?),
                }
                .write(image)?;
            }
        }
        writer.as_mut().map_or(Ok(()), video::Writer::finish)?;
        end.unwrap_or(Ok(()))
    }

    /// Detects, saves the labels and crops, then draws on `image`.
    fn frame<'p>(&self, path: &'p Path, number: Option<usize>, stem: &str, image: &mut RgbImage) -> Result<Frame<'p>> {
        let size = Size::new(image.width() as usize, image.height() as usize);
        let found = self.detector.find(image)?;
        let detections = self.detector.describe(&found);
        if self.saving.labels {
            write_labels(self.folder, stem, &found, size, self.saving.confidences)?;
        }
        if self.saving.crops {
            pictures::save_crops(self.folder, stem, image, &detections)?;
        }
        if let Some(style) = &self.saving.drawn {
            style.draw(image, &detections);
        }
        Ok(Frame { path, number, size, detections })
    }
}
