//! The check that a GPU computes what the CPU does, before a model trains on it. A pass is remembered for the
//! device, its driver, this build, the tuned tiles, the kernel path and the graph.

mod examination;
#[cfg(test)]
mod tests;
mod trial;

use std::panic::AssertUnwindSafe;
use std::path::Path;
use std::sync::{LazyLock, OnceLock};

pub use examination::{Finding, Measured, examine};
pub use trial::{Trial, Verdict, synthetic_batch};

use crate::device::{self, Gpu};
use crate::error::{Error, ErrorKind, Result};
use crate::gpu;
use crate::types::engine::Engine;
use crate::types::folders;
use crate::types::graph::Graph;

/// The first of `paths` on which this model's kernels agree with the CPU. Warns of each one that does not.
pub fn first_sound_path(gpu: &Gpu, paths: &[gpu::Path], graph: &Graph) -> Result<gpu::Path> {
    let start = |path, trial: &Trial| gpu::trainer(gpu, path, graph, &trial.state, &trial.settings);
    let tunings: Vec<_> = gpu::paths(gpu, true, true).into_iter().map(|path| gpu::tuning_id(gpu, path)).collect();
    let device = format!("{} {} {tunings:x?}", gpu.description.fingerprint(), device::build_id());
    let memory = Memory { folder: &folders::cache_dir().join("verified"), device: &device };
    first_passing(paths, graph, &memory, &start)?.ok_or_else(|| {
        Error::failed(format!(
            "{} does not compute this model correctly in any precision, so training will not start on it; update its \
             driver, try another --api or --device, and report what `yolotrain doctor` prints",
            gpu.description
        ))
    })
}

/// Passed checks, as one file each.
struct Memory<'a> {
    folder: &'a Path,
    device: &'a str,
}

type Start<'a> = &'a dyn Fn(gpu::Path, &Trial) -> Result<Box<dyn Engine>>;

fn first_passing(paths: &[gpu::Path], graph: &Graph, memory: &Memory, start: Start) -> Result<Option<gpu::Path>> {
    let trial = LazyLock::new(|| Trial::new(graph));
    let on_cpu = OnceLock::new();
    let expected = || on_cpu.get_or_init(|| trial.run(&mut *trial.cpu_engine()?)).as_ref().map_err(Error::clone);
    for &path in paths {
        let key = xxhash_rust::xxh3::xxh3_128(format!("{} {path:?} {graph:?}", memory.device).as_bytes());
        let record = memory.folder.join(format!("{key:032x}"));
        if record.is_file() {
            return Ok(Some(path));
        }
        tracing::info!("Checking this model's kernels against the CPU, once per device and driver: {path}");
        // The CPU takes its step while the kernels compile.
        let found = std::thread::scope(|scope| {
            scope.spawn(expected);
            guarded(|| trial.run(&mut *start(path, &trial)?))
        });
        let expected = expected()?;
        match found.map(|found| trial.compare(expected, &found, path.mixed)) {
            Ok(verdict) if verdict.passed() => {
                tracing::debug!("{path}: {verdict}");
                // Failing to remember only means checking again next time.
                let _ = std::fs::create_dir_all(memory.folder).and_then(|()| std::fs::write(record, memory.device));
                return Ok(Some(path));
            }
            Ok(verdict) => tracing::warn!("not using {path}: it differs from the CPU; {verdict}"),
            Err(error) if error.kind() == ErrorKind::Failed => tracing::warn!("not using {path}: {error}"),
            Err(error) => {
                let cure = match error.kind() {
                    ErrorKind::OutOfMemory => "close programs that fill its memory, or take a smaller model",
                    _ => "update its driver, or try --no-matrix and --no-amp",
                };
                return Err(Error::new(error.kind(), format!("while checking {path}: {error}; {cure}")));
            }
        }
    }
    Ok(None)
}

/// Turns a panic into an error, since wgpu reports some faults of a driver that way.
fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    std::panic::catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(Error::failed("its kernels crashed")))
}
