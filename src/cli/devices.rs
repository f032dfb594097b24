//! The `devices` subcommand, and the flags by which every other one chooses a device.

use serde_json::json;

use super::stdout::{self, say};
use crate::compute::{self, Compute, find};
use crate::device::{self, Api, Description, Kind, Request, Saved};
use crate::error::Result;
use crate::gpu::Gpu;

/// `--device` and `--api`.
#[derive(clap::Args, Clone, Debug, Default)]
pub struct DeviceFlags {
    /// auto, gpu, cpu, or an index or part of a name from `yolotrain devices` [default: the saved choice, else auto]
    #[arg(long)]
    pub device: Option<String>,
    /// The graphics API [default: the best that reaches the GPU]
    #[arg(long, value_enum, ignore_case = true)]
    pub api: Option<Api>,
}

impl DeviceFlags {
    pub fn request(&self) -> Request {
        Request { device: self.device.clone().unwrap_or_default(), api: self.api, local_rank: None }
    }

    pub fn open(&self) -> Result<Compute> {
        Compute::open(&self.request())
    }
}

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Save this device for runs without --device: an index, part of a name or cpu. `auto` forgets the choice
    #[arg(long = "use", value_name = "DEVICE")]
    choice: Option<String>,
    /// Forget what was found out about every GPU: failed and passed checks, timings and resets
    #[arg(long)]
    forget: bool,
    /// List only the adapters of this graphics API
    #[arg(long, value_enum, ignore_case = true)]
    api: Option<Api>,
}

pub fn run(args: Args) -> Result<()> {
    let request = |device: &str| Request { device: device.into(), api: args.api, local_rank: None };
    if let Some(choice) = &args.choice {
        remember(&request(choice.trim()))?;
    }
    if args.forget {
        compute::forget()?;
        tracing::info!("Each GPU will be timed and checked again when it is next used");
    }
    let opened =
        |target: device::Target| (target.description.clone(), Gpu::open(&target).err().map(|it| it.to_string()));
    let adapters: Vec<_> = device::list(args.api, &find)?.into_iter().map(opened).collect();
    let auto = device::resolve(&request("auto"), &find)?;
    let saved = Saved::load();
    if args.json {
        let is_auto = |adapter: &Description| auto.as_ref().is_some_and(|auto| auto.index == adapter.index);
        let entry = |(adapter, error): &(Description, Option<String>)| {
            let mut entry = json!(adapter);
            entry["auto"] = json!(is_auto(adapter));
            entry["error"] = json!(error);
            entry
        };
        let devices: Vec<_> = adapters.iter().map(entry).collect();
        let saved = saved.map(|saved| json!({"name": saved.name, "api": saved.api}));
        return stdout::json(&json!({"devices": devices, "auto": auto.map(|auto| auto.index), "saved": saved}));
    }
    if !adapters.is_empty() {
        say!("{}", table(adapters.iter().map(|(adapter, _)| adapter)));
    }
    for error in adapters.iter().filter_map(|(_, error)| error.as_ref()) {
        say!("{error}");
    }
    if adapters.iter().any(|(adapter, _)| adapter.kind == Kind::Software) {
        say!("A software adapter is not a GPU: it runs on the CPU, and is used only when named.");
    }
    match auto {
        Some(auto) => say!("auto takes {}: {}", auto.index, auto.name),
        None => say!("No GPU found, so auto takes the CPU. {}", device::no_gpu_cure()),
    }
    if let Some(saved) = saved {
        say!("Runs without --device take {}, as saved in {}", saved.name, Saved::path().display());
    }
    Ok(())
}

fn remember(request: &Request) -> Result<()> {
    if request.device.is_empty() || request.device.eq_ignore_ascii_case("auto") {
        return Saved::forget();
    }
    Saved::of(device::resolve(request, &find)?.as_ref()).save()
}

fn table<'a>(adapters: impl Iterator<Item = &'a Description>) -> String {
    let header = ["index", "name", "vendor", "kind", "API", "shaders", "memory", "f16", "matrix units", "driver"];
    let yes = |has: bool| if has { "yes" } else { "no" }.to_string();
    let mut rows = vec![header.map(String::from)];
    rows.extend(adapters.map(|adapter| {
        [
            adapter.index.to_string(),
            adapter.name.clone(),
            adapter.vendor.clone(),
            adapter.kind.to_string(),
            adapter.api.to_string(),
            adapter.shader_language.into(),
            adapter.memory.map_or("unknown".into(), |bytes| format!("{:.1} GiB", bytes as f64 / f64::from(1 << 30))),
            yes(adapter.f16),
            yes(adapter.matrix_units),
            adapter.driver.clone(),
        ]
    }));
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let line = |row: &[String; 10]| {
        let cells = row.iter().enumerate().map(|(column, cell)| format!("{cell:<0$}  ", width(column)));
        cells.collect::<String>().trim_end().to_string() + "\n"
    };
    rows.iter().map(line).collect()
}
