//! The adapters of each API, found once per process, and their registration with CubeCL.

use std::sync::{Mutex, OnceLock, PoisonError};

use cubecl::future::block_on;
use cubecl::ir::{ElemType, FloatKind};
use cubecl::wgpu::{RuntimeOptions, WgpuSetup};

use super::choice::Listed;
use super::{Api, Description, Gpu, wgsl};
use crate::error::{Error, Result};

pub struct Adapter {
    api: Api,
    instance: wgpu::Instance,
    adapter: wgpu::Adapter,
    /// CubeCL never lets a device go, so opening one twice would only waste its memory.
    opened: Mutex<Option<Gpu>>,
}

/// Starting an API loads all of its drivers, which is slow, so each is started only when asked for.
fn adapters(api: Api) -> &'static [Adapter] {
    static FOUND: [OnceLock<Vec<Adapter>>; 3] = [const { OnceLock::new() }; 3];
    FOUND[api as usize].get_or_init(|| {
        let backends = match api {
            Api::Vulkan => wgpu::Backends::VULKAN,
            Api::Dx12 => wgpu::Backends::DX12,
            Api::Metal => wgpu::Backends::METAL,
        };
        let instance = wgpu::Instance::new(wgpu::InstanceDescriptor {
            backends,
            flags: wgpu::InstanceFlags::empty().with_env(),
            backend_options: wgpu::BackendOptions::from_env_or_default(),
            ..wgpu::InstanceDescriptor::new_without_display_handle()
        });
        let found = block_on(instance.enumerate_adapters(backends)).into_iter();
        found.map(|adapter| Adapter { api, instance: instance.clone(), adapter, opened: Mutex::new(None) }).collect()
    })
}

/// The adapters of `api`, in its order.
pub fn descriptions(api: Api) -> Vec<Description> {
    adapters(api).iter().map(|found| Description::new(&found.adapter.get_info(), api)).collect()
}

impl Adapter {
    pub fn of(listed: &Listed) -> &'static Self {
        &adapters(listed.description.api)[listed.position]
    }

    pub fn open(&self, index: usize) -> Result<Gpu> {
        let mut opened = self.opened.lock().unwrap_or_else(PoisonError::into_inner);
        let gpu = match &*opened {
            Some(gpu) => gpu,
            None => opened.insert(self.register().map_err(|cause| {
                let name = self.adapter.get_info().name;
                let cure = "update its driver, close programs that fill its memory, or try another --api or --device";
                Error::failed(format!("cannot open {name} through {}: {cause}; {cure}", self.api))
            })?),
        };
        let mut gpu = gpu.clone();
        gpu.description.index = index;
        Ok(gpu)
    }

    /// Hands CubeCL a device of our making. Left to find one itself, it would start each API twice more.
    fn register(&self) -> Result<Gpu, Box<dyn std::error::Error>> {
        let info = self.adapter.get_info();
        let (adapter, (device, queue)) = match self.api {
            Api::Vulkan if wgsl::is_forced() => {
                let stand_in = wgsl::stand_in(&self.instance, &self.adapter)?;
                let device = wgsl::request_device(&self.adapter, stand_in.limits())?;
                (stand_in, device)
            }
            _ => (self.adapter.clone(), self.request_device()?),
        };
        let wgpu = (device.clone(), queue.clone()).into();
        let setup = WgpuSetup { instance: self.instance.clone(), adapter, device, queue, backend: info.backend };
        let device = cubecl::wgpu::try_init_device(setup, RuntimeOptions::try_default()?)?;
        let client = cubecl::Device::from(device).client();

        let (half, single) = (ElemType::Float(FloatKind::F16), ElemType::Float(FloatKind::F32));
        let mut matrices = client.features().matmul.cmma.iter();
        let description = Description {
            shader_language: match client.name() {
                "wgpu<spirv>" => "SPIR-V",
                "wgpu<msl>" => "MSL",
                _ => "WGSL",
            },
            memory: client.properties().memory.max_memory().or_else(|| self.dx12_memory()),
            f16: client.properties().type_usage(half).contains(cubecl::features::TypeUsage::Arithmetic)
                && client.properties().type_usage(half).contains(cubecl::features::TypeUsage::Buffer),
            matrix_units: matrices.any(|unit| (unit.a_type, unit.b_type, unit.cd_type) == (half, half, single)),
            ..Description::new(&info, self.api)
        };
        Ok(Gpu { client, wgpu, description: Box::new(description) })
    }

    /// A device with the extensions that CubeCL's native compiler for the API needs, else one for WGSL.
    fn request_device(&self) -> Result<(wgpu::Device, wgpu::Queue), Box<dyn std::error::Error>> {
        let native = match self.api {
            #[cfg(not(target_os = "macos"))]
            Api::Vulkan => block_on(cubecl::wgpu::vulkan::try_request_vulkan_device(&self.adapter))?,
            #[cfg(target_os = "macos")]
            Api::Metal => Some(block_on(cubecl::wgpu::metal::try_request_metal_device(&self.adapter))?),
            _ => None,
        };
        match native {
            Some(device) => Ok(device),
            None => Ok(wgsl::request_device(&self.adapter, self.adapter.limits())?),
        }
    }

    #[cfg(windows)]
    fn dx12_memory(&self) -> Option<u64> {
        // SAFETY: the DXGI adapter is only read, while `self` keeps it alive.
        let card = unsafe { self.adapter.as_hal::<wgpu::hal::api::Dx12>()?.raw_adapter().GetDesc2().ok()? };
        let discrete = self.adapter.get_info().device_type == wgpu::DeviceType::DiscreteGpu;
        Some((card.DedicatedVideoMemory + if discrete { 0 } else { card.SharedSystemMemory }) as u64)
    }

    #[cfg(not(windows))]
    fn dx12_memory(&self) -> Option<u64> {
        None
    }
}
