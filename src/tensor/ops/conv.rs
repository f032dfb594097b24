//! Dense convolution. `x` is `[batch, y, x, inputs]`, and `weight` is `[outputs, inputs, ky, kx]`.

use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::CheckpointStrategy;
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops, OpsKind};
use burn::backend::flex::FlexTensor;
use burn::backend::ops::FloatTensorOps;
use burn::backend::tensor::FloatTensor;
use burn::backend::{Autodiff, Backend, Dispatch, Flex, TensorMetadata, backend_extension};
use burn::tensor::Tensor;
use burn::tensor::module::conv2d;
use burn::tensor::ops::ConvOptions;
use rayon::prelude::*;

use super::{channels_first, tensor};
use crate::net::graph::Window;
use crate::tensor::kernels::conv::Conv;

/// In Burn's own operation, on any device.
pub fn twin(x: Tensor<4>, weight: Tensor<4>, window: Window) -> Tensor<4> {
    channels_first(x, |x| conv2d(x, weight, None, ConvOptions::new([window.stride; 2], [window.pad; 2], [1; 2], 1)))
}

/// With our kernel, on Flex, as one node of the tape.
pub fn tuned(x: Tensor<4>, weight: Tensor<4>, window: Window) -> Tensor<4> {
    Tensor::from_dispatch(Dispatch::tiled_conv(x.into_dispatch(), weight.into_dispatch(), window))
}

#[backend_extension(Flex, Autodiff)]
trait ConvOps: Backend {
    fn tiled_conv(x: FloatTensor<Self>, weight: FloatTensor<Self>, window: Window) -> FloatTensor<Self>;
}

fn permuted(tensor: &FlexTensor, axes: [usize; 4]) -> FlexTensor {
    Flex::float_permute(tensor.clone(), &axes).to_contiguous()
}

fn sizes(x: &FlexTensor, weight: &FlexTensor, window: Window) -> Conv {
    let [_, height, width, inputs] = x.shape().dims();
    Conv { window, height, width, inputs, outputs: weight.shape()[0] }
}

impl ConvOps for Flex {
    fn tiled_conv(x: FlexTensor, weight: FlexTensor, window: Window) -> FlexTensor {
        let conv = sizes(&x, &weight, window);
        let (x, filters) = (x.to_contiguous(), permuted(&weight, [2, 3, 1, 0]));
        let shape = conv.output_shape(x.shape()[0]);
        let mut out = vec![0.0; shape.iter().product()];
        let (x, filters) = (x.storage(), filters.storage());
        out.par_chunks_mut(conv.tile_len())
            .enumerate()
            .for_each(|(tile, out)| conv.forward_tile(x, filters, tile, out));
        tensor(out, shape)
    }
}

impl<C: CheckpointStrategy> ConvOps for Autodiff<Flex, C> {
    fn tiled_conv(x: FloatTensor<Self>, weight: FloatTensor<Self>, window: Window) -> FloatTensor<Self> {
        let step = ConvBackward.prepare::<C>([x.node(), weight.node()]).compute_bound().stateful();
        let (x, weight) = (x.into_primitive().to_contiguous(), weight.into_primitive());
        let out = Flex::tiled_conv(x.clone(), weight.clone(), window);
        match step {
            OpsKind::Tracked(step) => step.finish((x, weight, window), out),
            OpsKind::UnTracked(step) => step.finish(out),
        }
    }
}

#[derive(Debug)]
struct ConvBackward;

impl Backward<Flex, 2> for ConvBackward {
    type State = (FlexTensor, FlexTensor, Window);

    fn backward(self, ops: Ops<Self::State, 2>, gradients: &mut Gradients, _: &mut Checkpointer) {
        let ((x, weight, window), [x_node, weight_node]) = (ops.state, ops.parents);
        let conv = sizes(&x, &weight, window);
        let out_gradient = gradients.consume::<Flex>(&ops.node).to_contiguous();
        if let Some(node) = weight_node {
            let gradient = conv.filter_gradient(x.storage(), out_gradient.storage());
            let gradient = tensor(gradient, [window.kernel, window.kernel, conv.inputs, conv.outputs]);
            gradients.register::<Flex>(node.id, permuted(&gradient, [3, 2, 0, 1]));
        }
        if let Some(node) = x_node {
            let gradient = conv.input_gradient(permuted(&weight, [0, 2, 3, 1]).storage(), out_gradient.storage());
            gradients.register::<Flex>(node.id, tensor(gradient, x.shape()));
        }
    }
}
