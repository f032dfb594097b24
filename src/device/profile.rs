//! What an adapter's hardware is like, as far as the choice of kernels depends on it.

use serde::{Deserialize, Serialize};

use super::Kind;

/// The vendors whose compilers and register files call for kernels of their own shape.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Vendor {
    Amd,
    Intel,
    Nvidia,
    Apple,
    Other,
}

/// The shape of a cooperative-matrix product with f16 operands and f32 sums, and the subgroups that compute it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct MatrixUnits {
    pub m: usize,
    pub n: usize,
    pub k: usize,
    /// wgpu cannot pin a subgroup size, so the driver may run a kernel at any size in this range.
    pub smallest_subgroup: usize,
    pub largest_subgroup: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Profile {
    pub vendor: Vendor,
    pub kind: Kind,
    /// The smallest and the largest subgroup.
    pub subgroups: [usize; 2],
    /// Bytes of shared memory, and threads, that one workgroup may have.
    pub shared_memory: usize,
    pub workgroup_threads: usize,
    /// Compute units or streaming multiprocessors, where the driver tells.
    pub cores: Option<usize>,
    /// The API's limit on one buffer, in bytes.
    pub largest_buffer: u64,
    pub f16: bool,
    /// Whether to multiply in packed f16 where there are no matrix units. None leaves it to a measurement.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub packed_f16: Option<bool>,
    /// How often an activation may be computed instead of stored. None leaves it to a measurement.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repeats: Option<usize>,
    /// Only those that our kernels can use.
    pub matrix_units: Option<MatrixUnits>,
}

impl MatrixUnits {
    /// The largest of the listed `[m, n, k]` that the kernels can be built from.
    pub fn among(shapes: impl Iterator<Item = [usize; 3]>, subgroups: [usize; 2]) -> Option<Self> {
        let [smallest_subgroup, largest_subgroup] = subgroups;
        let usable = shapes.filter(|shape| shape.iter().all(|side| matches!(side, 8 | 16)));
        let [m, n, k] = usable.max_by_key(|&[m, n, k]| (m * n * k, k, m))?;
        // A wider range would give the smallest tiles more threads than values to load.
        let is_usable = smallest_subgroup >= 4 && largest_subgroup <= (4 * smallest_subgroup).min(64);
        is_usable.then_some(Self { m, n, k, smallest_subgroup, largest_subgroup })
    }
}

impl Profile {
    /// The cores, or a guess from the kind of device. Only the number of parts of a split sum depends on it.
    pub fn likely_cores(&self) -> usize {
        self.cores.unwrap_or(match self.kind {
            Kind::Discrete => 64,
            Kind::Integrated | Kind::Virtual | Kind::Other | Kind::Software => 16,
        })
    }

    /// Whether the GPU's memory is the host's, which the loader and validation need too.
    pub fn shares_host_memory(&self) -> bool {
        matches!(self.kind, Kind::Integrated | Kind::Software)
    }
}

/// Devices as their drivers describe them, for tests that need no GPU.
#[cfg(test)]
pub fn examples() -> Vec<(&'static str, Profile)> {
    use Kind::{Discrete, Integrated, Software};
    let profile = |vendor, kind, subgroups, kib: usize, cores, shape: Option<[usize; 3]>| Profile {
        vendor,
        kind,
        subgroups,
        shared_memory: kib << 10,
        workgroup_threads: 1024,
        cores,
        largest_buffer: 1 << 31,
        f16: true,
        packed_f16: None,
        repeats: None,
        matrix_units: MatrixUnits::among(shape.into_iter(), subgroups),
    };
    vec![
        ("H200", profile(Vendor::Nvidia, Discrete, [32, 32], 48, Some(132), Some([16, 16, 16]))),
        ("NVIDIA, small fragments", profile(Vendor::Nvidia, Discrete, [32, 32], 48, Some(30), Some([16, 8, 8]))),
        ("RDNA 2, Linux", profile(Vendor::Amd, Discrete, [32, 64], 64, Some(28), None)),
        ("RDNA 3, Windows", profile(Vendor::Amd, Discrete, [32, 64], 32, Some(60), Some([16, 16, 16]))),
        ("Radeon 780M", profile(Vendor::Amd, Integrated, [32, 64], 32, Some(12), Some([16, 16, 16]))),
        ("Vega", profile(Vendor::Amd, Integrated, [64, 64], 32, Some(8), None)),
        ("Iris Xe", profile(Vendor::Intel, Integrated, [8, 32], 32, None, None)),
        ("Arc A", profile(Vendor::Intel, Discrete, [8, 32], 48, None, Some([8, 8, 16]))),
        ("Xe2", profile(Vendor::Intel, Integrated, [16, 32], 48, None, Some([8, 16, 16]))),
        ("Apple M", profile(Vendor::Apple, Integrated, [4, 64], 32, None, None)),
        ("subgroups of any size", profile(Vendor::Other, Discrete, [8, 64], 32, None, Some([8, 8, 8]))),
        ("lavapipe", profile(Vendor::Other, Software, [8, 8], 32, None, Some([8, 8, 8]))),
        (
            "Vulkan's minimum",
            Profile { workgroup_threads: 256, ..profile(Vendor::Other, Software, [4, 4], 16, None, None) },
        ),
    ]
}
