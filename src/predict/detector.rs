//! The library's way to load a model and find objects with it.

use std::path::Path;
use std::sync::Once;

use image::RgbImage;

use super::{Backend, Finder, Model};
use crate::checkpoint::{Checkpoint, Usage};
use crate::data::load_image;
use crate::device::Request;
use crate::error::{Error, Result};
use crate::families::Architecture;
use crate::geometry::{self, NmsSettings, Original, Size};
use crate::metrics::Rules;
use crate::{checkpoint, families};

const MAX_IMAGE_SIZE: usize = 8192;

/// How a [`Detector`] works. The names are those of the flags of `yolotrain detect`. Start from
/// [`Self::for_weights`]; the [`Default`] suits a YOLOv5 model that was trained at 640 pixels.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DetectorOptions {
    /// `auto`, `gpu`, `cpu`, or an adapter's index or part of its name. Empty means the saved choice, else `auto`.
    pub device: String,
    /// Images are scaled to this long side. Use the size that the model was trained at.
    pub imgsz: usize,
    /// The confidence that a detection must exceed.
    pub conf_thres: f32,
    /// Of two boxes of one class that overlap by more than this, the less confident is dropped.
    pub iou_thres: f32,
    /// The most detections per image.
    pub max_det: usize,
    /// The classes to keep, by index. Empty keeps all.
    pub classes: Vec<usize>,
    /// Overlapping boxes are dropped across classes too.
    pub agnostic_nms: bool,
    /// Join three scaled and mirrored passes.
    pub augment: bool,
    /// Compute in f16, on a GPU that has it.
    pub half: bool,
    /// Use YOLO26's one-to-one head, which needs no NMS.
    pub nms_free: bool,
}

impl Default for DetectorOptions {
    fn default() -> Self {
        Self {
            device: String::new(),
            imgsz: 640,
            conf_thres: 0.25,
            iou_thres: 0.45,
            max_det: 1000,
            classes: Vec::new(),
            agnostic_nms: false,
            augment: false,
            half: false,
            nms_free: false,
        }
    }
}

impl DetectorOptions {
    /// The defaults that `yolotrain detect` has for this model: the size that it was trained at, if it records that,
    /// and its family's `iou_thres`.
    pub fn for_weights(weights: impl AsRef<Path>) -> Result<Self> {
        let checkpoint = checkpoint::load(weights.as_ref())?;
        Ok(Self::suiting(families::recipe(&checkpoint.spec).rules, &checkpoint.usage))
    }

    pub(crate) fn suiting(rules: Rules, usage: &Usage) -> Self {
        let usual = Self::default();
        Self { imgsz: usage.imgsz.unwrap_or(usual.imgsz), iou_thres: rules.detection_iou(), ..usual }
    }
}

/// One object in an image.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Detection {
    /// The index of its class.
    pub class: usize,
    /// The name of its class.
    pub name: String,
    /// From 0 to 1.
    pub confidence: f32,
    /// Left, top, right and bottom, in pixels of the upright image. They are whole, except from Ultralytics' models.
    pub xyxy: [f32; 4],
}

/// A loaded model that finds objects. Threads may share one; on the CPU, each call uses one core.
///
/// ```no_run
/// use yolotrain::{Detector, DetectorOptions};
///
/// let weights = "runs/train/exp/weights/best.mpk";
/// let detector = Detector::load(weights, &DetectorOptions::for_weights(weights)?)?;
/// for found in detector.detect_file("photo.jpg")? {
///     println!("{} {:.2} {:?}", found.name, found.confidence, found.xyxy);
/// }
/// # Ok::<(), yolotrain::Error>(())
/// ```
pub struct Detector {
    model: Model,
    names: Vec<String>,
    finder: Finder,
    told_of_cap: Once,
}

impl Detector {
    /// Loads a `.mpk` file, or a `.pt` file.
    pub fn load(weights: impl AsRef<Path>, options: &DetectorOptions) -> Result<Self> {
        let path = weights.as_ref();
        let checkpoint = checkpoint::load(path)?;
        let architecture = for_inference(&checkpoint, path, options.nms_free)?.architecture;
        let request = Request { device: options.device.clone(), ..Request::default() };
        let model =
            Backend::open(&request, &checkpoint.spec, options.half, true)?.load(&architecture, &checkpoint.weights)?;
        Self::new(
            model,
            checkpoint.names,
            families::recipe(&checkpoint.spec).rules,
            options,
            Size::square(options.imgsz),
        )
    }

    /// `bounds` takes the place of `options.imgsz`.
    pub(crate) fn new(
        model: Model,
        names: Vec<String>,
        rules: Rules,
        options: &DetectorOptions,
        bounds: Size,
    ) -> Result<Self> {
        for (name, value) in [("conf_thres", options.conf_thres), ("iou_thres", options.iou_thres)] {
            if !(0.0..=1.0).contains(&value) {
                return Err(Error::input(format!("{name} is {value}; use a number from 0 to 1")));
            }
        }
        if let Some(class) = options.classes.iter().find(|&&class| class >= names.len()) {
            let last = names.len() - 1;
            return Err(Error::input(format!("the model has no class {class}; use 0 to {last}")));
        }
        let nms = NmsSettings {
            conf: options.conf_thres,
            iou: options.iou_thres,
            max_det: options.max_det,
            multi_label: false,
            agnostic: options.agnostic_nms,
            classes: (!options.classes.is_empty()).then(|| options.classes.iter().map(|&id| id as u32).collect()),
        };
        let width = fit_image_size(bounds.width, &model)?;
        let height = if bounds.height == bounds.width { width } else { fit_image_size(bounds.height, &model)? };
        let finder = Finder { rules, bounds: Size::new(width, height), augment: options.augment, nms };
        Ok(Self { model, names, finder, told_of_cap: Once::new() })
    }

    /// The name of each class, by index.
    pub fn names(&self) -> &[String] {
        &self.names
    }

    /// The objects in an image file, most confident first. Its EXIF rotation is applied.
    pub fn detect_file(&self, image: impl AsRef<Path>) -> Result<Vec<Detection>> {
        self.detect(&load_image(image.as_ref())?)
    }

    /// The objects in an image given as rows of RGB bytes, top row first; most confident first.
    pub fn detect_rgb(&self, width: u32, height: u32, pixels: &[u8]) -> Result<Vec<Detection>> {
        let fits = !pixels.is_empty() && pixels.len() as u128 == 3 * u128::from(width) * u128::from(height);
        let Some(image) = fits.then(|| RgbImage::from_raw(width, height, pixels.to_vec())).flatten() else {
            let given = pixels.len();
            return Err(Error::input(format!("{given} bytes are not a {width}x{height} image; give 3 bytes a pixel")));
        };
        self.detect(&image)
    }

    fn detect(&self, image: &RgbImage) -> Result<Vec<Detection>> {
        let (found, capped) = self.find(image)?;
        if capped {
            let max_det = self.finder.nms.max_det;
            self.told_of_cap
                .call_once(|| tracing::warn!("an image has more detections than max_det {max_det} allows; raise it"));
        }
        Ok(self.describe(&found))
    }

    /// The detections, and whether a cap left any out.
    pub(super) fn find(&self, image: &RgbImage) -> Result<(Vec<geometry::Detection<Original>>, bool)> {
        self.finder.find(&self.model, image)
    }

    pub(super) fn describe(&self, found: &[geometry::Detection<Original>]) -> Vec<Detection> {
        let describe = |found: &geometry::Detection<Original>| {
            let class = found.class as usize;
            Detection { class, name: self.names[class].clone(), confidence: found.score, xyxy: found.rect.corners() }
        };
        found.iter().map(describe).collect()
    }
}

/// A model without what only training needs.
pub struct Deployed {
    pub architecture: Architecture,
    pub usage: Usage,
    /// Whether its head is the one-to-one head.
    pub nms_free: bool,
}

/// `path` names the checkpoint in messages.
pub fn for_inference(checkpoint: &Checkpoint, path: &Path, nms_free: bool) -> Result<Deployed> {
    let whole = checkpoint.architecture(path.display())?;
    let one_to_one = nms_free.then(|| whole.for_inference(true)).flatten();
    if nms_free && one_to_one.is_none() {
        tracing::warn!("--nms-free is ignored: {} has no one-to-one head, as YOLO26 has", path.display());
    }
    let nms_free = one_to_one.is_some();
    // The threshold was found for the other head.
    let usage = Usage { conf_thres: checkpoint.usage.conf_thres.filter(|_| !nms_free), ..checkpoint.usage.clone() };
    let architecture = one_to_one.or_else(|| whole.for_inference(false)).unwrap_or(whole);
    Ok(Deployed { architecture, usage, nms_free })
}

/// `imgsz`, rounded up to a side that the model takes.
pub fn fit_image_size(imgsz: usize, model: &Model) -> Result<usize> {
    let multiple = model.size_multiple();
    if !(1..=MAX_IMAGE_SIZE).contains(&imgsz) {
        return Err(Error::input(format!("imgsz is {imgsz}; use {multiple} to {MAX_IMAGE_SIZE}")));
    }
    let fitted = imgsz.next_multiple_of(multiple);
    if fitted != imgsz {
        tracing::warn!("imgsz {imgsz} is not a multiple of {multiple}; using {fitted}");
    }
    Ok(fitted)
}
