//! Launches made ready to run any number of times: put in order, with their barriers, and cut into submissions.

use std::collections::HashMap;
use std::hash::Hash;

use wgpu::BufferUses;

use super::launch::{Access, Launch};
use super::{Buffer, Gpu};
use crate::error::Result;

/// Launches without arithmetic to speak of still take time, so a submission is limited in their number too.
const MOST_LAUNCHES: usize = 256;
/// An idle GPU waits while the first submission is encoded, so that one is short. Each next may be twice as long.
const FIRST_LAUNCHES: usize = 16;
/// Each launch's numbers start at a multiple of this many words, which suits any API's bindings.
const NUMBERS_ALIGNMENT: usize = 64;

/// Launches with their buffers and numbers frozen.
pub struct Recording {
    /// Each is a list of waves.
    submissions: Vec<Vec<Wave>>,
}

/// Launches that do not depend on each other. No barrier lies between them, so the GPU may overlap them. In WGSL that
/// holds only for those that write different buffers.
#[derive(Default)]
struct Wave {
    /// wgpu cannot see which buffers an address leads to. It makes the barriers from this list.
    uses: HashMap<wgpu::Buffer, BufferUses>,
    dispatches: Vec<Dispatch>,
}

struct Dispatch {
    pipeline: wgpu::ComputePipeline,
    workgroups: [u32; 3],
    bindings: Bindings,
}

enum Bindings {
    Pushed(Vec<u32>),
    Group(wgpu::BindGroup),
}

/// How launches are arranged.
#[derive(Clone, Copy, Debug)]
pub struct Pace {
    /// The most arithmetic in one submission, which is what a driver's watchdog times.
    pub flops: usize,
    /// Whether independent launches may run side by side.
    pub overlap: bool,
    /// Whether the GPU may have nothing to do until the first submission.
    pub finds_it_idle: bool,
}

/// CubeCL expects the lengths of the buffers after the numbers. No kernel reads them, but they must have room.
fn room(launch: &Launch) -> usize {
    (launch.numbers.len() + 2 * launch.buffers.len() + 4).next_multiple_of(NUMBERS_ALIGNMENT)
}

/// What the buffer of numbers must hold for these launches.
pub fn numbers(launches: &[Launch]) -> Vec<u32> {
    let mut words = Vec::new();
    for launch in launches {
        let end = words.len() + room(launch);
        words.extend(&launch.numbers);
        words.resize(end, 0);
    }
    words
}

/// The earliest wave of each launch: after every earlier launch that it conflicts with.
pub(super) fn waves<Id: Hash + Eq>(launches: impl Iterator<Item = Vec<(Id, Access)>>) -> Vec<usize> {
    // Per buffer, each kind of access so far, and the first wave after the last such.
    let mut earlier = HashMap::<Id, Vec<(Access, usize)>>::new();
    let place = |buffers: Vec<(Id, Access)>| {
        let earliest = |(id, access): &(Id, Access)| {
            earlier.get(id)?.iter().filter(|(other, _)| access.conflicts_with(other)).map(|&(_, free)| free).max()
        };
        let wave = buffers.iter().filter_map(earliest).max().unwrap_or(0);
        for (id, access) in buffers {
            let accesses = earlier.entry(id).or_default();
            match accesses.iter_mut().find(|(other, _)| *other == access) {
                Some((_, free)) => *free = (*free).max(wave + 1),
                None => accesses.push((access, wave + 1)),
            }
        }
        wave
    };
    launches.map(place).collect()
}

impl Recording {
    /// `table` must hold the launches' [`numbers`] whenever the recording runs.
    pub(super) fn new(gpu: &Gpu, launches: &[Launch], table: &Buffer, pace: Pace) -> Result<Self> {
        let pipelines = gpu.pipelines(&Vec::from_iter(launches.iter().map(|launch| &launch.kernel)))?;
        let touched =
            launches.iter().map(|it| it.buffers.iter().map(|(buffer, access)| (&buffer.raw, access.clone())).collect());
        let waves = if pace.overlap { waves(touched) } else { (0..launches.len()).collect() };
        let ends = launches.iter().scan(0, |end, launch| {
            *end += 4 * room(launch) as u64;
            Some(*end)
        });
        let mut order: Vec<_> = waves.into_iter().zip(launches.iter().zip(pipelines).zip(ends)).collect();
        order.sort_by_key(|(wave, _)| *wave);

        let mut submissions: Vec<Vec<Wave>> = Vec::new();
        let mut allowed = if pace.finds_it_idle { FIRST_LAUNCHES } else { MOST_LAUNCHES };
        let (mut flops, mut left, mut last_wave) = (0, 0, None);
        for (wave, ((launch, pipeline), end)) in order {
            if left == 0 || (flops > 0 && flops + launch.flops > pace.flops) {
                submissions.push(Vec::new());
                (flops, left, allowed, last_wave) = (0, allowed, MOST_LAUNCHES.min(2 * allowed), None);
            }
            (flops, left) = (flops + launch.flops, left - 1);
            let submission = submissions.last_mut().expect("the first launch starts one");
            if last_wave.replace(wave) != Some(wave) {
                submission.push(Wave::default());
            }
            let wave = submission.last_mut().expect("a submission starts with one");
            let numbers = end - 4 * room(launch) as u64..end;
            let bindings = match &pipeline.bindings {
                Some(layout) => {
                    Bindings::Group(gpu.opened.faults.guarded(|| bind(gpu, layout, launch, table, numbers))?)
                }
                None => wave.address(launch, table, numbers.start),
            };
            wave.dispatches.push(Dispatch { pipeline: pipeline.raw, workgroups: launch.workgroups, bindings });
        }
        Ok(Self { submissions })
    }

    pub(super) fn submit(&self, gpu: &Gpu) -> Result<()> {
        for waves in &self.submissions {
            gpu.submit(|encoder| {
                let mut pass = encoder.begin_compute_pass(&Default::default());
                waves.iter().for_each(|wave| wave.encode(&mut pass));
            })?;
        }
        Ok(())
    }

    /// The launches in each submission.
    #[cfg(test)]
    pub fn submission_sizes(&self) -> Vec<usize> {
        self.submissions.iter().map(|waves| waves.iter().map(|wave| wave.dispatches.len()).sum()).collect()
    }
}

fn bind(
    gpu: &Gpu,
    layout: &wgpu::BindGroupLayout,
    launch: &Launch,
    table: &Buffer,
    numbers: std::ops::Range<u64>,
) -> wgpu::BindGroup {
    let size = wgpu::BufferSize::new(numbers.end - numbers.start);
    let numbers =
        wgpu::BindingResource::Buffer(wgpu::BufferBinding { buffer: &table.raw, offset: numbers.start, size });
    let resources = launch.buffers.iter().map(|(buffer, _)| buffer.raw.as_entire_binding()).chain([numbers]);
    let entries: Vec<_> =
        (0..).zip(resources).map(|(binding, resource)| wgpu::BindGroupEntry { binding, resource }).collect();
    gpu.opened.device.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout, entries: &entries })
}

impl Wave {
    fn address(&mut self, launch: &Launch, table: &Buffer, offset: u64) -> Bindings {
        for (buffer, is_written) in
            launch.buffers.iter().map(|(buffer, access)| (buffer, access.writes)).chain([(table, false)])
        {
            let usage = self.uses.entry(buffer.raw.clone()).or_insert(BufferUses::STORAGE_READ_ONLY);
            if is_written {
                *usage = BufferUses::STORAGE_READ_WRITE;
            }
        }
        let addresses = launch.buffers.iter().map(|(buffer, _)| buffer.address).chain([table.address + offset]);
        let numbers = &launch.numbers[..launch.kernel.pushed_numbers()];
        Bindings::Pushed(addresses.flat_map(bytemuck::cast::<u64, [u32; 2]>).chain(numbers.iter().copied()).collect())
    }

    fn encode(&self, pass: &mut wgpu::ComputePass) {
        if !self.uses.is_empty() {
            let transitions = self.uses.iter().map(|(buffer, &state)| wgpu::BufferTransition { buffer, state });
            pass.transition_resources(transitions, std::iter::empty());
        }
        for Dispatch { pipeline, workgroups: [x, y, z], bindings } in &self.dispatches {
            pass.set_pipeline(pipeline);
            match bindings {
                Bindings::Pushed(words) => pass.set_immediates(0, bytemuck::cast_slice(words)),
                Bindings::Group(group) => pass.set_bind_group(0, group, &[]),
            }
            pass.dispatch_workgroups(*x, *y, *z);
        }
    }
}
