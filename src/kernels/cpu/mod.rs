//! Operations for Burn's CPU backends, all on `[batch, y, x, channel]` tensors of `f32`.
//!
//! `conv`, `norm` and `silu` work on slices. `inference` and `training` make them backend extensions, and `twin` has
//! the same in plain Burn. Work is split by shape alone, so the number of threads never changes a result.

mod conv;
pub mod inference;
mod norm;
mod silu;
#[cfg(test)]
mod tests;
pub mod training;
pub mod twin;

pub use conv::Window;
pub use norm::{Exchange, Moments};

use crate::net::graph::Op;

/// Compiles a block's loops for each instruction set, and runs the widest that this processor has.
macro_rules! vectorised {
    ($body:block) => {
        $crate::kernels::cpu::dispatch(
            #[inline(always)]
            || $body,
        )
    };
}
use vectorised;

/// The bound makes the closure an `FnOnce` alone. Any other is called through a shim that may not be inlined, and its
/// loops then get only the baseline instructions.
#[inline(always)]
fn dispatch(loops: impl FnOnce()) {
    pulp::Arch::new().dispatch(loops);
}

/// Repeats per-channel values over a few pixels, so that a loop over few channels is still long enough to vectorise.
fn over_pixels<T: Copy>(per_channel: &[T]) -> Vec<T> {
    per_channel.repeat(256_usize.div_ceil(per_channel.len()))
}

impl Window {
    /// A `Conv` node's window. A `Head` has that of one pixel.
    pub fn of(op: &Op) -> Self {
        match *op {
            Op::Conv { kernel, stride, pad, .. } => Self { kernel, stride, pad },
            _ => Self { kernel: 1, stride: 1, pad: 0 },
        }
    }
}
