use burn::backend::Flex;
use burn::tensor::activation::silu;
use burn::tensor::module::{interpolate, max_pool2d};
use burn::tensor::ops::{InterpolateMode, InterpolateOptions, MaxPoolOptions};
use burn::tensor::{Device, Tensor, TensorData};
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};

use super::inference::{Buffers, Filters, InferenceOps};
use super::{Exchange, Window, training, twin};
use crate::net::weights::HostTensor;

/// Kernel, stride, input height and width, input and output channels. The larger maps span several tiles.
const SHAPES: [[usize; 6]; 9] = [
    [6, 2, 48, 40, 3, 16],
    [3, 2, 10, 6, 7, 9],
    [3, 1, 23, 19, 8, 5],
    [3, 1, 1, 1, 16, 16],
    [1, 1, 21, 23, 16, 255],
    [1, 1, 3, 5, 1, 1],
    [1, 2, 6, 4, 5, 3],
    [2, 2, 4, 6, 4, 4],
    [7, 1, 2, 3, 2, 6],
];

fn noise<const D: usize>(shape: [usize; D], seed: u64) -> HostTensor {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    HostTensor::new(shape, (0..shape.iter().product()).map(|_| random.random_range(-1.0..1.0)).collect())
}

fn tensor<const D: usize>(host: &HostTensor, device: &Device) -> Tensor<D> {
    Tensor::from_data(TensorData::new(host.values.clone(), host.shape.clone()), device)
}

fn values<const D: usize>(tensor: Tensor<D>) -> Vec<f32> {
    tensor.try_into_vec_as().unwrap()
}

/// Runs a twin on a tensor whose channels come last.
fn channels_first(x: Tensor<4>, twin: impl FnOnce(Tensor<4>) -> Tensor<4>) -> Tensor<4> {
    twin(x.permute([0, 3, 1, 2])).permute([0, 2, 3, 1])
}

#[track_caller]
fn assert_close(found: &[f32], expected: &[f32], what: impl std::fmt::Debug) {
    assert_eq!(found.len(), expected.len(), "{what:?}");
    let scale = expected.iter().fold(1.0, |most: f32, value| most.max(value.abs()));
    for (found, expected) in found.iter().zip(expected) {
        assert!((found - expected).abs() <= 2e-5 * scale, "{what:?}: {found}, not {expected}");
    }
}

fn inference_equals_its_twins<B: InferenceOps>() {
    let (device, mut buffers) = (Device::flex(), Buffers::default());
    for shape @ [kernel, stride, height, width, inputs, outputs] in SHAPES {
        let window = Window { kernel, stride, pad: (kernel - 1) / 2 };
        let (x, weight) = (noise([1, height, width, inputs], 0), noise([outputs, inputs, kernel, kernel], 1));
        let (bias, ours) = (noise([outputs], 2), B::from_values(x.values.clone(), [1, height, width, inputs]));
        let x = tensor(&x, &device);
        let plain = |x| twin::conv(x, tensor(&weight, &device), Some(tensor(&bias, &device)), window);
        let linear = channels_first(x.clone(), plain);
        let pooling = MaxPoolOptions::new([5; 2]).with_stride([1; 2]).with_padding([2; 2]);
        let nearest = InterpolateOptions::new(InterpolateMode::Nearest).with_output_size([2 * height, 2 * width]);
        let mut fused =
            |activate| B::fused_conv(&ours, &Filters::new(&weight, &bias.values, window, activate), &mut buffers);
        let pairs = [
            (fused(true), silu(linear.clone())),
            (fused(false), linear),
            (B::max_pool(&ours, 5, &mut buffers), channels_first(x.clone(), |x| max_pool2d(x, pooling))),
            (B::upsample(&ours, &mut buffers), channels_first(x, |x| interpolate(x, nearest))),
        ];
        for (operation, (found, expected)) in pairs.into_iter().enumerate() {
            assert_close(B::values(&found), &values(expected), (operation, shape));
            // Later shapes then start from dirty buffers.
            B::recycle(found, &mut buffers);
        }
    }
}

#[test]
fn inference_on_flex_equals_plain_burn() {
    inference_equals_its_twins::<Flex>();
}

#[test]
#[allow(deprecated, reason = "`--val-device ndarray` names this backend")]
fn inference_on_ndarray_equals_plain_burn() {
    inference_equals_its_twins::<burn::backend::NdArray>();
}

/// The output, then each input's gradient of a random weighting of the output. The inputs arrive flat.
fn with_gradients<const N: usize>(
    inputs: [&HostTensor; N],
    operation: impl FnOnce([Tensor<1>; N]) -> Tensor<4>,
) -> Vec<Vec<f32>> {
    let device = Device::flex().autodiff();
    let leaves = inputs.map(|input| Tensor::<1>::from_data(&input.values[..], &device).require_grad());
    let out = operation(leaves.clone());
    let gradients = (out.clone() * tensor(&noise(out.dims(), 9), &device)).sum().backward();
    [values(out)].into_iter().chain(leaves.iter().map(|leaf| values(leaf.grad(&gradients).unwrap()))).collect()
}

#[test]
fn the_training_convolution_and_its_gradients_equal_plain_burn() {
    for shape @ [kernel, stride, height, width, inputs, outputs] in SHAPES {
        let window = Window { kernel, stride, pad: (kernel - 1) / 2 };
        let (x_shape, weight_shape) = ([3, height, width, inputs], [outputs, inputs, kernel, kernel]);
        let inputs = [&noise(x_shape, 0), &noise(weight_shape, 1)];
        let found =
            with_gradients(inputs, |[x, w]| training::conv(x.reshape(x_shape), w.reshape(weight_shape), window));
        let expected = with_gradients(inputs, |[x, w]| {
            channels_first(x.reshape(x_shape), |x| twin::conv(x, w.reshape(weight_shape), None, window))
        });
        found.iter().zip(&expected).for_each(|(found, expected)| assert_close(found, expected, shape));
    }
}

#[test]
fn batch_norm_with_silu_and_its_gradients_equal_plain_burn() {
    for shape in [[1, 1, 1, 4], [2, 3, 5, 7], [3, 31, 29, 16], [2, 2, 2, 300]] {
        let mut x = noise(shape, 0);
        x.values.iter_mut().for_each(|value| *value += 3.0);
        let inputs = [&x, &noise([shape[3]], 1), &noise([shape[3]], 2)];
        let mut statistics = Vec::new();
        let found = with_gradients(inputs, |[x, gamma, beta]| {
            let (out, moments) = training::norm_silu(x.reshape(shape), gamma, beta, &Exchange::default());
            statistics = [moments.mean, moments.variance].concat();
            out
        });
        let expected = with_gradients(inputs, |[x, gamma, beta]| {
            channels_first(x.reshape(shape), |x| {
                let (out, mean, variance) = twin::norm_silu(x, gamma, beta);
                assert_close(&statistics, &[values(mean), values(variance)].concat(), shape);
                out
            })
        });
        found.iter().zip(&expected).for_each(|(found, expected)| assert_close(found, expected, shape));
    }
}

#[test]
fn silu_is_exact_to_rounding_over_its_whole_range_and_keeps_nan() {
    for x in (-12_000..12_000).map(|step| step as f32 / 100.0) {
        let exact = f64::from(x) / (1.0 + f64::from(-x).exp());
        assert!((f64::from(super::silu::silu(x)) - exact).abs() <= 5e-7 * exact.abs() + 1e-30, "at {x}");
    }
    assert!(super::silu::silu(f32::NAN).is_nan());
}
