//! The `doctor` subcommand.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};

use super::devices::DeviceFlags;
use super::stdout::say;
use crate::compute::{self, Answer, Card, Compute, Job, Question, Wish, Work};
use crate::device::{self, Target};
use crate::error::{Error, Result};
use crate::families::{self, Architecture, Spec};
use crate::files::{atomic, folders};
use crate::gpu;
use crate::net::engine::Optimizer;
use crate::net::graph::Graph;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    device: DeviceFlags,
    /// The model to try: a YAML file, or a name such as yolov5s
    #[arg(long, value_name = "MODEL", default_value = "yolov5n")]
    cfg: PathBuf,
    /// Also write the findings to this file, as JSON with no personal paths, for a bug report
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<()> {
    let spec = families::load_spec(&args.cfg)?;
    let graph = Architecture::build(&spec, args.cfg.display())?.graph;
    let model = args.cfg.file_name().unwrap_or_default().to_string_lossy();
    let mut report = json!({"version": env!("CARGO_PKG_VERSION"), "machine": machine(), "model": model, "ways": []});
    // First, so that a file that cannot be written is found out before the long part.
    let save = |report: &Value| args.report.as_deref().map_or(Ok(()), |file| write_report(file, report));
    save(&report)?;
    let result = open(&args).and_then(|card| examine(&card, &spec, &graph, &mut report));
    report["error"] = json!(result.as_ref().err().map(Error::to_string));
    save(&report).and(result)
}

fn open(args: &Args) -> Result<Box<Card>> {
    let mut request = args.device.request();
    if !request.device.trim().eq_ignore_ascii_case("cpu") && device::resolve(&request, &compute::find)?.is_none() {
        // The saved choice may be the CPU.
        request.device = "auto".into();
        if device::resolve(&request, &compute::find)?.is_none() {
            return Err(Error::input(format!("no GPU found. {}", device::no_gpu_cure())));
        }
    }
    match Compute::open(&request)? {
        Compute::Gpu(card) => Ok(card),
        Compute::Cpu => {
            Err(Error::input("--device cpu: `doctor` compares a GPU with the CPU; name a GPU, or leave it out"))
        }
    }
}

/// Goes on to the card's next way only if no path of this one passes everything.
fn examine(card: &Card, spec: &Spec, graph: &Graph, report: &mut Value) -> Result<()> {
    let (mut checks, mut failures, mut is_usable) = (0, 0, false);
    for target in card.ways() {
        say!("\nDevice: {}\nDriver: {}", target.description, target.description.driver);
        let (mut sound, mut lines) = (gpu::paths(&target.profile, true, true), Vec::new());
        for work in Work::ALL {
            let title = work.title(&target, graph);
            say!("\n{title}");
            for path in gpu::paths(&target.profile, true, true).into_iter().rev() {
                let answer = compute::ask(&target, &Question::Examine(path, spec.clone(), work))?;
                let (passed, result, seconds) = print_answer(&target, path, answer);
                sound.retain(|&it| passed || it != path);
                (checks, failures) = (checks + 1, failures + usize::from(!passed));
                lines
                    .push(json!({"work": title, "path": path, "passed": passed, "result": result, "seconds": seconds}));
            }
        }
        if let Some(ways) = report["ways"].as_array_mut() {
            let (device, budget) = (&target.description, target.memory_budget());
            ways.push(json!({"device": device, "limits": target.profile, "memory_budget": budget, "checks": lines}));
        }
        is_usable = !sound.is_empty();
        if is_usable {
            break;
        }
    }
    if is_usable {
        let wish = Wish { model: spec.clone(), job: Job::Training(Optimizer::Sgd), mixed: true, matrix: true };
        let (kernels, chosen) = card.kernels(&wish, None)?;
        let (device, teraflops) = (&kernels.gpu().description, chosen.flops_per_second / 1e12);
        say!("\nTraining uses {device}, {}: {teraflops:.3} TFLOP/s on typical layers", kernels.path());
        report["training"] = json!(chosen);
    }
    if failures == 0 {
        say!("\nPASS: all {checks} checks");
        return Ok(());
    }
    say!("\nFAIL: {failures} of {checks} checks");
    let outlook = if is_usable {
        "training avoids the paths that fail"
    } else {
        "it can train only with Burn's slow kernels, if those work: try --engine burn"
    };
    Err(Error::failed(format!(
        "this device crashes or computes wrong results, and {outlook}. Update its driver, and if that does not help, \
         attach what `yolotrain doctor --report FILE` writes to a bug report"
    )))
}

/// Returns whether it passed, the words for that, and the seconds on the GPU and on the CPU.
fn print_answer(target: &Target, path: gpu::Path, answer: Answer) -> (bool, String, Option<[f64; 2]>) {
    let (passed, result, seconds) = match answer {
        Answer::Passed(result, seconds) => (true, result, seconds),
        Answer::Failed(reason) => (false, reason, None),
        Answer::Speed(_) | Answer::Tiles(_) => (false, "it answered another question".into(), None),
    };
    say!("  {}  {path}: {result}", if passed { "PASS" } else { "FAIL" });
    if let Some([gpu, cpu]) = seconds {
        let label = if target.is_software() { "adapter" } else { "GPU" };
        say!("        {label} {:.2} ms, CPU {:.2} ms, speed-up {:.2}x", gpu * 1e3, cpu * 1e3, cpu / gpu);
    }
    (passed, result, seconds)
}

/// Prints it too.
fn machine() -> Value {
    let wanted = RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing());
    let system = System::new_with_specifics(wanted.with_memory(MemoryRefreshKind::nothing().with_ram())).ok();
    let os = System::long_os_version().unwrap_or_else(|_| std::env::consts::OS.into());
    let cpu = system.as_ref().and_then(|system| system.cpus().first()).map_or("unknown", |cpu| cpu.brand().trim());
    let (threads, memory) = (rayon::current_num_threads(), system.as_ref().map_or(0, System::total_memory));
    say!("yolotrain {} on {os}, {}", env!("CARGO_PKG_VERSION"), std::env::consts::ARCH);
    say!("CPU:    {cpu}, {threads} threads, {:.1} GiB", memory as f64 / f64::from(1 << 30));
    json!({"system": os, "architecture": std::env::consts::ARCH, "cpu": cpu, "threads": threads, "memory_bytes": memory})
}

fn write_report(file: &Path, report: &Value) -> Result<()> {
    let mut text = format!("{report:#}\n");
    // A driver's or the system's message may quote a path.
    let folders = [Some(folders::cache_dir()), std::env::current_dir().ok(), dirs::home_dir()];
    for folder in folders.into_iter().flatten().filter(|folder| folder.parent().is_some()) {
        text = text.replace(json!(folder.to_string_lossy()).to_string().trim_matches('"'), "~");
    }
    atomic::replace(file, |out| out.write_all(text.as_bytes()))
}
