//! Images to detections: the [`Model`] that validation also uses, the library's [`Detector`], the files, videos
//! and streams of `detect`, and the labels of `label`.

mod backend;
mod detector;
pub mod files;
mod finder;
mod labels;
mod model;
mod pictures;
pub mod prelabel;
mod run;
pub mod sources;
mod video;

pub use backend::Backend;
pub use detector::{Deployed, Detection, Detector, DetectorOptions, fit_image_size, for_inference};
pub use finder::Finder;
pub use labels::LabelFolder;
pub use model::{Model, Output};
pub use pictures::Style;
pub use run::{Frame, Run, Saving};

use crate::error::{Error, Result};

/// The threads that this process may run at once.
pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// A pool apart from rayon's global one, so that it takes the share of the cores that it was given.
pub fn thread_pool(threads: usize) -> Result<rayon::ThreadPool> {
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads.max(1)).build();
    pool.map_err(|cause| Error::failed(format!("cannot start {threads} threads: {cause}; lower --workers")))
}
