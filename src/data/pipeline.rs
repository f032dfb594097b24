//! The three published ways to load and augment images, as the rules in which they differ.

/// Whose way of loading and augmenting images to follow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Pipeline {
    #[default]
    Yolov5,
    Yolov7,
    Ultralytics,
}

#[derive(Clone, Copy)]
pub(super) struct Rules {
    /// The sides of a loaded image are rounded up, not down.
    pub rounds_sides_up: bool,
    /// Validation shrinks an image by area, not bilinearly.
    pub validates_by_area: bool,
    /// Labels shift by the whole pixels that are padded, not by half of the spare space.
    pub pads_labels_by_pixels: bool,
    /// Labels end just inside the image.
    pub insets_labels: bool,
    /// An image that is in no mosaic is letterboxed before it is warped.
    pub letterboxes_single_images: bool,
    /// The sample's own image may be in any quarter of a mosaic, not only top left.
    pub shuffles_quarters: bool,
    /// The share of mosaics that have nine images.
    pub mosaics_of_nine: f64,
    /// Added to the upper limit of the warp's scale.
    pub extra_scale: f64,
    /// A warped box stays only if its aspect ratio is under this.
    pub aspect_limit: f32,
    /// Copy-paste takes its share of the objects that fit, those that hide least, instead of trying a share of all.
    pub pastes_least_hiding: bool,
    /// Mixup does not need a mosaic, and a second picture is one only by its own chance.
    pub mixes_single_images: bool,
    /// Both shapes of the Beta distribution by which mixup blends.
    pub mixup_shape: f64,
    /// Hue is shifted, not multiplied.
    pub shifts_hue: bool,
}

impl Pipeline {
    pub(super) fn rules(self) -> Rules {
        let base = Rules {
            rounds_sides_up: false,
            validates_by_area: true,
            pads_labels_by_pixels: false,
            insets_labels: true,
            letterboxes_single_images: true,
            shuffles_quarters: true,
            mosaics_of_nine: 0.0,
            extra_scale: 0.0,
            aspect_limit: 100.0,
            pastes_least_hiding: false,
            mixes_single_images: false,
            mixup_shape: 32.0,
            shifts_hue: false,
        };
        match self {
            Self::Yolov5 => base,
            Self::Yolov7 => Rules {
                insets_labels: false,
                shuffles_quarters: false,
                mosaics_of_nine: 0.2,
                extra_scale: 0.1,
                aspect_limit: 20.0,
                mixup_shape: 8.0,
                ..base
            },
            Self::Ultralytics => Rules {
                rounds_sides_up: true,
                validates_by_area: false,
                pads_labels_by_pixels: true,
                insets_labels: false,
                letterboxes_single_images: false,
                shuffles_quarters: false,
                pastes_least_hiding: true,
                mixes_single_images: true,
                shifts_hue: true,
                ..base
            },
        }
    }
}
