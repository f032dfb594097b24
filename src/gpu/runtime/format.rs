//! The number formats that the kernels come in, and which of them a device offers.

use cubecl::ir::{ElemType, FloatKind, UIntKind};

use crate::device::{MatrixUnits, Profile};

const F16: ElemType = ElemType::Float(FloatKind::F16);
const F32: ElemType = ElemType::Float(FloatKind::F32);
const U32: ElemType = ElemType::UInt(UIntKind::U32);

/// How activations are stored and multiplied. Sums are always f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Format {
    Single,
    Half,
    Matrix(MatrixUnits),
}

impl Format {
    /// What a device can run, from the usually fastest down.
    pub fn offered(profile: &Profile) -> Vec<Self> {
        let all = [profile.matrix_units.map(Self::Matrix), profile.f16.then_some(Self::Half), Some(Self::Single)];
        all.into_iter().flatten().collect()
    }

    /// Bytes in one activation.
    pub fn bytes(self) -> usize {
        if self == Self::Single { 4 } else { 2 }
    }

    /// Channels in one of a convolution's loads. Channel counts are padded to a multiple of it.
    pub fn lanes(self) -> usize {
        if matches!(self, Self::Matrix(_)) { 8 } else { 4 }
    }

    /// The types of [`Stored`](super::launch::Stored), [`Loaded`](super::launch::Loaded) and
    /// [`Staged`](super::launch::Staged).
    pub(super) fn types(self) -> [ElemType; 3] {
        match self {
            Self::Single => [F32, F32, F32],
            Self::Half => [F16, F16, F32],
            // Pairs of f16 travel as u32, because a vector has four elements at most and the widest load is 16 bytes.
            Self::Matrix(_) => [F16, U32, U32],
        }
    }
}
