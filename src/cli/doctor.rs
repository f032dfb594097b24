//! The `doctor` subcommand.

use std::path::PathBuf;

use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};

use super::devices::DeviceFlags;
use crate::device::{self, Compute, Kind};
use crate::error::{Error, Result};
use crate::train::verify::{self, Finding, Measured};
use crate::{gpu, model};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    device: DeviceFlags,
    /// The model to try: a YAML file, or a name such as yolov5s
    #[arg(long, value_name = "MODEL", default_value = "yolov5n")]
    cfg: PathBuf,
}

pub fn run(args: Args) -> Result<()> {
    let graph = model::graph(&model::load_spec(&args.cfg)?, args.cfg.display())?;
    print_machine();
    let mut request = args.device.request();
    if !request.device.trim().eq_ignore_ascii_case("cpu") && device::resolve(&request)?.is_none() {
        // The saved choice may be the CPU.
        request.device = "auto".into();
        if device::resolve(&request)?.is_none() {
            return Err(Error::input(format!("no GPU found. {}", device::no_gpu_cure())));
        }
    }
    let Compute::Gpu(gpu) = device::open(&request)? else {
        return Err(Error::input("--device cpu: `doctor` compares a GPU with the CPU; name a GPU, or leave it out"));
    };
    println!("Device: {}\nDriver: {}\nModel:  {}", gpu.description, gpu.description.driver, args.cfg.display());

    let label = if gpu.description.kind == Kind::Software { "adapter" } else { "GPU" };
    let (mut checks, mut failures) = (0, 0);
    verify::examine(&gpu, &graph, &mut |finding| match finding {
        Finding::Begun(work) => println!("\n{work}"),
        Finding::Made(path, measured) => {
            checks += 1;
            failures += usize::from(!print_result(path, &measured, label));
        }
    })?;
    if failures > 0 {
        println!("\nFAIL: {failures} of {checks} checks");
        return Err(Error::failed(
            "this device computes wrong results; training avoids the paths that fail. Update its driver or try \
             another --api, and if that does not help, paste the lines above into a bug report",
        ));
    }
    println!("\nPASS: all {checks} checks");
    Ok(())
}

fn print_machine() {
    let wanted = RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing());
    let system = System::new_with_specifics(wanted.with_memory(MemoryRefreshKind::nothing().with_ram())).ok();
    let os = System::long_os_version().unwrap_or_else(|_| std::env::consts::OS.into());
    println!("yolotrain {} on {os}, {}", env!("CARGO_PKG_VERSION"), std::env::consts::ARCH);
    println!(
        "CPU:    {}, {} threads, {:.1} GiB",
        system.as_ref().and_then(|system| system.cpus().first()).map_or("unknown", |cpu| cpu.brand().trim()),
        rayon::current_num_threads(),
        system.as_ref().map_or(0, System::total_memory) as f64 / f64::from(1 << 30)
    );
}

/// Returns whether it passed.
fn print_result(path: gpu::Path, measured: &Result<Measured>, label: &str) -> bool {
    let passed = measured.as_ref().is_ok_and(|measured| measured.verdict.passed());
    let result = measured.as_ref().map_or_else(Error::to_string, |measured| measured.verdict.to_string());
    println!("  {}  {path}: {result}", if passed { "PASS" } else { "FAIL" });
    if let Some([gpu, cpu]) = measured.as_ref().ok().and_then(|measured| measured.seconds) {
        println!("        {label} {:.2} ms, CPU {:.2} ms, speed-up {:.2}x", gpu * 1e3, cpu * 1e3, cpu / gpu);
    }
    passed
}
