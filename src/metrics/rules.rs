//! The two definitions of mAP that models are published with. Figures by one are not comparable with the other's.

use serde::{Deserialize, Serialize};

use super::results::Metrics;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Rules {
    /// A detection gets one choice of label, boxes are clipped to the image before they are compared, and AP is
    /// credited for the slope from the last recall down to (1, 0).
    #[default]
    Yolov5,
    /// A detection takes the best label that is still free, boxes are compared as they lie in the network's input,
    /// and AP ends at the last recall.
    Ultralytics,
}

impl Rules {
    /// The one figure that picks the best epoch.
    pub fn fitness(self, metrics: &Metrics) -> f64 {
        match self {
            Self::Yolov5 => metrics.fitness(),
            Self::Ultralytics => metrics.map50_95,
        }
    }

    pub fn author(self) -> &'static str {
        match self {
            Self::Yolov5 => "YOLOv5",
            Self::Ultralytics => "Ultralytics",
        }
    }

    /// Completes "mAP is by ...".
    pub fn definition(self) -> &'static str {
        match self {
            Self::Yolov5 => "YOLOv5's definition",
            Self::Ultralytics => "the definition of Ultralytics 8.4",
        }
    }

    /// NMS's threshold in validation.
    pub fn validation_iou(self) -> f32 {
        match self {
            Self::Yolov5 => 0.6,
            Self::Ultralytics => 0.7,
        }
    }

    /// NMS's threshold in detection.
    pub fn detection_iou(self) -> f32 {
        match self {
            Self::Yolov5 => 0.45,
            Self::Ultralytics => 0.7,
        }
    }

    /// The images in a batch of `val`. A batch is padded to one shape, so the figures depend on it.
    pub fn batch_size(self) -> usize {
        match self {
            Self::Yolov5 => 32,
            Self::Ultralytics => 16,
        }
    }
}
