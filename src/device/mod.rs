//! Choosing, opening and describing what the work runs on: the CPU, or a GPU through wgpu.

mod adapters;
mod choice;
mod description;
mod saved;
mod wgsl;

use std::sync::Arc;

pub use choice::no_gpu_cure;
pub use description::{Api, Description, Kind};
pub use saved::Saved;

use crate::error::Result;
use adapters::Adapter;
use choice::Choice;

/// What `--device` and `--api` ask for.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Request {
    /// `auto`, `gpu`, `cpu`, an index, part of a name, or one of these for each rank with commas between.
    /// Empty means the saved choice, else `auto`.
    pub device: String,
    pub api: Option<Api>,
    /// This process's place among the ranks on its machine. They take the GPUs in turn.
    pub local_rank: Option<usize>,
}

#[derive(Clone)]
pub enum Compute {
    Cpu,
    Gpu(Gpu),
}

/// An opened adapter.
#[derive(Clone)]
pub struct Gpu {
    pub client: cubecl::client::Client,
    /// What the client runs on.
    pub wgpu: Arc<(wgpu::Device, wgpu::Queue)>,
    pub description: Box<Description>,
}

impl std::fmt::Display for Compute {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Cpu => f.write_str("CPU"),
            Self::Gpu(gpu) => gpu.description.fmt(f),
        }
    }
}

/// Names this very executable, since kernels change between builds of one version.
pub fn build_id() -> String {
    let stamp = std::env::current_exe().and_then(std::fs::metadata).map(|file| (file.len(), file.modified().ok()));
    format!("{}-{:016x}", env!("CARGO_PKG_VERSION"), xxhash_rust::xxh3::xxh3_64(format!("{stamp:?}").as_bytes()))
}

/// Opens what `request` asks for, and warns if that is no real GPU though the user may think so.
pub fn open(request: &Request) -> Result<Compute> {
    match choice::choose(request, Saved::load().as_ref(), &adapters::descriptions)? {
        Choice::Cpu => Ok(Compute::Cpu),
        Choice::NoGpu(reason) => {
            tracing::warn!("NO GPU FOUND: running on the CPU, which is many times slower. {reason}");
            Ok(Compute::Cpu)
        }
        Choice::Adapter(listed) => {
            if listed.description.kind == Kind::Software {
                let name = &listed.description.name;
                tracing::warn!("{name} is a software adapter, NOT A GPU: it runs on the CPU, slower than --device cpu");
            }
            let gpu = Adapter::of(&listed).open(listed.description.index)?;
            if gpu.description.api == Api::Dx12 && !gpu.description.f16 {
                tracing::info!("For mixed precision on DX12, put Microsoft's dxcompiler.dll beside yolotrain.exe");
            }
            Ok(Compute::Gpu(gpu))
        }
    }
}

/// Every adapter, with the reason if it cannot be opened. Opening is what tells its abilities.
pub fn list(api: Option<Api>) -> Result<Vec<(Description, Option<String>)>> {
    let listed = choice::list(api, &adapters::descriptions, |_| false)?;
    let describe = |listed: choice::Listed| match Adapter::of(&listed).open(listed.description.index) {
        Ok(gpu) => (*gpu.description, None),
        Err(error) => (listed.description, Some(error.to_string())),
    };
    Ok(listed.into_iter().map(describe).collect())
}

/// The adapter that [`open`] would take, or none for the CPU. Opens nothing.
pub fn resolve(request: &Request) -> Result<Option<Description>> {
    Ok(match choice::choose(request, Saved::load().as_ref(), &adapters::descriptions)? {
        Choice::Adapter(listed) => Some(listed.description),
        Choice::Cpu | Choice::NoGpu(_) => None,
    })
}

/// One adapter for all the tests of a process: a GPU if there is one, else software Vulkan.
#[cfg(test)]
pub fn test_gpu() -> Gpu {
    let listed = choice::list(None, &adapters::descriptions, |_| false).unwrap();
    let Some(best) = listed.iter().min_by_key(|listed| listed.description.kind) else {
        crate::support::lacking("a GPU or a software adapter")
    };
    Adapter::of(best).open(best.description.index).unwrap()
}
