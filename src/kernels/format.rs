//! The number formats that the kernels come in, and which of them a device offers.

use cubecl::client::Client;
use cubecl::features::TypeUsage;
use cubecl::ir::{ElemType, FloatKind, UIntKind};

const F16: ElemType = ElemType::Float(FloatKind::F16);
const F32: ElemType = ElemType::Float(FloatKind::F32);
const U32: ElemType = ElemType::UInt(UIntKind::U32);

/// The product that a device's matrix units compute: f16 operands, f32 sums.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MatrixUnits {
    pub m: usize,
    pub n: usize,
    pub k: usize,
    /// The driver may run a kernel at any plane width in this range.
    pub narrowest_plane: usize,
    pub widest_plane: usize,
}

impl MatrixUnits {
    /// The matrix kernels keep f16 operands in untyped shared memory, which only SPIR-V can load fragments from.
    pub fn of(client: &Client) -> Option<Self> {
        let hardware = &client.properties().hardware;
        let fits = |side: u32| matches!(side, 8 | 16);
        let shapes = client.features().matmul.cmma.iter();
        let usable = shapes.filter(|it| (it.a_type, it.b_type, it.cd_type) == (F16, F16, F32));
        let best = usable.filter(|it| fits(it.m) && fits(it.n) && fits(it.k)).max_by_key(|it| it.m * it.n * it.k)?;
        (client.name().contains("spirv") && hardware.plane_size_max <= 64).then_some(Self {
            m: best.m as usize,
            n: best.n as usize,
            k: best.k as usize,
            narrowest_plane: hardware.plane_size_min as usize,
            widest_plane: hardware.plane_size_max as usize,
        })
    }
}

/// How activations are stored and multiplied. Sums are always f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Format {
    Single,
    Half,
    Matrix(MatrixUnits),
}

impl Format {
    /// What a device can run, best first.
    pub fn offered(client: &Client) -> Vec<Self> {
        let usage = client.properties().type_usage(F16);
        let half = usage.contains(TypeUsage::Arithmetic) && usage.contains(TypeUsage::Buffer);
        let matrix = MatrixUnits::of(client).filter(|_| half).map(Self::Matrix);
        [matrix, half.then_some(Self::Half), Some(Self::Single)].into_iter().flatten().collect()
    }

    /// Bytes in one activation.
    pub fn bytes(self) -> usize {
        if self == Self::Single { 4 } else { 2 }
    }

    /// Channels in one of a convolution's loads. Channel counts are padded to a multiple of it.
    pub fn lanes(self) -> usize {
        if matches!(self, Self::Matrix(_)) { 8 } else { 4 }
    }

    pub(super) fn float(self) -> ElemType {
        if self == Self::Single { F32 } else { F16 }
    }

    /// What a convolution loads, and what it keeps in shared memory. Pairs of f16 travel as u32, because a vector
    /// has four elements at most and the widest load is 16 bytes.
    pub(super) fn operands(self) -> [ElemType; 2] {
        match self {
            Self::Matrix(_) => [U32, U32],
            _ => [self.float(), F32],
        }
    }
}
