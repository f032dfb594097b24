//! Train.

pub mod cpu;
pub mod verify;
