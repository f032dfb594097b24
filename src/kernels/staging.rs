//! Uploads of large data, over and over, through host-visible buffers that are kept.
//!
//! An ordinary write allocates such a buffer each time, and for a batch of images that takes longer than its step.

use std::collections::VecDeque;
use std::sync::mpsc::{Receiver, channel};

use cubecl::server::Handle;
use wgpu::{Buffer, BufferAsyncError, BufferUsages, MapMode, PollType, SubmissionIndex};

use super::faults::lost;
use super::queue::Queue;
use crate::error::{Error, ErrorKind, Result};

/// The host fills one while the other waits for its turn on the GPU.
const BUFFERS: usize = 2;

/// A buffer that can be filled again once its copy is done.
struct Sent {
    buffer: Buffer,
    copy: SubmissionIndex,
    mapped: Receiver<Result<(), BufferAsyncError>>,
}

#[derive(Default)]
pub struct Staging(VecDeque<Sent>);

impl Staging {
    /// Queues a write to the start of `target`. The length must be a multiple of four.
    pub fn write(&mut self, queue: &Queue, target: &Handle, bytes: &[u8]) -> Result<()> {
        let size = bytes.len() as u64;
        let buffer = self.writable(queue, size)?;
        buffer.get_mapped_range_mut(..size).map_err(lost)?.copy_from_slice(bytes);
        buffer.unmap();
        let copy = queue.copy_in(&buffer, target, size)?;
        let (done, mapped) = channel();
        buffer.map_async(MapMode::Write, .., move |result| drop(done.send(result)));
        self.0.push_back(Sent { buffer, copy, mapped });
        Ok(())
    }

    fn writable(&mut self, queue: &Queue, size: u64) -> Result<Buffer> {
        let oldest = if self.0.len() == BUFFERS { self.0.pop_front() } else { None };
        if let Some(Sent { buffer, copy, mapped }) = oldest.filter(|sent| sent.buffer.size() >= size) {
            let wait = PollType::Wait { submission_index: Some(copy), timeout: None };
            queue.device().poll(wait).map_err(lost)?;
            mapped.recv().map_err(lost)?.map_err(lost)?;
            return Ok(buffer);
        }
        let usage = BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC;
        let scope = queue.device().push_error_scope(wgpu::ErrorFilter::OutOfMemory);
        let buffer = queue.device().create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size,
            usage,
            mapped_at_creation: true,
        });
        match cubecl::future::block_on(scope.pop()) {
            None => Ok(buffer),
            Some(_) => Err(Error::new(ErrorKind::OutOfMemory, format!("no room to upload {} MiB", size >> 20))),
        }
    }
}
