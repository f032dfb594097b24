//! Depthwise convolution. `x` is `[batch, y, x, channel]`, and `weight` is `[channel, 1, ky, kx]`.

use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::CheckpointStrategy;
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops, OpsKind};
use burn::backend::flex::FlexTensor;
use burn::backend::tensor::FloatTensor;
use burn::backend::{Autodiff, Backend, Dispatch, Flex, TensorMetadata, backend_extension};
use burn::tensor::Tensor;
use burn::tensor::module::conv2d;
use burn::tensor::ops::ConvOptions;

use super::{channels_first, tensor};
use crate::tensor::kernels::depthwise::{Depthwise, taps};

/// In Burn's own operation, on any device.
pub fn twin(x: Tensor<4>, weight: Tensor<4>) -> Tensor<4> {
    let [channels, _, kernel, _] = weight.dims();
    channels_first(x, |x| conv2d(x, weight, None, ConvOptions::new([1; 2], [kernel / 2; 2], [1; 2], channels)))
}

/// With our kernel, on Flex, as one node of the tape.
pub fn tuned(x: Tensor<4>, weight: Tensor<4>) -> Tensor<4> {
    Tensor::from_dispatch(Dispatch::depthwise(x.into_dispatch(), weight.into_dispatch()))
}

#[backend_extension(Flex, Autodiff)]
trait DepthwiseOps: Backend {
    fn depthwise(x: FloatTensor<Self>, weight: FloatTensor<Self>) -> FloatTensor<Self>;
}

fn prepared(x: &FlexTensor, weight: &FlexTensor) -> (Depthwise, Vec<Vec<f32>>) {
    let ([_, height, width, channels], kernel) = (x.shape().dims(), weight.shape()[2]);
    (Depthwise { kernel, height, width, channels }, taps(weight.to_contiguous().storage(), kernel))
}

impl DepthwiseOps for Flex {
    fn depthwise(x: FlexTensor, weight: FlexTensor) -> FlexTensor {
        let (conv, taps) = prepared(&x, &weight);
        tensor(conv.forward(x.to_contiguous().storage(), &taps), x.shape())
    }
}

impl<C: CheckpointStrategy> DepthwiseOps for Autodiff<Flex, C> {
    fn depthwise(x: FloatTensor<Self>, weight: FloatTensor<Self>) -> FloatTensor<Self> {
        let step = DepthwiseBackward.prepare::<C>([x.node(), weight.node()]).compute_bound().stateful();
        let (x, weight) = (x.into_primitive().to_contiguous(), weight.into_primitive());
        let out = Flex::depthwise(x.clone(), weight.clone());
        match step {
            OpsKind::Tracked(step) => step.finish((x, weight), out),
            OpsKind::UnTracked(step) => step.finish(out),
        }
    }
}

#[derive(Debug)]
struct DepthwiseBackward;

impl Backward<Flex, 2> for DepthwiseBackward {
    type State = (FlexTensor, FlexTensor);

    fn backward(self, ops: Ops<Self::State, 2>, gradients: &mut Gradients, _: &mut Checkpointer) {
        let ((x, weight), [x_node, weight_node]) = (ops.state, ops.parents);
        let (conv, mut taps) = prepared(&x, &weight);
        let out_gradient = gradients.consume::<Flex>(&ops.node).to_contiguous();
        if let Some(node) = weight_node {
            let gradient = conv.filter_gradient(x.storage(), out_gradient.storage());
            gradients.register::<Flex>(node.id, tensor(gradient, weight.shape()));
        }
        if let Some(node) = x_node {
            taps.reverse();
            gradients.register::<Flex>(node.id, tensor(conv.forward(out_gradient.storage(), &taps), x.shape()));
        }
    }
}
