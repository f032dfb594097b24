use burn::tensor::{Device, Tensor};
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};

use super::{Buffers, Map, attention, conv, depthwise, norm, resample};
use crate::net::activation::Activation;
use crate::net::graph::{Attention, Pool, Window};
use crate::net::weights::HostTensor;
use crate::tensor::Exchange;
use crate::tensor::kernels::activation;
use crate::tensor::kernels::infer::Prepared;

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
    Tensor::from_data(burn::tensor::TensorData::new(host.values.clone(), host.shape.clone()), device)
}

fn values<const D: usize>(tensor: Tensor<D>) -> Vec<f32> {
    tensor.try_into_vec_as().unwrap()
}

#[track_caller]
fn assert_close(found: &[f32], expected: &[f32], what: impl std::fmt::Debug) {
    assert_eq!(found.len(), expected.len(), "{what:?}");
    let scale = expected.iter().fold(1.0, |most: f32, value| most.max(value.abs()));
    for (found, expected) in found.iter().zip(expected) {
        assert!((found - expected).abs() <= 2e-5 * scale, "{what:?}: {found}, not {expected}");
    }
}

#[test]
fn pools_upsampling_and_attention_for_inference_equal_plain_burn() {
    let (mut buffers, sizes) = (Buffers::default(), Attention { heads: 2, key: 3, value: 5 });
    for [height, width] in [[2, 2], [12, 10], [6, 4]] {
        let host = noise([1, height, width, 22], 0);
        let (map, x) = (Map { values: &host.values, height, width, channels: 22 }, || tensor(&host, &Device::flex()));
        let pools = [Pool::Centred(5), Pool::Halving, Pool::ZeroPadded];
        let mut pairs =
            Vec::from(pools.map(|it| (resample::infer_max_pool(map, it, &mut buffers), resample::max_pool(x(), it))));
        pairs.push((resample::infer_upsample(map, &mut buffers), resample::upsample(x())));
        pairs.push((attention::infer(map, sizes, &mut buffers), attention::twin(x(), sizes)));
        for (operation, (found, expected)) in pairs.into_iter().enumerate() {
            assert_close(&found, &values(expected), (operation, height));
            // Later shapes then start from dirty buffers.
            buffers.give_back(found);
        }
    }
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
        let found = with_gradients(inputs, |[x, w]| conv::tuned(x.reshape(x_shape), w.reshape(weight_shape), window));
        let expected = with_gradients(inputs, |[x, w]| conv::twin(x.reshape(x_shape), w.reshape(weight_shape), window));
        found.iter().zip(&expected).for_each(|(found, expected)| assert_close(found, expected, shape));
    }
}

#[test]
fn the_convolutions_for_inference_equal_plain_burn_with_every_instruction_set() {
    let winograd = [[3, 1, 23, 19, 32, 80], [3, 1, 5, 130, 16, 48], [3, 1, 9, 2, 24, 136]];
    let mut sets = vec![pulp::Arch::Scalar, pulp::Arch::new()];
    #[cfg(target_arch = "x86_64")]
    sets.extend(pulp::x86::V3::try_new().map(pulp::Arch::V3));
    sets.reverse();
    // It starts with what the last kernel left.
    let mut scratch = vec![f32::NAN; 999];
    for shape @ [kernel, stride, height, width, inputs, outputs] in SHAPES.into_iter().chain(winograd) {
        let window = Window { kernel, stride, pad: (kernel - 1) / 2 };
        let (x, weight) = (noise([1, height, width, inputs], 0), noise([outputs, inputs, kernel, kernel], 1));
        let expected = values(conv::twin(tensor(&x, &Device::flex()), tensor(&weight, &Device::flex()), window));
        for &set in &sets {
            let (prepared, mut found) = (Prepared::new(set, &weight, window), vec![f32::NAN; expected.len()]);
            let conv = prepared.on(height, width);
            for (piece, out) in found.chunks_mut(prepared.piece_len(conv)).enumerate() {
                prepared.forward(conv, &x.values, piece, out, &mut scratch);
            }
            assert_close(&found, &expected, (set, shape));
        }
    }
}

#[test]
fn the_depthwise_convolution_and_its_gradients_equal_plain_burn() {
    for (shape, kernel) in [([2, 7, 40, 9], 3), ([3, 1, 2, 4], 5), ([1, 5, 3, 300], 3)] {
        let filters = [shape[3], 1, kernel, kernel];
        let [found, expected] = [depthwise::tuned, depthwise::twin].map(|operation| {
            with_gradients([&noise(shape, 0), &noise(filters, 1)], |[x, w]| {
                operation(x.reshape(shape), w.reshape(filters))
            })
        });
        found.iter().zip(&expected).for_each(|(found, expected)| assert_close(found, expected, shape));
    }
}

#[test]
fn batch_norm_with_each_activation_and_its_gradients_equal_plain_burn() {
    let shapes = [[1, 1, 1, 4], [2, 3, 5, 7], [3, 31, 29, 16], [2, 2, 2, 300]];
    for (shape, then) in shapes.into_iter().flat_map(|shape| Activation::examples().map(|it| (shape, it))) {
        let mut x = noise(shape, 0);
        x.values.iter_mut().for_each(|value| *value += 3.0);
        let inputs = [&x, &noise([shape[3]], 1), &noise([shape[3]], 2)];
        let mut statistics = Vec::new();
        let found = with_gradients(inputs, |[x, gamma, beta]| {
            let (out, moments) = norm::tuned(x.reshape(shape), [gamma * 2.0, beta], then, &Exchange::default());
            statistics = [moments.mean, moments.variance].concat();
            out
        });
        let expected = with_gradients(inputs, |[x, gamma, beta]| {
            let (out, [mean, variance]) = norm::twin(x.reshape(shape), gamma * 2.0, beta);
            assert_close(&statistics, &[values(mean), values(variance)].concat(), shape);
            activation::twin(then, out)
        });
        found.iter().zip(&expected).for_each(|(found, expected)| assert_close(found, expected, shape));
    }
}

#[test]
fn silu_is_exact_to_rounding_over_its_whole_range_and_keeps_nan() {
    let silu = |x: f32| x * activation::sigmoid(x);
    for x in (-12_000..12_000).map(|step| step as f32 / 100.0) {
        let exact = f64::from(x) / (1.0 + f64::from(-x).exp());
        assert!((f64::from(silu(x)) - exact).abs() <= 5e-7 * exact.abs() + 1e-30, "at {x}");
    }
    assert!(silu(f32::NAN).is_nan());
}
