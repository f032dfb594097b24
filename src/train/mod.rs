//! Train.

pub mod cpu;
