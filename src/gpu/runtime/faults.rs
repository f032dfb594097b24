//! A device's faults, as errors that say what to do.

use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};

use super::lock;
use crate::error::{Error, ErrorKind, Result};

/// The first fault that wgpu has reported and nobody has been told of. A lost device stays here for good.
#[derive(Clone, Default)]
pub struct Faults(Arc<Mutex<Option<Error>>>);

impl Faults {
    pub fn of(device: &wgpu::Device) -> Self {
        let [faults, on_error, on_loss] = std::array::repeat(Self::default());
        device.on_uncaptured_error(Arc::new(move |error: wgpu::Error| on_error.note(classify(&error.to_string()))));
        device.set_device_lost_callback(move |_, reason| on_loss.note(lost(reason)));
        faults
    }

    fn note(&self, error: Error) {
        let mut first = lock(&self.0);
        if first.is_none() || error.kind() == ErrorKind::DeviceLost {
            *first = Some(error);
        }
    }

    pub fn is_lost(&self) -> bool {
        lock(&self.0).as_ref().is_some_and(|error| error.kind() == ErrorKind::DeviceLost)
    }

    /// Calls into wgpu, which reports some faults to the handlers and others by a panic.
    pub fn guarded<T>(&self, call: impl FnOnce() -> T) -> Result<T> {
        let result = catch_unwind(AssertUnwindSafe(call)).map_err(|panic| classify(panic_text(&*panic)));
        if let Err(error) = &result {
            self.note(error.clone());
        }
        let fault = if self.is_lost() { lock(&self.0).clone() } else { lock(&self.0).take() };
        fault.map_or(result, Err)
    }
}

pub fn panic_text(panic: &(dyn std::any::Any + Send)) -> &str {
    let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
    text.unwrap_or("no reason given")
}

pub fn lost(cause: impl Display) -> Error {
    Error::new(ErrorKind::DeviceLost, format!("the GPU was reset or removed: {cause}"))
}

pub fn no_room(bytes: u64, cause: impl Display) -> Error {
    tracing::debug!("allocation failed: {cause}");
    Error::new(ErrorKind::OutOfMemory, format!("the GPU has no room for {} MiB more", bytes >> 20))
}

pub fn classify(report: &str) -> Error {
    tracing::debug!("GPU fault: {report}");
    let lines = report.lines().map(str::trim).filter(|line| !line.is_empty());
    let reason = lines.take(6).collect::<Vec<_>>().join(" ");
    let says = |words| reason.to_lowercase().contains(words);
    if says("lost") {
        lost(reason)
    } else if says("out of memory") || says("not enough memory") {
        Error::new(ErrorKind::OutOfMemory, format!("the GPU is out of memory: {reason}"))
    } else {
        Error::failed(format!("the GPU failed: {reason}; update its driver, and run `yolotrain doctor`"))
    }
}
