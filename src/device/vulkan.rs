//! What wgpu does not tell or do on Vulkan: SPIR-V's abilities, the core count, the memory budget, and buffers with
//! device addresses.

use ash::vk::{self, MemoryPropertyFlags as Flags};
use cubecl::WgpuCompilationOptions;
use cubecl::features::TypeUsage;
use cubecl::ir::{DeviceProperties, ElemType, FloatKind, HardwareProperties, MemoryDeviceProperties};
use wgpu::hal::api::Vulkan;

use super::Spirv;

/// What the adapter can do with our own SPIR-V.
pub struct Abilities {
    pub spirv: Spirv,
    pub f16: bool,
    /// `[m, n, k]` of each cooperative matrix with f16 operands and f32 sums.
    pub matrix_shapes: Vec<[usize; 3]>,
}

/// None if the driver lacks the Vulkan memory model or buffer device addresses.
pub fn abilities(adapter: &wgpu::Adapter) -> Option<Abilities> {
    const F16: ElemType = ElemType::Float(FloatKind::F16);
    const F32: ElemType = ElemType::Float(FloatKind::F32);
    let (mut found, mut options) = (blank_properties(), WgpuCompilationOptions::default());
    if !cubecl::wgpu::vulkan::register_vulkan_features(adapter, &mut found, &mut options) {
        return None;
    }
    let usage = found.type_usage(F16);
    let usable = found.features.matmul.cmma.iter().filter(|it| (it.a_type, it.b_type, it.cd_type) == (F16, F16, F32));
    let mut controls = vk::PhysicalDeviceFloatControlsProperties::default();
    if options.vulkan.max_spirv_version >= (1, 5) {
        query(adapter, None, &mut controls);
    }
    let is_independent = controls.rounding_mode_independence != vk::ShaderFloatControlsIndependence::NONE;
    Some(Abilities {
        spirv: Spirv {
            version: options.vulkan.max_spirv_version,
            rounds_to_nearest: controls.shader_rounding_mode_rte_float16 == vk::TRUE && is_independent,
        },
        f16: usage.contains(TypeUsage::Arithmetic) && usage.contains(TypeUsage::Buffer),
        matrix_shapes: usable.map(|it| [it.m, it.n, it.k].map(|side| side as usize)).collect(),
    })
}

/// What CubeCL's query fills in.
fn blank_properties() -> DeviceProperties {
    let hardware = HardwareProperties {
        load_width: 0,
        vector_register_count: None,
        plane_size_min: 0,
        plane_size_max: 0,
        max_bindings: 0,
        max_shared_memory_size: 0,
        max_cube_count: (0, 0, 0),
        max_units_per_cube: 0,
        max_cube_dim: (0, 0, 0),
        num_streaming_multiprocessors: None,
        num_cpu_cores: None,
        last_level_cache_size: None,
        num_tensor_cores: None,
        min_tensor_cores_dim: None,
        max_vector_size: 4,
        cube_mma_reserved_shared_memory: 0,
    };
    let (memory, timing) = (MemoryDeviceProperties::new(1 << 30, 256), cubecl::profile::TimingMethod::System);
    DeviceProperties::new(Default::default(), memory, hardware, timing, Default::default())
}

/// Fills in `properties`, unless the adapter lacks the `extension` that they belong to.
fn query(
    adapter: &wgpu::Adapter,
    extension: Option<&std::ffi::CStr>,
    properties: &mut impl vk::ExtendsPhysicalDeviceProperties2,
) {
    // SAFETY: the adapter is only read, and has Vulkan 1.1 and the structure's extension.
    unsafe {
        let Some(adapter) = adapter.as_hal::<Vulkan>().filter(|adapter| supports(adapter, extension)) else { return };
        let mut all = vk::PhysicalDeviceProperties2::default().push_next(properties);
        adapter
            .shared_instance()
            .raw_instance()
            .get_physical_device_properties2(adapter.raw_physical_device(), &mut all);
    }
}

fn supports(adapter: &wgpu::hal::vulkan::Adapter, extension: Option<&std::ffi::CStr>) -> bool {
    let capabilities = adapter.physical_device_capabilities();
    let version = capabilities.properties().api_version.min(adapter.shared_instance().instance_api_version());
    version >= vk::API_VERSION_1_1 && extension.is_none_or(|name| capabilities.supports_extension(name))
}

/// AMD's compute units or NVIDIA's streaming multiprocessors. Intel's drivers do not tell.
pub fn cores(adapter: &wgpu::Adapter) -> Option<usize> {
    let mut amd = vk::PhysicalDeviceShaderCoreProperties2AMD::default();
    let mut nvidia = vk::PhysicalDeviceShaderSMBuiltinsPropertiesNV::default();
    query(adapter, Some(ash::amd::shader_core_properties2::NAME), &mut amd);
    query(adapter, Some(ash::nv::shader_sm_builtins::NAME), &mut nvidia);
    Some(amd.active_compute_unit_count.max(nvidia.shader_sm_count) as usize).filter(|&count| count > 0)
}

/// The adapter's heaps and memory types.
pub struct Memory {
    heaps: Vec<Heap>,
    /// Each with its heap.
    types: Vec<(Flags, usize)>,
}

struct Heap {
    size: u64,
    /// What this process may still take before the driver pages, where it tells.
    budget: Option<u64>,
}

impl Memory {
    pub fn of(adapter: &wgpu::Adapter) -> Option<Self> {
        let mut budgets = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
        // SAFETY: the adapter is only read, and is asked for budgets only if it has their extension.
        let (memory, told) = unsafe {
            let adapter = adapter.as_hal::<Vulkan>()?;
            let (instance, device) = (adapter.shared_instance().raw_instance(), adapter.raw_physical_device());
            let told = supports(&adapter, Some(ash::ext::memory_budget::NAME));
            if told {
                let mut all = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budgets);
                instance.get_physical_device_memory_properties2(device, &mut all);
            }
            (instance.get_physical_device_memory_properties(device), told)
        };
        let heap = |(at, heap): (usize, &vk::MemoryHeap)| Heap {
            size: heap.size,
            budget: told.then(|| budgets.heap_budget[at].saturating_sub(budgets.heap_usage[at])),
        };
        Some(Self {
            heaps: memory.memory_heaps_as_slice().iter().enumerate().map(heap).collect(),
            types: memory
                .memory_types_as_slice()
                .iter()
                .map(|it| (it.property_flags, it.heap_index as usize))
                .collect(),
        })
    }

    /// One memory type for each heap that tensors may lie in, best first: the GPU's own memory, from its largest heap
    /// down, and with `unified` then the host's. On a Ryzen the only heap that is both can be a window of 256 MiB.
    fn types_to_try(&self, allowed: u32, unified: bool) -> Vec<usize> {
        let ordinary = Flags::DEVICE_LOCAL | Flags::HOST_VISIBLE | Flags::HOST_COHERENT | Flags::HOST_CACHED;
        let is_usable = |&at: &usize| {
            let flags = self.types[at].0;
            allowed & (1 << at) != 0 && ordinary.contains(flags) && (unified || flags.contains(Flags::DEVICE_LOCAL))
        };
        let mut types: Vec<usize> = (0..self.types.len()).filter(is_usable).collect();
        types.sort_by_key(|&at| {
            let (flags, heap) = self.types[at];
            (!flags.contains(Flags::DEVICE_LOCAL), std::cmp::Reverse(self.heaps[heap].size), flags.as_raw())
        });
        let mut seen = std::collections::BTreeSet::new();
        types.retain(|&at| seen.insert(self.types[at].1));
        types
    }

    fn usable_heaps(&self, unified: bool) -> impl Iterator<Item = &Heap> {
        // A discrete card's second heap is the part of the first that the host can see.
        let types = self.types_to_try(u32::MAX, unified).into_iter().take(if unified { usize::MAX } else { 1 });
        types.map(|at| &self.heaps[self.types[at].1])
    }

    /// The GPU's largest heap.
    pub fn size(&self) -> Option<u64> {
        self.usable_heaps(false).next().map(|heap| heap.size)
    }

    pub fn budget(&self, unified: bool) -> u64 {
        self.usable_heaps(unified).map(|heap| heap.budget.unwrap_or(heap.size)).sum()
    }

    /// A buffer with an allocation of its own and its device address, through which SPIR-V kernels reach it.
    pub fn allocate(
        &self,
        device: &wgpu::Device,
        description: &wgpu::BufferDescriptor,
        unified: bool,
    ) -> Result<(wgpu::Buffer, u64), vk::Result> {
        use vk::BufferUsageFlags as Usage;
        let usage = Usage::STORAGE_BUFFER | Usage::TRANSFER_SRC | Usage::TRANSFER_DST | Usage::SHADER_DEVICE_ADDRESS;
        // SAFETY: the device was opened with buffer device addresses. wgpu takes over the buffer and its memory; until
        // then each failure frees what exists.
        unsafe {
            let hal = device.as_hal::<Vulkan>().ok_or(vk::Result::ERROR_INCOMPATIBLE_DRIVER)?;
            let raw = hal.raw_device();
            let buffer =
                raw.create_buffer(&vk::BufferCreateInfo::default().size(description.size).usage(usage), None)?;
            let needs = raw.get_buffer_memory_requirements(buffer);
            let mut memory = Err(vk::Result::ERROR_OUT_OF_DEVICE_MEMORY);
            for memory_type in self.types_to_try(needs.memory_type_bits, unified) {
                let mut flags = vk::MemoryAllocateFlagsInfo::default().flags(vk::MemoryAllocateFlags::DEVICE_ADDRESS);
                let request = vk::MemoryAllocateInfo::default().allocation_size(needs.size).push_next(&mut flags);
                if memory.is_err() && needs.size <= self.heaps[self.types[memory_type].1].size {
                    memory = raw.allocate_memory(&request.memory_type_index(memory_type as u32), None);
                }
            }
            let bind =
                |memory| raw.bind_buffer_memory(buffer, memory, 0).inspect_err(|_| raw.free_memory(memory, None));
            let memory = memory.and_then(|memory| bind(memory).map(|()| memory));
            let memory = memory.inspect_err(|_| raw.destroy_buffer(buffer, None))?;
            let address = raw.get_buffer_device_address(&vk::BufferDeviceAddressInfo::default().buffer(buffer));
            let buffer = wgpu::hal::vulkan::Buffer::from_raw_managed(buffer, memory, 0, needs.size);
            drop(hal);
            Ok((device.create_buffer_from_hal::<Vulkan>(buffer, description), address))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    /// The three heaps of AMD's Windows driver: the GPU's, the host's, and the window in which the host sees the GPU's.
    fn amd(own: u64) -> Memory {
        let visible = Flags::HOST_VISIBLE | Flags::HOST_COHERENT;
        let heap = |size: u64| Heap { size: size * MIB, budget: Some(size * MIB / 2) };
        let types = vec![
            (Flags::DEVICE_LOCAL | visible, 2),
            (Flags::DEVICE_LOCAL | Flags::DEVICE_COHERENT_AMD, 0),
            (visible | Flags::HOST_CACHED, 1),
            (Flags::DEVICE_LOCAL, 0),
            (visible, 1),
        ];
        Memory { heaps: vec![heap(own), heap(8000), heap(256)], types }
    }

    #[test]
    fn a_ryzen_with_a_window_of_256_mib_uses_its_large_heap_and_then_the_hosts() {
        let ryzen = amd(3840);
        assert_eq!(ryzen.types_to_try(u32::MAX, true), [3, 0, 4]);
        assert_eq!(ryzen.types_to_try(0b00101, true), [0, 2]);
        assert_eq!(ryzen.budget(true), (3840 + 8000 + 256) * MIB / 2);
    }

    #[test]
    fn a_discrete_card_never_takes_or_counts_the_hosts_memory() {
        let card = amd(7936);
        assert_eq!(card.types_to_try(u32::MAX, false), [3, 0]);
        assert_eq!((card.size(), card.budget(false)), (Some(7936 * MIB), 7936 * MIB / 2));
    }
}
