//! BatchNorm on `[batch, y, x, channel]`, with the activation after it.

use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::CheckpointStrategy;
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops, OpsKind};
use burn::backend::flex::FlexTensor;
use burn::backend::tensor::FloatTensor;
use burn::backend::{Autodiff, Backend, Dispatch, Flex, TensorMetadata, backend_extension};
use burn::tensor::Tensor;

use super::tensor;
use crate::net::activation::Activation;
use crate::net::graph::BN_EPSILON;
use crate::tensor::kernels::norm::{Exchange, Moments, Norm};

/// By given statistics, in Burn's own operations.
pub fn by_statistics(x: Tensor<4>, [gain, bias, mean, variance]: [Tensor<1>; 4]) -> Tensor<4> {
    (x - mean.unsqueeze()) * (gain / (variance + BN_EPSILON).sqrt()).unsqueeze() + bias.unsqueeze()
}

/// By the batch's own statistics, in Burn's own operations. Also returns the mean and the biased variance.
pub fn twin(x: Tensor<4>, gain: Tensor<1>, bias: Tensor<1>) -> (Tensor<4>, [Tensor<1>; 2]) {
    let over_pixels = |x: Tensor<4>| x.mean_dims(&[2, 1, 0]).flatten::<1>(0, 3);
    let mean = over_pixels(x.clone());
    let variance = over_pixels((x.clone() - mean.clone().unsqueeze()).square());
    (by_statistics(x, [gain, bias, mean.clone(), variance.clone()]), [mean, variance])
}

/// By the batch's own statistics, with our kernel, on Flex, as one node of the tape.
pub fn tuned(x: Tensor<4>, [gain, bias]: [Tensor<1>; 2], then: Activation, ranks: &Exchange) -> (Tensor<4>, Moments) {
    let (mut moments, [gain, bias]) = (Moments::default(), [gain, bias].map(Tensor::into_dispatch));
    let out = Dispatch::norm_activate(x.into_dispatch(), gain, bias, then, ranks, &mut moments);
    (Tensor::from_dispatch(out), moments)
}

#[backend_extension(Flex, Autodiff)]
trait NormOps: Backend {
    fn norm_activate(
        x: FloatTensor<Self>,
        gamma: FloatTensor<Self>,
        beta: FloatTensor<Self>,
        then: Activation,
        exchange: &Exchange,
        moments: &mut Moments,
    ) -> FloatTensor<Self>;
}

impl NormOps for Flex {
    fn norm_activate(
        x: FlexTensor,
        gamma: FlexTensor,
        beta: FlexTensor,
        then: Activation,
        exchange: &Exchange,
        moments: &mut Moments,
    ) -> FlexTensor {
        let x = x.to_contiguous();
        *moments = Moments::of(x.storage(), x.shape()[3], exchange);
        tensor(norm(moments, &gamma, &beta, then).forward(x.storage()), x.shape())
    }
}

fn norm(moments: &Moments, gamma: &FlexTensor, beta: &FlexTensor, then: Activation) -> Norm {
    Norm::new(moments, gamma.to_contiguous().storage(), beta.to_contiguous().storage(), then)
}

impl<C: CheckpointStrategy> NormOps for Autodiff<Flex, C> {
    fn norm_activate(
        x: FloatTensor<Self>,
        gamma: FloatTensor<Self>,
        beta: FloatTensor<Self>,
        then: Activation,
        exchange: &Exchange,
        moments: &mut Moments,
    ) -> FloatTensor<Self> {
        let step = NormBackward.prepare::<C>([x.node(), gamma.node(), beta.node()]).compute_bound().stateful();
        let [x, gamma, beta] = [x, gamma, beta].map(|tensor| tensor.into_primitive().to_contiguous());
        let out = Flex::norm_activate(x.clone(), gamma.clone(), beta.clone(), then, exchange, moments);
        match step {
            OpsKind::Tracked(step) => step.finish((x, norm(moments, &gamma, &beta, then), exchange.clone()), out),
            OpsKind::UnTracked(step) => step.finish(out),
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
