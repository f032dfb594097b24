//! Tensors in host memory, under PyTorch's names and in its layouts.

use std::collections::BTreeMap;

/// A row-major tensor in host memory.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct HostTensor {
    pub shape: Vec<usize>,
    pub values: Vec<f32>,
}

impl HostTensor {
    pub fn new(shape: impl Into<Vec<usize>>, values: Vec<f32>) -> Self {
        let shape = shape.into();
        assert_eq!(shape.iter().product::<usize>(), values.len(), "values do not fill the shape {shape:?}");
        Self { shape, values }
    }

    pub fn is_finite(&self) -> bool {
        // A fold, unlike `all`, has no early exit to keep it from using vector instructions.
        self.values.iter().fold(true, |finite, value| finite & value.is_finite())
    }

    pub fn filled(shape: impl Into<Vec<usize>>, value: f32) -> Self {
        let shape = shape.into();
        Self { values: vec![value; shape.iter().product()], shape }
    }
}

/// A state dict. The graph's table of parameters says what it holds.
pub type Weights = BTreeMap<String, HostTensor>;

/// The name of the first tensor that holds a NaN or an infinity.
pub fn first_non_finite(weights: &Weights) -> Option<&String> {
    weights.iter().find(|(_, tensor)| !tensor.is_finite()).map(|(name, _)| name)
}
