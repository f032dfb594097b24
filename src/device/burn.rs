//! A GPU as a Burn device, for Burn's own kernels.

use std::collections::HashMap;
use std::error::Error as Cause;
use std::sync::{LazyLock, Mutex, PoisonError};

use burn::tensor::Device;
use burn::tensor::wgpu::WgpuSetup;
use wgpu::hal::{self, Instance as _};

use super::{Address, Target, adapters};
use crate::error::{Error, Result};

impl Target {
    /// It always runs WGSL. Burn would hand its SPIR-V to the driver without the repairs that ours gets.
    pub fn burn_device(&self) -> Result<Device> {
        static OPENED: LazyLock<Mutex<HashMap<Address, Device>>> = LazyLock::new(Mutex::default);
        let mut opened = OPENED.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(device) = opened.get(&self.address) {
            return Ok(device.clone());
        }
        let device = self.register().map_err(|cause| {
            let cure = "update its driver, or try another --api or --device";
            Error::failed(format!("cannot open {} for Burn: {cause}; {cure}", self.description.name))
        })?;
        Ok(opened.entry(self.address).or_insert(device).clone())
    }

    fn register(&self) -> Result<Device, Box<dyn Cause>> {
        let instance = adapters::instance(self.address.api).clone();
        let adapter = stand_in(&instance, self.adapter())?;
        let (device, queue) = cubecl::future::block_on(self.adapter().request_device(&wgpu::DeviceDescriptor {
            // CubeCL assumes that the device has all of the adapter's features.
            required_features: adapter.features(),
            required_limits: adapter.limits(),
            memory_hints: wgpu::MemoryHints::MemoryUsage,
            ..Default::default()
        }))?;
        let backend = adapter.get_info().backend;
        Ok(Device::wgpu_options().setup(WgpuSetup { instance, adapter, device, queue, backend }).init()?)
    }
}

/// An adapter that describes `real` with no optional feature, and can run nothing.
///
/// CubeCL has no switch for its compiler: it takes SPIR-V whenever it finds a capable Vulkan handle behind the
/// adapter that comes with a device. It asks that adapter only for features and limits, so one without a handle
/// makes it fall back to WGSL.
fn stand_in(instance: &wgpu::Instance, real: &wgpu::Adapter) -> Result<wgpu::Adapter, hal::InstanceError> {
    let mut backend_options = wgpu::BackendOptions::default();
    backend_options.noop.enable = true;
    let descriptor = hal::InstanceDescriptor {
        name: "stand-in",
        flags: wgpu::InstanceFlags::empty(),
        memory_budget_thresholds: Default::default(),
        backend_options,
        telemetry: None,
        display: None,
    };
    // SAFETY: the no-op back end touches no driver, and no device is ever requested from its adapter.
    unsafe {
        let mut exposed = hal::noop::Context::init(&descriptor)?.enumerate_adapters(None).remove(0);
        (exposed.info, exposed.features) = (real.get_info(), wgpu::Features::empty());
        exposed.capabilities.limits = real.limits();
        Ok(instance.create_adapter_from_hal(exposed))
    }
}
