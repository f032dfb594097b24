//! One image through a model, as `detect` does it. Validation uses the same to say what `detect` will find.

use image::RgbImage;

use super::Model;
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

impl Finder {
    /// The detections, most confident first, and whether a cap left any out.
    pub fn find(&self, model: &Model, image: &RgbImage) -> Result<(Vec<Detection<Original>>, bool)> {
        let original = Size::new(image.width() as usize, image.height() as usize);
        let letterbox = Letterbox::for_detection(original, self.bounds, model.size_multiple());
        let Size { width, height } = letterbox.input;
        let images = Images { count: 1, height, width, pixels: letterbox_image(image, &letterbox) };
        let outputs = model.run(&images, self.augment, Some(self.nms.conf))?;
        let restore = |Detection { rect, score, class }| {
            let rect = match self.rules {
                Rules::Yolov5 => letterbox.to_original(rect).map(f32::round_ties_even, f32::round_ties_even),
                Rules::Ultralytics => letterbox.by_whole_pixels().to_original(rect),
            };
            Detection { rect, score, class }
        };
        let kept = model.detections(&outputs[0], &self.nms);
        Ok((kept.detections.into_iter().map(restore).collect(), kept.cut.is_some()))
    }
}
