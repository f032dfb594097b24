//! Moving data to and from the device.

use std::collections::VecDeque;
use std::marker::PhantomData;
use std::sync::mpsc::{Receiver, channel};

use bytemuck::Pod;
use half::f16;
use half::slice::HalfFloatSliceExt;
use wgpu::{BufferAsyncError, BufferUsages, MapMode};

use super::faults::lost;
use super::{Buffer, Format, Gpu, Queue, lock};
use crate::error::Result;

/// The most host-visible memory that is kept for later reads. Getting it afresh costs more than the copy.
const IDLE_READ_BYTES: u64 = 256 << 20;

impl Queue {
    /// Queues a write to the start of `buffer`.
    pub fn write<T: Pod>(&self, buffer: &Buffer, values: &[T]) -> Result<()> {
        let mut bytes = std::borrow::Cow::Borrowed(bytemuck::cast_slice::<T, u8>(values));
        if bytes.len() % 4 != 0 {
            bytes.to_mut().resize(size_of_val(values).next_multiple_of(4), 0);
        }
        self.gpu.opened.faults.guarded(|| self.gpu.opened.queue.write_buffer(&buffer.raw, 0, &bytes))
    }

    /// A new buffer holding `values`.
    pub fn upload<T: Pod>(&self, values: &[T]) -> Result<Buffer> {
        let buffer = self.allocate(size_of_val(values))?;
        self.write(&buffer, values).map(|()| buffer)
    }

    /// A new buffer holding `values` as activations.
    pub fn upload_activations(&self, values: &[f32]) -> Result<Buffer> {
        if self.format == Format::Single {
            return self.upload(values);
        }
        let mut halves = vec![f16::ZERO; values.len()];
        halves.convert_from_f32_slice(values);
        self.upload(&halves)
    }

    /// Queues a read of the first `count` values, and returns without waiting for the device.
    pub fn read_later<T: Pod>(&self, buffer: &Buffer, count: usize) -> Result<Read<T>> {
        let size = (count * size_of::<T>()).max(1).next_multiple_of(16) as u64;
        let idle = {
            let mut idle = lock(&self.gpu.opened.idle_reads);
            idle.iter().position(|it| (size..=2 * size).contains(&it.size())).map(|at| idle.remove(at))
        };
        let host = idle.map_or_else(|| host_buffer(&self.gpu, size, MapMode::Read), Ok)?;
        let copy = self.gpu.submit(|encoder| encoder.copy_buffer_to_buffer(&buffer.raw, 0, &host, 0, size))?;
        Ok(Read { gpu: self.gpu.clone(), host: Returning::after(copy, host, MapMode::Read), count, of: PhantomData })
    }

    /// A device read of the first `count` values.
    pub fn read<T: Pod>(&self, buffer: &Buffer, count: usize) -> Result<Vec<T>> {
        self.read_later(buffer, count)?.wait(<[T]>::to_vec)
    }

    /// A device read of the first `count` activations.
    pub fn read_activations(&self, buffer: &Buffer, count: usize) -> Result<Vec<f32>> {
        match self.format {
            Format::Single => self.read(buffer, count),
            Format::Half | Format::Matrix(_) => self.read_later(buffer, count)?.wait(<[f16]>::to_f32_vec),
        }
    }
}

/// One to write to starts out mapped.
fn host_buffer(gpu: &Gpu, size: u64, mode: MapMode) -> Result<wgpu::Buffer> {
    let usage = match mode {
        MapMode::Read => BufferUsages::MAP_READ | BufferUsages::COPY_DST,
        MapMode::Write => BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC,
    };
    gpu.create_buffer(&wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: mode == MapMode::Write })
}

/// A host-visible buffer that comes back to the host once a copy is done.
struct Returning {
    buffer: wgpu::Buffer,
    copy: wgpu::SubmissionIndex,
    mapped: Receiver<Result<(), BufferAsyncError>>,
    result: Option<Result<(), BufferAsyncError>>,
}

impl Returning {
    fn after(copy: wgpu::SubmissionIndex, buffer: wgpu::Buffer, mode: MapMode) -> Self {
        let (done, mapped) = channel();
        buffer.map_async(mode, .., move |result| drop(done.send(result)));
        Self { buffer, copy, mapped, result: None }
    }

    fn wait(self, gpu: &Gpu) -> Result<wgpu::Buffer> {
        let result = match self.result {
            Some(result) => result,
            None => gpu.wait_for(self.copy).and_then(|()| self.mapped.recv().map_err(lost))?,
        };
        result.map(|()| self.buffer).map_err(lost)
    }
}

/// Values on their way to the host.
pub struct Read<T> {
    gpu: Gpu,
    host: Returning,
    count: usize,
    of: PhantomData<T>,
}

impl<T: Pod> Read<T> {
    pub fn has_arrived(&mut self) -> Result<bool> {
        self.gpu.poll(wgpu::PollType::Poll)?;
        self.host.result = self.host.result.take().or_else(|| self.host.mapped.try_recv().ok());
        Ok(self.host.result.is_some())
    }

    /// Waits for the values, and lends them to `take`.
    pub fn wait<R>(self, take: impl FnOnce(&[T]) -> R) -> Result<R> {
        let host = self.host.wait(&self.gpu)?;
        let taken =
            take(bytemuck::cast_slice(&host.get_mapped_range(..).map_err(lost)?[..self.count * size_of::<T>()]));
        host.unmap();
        let mut idle = lock(&self.gpu.opened.idle_reads);
        idle.push(host);
        while idle.len() > 32 || idle.iter().map(wgpu::Buffer::size).sum::<u64>() > IDLE_READ_BYTES {
            idle.remove(0);
        }
        Ok(taken)
    }
}

/// Uploads of large data, over and over, through host-visible buffers that are kept. An ordinary write allocates such a
/// buffer each time, and for a batch of images that takes longer than its step.
#[derive(Default)]
pub struct Staging(VecDeque<Returning>);

impl Staging {
    /// The host fills one while the other waits for its turn on the GPU.
    const BUFFERS: usize = 2;

    /// Queues a write to the start of `target`. The length must be a multiple of four.
    pub fn write(&mut self, queue: &Queue, target: &Buffer, bytes: &[u8]) -> Result<()> {
        let (gpu, size) = (&queue.gpu, bytes.len() as u64);
        let oldest = if self.0.len() == Self::BUFFERS { self.0.pop_front() } else { None };
        let host = match oldest.filter(|sent| sent.buffer.size() >= size) {
            Some(sent) => sent.wait(gpu)?,
            None => host_buffer(gpu, size, MapMode::Write)?,
        };
        host.get_mapped_range_mut(..size).map_err(lost)?.copy_from_slice(bytes);
        host.unmap();
        let copy = gpu.submit(|encoder| encoder.copy_buffer_to_buffer(&host, 0, &target.raw, 0, size))?;
        self.0.push_back(Returning::after(copy, host, MapMode::Write));
        Ok(())
    }
}
