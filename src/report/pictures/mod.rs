//! Draws the run folder's pictures. None of them is worth a run, so every failure here ends as a warning.

mod canvas;
mod chart;
mod confusion;
mod curves;
mod font;
mod labels;
mod photos;
mod sheet;

use std::collections::HashSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use image::codecs::jpeg::JpegEncoder;
use image::codecs::png::{CompressionType, FilterType, PngEncoder};
use image::{ExtendedColorType, ImageEncoder, RgbImage};

pub use confusion::confusion;
pub use curves::{Curve, Joint, curve, histories, history, plot_evolution};
pub use labels::labels;
pub use photos::{BoxMark, draw_boxes, mistakes, training_batch, validation_batch};
pub use sheet::{SHEET_TILES, contact_sheet, tile};

use crate::files::run_folder::Identity;

/// A picture, or why there is none.
type Drawn = Result<RgbImage, String>;

/// Draws a picture and encodes it as `png` or `jpg`.
pub fn encode(extension: &str, draw: &dyn Fn() -> Drawn) -> Result<Vec<u8>, String> {
    let image = catch_unwind(AssertUnwindSafe(draw)).unwrap_or_else(|_| Err("an internal error".into()))?;
    let (mut bytes, (width, height), rgb) = (Vec::new(), image.dimensions(), ExtendedColorType::Rgb8);
    let encoded = match extension {
        "png" => PngEncoder::new_with_quality(&mut bytes, CompressionType::Level(2), FilterType::Up)
            .write_image(&image, width, height, rgb),
        _ => JpegEncoder::new_with_quality(&mut bytes, 88).write_image(&image, width, height, rgb),
    };
    encoded.map(|()| bytes).map_err(|error| error.to_string())
}

/// The pictures of one folder.
pub struct Album<'a> {
    folder: &'a Path,
    identity: Identity,
    /// Files that were warned about: one that is redrawn each epoch gets one warning.
    failed: Mutex<HashSet<String>>,
}

impl<'a> Album<'a> {
    pub fn new(folder: &'a Path) -> Self {
        Self { folder, identity: Identity::of(folder), failed: Mutex::default() }
    }

    /// Draws and saves a picture. Returns its bytes if it could be drawn.
    pub fn add(&self, name: &str, draw: &dyn Fn() -> Drawn) -> Option<Vec<u8>> {
        let path = self.folder.join(name);
        let encoded = encode(name.rsplit('.').next().unwrap_or_default(), draw);
        let saved = match &encoded {
            // The name may be another run's by now. This run stops, and says why, at its next save.
            Ok(_) if !self.identity.is_at(self.folder) => Ok(()),
            Ok(bytes) => super::replace_or_explain(&path, bytes),
            Err(cause) => Err(format!("{}: cannot draw it: {cause}", path.display())),
        };
        if let Err(warning) = saved
            && self.failed.lock().unwrap_or_else(PoisonError::into_inner).insert(name.to_owned())
        {
            tracing::warn!("{warning}");
        }
        encoded.ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_picture_that_fails_does_not_stop_the_next() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::create_dir(folder.path().join("held.png")).unwrap();
        let album = Album::new(folder.path());
        let blank = || Ok(RgbImage::new(8, 4));
        assert!(album.add("broken.png", &|| panic!("a fault in drawing")).is_none());
        assert!(album.add("held.png", &blank).is_some());
        album.add("fine.jpg", &blank);
        assert_eq!(image::image_dimensions(folder.path().join("fine.jpg")).unwrap(), (8, 4));
        assert_eq!(album.failed.into_inner().unwrap(), HashSet::from(["broken.png".into(), "held.png".into()]));
    }
}
