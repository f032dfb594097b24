//! What is known about an adapter, in plain values.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A graphics API.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Api {
    Vulkan,
    Dx12,
    Metal,
}

impl Api {
    /// The APIs of this system, best first.
    pub const NATIVE: &[Self] = if cfg!(windows) {
        &[Self::Vulkan, Self::Dx12]
    } else if cfg!(target_os = "macos") {
        &[Self::Metal]
    } else {
        &[Self::Vulkan]
    };
}

impl fmt::Display for Api {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Vulkan => "Vulkan",
            Self::Dx12 => "DX12",
            Self::Metal => "Metal",
        })
    }
}

/// In order of preference.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Discrete,
    Integrated,
    Virtual,
    Other,
    /// A driver that runs on the CPU.
    Software,
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Discrete => "discrete",
            Self::Integrated => "integrated",
            Self::Virtual => "virtual",
            Self::Other => "other",
            Self::Software => "software",
        })
    }
}

/// One adapter through one API. The fields from `shader_language` on are filled in by [`Target`](super::Target).
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Description {
    /// What `--device` takes.
    pub index: usize,
    pub name: String,
    pub vendor: String,
    pub kind: Kind,
    pub api: Api,
    pub driver: String,
    /// `SPIR-V` or `WGSL`.
    pub shader_language: &'static str,
    /// In bytes, where the API tells it.
    #[serde(rename = "memory_bytes")]
    pub memory: Option<u64>,
    pub f16: bool,
    /// Matrix units that our kernels can use.
    pub matrix_units: bool,
}

impl Description {
    pub(super) fn new(info: &wgpu::AdapterInfo, api: Api) -> Self {
        let driver = format!("{} {}", info.driver, info.driver_info);
        Self {
            index: 0,
            name: info.name.trim().into(),
            vendor: vendor(info),
            kind: kind(info),
            api,
            driver: driver.trim().into(),
            shader_language: "",
            memory: None,
            f16: false,
            matrix_units: false,
        }
    }

    /// Changes whenever results or timings measured on this device may no longer hold.
    pub fn fingerprint(&self) -> String {
        let Self { name, api, shader_language, driver, .. } = self;
        format!("{name}|{api}|{shader_language}|{driver}|{}", env!("CARGO_PKG_VERSION"))
    }
}

impl fmt::Display for Description {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (", self.name)?;
        match self.kind {
            Kind::Software => f.write_str("software adapter, not a GPU")?,
            kind => write!(f, "{kind} GPU")?,
        }
        if let Some(bytes) = self.memory {
            write!(f, ", {:.1} GiB", bytes as f64 / f64::from(1 << 30))?;
        }
        write!(f, ", {}", self.api)?;
        if !self.shader_language.is_empty() {
            write!(f, ", {}", self.shader_language)?;
        }
        f.write_str(")")
    }
}

fn kind(info: &wgpu::AdapterInfo) -> Kind {
    // A layer such as Dozen or Venus may present a software driver as a GPU, but keeps its name.
    const SOFTWARE: [&str; 4] = ["llvmpipe", "lavapipe", "swiftshader", "basic render driver"];
    let name = info.name.to_lowercase();
    match info.device_type {
        _ if SOFTWARE.iter().any(|part| name.contains(part)) => Kind::Software,
        wgpu::DeviceType::Cpu => Kind::Software,
        wgpu::DeviceType::DiscreteGpu => Kind::Discrete,
        wgpu::DeviceType::IntegratedGpu => Kind::Integrated,
        wgpu::DeviceType::VirtualGpu => Kind::Virtual,
        wgpu::DeviceType::Other => Kind::Other,
    }
}

fn vendor(info: &wgpu::AdapterInfo) -> String {
    match info.vendor {
        0x1002 | 0x1022 => "AMD",
        0x106b => "Apple",
        0x10de => "NVIDIA",
        0x13b5 => "Arm",
        0x1414 => "Microsoft",
        0x5143 => "Qualcomm",
        0x8086 => "Intel",
        0x10005 => "Mesa",
        // Metal gives no vendor.
        0 if info.name.starts_with("Apple") => "Apple",
        0 => "unknown",
        id => return format!("{id:#06x}"),
    }
    .into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_software_driver_behind_a_layer_is_still_software() {
        let info = |name: &str| wgpu::AdapterInfo {
            name: name.into(),
            ..wgpu::AdapterInfo::new(wgpu::DeviceType::IntegratedGpu, wgpu::Backend::Vulkan)
        };
        assert_eq!(kind(&info("Microsoft Direct3D12 (Microsoft Basic Render Driver)")), Kind::Software);
        assert_eq!(kind(&info("Virtio-GPU Venus (llvmpipe (LLVM 17.0.6, 256 bits))")), Kind::Software);
        assert_eq!(kind(&info("Intel(R) Iris(R) Xe Graphics")), Kind::Integrated);
    }
}
