//! Runs kernels on a wgpu device. CubeCL only compiles them: buffers, arguments, barriers and submissions are ours.
//!
//! CubeCL's own runtime is not used, because it hands its SPIR-V to the driver unrepaired, can confine a Ryzen's GPU to
//! 256 MiB, sizes submissions by count alone, and shares argument buffers between launches in a way that can mix them up.

mod cache;
mod compiler;
mod faults;
mod format;
pub mod launch;
mod queue;
mod recording;
#[cfg(not(target_os = "macos"))]
mod spirv;
#[cfg(test)]
mod tests;
mod transfer;

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

pub use cache::build_id;
pub use format::Format;
pub use launch::Launcher;
pub use queue::Queue;
pub use recording::Recording;
pub use transfer::{Read, Staging};

use crate::device::{Address, Target};
use crate::error::{Error, ErrorKind, Result};
use faults::Faults;

/// An opened [`Target`].
#[derive(Clone)]
pub struct Gpu {
    target: Arc<Target>,
    opened: Arc<Opened>,
}

struct Opened {
    device: wgpu::Device,
    queue: wgpu::Queue,
    faults: Faults,
    pipelines: Mutex<HashMap<u128, compiler::Pipeline>>,
    /// Holds the numbers of launches that run once. The lock is held from writing it to submitting them.
    numbers: Mutex<Option<Buffer>>,
    /// Host-visible buffers that reads have finished with.
    idle_reads: Mutex<Vec<wgpu::Buffer>>,
    #[cfg(not(target_os = "macos"))]
    memory: Option<crate::device::vulkan::Memory>,
}

/// Memory on the device. It lives as long as any clone, recording or submitted launch uses it.
#[derive(Clone)]
pub struct Buffer {
    raw: wgpu::Buffer,
    /// Only SPIR-V kernels use it.
    address: u64,
}

impl Buffer {
    pub fn size(&self) -> usize {
        self.raw.size() as usize
    }
}

impl std::ops::Deref for Gpu {
    type Target = Target;

    fn deref(&self) -> &Target {
        &self.target
    }
}

impl Gpu {
    /// A process opens each target once and keeps its compiled kernels, unless the device has been lost.
    pub fn open(target: &Target) -> Result<Self> {
        static OPENED: LazyLock<Mutex<HashMap<Address, Arc<Opened>>>> = LazyLock::new(Mutex::default);
        let mut all = lock(&OPENED);
        let opened = match all.get(&target.address).filter(|opened| !opened.faults.is_lost()) {
            Some(opened) => opened.clone(),
            None => {
                let (device, queue) = target.open()?;
                Arc::new(Opened {
                    faults: Faults::of(&device),
                    device,
                    queue,
                    pipelines: Mutex::default(),
                    numbers: Mutex::default(),
                    idle_reads: Mutex::default(),
                    #[cfg(not(target_os = "macos"))]
                    memory: target.spirv.and_then(|_| crate::device::vulkan::Memory::of(target.adapter())),
                })
            }
        };
        all.insert(target.address, opened.clone());
        Ok(Self { target: target.clone().into(), opened })
    }

    /// A buffer with any contents, in whole vectors of 16 bytes.
    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        use wgpu::BufferUsages as Usage;
        let (size, limit) = (bytes.max(1).next_multiple_of(16) as u64, self.profile.largest_buffer);
        if size > limit {
            let message = format!("one tensor needs {} MiB, over this GPU's limit of {} MiB", size >> 20, limit >> 20);
            return Err(Error::new(ErrorKind::OutOfMemory, message));
        }
        let usage = Usage::STORAGE | Usage::COPY_SRC | Usage::COPY_DST;
        let description = wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false };
        #[cfg(not(target_os = "macos"))]
        if let Some(memory) = &self.opened.memory {
            return match memory.allocate(&self.opened.device, &description, self.profile.shares_host_memory()) {
                Ok((raw, address)) => Ok(Buffer { raw, address }),
                Err(cause @ ash::vk::Result::ERROR_DEVICE_LOST) => Err(faults::lost(cause)),
                Err(cause) => Err(faults::no_room(size, cause)),
            };
        }
        Ok(Buffer { raw: self.create_buffer(&description)?, address: 0 })
    }

    fn create_buffer(&self, description: &wgpu::BufferDescriptor) -> Result<wgpu::Buffer> {
        let scope = self.opened.device.push_error_scope(wgpu::ErrorFilter::OutOfMemory);
        let buffer = self.opened.faults.guarded(|| self.opened.device.create_buffer(description));
        cubecl::future::block_on(scope.pop()).map_or(buffer, |cause| Err(faults::no_room(description.size, cause)))
    }

    fn submit(&self, encode: impl FnOnce(&mut wgpu::CommandEncoder)) -> Result<wgpu::SubmissionIndex> {
        let Opened { device, queue, faults, .. } = &*self.opened;
        faults.guarded(|| {
            let mut encoder = device.create_command_encoder(&Default::default());
            encode(&mut encoder);
            queue.submit([encoder.finish()])
        })
    }

    fn poll(&self, how: wgpu::PollType) -> Result<wgpu::PollStatus> {
        self.opened.faults.guarded(|| self.opened.device.poll(how))?.map_err(faults::lost)
    }

    fn wait_for(&self, submission: wgpu::SubmissionIndex) -> Result<()> {
        self.poll(wgpu::PollType::Wait { submission_index: Some(submission), timeout: None }).map(drop)
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
