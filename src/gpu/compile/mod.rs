//! What a graph is compiled to: where its channels and parameters lie, and a list of steps over tensors that share
//! buffers. Only `execution` refers to a device.
#![warn(clippy::wildcard_enum_match_arm)]

mod channels;
mod execution;
pub mod layout;
mod packing;
mod plan;
mod slots;
mod step;
mod tensor;

pub use execution::{Buffers, Execution, FIRST_SLOT, IMAGES, Joined, LABELS, Learning};
pub use packing::Packing;
pub use plan::{Output, Plan};
pub use slots::Slots;
pub use step::{Phase, Step};
pub use tensor::{Columns, Extent, Partial, Place, Tensor};
