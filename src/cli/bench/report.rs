//! What `bench` prints, as a table or as JSON.

use std::fmt;

use serde::Serialize;

use crate::compute::Verdict;
use crate::gpu::kernel::check::Difference;
use crate::gpu::tiling::{Pass, Product};
use crate::gpu::{Cost, Layer, Search};
use crate::report::memory;

#[derive(Default, Serialize)]
pub struct Report {
    pub model: String,
    pub batch_size: usize,
    pub imgsz: usize,
    pub device: Option<String>,
    pub kernels: Option<String>,
    pub step: Option<StepLine>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub burn_step_ms: Option<f64>,
    pub phases: Vec<Line>,
    pub layers: Vec<LayerLine>,
    pub tuning: Vec<TunedLine>,
    pub data: Option<String>,
    pub loader: Option<Rate>,
    pub cached_loader: Option<Rate>,
    pub cpu_inference: Option<Rate>,
}

/// A comparison with the plain twin.
#[derive(Clone, Copy, Serialize)]
pub struct Check {
    passed: bool,
    error: f64,
}

#[derive(Serialize)]
pub struct Line {
    name: String,
    ms: f64,
    launches: usize,
    tflops: f64,
    gb_per_second: f64,
    #[serde(flatten)]
    check: Check,
}

#[derive(Serialize)]
pub struct StepLine {
    #[serde(flatten)]
    pub line: Line,
    /// With the upload of each batch and an update after it.
    pub images_per_second: f64,
    pub memory_bytes: u64,
    pub bytes_moved: usize,
    /// How often an activation may be computed instead of stored.
    pub repeats: usize,
}

#[derive(Serialize)]
pub struct LayerLine {
    #[serde(flatten)]
    line: Line,
    count: usize,
    tile: String,
}

#[derive(Serialize)]
pub struct TunedLine {
    name: String,
    /// Each tile with its milliseconds, fastest first.
    trials: Vec<(String, f64)>,
}

#[derive(Serialize)]
pub struct Rate {
    pub images_per_second: f64,
    pub threads: usize,
    #[serde(flatten)]
    pub check: Option<Check>,
}

impl From<Difference> for Check {
    fn from(difference: Difference) -> Self {
        Self { passed: difference.passed(), error: difference.error }
    }
}

impl From<&Verdict> for Check {
    fn from(verdict: &Verdict) -> Self {
        Self { passed: verdict.passed(), error: verdict.error }
    }
}

impl Line {
    pub fn new(name: impl Into<String>, cost: Cost, check: Check) -> Self {
        let Cost { seconds, launches, flops, bytes } = cost;
        let (tflops, gb_per_second) = (flops as f64 / seconds / 1e12, bytes as f64 / seconds / 1e9);
        Self { name: name.into(), ms: 1e3 * seconds, launches, tflops, gb_per_second, check }
    }
}

/// Such as `forward 3x3/2 64>128 80x80`: kernel, stride, channels and the output's size.
fn name(Product { pass, filter, grid }: Product) -> String {
    let pass = match pass {
        Pass::Forward => "forward",
        Pass::DataGradient => "data",
        Pass::WeightGradient => "weights",
    };
    let (kernel, stride) = (filter.kernel, filter.stride);
    format!("{pass} {kernel}x{kernel}/{stride} {}>{} {}x{}", filter.inputs, filter.outputs, grid.width, grid.height)
}

impl LayerLine {
    pub fn of(layer: &Layer) -> Self {
        let line = Line::new(name(layer.product), layer.cost, layer.difference.into());
        Self { line, count: layer.count, tile: layer.tile.to_string() }
    }
}

impl TunedLine {
    pub fn of(search: &Search) -> Self {
        let trials = search.trials.iter().map(|(tile, seconds)| (tile.to_string(), 1e3 * seconds));
        Self { name: name(search.product), trials: trials.collect() }
    }
}

impl Report {
    pub fn new(model: String, batch_size: usize, imgsz: usize) -> Self {
        Self { model, batch_size, imgsz, ..Self::default() }
    }

    pub fn passed(&self) -> bool {
        let lines =
            self.layers.iter().map(|it| &it.line).chain(&self.phases).chain(self.step.iter().map(|it| &it.line));
        lines.map(|line| line.check).chain(self.cpu_inference.as_ref().and_then(|it| it.check)).all(|it| it.passed)
    }
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:.1e}", if self.passed { "PASS" } else { "FAIL" }, self.error)
    }
}

impl fmt::Display for Line {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, ms, launches, tflops, gb_per_second, check } = self;
        write!(f, "{name:<32}{ms:>10.3}{launches:>10}{tflops:>9.1}{gb_per_second:>8.0}  {check}")
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}, batch {}, {} px", self.model, self.batch_size, self.imgsz)?;
        if let (Some(device), Some(kernels)) = (&self.device, &self.kernels) {
            writeln!(f, "{device}: {kernels}")?;
        }
        let heading = |f: &mut fmt::Formatter<'_>, title: &str| {
            writeln!(f, "\n{title:<32}{:>10}{:>10}{:>9}{:>8}  largest error", "ms", "launches", "TFLOP/s", "GB/s")
        };
        if !self.layers.is_empty() {
            heading(f, "Convolutions")?;
            self.layers.iter().try_for_each(|it| writeln!(f, "{}  {} of tile {}", it.line, it.count, it.tile))?;
            heading(f, "Phases")?;
            self.phases.iter().try_for_each(|phase| writeln!(f, "{phase}"))?;
        }
        if let Some(StepLine { line, images_per_second, memory_bytes, bytes_moved, repeats }) = &self.step {
            heading(f, "Step")?;
            writeln!(f, "{line}\n\nWith uploads and updates: {images_per_second:.1} images/s")?;
            writeln!(f, "GPU memory: {}", memory(*memory_bytes))?;
            let gigabytes = *bytes_moved as f64 / 1e9;
            writeln!(
                f,
                "A step moves {gigabytes:.2} GB, and computes an activation up to {repeats} times to avoid storing it"
            )?;
        }
        if let Some(ms) = self.burn_step_ms {
            writeln!(f, "\nBaseline: Burn's own kernels take {ms:.1} ms a step, in f32")?;
        }
        let loader = format!("Loader on {}", self.data.as_deref().unwrap_or_default());
        let cached = ("Loader, once images are cached", &self.cached_loader);
        for (title, rate) in [(&*loader, &self.loader), cached, ("CPU inference", &self.cpu_inference)] {
            if let Some(Rate { images_per_second, threads, check }) = rate {
                let check = check.map(|check| format!("  {check}")).unwrap_or_default();
                writeln!(f, "{title}: {images_per_second:.1} images/s on {threads} threads{check}")?;
            }
        }
        Ok(())
    }
}
