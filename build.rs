//! Tells the tests what this machine offers, so that cargo reports one that cannot run as ignored, never as passed.
//! The program itself does not depend on any of it. See `docs/testing.md`.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

/// Each becomes the configuration option `has_NAME`.
const NEEDS: [&str; 6] = ["shared", "ffmpeg", "no_proxy", "adapter", "vulkan", "software_adapter"];

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let offered = match variable("YOLOTRAIN_TEST_WITH") {
        Some(list) => {
            let listed: Vec<_> = list.split(',').map(str::trim).filter(|name| !["", "none"].contains(name)).collect();
            for name in listed.iter().filter(|name| !NEEDS.contains(name)) {
                println!("cargo::error=YOLOTRAIN_TEST_WITH has `{name}`; use none, or some of {}", NEEDS.join(","));
            }
            NEEDS.map(|need| listed.contains(&need))
        }
        None => look_around(),
    };
    for (need, offered) in NEEDS.into_iter().zip(offered) {
        println!("cargo::rustc-check-cfg=cfg(has_{need})");
        if offered {
            println!("cargo::rustc-cfg=has_{need}");
        }
    }
}

/// Which of [`NEEDS`] are here.
fn look_around() -> [bool; 6] {
    let shared = watch(Path::new("../shared/reference"));
    let ffmpeg = Command::new("ffmpeg").arg("-version").output().is_ok();
    let no_proxy = ["http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"].into_iter().all(|it| variable(it).is_none());
    let [adapter, vulkan, software_adapter] = adapters();
    [shared, ffmpeg, no_proxy, adapter, vulkan, software_adapter]
}

/// Whether there is any adapter, one for Vulkan and one in software. It goes by files, since loading a GPU's driver
/// could crash the build.
fn adapters() -> [bool; 3] {
    match env::var("CARGO_CFG_TARGET_OS").unwrap_or_default().as_str() {
        "macos" => [true, false, false],
        // DX12 always has WARP. A GPU's driver brings the Vulkan loader.
        "windows" => {
            let loader = env::var_os("SystemRoot").map(|root| Path::new(&root).join("System32/vulkan-1.dll"));
            [true, loader.is_some_and(|file| file.exists()), true]
        }
        _ => {
            let drivers = vulkan_drivers();
            let lavapipe =
                |file: &PathBuf| file.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"lvp"));
            [!drivers.is_empty(), !drivers.is_empty(), drivers.iter().any(lavapipe)]
        }
    }
}

/// The manifests of the Vulkan drivers that the loader is pointed at, or else of those that are installed.
fn vulkan_drivers() -> Vec<PathBuf> {
    let chosen = variable("VK_DRIVER_FILES").or_else(|| variable("VK_ICD_FILENAMES"));
    let usual = "/etc/vulkan/icd.d:/usr/local/share/vulkan/icd.d:/usr/share/vulkan/icd.d";
    let places = env::split_paths(chosen.as_deref().unwrap_or(usual)).filter(|place| watch(place));
    let files = |place: PathBuf| match place.read_dir() {
        Ok(folder) => folder.flatten().map(|entry| entry.path()).collect(),
        Err(_) => vec![place],
    };
    places.flat_map(files).filter(|file| file.extension().is_some_and(|ending| ending == "json")).collect()
}

fn variable(name: &str) -> Option<String> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// Whether `path` exists. Only then is it watched, because cargo rebuilds every time for a missing one.
fn watch(path: &Path) -> bool {
    if path.exists() {
        println!("cargo::rerun-if-changed={}", path.display());
    }
    path.exists()
}
