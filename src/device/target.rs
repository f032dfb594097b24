//! One way to reach a GPU: an adapter of one API, with a shader language. Only [`Target::open`] makes a device.

use cubecl::future::block_on;
use serde::{Deserialize, Serialize};

use super::{Api, Description, Kind, MatrixUnits, Profile, Vendor, adapters};
use crate::error::{Error, Result};

/// The memory that is left to the loader, validation and the system when the GPU's memory is the host's.
const HOST_RESERVE: u64 = 2 << 30;

/// What a driver accepts of SPIR-V.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Spirv {
    pub version: (u8, u8),
    /// It can be told to round to the nearest f16. Left alone, some drivers round toward zero.
    pub rounds_to_nearest: bool,
}

/// Names a target to another process of this program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Address {
    pub api: Api,
    /// In the API's own order.
    pub position: usize,
    /// Take WGSL even where SPIR-V would do.
    pub wgsl: bool,
}

#[derive(Clone)]
pub struct Target {
    pub address: Address,
    pub description: Description,
    pub profile: Profile,
    /// None for WGSL.
    pub spirv: Option<Spirv>,
    adapter: &'static wgpu::Adapter,
}

impl Target {
    pub fn at(address: Address) -> Result<Self> {
        let adapter = adapters::found(address.api).get(address.position);
        let adapter = adapter.ok_or_else(|| Error::failed("the GPU is gone; see `yolotrain devices`"))?;
        let (info, limits) = (adapter.get_info(), adapter.limits());
        let mut description = Description::new(&info, address.api);
        let mut profile = Profile {
            vendor: match description.vendor.as_str() {
                "AMD" => Vendor::Amd,
                "Intel" => Vendor::Intel,
                "NVIDIA" => Vendor::Nvidia,
                "Apple" => Vendor::Apple,
                _ => Vendor::Other,
            },
            kind: description.kind,
            subgroups: [info.subgroup_min_size as usize, info.subgroup_max_size as usize],
            // WGSL keeps to DX12's limits everywhere, so that Vulkan can stand in for DX12.
            shared_memory: (limits.max_compute_workgroup_storage_size as usize).min(32 << 10),
            workgroup_threads: limits.max_compute_invocations_per_workgroup.min(limits.max_compute_workgroup_size_x)
                as usize,
            cores: None,
            largest_buffer: limits.max_buffer_size.min(limits.max_storage_buffer_binding_size).min((1 << 31) - 16),
            f16: adapter.features().contains(wgpu::Features::SHADER_F16),
            packed_f16: super::packed_f16()?,
            repeats: super::repeats()?,
            matrix_units: None,
        };
        #[cfg(target_os = "macos")]
        let spirv = None;
        #[cfg(not(target_os = "macos"))]
        let spirv = {
            profile.cores = super::vulkan::cores(adapter);
            description.memory = super::vulkan::Memory::of(adapter).and_then(|memory| memory.size());
            (!address.wgsl).then(|| super::vulkan::abilities(adapter)).flatten().map(|abilities| {
                profile.shared_memory = limits.max_compute_workgroup_storage_size as usize;
                profile.f16 = abilities.f16;
                let shapes = abilities.matrix_shapes.into_iter().filter(|_| abilities.f16);
                profile.matrix_units = MatrixUnits::among(shapes, profile.subgroups);
                abilities.spirv
            })
        };
        description.memory = description.memory.or_else(|| dx12_memory(adapter).map(|[size, _]| size));
        description.shader_language = if spirv.is_some() { "SPIR-V" } else { "WGSL" };
        (description.f16, description.matrix_units) = (profile.f16, profile.matrix_units.is_some());
        Ok(Self { address, description, profile, spirv, adapter })
    }

    pub fn adapter(&self) -> &'static wgpu::Adapter {
        self.adapter
    }

    /// Whether both reach one card. Two cards of one model cannot be told apart, and are taken in their order.
    pub(super) fn model(&self) -> [u32; 2] {
        let info = self.adapter.get_info();
        [info.vendor, info.device]
    }

    /// The bytes that this process can still fill before the driver pages or the host swaps, if the API tells.
    pub fn memory_budget(&self) -> Option<u64> {
        #[cfg(target_os = "macos")]
        let vulkan = None;
        // wgpu's own allocator, which WGSL's buffers come from, takes only device-local memory.
        #[cfg(not(target_os = "macos"))]
        let vulkan = super::vulkan::Memory::of(self.adapter)
            .map(|memory| memory.budget(self.profile.shares_host_memory() && self.spirv.is_some()));
        let told = vulkan.or_else(|| dx12_memory(self.adapter).map(|[_, budget]| budget));
        let host = self.profile.shares_host_memory().then(available_host_memory).flatten();
        [told, host.map(|available| available.saturating_sub(HOST_RESERVE).max(available / 4))]
            .into_iter()
            .flatten()
            .min()
    }

    pub fn open(&self) -> Result<(wgpu::Device, wgpu::Queue)> {
        self.request_device().map_err(|cause| {
            let Description { name, api, .. } = &self.description;
            let cure = "update its driver, close programs that fill its memory, or try another --api or --device";
            Error::failed(format!("cannot open {name} through {api}: {cause}; {cure}"))
        })
    }

    fn request_device(&self) -> Result<(wgpu::Device, wgpu::Queue), Box<dyn std::error::Error>> {
        #[cfg(not(target_os = "macos"))]
        if self.spirv.is_some() {
            let device = block_on(cubecl::wgpu::vulkan::try_request_vulkan_device(self.adapter))?;
            return Ok(device.ok_or("it lacks a feature that it listed")?);
        }
        // The last resort asks for as little as it can.
        Ok(block_on(self.adapter.request_device(&wgpu::DeviceDescriptor {
            required_features: self.adapter.features().intersection(wgpu::Features::SHADER_F16),
            required_limits: self.adapter.limits(),
            memory_hints: wgpu::MemoryHints::MemoryUsage,
            ..Default::default()
        }))?)
    }

    /// Whether DX12 has to compile with Windows' own old compiler, FXC.
    pub fn lacks_dxc(&self) -> bool {
        let exe = std::env::current_exe().ok().and_then(|exe| Some(exe.parent()?.to_owned()));
        let path = std::env::var_os("PATH").unwrap_or_default();
        let mut folders = exe.into_iter().chain(std::env::split_paths(&path));
        self.address.api == Api::Dx12 && !self.profile.f16 && !folders.any(|it| it.join("dxcompiler.dll").is_file())
    }

    pub fn is_software(&self) -> bool {
        self.profile.kind == Kind::Software
    }
}

fn available_host_memory() -> Option<u64> {
    use sysinfo::{MemoryRefreshKind, RefreshKind, System};
    let system =
        System::new_with_specifics(RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram()));
    system.ok().map(|system| system.available_memory())
}

/// The memory's size, and what is left of this process's budget.
#[cfg(windows)]
fn dx12_memory(adapter: &wgpu::Adapter) -> Option<[u64; 2]> {
    // SAFETY: the DXGI adapter is only read, while wgpu's keeps it alive.
    let (card, local) = unsafe {
        let adapter = adapter.as_hal::<wgpu::hal::api::Dx12>()?;
        // The default segment group is the local one, which on an integrated GPU includes the shared memory.
        (adapter.raw_adapter().GetDesc2().ok()?, adapter.raw_adapter().query_video_memory_info(Default::default()).ok())
    };
    let discrete = adapter.get_info().device_type == wgpu::DeviceType::DiscreteGpu;
    let size = (card.DedicatedVideoMemory + if discrete { 0 } else { card.SharedSystemMemory }) as u64;
    let told = local.filter(|local| local.Budget > 0);
    Some([size, told.map_or(size, |local| local.Budget.saturating_sub(local.CurrentUsage))])
}

#[cfg(not(windows))]
fn dx12_memory(_: &wgpu::Adapter) -> Option<[u64; 2]> {
    None
}
