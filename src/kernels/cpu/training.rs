//! The backend extension for training on Flex: convolution, and BatchNorm with SiLU, each one node of the tape.

use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::CheckpointStrategy;
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops, OpsKind};
use burn::backend::flex::FlexTensor;
use burn::backend::ops::FloatTensorOps;
use burn::backend::tensor::FloatTensor;
use burn::backend::{Autodiff, Backend, Dispatch, Flex, TensorMetadata, backend_extension};
use burn::tensor::{Shape, Tensor, TensorData};
use rayon::prelude::*;

use super::conv::{Conv, Window};
use super::norm::{Exchange, Moments, Norm};

/// `x` is `[batch, y, x, inputs]`, and `weight` is `[outputs, inputs, ky, kx]`.
pub fn conv(x: Tensor<4>, weight: Tensor<4>, window: Window) -> Tensor<4> {
    Tensor::from_dispatch(Dispatch::tiled_conv(x.into_dispatch(), weight.into_dispatch(), window))
}

/// Normalises `[batch, y, x, channel]` by its own statistics, which it returns too, and applies SiLU.
pub fn norm_silu(x: Tensor<4>, gamma: Tensor<1>, beta: Tensor<1>, exchange: &Exchange) -> (Tensor<4>, Moments) {
    let mut moments = Moments::default();
    let (gamma, beta) = (gamma.into_dispatch(), beta.into_dispatch());
    let out = Dispatch::norm_silu(x.into_dispatch(), gamma, beta, exchange, &mut moments);
    (Tensor::from_dispatch(out), moments)
}

#[backend_extension(Flex, Autodiff)]
trait TrainingOps: Backend {
    fn tiled_conv(x: FloatTensor<Self>, weight: FloatTensor<Self>, window: Window) -> FloatTensor<Self>;

    fn norm_silu(
        x: FloatTensor<Self>,
        gamma: FloatTensor<Self>,
        beta: FloatTensor<Self>,
        exchange: &Exchange,
        moments: &mut Moments,
    ) -> FloatTensor<Self>;
}

fn tensor(values: Vec<f32>, shape: impl Into<Shape>) -> FlexTensor {
    FlexTensor::from_data(TensorData::new(values, shape))
}

fn permuted(tensor: &FlexTensor, axes: [usize; 4]) -> FlexTensor {
    Flex::float_permute(tensor.clone(), &axes).to_contiguous()
}

fn sizes(x: &FlexTensor, weight: &FlexTensor, window: Window) -> Conv {
    let [_, height, width, inputs] = x.shape().dims();
    Conv { window, height, width, inputs, outputs: weight.shape()[0] }
}

impl TrainingOps for Flex {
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

    fn norm_silu(
        x: FlexTensor,
        gamma: FlexTensor,
        beta: FlexTensor,
        exchange: &Exchange,
        moments: &mut Moments,
    ) -> FlexTensor {
        let x = x.to_contiguous();
        *moments = Moments::of(x.storage(), x.shape()[3], exchange);
        tensor(norm(moments, &gamma, &beta).forward(x.storage()), x.shape())
    }
}

fn norm(moments: &Moments, gamma: &FlexTensor, beta: &FlexTensor) -> Norm {
    Norm::new(moments, gamma.to_contiguous().storage(), beta.to_contiguous().storage())
}

impl<C: CheckpointStrategy> TrainingOps for Autodiff<Flex, C> {
    fn tiled_conv(x: FloatTensor<Self>, weight: FloatTensor<Self>, window: Window) -> FloatTensor<Self> {
        let step = ConvBackward.prepare::<C>([x.node(), weight.node()]).compute_bound().stateful();
        let (x, weight) = (x.into_primitive().to_contiguous(), weight.into_primitive());
        let out = Flex::tiled_conv(x.clone(), weight.clone(), window);
        match step {
            OpsKind::Tracked(step) => step.finish((x, weight, window), out),
            OpsKind::UnTracked(step) => step.finish(out),
        }
    }

    fn norm_silu(
        x: FloatTensor<Self>,
        gamma: FloatTensor<Self>,
        beta: FloatTensor<Self>,
        exchange: &Exchange,
        moments: &mut Moments,
    ) -> FloatTensor<Self> {
        let step = NormBackward.prepare::<C>([x.node(), gamma.node(), beta.node()]).compute_bound().stateful();
        let [x, gamma, beta] = [x, gamma, beta].map(|tensor| tensor.into_primitive().to_contiguous());
        let out = Flex::norm_silu(x.clone(), gamma.clone(), beta.clone(), exchange, moments);
        match step {
            OpsKind::Tracked(step) => step.finish((x, norm(moments, &gamma, &beta), exchange.clone()), out),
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

#[derive(Debug)]
struct NormBackward;

impl Backward<Flex, 3> for NormBackward {
    type State = (FlexTensor, Norm, Exchange);

    fn backward(self, ops: Ops<Self::State, 3>, gradients: &mut Gradients, _: &mut Checkpointer) {
        let (x, norm, exchange) = ops.state;
        let mut gradient = gradients.consume::<Flex>(&ops.node).to_contiguous();
        let [gamma, beta] = norm.backward(x.storage(), gradient.storage_mut(), &exchange);
        let channels = [gamma.len()];
        for (parent, gradient) in
            ops.parents.into_iter().zip([gradient, tensor(gamma, channels), tensor(beta, channels)])
        {
            if let Some(node) = parent {
                gradients.register::<Flex>(node.id, gradient);
            }
        }
    }
}
