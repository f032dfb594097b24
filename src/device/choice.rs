//! The rules by which a request picks an adapter, and what to say when there is none.

use super::{Api, Description, Find, Kind, Request, Saved};
use crate::error::{Error, Result};

#[derive(Clone, Debug, PartialEq)]
pub struct Listed {
    pub description: Description,
    /// Its place in its API's own order.
    pub position: usize,
}

#[derive(Debug, PartialEq)]
pub enum Choice {
    Cpu,
    /// The CPU, for want of a GPU. Holds the likely cure.
    NoGpu(String),
    Adapter(Listed),
}

/// Numbers the adapters: GPUs first, by API and then by kind, and software last. Later APIs are left unstarted
/// once `enough` accepts a GPU, which changes no GPU's number.
pub fn list(api: Option<Api>, find: Find, enough: impl Fn(&Description) -> bool) -> Result<Vec<Listed>> {
    if let Some(api) = api.filter(|api| !Api::NATIVE.contains(api)) {
        let native: Vec<_> = Api::NATIVE.iter().map(|api| api.to_string().to_lowercase()).collect();
        let native = native.join(" or ");
        return Err(Error::input(format!("--api: {api} does not exist on this system; use {native}, or leave it out")));
    }
    Ok(list_from(api.as_ref().map_or(Api::NATIVE, std::slice::from_ref), find, enough))
}

fn list_from(apis: &[Api], find: Find, enough: impl Fn(&Description) -> bool) -> Vec<Listed> {
    let mut all: Vec<Listed> = Vec::new();
    for &api in apis {
        let found = find(api).into_iter().enumerate();
        let mut found: Vec<_> = found.map(|(position, description)| Listed { description, position }).collect();
        found.sort_by_key(|listed| listed.description.kind);
        all.extend(found);
        all.sort_by_key(|listed| !listed.is_gpu());
        for (index, listed) in all.iter_mut().enumerate() {
            listed.description.index = index;
        }
        if all.iter().any(|listed| listed.is_gpu() && enough(&listed.description)) {
            break;
        }
    }
    all
}

impl Listed {
    fn is_gpu(&self) -> bool {
        self.description.kind != Kind::Software
    }
}

pub fn choose(request: &Request, saved: Option<&Saved>, find: Find) -> Result<Choice> {
    choose_from(request, saved, &|enough| list(request.api, find, enough))
}

/// Lists adapters, as far as it takes to meet one that the argument accepts.
type Search<'a> = &'a dyn Fn(&dyn Fn(&Description) -> bool) -> Result<Vec<Listed>>;

fn choose_from(request: &Request, saved: Option<&Saved>, search: Search) -> Result<Choice> {
    let rank = request.local_rank.unwrap_or(0);
    let wanted = this_ranks_part(request)?.to_lowercase();
    // Ranks that all followed one saved choice would crowd onto one GPU.
    if let Some(saved) = saved.filter(|_| wanted.is_empty() && request.local_rank.is_none()) {
        match follow(saved, request, search)? {
            Some(choice) => return Ok(choice),
            None => tracing::warn!(
                "the saved device, {}, is not here; choosing as `auto` does. `yolotrain devices --use auto` forgets it",
                saved.name
            ),
        }
    }
    // YOLOv5's command lines say `cuda:0` and `mps`.
    let wanted = wanted.strip_prefix("cuda:").unwrap_or(&wanted);
    match wanted {
        "cpu" => Ok(Choice::Cpu),
        "" | "auto" | "gpu" | "cuda" | "mps" => {
            let all = search(&|adapter| adapter.kind == Kind::Discrete)?;
            match take_turn(all.iter().filter(|listed| listed.is_gpu()), rank) {
                Some(choice) => Ok(choice),
                None if matches!(wanted, "" | "auto") => Ok(Choice::NoGpu(why_no_gpu(&all))),
                None => Err(Error::input(format!(
                    "--device {wanted}: no GPU found. {} Or use --device cpu.",
                    why_no_gpu(&all)
                ))),
            }
        }
        _ => {
            // A card's number, such as 4090, is part of its name.
            let index = wanted.parse::<usize>().ok().filter(|_| wanted.len() < 3);
            let fits = |adapter: &Description| match index {
                Some(index) => adapter.index == index,
                None => format!("{} {}", adapter.vendor, adapter.name).to_lowercase().contains(wanted),
            };
            let all = search(&fits)?;
            take_turn(all.iter().filter(|listed| fits(&listed.description)), rank).ok_or_else(|| unknown(wanted, &all))
        }
    }
}

fn this_ranks_part(request: &Request) -> Result<&str> {
    let parts: Vec<_> = request.device.split(',').map(str::trim).filter(|part| !part.is_empty()).collect();
    match (parts.as_slice(), request.local_rank) {
        ([], _) => Ok(""),
        ([only], _) => Ok(only),
        (_, Some(rank)) => Ok(parts[rank % parts.len()]),
        ([first, ..], None) => Err(Error::input(format!(
            "--device {}: this command runs on one device; name one, as in --device {first}",
            request.device
        ))),
    }
}

fn follow(saved: &Saved, request: &Request, search: Search) -> Result<Option<Choice>> {
    if saved.name == "cpu" {
        tracing::warn!("running on the CPU, as saved by `yolotrain devices --use cpu`; `--use auto` undoes that");
        return Ok(Some(Choice::Cpu));
    }
    let fits = |adapter: &Description| adapter.name == saved.name && Some(adapter.api) == request.api.or(saved.api);
    let twins = search(&fits)?.into_iter().filter(|listed| fits(&listed.description));
    Ok(twins.min_by_key(|listed| Some(listed.description.index) != saved.index).map(Choice::Adapter))
}

/// Ranks take turns among the candidates of the best kind on one API, since another API shows the same cards again.
fn take_turn<'a>(candidates: impl Iterator<Item = &'a Listed> + Clone, rank: usize) -> Option<Choice> {
    let best = &candidates.clone().min_by_key(|listed| listed.description.kind)?.description;
    let peers: Vec<_> =
        candidates.filter(|it| (it.description.kind, it.description.api) == (best.kind, best.api)).collect();
    Some(Choice::Adapter(peers[rank % peers.len()].clone()))
}

fn unknown(wanted: &str, all: &[Listed]) -> Error {
    let mut message = format!("--device {wanted}: no such device. Use auto, gpu, or one of these by index or name:");
    for Listed { description, .. } in all {
        message += &format!("\n  {}: {description}", description.index);
    }
    message += "\n  cpu";
    if !all.iter().any(Listed::is_gpu) {
        message += &format!("\nNo GPU was found. {}", no_gpu_cure());
    }
    Error::input(message)
}

fn why_no_gpu(all: &[Listed]) -> String {
    match all.first() {
        Some(Listed { description: Description { name, .. }, .. }) => {
            format!("{name} is a software adapter, which is used only when named. {}", no_gpu_cure())
        }
        None => no_gpu_cure().into(),
    }
}

/// The likely reason that this machine shows no GPU, as sentences.
pub fn no_gpu_cure() -> &'static str {
    let kernel = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    if cfg!(windows) {
        "Install the current driver from your GPU's maker (AMD, Intel or NVIDIA); the one that Windows brings may \
         lack Vulkan and DX12. In a virtual machine, pass the GPU through."
    } else if cfg!(target_os = "macos") {
        "Metal shows no GPU, which is usual only in a virtual machine."
    } else if kernel.to_lowercase().contains("microsoft") {
        "This is WSL2, which has no conformant Vulkan driver for the GPU: use the Windows build of yolotrain."
    } else {
        "Install the Vulkan loader (libvulkan1) and your GPU's Vulkan driver (mesa-vulkan-drivers for AMD and Intel, \
         NVIDIA's own driver for NVIDIA), and check them with `vulkaninfo --summary`. A container needs the GPU and \
         its graphics libraries passed in. Under WSL2, use the Windows build."
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    /// A Windows machine whose adapters appear as given on Vulkan and on DX12.
    struct Machine {
        adapters: [Vec<(&'static str, Kind)>; 2],
        saved: Option<Saved>,
        started_dx12: Cell<bool>,
    }

    impl Machine {
        fn new(vulkan: &[(&'static str, Kind)], dx12: &[(&'static str, Kind)]) -> Self {
            Self { adapters: [vulkan.into(), dx12.into()], saved: None, started_dx12: Cell::new(false) }
        }

        fn choose(&self, device: &str, local_rank: Option<usize>) -> Result<Choice> {
            let find = |api: Api| {
                self.started_dx12.set(api == Api::Dx12);
                let info = wgpu::AdapterInfo::new(wgpu::DeviceType::Other, wgpu::Backend::Vulkan);
                let describe = |&(name, kind): &(&str, Kind)| Description {
                    name: name.into(),
                    kind,
                    ..Description::new(&info, api)
                };
                self.adapters[api as usize].iter().map(describe).collect()
            };
            let request = Request { device: device.into(), api: None, local_rank };
            choose_from(&request, self.saved.as_ref(), &|enough| {
                Ok(list_from(&[Api::Vulkan, Api::Dx12], &find, enough))
            })
        }

        fn adapter(&self, device: &str, local_rank: Option<usize>) -> Description {
            match self.choose(device, local_rank).unwrap() {
                Choice::Adapter(listed) => listed.description,
                other => panic!("{device} gave {other:?}"),
            }
        }

        fn takes(&self, device: &str) -> String {
            let Description { index, name, api, .. } = self.adapter(device, None);
            format!("{index} {name} {api}")
        }
    }

    const IRIS: (&str, Kind) = ("Iris Xe", Kind::Integrated);
    const RADEON: (&str, Kind) = ("Radeon RX 6600", Kind::Discrete);
    const LLVMPIPE: (&str, Kind) = ("llvmpipe", Kind::Software);

    #[test]
    fn auto_prefers_a_discrete_gpu_and_starts_dx12_only_to_look_for_one() {
        let laptop = Machine::new(&[LLVMPIPE, IRIS, RADEON], &[IRIS, RADEON]);
        assert_eq!(laptop.takes("auto"), "0 Radeon RX 6600 Vulkan");
        assert!(!laptop.started_dx12.get());
        assert_eq!(Machine::new(&[IRIS], &[IRIS, RADEON]).takes("auto"), "1 Radeon RX 6600 DX12");
        assert_eq!(Machine::new(&[IRIS], &[IRIS]).takes("gpu"), "0 Iris Xe Vulkan");
    }

    #[test]
    fn a_device_is_named_by_index_or_by_part_of_its_name() {
        let laptop = Machine::new(&[LLVMPIPE, IRIS, RADEON], &[IRIS, RADEON]);
        for device in ["1", "IRIS", "cuda:1", " 1, "] {
            assert_eq!(laptop.takes(device), "1 Iris Xe Vulkan");
        }
        assert_eq!(laptop.takes("6600"), "0 Radeon RX 6600 Vulkan");
        assert_eq!(laptop.takes("2"), "2 Radeon RX 6600 DX12");
        assert_eq!(laptop.takes("llvm"), "4 llvmpipe Vulkan");
        let message = laptop.choose("6", None).unwrap_err().to_string();
        assert!(message.contains("3: Iris Xe") && message.contains("4: llvmpipe"), "{message}");
    }

    #[test]
    fn a_software_adapter_is_taken_only_when_named() {
        let server = Machine::new(&[LLVMPIPE], &[]);
        assert!(matches!(server.choose("auto", None), Ok(Choice::NoGpu(_))));
        assert_eq!(server.choose("gpu", None).unwrap_err().exit_code(), 2);
        assert_eq!(server.takes("llvmpipe"), "0 llvmpipe Vulkan");
    }

    #[test]
    fn ranks_take_the_best_gpus_in_turn() {
        let node = Machine::new(&[RADEON, IRIS, RADEON], &[RADEON, RADEON]);
        assert_eq!([0, 1, 2].map(|rank| node.adapter("auto", Some(rank)).index), [0, 1, 0]);
        assert_eq!([0, 1].map(|rank| node.adapter("2,0", Some(rank)).index), [2, 0]);
        assert!(node.choose("0,1", None).is_err());
    }

    #[test]
    fn the_saved_choice_follows_its_card_and_yields_to_a_flag() {
        let saved = Some(Saved::of(Some(&Machine::new(&[IRIS], &[]).adapter("0", None))));
        let upgraded = Machine { saved: saved.clone(), ..Machine::new(&[RADEON, IRIS], &[]) };
        assert_eq!(upgraded.takes(""), "1 Iris Xe Vulkan");
        assert_eq!(upgraded.takes("auto"), "0 Radeon RX 6600 Vulkan");
        assert_eq!(Machine { saved, ..Machine::new(&[RADEON], &[]) }.takes(""), "0 Radeon RX 6600 Vulkan");
    }
}
