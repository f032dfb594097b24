//! The network: its description, the graph built from that, its weights, and running it on the CPU.

mod arguments;
mod build;
mod catalog;
mod decode;
mod infer;
mod network;
mod plain;
mod summary;
#[cfg(test)]
mod tests;
mod weights;

pub use build::graph;
pub use catalog::load_spec;
pub use decode::Decoder;
pub use infer::{CpuBackend, cpu_forward};
pub use network::{Layers, tensor_forward};
pub use plain::plain_forward;
pub use summary::Summary;
pub use weights::{check_weights, fresh_weights, fuse, transfer};
