//! The one ordered line of work to a GPU, in one number format: buffers, launches and replays.

use std::time::{Duration, Instant};

use super::launch::Launch;
use super::recording::{self, Pace};
use super::{Buffer, Format, Gpu, Launcher, Recording, lock};
use crate::error::Result;

#[derive(Clone)]
pub struct Queue {
    pub gpu: Gpu,
    pub format: Format,
    pace: Pace,
}

/// The median time of some work, and the kernels that it launches.
#[derive(Clone, Copy, Debug)]
pub struct Timing {
    pub seconds: f64,
    /// The shortest time, which other programs' work disturbs least.
    pub fastest: f64,
    pub launches: usize,
}

impl Queue {
    /// No submission does more than `flops` of arithmetic, unless one workgroup row of a product does.
    pub fn new(gpu: &Gpu, format: Format, flops: usize) -> Self {
        Self { gpu: gpu.clone(), format, pace: Pace { flops: flops.max(1), overlap: true, finds_it_idle: true } }
    }

    /// The same queue, on which every launch waits for the one before.
    pub fn in_order(&self) -> Self {
        Self { pace: Pace { overlap: false, ..self.pace }, ..self.clone() }
    }

    /// The same queue, for work that always follows other work.
    pub fn following(&self) -> Self {
        Self { pace: Pace { finds_it_idle: false, ..self.pace }, ..self.clone() }
    }

    /// A buffer with any contents.
    pub fn allocate(&self, bytes: usize) -> Result<Buffer> {
        self.gpu.allocate(bytes)
    }

    /// Waits for all queued work. Dropped buffers then go back to the driver.
    pub fn sync(&self) -> Result<()> {
        self.gpu.wait_for(self.gpu.submit(|_| ())?)
    }

    /// Waits for all queued work without sleeping, as far as that is short. Waking up can take a millisecond.
    fn spin(&self) -> Result<()> {
        const LONGEST: Duration = Duration::from_millis(100);
        let began = Instant::now();
        while began.elapsed() < LONGEST {
            if self.gpu.poll(wgpu::PollType::Poll)?.is_queue_empty() {
                return Ok(());
            }
            std::thread::yield_now();
        }
        self.sync()
    }

    fn collect(&self, work: impl FnOnce(&Launcher)) -> Vec<Launch> {
        let (format, binds) = (self.format, self.gpu.spirv.is_none());
        let launcher = Launcher { format, most_flops: self.pace.flops, binds, launches: Default::default() };
        work(&launcher);
        let mut launches = launcher.launches.into_inner();
        launches.retain(|launch| !launch.workgroups.contains(&0));
        launches
    }

    /// Compiles the kernels that `work` launches, side by side, and runs none.
    pub fn compile(&self, work: impl FnOnce(&Launcher)) -> Result<()> {
        self.compile_launches(&self.collect(work))
    }

    fn compile_launches(&self, launches: &[Launch]) -> Result<()> {
        self.gpu.pipelines(&Vec::from_iter(launches.iter().map(|launch| &launch.kernel))).map(drop)
    }

    /// Queues the kernels that `work` launches.
    pub fn launch(&self, work: impl FnOnce(&Launcher)) -> Result<()> {
        let launches = self.collect(work);
        // Before the lock, so that other threads' launches need not wait for a compiler.
        self.compile_launches(&launches)?;
        let numbers = recording::numbers(&launches);
        let mut table = lock(&self.gpu.opened.numbers);
        let table = match table.take().filter(|table| table.size() >= 4 * numbers.len()) {
            Some(large_enough) => table.insert(large_enough),
            None => table.insert(self.allocate((4 * numbers.len()).next_power_of_two().max(1 << 18))?),
        };
        self.write(table, &numbers)?;
        Recording::new(&self.gpu, &launches, table, self.pace)?.submit(&self.gpu)
    }

    /// Records the kernels that `work` launches, without running them.
    pub fn record(&self, work: impl FnOnce(&Launcher)) -> Result<Recording> {
        let launches = self.collect(work);
        Recording::new(&self.gpu, &launches, &self.upload(&recording::numbers(&launches))?, self.pace)
    }

    pub fn replay(&self, recording: &Recording) -> Result<()> {
        recording.submit(&self.gpu)
    }

    /// A line for each launch of `work`: its kernel, its size and its numbers.
    pub fn describe(&self, work: impl FnOnce(&Launcher)) -> Vec<String> {
        let line =
            |it: &Launch| format!("{} {:?}x{} {:?}", it.kernel.name, it.workgroups, it.kernel.threads, it.numbers);
        self.collect(work).iter().map(line).collect()
    }

    /// Repeats `work` until the GPU is at its full clock, which it lowers while it waits for a compiler or the CPU.
    pub fn warm_up(&self, work: impl Fn(&Launcher)) -> Result<()> {
        /// An idle H200 falls to a sixth of its clock, and is back after 0.4 s of work.
        const WARM_UP: Duration = Duration::from_millis(500);
        self.compile(&work)?;
        let began = Instant::now();
        while !self.gpu.is_software() && began.elapsed() < WARM_UP {
            self.time(3, &work)?;
        }
        Ok(())
    }

    /// Times `work` by the wall clock. Short work is repeated, so that the wait for the device counts for little.
    pub fn time(&self, samples: usize, work: impl Fn(&Launcher)) -> Result<Timing> {
        const SHORTEST: Duration = Duration::from_millis(5);
        const LONGEST: Duration = Duration::from_secs(1);
        const MOST_LAUNCHES: usize = 512;
        let launches = self.collect(&work).len();
        self.launch(&work)?;
        self.sync()?;
        let replay = |recording: &Recording| {
            let start = Instant::now();
            self.replay(recording).and_then(|()| self.spin()).map(|()| start.elapsed())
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
        let seconds = |rank: usize| times.get(rank).unwrap_or(&first).as_secs_f64() / repeats as f64;
        Ok(Timing { seconds: seconds(samples / 2), fastest: seconds(0), launches })
    }
}
