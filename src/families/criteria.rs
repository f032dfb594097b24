//! The formulas that several losses share, in Burn tensors and in plain numbers.

use std::f32::consts::PI;

use burn::tensor::{Device, Int, Tensor, TensorData};

/// Keeps the divisions in CIoU finite.
pub const EPSILON: f32 = 1e-7;

pub fn sigmoid(logit: f32) -> f32 {
    1.0 / (1.0 + (-logit).exp())
}

/// No lower logit has a [`sigmoid`] of `probability` or more. It leaves room for rounding, also of a product.
pub fn least_logit(probability: f32) -> f32 {
    let lowered = 0.9999 * probability.clamp(0.0, 1.0);
    (lowered / (1.0 - lowered)).ln().max(f32::MIN)
}

/// The sigmoid, or 0 for a logit under `least`, which saves most of decoding's time.
pub fn sigmoid_from(least: f32, logit: f32) -> f32 {
    if logit < least { 0.0 } else { sigmoid(logit) }
}

/// The area that two boxes share. Both are given as centre and size.
pub fn shared_area(a: [f32; 4], b: [f32; 4]) -> f32 {
    let edge = |xywh: [f32; 4], axis: usize, side: f32| xywh[axis] + side * xywh[axis + 2];
    let length = |axis| edge(a, axis, 0.5).min(edge(b, axis, 0.5)) - edge(a, axis, -0.5).max(edge(b, axis, -0.5));
    length(0).max(0.0) * length(1).max(0.0)
}

pub fn table(values: Vec<f32>, columns: usize, device: &Device) -> Tensor<2> {
    let shape = [values.len() / columns, columns];
    Tensor::from_data(TensorData::new(values, shape), device)
}

/// Rows of an output, which is taken as `[image * y * x * prediction, fields]`.
pub fn pick(output: &Tensor<2>, rows: &[i64]) -> Tensor<2> {
    output.clone().select(0, Tensor::<1, Int>::from_data(rows, &output.device()))
}

/// How CIoU keeps a box's aspect ratio finite.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Heights {
    /// A saturated prediction has no size at all, but none is negative.
    Floored,
    /// [`EPSILON`] is added, in the areas too.
    Padded,
}

/// Complete IoU, `[match, 1]`, of centres and sizes `[match, 2]` with boxes `[match, 4]`.
pub fn ciou(centre: Tensor<2>, size: Tensor<2>, boxes: Tensor<2>, heights: Heights) -> Tensor<2> {
    let (true_centre, true_size) = (boxes.clone().narrow(1, 0, 2), boxes.narrow(1, 2, 2));
    let corners = |centre: &Tensor<2>, size: &Tensor<2>| [-0.5, 0.5].map(|side| centre.clone() + size.clone() * side);
    let ([low, high], [true_low, true_high]) = (corners(&centre, &size), corners(&true_centre, &true_size));
    let area = |sides: &Tensor<2>| sides.clone().narrow(1, 0, 1) * sides.clone().narrow(1, 1, 1);
    let (size, true_size, floor) = match heights {
        Heights::Floored => (size, true_size, 1e-15),
        Heights::Padded => {
            let padding = table(vec![0.0, EPSILON], 2, &size.device());
            (size + padding.clone(), true_size + padding, f32::MIN)
        }
    };
    let angle =
        |sides: &Tensor<2>| (sides.clone().narrow(1, 0, 1) / sides.clone().narrow(1, 1, 1).clamp_min(floor)).atan();

    let shared = high.clone().min_pair(true_high.clone()) - low.clone().max_pair(true_low.clone());
    let shared = area(&shared.clamp_min(0.0));
    let iou = shared.clone() / (area(&size) + area(&true_size) - shared + EPSILON);
    let diagonal = (high.max_pair(true_high) - low.min_pair(true_low)).square().sum_dim(1) + EPSILON;
    let distance = (centre - true_centre).square().sum_dim(1);
    let aspect = (angle(&true_size) - angle(&size)).square() * (4.0 / (PI * PI));
    let alpha = (aspect.clone() / (aspect.clone() - iou.clone() + (1.0 + EPSILON))).detach();
    iou - distance / diagonal - aspect * alpha
}
