//! Finding, choosing and describing GPUs, through wgpu. Nothing here runs a kernel.

mod adapters;
mod burn;
mod choice;
mod description;
pub mod profile;
mod saved;
mod target;
#[cfg(not(target_os = "macos"))]
pub mod vulkan;

pub use choice::no_gpu_cure;
pub use description::{Api, Description, Kind};
pub use profile::{MatrixUnits, Profile, Vendor};
pub use saved::Saved;
pub use target::{Address, Spirv, Target};

use crate::error::{Error, Result};
use choice::{Choice, Listed};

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

/// The adapters of an API, in its order.
pub type Find<'a> = &'a dyn Fn(Api) -> Vec<Description>;

/// Starts the API in this process, which loads its drivers.
pub fn find(api: Api) -> Vec<Description> {
    adapters::descriptions(api)
}

/// `YOLOTRAIN_WGSL=1` makes a Vulkan adapter run the shaders that DX12 runs, within DX12's limits.
fn wgsl_is_forced() -> bool {
    std::env::var_os("YOLOTRAIN_WGSL").is_some_and(|value| !value.is_empty() && value != "0")
}

/// The value of an environment variable, unless it is unset or empty. `choices` names those that `parse` takes.
fn setting<T>(name: &str, choices: &str, parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>> {
    match std::env::var_os(name).unwrap_or_default().to_string_lossy().trim() {
        "" => Ok(None),
        text => parse(text)
            .map(Some)
            .ok_or_else(|| Error::input(format!("{name} is `{text}`; set it to {choices}, or unset it"))),
    }
}

fn packed_f16() -> Result<Option<bool>> {
    setting("YOLOTRAIN_PACKED_F16", "0 or 1", |text| matches!(text, "0" | "1").then_some(text == "1"))
}

fn repeats() -> Result<Option<usize>> {
    setting("YOLOTRAIN_REPEATS", "a whole number from 0 to 255", |text| text.parse::<u8>().ok().map(usize::from))
}

fn target(listed: &Listed) -> Result<Target> {
    let address = Address { api: listed.description.api, position: listed.position, wgsl: wgsl_is_forced() };
    let mut target = Target::at(address)?;
    target.description.index = listed.description.index;
    Ok(target)
}

/// The GPU that `request` asks for, or none for the CPU. Warns if that is no real GPU though the user may think so.
pub fn select(request: &Request, find: Find) -> Result<Option<Target>> {
    match choice::choose(request, Saved::load().as_ref(), find)? {
        Choice::Cpu => Ok(None),
        Choice::NoGpu(reason) => {
            tracing::warn!("NO GPU FOUND: running on the CPU, which is many times slower. {reason}");
            Ok(None)
        }
        Choice::Adapter(listed) => {
            if listed.description.kind == Kind::Software {
                let name = &listed.description.name;
                tracing::warn!("{name} is a software adapter, NOT A GPU: it runs on the CPU, slower than --device cpu");
            }
            target(&listed).map(Some)
        }
    }
}

/// The adapter that [`select`] would take, without its warnings.
pub fn resolve(request: &Request, find: Find) -> Result<Option<Description>> {
    Ok(match choice::choose(request, Saved::load().as_ref(), find)? {
        Choice::Adapter(listed) => Some(listed.description),
        Choice::Cpu | Choice::NoGpu(_) => None,
    })
}

/// Every adapter.
pub fn list(api: Option<Api>, find: Find) -> Result<Vec<Target>> {
    choice::list(api, find, |_| false)?.iter().map(target).collect()
}

/// `first`, then the other ways to reach its card: WGSL, and unless `--api` named one, the system's other API. That
/// API is started only when the iterator gets there.
pub fn ways_to<'a>(first: &'a Target, api: Option<Api>, find: Find<'a>) -> impl Iterator<Item = Target> + 'a {
    let wgsl = first.spirv.and_then(|_| Target::at(Address { wgsl: true, ..first.address }).ok());
    let same_model = move |api: Api| {
        let all =
            (0..find(api).len()).filter_map(move |position| Target::at(Address { api, position, wgsl: false }).ok());
        all.filter(|target| target.model() == first.model())
    };
    let others = Api::NATIVE.iter().filter(move |&&other| api.is_none() && other != first.address.api);
    let others = others.filter_map(move |&other| {
        let earlier = same_model(first.address.api).filter(|twin| twin.address.position < first.address.position);
        same_model(other).nth(earlier.count())
    });
    std::iter::once(first.clone()).chain(wgsl).chain(others)
}

/// One adapter for all the tests of a process: that of `YOLOTRAIN_TEST_DEVICE` and `YOLOTRAIN_TEST_API`, which take what
/// `--device` and `--api` take, else a GPU, else a software adapter.
#[cfg(test)]
pub fn test_target() -> Option<Target> {
    let api = std::env::var("YOLOTRAIN_TEST_API").ok().map(|name| clap::ValueEnum::from_str(&name, true).unwrap());
    match std::env::var("YOLOTRAIN_TEST_DEVICE") {
        Ok(device) => select(&Request { device, api, local_rank: None }, &find).unwrap(),
        Err(_) => list(api, &find).unwrap().into_iter().min_by_key(|target| target.profile.kind),
    }
}
