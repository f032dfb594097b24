//! Runs of the binary, as a user makes them.

mod datasets;
mod devices;
mod downloads;
mod export;
mod harness;
mod models;
mod reports;
mod training;
#[path = "../support/mod.rs"]
mod support;
