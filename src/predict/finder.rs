//! Images through a model, as `detect` does it. Validation uses the same to say what `detect` will find.

use image::RgbImage;

use super::{Model, Output};
use crate::data::letterbox_image;
use crate::error::Result;
use crate::geometry::{Detection, Letterbox, NmsSettings, Original, Size};
use crate::metrics::Rules;
use crate::net::batch::Images;

pub struct Finder {
    /// Whose way back from the input to the image is taken.
    pub rules: Rules,
    /// Images are scaled to fit into this.
    pub bounds: Size,
    pub augment: bool,
    pub nms: NmsSettings,
}

/// An image as the network takes it.
pub struct Fitted {
    letterbox: Letterbox,
    pixels: Vec<u8>,
}

/// The detections, most confident first, and whether a cap left any out.
type Finding = (Vec<Detection<Original>>, bool);

impl Finder {
    pub fn find(&self, model: &Model, image: &RgbImage) -> Result<Finding> {
        Ok(self.find_all(model, &[self.fit(model, image)])?.swap_remove(0))
    }

    pub fn letterbox(&self, model: &Model, original: Size) -> Letterbox {
        Letterbox::for_detection(original, self.bounds, model.size_multiple())
    }

    pub fn fit(&self, model: &Model, image: &RgbImage) -> Fitted {
        let letterbox = self.letterbox(model, Size::new(image.width() as usize, image.height() as usize));
        Fitted { pixels: letterbox_image(image, &letterbox), letterbox }
    }

    /// Neighbours of one size go through the network together, which changes no result.
    pub fn find_all(&self, model: &Model, images: &[Fitted]) -> Result<Vec<Finding>> {
        let mut findings = Vec::new();
        for batch in images.chunk_by(|a, b| a.letterbox.input == b.letterbox.input) {
            let Size { width, height } = batch[0].letterbox.input;
            let pixels = Vec::from_iter(batch.iter().map(|image| &image.pixels[..])).concat();
            let outputs =
                model.run(&Images { count: batch.len(), height, width, pixels }, self.augment, Some(self.nms.conf))?;
            findings
                .extend(batch.iter().zip(&outputs).map(|(image, output)| self.read(model, image.letterbox, output)));
        }
        Ok(findings)
    }

    fn read(&self, model: &Model, letterbox: Letterbox, output: &Output) -> Finding {
        let restore = |Detection { rect, score, class }| {
            let rect = match self.rules {
                Rules::Yolov5 => letterbox.to_original(rect).map(f32::round_ties_even, f32::round_ties_even),
                Rules::Ultralytics => letterbox.by_whole_pixels().to_original(rect),
            };
            Detection { rect, score, class }
        };
        let kept = model.detections(output, &self.nms);
        (kept.detections.into_iter().map(restore).collect(), kept.cut.is_some())
    }
}
