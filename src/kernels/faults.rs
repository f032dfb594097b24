//! A device's faults, as errors that say what to do.

use std::panic::{AssertUnwindSafe, catch_unwind};

use cubecl::server::ServerError;

use crate::error::{Error, ErrorKind, Result};

/// wgpu panics on some faults, and CubeCL passes the panic on to the thread that waits for the device.
pub fn guarded<T>(call: impl FnOnce() -> Result<T, ServerError>) -> Result<T> {
    match catch_unwind(AssertUnwindSafe(call)) {
        Ok(result) => result.map_err(describe),
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
            let text = text.unwrap_or("no reason given");
            Err(fault(text.to_lowercase().contains("lost"), text))
        }
    }
}

pub fn describe(error: ServerError) -> Error {
    fault(error.is_device_poisoned(), &error.to_string())
}

pub fn lost(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::DeviceLost, format!("the GPU was reset or removed: {cause}"))
}

fn fault(is_lost: bool, reason: &str) -> Error {
    tracing::debug!("GPU fault: {reason}");
    let lines = reason.lines().map(str::trim).filter(|line| !line.is_empty());
    let reason = lines.take(6).collect::<Vec<_>>().join(" ");
    if is_lost {
        lost(reason)
    } else if reason.to_lowercase().contains("out of memory") {
        Error::new(ErrorKind::OutOfMemory, format!("the GPU is out of memory: {reason}"))
    } else {
        Error::failed(format!("the GPU failed: {reason}; update its driver, and run `yolotrain doctor`"))
    }
}
