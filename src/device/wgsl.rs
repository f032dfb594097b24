//! Devices that run WGSL: every DX12 adapter, Vulkan ones with old drivers, and any Vulkan one on request.

use wgpu::hal::{self, Instance as _};

/// `YOLOTRAIN_WGSL=1` makes a Vulkan adapter run the shaders that DX12 runs, within DX12's limits.
pub fn is_forced() -> bool {
    std::env::var_os("YOLOTRAIN_WGSL").is_some_and(|value| !value.is_empty() && value != "0")
}

pub fn request_device(
    adapter: &wgpu::Adapter,
    limits: wgpu::Limits,
) -> Result<(wgpu::Device, wgpu::Queue), wgpu::RequestDeviceError> {
    cubecl::future::block_on(adapter.request_device(&wgpu::DeviceDescriptor {
        label: None,
        // CubeCL assumes that the device has all of the adapter's features.
        required_features: adapter.features().difference(wgpu::Features::MAPPABLE_PRIMARY_BUFFERS),
        required_limits: limits,
        memory_hints: wgpu::MemoryHints::MemoryUsage,
        trace: wgpu::Trace::Off,
        // SAFETY: this only permits features; our shaders use none of the experimental ones.
        experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
    }))
}

/// An adapter that describes `real` as DX12 would, and can run nothing.
///
/// CubeCL has no switch for its compiler: it takes SPIR-V whenever it finds a capable Vulkan handle behind the
/// adapter that comes with a device. It asks that adapter only for features and limits, so one without a handle
/// makes it fall back to WGSL.
pub fn stand_in(instance: &wgpu::Instance, real: &wgpu::Adapter) -> Result<wgpu::Adapter, hal::InstanceError> {
    let mut limits = real.limits();
    limits.max_compute_workgroup_storage_size = limits.max_compute_workgroup_storage_size.min(32 << 10);
    limits.max_compute_workgroups_per_dimension = limits.max_compute_workgroups_per_dimension.min(65_535);
    limits.max_storage_buffer_binding_size = limits.max_storage_buffer_binding_size.min((1 << 31) - 4);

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
        exposed.info = real.get_info();
        exposed.features = real.features().difference(wgpu::Features::SHADER_FLOAT32_ATOMIC);
        exposed.capabilities.limits = limits;
        Ok(instance.create_adapter_from_hal(exposed))
    }
}
