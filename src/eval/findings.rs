//! What the model found in each image of a split, or of one rank's part of it.

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::geometry::{Detection, Label, Original, Rect, Size};
use crate::metrics::results::Speed;
use crate::tensor::Sums;

/// About 7 KB at 300 detections, so a split of any usual size fits in memory.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(from = "Packed", into = "Packed")]
pub(super) struct Found {
    /// An index into the set's batches.
    pub batch: usize,
    /// An index into the split's samples.
    pub sample: usize,
    /// Most confident first. By Ultralytics' rules they may reach beyond the image.
    pub detections: Vec<Detection<Original>>,
    pub labels: Vec<Label<Original>>,
    pub loss: Sums,
    /// The best score that a cap left out.
    pub cut: Option<f32>,
}

impl Found {
    /// The detections, clipped to an image of `size`.
    pub fn clipped(&self, size: Size) -> impl Iterator<Item = Detection<Original>> {
        self.detections.iter().map(move |found| Detection { rect: found.rect.within(size), ..*found })
    }
}

/// A [`Found`] on its way between ranks.
#[derive(Serialize, Deserialize)]
struct Packed(usize, usize, Vec<([f32; 4], f32, u32)>, Vec<([f32; 4], u32)>, Sums, Option<f32>);

impl From<Found> for Packed {
    fn from(found: Found) -> Self {
        let detections = found.detections.iter().map(|one| (one.rect.corners(), one.score, one.class)).collect();
        let labels = found.labels.iter().map(|label| (label.rect.corners(), label.class)).collect();
        Self(found.batch, found.sample, detections, labels, found.loss, found.cut)
    }
}

impl From<Packed> for Found {
    fn from(Packed(batch, sample, detections, labels, loss, cut): Packed) -> Self {
        let rect = |[x1, y1, x2, y2]: [f32; 4]| Rect::new(x1, y1, x2, y2);
        let detections = detections.into_iter().map(|(at, score, class)| Detection { rect: rect(at), score, class });
        let labels = labels.into_iter().map(|(at, class)| Label { rect: rect(at), class });
        Self { batch, sample, detections: detections.collect(), labels: labels.collect(), loss, cut }
    }
}

/// Each image's detections, labels and share of the loss.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Findings {
    /// Sorted by batch, then by sample. An image that could not be read is missing.
    pub(super) images: Vec<Found>,
    /// Seconds spent loading, in the network and after it, summed over threads.
    pub(super) busy: [f64; 3],
    /// Seconds from start to end.
    pub(super) wall: f64,
}

impl Findings {
    /// Joins parts that were made side by side, in any order.
    pub fn merge(parts: Vec<Self>) -> Self {
        let mut whole = Self::default();
        for part in parts {
            whole.images.extend(part.images);
            whole.busy = std::array::from_fn(|phase| whole.busy[phase] + part.busy[phase]);
            whole.wall = whole.wall.max(part.wall);
        }
        whole.images.sort_unstable_by_key(|image| (image.batch, image.sample));
        whole
    }

    /// For another rank of the same program. It is not a stored format.
    pub fn to_bytes(&self) -> Vec<u8> {
        rmp_serde::to_vec(self).expect("plain numbers always serialise")
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        rmp_serde::from_slice(bytes).map_err(|cause| {
            Error::failed(format!("another rank's validation is unreadable: {cause}; run one version on all machines"))
        })
    }

    pub(super) fn batches(&self) -> impl Iterator<Item = &[Found]> {
        self.images.chunk_by(|a, b| a.batch == b.batch)
    }

    pub(super) fn speed(&self) -> Speed {
        let per_image = 1000.0 * self.wall / self.images.len().max(1) as f64;
        let all = self.busy.iter().sum::<f64>().max(f64::MIN_POSITIVE);
        let [load, inference, nms] = self.busy.map(|seconds| per_image * (seconds / all));
        Speed { load, inference, nms }
    }
}
