//! Keeps work that runs beside training from taking the loader's cores, for which a GPU would wait.

/// Lowers the priority of this thread for good. Only on Linux do the threads that it starts inherit that.
/// A system that refuses leaves the thread as it was, which costs only speed.
pub fn yield_to_the_loader() {
    #[cfg(target_os = "linux")]
    // SAFETY: it takes a plain number. On Linux it applies to the calling thread alone.
    unsafe {
        libc::nice(5);
    }
    #[cfg(target_os = "macos")]
    // SAFETY: it takes plain numbers.
    unsafe {
        libc::pthread_set_qos_class_self_np(libc::qos_class_t::QOS_CLASS_UTILITY, 0);
    }
    #[cfg(windows)]
    {
        use std::ffi::c_void;
        const BELOW_NORMAL: i32 = -1;
        #[link(name = "kernel32")]
        unsafe extern "system" {
            safe fn GetCurrentThread() -> *mut c_void;
            fn SetThreadPriority(thread: *mut c_void, priority: i32) -> i32;
        }
        // SAFETY: the handle of the current thread is always valid.
        unsafe { SetThreadPriority(GetCurrentThread(), BELOW_NORMAL) };
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn only_the_calling_thread_yields() {
        // SAFETY: it takes plain numbers.
        let niceness = || unsafe { libc::getpriority(libc::PRIO_PROCESS, 0) };
        let before = niceness();
        let yielded = std::thread::spawn(move || {
            yield_to_the_loader();
            niceness()
        });
        assert_eq!((yielded.join().unwrap(), niceness()), ((before + 5).min(19), before));
    }
}
