//! A detector over many files, videos or a stream, with its results saved in a folder.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

use image::RgbImage;
use rayon::ThreadPool;
use rayon::prelude::*;

use super::files::{Stems, distinct_stems, file_name, frame_prefixes};
use super::video::{self, Live, Pace, Rate, Stream, Window, is_video};
use super::{Detection, Detector, LabelFolder, Style, pictures};
use crate::data::load_image;
use crate::error::{Error, ErrorKind, Result};
use crate::files::run_folder::RunFolder;
use crate::geometry::Size;
use crate::report::Bar;

/// What is saved of each image.
#[derive(Clone, Copy, Debug, Default)]
pub struct Saving {
    /// The image or video with its boxes drawn.
    pub drawn: bool,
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
    pub style: Style,
    /// Show the drawn images in a window.
    pub view: bool,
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
    window: Option<Mutex<Window>>,
    stems: Stems,
    /// Drawn files that were there before.
    replaced: AtomicUsize,
}

impl<'a> Run<'a> {
    /// One that saves and shows nothing.
    pub fn plain(detector: &'a Detector, threads: usize) -> Self {
        let (saving, style) = Default::default();
        Self { detector, folder: None, saving, style, view: false, video_stride: 1, threads }
    }

    /// Works on several images at once, and hands them to `sink` in order.
    pub fn over(&self, files: &[PathBuf], sink: Sink) -> Result<()> {
        files.iter().try_for_each(|file| self.protect(file))?;
        let stems = distinct_stems(files.iter().map(PathBuf::as_path));
        let prefixes = frame_prefixes(&stems, |index| is_video(&files[index]));
        let pass = Pass { stems: Stems::of(&stems), ..self.begin(files)? };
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

    /// Answers for each image before it asks for the next.
    pub fn one_by_one(
        &self,
        paths: impl Iterator<Item = Result<PathBuf>>,
        answer: &mut dyn FnMut(&Path, Result<Frame>) -> Result<()>,
    ) -> Result<()> {
        let mut pass = self.begin(&[])?;
        for path in paths {
            let path = path?;
            let stem = self.folder.map(|_| pass.stems.next(&path)).unwrap_or_default();
            let frame = match self.protect(&path) {
                Ok(()) => pass.side_by_side(|| pass.image(&path, &stem))?,
                Err(error) => Err(error),
            };
            answer(&path, frame)?;
        }
        pass.finish();
        Ok(())
    }

    /// Goes on until the stream ends, `stop` is set or the window is closed. Whatever was found by then is saved.
    pub fn live(&self, stream: &Stream, stop: &AtomicBool, sink: Sink) -> Result<()> {
        let (pass, stem, name) = (self.begin(&[])?, stream.stem(), PathBuf::from(stream.to_string()));
        let mut live = Live::open(stream, self.video_stride)?;
        let mut film = self.saving.drawn.then(|| video::Writer::new(&pass.output(&stem, "mp4"), Pace::Clock));
        let end = loop {
            let (number, mut image) = match live.next_frame(stop) {
                Ok(Some(frame)) if !pass.window().is_some_and(|window| window.is_closed()) => frame,
                last => break last.map(drop),
            };
            let frame =
                pass.side_by_side(|| pass.frame(&name, Some(number), &format!("{stem}_{number}"), &mut image))?;
            sink(Ok(pass.play(frame, &image, &mut film)?))?;
        };
        film.as_mut().map_or(Ok(()), video::Writer::finish)?;
        pass.finish();
        end
    }

    fn begin(&self, files: &[PathBuf]) -> Result<Pass<'_>> {
        let labels = |folder| LabelFolder::open(folder, files.iter().map(PathBuf::as_path), self.saving.confidences);
        Ok(Pass {
            run: self,
            folder: self.folder.map_or(Path::new(""), RunFolder::path),
            pool: super::thread_pool(self.threads)?,
            labels: self.folder.filter(|_| self.saving.labels).map(labels).transpose()?,
            window: self.view.then(|| Window::open().into()),
            stems: Stems::default(),
            replaced: AtomicUsize::new(0),
        })
    }

    /// Results keep their sources' names, so they would replace sources in the run folder.
    fn protect(&self, file: &Path) -> Result<()> {
        let folder = self.folder.filter(|_| self.saving.drawn).and_then(|folder| folder.path().canonicalize().ok());
        if folder.is_some_and(|folder| file.canonicalize().is_ok_and(|file| file.parent() == Some(&folder))) {
            let cure = "choose another --project or --name";
            return Err(Error::input(format!("{}: its result would be saved over it; {cure}", file.display())));
        }
        Ok(())
    }
}

impl Pass<'_> {
    fn side_by_side<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        self.run.folder.map_or(Ok(()), RunFolder::verify)?;
        self.pool.install(work)
    }

    fn window(&self) -> Option<MutexGuard<'_, Window>> {
        self.window.as_ref().map(|window| window.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// The inner error is an unreadable image, which does not end the run.
    fn image<'p>(&self, path: &'p Path, stem: &str) -> Result<Result<Frame<'p>>> {
        let mut image = match load_image(path) {
            Ok(image) => image,
            Err(error) => return Ok(Err(error)),
        };
        let mut frame = self.frame(path, None, stem, &mut image)?;
        if self.run.saving.drawn {
            let output = self.output(stem, &path.extension().unwrap_or("jpg".as_ref()).to_string_lossy());
            frame.note(pictures::save(&output, &image))?;
        }
        self.window().iter_mut().for_each(|window| window.show(&image));
        Ok(Ok(frame))
    }

    /// The names of its frames start with `prefix`.
    fn video(&self, path: &Path, stem: &str, prefix: &str, sink: Sink) -> Result<()> {
        let Run { saving, video_stride, .. } = *self.run;
        let mut reader = video::Reader::open(path)?;
        if prefix != stem && (saving.labels || saving.crops) {
            tracing::info!("{}: its frames are saved as {prefix}_N, since an image is named like one", path.display());
        }
        let (Rate(frames, seconds), length) = reader.survey();
        let pace = Pace::Even(Rate(frames, seconds.saturating_mul(video_stride as u64)));
        let mut film = saving.drawn.then(|| video::Writer::new(&self.output(stem, "mp4"), pace));
        let bar = Bar::new(path.file_name().unwrap_or_default().to_string_lossy());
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
            for (frame, (number, image)) in frames.into_iter().zip(&images) {
                sink(Ok(self.play(frame, image, &mut film)?))?;
                bar.set(*number, length.max(*number));
            }
        }
        film.as_mut().map_or(Ok(()), video::Writer::finish)?;
        end.unwrap_or(Ok(()))
    }

    /// Adds a drawn frame to the film, which is given up if that fails, and to the window.
    fn play<'p>(&self, mut frame: Frame<'p>, image: &RgbImage, film: &mut Option<video::Writer>) -> Result<Frame<'p>> {
        let written = film.as_mut().map_or(Ok(()), |film| film.write(image));
        film.take_if(|_| written.is_err());
        frame.note(written)?;
        self.window().iter_mut().for_each(|window| window.show(image));
        Ok(frame)
    }

    /// Detects, saves the labels and crops, then draws on `image`.
    fn frame<'p>(&self, path: &'p Path, number: Option<usize>, stem: &str, image: &mut RgbImage) -> Result<Frame<'p>> {
        let Run { detector, saving, style, view, .. } = *self.run;
        let size = Size::new(image.width() as usize, image.height() as usize);
        let (found, capped) = detector.find(image)?;
        let mut frame = Frame { path, number, size, detections: detector.describe(&found), capped, unsaved: None };
        if let Some(labels) = &self.labels {
            frame.note(labels.write(stem, &found, size))?;
        }
        if saving.crops {
            frame.note(pictures::save_crops(self.folder, stem, &self.stems, image, &frame.detections))?;
        }
        if saving.drawn || view {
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
            let files = if replaced == 1 { "picture or video" } else { "pictures or videos" };
            tracing::warn!("{}: --exist-ok replaced {replaced} {files}", self.folder.display());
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
