//! The adapters of each API, found once per process.

use std::sync::OnceLock;

use cubecl::future::block_on;

use super::{Api, Description};

/// Starting an API loads all of its drivers, which is slow, so each is started only when asked for.
fn started(api: Api) -> &'static (wgpu::Instance, Vec<wgpu::Adapter>) {
    static FOUND: [OnceLock<(wgpu::Instance, Vec<wgpu::Adapter>)>; 3] = [const { OnceLock::new() }; 3];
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
        let adapters = block_on(instance.enumerate_adapters(backends));
        (instance, adapters)
    })
}

pub fn instance(api: Api) -> &'static wgpu::Instance {
    &started(api).0
}

pub fn found(api: Api) -> &'static [wgpu::Adapter] {
    &started(api).1
}

/// The adapters of `api`, in its order.
pub fn descriptions(api: Api) -> Vec<Description> {
    found(api).iter().map(|adapter| Description::new(&adapter.get_info(), api)).collect()
}
