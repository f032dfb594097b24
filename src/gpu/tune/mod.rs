//! Measuring kernels: when a device is first used, for `bench`, and in search of better tiles.

pub mod measure;
pub mod profile;
pub mod search;
mod typical;
mod vet;
