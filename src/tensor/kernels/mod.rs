//! The CPU's kernels, on slices of `f32` that lie as `[batch, y, x, channel]`.
//!
//! Work is split by shape alone, so the number of threads never changes a result.

pub mod activation;
pub mod conv;
pub mod depthwise;
pub mod infer;
pub mod norm;

/// Compiles a block's loops for each instruction set, and runs the widest that this processor has.
macro_rules! vectorised {
    ($body:block) => {
        $crate::tensor::kernels::dispatch(
            #[inline(always)]
            || $body,
        )
    };
}
pub(super) use vectorised;

/// The bound makes the closure an `FnOnce` alone. Any other is called through a shim that may not be inlined, and its
/// loops then get only the baseline instructions.
#[inline(always)]
pub(super) fn dispatch(loops: impl FnOnce()) {
    pulp::Arch::new().dispatch(loops);
}

/// Repeats per-channel values over a few pixels, so that a loop over few channels is still long enough to vectorise.
pub(super) fn over_pixels<T: Copy>(per_channel: &[T]) -> Vec<T> {
    per_channel.repeat(256_usize.div_ceil(per_channel.len()))
}
