//! Datasets: their descriptions, labels and images, augmentation and batches.
//!
//! A [`DataConfig`] says where the splits are. Scanning it gives a [`Dataset`] of checked labels. An [`ImageSource`]
//! serves one split's pixels to a [`Loader`] for training or a [`ValSet`] for validation. Datasets are only ever read.

mod augment;
mod builtin;
mod cache;
mod config;
mod dataset;
#[cfg(test)]
mod fuzz;
mod labels;
mod layout;
mod loader;
mod pipeline;
mod pixels;
mod plan;
mod priority;
mod problems;
mod scan;
mod shapes;
mod source;
mod store;
#[cfg(test)]
mod tests;
mod validation;

pub use augment::Augment;
pub use builtin::{DEMO, Public, datasets_dir};
pub use cache::{Cache, Claims};
pub use config::{DataConfig, Task, moved_split};
pub use dataset::{Audit, Dataset, ImageId, Sample, ScanOptions, Split};
pub use loader::{Loader, default_workers};
pub use pipeline::Pipeline;
pub use pixels::{is_image, letterbox_image, load_image, resize_bilinear};
pub use plan::LoaderSettings;
pub use priority::yield_to_the_loader;
pub use problems::Problem;
pub use scan::Division;
#[cfg(test)]
pub use shapes::write_shapes;
pub use source::ImageSource;
pub use validation::{ValImage, ValSet};

use std::sync::atomic::{AtomicUsize, Ordering};

use rand::SeedableRng;
use rand::rngs::ChaCha8Rng;
use rayon::prelude::*;

/// Hears of long work: what it is, how many items are done, and how many there are. Called from several threads.
pub type Progress<'a> = &'a (dyn Fn(&str, usize, usize) + Sync);

/// `work(0)`, `work(1)`, ... on all cores.
fn map_with_progress<T: Send>(
    what: &str,
    count: usize,
    progress: Progress,
    work: impl Fn(usize) -> T + Sync,
) -> Vec<T> {
    let done = AtomicUsize::new(0);
    let step = |index| {
        let result = work(index);
        progress(what, done.fetch_add(1, Ordering::Relaxed) + 1, count);
        result
    };
    (0..count).into_par_iter().map(step).collect()
}

/// What random numbers are drawn for. Each use has its own stream, so none shifts another.
#[derive(Clone, Copy)]
pub enum Stream {
    Order,
    Sample,
    Scale,
    Quad,
    Anchors,
    Shapes,
}

/// The random numbers of one item of one epoch of one run.
pub fn random(seed: u64, stream: Stream, epoch: usize, item: usize) -> ChaCha8Rng {
    let words = [seed, stream as u64, epoch as u64, item as u64].map(u64::to_le_bytes);
    ChaCha8Rng::from_seed(bytemuck::cast(words))
}
