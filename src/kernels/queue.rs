//! The one ordered line of work to a GPU: buffers, transfers, launches and replays.

use std::cell::Cell;
use std::future::Future;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::Pin;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use burn::tensor::StreamId;
use bytemuck::Pod;
use cubecl::MemoryAllocationMode;
use cubecl::bytes::Bytes;
use cubecl::client::{Client, Graph};
use cubecl::future::block_on;
use cubecl::server::Handle;
use cubecl::wgpu::{AutoCompiler, WgpuServer};
use half::f16;
use half::slice::HalfFloatSliceExt;

use super::faults::{describe, guarded};
use super::format::Format;
use crate::error::{Error, ErrorKind, Result};

/// All work shares one stream, so that it stays in order whichever thread queues it.
static STREAM: LazyLock<StreamId> = LazyLock::new(StreamId::allocate);
/// A recording takes in all that reaches the stream, so nothing else may reach it meanwhile.
static TURN: Mutex<()> = Mutex::new(());

fn take_turn() -> MutexGuard<'static, ()> {
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Clone)]
pub struct Queue {
    client: Client,
    wgpu: (wgpu::Device, wgpu::Queue),
    pub format: Format,
}

/// Leave to launch kernels.
pub struct Launcher<'a> {
    client: &'a Client,
    launches: Cell<usize>,
    pub format: Format,
}

impl Launcher<'_> {
    /// The client, for one launch.
    pub(super) fn next(&self) -> &Client {
        self.launches.set(self.launches.get() + 1);
        self.client
    }
}

/// Activations that were read from the device.
pub enum Activations {
    Single(Vec<f32>),
    Half(Vec<f16>),
}

impl Activations {
    /// Fills `to` from the value `start` on.
    pub fn copy_to(&self, start: usize, to: &mut [f32]) {
        match self {
            Self::Single(values) => to.copy_from_slice(&values[start..][..to.len()]),
            Self::Half(values) => values[start..][..to.len()].convert_to_f32_slice(to),
        }
    }
}

/// The median time of some work, and the kernels that it launches.
#[derive(Clone, Copy, Debug)]
pub struct Timing {
    pub seconds: f64,
    pub launches: usize,
}

/// Launches with their buffers and numbers frozen. The buffers must outlive it.
pub struct Recording(Graph);

impl Queue {
    pub fn new(client: &Client, wgpu: &(wgpu::Device, wgpu::Queue), format: Format) -> Self {
        let mut client = client.clone();
        // SAFETY: buffers of this queue are used on no other stream.
        unsafe { client.set_stream(*STREAM) };
        Self { client, wgpu: wgpu.clone(), format }
    }

    pub(super) fn device(&self) -> &wgpu::Device {
        &self.wgpu.0
    }

    /// Bytes of shared memory that a cube may use.
    pub fn shared_memory(&self) -> usize {
        self.client.properties().hardware.max_shared_memory_size
    }

    /// The API's limit on one buffer, in bytes.
    pub fn largest_buffer(&self) -> u64 {
        self.client.properties().memory.max_page_size
    }

    /// An uninitialised buffer with an allocation of its own: a plan's sizes are exact, so pooling only wastes memory.
    pub fn allocate(&self, bytes: usize) -> Result<Handle> {
        let limit = self.largest_buffer();
        if bytes as u64 > limit {
            let (needed, limit) = (bytes >> 20, limit >> 20);
            let message = format!("one tensor needs {needed} MiB, over this GPU's limit of {limit} MiB");
            return Err(Error::new(ErrorKind::OutOfMemory, message));
        }
        let _turn = take_turn();
        // SAFETY: the mode is put back before anything else uses the stream.
        unsafe { self.client.allocation_mode(MemoryAllocationMode::Dedicated) };
        let buffer = self.client.empty(bytes.max(1).next_multiple_of(16));
        // SAFETY: as above.
        unsafe { self.client.allocation_mode(MemoryAllocationMode::Auto) };
        match guarded(|| self.client.check([&buffer])) {
            Ok(()) => Ok(buffer),
            Err(error) if error.kind() == ErrorKind::DeviceLost => Err(error),
            Err(error) => {
                tracing::debug!("allocation failed: {error}");
                Err(Error::new(ErrorKind::OutOfMemory, format!("the GPU has no room for {} MiB more", bytes >> 20)))
            }
        }
    }

    /// Gives dropped buffers back to the driver.
    pub fn release(&self) -> Result<()> {
        self.sync()?;
        let _turn = take_turn();
        guarded(|| self.client.memory_cleanup())?;
        guarded(|| block_on(self.client.sync()))
    }

    /// A new buffer holding `values`.
    pub fn upload<T: Pod>(&self, values: &[T]) -> Result<Handle> {
        let buffer = self.allocate(size_of_val(values))?;
        self.write(&buffer, values);
        Ok(buffer)
    }

    /// A new buffer holding `values` as activations.
    pub fn upload_activations(&self, values: &[f32]) -> Result<Handle> {
        if self.format == Format::Single {
            return self.upload(values);
        }
        let mut halves = vec![f16::ZERO; values.len()];
        halves.convert_from_f32_slice(values);
        self.upload(&halves)
    }

    /// Queues a write to the start of `buffer`.
    pub fn write<T: Pod>(&self, buffer: &Handle, values: &[T]) {
        if values.is_empty() {
            return;
        }
        let bytes = Bytes::from_bytes_vec(bytemuck::cast_slice(values).to_vec());
        let _turn = take_turn();
        self.client.write(&prefix(buffer, bytes.len()), bytes);
    }

    /// Queues a copy from one of wgpu's own buffers.
    pub(super) fn copy_in(&self, from: &wgpu::Buffer, to: &Handle, bytes: u64) -> Result<wgpu::SubmissionIndex> {
        let _turn = take_turn();
        guarded(|| {
            let to = self.client.get_resource::<WgpuServer<AutoCompiler>>(to.clone())?;
            // Launches that the client still holds must run first.
            self.client.flush()?;
            let mut encoder = self.device().create_command_encoder(&Default::default());
            encoder.copy_buffer_to_buffer(from, 0, &to.resource().buffer, to.resource().offset, bytes);
            Ok(self.wgpu.1.submit([encoder.finish()]))
        })
    }

    fn read_bytes(&self, buffer: &Handle, bytes: usize) -> Result<impl Future<Output = Result<Bytes>> + Send + use<>> {
        let _turn = take_turn();
        let part = prefix(buffer, bytes);
        // The read borrows its client, so it gets one of its own, and a first poll to take its place in the queue.
        let client = self.client.clone();
        let mut read = Box::pin(async move { client.read_async(vec![part]).await });
        let first = guarded(|| Ok(read.as_mut().poll(&mut Context::from_waker(Waker::noop()))))?;
        Ok(async move {
            let read = if let Poll::Ready(result) = first { result } else { read.await };
            read.map(|mut buffers| buffers.remove(0)).map_err(describe)
        })
    }

    /// Queues a read of the first `count` values, and returns without waiting for the device.
    pub fn read_later<T: Pod>(
        &self,
        buffer: &Handle,
        count: usize,
    ) -> Result<impl Future<Output = Result<Vec<T>>> + Send + use<T>> {
        let read = self.read_bytes(buffer, count * size_of::<T>())?;
        Ok(async move { Ok(bytemuck::pod_collect_to_vec(&read.await?[..count * size_of::<T>()])) })
    }

    /// A device read that fills `values`.
    pub fn read_into(&self, buffer: &Handle, values: &mut [f32]) -> Result<()> {
        let to: &mut [u8] = bytemuck::cast_slice_mut(values);
        to.copy_from_slice(&block_on(self.read_bytes(buffer, to.len())?)?[..to.len()]);
        Ok(())
    }

    /// A device read of the first `count` values.
    pub fn read<T: Pod>(&self, buffer: &Handle, count: usize) -> Result<Vec<T>> {
        block_on(self.read_later(buffer, count)?)
    }

    /// Queues a read of the first `count` activations.
    pub fn read_activations_later(
        &self,
        buffer: &Handle,
        count: usize,
    ) -> Result<Pin<Box<dyn Future<Output = Result<Activations>>>>> {
        Ok(if self.format == Format::Single {
            let read = self.read_later(buffer, count)?;
            Box::pin(async { read.await.map(Activations::Single) })
        } else {
            let read = self.read_later(buffer, count)?;
            Box::pin(async { read.await.map(Activations::Half) })
        })
    }

    /// A device read of the first `count` activations.
    pub fn read_activations(&self, buffer: &Handle, count: usize) -> Result<Vec<f32>> {
        let mut values = vec![0.0; count];
        block_on(self.read_activations_later(buffer, count)?)?.copy_to(0, &mut values);
        Ok(values)
    }

    /// Waits for all queued work.
    pub fn sync(&self) -> Result<()> {
        let pending = {
            let _turn = take_turn();
            guarded(|| Ok(self.client.sync()))?
        };
        block_on(pending).map_err(describe)
    }

    /// Queues the kernels that `work` launches. Their failures surface at a later read.
    pub fn launch(&self, work: impl FnOnce(&Launcher)) {
        let _turn = take_turn();
        self.count(work);
    }

    fn count(&self, work: impl FnOnce(&Launcher)) -> usize {
        let launcher = Launcher { client: &self.client, launches: Cell::new(0), format: self.format };
        work(&launcher);
        launcher.launches.get()
    }

    /// Records the kernels that `work` launches, without running them.
    pub fn record(&self, work: impl FnOnce(&Launcher)) -> Result<Recording> {
        let _turn = take_turn();
        guarded(|| {
            self.client.graph_prepare()?;
            self.client.start_capture()?;
            // A capture left open would refuse all later work, on the other paths too.
            let launched = catch_unwind(AssertUnwindSafe(|| self.count(work)));
            let graph = self.client.stop_capture();
            launched.map_or_else(|panic| resume_unwind(panic), |_| graph.map(Recording))
        })
    }

    pub fn replay(&self, recording: &Recording) -> Result<()> {
        let _turn = take_turn();
        // SAFETY: a recording's owner drops it before the buffers it uses, and all their work is on this stream.
        guarded(|| unsafe { recording.0.replay() })
    }

    /// Times `work` by the wall clock. Short work is repeated, so that the wait for the device counts for little.
    pub fn time(&self, samples: usize, work: impl Fn(&Launcher)) -> Result<Timing> {
        const SHORTEST: Duration = Duration::from_millis(5);
        const LONGEST: Duration = Duration::from_secs(1);
        const MOST_LAUNCHES: usize = 512;
        let mut launches = 0;
        self.launch(|_| launches = self.count(&work));
        self.sync()?;
        let replay = |recording: &Recording| {
            let start = Instant::now();
            self.replay(recording).and_then(|()| self.sync()).map(|()| start.elapsed())
        };
        let mut repeats = 1;
        let (recording, first) = loop {
            let recording = self.record(|gpu| (0..repeats).for_each(|_| work(gpu)))?;
            let time = replay(&recording)?;
            if time > SHORTEST || 4 * repeats * launches.max(1) > MOST_LAUNCHES {
                break (recording, time);
            }
            repeats *= 4;
        };
        let samples = samples.min(LONGEST.div_duration_f64(first) as usize);
        let mut times = (0..samples).map(|_| replay(&recording)).collect::<Result<Vec<_>>>()?;
        times.sort();
        Ok(Timing { seconds: times.get(samples / 2).unwrap_or(&first).as_secs_f64() / repeats as f64, launches })
    }
}

fn prefix(buffer: &Handle, bytes: usize) -> Handle {
    buffer.clone().offset_end(buffer.size_in_used() - bytes.next_multiple_of(4) as u64)
}
