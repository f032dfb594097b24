//! Moving data to and from the device.

use std::collections::VecDeque;
use std::marker::PhantomData;
use std::ops::Range;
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
        Ok(self.read_ranges(buffer, &Vec::from_iter(Some(0..count)))?.swap_remove(0))
    }

    /// The same for several ranges, in one submission. Each must start at a multiple of 16 bytes.
    pub fn read_ranges<T: Pod>(&self, buffer: &Buffer, ranges: &[Range<usize>]) -> Result<Vec<Read<T>>> {
        let size = |range: &Range<usize>| (range.len() * size_of::<T>()).max(1).next_multiple_of(16) as u64;
        let hosts = ranges.iter().map(|range| self.buffer_to_read(size(range))).collect::<Result<Vec<_>>>()?;
        let copy = self.gpu.submit(|encoder| {
            for (range, host) in ranges.iter().zip(&hosts) {
                encoder.copy_buffer_to_buffer(&buffer.raw, (range.start * size_of::<T>()) as u64, host, 0, size(range));
            }
        })?;
        let read = |(range, host): (&Range<usize>, _)| {
            let host = Returning::after(copy.clone(), host, MapMode::Read);
            Read { gpu: self.gpu.clone(), host, count: range.len(), of: PhantomData }
        };
        Ok(ranges.iter().zip(hosts).map(read).collect())
    }

    fn buffer_to_read(&self, size: u64) -> Result<wgpu::Buffer> {
        let idle = {
            let mut idle = lock(&self.gpu.opened.idle_reads);
            idle.iter().position(|it| (size..=2 * size).contains(&it.size())).map(|at| idle.remove(at))
        };
        idle.map_or_else(|| host_buffer(&self.gpu, size, MapMode::Read), Ok)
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
        while idle.len() > 64 || idle.iter().map(wgpu::Buffer::size).sum::<u64>() > IDLE_READ_BYTES {
            idle.remove(0);
        }
        Ok(taken)
    }
}

/// Uploads of large data, over and over, through host-visible buffers that are kept. An ordinary write allocates such a
/// buffer each time, and for a batch of images that takes longer than its step.
#[derive(Default)]
pub struct Staging {
    sent: VecDeque<Returning>,
    /// With the bytes of the target that it is for.
    filled: Option<(wgpu::Buffer, Range<u64>)>,
}

impl Staging {
    /// The host fills one while the other waits for its turn on the GPU.
    const BUFFERS: usize = 2;

    /// Queues a write to the start of `target`. The length must be a multiple of four.
    pub fn write(&mut self, queue: &Queue, target: &Buffer, bytes: &[u8]) -> Result<()> {
        self.fill(queue, 0, bytes)?;
        Self::send(queue, target, [self])
    }

    /// Holds `bytes` ready for a target's, from `start` on.
    pub fn fill(&mut self, queue: &Queue, start: u64, bytes: &[u8]) -> Result<()> {
        let (gpu, size) = (&queue.gpu, bytes.len() as u64);
        let oldest = if self.sent.len() == Self::BUFFERS { self.sent.pop_front() } else { None };
        let host = match oldest.filter(|sent| sent.buffer.size() >= size) {
            Some(sent) => sent.wait(gpu)?,
            None => host_buffer(gpu, size, MapMode::Write)?,
        };
        host.get_mapped_range_mut(..size).map_err(lost)?.copy_from_slice(bytes);
        host.unmap();
        self.filled = Some((host, start..start + size));
        Ok(())
    }

    /// Queues the writes of what they hold ready, in one submission.
    pub fn send<'a>(queue: &Queue, target: &Buffer, all: impl IntoIterator<Item = &'a mut Self>) -> Result<()> {
        let filled = Vec::from_iter(all.into_iter().filter_map(|it| Some((it.filled.take()?, &mut it.sent))));
        let copy = queue.gpu.submit(|encoder| {
            for ((host, range), _) in &filled {
                encoder.copy_buffer_to_buffer(host, 0, &target.raw, range.start, range.end - range.start);
            }
        })?;
        for ((host, _), sent) in filled {
            sent.push_back(Returning::after(copy.clone(), host, MapMode::Write));
        }
        Ok(())
    }
}
