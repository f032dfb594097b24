//! Keeps a Vulkan layer from printing an error on a Linux machine without a desktop session.

/// Mesa's layer for choosing a device looks for Wayland's socket, and libwayland prints `error: XDG_RUNTIME_DIR is
/// invalid` if it has no folder to look in. Given an absolute path that leads nowhere, it fails in silence.
///
/// Call it before any thread is started.
pub fn silence_wayland() {
    let is_absolute = |name| std::env::var_os(name).is_some_and(|path| std::path::Path::new(&path).is_absolute());
    if cfg!(target_os = "linux") && !is_absolute("XDG_RUNTIME_DIR") && !is_absolute("WAYLAND_DISPLAY") {
        // SAFETY: no other thread exists that could be reading the environment.
        unsafe { std::env::set_var("WAYLAND_DISPLAY", "/dev/null/none") };
    }
}
