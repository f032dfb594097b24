//! Which of Burn's CPU back ends holds the activations during inference. Our kernels see only slices.
#![allow(deprecated, reason = "Burn deprecates its ndarray back end, which `--val-device ndarray` names")]

use burn::backend::flex::FlexTensor;
use burn::backend::ndarray::NdArrayTensor;
use burn::backend::tensor::FloatTensor;
use burn::backend::{Backend, Flex, NdArray, TensorMetadata};
use burn::tensor::TensorData;

use super::ops::Map;

/// Tensors are `[1, y, x, channel]`, and come from `from_values` only.
pub trait Storage: Backend {
    fn values(tensor: &FloatTensor<Self>) -> &[f32];

    fn into_values(tensor: FloatTensor<Self>) -> Vec<f32>;

    fn from_values(values: Vec<f32>, shape: [usize; 4]) -> FloatTensor<Self>;

    fn map(tensor: &FloatTensor<Self>) -> Map<'_> {
        let [_, height, width, channels] = tensor.shape().dims();
        Map { values: Self::values(tensor), height, width, channels }
    }
}

impl Storage for Flex {
    fn from_values(values: Vec<f32>, shape: [usize; 4]) -> FloatTensor<Self> {
        FlexTensor::from_data(TensorData::new(values, shape))
    }

    fn values(tensor: &FloatTensor<Self>) -> &[f32] {
        tensor.as_slice().expect("a contiguous f32 tensor")
    }

    fn into_values(tensor: FloatTensor<Self>) -> Vec<f32> {
        tensor.into_data().try_into_vec().expect("an f32 tensor")
    }
}

impl Storage for NdArray {
    /// Burn's own way visits every value, in a crate that is built without optimisation.
    fn from_values(values: Vec<f32>, shape: [usize; 4]) -> FloatTensor<Self> {
        ndarray::ArcArray::from_shape_vec(&shape[..], values).expect("as many values as the shape has").into()
    }

    fn values(tensor: &FloatTensor<Self>) -> &[f32] {
        let NdArrayTensor::F32(storage) = tensor else { unreachable!("an f32 tensor") };
        storage.view().to_slice().expect("a contiguous tensor")
    }

    fn into_values(tensor: FloatTensor<Self>) -> Vec<f32> {
        let NdArrayTensor::F32(storage) = tensor else { unreachable!("an f32 tensor") };
        storage.into_shared().into_owned().into_raw_vec_and_offset().0
    }
}
