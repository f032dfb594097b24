//! From a batch of pixels to detections: the passes of `--augment`, decoding and NMS.

use crate::data::resize_bilinear;
use crate::error::Result;
use crate::families::{Architecture, Decoder};
use crate::geometry::{Kept, NmsSettings, Size, nms};
use crate::net::batch::{Images, Logits};
use crate::net::engine::Forward;
use crate::net::gate::Sparse;
use crate::net::weights::Weights;

/// A network on some device, with what it takes to read its output. An ensemble has several.
pub struct Model {
    members: Vec<(Box<dyn Forward>, Box<dyn Decoder>)>,
    size_multiple: usize,
    classes: usize,
}

/// One way to show the network an image.
#[derive(Clone, Copy)]
struct View {
    scale: f64,
    mirrored: bool,
}

const PLAIN: View = View { scale: 1.0, mirrored: false };
const AUGMENTED: [View; 3] = [PLAIN, View { scale: 0.83, mirrored: true }, View { scale: 0.67, mirrored: false }];
const PADDING: u8 = 114;

/// The head's output for one image.
pub struct Output {
    /// `[member][view]`.
    passes: Vec<Vec<Pass>>,
    width: usize,
}

/// A graph's outputs for one view of one image.
enum Pass {
    Whole(Vec<Logits>),
    Gated(Vec<Sparse>),
}

impl Output {
    /// The first member's logits, for the image as it was given. None if it was run with a least score.
    pub fn logits(&self) -> Option<&[Logits]> {
        match &self.passes[0][0] {
            Pass::Whole(logits) => Some(logits),
            Pass::Gated(_) => None,
        }
    }
}

impl Model {
    /// `forward` runs `model` with `weights`.
    pub fn new(forward: Box<dyn Forward>, model: &Architecture, weights: &Weights) -> Self {
        let members = vec![(forward, model.head.decoder(weights))];
        Self { members, size_multiple: model.graph.size_multiple(), classes: model.classes() }
    }

    /// An ensemble, whose members' boxes go through NMS together. They must have the same number of classes.
    pub fn join(mut self, other: Self) -> Self {
        assert_eq!(self.classes, other.classes);
        self.members.extend(other.members);
        Self { size_multiple: self.size_multiple.max(other.size_multiple), ..self }
    }

    pub fn classes(&self) -> usize {
        self.classes
    }

    /// Input sides must be multiples of this.
    pub fn size_multiple(&self) -> usize {
        self.size_multiple
    }

    /// See [`Forward::wants_batches`].
    pub fn wants_batches(&self) -> bool {
        self.members[0].0.wants_batches()
    }

    /// Runs the network: once, or with `augment` on three views. With `least`, the outputs are good only for
    /// detections whose scores are over it, and far smaller.
    pub fn run(&self, images: &Images, augment: bool, least: Option<f32>) -> Result<Vec<Output>> {
        let empty = |_| Output { passes: self.members.iter().map(|_| Vec::new()).collect(), width: images.width };
        let mut outputs: Vec<_> = (0..images.count).map(empty).collect();
        let views: Vec<_> =
            AUGMENTED[1..].iter().filter(|_| augment).map(|view| view.of(images, self.size_multiple)).collect();
        for (member, (forward, decoder)) in self.members.iter().enumerate() {
            for view in std::iter::once(images).chain(&views) {
                let passes: Vec<_> = match least {
                    None => forward.forward(view)?.into_iter().map(Pass::Whole).collect(),
                    Some(least) => {
                        let gates = Vec::from_iter((0..decoder.levels()).map(|level| decoder.gate(level, least)));
                        forward.forward_gated(view, &gates)?.into_iter().map(Pass::Gated).collect()
                    }
                };
                outputs.iter_mut().zip(passes).for_each(|(output, pass)| output.passes[member].push(pass));
            }
        }
        Ok(outputs)
    }

    /// One image's detections.
    pub fn detections(&self, output: &Output, settings: &NmsSettings) -> Kept {
        let mut rows = Vec::new();
        for ((_, decoder), passes) in self.members.iter().zip(&output.passes) {
            for (pass, (logits, view)) in passes.iter().zip(AUGMENTED).enumerate() {
                let levels = decoder.levels();
                // The largest view leaves large objects to the others, and the smallest leaves them the small ones.
                let left_out = match (passes.len(), pass) {
                    (3, 0) => Some(levels - 1),
                    (3, 2) => Some(0),
                    _ => None,
                };
                let start = rows.len();
                for level in (0..levels).filter(|&level| Some(level) != left_out) {
                    rows.extend(match logits {
                        Pass::Whole(logits) => decoder.decode(level, logits, settings.conf),
                        Pass::Gated(kept) => {
                            decoder.decode_cells(level, &Vec::from_iter(kept.iter().map(Into::into)), settings.conf)
                        }
                    });
                }
                for row in rows[start..].chunks_exact_mut(5 + self.classes) {
                    view.restore(&mut row[..4], output.width);
                }
            }
        }
        // Such a model may also give one box several classes.
        match self.members[..] {
            [(_, ref decoder)] if !decoder.needs_nms() && output.passes[0].len() == 1 => {
                let ranked = NmsSettings { iou: f32::INFINITY, multi_label: !settings.agnostic, ..settings.clone() };
                nms(&rows, self.classes, &ranked)
            }
            _ => nms(&rows, self.classes, settings),
        }
    }
}

impl View {
    /// The images mirrored and shrunk, then padded on the right and below.
    fn of(&self, images: &Images, multiple: usize) -> Images {
        let from = Size::new(images.width, images.height);
        let scaled = |side: usize| side as f64 * self.scale;
        let padded = |side: usize| (scaled(side) / multiple as f64).ceil() as usize * multiple;
        let to = Size::new(scaled(from.width) as usize, scaled(from.height) as usize);
        let (width, height) = (padded(from.width), padded(from.height));
        let mut pixels = vec![PADDING; images.count * height * width * 3];
        let sources = images.pixels.chunks_exact(from.area() * 3);
        for (source, canvas) in sources.zip(pixels.chunks_exact_mut(height * width * 3)) {
            let mut shrunk = resize_bilinear(source, from, to);
            for (row, target) in shrunk.chunks_exact_mut(to.width * 3).zip(canvas.chunks_exact_mut(width * 3)) {
                if self.mirrored {
                    row.as_chunks_mut::<3>().0.reverse();
                }
                target[..row.len()].copy_from_slice(row);
            }
        }
        Images { count: images.count, height, width, pixels }
    }

    /// Moves a centre xywh from this view to the image, which is `width` wide.
    fn restore(&self, xywh: &mut [f32], width: usize) {
        xywh.iter_mut().for_each(|value| *value /= self.scale as f32);
        if self.mirrored {
            xywh[0] = width as f32 - xywh[0];
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::ChaCha8Rng;
    use rand::{RngExt, SeedableRng};

    use super::*;
    use crate::gpu::{Kernels, paths, test_gpu};
    use crate::net::graph::Graph;
    use crate::net::params::fresh_weights;
    use crate::tensor::{CpuBackend, cpu_forward};

    /// Gated outputs, and whole ones, must give the detections that a threshold of 0 gives down to the same score.
    fn check_gates(name: &str, load: &dyn Fn(&Graph, &Weights) -> Box<dyn Forward>) {
        let model = Architecture::named(name, |spec| (spec.nc, spec.width_multiple) = (3, 0.04));
        let (mut weights, mut random) = (fresh_weights(&model.graph, 0), ChaCha8Rng::seed_from_u64(0));
        // Fresh statistics would shrink the signal to nothing within a few layers.
        for (_, tensor) in weights.iter_mut().filter(|(name, _)| name.ends_with("running_var")) {
            tensor.values.fill_with(|| random.random_range(0.1..0.2));
        }
        let model = Model::new(load(&model.graph, &weights), &model, &weights);
        let all = NmsSettings { conf: 0.0, iou: 2.0, max_det: 9999, multi_label: true, agnostic: false, classes: None };
        for (count, height, width) in [(3, 64, 96), (1, 32, 64), (3, 64, 96)] {
            let pixels = (0..count * height * width * 3).map(|_| random.random::<u8>()).collect();
            let images = Images { count, height, width, pixels };
            let whole = model.run(&images, false, None).unwrap();
            let ranked = model.detections(&whole[0], &all).detections;
            // Each threshold is a score itself, so there are ties.
            for conf in [0.0, ranked[ranked.len() / 2].score, ranked[9].score, 1.0] {
                let settings = NmsSettings { conf, ..all.clone() };
                for (whole, gated) in whole.iter().zip(model.run(&images, false, Some(conf)).unwrap()) {
                    let mut expected = model.detections(whole, &all);
                    expected.detections.retain(|found| found.score > conf);
                    assert!(model.detections(whole, &settings) == expected, "{name} at {conf}");
                    assert!(model.detections(&gated, &settings) == expected, "{name} gated at {conf}");
                }
            }
        }
    }

    #[test]
    fn gates_change_no_detection_on_the_cpu() {
        for name in ["yolov5n", "yolov7-tiny", "yolov8n", "yolo26n"] {
            check_gates(name, &|graph, weights| cpu_forward(CpuBackend::Flex, graph, weights).unwrap());
        }
    }

    #[test]
    #[cfg_attr(not(has_adapter), ignore = "needs a GPU or a software adapter")]
    fn gates_change_no_detection_on_a_gpu() {
        let gpu = test_gpu();
        let kernels = Kernels::by_rule(&gpu, paths(&gpu.profile, true, true)[0]).unwrap();
        for name in ["yolov5n", "yolo26n"] {
            check_gates(name, &|graph, weights| kernels.inference(graph, weights).unwrap());
        }
    }

    #[test]
    fn a_spot_in_an_augmented_view_is_restored_to_its_place() {
        let mut images = Images { count: 1, height: 64, width: 128, pixels: vec![0; 64 * 128 * 3] };
        for y in 38..42 {
            images.pixels[(y * 128 + 18) * 3..][..12].fill(255);
        }
        for (view, size) in AUGMENTED[1..].iter().zip([(64, 128), (64, 96)]) {
            let seen = view.of(&images, 32);
            assert_eq!(((seen.height, seen.width), seen.pixels.last()), (size, Some(&PADDING)));
            let spot: Vec<usize> = (0..seen.height * seen.width).filter(|at| seen.pixels[at * 3] > 127).collect();
            let mean = |sum: usize| sum as f32 / spot.len() as f32 + 0.5;
            let (columns, rows) = (spot.iter().map(|at| at % seen.width), spot.iter().map(|at| at / seen.width));
            let mut centre = [mean(columns.sum()), mean(rows.sum())];
            view.restore(&mut centre, 128);
            assert!((centre[0] - 20.0).abs() < 1.5 && (centre[1] - 40.0).abs() < 1.5, "{centre:?}");
        }
    }
}
