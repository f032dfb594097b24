//! Choosing a device, `doctor`, the kernel cache, the shaders that DX12 gets, and `convert`.

use std::process::Command;

use naga::back::hlsl;
use serde_json::Value;

use crate::harness::{Outcome, Scratch};
use crate::support;

/// Also hides the adapters of other APIs, where there are any.
fn without_drivers(scratch: &Scratch, args: &[&str]) -> Outcome {
    let nothing = scratch.path("no driver.json");
    let api: &[&str] = if cfg!(target_os = "macos") { &[] } else { &["--api", "vulkan"] };
    Outcome::of(scratch.command(args).args(api).env("VK_DRIVER_FILES", &nothing).env("VK_ICD_FILENAMES", &nothing))
}

fn listing(scratch: &Scratch) -> Value {
    serde_json::from_str(&scratch.run(&["devices", "--json"]).succeeded().stdout).unwrap()
}

/// The first adapter that `wanted` accepts, among those of `YOLOTRAIN_TEST_API` and `YOLOTRAIN_TEST_DEVICE`. Fails the
/// test if there is none.
pub fn adapter(scratch: &Scratch, what: &str, wanted: impl Fn(&Value) -> bool) -> Value {
    let [api, device] = ["API", "DEVICE"].map(|it| std::env::var(format!("YOLOTRAIN_TEST_{it}")).unwrap_or_default());
    let is_named = |(index, it): &(usize, &Value)| match device.parse::<usize>().ok().filter(|_| device.len() < 3) {
        Some(named) => *index == named,
        None => format!("{} {}", it["vendor"], it["name"]).to_lowercase().contains(&device.to_lowercase()),
    };
    let listing = listing(scratch);
    let of_api = listing["devices"].as_array().unwrap().iter().filter(|it| api.is_empty() || it["api"] == api);
    let found = of_api.enumerate().filter(is_named).map(|(_, it)| it).find(|it| it["error"].is_null() && wanted(it));
    found.unwrap_or_else(|| support::lacking(what)).clone()
}

fn doctor(scratch: &Scratch, adapter: &Value) -> Command {
    scratch.command(&["doctor", "--cfg", "tiny", "--device", &adapter["index"].to_string()])
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "Metal cannot be hidden")]
fn without_a_gpu_each_command_gives_the_cure() {
    let scratch = Scratch::new();
    assert!(without_drivers(&scratch, &["devices"]).succeeded().stdout.contains("No GPU found, so auto takes the CPU"));
    without_drivers(&scratch, &["doctor"]).failed(2, &["no GPU found", "Windows"]);
    without_drivers(&scratch, &["devices", "--use", "gpu"]).failed(2, &["no GPU found"]);
    assert!(!scratch.path("config/device.json").exists());
}

#[test]
#[cfg_attr(not(has_adapter), ignore = "needs a GPU or a software adapter")]
fn an_unknown_device_is_an_error_that_lists_the_known_ones() {
    let scratch = Scratch::new();
    let known = adapter(&scratch, "adapter", |_| true);
    scratch.run(&["doctor", "--device", "voodoo"]).failed(2, &["voodoo", known["name"].as_str().unwrap(), "cpu"]);
    let foreign = if cfg!(target_os = "macos") { "dx12" } else { "metal" };
    scratch.run(&["doctor", "--api", foreign]).failed(2, &["--api", "does not exist on this system"]);
}

#[test]
#[cfg_attr(not(has_software_adapter), ignore = "needs a software adapter")]
fn auto_never_takes_a_software_adapter() {
    let scratch = Scratch::new();
    let software = adapter(&scratch, "software adapter", |it| it["kind"] == "software");
    assert_eq!(software["auto"], false);
    assert_ne!(listing(&scratch)["auto"], software["index"]);
    assert!(scratch.run(&["devices"]).succeeded().stdout.contains("not a GPU"));
}

#[test]
#[cfg_attr(not(has_adapter), ignore = "needs a GPU or a software adapter")]
fn a_choice_is_saved_survives_damage_and_is_forgotten() {
    let scratch = Scratch::new();
    let first = adapter(&scratch, "adapter", |_| true);
    scratch.run(&["devices", "--use", &first["name"].as_str().unwrap()[..6].to_uppercase()]).succeeded();
    assert_eq!(listing(&scratch)["saved"]["name"], first["name"]);
    scratch.write("config/device.json", "{\"name\": ");
    assert!(scratch.run(&["devices"]).succeeded().stderr.contains("ignoring the saved device"));
    scratch.run(&["devices", "--use", "auto"]).succeeded();
    assert!(!scratch.path("config/device.json").exists());
}

#[test]
#[cfg_attr(not(has_vulkan), ignore = "needs a Vulkan driver")]
fn two_doctors_at_once_pass_and_report_and_a_later_start_compiles_nothing() {
    let scratch = Scratch::new();
    let adapter = adapter(&scratch, "SPIR-V adapter", |it| it["shader_language"] == "SPIR-V");
    let doctor = |report: &str| {
        let said = Outcome::of(doctor(&scratch, &adapter).args(["--report", report])).succeeded().stdout;
        for part in [adapter["driver"].as_str().unwrap(), "PASS: all", "largest error", "speed-up", "Training uses"] {
            assert!(said.contains(part), "no {part:?} in:\n{said}");
        }
    };
    std::thread::scope(|scope| ["first.json", "second.json"].map(|report| _ = scope.spawn(|| doctor(report))));

    let text = scratch.read("first.json");
    let report: Value = serde_json::from_str(&text).unwrap();
    let way = &report["ways"][0];
    assert_eq!([&way["device"]["driver"], &way["checks"][0]["passed"]], [&adapter["driver"], &Value::Bool(true)]);
    assert!(way["limits"]["shared_memory"].is_u64() && report["training"]["flops_per_second"].is_f64(), "{text}");
    assert!(!text.contains(scratch.path("").file_name().unwrap().to_str().unwrap()), "{text}");

    let kernels = || {
        let files = walkdir::WalkDir::new(scratch.path("cache/kernels")).sort_by_file_name().into_iter().flatten();
        Vec::from_iter(files.map(|file| (file.metadata().unwrap().modified().unwrap(), file.into_path())))
    };
    let (before, index) = (kernels(), adapter["index"].to_string());
    let said =
        scratch.run(&["bench", "--cfg", "tiny", "--device", &index, "--imgsz", "64", "--batch", "1", "--only", "step"]);
    assert!(!said.succeeded().stderr.contains("Checking"));
    assert!(before.len() > 10 && kernels() == before);
}

/// A short run on the first adapter, of a model with few kernels.
fn short_run(scratch: &Scratch, more: &[&str]) -> Command {
    let layers = "backbone: [[-1, 1, Conv, [8, 3, 2]]]\nhead: [[[0], 1, Detect, [nc, anchors]]]";
    scratch.write("one.yaml", format!("nc: 1\ndepth_multiple: 1\nwidth_multiple: 1\nanchors: [[32, 32]]\n{layers}\n"));
    let index = adapter(scratch, "adapter", |_| true)["index"].to_string();
    let flags = ["--cfg", "one.yaml", "--device", &index, "--no-matrix", "--noplots"];
    scratch.command(&crate::harness::train(&[&flags, more].concat()))
}

#[test]
#[cfg_attr(not(has_adapter), ignore = "needs a GPU or a software adapter")]
fn a_check_that_hangs_is_given_up_remembered_and_can_be_forgotten() {
    let scratch = Scratch::with_dataset();
    let advice = ["no result in 0 s", "devices --forget", "doctor --report"];
    Outcome::of(short_run(&scratch, &["--no-amp"]).env("YOLOTRAIN_CHECK_SECONDS", "0")).failed(1, &advice);
    assert!(!Outcome::of(&mut short_run(&scratch, &["--no-amp"])).failed(1, &advice).stderr.contains("Timing"));
    scratch.run(&["devices", "--forget"]).succeeded();
    Outcome::of(&mut short_run(&scratch, &["--no-amp"])).succeeded();
}

#[test]
#[cfg(target_os = "linux")]
#[cfg_attr(not(has_vulkan), ignore = "needs a Vulkan driver")]
fn after_a_crash_in_the_check_the_run_trains_on_the_next_rung_and_stays_there() {
    use std::io::BufRead;
    let scratch = Scratch::with_dataset();
    let mut run = short_run(&scratch, &["--no-amp"]).stderr(std::process::Stdio::piped()).spawn().unwrap();
    let mut lines = std::io::BufReader::new(run.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert!(lines.any(|line| line.contains("Checking this model's kernels")));
    // The child that timed the kernels is now checking them. A driver that aborts looks like this.
    let threads = std::fs::read_dir(format!("/proc/{}/task", run.id())).unwrap().flatten();
    let children: String = threads.flat_map(|it| std::fs::read_to_string(it.path().join("children"))).collect();
    assert!(Command::new("sh").args(["-c", &format!("kill -ABRT {children}")]).status().unwrap().success());
    let said: String = lines.collect();
    assert!(run.wait().unwrap().success() && said.contains("the driver crashed") && said.contains("WGSL)"), "{said}");

    let said = Outcome::of(&mut short_run(&scratch, &["--no-amp"])).succeeded().stderr;
    assert!(said.contains("the driver crashed") && said.contains("WGSL)") && !said.contains("Checking"), "{said}");
    let index = &adapter(&scratch, "adapter", |_| true)["index"];
    let val = format!("val --weights runs/train/exp/weights/best.mpk --data set/data.yaml --imgsz 64 --device {index}");
    let said = scratch.run(&Vec::from_iter(val.split(' ')));
    assert!(said.succeeded().stderr.contains("WGSL)"));
    // The run keeps its kernels, though SPIR-V would now pass.
    scratch.run(&["devices", "--forget"]).succeeded();
    assert!(scratch.run(&["--resume", "runs/train/exp", "--epochs", "3"]).succeeded().stderr.contains("WGSL)"));
}

/// DX12 gets WGSL, which naga turns into HLSL: for shader model 5.1 with FXC, and for 6.2 or later, with f16, with DXC.
#[test]
#[cfg_attr(not(has_vulkan), ignore = "needs a Vulkan driver")]
fn the_wgsl_kernels_are_right_and_become_hlsl() {
    let scratch = Scratch::new();
    let adapter = adapter(&scratch, "Vulkan adapter", |it| it["api"] == "vulkan");
    let mut doctor = doctor(&scratch, &adapter);
    doctor.env("YOLOTRAIN_WGSL", "1").env("YOLOTRAIN_DUMP_SHADERS", scratch.path("shaders"));
    std::fs::create_dir(scratch.path("shaders")).unwrap();
    assert!(Outcome::of(&mut doctor).succeeded().stdout.contains("WGSL"));

    let files = std::fs::read_dir(scratch.path("shaders")).unwrap();
    let sources: Vec<_> = files.map(|file| std::fs::read_to_string(file.unwrap().path()).unwrap()).collect();
    assert!(sources.len() > 10, "only {} kernels were logged", sources.len());
    for source in sources {
        translate(&source).unwrap_or_else(|error| panic!("{error:?} in:\n{source}"));
    }
}

fn translate(source: &str) -> Result<(), Box<dyn std::error::Error>> {
    use naga::valid::{Capabilities, ValidationFlags, Validator};
    let module = naga::front::wgsl::parse_str(source)?;
    let half = module.types.iter().any(|(_, ty)| ty.inner.scalar() == Some(naga::Scalar::F16));
    let (capabilities, shader_model) = match half {
        true => (Capabilities::SHADER_FLOAT16, hlsl::ShaderModel::V6_2),
        false => (Capabilities::empty(), hlsl::ShaderModel::V5_1),
    };
    let info = Validator::new(ValidationFlags::all(), capabilities).validate(&module)?;
    let (options, pipeline) = (hlsl::Options { shader_model, ..Default::default() }, Default::default());
    let written = hlsl::Writer::new(&mut String::new(), &options, &pipeline).write(&module, &info, None)?;
    Ok(written.entry_point_names.into_iter().try_for_each(|name| name.map(drop))?)
}

#[test]
#[cfg_attr(not(has_shared), ignore = "needs ../shared")]
fn convert_writes_an_mpk_whose_damage_is_noticed() {
    let original = support::shared("weights/yolov5n.pt");
    let scratch = Scratch::new();
    scratch.write("mine.pt", std::fs::read(original).unwrap());
    let said = scratch.run(&["convert", "mine.mpk", "out/copy.mpk"]).succeeded();
    assert!(said.stderr.contains("using mine.pt") && said.stdout.contains("80 classes, 349 items"), "{}", said.stdout);
    scratch.run(&["convert", "mine.pt", "mine.onnx"]).failed(2, &["mine.onnx", "export"]);
    scratch.run(&["convert", "other.pt"]).failed(2, &["other.pt", "other.mpk"]);

    let mut bytes = std::fs::read(scratch.path("out/copy.mpk")).unwrap();
    bytes[1 << 20] ^= 1;
    scratch.write("out/last.mpk", bytes);
    scratch.run(&["convert", "out/last.mpk", "again.mpk"]).failed(2, &["last.mpk", "checksum", "copy.mpk"]);
}
