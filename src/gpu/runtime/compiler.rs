//! From kernels to pipelines: CubeCL makes SPIR-V or WGSL of each, and the driver compiles that. Both run on all cores.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;

use cubecl::prelude::*;
use cubecl::{Compiler, WgpuCompilationOptions};

use super::faults::{classify, panic_text};
use super::launch::{Kernel, Loaded, Staged, Stored};
use super::{Gpu, cache, lock};
use crate::error::{Error, Result};

/// The compilers recurse as deeply as a kernel nests.
const STACK_BYTES: usize = 32 << 20;

#[derive(Clone)]
pub struct Pipeline {
    pub raw: wgpu::ComputePipeline,
    /// WGSL kernels get their buffers through a bind group, and SPIR-V kernels as addresses.
    pub bindings: Option<wgpu::BindGroupLayout>,
}

impl Gpu {
    /// The pipeline of each kernel.
    pub(super) fn pipelines(&self, kernels: &[&Kernel]) -> Result<Vec<Pipeline>> {
        let missing: BTreeMap<u128, &Kernel> = {
            let known = lock(&self.opened.pipelines);
            kernels.iter().filter(|it| !known.contains_key(&it.key)).map(|&kernel| (kernel.key, kernel)).collect()
        };
        if !missing.is_empty() {
            self.compile_all(missing.into_values().collect())?;
        }
        let known = lock(&self.opened.pipelines);
        Ok(kernels.iter().map(|kernel| known[&kernel.key].clone()).collect())
    }

    fn compile_all(&self, kernels: Vec<&Kernel>) -> Result<()> {
        let workers = std::thread::available_parallelism().map_or(1, usize::from).min(kernels.len());
        let left = Mutex::new(kernels);
        let next = || lock(&left).pop();
        let work = || {
            while let Some(kernel) = next() {
                let pipeline = self.compile(kernel)?;
                lock(&self.opened.pipelines).insert(kernel.key, pipeline);
            }
            Ok(())
        };
        std::thread::scope(|scope| {
            let spawn = |_| std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, work);
            let workers: Vec<_> = (0..workers).map(spawn).collect();
            workers.into_iter().try_for_each(|worker| {
                let worker = worker.map_err(|cause| Error::failed(format!("cannot start a compiler: {cause}")))?;
                worker.join().unwrap_or_else(|panic| Err(classify(panic_text(&*panic))))
            })
        })
    }

    fn compile(&self, kernel: &Kernel) -> Result<Pipeline> {
        let began = std::time::Instant::now();
        let key = xxhash_rust::xxh3::xxh3_128(format!("{} {:?}", kernel.key, self.spirv).as_bytes());
        let file = format!("{}-{key:032x}.{}", kernel.name, if self.spirv.is_some() { "spv" } else { "wgsl" });
        let code = cache::code(&file, || {
            let code = catch_unwind(AssertUnwindSafe(|| self.translate(kernel)));
            let code = code.unwrap_or_else(|panic| Err(panic_text(&*panic).into()));
            tracing::debug!("translated {file} in {:.2} s", began.elapsed().as_secs_f64());
            code.map_err(|cause| Error::failed(format!("cannot compile {}: {cause}; report this", kernel.name)))
        })?;
        let device = &self.opened.device;
        let scopes = [wgpu::ErrorFilter::Validation, wgpu::ErrorFilter::Internal].map(|it| device.push_error_scope(it));
        let pipeline = self.opened.faults.guarded(|| self.create_pipeline(kernel, &code));
        let refusals: Vec<_> = scopes.into_iter().rev().map(|scope| cubecl::future::block_on(scope.pop())).collect();
        match refusals.into_iter().flatten().next() {
            Some(refusal) => Err(classify(&format!("its driver refused {}: {refusal}", kernel.name))),
            None => pipeline,
        }
    }

    fn translate(&self, kernel: &Kernel) -> Result<Vec<u8>, String> {
        let threads = CubeDim::new_1d(kernel.threads as u32);
        let settings = KernelSettings::new(threads.into(), ExecutionMode::Unchecked, AddressType::U32);
        let mut builder = KernelBuilder::new(settings.kernel_name(kernel.name));
        let [stored, loaded, staged] = kernel.format.types();
        builder.scope.register_type::<Stored>(stored);
        builder.scope.register_type::<Loaded>(loaded);
        builder.scope.register_type::<Staged>(staged);
        (kernel.define)(&mut builder);
        #[cfg(not(target_os = "macos"))]
        if let Some(spirv) = self.spirv {
            return super::spirv::translate(builder.build(), spirv, kernel.pushed_numbers());
        }
        let shader = cubecl::wgpu::WgslCompiler.compile(builder.build(), &WgpuCompilationOptions::default());
        let mut text = shader.map_err(|cause| cause.to_string())?.to_string();
        for binding in (0..kernel.read_only.len()).filter(|&binding| kernel.read_only[binding]) {
            let declared = |access: &str| format!("@binding({binding}) var<storage, {access}>");
            text = text.replace(&declared("read_write"), &declared("read"));
        }
        Ok(text.into_bytes())
    }

    fn create_pipeline(&self, kernel: &Kernel, code: &[u8]) -> Pipeline {
        let (device, label) = (&self.opened.device, Some(kernel.name));
        let entry_point = wgpu::PassthroughShaderEntryPoint {
            name: kernel.name.into(),
            workgroup_size: (kernel.threads as u32, 1, 1),
        };
        // SAFETY: the code is our own, and whoever launches a kernel answers for its bounds.
        let module = unsafe {
            if self.spirv.is_some() {
                device.create_shader_module_passthrough(wgpu::ShaderModuleDescriptorPassthrough {
                    label,
                    spirv: Some(bytemuck::pod_collect_to_vec(code).into()),
                    entry_points: Cow::Borrowed(&[entry_point]),
                    ..Default::default()
                })
            } else {
                let source = wgpu::ShaderSource::Wgsl(String::from_utf8_lossy(code));
                let description = wgpu::ShaderModuleDescriptor { label, source };
                device.create_shader_module_trusted(description, wgpu::ShaderRuntimeChecks::unchecked())
            }
        };
        // The launch's numbers come after its buffers.
        let entry = |at: usize| wgpu::BindGroupLayoutEntry {
            binding: at as u32,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer {
                ty: wgpu::BufferBindingType::Storage { read_only: kernel.read_only.get(at).is_none_or(|&it| it) },
                has_dynamic_offset: false,
                min_binding_size: None,
            },
            count: None,
        };
        let bindings = self.spirv.is_none().then(|| {
            let entries: Vec<_> = (0..=kernel.read_only.len()).map(entry).collect();
            device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label, entries: &entries })
        });
        let layout = device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
            label,
            bind_group_layouts: &Vec::from_iter(bindings.iter().map(Some)),
            immediate_size: if bindings.is_some() {
                0
            } else {
                4 * (kernel.address_words() + kernel.pushed_numbers()) as u32
            },
        });
        let raw = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label,
            layout: Some(&layout),
            module: &module,
            entry_point: label,
            compilation_options: wgpu::PipelineCompilationOptions {
                zero_initialize_workgroup_memory: false,
                ..Default::default()
            },
            cache: None,
        });
        Pipeline { raw, bindings }
    }
}
